from hypothesis import given, settings
from hypothesis import strategies as st

from tokenmill.text.stop_strings import StopStringFilter


def test_a_stop_string_over_three_tokens_never_leaks():
    """T1"""
    stops = StopStringFilter(["<END>"], include_match=False)
    assert [stops.push(piece) for piece in ["one <", "EN", "D> two"]] == ["one ", "", ""]
    assert (stops.match, stops.flush()) == ("<END>", "")


def test_a_near_miss_is_released():
    """T1"""
    stops = StopStringFilter(["<END>"], include_match=False)
    assert [stops.push(piece) for piece in ["a<EN", "T", "<END"]] == ["a", "<ENT", ""]
    assert (stops.match, stops.flush()) == (None, "<END")


def test_a_match_counts_only_if_it_ends_once_stopping_is_allowed():
    stops = StopStringFilter(["ab", "abc"], include_match=False)
    assert stops.push("xab", may_stop=False) + stops.push("da", may_stop=True) == "xabd"
    assert stops.match is None
    assert (stops.push("b"), stops.match) == ("", "ab")


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    pieces=st.lists(st.text("abc", max_size=4), max_size=8),
    stop_strings=st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3),
    include_match=st.booleans(),
)
def test_the_result_is_that_of_reading_one_character_at_a_time(pieces, stop_strings, include_match):
    expected, match = "", None
    for character in "".join(pieces):
        expected += character
        if match := max(filter(expected.endswith, stop_strings), key=len, default=None):
            expected = expected if include_match else expected.removesuffix(match)
            break

    stops = StopStringFilter(stop_strings, include_match=include_match)
    text = "".join(stops.push(piece) for piece in pieces if stops.match is None)
    assert (text + stops.flush(), stops.match) == (expected, match)

import pytest

from tests.bench.serve.mock_server import DONE, delta, event, text, usage
from tokenmill.bench.figures import Measurement
from tokenmill.bench.serve.events import EventDecoder
from tokenmill.bench.serve.load import Load, LoadRun
from tokenmill.bench.serve.report import describe_run
from tokenmill.bench.serve.stream import Failure, Stream
from tokenmill.bench.workload import Request

ODD_EVENTS = (
    "\ufeffdata: first\n\n"
    ": a comment\n\n"
    "id: 7\nretry: 100\ndata:no space\n\n\n"
    "event: ping\ndata: 12:00\n\n"
    "event: message\ndata: two\n: between\ndata:  lines\n\n"
    "data: 世\u2028界\x0b: \n\n"
    "data: never ended\n"
)
EXPECTED = ["first", "no space", "two\n lines", "世\u2028界\x0b: "]


def read(*reads, prompt="three short words"):
    """Submitted at time 0; the reads arrive at 1, 2, 3..."""
    stream = Stream(Request(prompt, 9, "test"), submitted=0)
    for now, received in enumerate(reads, start=1):
        stream.feed(received, now)
    return stream.reply()


def describe(*replies, client_cpu=0.1):
    return describe_run(LoadRun(Load(), list(replies), [], client_cpu))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_events_are_the_same_wherever_the_bytes_are_cut(line_end):
    data = ODD_EVENTS.replace("\n", line_end).encode()
    in_two = [[data[:cut], data[cut:]] for cut in range(1, len(data))]
    for reads in [[data], [bytes([byte]) for byte in data], *in_two]:
        decoder = EventDecoder()
        assert [found.decode() for each in reads for found in decoder.feed(each)] == EXPECTED


def test_a_role_chunk_is_no_token_and_a_chunk_may_hold_several():
    """B2"""
    reply = read(
        delta(role="assistant", content=""),
        b": waiting\n\n",
        delta(content="a b c"),
        delta(content="d e f"),
        delta(content="g h i") + delta("length", content=""),
        usage(21, 9, cached_tokens=16),
        DONE,
    )

    assert reply.measurement == Measurement(21, 9, 16, submitted=0, first_token=3, finished=5)
    run = describe(reply)
    assert run["streaming_metrics"]["avg_ttft_ms"] == 3000
    assert run["streaming_metrics"]["avg_tpot_ms"] == 2000 / 8
    assert run["streaming_metrics"]["chunk_gap_percentiles"]["average"] == 1000
    assert run["kv_cache"]["prefix_hit_rate"] == 16 / 21
    assert run["warnings"] == []


@pytest.mark.parametrize(
    "first",
    [
        text(""),
        delta(content=""),
        delta(role="assistant", content="a"),
        delta(content=None, reasoning_content="a"),
        delta(reasoning="a"),
        delta(tool_calls=[{"index": 0}]),
    ],
)
def test_the_first_token_may_be_of_any_kind(first):
    assert read(first, text("b", "stop"), DONE).measurement.first_token == 1


def test_an_event_is_timed_when_its_last_byte_arrives():
    whole = text("a")
    reply = read(whole[:9], whole[9:] + whole + whole[:-1], whole[-1:] + DONE)

    assert reply.chunk_times == [2, 2, 3]


@pytest.mark.parametrize("prompt, input_len", [("three short words", 3), ([5, 6], 2)])
def test_without_usage_chunks_are_counted_and_the_report_says_so(prompt, input_len):
    run = describe(read(text("a b"), text("c d"), text("", "length"), prompt=prompt))

    assert run["request_info"]["avg_input_length"] == input_len
    assert run["request_info"]["avg_output_length"] == 2
    assert run["kv_cache"]["prefix_hit_rate"] is None
    assert "1 of 1 replies had no usage" in run["warnings"][0]


def test_short_replies_and_a_busy_client_are_warned_of():
    """B4"""
    short, busy = describe(read(text("a", "stop"), usage(3, 1)), client_cpu=0.97)["warnings"]

    assert "shorter than asked" in short and "97% of a core" in busy


@pytest.mark.parametrize(
    "reads, message",
    [
        ([], "stream cut short"),
        ([text("a"), usage(3, 1)], "stream cut short"),
        ([DONE], "no tokens"),
        ([delta(role="assistant"), delta("stop"), DONE], "no tokens"),
        ([text("", "stop"), usage(3, 0), DONE], "no tokens"),
        ([text("a"), event(error={"message": "lost"}), DONE], "error in the stream: lost$"),
        ([text("a"), event(error="lost"), DONE], "error in the stream: lost$"),
        ([text("a"), event(object="error", message="lost"), DONE], "error in the stream: lost$"),
        ([text("a", "abort"), usage(3, 1), DONE], "error in the stream: .*abort"),
        ([b"data: {\xff\n\n"], "malformed chunk"),
        ([event(choices=[{"text": 5}])], "malformed chunk"),
    ],
)
def test_a_stream_that_goes_wrong_after_200_is_a_failure(reads, message):
    """B3"""
    with pytest.raises(Failure, match=message):
        read(*reads)

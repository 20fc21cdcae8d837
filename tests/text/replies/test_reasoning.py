import pytest

from tests.text.replies.samples import AUTO, FAMILIES, OSLO, Reply, collect, read

FREE, OPENED, CLOSED = "assistant:", "assistant:<think>\n", "assistant:<think>\n\n</think>\n\n"


@pytest.fixture
def plan_of(dialect_of):
    def make(prompt, template="<think>", tool_use=None):
        return dialect_of(template).plan(prompt, tool_use=tool_use, answer=None)

    return make


@pytest.mark.parametrize(
    "prompt, text, reasoning, content",
    [
        (FREE, "<think>\nOne.\n\nTwo.\n</think>\n\nFour.\n", "One.\n\nTwo.", "Four.\n"),
        (FREE, "\n<think></think> Four.", "", "Four."),
        (FREE, " Four < five.", "", " Four < five."),
        (FREE, "Hm.</think> Four.", "", "Hm. Four."),
        (FREE, "<think>a</think>\n\n    indented", "a", "    indented"),
        (FREE, "<think>a</think>Write <think> and </think>.", "a", "Write <think> and </think>."),
        (OPENED, "Hm.\n</think>\n\nFour.", "Hm.", "Four."),
        (OPENED, "<think>\nHm.</think>\n</think>\nFour.", "Hm.", "Four."),
        (CLOSED, "Four.", "", "Four."),
        (CLOSED, "</think>\n\nFour.", "", "Four."),
    ],
)
def test_the_answer_lands_in_content(plan_of, prompt, text, reasoning, content):
    """A11"""
    assert read(plan_of(prompt), text) == Reply(content, reasoning=reasoning)


@pytest.mark.parametrize(
    "template, text",
    [
        ("[THINK]", "[THINK]Hm.[/THINK]Four."),
        ("<think></think><response></response>", "<think>Hm.</think><response>Four.</response>"),
    ],
)
def test_other_families_have_other_tags(plan_of, template, text):
    assert read(plan_of(FREE, template), text) == Reply("Four.", reasoning="Hm.")


def test_reasoning_cut_by_the_cap_is_no_answer(plan_of):
    assert read(plan_of(OPENED), "Hm, so", complete=False) == Reply(reasoning="Hm, so")


def test_reasoning_that_the_model_never_closes_was_the_answer(plan_of):
    """A11"""
    parser = plan_of(OPENED).new_parser()
    assert collect(parser.push("\nFour.")) == Reply(reasoning="Four.")
    assert not parser.reasoning_was_answer
    assert collect(parser.finish(complete=True)) == Reply("Four.")
    assert parser.reasoning_was_answer


def test_only_calls_after_the_reasoning_count(family, plan_of):
    plan = plan_of(OPENED, family.template + "<think>", AUTO)
    reply = read(plan, f"{family.two()}?</think>\n\n{family.one()}")
    assert reply == Reply(calls=[OSLO], reasoning=family.two() + "?")


def test_a_call_in_reasoning_that_is_never_closed_counts(plan_of):
    hermes = FAMILIES["hermes"]
    assert read(plan_of(OPENED, hermes.template + "<think>", AUTO), hermes.one()).calls == [OSLO]


def test_a_model_that_does_not_reason_needs_no_parser(plan_of):
    plan = plan_of(OPENED, FAMILIES["hermes"].template)
    assert plan.new_parser() is None and not plan.shown_tokens and not plan.structured_outputs

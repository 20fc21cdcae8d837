import pytest

from tests.text.replies.samples import AUTO, FAMILIES, OSLO, Reply, collect, read
from tokenmill.config.structured import StructuredOutputsParams

TURN = "[THINK]"  # a special token that is no marker of the templates it is used with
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


def test_granites_answer_loses_its_tags_without_reasoning_too(plan_of):
    plan = plan_of(FREE, "<think></think><response></response>")
    assert read(plan, "<response>Four.</response>") == Reply("Four.")


def test_the_granite_parser_reads_phrases_if_the_template_asks_for_them(dialect_of):
    text = "Here is my thought process:\nHm.\n\nHere is my response:\nFour."
    plan = dialect_of(text, reasoning="granite").plan(FREE, tool_use=None, answer=None)
    assert read(plan, text) == Reply("Four.", reasoning="Hm.")


@pytest.mark.parametrize(
    "opening",
    ["TURN", "TURN\n\n", "TURNassistant\n", "TURNassistant\n<think>\n\n</think>\n\n"],
)
def test_a_prefill_may_stop_in_the_middle_of_a_thought(plan_of, opening):
    """A11"""
    prompt = f"TURNuser\nWhat is <think>?{opening}<think>\nIn [1] <b>, let".replace("TURN", TURN)
    assert read(plan_of(prompt), " me see.</think>Four.") == Reply("Four.", reasoning=" me see.")


@pytest.mark.parametrize(
    "prompt",
    [
        f"{TURN}user\n<think>Is this a tag?{TURN}assistant\n",
        f"{TURN}assistant\nWrite <think> and",
        f"{TURN}assistant\n<think>Hm.</think>It is",
        "User: <b><think> is a tag. Assistant:",
    ],
)
def test_a_tag_elsewhere_in_the_prompt_opens_nothing(plan_of, prompt):
    assert read(plan_of(prompt), " Four.", complete=False) == Reply(" Four.")


def test_a_bound_answer_keeps_what_looks_like_a_tag(dialect_of):
    answer = StructuredOutputsParams(choice=["<think>", "<response>"])
    granite = dialect_of("<think></think><response></response>")
    assert read(granite.plan(FREE, tool_use=None, answer=answer), "<response>").content
    assert dialect_of("<think>").plan(CLOSED, tool_use=None, answer=answer).new_parser() is None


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

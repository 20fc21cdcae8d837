"""D1: a grammar holds at every place of a run, and a wrong draft leaves no trace in it."""

import pytest

from tests.engine.test_constraints import Model, matching, wait_until_compiled
from tests.support.drafts import Script, start_drafting
from tests.support.engines import drain, random_prompts, submit
from tests.support.tiny_tokenizers import EOS
from tokenmill.config.structured import StructuredOutputsParams
from tokenmill.engine.guide import Guide
from tokenmill.text.constraint import Constraint
from tokenmill.text.grammar import to_grammar

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"enum": [1, 22, 333]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
SAMPLED = {"temperature": 1.0, "seed": 5}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"))


def start(model, script, device="cpu", **settings):
    vocabulary = {"vocab_size": model.tokenizer.size, "grammars": model.grammars}
    return start_drafting(model.folder, device, script=script, **vocabulary | settings)


def following(**form):
    return {"constraint": Constraint(to_grammar(StructuredOutputsParams(**form))), "eos_ids": {EOS}}


def run(engine, prompts, requests):
    ids = [submit(engine, p, 30, **each) for p, each in zip(prompts, requests, strict=True)]
    wait_until_compiled(engine)
    return drain(engine, ids)


@pytest.mark.parametrize("wrong", [0, 0.3, 1])
@pytest.mark.parametrize("overlap", [True, False])
def test_constrained_answers_are_those_without_drafts(model, device, wrong, overlap):
    a, b, c = model.ids("abc")
    requests = [
        following(json=SCHEMA),
        following(json=SCHEMA) | SAMPLED | {"frequency_penalty": 0.5},
        {},
        matching("([a-c]{3}[0-9]){4}") | SAMPLED,
        matching("[0-9]+") | {"min_tokens": 6, "logit_bias": {EOS: 30}},
        {"constraint": Constraint(allowed_token_ids=(a, b, c), banned=((a, b), (c, c, c)))}
        | SAMPLED,
        following(grammar='start: head "x" /[0-9]{5}/\nhead[stop="b"]: /[ab]*/') | SAMPLED,
        SAMPLED,
    ]
    prompts, script = random_prompts([3, 9, 4, 60, 70, 5, 6, 20]), Script()
    with model.start(device) as engine:
        want = run(engine, prompts, requests)
    for prompt, answer in zip(prompts, want, strict=True):
        script.teach(prompt, answer.tokens, wrong=wrong, vocab_size=333)
    with start(model, script, device, async_scheduling=overlap) as engine:
        got, stats = run(engine, prompts, requests), engine.stats()

    for ours, plain in zip(got, want, strict=True):
        assert (ours.tokens, ours.failure) == (plain.tokens, None)
        assert ours.logprobs == pytest.approx(plain.logprobs, abs=1e-3)
    low, high = {0: (0.8, 1), 0.3: (0.25, 0.7), 1: (0, 0)}[wrong]
    assert low <= stats.accepted_tokens / stats.draft_tokens <= high


def test_a_dead_end_fails_only_the_sequence_that_goes_there(model):
    """After "ac" nothing is allowed. Both are told to go there, and only the second does."""
    a, b, c, d = model.ids("abcd")
    constraint = matching("a(bbb|cd)", banned=((c, d),))
    requests = [constraint | {"logit_bias": {token: 50}} for token in (b, c)]
    prompts, script = random_prompts([3, 4]), Script()
    for prompt in prompts:
        script.teach(prompt, [a, c, d])
    with start(model, script) as engine:
        spared, stuck = run(engine, prompts, requests)
    assert (model.text(spared), spared.failure) == ("abbb", None)
    assert stuck.tokens == [a, c] and "no token can follow" in stuck.failure


def test_a_fault_while_following_a_draft_only_ends_the_run(model, monkeypatch):
    prompts, requests, script = random_prompts([3]), [matching("[a-c]{9}")], Script()
    with model.start() as engine:
        (want,) = run(engine, prompts, requests)
    script.teach(prompts[0], want.tokens)
    monkeypatch.setattr(Guide, "fork", lambda _: 1 / 0)
    with start(model, script) as engine:
        (got,) = run(engine, prompts, requests)
        assert engine.stats().accepted_tokens == 0
    assert (got.tokens, got.failure) == (want.tokens, None)

"""Grammars, allowed tokens and banned sequences, on a random model that would obey none."""

import json
import re
import threading
from contextlib import contextmanager

import jsonschema
import pytest
from llguidance import LLMatcher, LLParserLimits

from tests.support.engines import (
    assert_greedy_by_reference,
    drain,
    forbid_waiting,
    generate,
    load_reference,
    random_prompts,
    reference_logits,
    start_engine,
    submit,
)
from tests.support.tiny_llm import PATIENCE_S
from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_tokenizers import EOS, write_byte_level
from tokenmill.config.structured import StructuredOutputsParams
from tokenmill.engine import masks
from tokenmill.text.constraint import Constraint
from tokenmill.text.grammar import Grammars, to_grammar
from tokenmill.text.tokenizer import Tokenizer

PROMPT = [9, 40, 77]
TIGHT = {"kv_cache_max_tokens": 64, "max_model_len": 64, "max_num_batched_tokens": 7}


class Panic(BaseException):
    """As Rust's panics are in Python."""


class Model:
    def __init__(self, folder):
        self.folder = write_byte_level(write_tiny_model(folder, vocab_size=333))
        self.tokenizer = Tokenizer(folder, trust_remote_code=False)
        self.grammars = Grammars(self.tokenizer, frozenset({EOS}), self.tokenizer.size)
        self.reference = load_reference(folder)

    def start(self, device="cpu", **settings):
        vocabulary = {"vocab_size": self.tokenizer.size, "grammars": self.grammars}
        return start_engine(self.folder, device, **vocabulary | settings)

    def ids(self, characters):
        return tuple(self.tokenizer.hf.convert_tokens_to_ids(list(characters)))

    def text(self, answer):
        return self.tokenizer.hf.decode(answer.tokens, skip_special_tokens=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("model"))


def matching(pattern, **others):
    grammar = to_grammar(StructuredOutputsParams(regex=pattern))
    return {"constraint": Constraint(grammar, **others), "eos_ids": {EOS}}


def wait_until_compiled(engine):
    """So that all sequences start in the same step."""
    while engine._guide_maker:
        engine._add_compiled()


def is_empty(engine):
    stats = engine.stats()
    return stats.free_pages == stats.total_pages and not stats.waiting and not engine._masks._guides


@pytest.mark.parametrize("settings", [{}, {"async_scheduling": False}, TIGHT], ids=str)
def test_greedy_takes_the_best_allowed_token_at_its_raw_log_probability(model, settings, device):
    prompts, digits, letters = random_prompts([6, 7, 5, 6]), model.ids("0123"), model.ids("XYZ")
    with model.start(device, **settings) as engine:
        ids = [submit(engine, prompts[0], 30)]
        ids += [submit(engine, p, 40, **matching("([0-3][X-Z]){15}")) for p in prompts[1:]]
        wait_until_compiled(engine)
        free, *bound = drain(engine, ids)
        assert is_empty(engine) and (engine.stats().preemptions > 0) == (settings is TIGHT)
        assert free.tokens == generate(engine, prompts[:1], 30)[0].tokens

    for prompt, answer in zip(prompts[1:], bound, strict=True):
        logits = reference_logits(model.reference, prompt + answer.tokens[:-1])[len(prompt) - 1 :]
        allowed = [digits, letters] * 15 + [[EOS]]
        best = [max(ids, key=row.__getitem__) for ids, row in zip(allowed, logits, strict=True)]
        assert (answer.tokens, answer.finish_reason) == (best, "stop")
        raw = logits.log_softmax(dim=-1)[range(len(best)), best]
        assert answer.logprobs == pytest.approx(raw.tolist(), abs=1e-3)


@pytest.mark.parametrize("threads", [0, 2])
def test_sampled_answers_fit_their_schema_under_every_filter(model, threads, device, monkeypatch):
    monkeypatch.setattr(masks, "_spare_cores", lambda: threads)
    fields = {
        "a": {"enum": ["the cat", "é"]},
        "b": {"type": "integer", "minimum": 0, "maximum": 99},
    }
    schema = {"properties": fields, "required": ["a", "b"], "additionalProperties": False}
    schema["type"] = "object"
    constraint = Constraint(to_grammar(StructuredOutputsParams(json=schema)))
    filters = [
        {"temperature": 1000},
        {"top_k": 200},
        {"top_p": 0.3, "logprobs": None},
        {"min_p": 0.5},
        {"logit_bias": dict.fromkeys(model.ids("?!"), 100), "repetition_penalty": 2},
    ]
    with model.start(device) as engine:
        shared = {"constraint": constraint, "eos_ids": {EOS}, "temperature": 1}
        ids = [submit(engine, PROMPT, 200, **shared | f, seed=i) for i, f in enumerate(filters * 2)]
        wait_until_compiled(engine)
        answers = drain(engine, ids)
        assert (engine._masks._executor is not None) == bool(threads)
    for answer in answers:
        assert answer.finish_reason == "stop"
        jsonschema.validate(json.loads(model.text(answer)), schema)


@pytest.mark.parametrize(
    "pattern, options, length",
    [
        ("[0-9]{2,9}", {}, 2),
        ("[0-9]{2,9}", {"min_tokens": 5}, 5),
        ("[0-9]{2,9}", {"min_tokens": 15}, 9),
        ("[0-9]{2,9}", {"ignore_eos": True}, 9),
        ("[0-9]{2,9}", {"ignore_eos": True, "min_tokens": 3, "stop_token_ids": [EOS]}, 3),
        ("[0-9]*", {}, 0),
    ],
)
def test_an_eager_model_stops_as_soon_as_it_may_or_must(model, pattern, options, length, device):
    with model.start(device) as engine:
        options = options | matching(pattern) | {"logit_bias": {EOS: 100}}
        (answer,) = generate(engine, [PROMPT], 20, **options)
    assert (answer.tokens[length:], answer.finish_reason) == ([EOS], "stop")


def test_min_tokens_holds_under_allowed_ids_unless_they_are_all_stops(model, device):
    options = {"min_tokens": 3, "stop_token_ids": [31, 63], "logit_bias": {31: 100}}
    with model.start(device) as engine:
        ids = [
            submit(engine, PROMPT, 9, constraint=Constraint(allowed_token_ids=each), **options)
            for each in [(31, 50), (31, 63)]
        ]
        assert [each.tokens for each in drain(engine, ids)] == [[50, 50, 50, 31], [31]]


def test_a_banned_sequence_is_never_completed_but_may_begin_in_the_prompt(model, device):
    a, b, c = 31, 32, 64
    constraint = Constraint(banned=((5,), (a, a), (a, b, a), (b, b), (400,)))
    options = {"constraint": constraint, "logit_bias": {5: 100, a: 80, b: 60, c: 40}}
    with model.start(device) as engine:
        (answer,) = generate(engine, [[a, b]], 7, **options)
    assert answer.tokens == [a, b, c, a, b, c, a]


def test_allowed_ids_and_bans_narrow_a_grammar_but_let_it_end(model, device):
    narrowed = {"allowed_token_ids": model.ids("12X"), "banned": (model.ids("11"), model.ids("22"))}
    with model.start(device) as engine:
        (answer,) = generate(engine, [PROMPT], 20, **matching("[0-9]{6}Y?", **narrowed))
    assert model.text(answer) in ("121212", "212121") and answer.finish_reason == "stop"


def test_masks_reach_their_rows_across_slices_of_logits(model, device):
    bound = {index: (index % 200 + 3,) for index in (0, 300, 511, 512, 513, 599)}
    with model.start(device, max_num_seqs=600, max_num_batched_tokens=2000) as engine:
        ids = []
        for index in range(600):
            constraint = Constraint(allowed_token_ids=bound[index]) if index in bound else None
            ids.append(submit(engine, PROMPT, 3, priority=index, constraint=constraint))
        wait_until_compiled(engine)
        answers = drain(engine, ids)
    for index, answer in enumerate(answers):
        assert answer.tokens == (list(bound[index] * 3) if index in bound else answers[1].tokens)


def test_masks_are_computed_between_the_forward_pass_and_its_sampling(model, monkeypatch):
    events = []

    def note(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: events.append(name) or function(*args))

    with model.start() as engine:
        note(engine._runner, "forward"), note(engine._runner, "sample")
        note(engine._scheduler, "commit"), note(engine._masks, "compute")
        generate(engine, [PROMPT], 2, **matching("[0-9]+X"))
        assert " ".join(events) == "forward compute sample forward commit compute sample commit"
        events.clear()
        generate(engine, [PROMPT], 2)
        assert " ".join(events) == "forward sample forward sample commit commit"


@contextmanager
def compiling_slowly(model, monkeypatch):
    """Inside, no grammar gets ready."""
    gate, matcher = threading.Event(), model.grammars.matcher
    monkeypatch.setattr(model.grammars, "matcher", lambda g: gate.wait(PATIENCE_S) and matcher(g))
    try:
        yield
    finally:
        gate.set()


def test_others_run_while_a_grammar_compiles(model, monkeypatch):
    with model.start() as engine:
        with compiling_slowly(model, monkeypatch):
            slow, plain = submit(engine, PROMPT, 9, **matching("XY")), submit(engine, PROMPT, 3)
            reports = [engine.step() for _ in range(6)]
            assert [new.sequence_id for each in reports for new in each.tokens] == [plain] * 3
            assert engine.has_work and engine.stats().waiting == 1
        assert model.text(*drain(engine, [slow])) == "XY"


def test_a_sequence_can_be_aborted_while_it_compiles_and_threads_end_on_close(model, monkeypatch):
    before = set(threading.enumerate())
    with model.start() as engine:
        with compiling_slowly(model, monkeypatch):
            for sequence_id in [submit(engine, PROMPT, 9, **matching("XY")) for _ in range(9)]:
                engine.abort(sequence_id)
            assert not engine.has_work
        assert model.text(*generate(engine, [PROMPT], 9, **matching("Z"))) == "Z"
        assert is_empty(engine)
    assert not [each for each in set(threading.enumerate()) - before if "grammar" in each.name]


def test_aborting_running_and_queued_sequences_frees_their_matchers(model):
    with model.start(max_num_seqs=1) as engine:
        ids = [submit(engine, PROMPT, 200, **matching("[0-9]{200}")) for _ in range(3)]
        while engine._guide_maker:
            engine.step()
        for sequence_id in ids:
            engine.abort(sequence_id)
        assert drain(engine, []) == [] and is_empty(engine)


def run_beside_sound_ones(model, engine, **faulty):
    ids = [submit(engine, PROMPT, 20, **faulty), submit(engine, PROMPT, 20)]
    ids += [submit(engine, PROMPT, 20, **matching("[0-9]{12}")) for _ in range(4)]
    wait_until_compiled(engine)
    failed, free, *bound = drain(engine, ids)
    assert free.tokens == generate(engine, [PROMPT], 20)[0].tokens
    assert all(re.fullmatch("[0-9]{12}", model.text(each)) for each in bound)
    assert failed.finish_reason is None and is_empty(engine)
    return failed


@pytest.mark.parametrize("overlap", [True, False])
def test_an_empty_mask_fails_its_sequence_alone(model, overlap, device):
    """F2"""
    with model.start(device, async_scheduling=overlap) as engine:
        dead_end = matching("XXY", allowed_token_ids=model.ids("X"))
        failed = run_beside_sound_ones(model, engine, **dead_end)
    assert failed.tokens == list(model.ids("XX")) and "no token can follow" in failed.failure


def test_a_grammar_that_does_not_compile_fails_its_sequence_alone(model):
    """F2"""
    with model.start() as engine:
        failed = run_beside_sound_ones(model, engine, **matching("(unclosed"))
    assert failed.tokens == [] and "cannot be compiled" in failed.failure


def replace_matcher(model, monkeypatch, pattern, make):
    special, matcher = matching(pattern)["constraint"].grammar, model.grammars.matcher
    monkeypatch.setattr(model.grammars, "matcher", lambda g: (make if g == special else matcher)(g))


@pytest.mark.parametrize("threads", [0, 2])
def test_a_matcher_that_passes_its_limits_fails_its_sequence_alone(model, threads, monkeypatch):
    """F2"""
    monkeypatch.setattr(masks, "_spare_cores", lambda: threads)
    limits, vocabulary = LLParserLimits(max_lexer_states=12), model.grammars.load_vocabulary()
    replace_matcher(
        model, monkeypatch, "[XY]{19}", lambda g: LLMatcher(vocabulary, g, limits=limits)
    )
    with model.start() as engine:
        failed = run_beside_sound_ones(model, engine, **matching("[XY]{19}"))
    assert re.fullmatch("[XY]+", model.text(failed)) and "cannot go on" in failed.failure


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("fault", [ValueError, Panic])
@pytest.mark.parametrize("method", ["consume_tokens", "unsafe_compute_mask_ptr", "is_error"])
def test_an_exception_in_a_matcher_fails_its_sequence_alone(
    model, method, fault, threads, monkeypatch
):
    """F2. The executor refuses this matcher too, so the others' masks are computed one by one."""
    real, calls = model.grammars.matcher(matching("X{9}")["constraint"].grammar), []

    class Faulty:
        def __getattr__(self, name):
            calls.append(name)
            if calls.count(method) == 3:
                raise fault("broken")
            return getattr(real, name)

    monkeypatch.setattr(masks, "_spare_cores", lambda: threads)
    replace_matcher(model, monkeypatch, "X{9}", lambda _: Faulty())
    with model.start() as engine:
        failed = run_beside_sound_ones(model, engine, **matching("X{9}"))
    assert set(failed.tokens) == set(model.ids("X"))
    assert f"{fault.__name__}: broken" in failed.failure


def test_a_grammar_without_a_tokenizer_fails_its_sequence_alone(model):
    with start_engine(model.folder) as engine:
        ids = [submit(engine, PROMPT, 5, **matching("X")), submit(engine, PROMPT, 5)]
        failed, free = drain(engine, ids)
    assert "needs a tokenizer" in failed.failure
    assert_greedy_by_reference(model.reference, PROMPT, free)


@pytest.mark.slow
def test_masks_work_through_the_kernels(model, kernel_device):
    with model.start(kernel_device) as engine:
        options = {"temperature": 1.0, "top_k": 50} | matching("[0-9]X")
        answers = generate(engine, [PROMPT], 5, **options)
        answers += generate(engine, [PROMPT], 5, presence_penalty=1, **options)
    assert all(re.fullmatch("[0-9]X", model.text(each)) for each in answers)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_masks_compile_nothing_and_make_no_launch_wait(model, dtype, monkeypatch):
    """S4"""
    import triton

    compiled = []
    with model.start("cuda", dtype=dtype, max_num_seqs=600, max_num_batched_tokens=2000) as engine:
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
        )
        forbid_waiting(engine, monkeypatch)
        for count in (1, 2, 16, 17, 513, 599):
            for options in ({"logprobs": None}, {"logprobs": 3}, {"presence_penalty": 1}):
                ids = [submit(engine, PROMPT, 4, **options)]
                options |= matching("[0-9]{2}")
                ids += [submit(engine, PROMPT, 4, **options) for _ in range(count)]
                wait_until_compiled(engine)
                assert {each.finish_reason for each in drain(engine, ids)[1:]} == {"stop"}
    assert compiled == []

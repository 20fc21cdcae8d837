"""Drafting beside the engine's other features."""

from itertools import count

import pytest
import torch

from tests.engine.test_out_of_memory import exhaust_memory, run_mixed_traffic
from tests.kernels.test_ngram import by_search
from tests.speculation.test_heads import errors_of, note_drafts
from tests.support.drafts import (
    PlainHead,
    Script,
    head_tensors,
    pinned,
    start_drafting,
    write_head,
)
from tests.support.engines import (
    drain,
    forbid_waiting,
    generate,
    generated_logits,
    random_prompts,
    start_engine,
    submit,
)
from tests.support.seeing import PLAIN_IDS, Illustrator, Reference
from tests.support.tiny_models import write_tiny_model
from tests.support.vision import VOCAB_SIZE, random_image, write_tiny_qwen_vl
from tokenmill.text.constraint import Constraint

METHODS = pytest.mark.parametrize("method", ["ngram", "eagle3"])


def speculation_by(method, folder, *sizes, depth=3, **keys):
    head = {"model": write_head(folder / "head", *sizes)} if method == "eagle3" else {}
    return pinned(depth, **head | keys)


def steps_needed(prompt, answer, depth, longest):
    text, position, steps = prompt + answer, len(prompt) + 1, 0
    while position < len(text):
        drafts, rest = by_search(text[:position], depth, longest), text[position:]
        position += 1 + next((n for n in range(depth) if rest[n : n + 1] != [drafts[n]]), depth)
        steps += 1
    return steps


def test_ngram_sees_cached_prefixes_chunks_and_its_own_answer(tmp_path, device):
    folder, (common, *ends) = (
        write_tiny_model(tmp_path, vocab_size=5),
        random_prompts([40, 3, 30], 5),
    )
    prompts = [common + end for end in ends]
    speculation = pinned(4, prompt_lookup_max=3)
    with start_drafting(folder, device, speculation, max_num_batched_tokens=16) as engine:
        for prompt in prompts:
            before = engine.stats().drafted_runs
            (answer,) = generate(engine, [prompt], 60, temperature=0.5, logprobs=None)
            steps = engine.stats().drafted_runs - before
            assert steps == steps_needed(prompt, answer.tokens, 4, 3) < 50
    assert answer.num_cached == 40


@METHODS
def test_a_step_that_runs_out_of_memory_is_taken_again(tmp_path, method):
    folder = write_tiny_model(tmp_path)
    with start_engine(folder) as engine:
        want = [each.tokens for each in run_mixed_traffic(engine)]
    for failing in (1, 4, 7):
        with start_drafting(folder, "cpu", speculation_by(method, tmp_path)) as engine:
            calls = count()
            engine._runner.model.lm_head.register_forward_pre_hook(
                lambda *_, c=calls, at=failing: exhaust_memory("cpu") if next(c) == at else None
            )
            assert [each.tokens for each in run_mixed_traffic(engine)] == want
            assert engine.stats().preemptions


@METHODS
def test_padding_and_unused_pages_reach_no_draft(tmp_path, device, method):
    """K5: five sequences in a step for eight."""
    folder, prompts = write_tiny_model(tmp_path, vocab_size=6), random_prompts([3, 9, 2, 4, 1], 6)
    speculation, outcomes = speculation_by(method, tmp_path, 6, 4), []
    for eager in (True, False):
        with start_drafting(folder, device, speculation, enforce_eager=eager) as engine:
            cache = engine._runner.cache
            for kv in [*cache.layers, cache.draft or cache.layers[0]]:
                with torch.inference_mode():
                    kv.keys.fill_(torch.nan)
                    kv.values.fill_(torch.nan)
            answers = generate(engine, prompts, 30, temperature=2.0, logprobs=None)
            outcomes.append((answers, engine.stats().accepted_tokens))
    assert outcomes[0] == outcomes[1] and outcomes[0][1] > 10


@pytest.mark.parametrize("name", ["modelopt-llama-fp8-kvfp8", "modelopt-llama4-fp8"])
def test_fp8_answers_part_only_at_a_near_tie(checkpoints, device, name):
    folder, prompts, script = checkpoints / name, random_prompts([5, 12, 30], 100), Script()
    with start_engine(folder, device, language_model_only=True) as engine:
        want, logits = generated_logits(engine, prompts, 12)
    for prompt, answer in zip(prompts, want, strict=True):
        script.teach(prompt, answer.tokens, wrong=0.2, vocab_size=100)
    with start_drafting(folder, device, script=script, language_model_only=True) as engine:
        got = generate(engine, prompts, 12, logprobs=None)
        assert engine.stats().accepted_tokens > 6
    for ours, plain, scores in zip(got, want, logits, strict=True):
        if parted := [n for n, token in enumerate(ours.tokens) if token != plain.tokens[n]]:
            row = scores[parted[0]]
            assert row.max() - row[ours.tokens[parted[0]]] < 0.1 * row.std()


class SeeingHead(PlainHead):
    """For Qwen2.5-VL, with positions on three axes."""

    def __init__(self, reference, parts, length):
        super().__init__(head_tensors(VOCAB_SIZE), reference.model, [1, 2, 1])
        self.reference, self.parts, self.length = reference, parts, length

    def streams(self, tokens):
        inputs, streams = self.reference.inputs([*self.parts, tokens[self.length :] or [0]]), []
        body = self.target.model
        hooks = [
            each.register_forward_pre_hook(lambda _, given: streams.append(given[0][0]))
            for each in (*body.language_model.layers, body.language_model.norm)
        ]
        self.target(**inputs)
        for hook in hooks:
            hook.remove()
        grid = {key: inputs[key] for key in ("mm_token_type_ids", "image_grid_thw")}
        self.positions = body.get_rope_index(inputs["input_ids"], **grid)[0][:, 0, : len(tokens)]
        return [streams[tap][: len(tokens)] for tap in self.taps]

    def positions_of(self, rows):
        drafted = self.positions[:, -1:] + torch.arange(1, 1 + rows - self.positions.shape[1])
        by_axis = torch.cat([self.positions, drafted], dim=1)
        return by_axis[[0, 0, 1, 1, 1, 2, 2, 2]].T


def test_a_head_with_three_axes_follows_an_image(tmp_path, device):
    folder = write_tiny_qwen_vl(tmp_path)
    rope = {"type": "mrope", "mrope_section": [2, 3, 3]}
    speculation = pinned(model=write_head(tmp_path / "head", VOCAB_SIZE, rope_scaling=rope))
    parts = [[10, 11, 12], random_image(140, 112), [30, 31]]
    prompt, reference = Illustrator(folder)(parts), Reference(folder)
    settings = {"vocab_size": PLAIN_IDS, "max_num_batched_tokens": 16}
    with start_drafting(
        folder, device, speculation, enforce_eager=device != "cpu", **settings
    ) as engine:
        noted = note_drafts(engine)
        (answer,) = generate(engine, [prompt], 4, logprobs=None)
    want = reference.logits([*parts, answer.tokens[:-1]])[-4:, :PLAIN_IDS]
    assert answer.tokens == want.argmax(dim=1).tolist()
    assert max(errors_of(noted, SeeingHead(reference, parts, len(prompt)))) < 1e-4


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("numbers", [{}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}], ids=str)
@METHODS
def test_after_ready_nothing_compiles_and_no_launch_waits(tmp_path, monkeypatch, method, numbers):
    """S4 and D4, at every depth."""
    import triton

    folder = write_tiny_model(tmp_path, vocab_size=1001)
    speculation = speculation_by(method, tmp_path, 1001, quantization="auto")
    limits = {"max_num_seqs": 200, "max_num_batched_tokens": 900, "max_cudagraph_capture_size": 64}
    mixes = [
        {"logprobs": None},
        {"temperature": 0.7, "top_k": 9, "logit_bias": {1: 1}},
        {"repetition_penalty": 1.2, "logprobs": 7, "prompt_logprobs": 3},
        {"constraint": Constraint(allowed_token_ids=(5, 6, 7)), "presence_penalty": 0.1},
    ]
    compiled, steps = [], count()
    with start_drafting(
        folder, "cuda", speculation, dtype="bfloat16", **limits | numbers
    ) as engine:
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
        )
        forbid_waiting(engine, monkeypatch)
        depths = engine._scheduler._depths
        most = depths.choose
        depths.choose = lambda *step, **how: min(most(*step, **how), next(steps) % 4)
        for sequences in (1, 2, 5, 17, 65, 200):
            for options in mixes:
                prompts = random_prompts([3 + n % 9 for n in range(sequences)], 1001)
                drain(engine, [submit(engine, each, 12, **options) for each in prompts])
    assert not compiled

"""Images in steps: chunks, reuse, preemption, budgets, graphs and memory."""

import gc
import weakref
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from PIL import Image

from tests.runner.test_graphs import PaddedWithoutGraphs
from tests.support.engines import (
    drain,
    forbid_waiting,
    generate,
    generated_logits,
    random_prompts,
    start_engine,
    submit,
)
from tests.support.numerics import relative_error
from tests.support.seeing import PLAIN_IDS, Illustrator, Reference, Video, assert_sees_as_reference
from tests.support.vision import random_image, write_tiny_idefics3, write_tiny_qwen_vl
from tokenmill.runner import memory
from tokenmill.runner.memory import GIB

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"
A, B = random_image(140, 112, 1), random_image(140, 112, 2)  # 20 tokens each
BEFORE, AFTER = list(range(10, 21)), list(range(30, 40))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_tiny_qwen_vl(tmp_path_factory.mktemp("qwen"))


def start(folder, device="cpu", **settings):
    return start_engine(folder, device, vocab_size=PLAIN_IDS, **settings)


def note_passes(engine):
    """Gives a list that gets, for each pass of the tower, the tokens of each picture."""
    encoder, passes = engine._runner.encoder, []
    encode = encoder.encode

    def noting(encodings):
        passes.append([len(each.slots) for each in encodings])
        encode(encodings)

    encoder.encode = noting
    return passes


def test_only_the_same_image_reuses_pages(qwen, device):
    """V1, and V6: the third answer resumes after the image, and the fourth inside it."""
    with start(qwen, device) as engine:
        passes = note_passes(engine)
        prompts = [[BEFORE, A, AFTER], [BEFORE, B, AFTER], [BEFORE, A, AFTER], [BEFORE, A, [9]]]
        cached = [assert_sees_as_reference(engine, qwen, [each])[0].num_cached for each in prompts]
    assert cached == [0, 8, 40, 24]
    assert passes == [[20], [20]]


def test_keys_cover_shape_size_pace_and_salt(qwen):
    """V1: in each pair, the token ids are equal."""
    usual = Illustrator(qwen)
    grey, wide = A.convert("L").point(lambda _: 99).convert("RGB"), A.resize((280, 56))
    thumbnail = Illustrator(qwen, mm_processor_kwargs={"max_pixels": 16 * 28 * 28})
    pairs = [
        (usual([grey, AFTER]), usual([grey.resize((112, 140)), AFTER])),
        (usual([A, AFTER]), usual([wide, AFTER])),
        (usual([A.resize((112, 84), 0), AFTER]), thumbnail([A, AFTER])),
    ]
    with start(qwen) as engine:
        for first, second in pairs:
            engine.reset_prefix_cache()
            assert first == second
            assert [generate(engine, [each], 1)[0].num_cached for each in (first, second)] == [0, 0]

        slow, fast = (usual([Video([A, B, A, B], fps), AFTER]) for fps in (1, 4))
        generate(engine, [slow], 1)
        assert generate(engine, [fast], 1)[0].num_cached == 16  # the first two frames are at time 0

        passes = note_passes(engine)
        assert generate(engine, [slow], 1, salt=b"another user")[0].num_cached == 0
        assert passes == [[20]]


@pytest.mark.parametrize("step_tokens", [1, 7, 16])
def test_chunks_that_end_inside_images(qwen, step_tokens, device):
    """V6"""
    prompts = [[BEFORE, A, [5], B, AFTER], [AFTER], [random_image(60, 200, 3), [4]]]
    with start(qwen, device, max_num_batched_tokens=step_tokens, encoder_cache_bytes=0) as engine:
        passes = note_passes(engine)
        assert_sees_as_reference(engine, qwen, prompts)
    assert passes == [[20], [20], [14]]


def test_requests_share_a_pass_within_the_budget(qwen):
    sizes = [(56, 56), (84, 56), (56, 112), (196, 196), (28, 28), (56, 28)]
    prompts = [[[7], random_image(*size, seed), [8]] for seed, size in enumerate(sizes)]
    with start(qwen, max_num_encoder_tokens=12) as engine:
        passes = note_passes(engine)
        assert_sees_as_reference(engine, qwen, prompts)
    assert passes == [[4, 6], [8], [49], [1, 2]]


def test_a_row_forgets_its_last_owners_positions(qwen, device):
    """V6"""
    with start(qwen, device, max_num_seqs=1) as engine:
        assert_sees_as_reference(engine, qwen, [[A, [3]], [AFTER], [[4], B, [3]]])


def test_placeholders_outside_an_image_are_ordinary_tokens(qwen, device):
    """V5: both prompts have one, and both answers, of which one is preempted and recomputed."""
    illustrate, reference, spare = Illustrator(qwen), Reference(qwen), 300
    placeholder = illustrate.recipe.placeholders["image"]
    embedding = reference.model.get_input_embeddings().weight.data
    embedding[spare] = embedding[placeholder]  # the same token, where transformers will not look
    prompts = [illustrate([[placeholder], each, [placeholder, 5]]) for each in (A, B)]
    room = {"kv_cache_max_tokens": 64, "enable_prefix_caching": False}
    with start_engine(qwen, device, **room) as engine:
        answers = generate(engine, prompts, 20, logit_bias={placeholder: 100})
        assert engine.stats().preemptions > 0
    for image, answer in zip((A, B), answers, strict=True):
        assert answer.tokens == [placeholder] * 20
        logits = reference.logits([[spare], image, [spare, 5], [spare] * 19])[-20:]
        want = logits.log_softmax(dim=1)[:, placeholder].tolist()
        assert answer.logprobs == pytest.approx(want, abs=1e-3)


def test_prompt_logprobs_across_an_image(qwen):
    parts = [BEFORE, A, AFTER]
    prompt = Illustrator(qwen)(parts)
    with start(qwen, max_num_batched_tokens=16) as engine:
        (answer,) = generate(engine, [prompt], 1, prompt_logprobs=0)
    want = Reference(qwen).logits(parts).log_softmax(dim=1)[range(len(prompt) - 1), prompt[1:]]
    assert list(answer.prompt_logprobs.values()) == pytest.approx(want.tolist(), abs=1e-3)


def test_the_same_bytes_in_another_shape_are_another_picture(qwen):
    """V1"""
    with start(qwen) as engine:
        for image in (A, Image.frombytes("RGB", A.size[::-1], A.tobytes())):
            assert_sees_as_reference(engine, qwen, [[image, [3, 4]]])


def test_sequences_with_the_same_image_hold_its_pixels_once(qwen):
    """V2: they share its pages, so the cache does not bound their number."""
    with start(qwen) as engine:
        prompts = [Illustrator(qwen)([image, [3]]) for image in (A, B, A, A)]
        made = [weakref.ref(each.media.pictures[0].pixels) for each in prompts]
        ids = [submit(engine, each, 2) for each in prompts]
        assert [each() is not None for each in made] == [True, True, False, False]
        first, other, *same = drain(engine, ids)
    assert same[0].logprobs == pytest.approx(first.logprobs, abs=1e-4) != other.logprobs


def test_a_picture_that_finds_no_memory_ends_its_request_and_slows_no_other(qwen, monkeypatch):
    with start(qwen) as engine:
        prompts = [BEFORE, Illustrator(qwen)([AFTER, A, [4]]), AFTER]
        wanted = [each.tokens for each in generate(engine, prompts[::2], 4)]
        tower, budget = Mock(side_effect=torch.OutOfMemoryError), engine._scheduler.step_tokens
        monkeypatch.setattr(engine._runner.model.vision, "forward", tower)
        first, failed, last = generate(engine, prompts, 4)
        assert (tower.call_count, engine._scheduler.step_tokens) == (1, budget)
    assert "too little free memory to encode" in failed.failure
    assert [first.tokens, last.tokens] == wanted


def test_a_pass_that_runs_out_of_memory_is_done_again(qwen, monkeypatch):
    with start(qwen) as engine:
        encoder = engine._runner.encoder

        def failing_once(encodings):
            monkeypatch.undo()
            raise torch.OutOfMemoryError

        monkeypatch.setattr(encoder, "encode", failing_once)
        assert_sees_as_reference(engine, qwen, [[BEFORE, A, AFTER], [B, [3]]])
        assert engine.stats().preemptions == 2


@pytest.mark.parametrize("steps", [0, 1, 3, 6, None], ids="after {} steps".format)
def test_the_engine_keeps_no_pixels_of_an_ended_request(qwen, steps):
    """V2 and F3: aborted in the line, before and inside the image, in decode, and not at all."""
    prompt = Illustrator(qwen)([BEFORE, A, AFTER])
    pixels = weakref.ref(prompt.media.pictures[0].pixels)
    with start(qwen, max_num_batched_tokens=8) as engine:
        sequence = submit(engine, prompt, 10)
        del prompt
        for _ in range(steps or 0):
            engine.step()
        assert pixels() is not None
        if steps is not None:
            engine.abort(sequence)
        gc.disable()  # pixels must not wait for a collection
        try:
            drain(engine, [sequence])
            assert pixels() is None
        finally:
            gc.enable()
        assert engine.stats().free_pages == engine.stats().total_pages


@pytest.mark.parametrize("write", [write_tiny_qwen_vl, write_tiny_idefics3])
def test_a_batch_under_graphs_is_as_each_alone_without(tmp_path, write, device):
    """V6. A CPU only pads its steps as graphs do."""
    folder = write(tmp_path)
    sizes = [(140, 112), (30, 200), (224, 224), (1, 1)]
    parts = [[AFTER], *([BEFORE[:n], random_image(*s, n), [5]] for n, s in enumerate(sizes)), [[6]]]
    prompts = list(map(Illustrator(folder), parts))
    with start(folder, device, enforce_eager=True, enable_prefix_caching=False) as engine:
        alone = [generate(engine, [each], 12)[0] for each in prompts]
    with start(folder, device) as engine:
        runner = engine._runner
        with torch.inference_mode():
            runner.encoder._features.fill_(torch.nan)  # which padding and text also gather
        if device == "cpu":
            runner._graphs = PaddedWithoutGraphs(runner)
        else:
            runner._forward = None  # so every step is a replay
        together = generate(engine, prompts, 12)
    for got, want in zip(together, alone, strict=True):
        assert got.tokens == want.tokens
        assert got.logprobs == pytest.approx(want.logprobs, abs=1e-3)


def start_7b(folder, **settings):
    """With 4 of its layers, and the whole tower."""
    defaults = {"max_num_seqs": None, "max_num_batched_tokens": None, "block_size": 32}
    dummy = {"load_format": "dummy", "dtype": "bfloat16", "hf_overrides": {"num_hidden_layers": 4}}
    budget = {"gpu_memory_utilization": 16 * GIB / torch.cuda.mem_get_info()[1]}
    return start_engine(folder, "cuda", **defaults | dummy | budget | settings)


@pytest.mark.gpu
@pytest.mark.parametrize("name, tolerance", [("7b", 0.03), ("7b-fp8", 0.1)])
def test_real_shapes_under_graphs(name, tolerance, record_property):
    """V6. FP8's tolerance is that of two runs which are each 1.3 gaps off, in other directions."""
    folder = SHAPES / f"qwen2.5-vl-{name}"
    sizes = [(640, 360), (300, 500), (28, 28)]
    parts = [[AFTER], *([BEFORE, random_image(*s, n), AFTER] for n, s in enumerate(sizes))]
    prompts = list(map(Illustrator(folder), parts))
    small = {"max_num_seqs": 8, "max_num_batched_tokens": 512, "max_model_len": 2048}
    with start_7b(folder, enforce_eager=True, enable_prefix_caching=False, **small) as engine:
        alone = [generated_logits(engine, [each], 6) for each in prompts]
    with start_7b(folder, **small) as engine:
        engine._runner._forward = None
        answers, logits = generated_logits(engine, prompts, 6)
    errors = []
    for answer, got, ([lone], [want]) in zip(answers, logits, alone, strict=True):
        fed_alike = [n for n in range(6) if answer.tokens[:n] == lone.tokens[:n]]
        errors += [relative_error(got[n], want[n]) for n in fed_alike]
    record_property("errors", errors)
    assert len(errors) > 2 * len(prompts) and max(errors) < tolerance


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("write", [write_tiny_qwen_vl, write_tiny_idefics3])
def test_a_first_image_compiles_nothing_and_no_launch_waits(tmp_path, write, monkeypatch):
    """S4"""
    import triton

    folder, compiled = write(tmp_path), []
    illustrate = Illustrator(folder)
    with start(folder, "cuda", dtype="bfloat16", quantization="fp8") as engine:
        monkeypatch.setattr(
            triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
        )
        forbid_waiting(engine, monkeypatch)
        for tokens in (1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64):
            generate(engine, [illustrate([random_image(28 * tokens, 28), [3]])], 2)
        generate(engine, [illustrate([random_image(99, 99, n), [3]]) for n in range(9)], 2)
    assert compiled == []


@pytest.mark.gpu
def test_the_largest_images_stay_inside_the_budget(record_property):
    """S6, V4 and V2: then memory is as it was, after 300 more of which a third are aborted."""
    folder = SHAPES / "qwen2.5-vl-7b-fp8"
    illustrate, before = Illustrator(folder), memory.held_bytes()
    torch.cuda.reset_peak_memory_stats()
    with start_7b(folder) as engine:
        sampled = {"temperature": 0.8, "top_p": 0.9, "logprobs": 20}
        ids = [submit(engine, each, 12, **sampled) for each in random_prompts([3] * 2000)]
        huge = [illustrate([random_image(4096, 4096, seed), [3]]) for seed in range(3)]
        assert len(huge[0]) == 16_384 + 1
        drain(engine, ids + [submit(engine, each, 2) for each in huge])
        used = torch.cuda.memory_allocated()
        for seed in range(0, 300, 3):
            sizes = [(100 + 3 * n, 1000 - 2 * n, n) for n in range(seed, seed + 3)]
            ids = [submit(engine, illustrate([random_image(*each), [3]]), 3) for each in sizes]
            engine.step()
            engine.abort(ids[1])
            drain(engine, ids)
        assert torch.cuda.memory_allocated() == used
        assert engine.stats().preemptions == 0
        budget = engine.info.memory_budget_bytes
    peak = torch.cuda.max_memory_reserved() - before + memory.DRIVER_BYTES
    record_property("peak and budget", (peak / GIB, budget / GIB))
    assert peak <= budget <= 16 * GIB

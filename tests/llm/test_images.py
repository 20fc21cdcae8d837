"""Images through `LLM`: their answers, and the work and memory behind them."""

import gc
import threading
import weakref
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from tests.support.chats import cut_short, said
from tests.support.seeing import PLAIN_IDS, Reference, Video
from tests.support.servers import wait_until
from tests.support.tiny_llm import PATIENCE_S, greedy, is_idle, open_llm, stepping_by_hand
from tests.support.vision import QWEN_IMAGE, QWEN_VIDEO, random_image, write_tiny_qwen_vl
from tokenmill import EngineError, RequestError, SamplingParams
from tokenmill.engine import batch
from tokenmill.engine.visuals import studio
from tokenmill.engine.visuals.frames import Frame
from tokenmill.media.pictures import Picture

SHORT = greedy(max_tokens=3)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_tiny_qwen_vl(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def shared_llm(qwen):
    with open_llm(qwen, max_model_len=256, max_num_seqs=4) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    yield shared_llm
    wait_until(lambda: is_idle(shared_llm))
    assert not shared_llm._frontend._studio._held_bytes


@pytest.fixture
def pixels(monkeypatch):
    """Weak references to those of every picture that is made."""
    made, make = [], Picture.of

    def noting(*arguments):
        picture = make(*arguments)
        made.append(weakref.ref(picture.pixels))
        return picture

    monkeypatch.setattr(Picture, "of", noting)
    return made


class ByHand(Executor):
    """Painters that do nothing until the test runs their tasks."""

    def __init__(self):
        self.tasks = []

    def submit(self, function, *arguments):
        self.tasks.append(lambda: function(*arguments))

    def run_backwards(self):
        while self.tasks:
            self.tasks.pop()()


@contextmanager
def painting_by_hand(llm):
    frontend = llm._frontend
    usual, frontend.painters = frontend.painters, ByHand()
    try:
        yield frontend.painters
    finally:
        frontend.painters = usual


def about(*images, text="hello"):
    return {"prompt": text, "multi_modal_data": {"image": list(images)}}


def square(seed):
    return random_image(56, 56, seed)


def tokens_of(results):
    return [[each.token_ids for each in result.outputs] for result in results]


def test_a_chat_with_images_and_a_video_is_answered_as_transformers_does(llm, qwen):
    first, second = random_image(90, 60, 1), random_image(40, 130, 2)
    video = Video([random_image(60, 60, seed) for seed in range(5)], fps=0.5)
    part = {"type": "video", "video": video.frames, "fps": video.fps}
    params = greedy(max_tokens=4, logprobs=0, allowed_token_ids=list(range(PLAIN_IDS)))
    [result] = llm.chat([said(first, "the cat", part, second)], params)

    text = f"<s>user: {QWEN_IMAGE}the cat{QWEN_VIDEO}{QWEN_IMAGE}\nassistant:"
    texts = text.replace("<|video_pad|>", "<|image_pad|>").split("<|image_pad|>")
    a, b, c, d = (llm.tokenizer.encode(each, add_special_tokens=False) for each in texts)
    reference, answer = Reference(qwen), result.outputs[0]
    parts = [a, first, b, video, c, second, d]
    assert result.prompt == text
    assert result.prompt_token_ids == reference.inputs(parts)["input_ids"][0].tolist()
    expected = reference.logits([*parts, answer.token_ids[:-1]])[-4:]
    best = expected.log_softmax(-1)[:, :PLAIN_IDS].max(-1)
    assert answer.token_ids == best.indices.tolist()
    assert answer.cumulative_logprob == pytest.approx(best.values.sum().item(), abs=1e-3)


def test_seeds_and_order_do_not_depend_on_which_worker_ends_first(qwen):
    prompts = [about(square(1), square(2)), "hello", about(square(3)), about(square(4))]
    params = SamplingParams(n=2, max_tokens=6, ignore_eos=True)
    with open_llm(qwen, seed=7) as llm:
        expected = llm.generate(prompts, params)
    with open_llm(qwen, seed=7) as llm, painting_by_hand(llm) as painters:
        handles = [llm.generate_async(prompt, params) for prompt in prompts]
        handles[1].result(PATIENCE_S)  # text does not wait
        turns = [llm._frontend._studio._take_turn() for _ in painters.tasks]
        assert len(turns) == 4  # one for each image
        for commission, part in reversed(turns):
            commission.paint(part)
        assert tokens_of(each.result(PATIENCE_S) for each in handles) == tokens_of(expected)


def test_the_images_of_one_request_are_decoded_at_once(llm, monkeypatch):
    both, decode = threading.Barrier(2, timeout=PATIENCE_S), Frame.decode
    monkeypatch.setattr(Frame, "decode", lambda frame: (both.wait(), decode(frame))[1])
    [result] = llm.generate(about(square(1), square(2)), SHORT)
    assert result.outputs[0].finish_reason == "length"


def test_a_prepared_request_can_be_submitted_again(llm):
    request = llm._frontend.prepare(about(square(5)), SHORT)
    first, second = (llm._frontend.submit([request])[0].result(PATIENCE_S) for _ in range(2))
    assert tokens_of([first]) == tokens_of([second])


def test_a_caller_may_reuse_its_image_once_the_request_has_started(llm, tmp_path):
    params = greedy(max_tokens=1, logprobs=0)
    array, image, path = np.array(square(6)), square(7), tmp_path / "frame.png"
    square(8).save(path)
    [expected] = llm.generate(about(array, image, path), params)
    with painting_by_hand(llm) as painters:
        handle = llm.generate_async(about(array, image, path), params)
        array[:] = 0
        image.close()
        square(9).save(path)
        painters.run_backwards()
    score = handle.result(PATIENCE_S).outputs[0].cumulative_logprob
    assert score == pytest.approx(expected.outputs[0].cumulative_logprob, abs=1e-4)


def test_an_image_that_is_broken_past_its_header_ends_its_request_alone(llm, caplog):
    """V4."""
    results = llm.generate([about(square(1)), about(square(2), cut_short()), "hello"], SHORT)
    assert [each.outputs[0].finish_reason for each in results] == ["length", "error", "length"]
    assert "image 1 (bytes): the JPEG file is damaged" in caplog.text
    with pytest.raises(RequestError, match=r"^image 0 \(bytes\): the JPEG file is damaged"):
        llm.generate_async(about(cut_short()), SHORT).result(PATIENCE_S)


def test_a_large_batch_decodes_only_a_little_ahead_of_the_engine(llm, pixels, monkeypatch):
    monkeypatch.setattr(studio, "AHEAD_BYTES", 3 * 56 * 56 * 3)
    prompts = [about(square(seed)) for seed in range(40)]
    prompts[9], prompts[20] = about(random_image(220, 220)), about(cut_short())  # over the budget
    requests = llm._frontend.preparer.prepare(prompts, [SHORT] * 40)
    alive = []
    with stepping_by_hand(llm, monkeypatch):
        handles = llm._frontend.submit(
            requests, on_finish=lambda _: alive.append(sum(each() is not None for each in pixels))
        )
        wait_until(lambda: len(pixels) == 3)
        assert len(llm._frontend._studio._line) == 37
    wait_until(lambda: all(each.finished for each in handles))
    assert len(pixels) == 39 and max(alive) <= 3 + 2 * 4  # those ahead, running, and just ended


def test_urgent_images_get_by_those_that_wait_but_are_bounded_too(llm, monkeypatch):
    monkeypatch.setattr(studio, "AHEAD_BYTES", 2 * 56 * 56 * 3)
    request, begun = llm._frontend.prepare(about(square(1)), SHORT), []
    with painting_by_hand(llm) as painters:
        handles = []
        for priority in (0, 0, 0, -1, -2, -3):
            handles += llm._frontend.submit([replace(request, priority=priority)])
            begun.append(len(painters.tasks))
        for handle in handles:
            handle.abort()
        wait_until(lambda: all(each.finished for each in handles))
    assert begun == [1, 2, 2, 3, 4, 4]


def test_requests_take_turns_with_the_painters(llm, monkeypatch):
    """F6: neither a long video nor many images hold up those that come later."""
    widths, decode = [], Frame.decode
    monkeypatch.setattr(Frame, "decode", lambda f: (widths.append(f.size[0]), decode(f))[1])
    video = {"prompt": "a", "multi_modal_data": {"video": [random_image(30, 30)] * 5}}
    prompts = [video, about(*[random_image(31, 31)] * 2), about(random_image(32, 32))]
    requests = llm._frontend.preparer.prepare([*prompts, about(square(1))], [SHORT] * 4)
    with painting_by_hand(llm) as painters:
        handles = llm._frontend.submit([*requests[:3], replace(requests[3], priority=-1)])
        painters.run_backwards()
    assert widths == [56, 30, 30, 31, 32, 30, 30, 31, 30]
    assert {each.result(PATIENCE_S).outputs[0].finish_reason for each in handles} == {"length"}


def test_a_request_that_has_ended_holds_no_image(llm, pixels, monkeypatch):
    """V2: however it ends, and without the collector's help."""
    frontend, kept, frames = llm._frontend, [], []

    def start(*images, params=SHORT, **options):
        request = frontend.prepare(about(*images), params)
        frames.extend(weakref.ref(each.frames[0]) for each in request.sketch.attachments)
        kept.extend(frontend.submit([request], **options))
        return kept[-1]

    gc.disable()
    try:
        kept.append(start(square(1)).result(PATIENCE_S))
        running = start(square(2), params=greedy(max_tokens=200, n=2), streaming=True)
        kept.insert(0, next(running))
        running.abort()
        broken = start(square(3), cut_short())
        wait_until(lambda: running.finished and broken.finished)
        with painting_by_hand(llm) as painters:
            half_done = start(square(4), square(5))
            painters.tasks.pop()()
            half_done.abort()
            assert half_done.result(PATIENCE_S).outputs[0].finish_reason == "abort"
            assert len(pixels) == len(frames) - 2 == 4
            wait_until(lambda: not any(each() is not None for each in pixels + frames))
            painters.run_backwards()
            assert len(pixels) == 4
    finally:
        gc.enable()


def test_pixels_that_arrive_just_after_an_abort_are_not_run(llm, monkeypatch):
    queried = llm._frontend.stats().prompt_tokens_queried
    with painting_by_hand(llm) as painters, stepping_by_hand(llm, monkeypatch):
        blocker = llm.generate_async([5], SHORT)
        handle = llm.generate_async(about(square(8)), SHORT)
        handle.abort()
        painters.run_backwards()
    assert handle.result(PATIENCE_S).outputs[0].finish_reason == "abort"
    blocker.result(PATIENCE_S)
    assert llm._frontend.stats().prompt_tokens_queried == queried + 1


def test_ctrl_c_drops_the_images_that_wait(llm, pixels, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(batch, "_REDRAW_S", 0)
    monkeypatch.setattr(batch.tqdm, "update", interrupt)
    with painting_by_hand(llm) as painters:
        with pytest.raises(KeyboardInterrupt):
            llm.generate([about(square(seed)) for seed in range(5)], SHORT)
        llm._frontend.stats()  # which comes after the aborts
        painters.run_backwards()
    assert not pixels


def test_shutting_down_does_not_wait_for_an_image(qwen, monkeypatch):
    begun, go_on, decode = threading.Event(), threading.Event(), Frame.decode

    def stuck(frame):
        begun.set()
        assert go_on.wait(PATIENCE_S)
        return decode(frame)

    monkeypatch.setattr(Frame, "decode", stuck)
    others = set(threading.enumerate())
    with open_llm(qwen) as llm:
        requests = llm._frontend.preparer.prepare([about(square(1))] * 20, [SHORT] * 20)
        handles = llm._frontend.submit(requests)
        assert begun.wait(PATIENCE_S)
    for handle in handles:
        with pytest.raises(EngineError, match="shut down"):
            handle.result(0)
    go_on.set()
    wait_until(lambda: not any("tokenmill" in t.name for t in set(threading.enumerate()) - others))

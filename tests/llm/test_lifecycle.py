import gc
import logging
import signal
import subprocess
import sys
import threading
import weakref

import pytest

import tokenmill
from tests.support.tiny_llm import PATIENCE_S, answer, greedy, is_idle, open_llm, stepping_by_hand
from tokenmill import EngineError, RequestError
from tokenmill.engine.core import Engine
from tokenmill.text.stop_strings import StopStringFilter


def run_python(code):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, capture_output=True, text=True, timeout=5 * PATIENCE_S)


def test_the_public_names_load_without_torch():
    """S1"""
    done = run_python(
        "import sys; from tokenmill import *; print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert done.stdout == "set()\n", done.stderr
    assert set(tokenmill.__all__) <= set(dir(tokenmill)) and not hasattr(tokenmill, "Engine")


def test_start_up_phases_are_logged(folder, caplog):
    """S3"""
    caplog.set_level(logging.INFO, "tokenmill")
    with open_llm(folder) as llm:
        timer = llm._frontend.timer
    assert {"imports", "config", "tokenizer", "download"} < set(timer.phases)
    assert f"ready in {timer.summary()}" in caplog.messages


def test_a_fault_in_one_requests_text_ends_it_alone(llm, monkeypatch):
    """F2"""
    expected = answer(llm, "hello", greedy())
    monkeypatch.setattr(StopStringFilter, "push", lambda *args, **options: 1 / 0)
    faulty = greedy(stop="x", n=2, max_tokens=100)
    with pytest.raises(RequestError, match="ZeroDivisionError"):
        list(llm.generate_async("hello", faulty, streaming=True))
    failed, spared = llm.generate(["hello"] * 2, [faulty, greedy()])
    assert [output.finish_reason for output in failed.outputs] == ["error"] * 2
    assert spared.outputs[0] == expected and is_idle(llm)


def test_a_fault_of_the_engine_fails_every_request(folder, monkeypatch):
    all_submitted = threading.Event()

    def faulty_step(engine):
        all_submitted.wait(PATIENCE_S)
        raise RuntimeError("the device is on fire")

    with open_llm(folder) as llm:
        monkeypatch.setattr(Engine, "step", faulty_step)
        plain, streamed = (llm.generate_async("a", streaming=flag) for flag in (False, True))
        all_submitted.set()
        for call in (
            plain.result,
            llm.reset_prefix_cache,
            lambda: next(streamed),
            lambda: llm.generate("a"),
        ):
            with pytest.raises(EngineError, match="the device is on fire"):
                call()


def test_ctrl_c_aborts_the_batch_and_leaves_the_llm_usable(llm, monkeypatch):
    expected = answer(llm, "hello", greedy())
    step, steps, interrupted = Engine.step, [], threading.Event()

    def interrupting_step(engine):
        steps.append(None)
        if len(steps) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            interrupted.wait(PATIENCE_S)
        return step(engine)

    monkeypatch.setattr(Engine, "step", interrupting_step)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["hello"] * 5, greedy(max_tokens=100))
    finally:
        signal.signal(signal.SIGINT, previous)
    interrupted.set()
    assert is_idle(llm) and len(steps) < 10
    assert answer(llm, "hello", greedy()) == expected


def test_shutdown_fails_open_requests_and_keeps_finished_ones(folder, monkeypatch):
    llm = open_llm(folder)
    finished = llm.generate_async("hello", greedy())
    result = finished.result(PATIENCE_S)
    with stepping_by_hand(llm, monkeypatch) as allow:
        running = llm.generate_async("hello", greedy(max_tokens=100))
        threading.Timer(0.2, allow, [50]).start()  # shutdown waits for a step that has begun
        llm.shutdown()
    llm.shutdown()
    for call in (running.result, lambda: llm.generate("hello")):
        with pytest.raises(EngineError, match="shut down"):
            call()
    assert finished.result() == result


def test_a_dropped_llm_frees_its_engine_without_the_garbage_collector(folder):
    llm = open_llm(folder)
    handle = llm.generate_async("hello", greedy(), streaming=True)
    llm.generate("hello", greedy())
    engine, thread = weakref.ref(llm._frontend._thread._engine), llm._frontend._thread._thread
    gc.disable()
    try:
        del llm
        assert engine() is None and not thread.is_alive()
    finally:
        gc.enable()
    assert handle.result().finished


@pytest.mark.slow
def test_a_program_can_exit_with_requests_running(folder):
    done = run_python(
        "from tokenmill import LLM, SamplingParams\n"
        f"llm = LLM({str(folder)!r}, device='cpu', skip_tokenizer_init=True)\n"
        "params = SamplingParams(n=64, max_tokens=None)\n"
        "next(llm.generate_async([1, 2], params, streaming=True))\n"
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr

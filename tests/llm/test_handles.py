import asyncio
import threading

import pytest

from tests.support.tiny_llm import PATIENCE_S, answer, greedy, is_idle, stepping_by_hand
from tokenmill import SamplingParams

PROMPT = "the cat sat on"


@pytest.mark.parametrize("stop", [(), ("a", "th")])
def test_a_streams_diffs_add_up_to_the_unstreamed_result(llm, stop):
    params = SamplingParams(n=3, seed=1, max_tokens=40, logprobs=1, stop=stop)
    updates = list(llm.generate_async(PROMPT, params, streaming=True))
    assert [update.finished for update in updates] == [False] * (len(updates) - 1) + [True]
    for expected in llm.generate(PROMPT, params)[0].outputs:
        text, token_ids, logprobs = "", [], []
        for update in updates:
            output = update.outputs[expected.index]
            text += output.text_diff
            token_ids += output.token_ids_diff
            logprobs += output.logprobs_diff
            assert (output.text, output.token_ids, output.logprobs) == (text, token_ids, logprobs)
        assert (text, token_ids) == (expected.text, expected.token_ids)
        assert output.finish_reason == expected.finish_reason


def test_a_reader_that_falls_behind_gets_one_merged_update(llm, monkeypatch):
    with stepping_by_hand(llm, monkeypatch) as allow:
        handle = llm.generate_async(PROMPT, greedy(max_tokens=30), streaming=True)
        allow(2)
        first = next(handle)
    result = handle.result(PATIENCE_S).outputs[0]
    (rest,) = handle
    assert not first.finished and first.outputs[0].finish_reason is None
    assert first.outputs[0].token_ids + rest.outputs[0].token_ids_diff == result.token_ids


def test_an_unstreamed_handle_yields_only_its_result(llm):
    (only,) = llm.generate_async(PROMPT, greedy())
    assert only.outputs[0] == answer(llm, PROMPT, greedy())


def test_handles_work_in_an_event_loop(llm):
    async def streamed():
        handle = llm.generate_async(PROMPT, greedy(), streaming=True)
        return "".join([update.outputs[0].text_diff async for update in handle])

    async def main():
        handle = llm.generate_async(PROMPT, greedy())
        return await asyncio.gather(streamed(), handle, handle.aresult())

    text, awaited, again = asyncio.run(main())
    assert text == awaited.outputs[0].text == answer(llm, PROMPT, greedy()).text
    assert awaited == again


def test_giving_up_on_a_wait_leaves_the_request_running(llm, monkeypatch):
    with stepping_by_hand(llm, monkeypatch):
        handle = llm.generate_async(PROMPT, greedy())
        with pytest.raises(TimeoutError):
            handle.result(timeout=0.01)
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(handle.aresult(), 0.01))
        assert not handle.finished
    assert handle.result(PATIENCE_S).outputs[0].finish_reason == "length"


def test_abort_keeps_what_was_generated_and_spares_the_others(llm, monkeypatch):
    params = greedy(n=2, max_tokens=50)
    expected = answer(llm, PROMPT, params)
    with stepping_by_hand(llm, monkeypatch) as allow:
        quiet, spared = llm.generate_async(PROMPT, params), llm.generate_async(PROMPT, params)
        streamed = llm.generate_async(PROMPT, params, streaming=True)
        allow(5)
        next(streamed)
        quiet.abort()
        streamed.abort()
    for handle in (quiet, streamed):
        for output in handle.result(PATIENCE_S).outputs:
            assert output.finish_reason == "abort" and 0 < len(output.token_ids) <= 6
            assert output.token_ids == expected.token_ids[: len(output.token_ids)]
            assert output.text == answer(llm, PROMPT, greedy(max_tokens=len(output.token_ids))).text
    assert spared.result(PATIENCE_S).outputs[0] == expected
    spared.abort()
    assert is_idle(llm) and spared.result().outputs[0] == expected


def test_on_finish_can_submit_more_and_its_faults_are_its_own(llm):
    frontend = llm._frontend
    request = frontend.prepare(PROMPT, greedy(max_tokens=2))
    finished, done = [], threading.Event()

    def on_finish(handle):
        finished.append(handle.result().request_id)
        if len(finished) < 3:
            frontend.submit([request], on_finish=on_finish)
            raise ZeroDivisionError
        done.set()

    frontend.submit([request], on_finish=on_finish)
    assert done.wait(PATIENCE_S) and len(set(finished)) == 3

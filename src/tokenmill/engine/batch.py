"""Running a list of requests to the end, for a caller who waits."""

import threading
from collections.abc import Sequence

from tqdm.auto import tqdm

from tokenmill.engine.frontend import Frontend
from tokenmill.engine.handle import RequestHandle
from tokenmill.engine.prompts import PreparedRequest
from tokenmill.errors import RequestError
from tokenmill.outputs import RequestOutput

_REDRAW_S = 0.2


def run_batch(
    frontend: Frontend, requests: Sequence[PreparedRequest], *, show_progress: bool
) -> list[RequestOutput]:
    """This thread sleeps until the last request ends, leaving the interpreter to the engine's."""
    finished = 0
    all_finished = threading.Event()

    def count(_: RequestHandle) -> None:
        nonlocal finished
        finished += 1
        if finished == len(requests):
            all_finished.set()

    handles: list[RequestHandle] = []
    # With disable=None, tqdm draws only on a terminal.
    disable = None if show_progress else True
    with tqdm(total=len(requests), desc="Generating", unit="prompt", disable=disable) as bar:
        try:
            handles = frontend.submit(requests, on_finish=count)
            while requests and not all_finished.wait(_REDRAW_S):
                bar.update(finished - bar.n)
            bar.update(finished - bar.n)
        except BaseException:  # above all, Ctrl-C
            for handle in handles:
                handle.abort()
            raise
    return [_outcome(handle) for handle in handles]


def _outcome(handle: RequestHandle) -> RequestOutput:
    try:
        return handle.result()
    except RequestError:  # already logged; raising would throw away every other result
        return handle._outcome()

"""Answering many prompts, each written as soon as it is finished."""

from __future__ import annotations

import os
import queue
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from tokenmill.cli.prompts import Prompt
from tokenmill.cli.results import ResultWriter
from tokenmill.cli.terminal import tell
from tokenmill.config.declare import brief
from tokenmill.errors import RequestError

if TYPE_CHECKING:
    from tokenmill.engine.frontend import Frontend
    from tokenmill.engine.handle import RequestHandle
    from tokenmill.engine.prompts import PreparedRequest

_MOST_MESSAGES = 10
_FETCHERS = 8
_MOST_FETCHED = 128  # open requests, when they hold downloaded files


class Batch:
    """A prompt's fault is its own: it is reported and counted, and the others go on."""

    def __init__(self, writer: ResultWriter) -> None:
        self.skipped = 0
        self._writer = writer
        self._written = 0
        self._tokens = 0
        self._open: dict[RequestHandle, Prompt] = {}
        self._finished: queue.SimpleQueue[RequestHandle] = queue.SimpleQueue()

    def skip(self, problem: str) -> None:
        self.skipped += 1
        if self.skipped <= _MOST_MESSAGES:
            with tqdm.external_write_mode(sys.stderr):
                tell(f"error: {problem}")

    def with_their_images(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """Skips those that name a missing file, which takes no model to find out."""
        found = []
        for prompt in prompts:
            files = (source for source in prompt.sources if isinstance(source, Path))
            if missing := next(filterfalse(os.path.exists, files), None):
                self.skip(f"{prompt.where}: found no image {brief(str(missing))}")
            else:
                found.append(prompt)
        return found

    def run(
        self,
        frontend: Frontend,
        prompts: Sequence[Prompt],
        prepare: Callable[[Prompt], PreparedRequest],
    ) -> None:
        started = time.monotonic()
        # Enough to keep the engine full, without tokenizing a huge file before the first answer.
        window = 2 * frontend.info.max_num_seqs
        if any(map(_needs_fetching, prompts)):
            window, requests = min(window, _MOST_FETCHED), _in_threads(prepare, prompts)
        else:
            requests = (partial(prepare, prompt) for prompt in prompts)
        waiting = self._prepared(prompts, requests)
        bar = tqdm(total=len(prompts), unit="prompt", leave=False, disable=None)
        with bar, closing(requests):
            try:
                while self._top_up(frontend, list(islice(waiting, window - len(self._open)))):
                    self._collect(self._finished.get())
                    bar.update()
            except KeyboardInterrupt:
                while not self._finished.empty():
                    self._collect(self._finished.get())
                bar.close()
                tell(f"Interrupted: {self._written} of {len(prompts)} results are written")
                raise
        seconds = max(time.monotonic() - started, 1e-9)
        tell(
            f"{self._written} answered, {self._tokens} tokens in {seconds:.2f} s: "
            f"{self._tokens / seconds:.1f} tokens/s"
            + (f"; {self.skipped} skipped" if self.skipped else "")
        )

    def _prepared(
        self, prompts: Sequence[Prompt], requests: Iterable[Callable[[], PreparedRequest]]
    ) -> Iterator[tuple[Prompt, PreparedRequest]]:
        for prompt, request in zip(prompts, requests, strict=True):
            try:
                yield prompt, request()
            except RequestError as error:
                self.skip(f"{prompt.where}: {error}")

    def _top_up(self, frontend: Frontend, more: list[tuple[Prompt, PreparedRequest]]) -> bool:
        """Submit `more`, and say whether any request is open."""
        if more:
            handles = frontend.submit(
                [request for _, request in more], on_finish=self._finished.put
            )
            self._open.update(zip(handles, (prompt for prompt, _ in more), strict=True))
        return bool(self._open)

    def _collect(self, handle: RequestHandle) -> None:
        prompt = self._open.pop(handle, None)
        if prompt is None:  # Ctrl-C came in the middle of submitting it
            return
        try:
            result = handle.result()
        except RequestError as error:
            self.skip(f"{prompt.where}: {error}")
            return
        self._writer.write(prompt, result)
        self._written += 1
        self._tokens += sum(len(choice.token_ids) for choice in result.outputs)


def _needs_fetching(prompt: Prompt) -> bool:
    return any(isinstance(each, str) and each[:4].lower() == "http" for each in prompt.sources)


def _in_threads(
    prepare: Callable[[Prompt], PreparedRequest], prompts: Sequence[Prompt]
) -> Generator[Callable[[], PreparedRequest], None, None]:
    """A few prompts ahead of the reader, so that their downloads overlap."""
    pool = ThreadPoolExecutor(_FETCHERS)
    ahead: deque[Future[PreparedRequest]] = deque()
    try:
        for prompt in prompts:
            ahead.append(pool.submit(prepare, prompt))
            if len(ahead) > 2 * _FETCHERS:
                yield ahead.popleft().result
        while ahead:
            yield ahead.popleft().result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)

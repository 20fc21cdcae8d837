"""The caller's end of a running request."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator, Iterator, Sequence
from copy import copy
from typing import Any

from tokenmill.engine.request import Request
from tokenmill.outputs import RequestOutput


class RequestHandle:
    """A request from `LLM.generate_async`: wait for it, await it, iterate over it or abort it.

    Iterating gives an update whenever there are new tokens if the request is streamed, and
    otherwise only the result. Leaving the loop or timing out does not abort the request.
    """

    def __init__(self, request: Request, abort: Callable[[Sequence[int]], None]) -> None:
        self._request = request
        self._abort = abort
        self._version = 0
        self._seen: list[tuple[int, int]] = []
        self._exhausted = False

    @property
    def request_id(self) -> str:
        return self._request.id

    @property
    def finished(self) -> bool:
        return self._request.finished

    def abort(self) -> None:
        """Ends it within a step, with the finish reason "abort". No effect once it has ended."""
        if not self.finished:
            self._abort(self._request.sequence_ids)

    def result(self, timeout: float | None = None) -> RequestOutput:
        """Waits for the end. Raises TimeoutError after `timeout` seconds."""
        if ended := self._request.when_finished():
            try:
                ended.result(timeout)
            except TimeoutError:
                raise TimeoutError(f"the request did not finish within {timeout} s") from None
        self._raise_if_failed()
        return self._outcome()

    async def aresult(self) -> RequestOutput:
        if ended := self._request.when_finished():
            await asyncio.wrap_future(ended)
        return self.result()

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        return self.aresult().__await__()

    def __iter__(self) -> Iterator[RequestOutput]:
        return self

    def __next__(self) -> RequestOutput:
        if self._exhausted:
            raise StopIteration
        while changed := self._request.when_newer_than(self._version):
            changed.result()
        return self._update()

    def __aiter__(self) -> AsyncIterator[RequestOutput]:
        return self

    async def __anext__(self) -> RequestOutput:
        if self._exhausted:
            raise StopAsyncIteration
        while changed := self._request.when_newer_than(self._version):
            await asyncio.wrap_future(changed)
        return self._update()

    def _update(self) -> RequestOutput:
        version, output = self._request.snapshot(self._seen)
        self._raise_if_failed()
        self._version, self._exhausted = version, output.finished
        self._seen = [(len(choice.token_ids), len(choice.text)) for choice in output.outputs]
        return output

    def _outcome(self) -> RequestOutput:
        return self._request.snapshot()[1]

    def _raise_if_failed(self) -> None:
        if error := self._request.error:
            # A copy, as the original may be shared and would collect every caller's frames.
            raise copy(error) from error.__cause__

"""Running requests on the engine's process, from the event loop."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import replace
from functools import partial

from tokenmill.engine.process.messages import Stepped
from tokenmill.engine.process.parent import EngineProcess
from tokenmill.engine.request import Request
from tokenmill.engine.router import Router
from tokenmill.engine.sequencer import Sequencer
from tokenmill.engine.visuals.attachments import frames_of
from tokenmill.engine.visuals.commission import Outcome
from tokenmill.engine.visuals.sketch import Sketch
from tokenmill.engine.visuals.studio import Studio
from tokenmill.errors import EngineError, RequestError, TokenmillError
from tokenmill.scheduler.sequence import SequenceSpec
from tokenmill.server.errors import ApiError
from tokenmill.server.limits import Allowance
from tokenmill.server.metrics import Metrics
from tokenmill.server.pacer import Pacer


class Job:
    """The engine requests behind one reply."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.changed = asyncio.Event()
        self.images_done = asyncio.Event()  # they have gone to the engine, or never will
        self.has_tokens = False
        self.error: TokenmillError | None = None
        self._unfinished = len(requests)

    @property
    def finished(self) -> bool:
        return self.error is not None or not self._unfinished

    async def change(self) -> None:
        """Waits for one since the last call: an end, or new tokens if it is streamed."""
        await self.changed.wait()
        self.changed.clear()

    def note_end(self, request: Request) -> None:
        self._unfinished -= 1
        self.error = self.error or request.error
        self.images_done.set()
        self.changed.set()


class Service:
    """`capacity` is how many sequences may be open, from arrival to the reply's last byte.

    `file_bytes` is how much their images may take before they are decoded.
    """

    def __init__(
        self,
        engine: EngineProcess,
        router: Router,
        sequencer: Sequencer,
        metrics: Metrics,
        capacity: int,
        file_bytes: int,
    ) -> None:
        self.metrics = metrics
        self.pacer = Pacer()
        self.files = Allowance(file_bytes, "the server holds too many images that wait their turn")
        self._undecoded: dict[Request, int] = {}  # what each holds of `files`
        metrics.held_back = self._undecoded
        self._studio = Studio()
        self._streams: dict[int, Job] = {}  # by sequence
        self._engine = engine
        self._router = router
        self._sequencer = sequencer
        self._sequences = Allowance(capacity, "the server's queue is full (max_queued_requests)")
        self._refusal: EngineError | None = None
        engine.on_step = self._on_step
        engine.ended.add_done_callback(lambda ended: self._on_stop(ended.result()))

    def check_health(self) -> None:
        if self._refusal is not None:
            raise copy(self._refusal)

    def preparing(self) -> AbstractContextManager[None]:
        """Holds a place for a request, or refuses it before any work has been spent on it."""
        self.check_health()
        return self._sequences.holding(1)

    def stop_accepting(self) -> None:
        self._refusal = self._refusal or EngineError("the server is shutting down")

    @contextmanager
    def running(
        self, requests: Sequence[Request], sketches: dict[Request, Sketch], *, streaming: bool
    ) -> Iterator[Job]:
        """Takes requests that differ only in their prompts. Leaving aborts what is unfinished.

        It empties `sketches`, so that the reply does not keep its images.
        """
        self.check_health()
        count = sum(len(request.choices) for request in requests)
        if count > self._sequences.size:
            raise ApiError(
                400,
                f"the request has {count} sequences, and the server holds {self._sequences.size} "
                "(max_num_seqs plus max_queued_requests)",
            )
        with self._sequences.holding(count):
            job = self._submit(requests, sketches, streaming)
            try:
                yield job
            finally:
                self.abort(job)

    def abort(self, job: Job) -> None:
        ids = [each for r in job.requests if not r.finished for each in r.sequence_ids]
        if ids:
            self._engine.abort(ids)
            self._router.on_abort(ids)

    def _submit(
        self, requests: Sequence[Request], sketches: dict[Request, Sketch], streaming: bool
    ) -> Job:
        held = {request: _file_bytes(sketch) for request, sketch in sketches.items()}
        self.files.take(sum(held.values()))
        self._undecoded |= held
        job = Job(requests)
        specs = {request: self._sequencer.number(request) for request in requests}
        if ready := [spec for request, spec in specs.items() if request not in sketches]:
            self._engine.add(ready)
            job.images_done.set()
        for request in requests:
            request.on_finish = partial(self._on_finish, job, request)
            self._router.open(request)
            self.metrics.on_open(request)
            if streaming:
                self._streams |= dict.fromkeys(request.sequence_ids, job)
            if sketch := sketches.pop(request, None):
                send = partial(self._on_decoded, job, request, specs[request])
                deliver = partial(asyncio.get_running_loop().call_soon_threadsafe, send)
                self._studio.order(request, sketch, deliver)
        return job

    def _on_decoded(self, job: Job, request: Request, spec: SequenceSpec, outcome: Outcome) -> None:
        self.files.give_back(self._undecoded.pop(request, 0))
        if isinstance(outcome, RequestError):
            self._router.refuse(request, outcome)
        elif not request.finished:
            self._engine.add([replace(spec, media=outcome)])
        job.images_done.set()

    def _on_step(self, step: Stepped) -> None:
        self.metrics.on_step(step.report, step.stats)
        if unwanted := self._router.on_step(step.report):
            self._engine.abort(unwanted)
        in_turn = []
        for new in step.report.tokens:
            if (job := self._streams.get(new.sequence_id)) is None:
                continue
            if job.has_tokens:
                in_turn.append(job.changed)
            else:  # a first token does not wait its turn, and neither does an end
                job.has_tokens = True
                job.changed.set()
        self.pacer.wake_in_turn(in_turn)

    def _on_finish(self, job: Job, request: Request) -> None:
        for sequence_id in request.sequence_ids:
            self._streams.pop(sequence_id, None)
        self.files.give_back(self._undecoded.pop(request, 0))
        job.note_end(request)
        self.metrics.on_finish(request)

    def _on_stop(self, error: EngineError) -> None:
        self._refusal = error
        self._studio.close()
        self._router.on_stop(error)


def _file_bytes(sketch: Sketch) -> int:
    return sum(frame.held_bytes for frame in frames_of(sketch.attachments))

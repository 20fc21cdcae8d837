"""Requests in, handles out: all that stands between a caller and the engine."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

from tokenmill.config.sampling import SamplingParams
from tokenmill.config.settings import Settings
from tokenmill.engine.handle import RequestHandle
from tokenmill.engine.prompts import PreparedRequest, Prompt
from tokenmill.engine.request import Request
from tokenmill.engine.router import Router
from tokenmill.engine.sequencer import Sequencer, each_choice
from tokenmill.engine.thread import EngineThread, Steppable
from tokenmill.engine.traits import ModelTraits
from tokenmill.engine.visuals.commission import Outcome
from tokenmill.engine.visuals.studio import Studio
from tokenmill.errors import RequestError
from tokenmill.runner.timing import PhaseTimer
from tokenmill.scheduler.news import SchedulerStats
from tokenmill.scheduler.sequence import SequenceSpec
from tokenmill.text.chat import Message
from tokenmill.text.grammar import Grammars
from tokenmill.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Frontend:
    """Safe to use from any thread. The engine stops when this is closed or dropped, or at exit."""

    def __init__(
        self,
        engine: Steppable,
        traits: ModelTraits,
        tokenizer: Tokenizer | None,
        grammars: Grammars | None,
        settings: Settings,
        timer: PhaseTimer,
    ) -> None:
        self.info = engine.info
        self.tokenizer = tokenizer
        self.preparer = traits.preparer(tokenizer, grammars, settings, self.info.max_model_len)
        self.timer = timer
        self._sequencer = Sequencer(traits.eos_ids, settings.seed)
        # Neither the thread nor the router may refer back to this object, or it is never dropped.
        self._router = Router(tokenizer)
        self._thread = EngineThread(engine, self._router)
        self.wake_engine_thread = self._thread.wake
        self._studio = Studio()
        self._stop_thread = weakref.finalize(self, self._thread.stop)

    @property
    def painters(self) -> Executor:
        """The threads that decode and resize images."""
        return self._studio.painters

    @painters.setter
    def painters(self, painters: Executor) -> None:
        self._studio.painters = painters

    def prepare(self, prompt: Prompt, params: SamplingParams | None) -> PreparedRequest:
        return self.preparer.prepare([prompt], [params])[0]

    def prepare_chat(
        self, messages: Sequence[Message], params: SamplingParams | None, **template_options: Any
    ) -> PreparedRequest:
        return self.preparer.prepare_chats([messages], [params], **template_options)[0]

    def submit(
        self,
        prepared: Sequence[PreparedRequest],
        *,
        streaming: bool = False,
        on_finish: Callable[[RequestHandle], None] | None = None,
    ) -> list[RequestHandle]:
        """The engine sees them before its next step, or once their images are decoded.

        `on_finish` runs in the engine's thread, however a request ends. It may submit more
        requests, but must not wait for any.
        """
        requests = [Request(each, self.tokenizer, streaming=streaming) for each in prepared]
        handles = [RequestHandle(request, self._thread.abort) for request in requests]
        specs: list[SequenceSpec] = []
        with self._thread.accepting:
            self._thread.check_running()
            try:
                for each, request, handle in zip(prepared, requests, handles, strict=True):
                    whole = self._sequencer.number(request)
                    request.on_finish = partial(on_finish, handle) if on_finish else None
                    self._router.open(request)
                    if each.sketch is None:
                        specs += each_choice(whole)
                    else:
                        deliver = partial(_deliver, self._thread, self._router, request, whole)
                        self._studio.order(request, each.sketch, deliver)
                self._thread.add(specs)
            except BaseException:  # Ctrl-C, after which the caller has no handle to abort
                self._thread.abort([id_ for each in requests for id_ in each.sequence_ids])
                raise
        return handles

    def stats(self) -> SchedulerStats:
        return self._thread.stats()

    def reset_prefix_cache(self) -> None:
        self._thread.reset_prefix_cache()

    def close(self) -> None:
        self._studio.close()
        self._stop_thread()


def _deliver(
    thread: EngineThread, router: Router, request: Request, whole: SequenceSpec, outcome: Outcome
) -> None:
    """A request ends only in the engine's thread, so only there is it known to be still wanted."""

    def decide() -> list[SequenceSpec]:
        if request.finished:
            return []
        if isinstance(outcome, RequestError):
            logger.error("request %s failed: %s", request.id, outcome)
            router.refuse(request, outcome)
            return []
        return each_choice(replace(whole, media=outcome))

    thread.add_later(decide)

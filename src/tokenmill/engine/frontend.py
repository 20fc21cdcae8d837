"""Requests in, handles out: all that stands between a caller and the engine."""

from __future__ import annotations

import hashlib
import random
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tokenmill.config.sampling import SamplingParams
from tokenmill.engine.handle import RequestHandle
from tokenmill.engine.prompts import PreparedRequest, Preparer, Prompt
from tokenmill.engine.request import Request
from tokenmill.engine.router import Router
from tokenmill.engine.thread import EngineThread
from tokenmill.scheduler.scheduler import SchedulerStats
from tokenmill.scheduler.sequence import SequenceSpec
from tokenmill.text.chat import Message
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.engine.core import Engine
    from tokenmill.runner.timing import PhaseTimer


class Frontend:
    """Safe to use from any thread. The engine stops when this is closed or dropped, or at exit."""

    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer | None,
        *,
        eos_ids: frozenset[int],
        sampling_defaults: Mapping[str, float],
        seed: int | None,
        timer: PhaseTimer,
    ) -> None:
        self.info = engine.info
        self.tokenizer = tokenizer
        self.timer = timer
        self.preparer = Preparer(
            tokenizer,
            vocab_size=self.info.vocab_size,
            max_model_len=self.info.max_model_len,
            sampling_defaults=sampling_defaults,
        )
        self._eos_ids = eos_ids
        self._seeds = random.Random(seed)
        self._next_id = 0
        # Neither the thread nor the router may refer back to this object, or it is never dropped.
        self._router = Router(tokenizer)
        self._thread = EngineThread(engine, self._router)
        self._stop_thread = weakref.finalize(self, self._thread.stop)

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
        """The engine sees all of them before its next step.

        `on_finish` runs in the engine's thread, however a request ends. It may submit more
        requests, but must not wait for any.
        """
        requests = [Request(each, self.tokenizer, streaming=streaming) for each in prepared]
        handles = [RequestHandle(request, self._thread.abort) for request in requests]
        specs: list[SequenceSpec] = []
        with self._thread.accepting:
            self._thread.check_running()
            for request, handle in zip(requests, handles, strict=True):
                first_id = self._next_id
                self._next_id += len(request.choices)
                request.sequence_ids = range(first_id, self._next_id)
                request.on_finish = partial(on_finish, handle) if on_finish else None
                self._router.open(request)
                specs += self._sequences_of(request)
            self._thread.add(specs)
        return handles

    def stats(self) -> SchedulerStats:
        return self._thread.stats()

    def reset_prefix_cache(self) -> None:
        self._thread.reset_prefix_cache()

    def close(self) -> None:
        self._stop_thread()

    def _sequences_of(self, request: Request) -> list[SequenceSpec]:
        prepared, params = request.prepared, request.prepared.params
        seed = self._seeds.getrandbits(63) if params.seed is None else params.seed
        # Only the first choice scores the prompt, which leaves the rest free to use cached pages.
        unscored = params
        if params.prompt_logprobs is not None and params.n > 1:
            unscored = replace(params, prompt_logprobs=None)
        return [
            SequenceSpec(
                id=sequence_id,
                prompt=prepared.prompt_token_ids,
                params=unscored if index else params,
                max_tokens=prepared.max_tokens,
                seed=_choice_seed(seed, index),
                eos_ids=frozenset() if params.ignore_eos else self._eos_ids,
            )
            for index, sequence_id in enumerate(request.sequence_ids)
        ]


def _choice_seed(seed: int, index: int) -> int:
    """Hashed, since with `seed + index` neighbouring seeds would share most of their choices."""
    digest = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1

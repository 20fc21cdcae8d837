"""From a request to the sequences that the scheduler runs for it."""

import hashlib
import random
from dataclasses import replace

from tokenmill.engine.request import Request
from tokenmill.scheduler.sequence import SequenceSpec


class Sequencer:
    """Deals out ids and seeds. For one thread at a time."""

    def __init__(self, eos_ids: frozenset[int], seed: int | None) -> None:
        self._eos_ids = eos_ids
        self._seeds = random.Random(seed)
        self._next_id = 0

    def number(self, request: Request) -> SequenceSpec:
        """Gives the request its ids. Returns one spec for all its choices; see `each_choice`."""
        prepared, params = request.prepared, request.prepared.params
        request.sequence_ids = range(self._next_id, self._next_id + params.n)
        self._next_id += params.n
        # A finished grammar allows nothing but an end of sequence.
        endless = params.ignore_eos and params.structured_outputs is None
        return SequenceSpec(
            id=request.sequence_ids.start,
            prompt=prepared.prompt_token_ids,
            params=params,
            max_tokens=prepared.max_tokens,
            seed=self._seeds.getrandbits(63) if params.seed is None else params.seed,
            eos_ids=frozenset() if endless else self._eos_ids,
            priority=prepared.priority,
            cache_salt=prepared.cache_salt,
            constraint=prepared.constraint,
        )


def each_choice(whole: SequenceSpec) -> list[SequenceSpec]:
    # Only the first choice scores the prompt, which leaves the rest free to use cached pages.
    params = unscored = whole.params
    if params.prompt_logprobs is not None and params.n > 1:
        unscored = replace(params, prompt_logprobs=None)
    return [
        replace(
            whole,
            id=whole.id + index,
            params=unscored if index else params,
            seed=_choice_seed(whole.seed, index),
        )
        for index in range(params.n)
    ]


def _choice_seed(seed: int, index: int) -> int:
    """Hashed, since with `seed + index` neighbouring seeds would share most of their choices."""
    digest = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1

"""The masks of a step's constrained sequences. A fault in one of them is that sequence's alone."""

import logging
from collections.abc import Iterable

import numpy as np
from llguidance import LLExecutor
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par

from tokenmill.engine.cores import count_cores
from tokenmill.engine.guide import Bits, Guide
from tokenmill.errors import RequestError
from tokenmill.kernels.launch import cdiv
from tokenmill.runner.token_masks import TokenMasks
from tokenmill.scheduler.plan import StepPlan
from tokenmill.scheduler.sequence import Sequence

logger = logging.getLogger(__name__)

Failure = tuple[int, str]  # a sequence id, and a message for the user
Constrained = dict[int, Sequence]  # by their place among a step's sampled tokens

_MOST_THREADS = 16
_FEWEST_IN_PARALLEL = 4  # fewer masks take less time than waking the threads


class Masks:
    """Keeps the guide of each constrained sequence that the scheduler has."""

    def __init__(self, vocab_size: int) -> None:
        self._words = cdiv(vocab_size, 32)
        self._guides: dict[int, Guide] = {}
        self._started: dict[int, Sequence] = {}  # so that those still queued cost a step nothing
        self._threads = _spare_cores()
        self._executor: LLExecutor | None = None

    def add(self, guide: Guide) -> None:
        self._guides[guide.spec.id] = guide

    def forget(self, sequence_id: int) -> None:
        self._guides.pop(sequence_id, None)
        self._started.pop(sequence_id, None)

    def forget_finished(self) -> None:
        for sequence in [each for each in self._started.values() if each.finished]:
            self.forget(sequence.spec.id)

    def find_constrained(self, plan: StepPlan) -> Constrained:
        """Those that this plan samples. Every plan must come by here."""
        if self._guides:
            self._started.update((s.spec.id, s) for s in plan.admitted if s.spec.constraint)
        if not self._started:
            return {}
        return {index: each for index, each in enumerate(plan.sampled) if each.spec.constraint}

    def compute(
        self, constrained: Constrained, drafts: list[list[int]] | None = None
    ) -> tuple[TokenMasks, list[Failure]]:
        """Once all earlier tokens are committed. What a failed sequence samples is meaningless.

        With `drafts` for each decode, there are masks for its run as far as they may stand.
        """
        guides, failures = {}, []
        for index, sequence in constrained.items():
            if sequence.finished:
                continue
            try:
                (guide := self._guides[sequence.spec.id]).follow(sequence.tokens)
                guides[index] = guide
            except BaseException as fault:
                failures.append((sequence.spec.id, describe_fault(fault)))
        masks = self._fill(guides, failures)
        return self._look_ahead(guides, masks, drafts) if drafts else masks, failures

    def close(self) -> None:
        self._executor = None  # which ends its threads
        self._guides.clear()
        self._started.clear()

    def _fill(self, guides: dict[int, Guide], failures: list[Failure]) -> TokenMasks:
        """A guide that fails gets no mask."""
        bits = np.full((len(guides), self._words), -1, dtype=np.int32)
        is_filled = self._fill_in_parallel(guides.values(), bits)
        failed_rows = []
        for row, guide in enumerate(guides.values()):
            try:
                if guide.matcher and not is_filled:
                    fill_next_token_bitmask(guide.matcher, bits, row)
                guide.narrow(bits[row])
            except BaseException as fault:
                failures.append((guide.spec.id, describe_fault(fault)))
                failed_rows.append(row)
        masks = TokenMasks(np.fromiter(guides, np.int32), bits)
        return TokenMasks(*(np.delete(c, failed_rows, 0) for c in masks)) if failed_rows else masks

    def _look_ahead(
        self, guides: dict[int, Guide], first: TokenMasks, drafts: list[list[int]]
    ) -> TokenMasks:
        """A fault here only ends the run: the sequence itself may never come this way."""
        by_place, width = [first], 1 + len(drafts[0])
        for place in range(width - 1):
            ahead = {}
            for index, bits in zip(by_place[-1].indices.tolist(), by_place[-1].bits, strict=True):
                guide = guides[index]
                if index < len(drafts) and guide.goes_on_after(drafts[index][place], bits):
                    try:
                        fork = guide if place else guide.fork()
                        fork.take([drafts[index][place]])
                        ahead[index] = fork
                    except BaseException as fault:
                        logger.debug("not following a draft: %s", describe_fault(fault))
            by_place.append(self._fill(guides := ahead, failures=[]))
        rows = np.concatenate([each.indices * width + place for place, each in enumerate(by_place)])
        order = rows.argsort()
        return TokenMasks(rows[order], np.concatenate([each.bits for each in by_place])[order])

    def _fill_in_parallel(self, guides: Iterable[Guide], bits: Bits) -> bool:
        """False if that is not worth it, or if it fails and the culprit remains to be found."""
        matchers = [(each.matcher, row) for row, each in enumerate(guides) if each.matcher]
        if self._threads < 2 or len(matchers) < _FEWEST_IN_PARALLEL:
            return False
        try:
            self._executor = self._executor or LLExecutor(self._threads)
            fill_next_token_bitmask_par(self._executor, matchers, bits)
        except BaseException as fault:
            logger.debug("computing masks one by one: %s", describe_fault(fault))
            return False
        return True


def describe_fault(fault: BaseException) -> str:
    """A panic in llguidance is no `Exception`, so callers catch all; interrupts go on from here."""
    if isinstance(fault, KeyboardInterrupt | SystemExit):
        raise fault
    if isinstance(fault, RequestError):
        return str(fault)
    return f"the constraint on the output failed: {type(fault).__name__}: {fault}"


def _spare_cores() -> int:
    """Half of this process's, as the front end and the compiling of grammars need some too."""
    return min(count_cores() // 2, _MOST_THREADS)

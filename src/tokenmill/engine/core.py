"""The step loop's body: tokens in, tokens out."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np
import torch
from transformers import PreTrainedConfig

from tokenmill.config.settings import Settings
from tokenmill.engine.blueprint import Blueprint
from tokenmill.engine.guide_maker import GuideMaker
from tokenmill.engine.masks import Constrained, Failure, Masks, describe_fault
from tokenmill.engine.report import StepReport
from tokenmill.parallel.ranks import ALONE, Ranks
from tokenmill.runner.device import check_machine
from tokenmill.runner.encoder import PictureTooLargeError
from tokenmill.runner.memory import is_out_of_memory
from tokenmill.runner.results import PendingResult
from tokenmill.runner.timing import PhaseTimer
from tokenmill.runner.token_masks import TokenMasks
from tokenmill.scheduler.news import SchedulerStats
from tokenmill.scheduler.plan import Step, StepPlan
from tokenmill.scheduler.sequence import SequenceSpec
from tokenmill.text.grammar import Grammars

if TYPE_CHECKING:  # takes seconds to import
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

GRAMMAR_WAIT_S = 0.003  # with nothing else to do; short, since new requests wait as long
_NO_ROOM_TO_ENCODE = "the device has too little free memory to encode an image this large"


class Engine:
    """For one thread at a time. `vocab_size` is the tokenizer's, if that has fewer ids.

    On several ranks, `ranks/lockstep.py` makes the calls that must match.
    """

    def __init__(
        self,
        source: "Path | PreTrainedModel",
        config: PreTrainedConfig,
        settings: Settings,
        *,
        vocab_size: int | None = None,
        grammars: Grammars | None = None,
        timer: PhaseTimer | None = None,
        ranks: Ranks = ALONE,
        announce: Callable[[Step], None] | None = None,
    ) -> None:
        assert ranks.count == settings.tensor_parallel_size
        self._device = check_machine(settings)
        blueprint = Blueprint(source, config, settings)
        all_ids = config.get_text_config().vocab_size
        vocab_size = min(vocab_size or all_ids, all_ids)
        with self._on_device():
            self._runner, self._scheduler, self.info = blueprint.build(
                self._device, vocab_size, timer or PhaseTimer(), ranks, announce
            )
        self._is_alone = ranks is ALONE
        self._holds_up_others = settings.enable_attention_dp and not self._is_alone
        self._overlap = settings.async_scheduling
        self._in_flight: tuple[StepPlan, PendingResult] | None = None
        self._guide_maker = GuideMaker(grammars, vocab_size)
        self._masks = Masks(vocab_size)
        self._failures: list[Failure] = []  # not yet reported
        # Sequences that share an image share its pages, so the cache would not bound their copies.
        self._pixels: WeakValueDictionary[bytes, np.ndarray] = WeakValueDictionary()
        logger.info("%s", self.info)

    def add(self, spec: SequenceSpec) -> None:
        """A sequence with a constraint joins the line once that has been compiled."""
        if spec.media is not None:
            spec.media.share_pixels(self._pixels)
        if spec.constraint is None:
            self._scheduler.add(spec)
        else:
            self._guide_maker.order(spec)

    def abort(self, sequence_id: int) -> None:
        self._guide_maker.cancel(sequence_id)
        self._masks.forget(sequence_id)
        self._scheduler.abort(sequence_id)

    @property
    def has_work(self) -> bool:
        return self._can_step or bool(self._guide_maker)

    def step(self) -> StepReport:
        """Launch the next step, then read the one before it, so that the device never idles."""
        if self._guide_maker:
            self._add_compiled()
        launch_time = time.monotonic()
        if (plan := self._scheduler.plan()) is None:
            with self._on_device():
                self._runner.stand_by()
            report = self._read_in_flight()
        else:
            report = self._run(plan)
        failures, self._failures = self._failures, []
        if (team := self._runner.team).balancer is not None:
            report.imbalance.update(team.balancer.take_imbalance())
            if team.peers is ALONE and not self._scheduler.has_work:
                self.record_load()
        return replace(report, launch_time=launch_time, failures=failures)

    def join(self, step: Step) -> None:
        """Compute this rank's share of a step that rank 0 has planned."""
        with self._on_device():
            self._runner.join(step)

    def record_load(self) -> None:
        """When the last request has ended. Under attention DP, on all ranks."""
        if (balancer := self._runner.team.balancer) is not None:
            with self._on_device():
                balancer.record()

    def reset_prefix_cache(self) -> None:
        self._scheduler.reset_prefix_cache()

    def stats(self) -> SchedulerStats:
        stats = self._scheduler.stats()
        return replace(stats, waiting=stats.waiting + len(self._guide_maker))

    def close(self) -> None:
        """End the threads, and give the device's memory back."""
        self._guide_maker.close()
        self._masks.close()
        self._in_flight = None
        if self.__dict__.pop("_runner", None) is not None and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            torch.cuda.empty_cache()

    @property
    def _can_step(self) -> bool:
        return self._in_flight is not None or self._scheduler.has_work

    def _add_compiled(self) -> None:
        timeout = 0 if self._can_step or self._holds_up_others else GRAMMAR_WAIT_S
        for sequence_id, compiled in self._guide_maker.take_done(timeout):
            try:
                guide = compiled.result()
                self._scheduler.add(guide.spec)
            except BaseException as fault:
                self._failures.append((sequence_id, describe_fault(fault)))
            else:
                self._masks.add(guide)

    def _run(self, plan: StepPlan) -> StepReport:
        admitted = [each.spec.id for each in plan.admitted if not each.most_computed]
        constrained = self._masks.find_constrained(plan)
        report = pending = None
        picture_failed = False
        try:
            with self._on_device():
                if constrained:
                    # Masks depend on the tokens in flight. The forward pass hides the time of both.
                    unsampled = self._runner.forward(plan)
                    report = self._read_in_flight()
                    masks = self._compute_masks(constrained, unsampled.read_drafts())
                    pending = self._runner.sample(unsampled, masks)
                else:
                    pending = self._runner.launch(plan)
        except RuntimeError as error:
            picture_failed = isinstance(error, PictureTooLargeError)
            # Other ranks would be left in the middle of the step.
            can_retreat = self._is_alone and (self._scheduler.step_tokens > 1 or picture_failed)
            if not (is_out_of_memory(error) and can_retreat):
                raise
        report = report or self._read_in_flight()
        if pending is None:
            (self._give_up_picture if picture_failed else self._retreat)(plan)
            return report
        self._in_flight = plan, pending
        if not self._overlap:
            report = self._read_in_flight()
        report.admitted.extend(admitted)
        return report

    def _read_in_flight(self) -> StepReport:
        """Where the host waits for the device."""
        if self._in_flight is None:
            return StepReport([], None, [])
        (plan, pending), self._in_flight = self._in_flight, None
        result = pending.wait()
        tokens = self._scheduler.commit(plan, result.tokens, result.seconds)
        self._masks.forget_finished()
        return StepReport(tokens, result.logprobs, result.prompt_logprobs)

    def _compute_masks(self, sequences: Constrained, drafts: list[list[int]] | None) -> TokenMasks:
        masks, failures = self._masks.compute(sequences, drafts)
        for sequence_id, _ in failures:
            self.abort(sequence_id)  # which discards the token that this step samples for it
        self._failures += failures
        return masks

    def _give_up_picture(self, plan: StepPlan) -> None:
        self._scheduler.undo(plan, shrink=False)
        for chunk in plan.chunks:
            spec = chunk.sequence.spec
            pictures = spec.media.within(chunk.start, chunk.stop) if spec.media else []
            if any(each.pixels is plan.encodings[0].pixels for each in pictures):
                self.abort(spec.id)
                self._failures.append((spec.id, _NO_ROOM_TO_ENCODE))
        logger.warning(
            "An image of %d tokens ran out of memory. Running sequences are recomputed. If this "
            "recurs, lower gpu_memory_utilization, or the size of images with mm_processor_kwargs.",
            len(plan.encodings[0].slots),
        )

    def _retreat(self, plan: StepPlan) -> None:
        self._scheduler.undo(plan)
        logger.warning(
            "A step of %d tokens ran out of memory. Running sequences are recomputed, in steps of "
            "%d tokens at first. If this recurs, lower gpu_memory_utilization or "
            "max_num_batched_tokens.",
            plan.num_tokens,
            self._scheduler.step_tokens,
        )

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        current = torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()
        with torch.inference_mode(), current:
            yield

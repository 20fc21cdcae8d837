"""The step loop's body: tokens in, tokens out."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedConfig

from tokenmill.config.settings import Settings
from tokenmill.engine.info import EngineInfo
from tokenmill.engine.report import StepReport
from tokenmill.errors import SettingsError
from tokenmill.models.cost import ModelCost, format_name
from tokenmill.models.factory import NativeFactory
from tokenmill.runner.device import check_formats, check_machine, choose_dtype, device_name
from tokenmill.runner.memory import is_out_of_memory
from tokenmill.runner.results import PendingResult
from tokenmill.runner.startup import start_runner
from tokenmill.runner.timing import PhaseTimer
from tokenmill.scheduler.plan import StepPlan
from tokenmill.scheduler.scheduler import Scheduler, SchedulerStats
from tokenmill.scheduler.sequence import SequenceSpec

if TYPE_CHECKING:
    from tokenmill.text.grammar import Grammars

logger = logging.getLogger(__name__)


class Engine:
    """For one thread at a time. `vocab_size` is the tokenizer's, if that has fewer ids."""

    def __init__(
        self,
        folder: Path,
        config: PreTrainedConfig,
        settings: Settings,
        *,
        vocab_size: int | None = None,
        grammars: "Grammars | None" = None,
        timer: PhaseTimer | None = None,
    ) -> None:
        self._device = device = check_machine(settings)
        factory = NativeFactory(folder, config, settings)
        quantization = factory.quantization
        check_formats(quantization, device)
        dtype = choose_dtype(settings.dtype, config.dtype, device)
        vocab_size = min(vocab_size or config.vocab_size, config.vocab_size)
        try:
            with self._on_device():
                started = start_runner(
                    factory, settings, device, dtype, vocab_size, timer or PhaseTimer()
                )
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise SettingsError(
                f"the model does not fit in the free memory of {device_name(device)}: use FP8, or "
                "lower kv_cache_memory_bytes, max_num_seqs or max_num_batched_tokens"
            ) from error

        self._runner, layout, capacity = started.runner, started.layout, started.runner.capacity
        self._scheduler = Scheduler(
            num_pages=capacity.num_pages,
            page_size=layout.page_size,
            windows=layout.windows,
            max_num_seqs=capacity.max_num_seqs,
            max_num_batched_tokens=capacity.max_num_batched_tokens,
            enable_prefix_caching=settings.enable_prefix_caching,
        )
        self._overlap = settings.async_scheduling
        self._in_flight: tuple[StepPlan, PendingResult] | None = None
        self.info = EngineInfo(
            device=str(device),
            device_name=device_name(device),
            dtype=format_name(dtype),
            weight_format=quantization.stored or quantization.on_load or format_name(dtype),
            kv_cache_format=format_name(layout.widest.dtype),
            max_model_len=capacity.max_model_len,
            vocab_size=config.vocab_size,
            max_num_seqs=capacity.max_num_seqs,
            max_num_batched_tokens=capacity.max_num_batched_tokens,
            kv_cache_tokens=capacity.num_pages * layout.page_size // len(layout.groups),
            memory_budget_bytes=started.memory_budget,
            cost=ModelCost.of(self._runner.model),
        )
        logger.info("%s", self.info)

    def add(self, spec: SequenceSpec) -> None:
        self._scheduler.add(spec)

    def abort(self, sequence_id: int) -> None:
        self._scheduler.abort(sequence_id)

    @property
    def has_work(self) -> bool:
        return self._in_flight is not None or self._scheduler.has_work

    def step(self) -> StepReport:
        """Launch the next step, then read the one before it, so that the device never idles."""
        launched, admitted, now = None, [], time.monotonic()
        if (plan := self._scheduler.plan()) is not None:
            admitted = [s.spec.id for s in plan.admitted if not s.most_computed]
            with self._on_device():
                launched = plan, self._runner.launch(plan)
        if self._overlap:
            launched, self._in_flight = self._in_flight, launched
        if launched is None:
            return StepReport([], None, [], admitted, now)
        plan, pending = launched
        result = pending.wait()
        tokens = self._scheduler.commit(plan, result.tokens)
        return StepReport(tokens, result.logprobs, result.prompt_logprobs, admitted, now)

    def reset_prefix_cache(self) -> None:
        self._scheduler.reset_prefix_cache()

    def stats(self) -> SchedulerStats:
        return self._scheduler.stats()

    def close(self) -> None:
        """Give the device's memory back."""
        self._in_flight = None
        if self.__dict__.pop("_runner", None) is not None and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            torch.cuda.empty_cache()

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        current = torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()
        with torch.inference_mode(), current:
            yield

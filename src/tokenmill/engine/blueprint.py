"""From a config and the settings to the parts of an engine."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from transformers import PreTrainedConfig

from tokenmill.autodeploy.choice import choose_factory
from tokenmill.config.settings import Settings
from tokenmill.engine.info import EngineInfo
from tokenmill.errors import SettingsError
from tokenmill.media.recipes import load_recipe
from tokenmill.models.cost import ModelCost, format_name
from tokenmill.models.factory import NativeFactory
from tokenmill.models.formats import weight_format
from tokenmill.parallel.ranks import Ranks
from tokenmill.runner.device import choose_dtype, device_name
from tokenmill.runner.drafting.plan import DraftPlan
from tokenmill.runner.memory import is_out_of_memory
from tokenmill.runner.runner import Runner
from tokenmill.runner.startup import Started, start_runner
from tokenmill.runner.timing import PhaseTimer
from tokenmill.scheduler.plan import Step
from tokenmill.scheduler.scheduler import Scheduler

if TYPE_CHECKING:  # takes seconds to import
    from transformers import PreTrainedModel


class Parts(NamedTuple):
    runner: Runner
    scheduler: Scheduler
    info: EngineInfo


class Blueprint:
    """Making one runs the checks that need no weights."""

    def __init__(
        self, source: "Path | PreTrainedModel", config: PreTrainedConfig, settings: Settings
    ) -> None:
        self._config, self._settings = config, settings
        self._factory = choose_factory(source, config, settings)
        self.is_native = isinstance(self._factory, NativeFactory)
        self.drafts = DraftPlan(config, settings) if settings.speculation else None
        self.recipe = None  # AutoDeploy serves only text
        if self.is_native and isinstance(source, Path):
            self.recipe = load_recipe(source, config, settings)

    def build(
        self,
        device: torch.device,
        vocab_size: int,
        timer: PhaseTimer,
        ranks: Ranks,
        announce: Callable[[Step], None] | None,
    ) -> Parts:
        """Loads the weights. `vocab_size` counts the ids that may be sampled."""
        dtype = choose_dtype(self._settings.dtype, self._config.dtype, device)
        try:
            started = start_runner(
                self._factory,
                self._settings,
                recipe=self.recipe,
                drafts=self.drafts,
                device=device,
                dtype=dtype,
                vocab_size=vocab_size,
                timer=timer,
                ranks=ranks,
                announce=announce,
            )
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise SettingsError(
                f"the model does not fit in the free memory of {device_name(device)}: use FP8, or "
                "lower kv_cache_memory_bytes, max_num_seqs or max_num_batched_tokens"
            ) from error
        return Parts(started.runner, self._scheduler(started), self._info(started, device, dtype))

    def _scheduler(self, started: Started) -> Scheduler:
        layout, capacity, encoder = started.layout, started.runner.capacity, started.runner.encoder
        return Scheduler(
            num_pages=capacity.num_pages,
            page_size=layout.page_size,
            windows=layout.windows,
            max_num_seqs=capacity.max_num_seqs,
            max_num_batched_tokens=capacity.max_num_batched_tokens,
            enable_prefix_caching=self._settings.enable_prefix_caching,
            feature_room=encoder.plan.room if encoder else None,
            depths=self.drafts.depths() if self.drafts else None,
            sees_next_token=layout.draft is not None,
        )

    def _info(self, started: Started, device: torch.device, dtype: torch.dtype) -> EngineInfo:
        layout, capacity, model = started.layout, started.runner.capacity, started.runner.model
        return EngineInfo(
            device=str(device),
            device_name=device_name(device),
            dtype=format_name(dtype),
            weight_format=weight_format(model),
            kv_cache_format=format_name(layout.widest.dtype),
            max_model_len=capacity.max_model_len,
            vocab_size=self._config.get_text_config().vocab_size,
            max_num_seqs=capacity.max_num_seqs,
            max_num_batched_tokens=capacity.max_num_batched_tokens,
            kv_cache_tokens=capacity.num_pages * layout.page_size // len(layout.groups),
            memory_budget_bytes=started.memory_budget,
            cost=ModelCost.of(model),
            speculation=str(self.drafts) if self.drafts else None,
        )

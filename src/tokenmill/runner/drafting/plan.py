"""Which drafter an engine gets, and what that asks of the cache and the scheduler."""

from transformers import PreTrainedConfig

from tokenmill.config.settings import Settings
from tokenmill.config.speculation import DEFAULT_DRAFTS
from tokenmill.layers.attention import CacheSpec
from tokenmill.models.base import CausalLM
from tokenmill.models.eagle3.factory import HeadFactory
from tokenmill.models.eagle3.head import Eagle3Head
from tokenmill.runner.capacity import Capacity
from tokenmill.runner.drafting.drafter import Drafter
from tokenmill.runner.drafting.eagle3 import Eagle3Drafter
from tokenmill.runner.drafting.ngram import NgramDrafter
from tokenmill.runner.kv_cache import KVCache
from tokenmill.scheduler.depth import AdaptiveDepths, Depths


class DraftPlan:
    """Making one runs the checks that need no weights."""

    def __init__(self, target: PreTrainedConfig, settings: Settings) -> None:
        assert settings.speculation is not None
        self._speculation = speculation = settings.speculation
        self._heads = HeadFactory(target, settings) if speculation.method == "eagle3" else None
        self.head_folder = self._heads.folder if self._heads else None
        recommended = self._heads.config.drafts if self._heads else None
        self.max_drafts = speculation.num_speculative_tokens or recommended or DEFAULT_DRAFTS

    def __str__(self) -> str:
        most = "up to " * self._speculation.adaptive_depth
        return f"{self._speculation.method}, {most}{self.max_drafts} a step"

    def download(self) -> None:
        if self._heads:
            self._heads.download()

    def load(self, target: CausalLM) -> "Drafting":
        head = self._heads.build(target) if self._heads else None
        return Drafting(head, self._speculation.prompt_lookup_max)

    def depths(self) -> Depths:
        kind = AdaptiveDepths if self._speculation.adaptive_depth else Depths
        return kind(self.max_drafts, self._speculation.max_concurrency)


class Drafting:
    """With its weights loaded, but no memory taken for sequences."""

    def __init__(self, head: Eagle3Head | None, longest_match: int) -> None:
        self._head, self._longest_match = head, longest_match

    @property
    def cache_spec(self) -> CacheSpec | None:
        return self._head.cache_spec if self._head else None

    def drafter(self, capacity: Capacity, cache: KVCache) -> Drafter:
        if self._head:
            return Eagle3Drafter(self._head, capacity, cache)
        return NgramDrafter(self._longest_match, capacity, cache.layers[0].keys.device)

"""What an engine settled on at start-up."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenmill.models.cost import ModelCost


@dataclass(frozen=True)
class EngineInfo:
    device: str
    device_name: str
    dtype: str
    weight_format: str
    kv_cache_format: str
    max_model_len: int
    vocab_size: int  # rows of the embedding
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int
    memory_budget_bytes: int | None  # on a GPU; of one rank
    cost: ModelCost | None  # of one rank's part; None outside the engine's process
    ranks: int = 1
    mode: str | None = None  # how several ranks share the work
    speculation: str | None = None  # how tokens are drafted

    def __str__(self) -> str:
        return (
            f"{self.device_name}: {self.dtype} with {self.weight_format} weights, a context of "
            f"{self.max_model_len:,} tokens, and a KV cache of {self.kv_cache_tokens:,} tokens "
            f"in {self.kv_cache_format}"
        ) + (f"; drafts by {self.speculation}" if self.speculation else "")

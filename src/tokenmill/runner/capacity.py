"""What a runner has room for, and how that follows from the settings and the memory."""

import logging
from dataclasses import dataclass, replace

import torch

from tokenmill.config.settings import Settings
from tokenmill.errors import SettingsError
from tokenmill.runner import memory
from tokenmill.runner.kv_cache import CacheLayout
from tokenmill.runner.memory import GIB, gib
from tokenmill.scheduler.geometry import longest_sequence, lookahead_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Capacity:
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    num_pages: int
    max_drafts: int = 0  # for a sequence in a step

    @property
    def max_decodes(self) -> int:
        """Each draft attends like a decode."""
        return self.max_num_seqs * (1 + self.max_drafts)

    @property
    def lookahead(self) -> int:
        return lookahead_of(self.max_drafts)


def wanted_capacity(settings: Settings, longest_context: int, device: torch.device) -> Capacity:
    if settings.max_model_len and settings.max_model_len > longest_context:
        raise SettingsError(
            f"max_model_len is {settings.max_model_len}, but the model's context is "
            f"{longest_context} tokens; if its RoPE can go further, raise max_position_embeddings "
            "with hf_overrides"
        )
    if device.type != "cuda":
        sequences, tokens = 256, 512
    elif torch.cuda.get_device_properties(device).total_memory > 60 * GIB:
        sequences, tokens = 2048, 8192
    else:
        sequences, tokens = 256, 2048
    sequences = settings.max_num_seqs or sequences
    return Capacity(
        max_num_seqs=sequences,
        max_num_batched_tokens=settings.max_num_batched_tokens or max(tokens, sequences),
        max_model_len=settings.max_model_len or longest_context,
        num_pages=1,
    )


def with_modest_tables(wanted: Capacity, layout: CacheLayout, settings: Settings) -> Capacity:
    """Every row has room for a whole context, and Llama 4 Scout's is ten million tokens."""
    length = layout.longest_in_tables(memory.TABLE_BYTES, wanted.max_num_seqs)
    if settings.max_model_len or length >= wanted.max_model_len:
        return wanted
    logger.warning(
        "The context is %d tokens, not the model's %d, to keep the page tables within %s; "
        "set max_model_len for more, or lower max_num_seqs",
        length,
        wanted.max_model_len,
        gib(memory.TABLE_BYTES),
    )
    return replace(wanted, max_model_len=length)


def longest_in_pages(wanted: Capacity, layout: CacheLayout, pages: int) -> int:
    sizes = wanted.max_num_batched_tokens, wanted.max_model_len, wanted.lookahead
    return longest_sequence(pages, layout.page_size, layout.windows, *sizes)


def fit_to_budget(
    wanted: Capacity, layout: CacheLayout, budget: int, settings: Settings
) -> Capacity:
    """Turn bytes into pages, and shorten the context if they cannot hold one sequence of it."""
    pages = max(min(budget, settings.kv_cache_max_bytes or budget), 0) // layout.page_bytes
    if settings.kv_cache_memory_bytes is None:  # no use in more than all sequences can fill
        each = layout.pages_for(wanted.max_model_len + wanted.lookahead)
        pages = min(pages, wanted.max_num_seqs * each)
    remedy = "raise gpu_memory_utilization or kv_cache_memory_bytes, or use FP8"
    if (cap := settings.kv_cache_max_tokens) is not None and layout.pages_for(cap) <= pages:
        pages, remedy = layout.pages_for(cap), "raise kv_cache_max_tokens"
        if wanted.lookahead:
            remedy += f", which must leave {wanted.lookahead} tokens for drafts"
    length = longest_in_pages(wanted, layout, pages)
    if length < min(2, wanted.max_model_len):
        raise SettingsError(f"no memory is left for the KV cache: {remedy}")
    size = gib(pages * layout.page_bytes)
    if length < wanted.max_model_len:
        if settings.max_model_len:
            raise SettingsError(
                f"max_model_len is {settings.max_model_len}, but the KV cache of {size} holds a "
                f"sequence of {length} tokens at most: set max_model_len={length}, {remedy}"
            )
        logger.warning(
            "The context is %d tokens, not the model's %d, as the KV cache of %s holds no more",
            length,
            wanted.max_model_len,
            size,
        )
    return replace(wanted, max_model_len=length, num_pages=pages)

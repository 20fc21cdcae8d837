"""The sizes of a head, chosen to suit its target."""

import math
from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedConfig

from tokenmill.layers.attention import Heads
from tokenmill.models.factory import has_latent_cache


@dataclass(frozen=True, kw_only=True)
class HeadShape:
    hidden: int
    inner: int
    heads: Heads
    vocab_size: int
    draft_vocab_size: int
    tapped_outputs: tuple[int, ...]  # layers of the target
    rope_theta: float
    norm_eps: float

    @classmethod
    def for_target(cls, config: PreTrainedConfig, draft_vocab_size: int) -> Self:
        hidden = config.hidden_size
        inner = getattr(config, "intermediate_size_mlp", config.intermediate_size)
        return cls(
            hidden=hidden,
            inner=min(max(inner, 2 * hidden), 4 * hidden),  # it may be that of one small expert
            heads=_choose_heads(config),
            vocab_size=config.vocab_size,
            draft_vocab_size=min(draft_vocab_size, config.vocab_size),
            tapped_outputs=choose_taps(config.num_hidden_layers),
            rope_theta=float(config.rope_parameters["rope_theta"]),
            norm_eps=config.rms_norm_eps,
        )

    @property
    def weights(self) -> int:
        """Without the norms."""
        attention = (3 * self.heads.query + 4 * self.heads.kv) * self.heads.size
        fusion = len(self.tapped_outputs) * self.hidden
        return self.hidden * (fusion + attention + 3 * self.inner + self.draft_vocab_size)


def choose_taps(layers: int) -> tuple[int, ...]:
    """Low, middle and high. The published choice needs seven layers to give three."""
    if layers < 7:
        return 0, (layers - 1) // 2, layers - 1
    return 1, layers // 2 - 1, layers - 4


def _choose_heads(config: PreTrainedConfig) -> Heads:
    # A Llama config is valid only if its heads divide the hidden size.
    query = math.gcd(config.num_attention_heads, config.hidden_size)
    if has_latent_cache(config):  # which has no KV heads to copy
        return Heads(query, math.gcd(query, 8), config.v_head_dim)
    own = Heads.from_config(config)
    return Heads(query, math.gcd(query, own.kv), own.size)

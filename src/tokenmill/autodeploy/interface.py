"""Our entries in transformers' interfaces for attention and masks, which lead to the sites."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from tokenmill.autodeploy.attention import AttentionSite
from tokenmill.autodeploy.sites import Switchboard
from tokenmill.config.window import Window
from tokenmill.errors import ModelError
from tokenmill.layers.attention import Heads

IMPLEMENTATION = "tokenmill"
# Arguments that models pass along, and that change nothing about attention.
_IDLE = ("dropout", "position_ids", "cache_position", "use_cache", "is_causal", "return_dict")


class _NotATensorError(ModelError, AttributeError):
    pass


@dataclass(frozen=True)
class _Mask:
    """Stands for a mask. The model hands each layer its own, so no config need be understood."""

    window: Window | None

    def _refuse(self, *_: object) -> NoReturn:
        raise _NotATensorError("it uses its attention mask outside the attention interface")

    __add__ = __radd__ = __getitem__ = __invert__ = __getattr__ = _refuse


def _make_mask(config: PreTrainedConfig, local_size: int | None = None, **given: Any) -> _Mask:
    if given.get("use_vmap"):
        raise ModelError("it adds a pattern of its own to the attention mask")
    is_chunked = getattr(config, "attention_chunk_size", None) == local_size
    return _Mask(Window(local_size, slides=not is_chunked) if local_size else None)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Each [1, heads, tokens, size] -> [1, tokens, heads, size]."""
    _check_plain(module, attention_mask, others)
    name, board = module.tokenmill_site
    assert isinstance(board, Switchboard)
    value_size = value.shape[3]
    heads = Heads.checked(query.shape[1], key.shape[1], max(key.shape[3], value_size))
    if isinstance(attention_mask, _Mask):
        window = attention_mask.window
    else:
        window = Window(sliding_window) if sliding_window else None
    scale = float(key.shape[3] ** -0.5 if scaling is None else scaling)
    layer, board.attention_calls = board.attention_calls, board.attention_calls + 1
    site = AttentionSite(name, layer, heads, scale, window, softcap, s_aux)
    parts = [_padded(each, heads.size).transpose(1, 2).flatten(2) for each in (query, key, value)]
    attended = board.call(site, parts, heads.query * heads.size, key=layer).to(value.dtype)
    attended = attended.unflatten(2, (heads.query, heads.size))
    return attended if value_size == heads.size else attended[..., :value_size].contiguous(), None


def _check_plain(module: nn.Module, mask: object, others: dict[str, Any]) -> None:
    if not getattr(module, "is_causal", True) or others.get("is_causal") is False:
        raise ModelError("its attention is not causal")
    if mask is not None and not isinstance(mask, _Mask):
        raise ModelError("it makes an attention mask of its own")
    for name, value in others.items():
        is_idle = name in _IDLE or name.startswith("output_") or value is None or value is False
        if not is_idle:
            raise ModelError(f"its attention takes the unknown argument {name}")


def _padded(heads: Tensor, size: int) -> Tensor:
    """A cache has keys and values of one size."""
    return heads if heads.shape[3] == size else F.pad(heads, (0, size - heads.shape[3]))


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _make_mask)

"""The engine's number formats, imitated inside transformers to see what they alone cost.

None of the engine's quantizers is used, so a fault in one cannot raise its own limit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

from tokenmill.engine.info import EngineInfo
from tokenmill.kernels.launch import hardware
from tokenmill.quant.description import Quantization
from tokenmill.quant.formats.nvfp4_native import BLACKWELL

# Which argument is the input. The weight follows it.
_PRODUCTS = {F.linear: 0, torch.addmm: 1, torch.bmm: 0, torch.matmul: 0, Tensor.matmul: 0}


@dataclass(frozen=True)
class Numbers:
    """What the engine rounds to, beyond what the checkpoint has already."""

    dtype: torch.dtype
    weights: str | None = None  # "fp8" or "nvfp4", as are the next two
    activations: str | None = None
    cache: str | None = None

    @classmethod
    def of(cls, info: EngineInfo, quantization: Quantization) -> Self:
        formats = set(info.weight_format.split("+"))
        schemes = [scheme for _, scheme in quantization.rules]
        with_inputs = {each.format for each in schemes if getattr(each, "activations", None)}
        with_inputs = formats & (with_inputs if schemes else formats)
        if hardware(torch.device(info.device)).capability < BLACKWELL:
            with_inputs -= {"nvfp4"}
        return cls(
            getattr(torch, info.dtype),
            None if schemes else _coarsest(formats),
            _coarsest(with_inputs) if quantization.activations else None,
            "fp8" if info.kv_cache_format == "fp8" else None,
        )

    @property
    def are_exact(self) -> bool:
        return self == Numbers(torch.float32)

    def __str__(self) -> str:
        parts = {"weights": self.weights, "activations": self.activations, "cache": self.cache}
        rounded = ", ".join(f"{to} {part}" for part, to in parts.items() if to)
        return str(self.dtype).removeprefix("torch.") + (f" with {rounded}" if rounded else "")


def _coarsest(formats: set[str]) -> str | None:
    return next((each for each in ("nvfp4", "fp8") if each in formats), None)


def rounded(x: Tensor, to: str | None) -> Tensor:
    """With scales along the last axis."""
    if to == "fp8":
        return _to_e4m3(x.float()).to(x.dtype)
    if to is None or x.shape[-1] % 16:
        return x
    blocks = x.float().unflatten(-1, (-1, 16))
    scales = _to_e4m3(blocks.abs().amax(dim=-1) / 6).clamp(min=1e-30)[..., None]
    units = (blocks / scales).clamp(-6, 6)
    steps = units.abs().clamp(1, 4).log2().floor().exp2() / 2  # 0.5 up to 2, 1 up to 4, then 2
    values: Tensor = (units / steps).round() * steps * scales
    return values.flatten(-2).to(x.dtype)


def _to_e4m3(x: Tensor) -> Tensor:
    scales = x.abs().amax(dim=-1, keepdim=True).clamp(min=1e-30) / 448
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


class RoundedProducts(TorchFunctionMode):
    """Products are caught rather than modules, as experts have none for each matrix."""

    def __init__(self, numbers: Numbers, is_quantized: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._numbers, self._is_quantized = numbers, is_quantized

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        at = _PRODUCTS.get(func, len(args))
        if at + 1 < len(args) and self._is_quantized(args[at + 1]) and args[at].numel():
            x, weight, to = args[at], args[at + 1], self._numbers.weights
            weight = rounded(weight, to) if func is F.linear else rounded(weight.mT, to).mT
            args = (*args[:at], rounded(x, self._numbers.activations), weight, *args[at + 2 :])
        return func(*args, **kwargs or {})


class Fp8Cache(DynamicCache):
    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **options: Any) -> Any:
        keys, values = rounded(key_states, "fp8"), rounded(value_states, "fp8")
        return super().update(keys, values, *args, **options)

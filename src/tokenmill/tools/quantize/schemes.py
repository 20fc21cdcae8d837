"""The number formats that can be written, in the words and tensors of compressed-tensors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tokenmill.kernels.fp4 import BLOCK, global_scale
from tokenmill.kernels.fp8 import dynamic_scale
from tokenmill.quant.formats.fp8 import Fp8Weight
from tokenmill.quant.formats.nvfp4 import Nvfp4Weight

# Further on, RoPE can turn a key's pair of channels into one that is 1.41 times the larger, and
# other text adds to that. In a floating-point format, room to spare costs next to nothing.
KV_HEADROOM = 2.0
_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
_FP4 = {
    "type": "float",
    "num_bits": 4,
    "symmetric": True,
    "strategy": "tensor_group",
    "group_size": BLOCK,
    "scale_dtype": "torch.float8_e4m3fn",
}


class Scheme(ABC):
    format: str
    bytes_per_weight: float
    input_multiple: int  # a layer fits if this divides its number of inputs
    calibrates_inputs: bool

    @abstractmethod
    def encode(self, weight: Tensor, peak: Tensor, input_peak: Tensor | None) -> dict[str, Tensor]:
        """A module's tensors. `peak` is the largest weight of all the modules fused with it."""

    @abstractmethod
    def arguments(self, *, calibrated: bool) -> dict[str, Any]:
        """What the config says of weights and inputs."""

    @abstractmethod
    def describe(self, *, calibrated: bool) -> str: ...

    def config(self, ignore: Sequence[str], *, calibrated: bool, kv_cache: bool) -> dict[str, Any]:
        """The `quantization_config` of config.json."""
        group = {"targets": ["Linear"], "format": self.format, "output_activations": None}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": self.format,
            "config_groups": {"group_0": group | self.arguments(calibrated=calibrated)},
            "ignore": list(ignore),
            "kv_cache_scheme": _FP8 | {"strategy": "tensor", "dynamic": False}
            if kv_cache
            else None,
        }


class Fp8Scheme(Scheme):
    format = "float-quantized"
    bytes_per_weight = 1.0
    input_multiple = 1
    calibrates_inputs = False

    def encode(self, weight: Tensor, peak: Tensor, input_peak: Tensor | None) -> dict[str, Tensor]:
        whole = Fp8Weight.quantize(weight, (1, weight.shape[1]))
        return {"weight": whole.values, "weight_scale": whole.scales}

    def arguments(self, *, calibrated: bool) -> dict[str, Any]:
        return {
            "weights": _FP8 | {"strategy": "channel", "dynamic": False},
            "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
        }

    def describe(self, *, calibrated: bool) -> str:
        return "FP8 weights with a scale per row, FP8 activations with a scale per token"


class Nvfp4Scheme(Scheme):
    format = "nvfp4-pack-quantized"
    bytes_per_weight = 1 / 2 + 1 / BLOCK
    input_multiple = BLOCK
    calibrates_inputs = True

    def encode(self, weight: Tensor, peak: Tensor, input_peak: Tensor | None) -> dict[str, Tensor]:
        scale = global_scale(peak.to(weight.device))
        whole = Nvfp4Weight.quantize(weight, scale)
        tensors = {
            "weight_packed": whole.codes,
            "weight_scale": whole.block_scales,
            "weight_global_scale": 1 / scale,  # in this format, global scales divide
        }
        if input_peak is not None:
            tensors["input_global_scale"] = 1 / global_scale(input_peak)
        return tensors

    def arguments(self, *, calibrated: bool) -> dict[str, Any]:
        return {
            "weights": _FP4 | {"dynamic": False},
            "input_activations": _FP4 | {"dynamic": "local"} if calibrated else None,
        }

    def describe(self, *, calibrated: bool) -> str:
        return "NVFP4 weights and activations" if calibrated else "NVFP4 weights only"


SCHEMES: Mapping[str, Scheme] = {"fp8": Fp8Scheme(), "nvfp4": Nvfp4Scheme()}


def encode_kv_scales(key_peak: Tensor, value_peak: Tensor) -> dict[str, Tensor]:
    """An attention module's tensors."""
    peaks = {"k_scale": key_peak, "v_scale": value_peak}
    return {role: dynamic_scale(peak.view(1) * KV_HEADROOM) for role, peak in peaks.items()}


def largest_magnitude(x: Tensor) -> Tensor:
    """Float32 [], without a copy of `x`. It is finite only if all of `x` is."""
    return torch.stack(x.aminmax()).abs().amax().float()

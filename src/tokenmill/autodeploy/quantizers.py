"""ModelOpt's quantizers, from the state in which it records them. ModelOpt is never imported."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from tokenmill.autodeploy.refusals import first_line
from tokenmill.checkpoint.layout import MODELOPT_STATE
from tokenmill.errors import ModelError
from tokenmill.kernels.fp4 import BLOCK

State = Mapping[str, Any]  # of one quantizer; its calibrated `amax` is among the weights
States = Mapping[str, State]  # by the quantizer's name in the model
Kind = Literal["FP8 per tensor", "FP8 per row", "FP8 per token", "NVFP4"]

_E4M3, _E2M1 = (4, 3), (2, 1)
_NVFP4_BLOCKS = {-1: BLOCK, "type": "dynamic", "scale_bits": _E4M3}
# Once a quantizer has run, a block of all channels has become the other axes of its input.
_TOKEN_AXES = ((0,), (0, 1))


def states_in_memory(model: nn.Module) -> States:
    _check_modes(name for name, _ in getattr(model, "_modelopt_state", ()))
    modules: Iterable[tuple[str, Any]] = model.named_modules()
    return {n: m.get_modelopt_state() for n, m in modules if hasattr(m, "get_modelopt_state")}


def saved_states(folder: Path, trust_remote_code: bool) -> States:
    path = folder / MODELOPT_STATE
    if not trust_remote_code:
        raise ModelError(
            f"its quantizers are in {path}, a pickle, which can run code; set trust_remote_code "
            "to read it, or export the model with ModelOpt's export_hf_checkpoint"
        )
    try:
        modes = dict(torch.load(path, "cpu", weights_only=False)["modelopt_state_dict"])
        recorded = [each["metadata"].get("quantizer_state") for each in modes.values()]
        states = dict(next(filter(None, reversed(recorded)), {}))  # the last one is up to date
    except ImportError as error:
        raise ModelError(f"{path} holds objects of {error.name}, which is not installed") from error
    except Exception as error:  # unpickling can raise anything
        raise ModelError(
            f"{path} is damaged, or is not ModelOpt's state ({first_line(error)})"
        ) from error
    _check_modes(modes)
    return states


def kind_of(name: str, state: State) -> Kind | None:
    """None if it leaves its input as it is."""
    if state.get("is_sequential_quantizer"):
        return None  # its stages have states of their own
    if "_pre_quant_scale" in _tensors_of(state) and state.get("_enable_pre_quant_scale", True):
        raise refusal(name, "smooths its input, as AWQ and SmoothQuant do", can_export=True)
    if _rotates(state.get("_rotate")):
        raise refusal(name, "rotates its input")
    if state.get("_disabled"):
        return None
    _check_plain(name, state)
    bits, axis, blocks = (state.get(key) for key in ("_num_bits", "_axis", "_block_sizes"))
    is_dynamic = state.get("_dynamic")
    if bits == _E2M1 and blocks == _NVFP4_BLOCKS and not is_dynamic:
        return "NVFP4"
    if bits == _E4M3 and is_dynamic and (blocks == {-1: None} or axis in _TOKEN_AXES):
        return "FP8 per token"
    if bits == _E4M3 and not is_dynamic and not blocks and axis in (None, 0):
        return "FP8 per tensor" if axis is None else "FP8 per row"
    set_up = f"num_bits={bits}, axis={axis}, block_sizes={blocks}"
    raise refusal(name, f"has {set_up}{', type=dynamic' if is_dynamic else ''}", can_export=True)


def is_calibrated(state: State) -> bool:
    return "_amax" in _tensors_of(state) or has_constant_amax(state)


def has_constant_amax(state: State) -> bool:
    """The largest FP8 number, whatever calibration found."""
    return bool(state.get("_use_constant_amax"))


def refusal(name: str, what: str, *, can_export: bool = False) -> ModelError:
    hint = "; a checkpoint from ModelOpt's export_hf_checkpoint may load" if can_export else ""
    return ModelError(f"the quantizer {name} {what}, which is not supported{hint}")


def _check_plain(name: str, state: State) -> None:
    if state.get("_if_calib") or not state.get("_if_quant", True):
        raise refusal(name, "is enabled, but is still calibrating or has quantizing switched off")
    if not state.get("_fake_quant", True):
        raise refusal(name, "has fake_quant=False", can_export=True)
    if state.get("_bias"):
        raise refusal(name, "subtracts a bias")
    if backend := state.get("backend"):
        raise refusal(name, f"computes with the backend {backend!r}")
    if others := _tensors_of(state) - {"_amax", "_pre_quant_scale"}:
        raise refusal(name, f"needs its tensor {min(others)}", can_export=True)


def _tensors_of(state: State) -> set[str]:
    return {name for group in state.get("_pytorch_state_metadata", {}).values() for name in group}


def _rotates(setting: Any) -> bool:
    is_mapping = isinstance(setting, Mapping)
    return bool(setting.get("enable") if is_mapping else getattr(setting, "enable", setting))


def _check_modes(modes: Iterable[str]) -> None:
    """The others compress, prune or wrap the model."""
    for mode in modes:
        if mode not in ("quantize", "auto_quantize") and not mode.endswith("_calibrate"):
            raise ModelError(
                f"ModelOpt has applied its mode {mode!r}, but only quantizers on float weights "
                "are supported; a checkpoint from its export_hf_checkpoint may load"
            )

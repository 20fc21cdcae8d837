"""One description of a head, from the config of any published layout."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from tokenmill.checkpoint.config import config_from, read_config
from tokenmill.config.declare import brief
from tokenmill.config.speculation import MOST_DRAFTS
from tokenmill.errors import ModelError
from tokenmill.layers.attention import Heads
from tokenmill.layers.batch import NORMED
from tokenmill.layers.rope import check_rope

_TAPS = "eagle_aux_hidden_state_layer_ids"
_LAYER_TYPES = ("llama", "llama4_text", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class HeadConfig:
    layer: PreTrainedConfig
    inner_size: int
    target_hidden_size: int
    draft_vocab_size: int
    taps: tuple[int, ...]  # the target's layers, by the stream that enters them
    drafts: int | None  # as many as its makers recommend
    quantization: Mapping[str, Any] | None
    norms_taps_together: bool
    norms_each_tap: bool
    norms_embedding: bool
    norms_residual: bool
    norms_last: bool
    feeds_back_normed: bool


def read_head_config(
    folder: Path, target: PreTrainedConfig, layer_outputs: Sequence[int] = ()
) -> HeadConfig:
    """For a target with this text config. `layer_outputs` replace the taps that it names."""
    fields = read_config(folder)
    eagle = _section(fields, "eagle_config")
    kind = fields.get("speculators_model_type")
    if kind not in (None, "eagle3"):
        raise ModelError(f"its speculators_model_type is {brief(kind)}, and only eagle3 is run")
    layer = _read_layer(folder, _section(fields, "transformer_layer_config") or fields)
    flags = fields | _section(fields, "spec_config") | eagle

    def is_on(*names: str, default: bool = False) -> bool:
        given = [flags[name] for name in names if flags.get(name) is not None]
        return any(given) if given else default

    if is_on("eh_proj_before_attn", "use_mtp_layernorm"):
        raise ModelError("heads with eh_proj_before_attn or use_mtp_layernorm are not supported")
    is_llama4 = layer.model_type == "llama4_text"
    config = HeadConfig(
        layer=layer,
        inner_size=layer.intermediate_size_mlp if is_llama4 else layer.intermediate_size,
        target_hidden_size=_size(flags, "target_hidden_size", layer.hidden_size),
        draft_vocab_size=_size(fields, "draft_vocab_size", layer.vocab_size),
        taps=_read_taps(fields, eagle, layer_outputs, target.num_hidden_layers),
        drafts=_recommended_drafts(fields),
        quantization=fields.get("quantization_config"),
        norms_taps_together=is_on("norm_before_fc"),
        norms_each_tap=is_on("fc_norm", "use_aux_norm"),
        norms_embedding=is_on("use_input_layernorm_in_first_layer", default=True),
        norms_residual=is_on("norm_before_residual", default=kind is not None),  # as vLLM has it
        norms_last=is_on("use_last_layernorm", default=True),
        feeds_back_normed=is_on("norm_output", "return_hidden_post_norm"),
    )
    _check_fit(config, target)
    return config


def _read_layer(folder: Path, fields: dict[str, Any]) -> PreTrainedConfig:
    if (kind := fields.get("model_type", "llama")) not in _LAYER_TYPES:
        raise ModelError(
            f"its layer is of type {brief(kind)}, and must be one of {', '.join(_LAYER_TYPES)}"
        )
    own = {key: value for key, value in fields.items() if key != "auto_map"}
    axes = _take_axes(own)
    layer = config_from(folder, own | {"model_type": kind})
    if layer.hidden_act not in ("silu", "swish"):
        raise ModelError(f"its activation {layer.hidden_act!r} is not supported, only 'silu'")
    pairs = Heads.from_config(layer).size // 2
    check_rope(layer)
    if axes:
        if len(axes) != 3 or min(axes) < 0 or sum(axes) != pairs:
            raise ModelError(f"its mrope_section must be three numbers that add up to {pairs}")
        layer.rope_parameters["mrope_section"] = axes
    return layer


def _take_axes(fields: dict[str, Any]) -> list[int]:
    """Heads for Qwen2.5-VL put M-RoPE in Llama's config, whose class does not know it."""
    axes: list[int] = []
    for spelling in ("rope_scaling", "rope_parameters"):
        if "mrope_section" in (rope := _section(fields, spelling)):
            axes = _numbers(rope, "mrope_section")
            kept = {key: value for key, value in rope.items() if key != "mrope_section"}
            fields[spelling] = {key: "default" if v == "mrope" else v for key, v in kept.items()}
    return axes


def _read_taps(
    fields: dict[str, Any], eagle: dict[str, Any], outputs: Sequence[int], layers: int
) -> tuple[int, ...]:
    # TensorRT-LLM takes them as a set, and puts the final norm last.
    outputs = sorted(outputs, key=lambda layer: (layer == -1, layer))
    if not outputs and eagle.get("use_aux_hidden_state") is False:
        return (NORMED,)
    if outputs := outputs or _numbers(eagle, _TAPS):
        source = f"the outputs of layers {list(outputs)}"
        taps = [NORMED if layer == -1 else layer + 1 for layer in outputs]
        fits = all(-1 <= layer < layers for layer in outputs)
    else:
        taps = _numbers(fields, _TAPS) or [2, layers // 2, layers - 3]
        source, fits = f"the inputs of layers {taps}", all(0 <= tap <= layers for tap in taps)
    if not fits:
        raise ModelError(f"it takes {source}, but the target has {layers} layers")
    return tuple(taps)


def _check_fit(config: HeadConfig, target: PreTrainedConfig) -> None:
    if config.target_hidden_size != target.hidden_size:
        raise ModelError(
            f"it was made for a hidden size of {config.target_hidden_size}, "
            f"but the target's is {target.hidden_size}"
        )
    if config.layer.vocab_size != target.vocab_size:
        raise ModelError(
            f"it was made for a vocabulary of {config.layer.vocab_size} tokens, "
            f"but the target's has {target.vocab_size}"
        )
    if config.draft_vocab_size > target.vocab_size:
        raise ModelError(
            f"its draft_vocab_size is {config.draft_vocab_size}, "
            f"but the target has only {target.vocab_size} tokens"
        )


def _recommended_drafts(fields: dict[str, Any]) -> int | None:
    match _section(fields, "speculators_config"):
        case {"proposal_methods": [{"speculative_tokens": int(count)}, *_]} if count > 0:
            return min(count, MOST_DRAFTS)
    return None


def _section(fields: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := fields.get(key) or {}, dict):
        raise ModelError(f"its {key} must be a JSON object, not {brief(section)}")
    return section


def _numbers(fields: dict[str, Any], key: str) -> list[int]:
    numbers = fields.get(key) or []
    if not isinstance(numbers, list) or any(type(each) is not int for each in numbers):
        raise ModelError(f"its {key} must be a list of whole numbers, not {brief(numbers)}")
    return numbers


def _size(fields: dict[str, Any], key: str, default: int) -> int:
    size = default if fields.get(key) is None else fields[key]
    if type(size) is not int or size < 1:
        raise ModelError(f"its {key} must be a positive whole number, not {brief(size)}")
    return size

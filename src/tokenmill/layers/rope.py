"""Rotary position embedding."""

import math
from copy import copy

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tokenmill.errors import ModelError
from tokenmill.kernels.rope import rotation_at

# The other kinds change their frequencies with the length, which would outdate cached keys.
SCALINGS = ("default", "linear", "llama3", "yarn")


def check_rope(config: PreTrainedConfig) -> None:
    parameters = config.rope_parameters
    if (kind := parameters.get("rope_type", "default")) not in SCALINGS:
        raise ModelError(f"RoPE of type {kind!r} is not supported, only {', '.join(SCALINGS)}")
    for key in parameters.keys() & {"rope_theta", "original_max_position_embeddings", "factor"}:
        value = parameters[key]
        is_implied = value is None and (kind, key) == ("yarn", "factor")
        if not is_implied and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise ModelError(f"RoPE's {key} is {value!r}, but must be a positive number")
    if parameters.get("partial_rotary_factor", 1) != 1:
        raise ModelError("RoPE on part of each head (partial_rotary_factor) is not supported")


def longest_context(config: PreTrainedConfig) -> int:
    """Users who add YaRN to a config tend to leave `max_position_embeddings` as it was."""
    declared, parameters = config.max_position_embeddings, config.rope_parameters
    if parameters.get("rope_type") != "yarn":
        return int(declared)
    original = parameters.get("original_max_position_embeddings") or declared
    return int(max(declared, original * (parameters.get("factor") or 1)))


class Rope(nn.Module):
    """Angles are computed once a step for all layers, so no table grows with the context."""

    def __init__(self, config: PreTrainedConfig, head_size: int, device: torch.device) -> None:
        super().__init__()
        kind = config.rope_parameters.get("rope_type", "default")
        if kind == "default":
            base = config.rope_parameters["rope_theta"]
            frequencies, self.gain = plain_frequencies(base, head_size), 1.0
        else:
            sized = copy(config)
            sized.head_dim = head_size  # some configs leave it None
            frequencies, self.gain = ROPE_INIT_FUNCTIONS[kind](sized)
        self.frequencies = frequencies.to(device)
        self.axes = None  # for each frequency: whether it turns with time, height or width
        if sections := config.rope_parameters.get("mrope_section"):
            self.axes = torch.repeat_interleave(torch.tensor(sections)).to(device)

    def forward(self, positions: Tensor) -> Tensor:
        """[tokens], or [3, tokens] -> float32 [tokens, head size]: cosines, then sines."""
        return rotation_at(positions, self.frequencies, self.axes, self.gain)


def plain_frequencies(base: float, size: int) -> Tensor:
    frequencies: Tensor = 1.0 / base ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    return frequencies

"""Qwen2.5-VL's tower: images of any size in one pass, most layers attending within windows."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from tokenmill.errors import ModelError
from tokenmill.kernels.attention.segments import Segments, choose_tiles, segment_attention
from tokenmill.kernels.rope import rotate, rotation_by
from tokenmill.kernels.transfer import upload
from tokenmill.layers.attention import Heads
from tokenmill.layers.linear import Linear, aligned_mlp, load_mlp
from tokenmill.layers.norm import RMSNorm
from tokenmill.layers.rope import plain_frequencies
from tokenmill.layers.weights import Weights
from tokenmill.models.base import VisionTower
from tokenmill.models.vision.base import VisionFamily
from tokenmill.quant.formats.plain import PlainWeight

_EPS = 1e-6
_TOWERS = ("visual", "model.visual")


class Windows(NamedTuple):
    """Pictures' tokens, regrouped so that those of each window lie together."""

    order: np.ndarray  # the index that each had in raster order
    places: np.ndarray  # [tokens, 2]: its row and column
    sizes: np.ndarray  # in tokens; those at the edges are smaller


def into_windows(grids: Sequence[tuple[int, int]], side: int) -> Windows:
    places, numbers, first = [], [], 0
    for rows, columns in grids:
        places.append(np.indices((rows, columns)).reshape(2, -1).T)
        numbers.append(first + places[-1] // side @ (-(-columns // side), 1))
        first = numbers[-1][-1] + 1
    window = np.concatenate(numbers)
    order = window.argsort(kind="stable")
    return Windows(order, np.concatenate(places)[order], np.bincount(window))


class VisionLayer(nn.Module):
    def __init__(self, config: Any, weights: Weights) -> None:
        super().__init__()
        hidden, self.heads = config.hidden_size, config.num_heads
        self.norm1 = RMSNorm(weights.at("norm1"), hidden, _EPS)
        self.qkv = Linear.load(weights, hidden, {"attn.qkv": 3 * hidden}, bias=True)
        self.proj = Linear.load(weights, hidden, {"attn.proj": hidden}, bias=True)
        self.norm2 = RMSNorm(weights.at("norm2"), hidden, _EPS)
        mlp = load_mlp(weights.at("mlp"), hidden, config.intermediate_size, bias=True)
        self.gate_up_proj, self.down_proj = aligned_mlp(*mlp)

    def forward(
        self, x: Tensor, residual: Tensor | None, rotation: Tensor, segments: Segments
    ) -> tuple[Tensor, Tensor]:
        normed, stream = self.norm1.forward(x, residual, feeds=self.qkv)
        qkv = self.qkv.forward(normed).view(len(x), 3, self.heads, -1)
        rotate(qkv[:, :2].flatten(1, 2), rotation)
        x = self.proj.forward(segment_attention(qkv, segments))
        normed, stream = self.norm2.forward(x, stream, feeds=self.gate_up_proj)
        gated = self.gate_up_proj.swiglu(normed, feeds=self.down_proj)
        return self.down_proj.forward(gated), stream


class QwenTower(VisionTower):
    """Its rows are patches. A square of `merge` x `merge` of them becomes one token."""

    def __init__(self, whole: PreTrainedConfig, weights: Weights) -> None:
        super().__init__()
        config, weights = whole.vision_config, weights.at_first_of(*_TOWERS)
        hidden, self.patch = config.hidden_size, config.patch_size
        self.frames, self.merge = config.temporal_patch_size, config.spatial_merge_size
        self.window = config.window_size // self.patch // self.merge  # in tokens
        self.sees_whole = set(config.fullatt_block_indexes)
        base = (getattr(config, "rope_parameters", None) or {}).get("rope_theta", 10_000.0)
        device = weights.reader.device
        self.frequencies = plain_frequencies(base, hidden // config.num_heads // 2).to(device)

        shape = hidden, 3, self.frames, self.patch, self.patch
        convolution = weights.read("patch_embed.proj.weight", *shape)
        self.patch_embed = Linear(PlainWeight(convolution.flatten(1)))
        self.blocks = nn.ModuleList(
            VisionLayer(config, weights.at(f"blocks.{layer}")) for layer in range(config.depth)
        )
        merger, merged = weights.at("merger"), hidden * self.merge**2
        self.norm = RMSNorm(merger.at("ln_q"), hidden, _EPS)
        self.mix = Linear.load(merger, merged, {"mlp.0": merged}, bias=True)
        self.project = Linear.load(merger, merged, {"mlp.2": config.out_hidden_size}, bias=True)

    def forward(self, pictures: Sequence[Tensor]) -> Tensor:
        side, patches = self.patch * self.merge, self.merge**2
        grids = [(each.shape[1] // side, each.shape[2] // side) for each in pictures]
        windows = into_windows(grids, self.window)
        order = upload(windows.order, self.frequencies.device)
        x = torch.cat([self._patches(each) for each in pictures])[order].flatten(0, 1)
        x, residual = self.patch_embed.forward(x), None

        rotation = self._rotation(windows.places)
        tiles = partial(choose_tiles, rotation.shape[1], x.dtype)
        whole = Segments.of(patches * np.prod(grids, axis=1), tiles(long=True), x.device)
        windowed = Segments.of(patches * windows.sizes, tiles(long=False), x.device)
        for layer, block in enumerate(self.blocks):
            segments = whole if layer in self.sees_whole else windowed
            x, residual = block(x, residual, rotation, segments)

        x = self.norm(x, residual)[0].view(len(order), -1)
        x = self.project.forward(F.gelu(self.mix.forward(x)))
        return torch.empty_like(x).index_copy_(0, order, x)

    def _patches(self, picture: Tensor) -> Tensor:
        """[tokens, patches in each, channels * frames * patch * patch]"""
        frames, height, _, channels = picture.shape
        if frames < self.frames:
            picture = torch.cat([picture, *[picture[-1:]] * (self.frames - frames)])
        square = self.merge, self.patch
        rows = height // (self.merge * self.patch)
        cut = picture.view(self.frames, rows, *square, -1, *square, channels)
        return cut.permute(1, 4, 2, 5, 7, 0, 3, 6).flatten(4).flatten(2, 3).flatten(0, 1)

    def _rotation(self, token_places: np.ndarray) -> Tensor:
        """Half of the frequencies turn with a patch's row, and half with its column."""
        inside = np.indices((self.merge, self.merge)).reshape(2, -1).T
        places = (token_places[:, None] * self.merge + inside).reshape(-1, 2, 1)
        return rotation_by((upload(places, self.frequencies.device) * self.frequencies).flatten(1))


def _check(whole: PreTrainedConfig) -> None:
    config, text = whole.vision_config, whole.get_text_config()
    sections, half = text.rope_parameters.get("mrope_section"), Heads.from_config(text).size // 2
    sizes = ("depth", "hidden_size", "intermediate_size", "num_heads", "patch_size")
    for key in (*sizes, "spatial_merge_size", "temporal_patch_size"):
        if not isinstance(size := getattr(config, key), int) or size < 1:
            raise ModelError(f"vision_config.{key} is {size}, but must be 1 or more")
    demands = {
        "its activation must be 'silu'": config.hidden_act in ("silu", "swish"),
        "it must take 3 channels": config.in_channels == 3,
        "the size of a head must be a multiple of 4, up to 256": (
            config.hidden_size % (4 * config.num_heads) == 0
            and config.hidden_size <= 256 * config.num_heads
        ),
        "a window must hold a token": (
            config.window_size >= config.patch_size * config.spatial_merge_size
        ),
        f"out_hidden_size must be {text.hidden_size}": config.out_hidden_size == text.hidden_size,
    }
    for demand, is_met in demands.items():
        if not is_met:
            raise ModelError(f"this vision_config is not supported: {demand}")
    if not sections or len(sections) != 3 or min(sections) < 0 or sum(sections) != half:
        raise ModelError(f"mrope_section is {sections}, but must be 3 counts that add up to {half}")


QWEN_VL = VisionFamily(
    QwenTower, _check, ("model", "model.language_model", "language_model.model"), _TOWERS
)

"""Idefics3 and SmolVLM: transformers' tower, in front of our language model."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from tokenmill.errors import ModelError
from tokenmill.layers.weights import Weights
from tokenmill.models.base import VisionTower
from tokenmill.models.vision.base import VisionFamily
from tokenmill.models.vision.borrowed import borrow, prebuilt_attention


class Idefics3Tower(VisionTower):
    """Called part by part, as the whole would wait for the device to look for padding."""

    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        super().__init__()
        self.patch = config.vision_config.patch_size
        tower, self.connector = borrow(config, weights.at("model"), "vision_model", "connector")
        self.embeddings, self.encoder, self.norm = map(
            tower.get_submodule, ("embeddings", "encoder", "post_layernorm")
        )
        self.convolution = self.embeddings.get_parameter("patch_embedding.weight")
        self._blank_tiles: dict[int, Tensor] = {}

    def forward(self, pictures: Sequence[Tensor]) -> Tensor:
        tiles = torch.cat(list(pictures))
        side = tiles.shape[1] // self.patch
        whole = tiles[:, : side * self.patch, : side * self.patch]
        cut = whole.unflatten(2, (side, -1)).unflatten(1, (side, -1)).permute(0, 1, 3, 5, 2, 4)
        patches = cut.flatten(3).flatten(1, 2)
        x = F.linear(patches, self.convolution.flatten(1)) + self._blank_tile(side)
        with prebuilt_attention():
            x = self.encoder(inputs_embeds=x).last_hidden_state
        features: Tensor = self.connector(self.norm(x))
        return features.flatten(0, 1)

    def _blank_tile(self, side: int) -> Tensor:
        """What every tile adds to its patches: the bias, and the positions."""
        if side not in self._blank_tiles:
            zeros = self.convolution.new_zeros(1, 3, side * self.patch, side * self.patch)
            no_padding = zeros.new_ones(1, side, side, dtype=torch.bool)
            self._blank_tiles[side] = self.embeddings(zeros, no_padding)
        return self._blank_tiles[side]


def _check(config: PreTrainedConfig) -> None:
    tower, factor = config.vision_config, config.scale_factor
    if min(factor, tower.patch_size) < 1 or tower.image_size // tower.patch_size % factor:
        raise ModelError(f"scale_factor is {factor}, but must divide the patches along a tile")


IDEFICS3 = VisionFamily(
    Idefics3Tower, _check, ("model.text_model",), ("model.vision_model", "model.connector")
)

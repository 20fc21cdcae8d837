"""Idefics3 and SmolVLM: transformers' tower, in front of our language model."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedConfig

from tokenmill.errors import ModelError
from tokenmill.layers.weights import Weights
from tokenmill.models.base import VisionTower
from tokenmill.models.vision.base import VisionFamily
from tokenmill.models.vision.borrowed import borrow

# Not cuDNN's attention, which is compiled for each number of tiles.
_PREBUILT = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Idefics3Tower(VisionTower):
    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        super().__init__()
        self.patch = config.vision_config.patch_size
        tower, self.connector = borrow(config, weights.at("model"), "vision_model", "connector")
        self.embeddings, self.encoder, self.norm = map(
            tower.get_submodule, ("embeddings", "encoder", "post_layernorm")
        )

    def forward(self, pictures: Sequence[Tensor]) -> Tensor:
        """Part by part, as the whole would wait for the device to look for padding."""
        tiles = torch.cat(list(pictures)).permute(0, 3, 1, 2)
        side = tiles.shape[-1] // self.patch
        x = self.embeddings(tiles, tiles.new_ones(len(tiles), side, side, dtype=torch.bool))
        with sdpa_kernel(_PREBUILT):
            x = self.encoder(inputs_embeds=x).last_hidden_state
        features: Tensor = self.connector(self.norm(x))
        return features.flatten(0, 1)


def _check(config: PreTrainedConfig) -> None:
    tower, factor = config.vision_config, config.scale_factor
    if min(factor, tower.patch_size) < 1 or tower.image_size // tower.patch_size % factor:
        raise ModelError(f"scale_factor is {factor}, but must divide the patches along a tile")


IDEFICS3 = VisionFamily(
    Idefics3Tower, _check, ("model.text_model",), ("model.vision_model", "model.connector")
)

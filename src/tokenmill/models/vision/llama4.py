"""Llama 4: transformers' tower, in front of our language model."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tokenmill.errors import ModelError
from tokenmill.layers.weights import Weights
from tokenmill.models.base import VisionTower
from tokenmill.models.vision.base import VisionFamily
from tokenmill.models.vision.borrowed import borrow, prebuilt_attention

_PARTS = ("vision_model", "multi_modal_projector")


class Llama4Tower(VisionTower):
    def __init__(self, config: PreTrainedConfig, weights: Weights) -> None:
        super().__init__()
        self.tower, self.projector = borrow(config, weights, *_PARTS)

    def forward(self, pictures: Sequence[Tensor]) -> Tensor:
        tiles = torch.cat(list(pictures)).permute(0, 3, 1, 2)
        with prebuilt_attention():
            features: Tensor = self.projector(self.tower(tiles).last_hidden_state)
        return features.flatten(0, 1)


def _check(config: PreTrainedConfig) -> None:
    tower = config.vision_config
    if not all(isinstance(n, int) and n > 0 for n in (tower.image_size, tower.patch_size)):
        raise ModelError("the vision tower's image_size and patch_size must be positive integers")
    ratio = tower.pixel_shuffle_ratio
    if ratio <= 0 or tower.image_size // tower.patch_size * ratio % 1:
        raise ModelError(f"pixel_shuffle_ratio is {ratio}, but must leave a tile whole tokens")


LLAMA4 = VisionFamily(Llama4Tower, _check, ("language_model.model", "model"), _PARTS)

"""What the factory needs of a family that sees."""

from collections.abc import Callable
from dataclasses import dataclass

from transformers import PreTrainedConfig

from tokenmill.layers.weights import Weights
from tokenmill.models.base import VisionTower


@dataclass(frozen=True)
class VisionFamily:
    """Its language model is of one of the other families, by the config's `text_config`."""

    build_tower: Callable[[PreTrainedConfig, Weights], VisionTower]
    check: Callable[[PreTrainedConfig], None]  # needs no weights
    # Where checkpoints have the language model's layers, and the tower; the usual place first.
    bodies: tuple[str, ...]
    towers: tuple[str, ...]

"""The places in a transformers model where one of our layers takes over.

A site only describes its layer, so sites can be fused before any weight is read.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tokenmill.errors import ModelError
from tokenmill.layers.batch import Batch
from tokenmill.layers.weights import Weights


@dataclass(frozen=True, eq=False)
class Site(ABC):
    name: str  # of its module in the model

    @abstractmethod
    def load(self, weights: Weights) -> nn.Module:
        """Its layer, whose `forward` takes the batch and then the site's inputs."""


@torch.library.custom_op("tokenmill::site", mutates_args=())
def _opaque(inputs: list[Tensor], number: int, width: int) -> Tensor:
    return inputs[0].new_zeros(*inputs[0].shape[:-1], width)


@_opaque.register_fake
def _opaque_shape(inputs: list[Tensor], number: int, width: int) -> Tensor:
    return inputs[0].new_empty(*inputs[0].shape[:-1], width)


SITE = torch.ops.tokenmill.site.default


class Switchboard:
    """Connects a model's modules to their sites. Until `layers` are set, each gives zeros.

    A site is a call and not a module: one that attends twice in a pass needs two caches.
    """

    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.layers: list[nn.Module] = []
        self._numbers: dict[object, int] = {}
        self._batch: Batch | None = None
        self.attention_calls = 0

    def start_pass(self, batch: Batch | None) -> None:
        self._batch, self.attention_calls = batch, 0

    def call(self, site: Site, inputs: list[Tensor], width: int, key: object = None) -> Tensor:
        """-> the first input's shape, with that last size. Sites with one `key` are the same."""
        key = site if key is None else key
        if self.layers:
            if key not in self._numbers:
                raise ModelError(f"{site.name} runs only for some inputs, so it was not loaded")
            result: Tensor = self.layers[self._numbers[key]](self._batch, *inputs)
            return result
        if key not in self._numbers:
            self._numbers[key] = len(self.sites)
            self.sites.append(site)
        return _opaque(inputs, self._numbers[key], width)  # type: ignore[no-any-return]

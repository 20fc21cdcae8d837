"""What the runner needs from a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor, nn

from tokenmill.layers.attention import CacheSpec, PagedAttention
from tokenmill.layers.batch import Batch
from tokenmill.layers.latent_attention import LatentAttention
from tokenmill.layers.vocabulary import Embedding, Head


class VisionTower(nn.Module, ABC):
    @abstractmethod
    def forward(self, pictures: Sequence[Tensor]) -> Tensor:
        """Each normalized, [frames, height, width, 3] -> [the tokens of each in turn, hidden]."""


class CausalLM(nn.Module, ABC):
    embed_tokens: Embedding
    lm_head: Head
    vision: VisionTower | None
    fits_in_graphs = True  # its forward pass never waits for the device

    def __init__(self) -> None:
        super().__init__()
        self.vision = None

    @abstractmethod
    def forward(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """[tokens, hidden] -> the final hidden states, ready for `lm_head`."""

    @property
    def cache_specs(self) -> list[CacheSpec]:
        """By layer."""
        kinds = PagedAttention, LatentAttention
        return [each.cache_spec for each in self.modules() if isinstance(each, kinds)]

"""The vision tower's part in a step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tokenmill.config.settings import Settings
from tokenmill.kernels.transfer import upload
from tokenmill.media.recipes.base import Recipe
from tokenmill.models.base import CausalLM
from tokenmill.runner.memory import is_out_of_memory
from tokenmill.scheduler.features import FeatureRoom
from tokenmill.scheduler.plan import TEXT, Encoding

# Memory depends on the tokens of a pass alone, and whole-image attention on their square.
_BLANK_TOKENS = 1024


class PictureTooLargeError(torch.OutOfMemoryError):
    """It was alone in its pass, so no smaller step would have room for it."""


@dataclass(frozen=True)
class EncoderPlan:
    recipe: Recipe
    room: FeatureRoom
    most_tokens: int  # of one pass

    @classmethod
    def of(
        cls, recipe: Recipe, model: CausalLM, settings: Settings, step_tokens: int, context: int
    ) -> Self:
        largest = min(recipe.most_tokens, context)
        slots = max(largest, settings.encoder_cache_bytes // model.embed_tokens.weight[0].nbytes)
        per_step = min(settings.max_num_encoder_tokens or step_tokens, slots)
        return cls(recipe, FeatureRoom(slots, per_step), max(largest, per_step))


class Encoder:
    """Features live in one table that never moves, so graphs can read it, and nothing can leak."""

    def __init__(self, model: CausalLM, plan: EncoderPlan) -> None:
        assert model.vision is not None
        self.plan, self._tower = plan, model.vision
        embedding, recipe = model.embed_tokens.weight, plan.recipe
        self._features = embedding.new_empty(plan.room.slots, embedding.shape[1])
        self._gain, self._bias = torch.tensor([recipe.gain, recipe.bias], device=embedding.device)

    def encode(self, encodings: Sequence[Encoding]) -> None:
        """All in one pass, whichever sequences they are of."""
        try:
            features = self._tower.forward([self._normalized(each.pixels) for each in encodings])
        except RuntimeError as error:
            if len(encodings) == 1 and is_out_of_memory(error):
                raise PictureTooLargeError(str(error)) from None
            raise
        slots = np.concatenate([each.slots for each in encodings], dtype=np.int64)
        self._features.index_copy_(0, upload(slots, features.device), features)

    def overlay(self, embeddings: Tensor, slots: Tensor) -> Tensor:
        """Features in place of the embeddings of pictures' tokens."""
        return torch.where(slots[:, None] == TEXT, embeddings, self._features[slots])

    def warm_up(self, sizes: Iterable[int]) -> None:
        """Passes of about so many tokens."""
        passes = []
        for size in sizes:
            shape, tokens = self.plan.recipe.blank(min(size, _BLANK_TOKENS))
            passes.append((shape, tokens, -(-size // tokens)))
        for shape, tokens, count in dict.fromkeys(passes):
            slots = np.arange(tokens) % self.plan.room.slots
            self.encode([Encoding(np.zeros(shape, np.uint8), slots)] * count)

    def _normalized(self, pixels: np.ndarray) -> Tensor:
        on_device = upload(pixels, self._features.device)
        return torch.addcmul(self._bias, on_device, self._gain).to(self._features.dtype)

"""What a front end must know of a model, beside its tokenizer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.config.settings import Settings
from tokenmill.engine.prompts import Preparer
from tokenmill.engine.visuals.sketch import Sketcher
from tokenmill.media.recipes import unpack_recipe
from tokenmill.text.grammar import Grammars
from tokenmill.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ModelTraits:
    tokenizer_folder: str | None
    vocab_size: int  # rows of the embedding
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, float]
    packed_recipe: dict[str, Any] | None = None  # if it takes images

    def load_tokenizer(self, settings: Settings) -> Tokenizer | None:
        if self.tokenizer_folder is None:
            return None
        return Tokenizer(Path(self.tokenizer_folder), trust_remote_code=settings.trust_remote_code)

    def grammars(self, tokenizer: Tokenizer | None) -> Grammars | None:
        if tokenizer is None:
            return None
        return Grammars(tokenizer, self.eos_ids, min(self.vocab_size, tokenizer.size))

    def preparer(
        self,
        tokenizer: Tokenizer | None,
        grammars: Grammars | None,
        settings: Settings,
        max_model_len: int,
    ) -> Preparer:
        recipe = unpack_recipe(self.packed_recipe) if self.packed_recipe else None
        return Preparer(
            tokenizer,
            grammars,
            vocab_size=self.vocab_size,
            max_model_len=max_model_len,
            sampling_defaults=self.sampling_defaults,
            sketcher=Sketcher(recipe, tokenizer, settings),
        )

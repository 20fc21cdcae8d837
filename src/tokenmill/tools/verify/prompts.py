"""The prompts, of unequal lengths."""

import logging
import random
from dataclasses import dataclass
from itertools import chain, cycle, islice

from tokenmill.errors import SettingsError
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.tools.corpus import Corpus

logger = logging.getLogger(__name__)

NEW_TOKENS = 24
SHORTEST = 8  # for the longest prompt


@dataclass(frozen=True)
class Material:
    """Tokens to cut prompts from."""

    source: str
    tokens: list[int]
    opening: list[int]  # of every prompt

    def prompts(self, longest: int) -> list[list[int]]:
        """The longest first."""
        stream = cycle(self.tokens)
        lengths = longest, longest // 3 | 1, longest // 12 | 3, 1
        return [self.opening + list(islice(stream, n - len(self.opening))) for n in lengths]


def read_material(corpus: Corpus, tokenizer: Tokenizer, vocab_size: int, longest: int) -> Material:
    sample = corpus.sample(
        tokenizer, vocab_size=vocab_size, length=longest, most_tokens=3 * longest
    )
    first = sample.sequences[0][0]
    opening = [first] if first == tokenizer.hf.bos_token_id else []
    tokens = chain.from_iterable(each[len(opening) :] for each in sample.sequences)
    return Material(corpus.name, list(tokens), opening)


def random_material(vocab_size: int, longest: int) -> Material:
    margin = vocab_size // 16  # the ends of a vocabulary hold the special tokens
    tokens = random.Random(0).choices(range(margin, vocab_size - margin), k=2 * longest)
    return Material("random token ids", tokens, [])


def fitting_length(wanted: int, context: int) -> int:
    """Of the longest prompt."""
    if (room := context - NEW_TOKENS) < SHORTEST:
        raise SettingsError(
            f"a context of {context} tokens is too short to verify: "
            f"it takes {SHORTEST + NEW_TOKENS}"
        )
    if room < wanted:
        logger.warning("The context leaves room for a prompt of only %d tokens", room)
    return min(wanted, room)

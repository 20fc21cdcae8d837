"""The examples of a run: which are learned as given, answered by the target, or held out."""

import hashlib
import logging
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np

from tokenmill.errors import FileError
from tokenmill.tools.corpus import check_in_vocabulary
from tokenmill.tools.progress import progress_bar
from tokenmill.tools.train_draft.examples import Encoder, Example, Ids
from tokenmill.tools.train_draft.records import Record, Text

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

MOST_HELD_OUT = 128


@dataclass(frozen=True)
class Dataset:
    given: list[Example]
    unanswered: list[Ids]
    held_out: list[Ids]  # no example that is learned has one of these prompts

    @classmethod
    def split(cls, examples: Sequence[Example], source: str, *, regenerate: bool) -> Self:
        prompts = {each.prompt.tobytes(): each.prompt for each in examples}
        if len(prompts) < 2:
            raise FileError(
                f"{source} holds too little: it takes two different prompts, or a text longer "
                "than --max-length, as one part is held out"
            )
        held_out = [prompts.pop(key) for key in _choose_held_out(examples)]
        kept = [each for each in examples if each.prompt.tobytes() in prompts]
        given = [] if regenerate else [each for each in kept if each.answers]
        answered = {each.prompt.tobytes() for each in given}
        return cls(given, [prompts[key] for key in prompts if key not in answered], held_out)

    def digest(self) -> str:
        """Of the tokens, so that a file may be moved or saved another way."""
        digest = hashlib.sha256()
        for example in self.given:
            bounds = [(each.start, each.stop) for each in example.answers]
            digest.update(np.array(bounds, np.int32).tobytes() + example.ids.tobytes())
        for prompt in (*self.unanswered, *self.held_out):
            digest.update(len(prompt).to_bytes(4) + prompt.tobytes())
        return digest.hexdigest()


def encode_all(records: Sequence[Record], encoder: Encoder, vocab_size: int) -> list[Example]:
    examples, texts, skipped = list[Example](), list[Example](), []
    with progress_bar("Tokenizing", len(records), "record") as progress:
        for record in records:
            if not (found := encoder.encode(record)):
                skipped.append(record.where)
            for ids in (ids for each in found for ids in (each.prompt, each.ids)):
                check_in_vocabulary(int(ids.max(initial=0)), vocab_size, record.where)
            (texts if isinstance(record, Text) else examples).extend(found)
            progress.update()
    examples += encoder.tell_apart(texts)
    if skipped:
        message = (
            f"{len(skipped):,} of {len(records):,} records are too short, or have no prompt within "
            f"the {encoder.longest_prompt:,} tokens that --max-length leaves (first: {skipped[0]})"
        )
        if not examples:
            raise FileError(message)
        logger.warning("skipping some data: %s", message)
    return examples


def _choose_held_out(examples: Sequence[Example]) -> list[bytes]:
    """A prompt takes all its examples along, so those that many share stay."""
    uses = Counter(each.prompt.tobytes() for each in examples)
    count = min(MOST_HELD_OUT, max(1, len(uses) // 10))
    most_uses = max(len(examples) // (5 * count), sorted(uses.values())[count - 1])
    return [key for key in shuffled(list(uses), seed=0) if uses[key] <= most_uses][:count]


def shuffled(items: Sequence[Item], *, seed: int) -> list[Item]:
    """Python promises the same numbers in every version for `random`, but not for `shuffle`."""
    generator = random.Random(seed)
    return sorted(items, key=lambda _: generator.random())

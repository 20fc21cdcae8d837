"""What the target shows the head of an example: its streams, and its own predictions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor

from tokenmill.layers.batch import Taps
from tokenmill.tools.logits import Scorer
from tokenmill.tools.train_draft.examples import Example
from tokenmill.tools.train_draft.shape import HeadShape

_LOGIT_ROWS = 256  # over the whole vocabulary at a time
MOST_KEPT_BYTES = 8 << 30  # a container may have far less than its machine shows as free


class Lesson(NamedTuple):
    """Row t pairs the streams at t with token t + 1. It *drafts* if both t + 1 and t + 2 are in
    one answer; of the other rows, the head needs only keys and values."""

    streams: Tensor  # [rows, taps * hidden]
    tokens: Tensor  # [rows]
    drafting: Tensor  # [drafts]: those rows
    depths: Tensor  # [drafts]: how many rows of the same answer come before
    states: Tensor  # [drafts, hidden]: the target's last, from which it predicts token t + 2
    is_draftable: Tensor  # [drafts]: whether its likeliest token is in the draft vocabulary

    def to(self, device: torch.device | str) -> "Lesson":
        return Lesson(*(each.to(device) for each in self))


class Teacher:
    def __init__(self, scorer: Scorer, shape: HeadShape, vocabulary: Tensor) -> None:
        self._scorer, self.device = scorer, scorer.device
        self._taps = [layer + 1 for layer in shape.tapped_outputs]
        self.vocabulary = vocabulary.to(self.device)
        self._is_draftable = torch.zeros(shape.vocab_size, dtype=torch.bool, device=self.device)
        self._is_draftable[self.vocabulary] = True
        self.embeddings = scorer.model.embed_tokens.weight
        # Whatever the output layer's format, it shows its weights when given the identity.
        identity = torch.eye(shape.hidden, dtype=scorer.dtype, device=self.device)
        with torch.inference_mode():
            columns = [logits[:, self.vocabulary] for logits in self._logits(identity)]
        self.output_weight = torch.cat(columns).T.contiguous()  # [draft vocabulary, hidden]
        self._kept: dict[Example, Lesson] = {}
        self._room = min(MOST_KEPT_BYTES, psutil.virtual_memory().available // 4)

    def lesson(self, example: Example, *, keep: bool) -> Lesson:
        """`keep` it in main memory, while there is room: the target costs more than the head."""
        if example in self._kept:
            return self._kept[example].to(self.device)
        lesson = self._run(example)
        if keep and (size := sum(each.nbytes for each in lesson)) <= self._room:
            self._kept[example] = lesson.to("cpu")
            self._room -= size
        return lesson

    @torch.inference_mode()
    def _run(self, example: Example) -> Lesson:
        taps, ids, answers = Taps(self._taps), example.ids[:-1], example.answers
        drafting = self._joined([np.arange(each.start - 1, each.stop - 2) for each in answers])
        states = self._scorer.hidden(ids.tolist(), taps)[drafting + 1]
        likeliest = torch.cat([logits.argmax(dim=1) for logits in self._logits(states)])
        return Lesson(
            streams=taps.joined()[:-1],
            tokens=self._joined([ids[1:]]),
            drafting=drafting,
            depths=self._joined([np.arange(len(each) - 1) for each in answers]),
            states=states,
            is_draftable=self._is_draftable[likeliest],
        )

    def _logits(self, states: Tensor) -> Iterator[Tensor]:
        return map(self._scorer.model.lm_head.forward, states.split(_LOGIT_ROWS))

    def _joined(self, arrays: Sequence[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays)).to(self.device, torch.int64)


def choose_vocabulary(examples: Sequence[Example], shape: HeadShape) -> Tensor:
    """The commonest drafted tokens, ascending. Ties go to low ids, which BPE merged first."""
    counts = np.zeros(shape.vocab_size, np.int64)
    for example in examples:
        np.add.at(counts, example.drafted(), 1)
    return torch.from_numpy(np.sort(np.argsort(-counts, kind="stable")[: shape.draft_vocab_size]))

"""What the scheduler asks the runner to do in one step."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokenmill.scheduler.sequence import Sequence

TEXT = -1  # the slot of a token that is no part of a picture
REJECTED = -2  # in place of a token that was sampled after a wrong draft


class Encoding(NamedTuple):
    """A picture to encode before the step, and where each of its tokens' features goes."""

    pixels: np.ndarray
    slots: np.ndarray


class Span(NamedTuple):
    """A chunk, as plain data."""

    row: int
    start: int
    token_ids: list[int]
    samples: bool
    scored: int  # leading positions whose logits give the prompt's log-probabilities
    slots: np.ndarray | None = None  # of each token's features, if any has some
    shifts: np.ndarray | None = None  # as `Media` has them, for these tokens and the one after
    next_token: int = 0  # unless it samples that

    @property
    def stop(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def following(self) -> list[int]:
        """For each token, the one after it."""
        return [*self.token_ids[1:], self.next_token]


class Step(NamedTuple):
    """What the model needs of a plan, as plain data that can go to other ranks."""

    page_writes: list[int]
    decode_rows: list[int]
    decode_lengths: list[int]
    spans: list[Span]
    encodings: list[Encoding]
    depth: int = 0
    is_whole: bool = False  # one graph takes it from drafting to accepting


@dataclass(frozen=True, slots=True)
class Chunk:
    """Computes `sequence.tokens[start:stop]`, all of which the host knows."""

    sequence: Sequence
    start: int
    stop: int
    samples: bool  # it reaches the last token, so it yields the next one
    slots: np.ndarray | None = None

    def span(self) -> Span:
        sequence, spec = self.sequence, self.sequence.spec
        scored = max(min(self.stop, len(spec.prompt) - 1) - self.start, 0)
        return Span(
            sequence.row,
            self.start,
            sequence.tokens[self.start : self.stop],
            self.samples,
            0 if spec.params.prompt_logprobs is None else scored,
            self.slots,
            spec.media.shifts_of(self.start, self.stop + 1) if spec.media else None,
            0 if self.samples else sequence.tokens[self.stop],
        )


@dataclass(slots=True)
class StepPlan:
    """One step. Launch it before the scheduler is called again, as sequences and rows move on.

    Sampled tokens come back in this order: the decodes, then the chunks that sample. Each
    has a run of 1 + `depth` places, whose unused end is `REJECTED`.
    """

    # Sequences that got a row in this step, new or resumed; the runner rewrites those rows.
    admitted: list[Sequence] = field(default_factory=list)
    # Flat quadruples (group, row, index, page), with no (group, row, index) twice.
    page_writes: list[int] = field(default_factory=list)
    # One new position each. Its token is in the device row, and the host may not know it yet.
    decodes: list[Sequence] = field(default_factory=list)
    decode_rows: list[int] = field(default_factory=list)
    # The new position included. With drafts in flight, these are upper bounds.
    decode_lengths: list[int] = field(default_factory=list)
    depth: int = 0  # drafts that follow each decode's token
    chunks: list[Chunk] = field(default_factory=list)
    encodings: list[Encoding] = field(default_factory=list)

    @property
    def sampled(self) -> list[Sequence]:
        return self.decodes + [chunk.sequence for chunk in self.chunks if chunk.samples]

    @property
    def num_tokens(self) -> int:
        in_chunks = sum(chunk.stop - chunk.start for chunk in self.chunks)
        return len(self.decodes) * (1 + self.depth) + in_chunks

    def step(self) -> Step:
        spans = [chunk.span() for chunk in self.chunks]
        decodes = self.decode_rows, self.decode_lengths
        return Step(self.page_writes, *decodes, spans, self.encodings, self.depth)

    def withdraw(self, sequence: Sequence) -> None:
        """While planning: take out the decode and the pages of one that is being preempted."""
        if sequence in self.decodes:
            index = self.decodes.index(sequence)
            del self.decodes[index], self.decode_rows[index], self.decode_lengths[index]
            sequence.num_computed -= 1
        rows = self.page_writes[1::4]
        while sequence.row in rows:
            index = rows.index(sequence.row)
            del rows[index], self.page_writes[4 * index : 4 * index + 4]

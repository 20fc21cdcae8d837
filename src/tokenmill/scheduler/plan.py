"""What the scheduler asks the runner to do in one step."""

from dataclasses import dataclass, field

from tokenmill.scheduler.sequence import Sequence


@dataclass(frozen=True, slots=True)
class Chunk:
    """Computes `sequence.tokens[start:stop]`, all of which the host knows."""

    sequence: Sequence
    start: int
    stop: int
    samples: bool  # it reaches the last token, so it yields the next one


@dataclass(slots=True)
class StepPlan:
    """One step. Launch it before the scheduler is called again, as sequences and rows move on.

    Sampled tokens come back in this order: the decodes, then the chunks that sample.
    """

    # Sequences that got a row in this step, new or resumed; the runner rewrites those rows.
    admitted: list[Sequence] = field(default_factory=list)
    # Flat quadruples (group, row, index, page), with no (group, row, index) twice.
    page_writes: list[int] = field(default_factory=list)
    # One new position each. Its token is in the device row, and the host may not know it yet.
    decodes: list[Sequence] = field(default_factory=list)
    decode_rows: list[int] = field(default_factory=list)
    decode_lengths: list[int] = field(default_factory=list)  # the new position included
    chunks: list[Chunk] = field(default_factory=list)

    @property
    def sampled(self) -> list[Sequence]:
        return self.decodes + [chunk.sequence for chunk in self.chunks if chunk.samples]

    @property
    def num_tokens(self) -> int:
        return len(self.decodes) + sum(chunk.stop - chunk.start for chunk in self.chunks)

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

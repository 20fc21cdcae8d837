"""What a runner has room for."""

from dataclasses import dataclass

from tokenmill.scheduler.geometry import lookahead_of


@dataclass(frozen=True)
class Capacity:
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    num_pages: int
    max_drafts: int = 0  # for a sequence in a step

    @property
    def max_decodes(self) -> int:
        """Each draft attends like a decode."""
        return self.max_num_seqs * (1 + self.max_drafts)

    @property
    def lookahead(self) -> int:
        return lookahead_of(self.max_drafts)

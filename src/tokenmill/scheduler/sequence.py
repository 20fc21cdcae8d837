"""One choice of a request: what was asked, and how far it has come."""

from dataclasses import dataclass

from tokenmill.config.sampling import SamplingParams
from tokenmill.media.pictures import Media
from tokenmill.text.constraint import Constraint

NO_ROW = -1


@dataclass(frozen=True, slots=True)
class SequenceSpec:
    """One choice of a request, as plain data, already validated."""

    id: int  # unique and increasing
    prompt: list[int]
    params: SamplingParams  # with the model's defaults filled in
    max_tokens: int  # at least 1, and the prompt plus this fits the context
    seed: int  # 0 <= seed < 2**63
    eos_ids: frozenset[int]  # empty under ignore_eos, unless there is a grammar
    priority: int = 0  # the lower, the more urgent
    cache_salt: bytes = b""  # only sequences with the same salt share cached prefixes
    constraint: Constraint | None = None
    media: Media | None = None


class Sequence:
    """A sequence from its arrival to its last token. Only the scheduler changes it."""

    __slots__ = (
        "digests",
        "finished",
        "max_length",
        "most_computed",
        "next_upkeep",
        "num_cached",
        "num_computed",
        "num_published",
        "page_tables",
        "row",
        "spec",
        "stop_ids",
        "tokens",
    )

    def __init__(self, spec: SequenceSpec) -> None:
        self.spec = spec
        self.tokens = list(spec.prompt)  # the prompt, then the confirmed output
        self.max_length = len(spec.prompt) + spec.max_tokens
        self.stop_ids = spec.eos_ids.union(spec.params.stop_token_ids)
        self.finished = False
        self.row = NO_ROW  # its row of device state, while it runs
        self.num_cached = 0  # prompt tokens reused from the prefix cache at first admission

        # Positions in its pages once every planned step has run. Drafts count once they stand.
        self.num_computed = 0
        self.most_computed = 0  # the furthest it had come when it was preempted
        self.next_upkeep = 0  # decodes before this position need no bookkeeping

        self.page_tables: list[list[int]] = []  # one for each cache group
        self.digests: list[bytes] = []  # digests[i] stands for all tokens up to the end of page i
        self.num_published = 0  # leading pages that the prefix cache has been told of

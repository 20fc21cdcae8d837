"""From the error at each position to a verdict on each phase."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from tokenmill.tools.verify.measure import EXACT_LIMIT, Distance, Measured
from tokenmill.tools.verify.serving import Phase

MARGIN = 3  # over what rounding alone does to transformers


class Errors(NamedTuple):
    median: float
    high: float  # the 95th percentile
    worst: float

    @classmethod
    def of(cls, errors: Tensor) -> Self:
        shares = torch.tensor([0.5, 0.95, 1.0])
        return cls(*errors.quantile(shares, interpolation="lower").tolist())


@dataclass(frozen=True)
class Summary:
    positions: int
    errors: Errors
    agreement: float

    @classmethod
    def of(cls, distances: Sequence[Distance], kept: Tensor | slice = slice(None)) -> Self:
        errors = torch.cat([each.errors for each in distances])[kept]
        agrees = torch.cat([each.agrees for each in distances])[kept]
        return cls(len(errors), Errors.of(errors), float(agrees.float().mean()))


class Place(NamedTuple):
    position: int
    phase: Phase
    error: float


@dataclass(frozen=True)
class Verdict:
    phases: dict[Phase, Summary]
    rounding: Summary | None
    limits: Errors
    earliest: Place | None  # where an error passes the highest limit

    def passes(self, phase: Phase) -> bool:
        pairs = zip(self.phases[phase].errors, self.limits, strict=True)
        return all(error <= limit and error < torch.inf for error, limit in pairs)


def judge(measured: Sequence[Measured], *, has_experts: bool) -> Verdict:
    by_row = [phase for each in measured for phase in each.served.phases]
    distances = [each.engine for each in measured]
    phases = {
        phase: Summary.of(distances, torch.tensor([each is phase for each in by_row]))
        for phase in Phase
        if phase in by_row
    }
    yardsticks = [each.rounding for each in measured if each.rounding]
    rounding = Summary.of(yardsticks) if yardsticks else None
    limits = Errors(*[EXACT_LIMIT] * 3)
    if rounding:
        limits = Errors(*(max(EXACT_LIMIT, MARGIN * each) for each in rounding.errors))
        if has_experts:  # a token that rounding sends to another expert can be off by any amount
            limits = limits._replace(worst=torch.inf)
    highest = max(limit for limit in limits if limit < torch.inf)
    beyond = (
        Place(each.served.first + row, each.served.phases[row], error)
        for each in measured
        for row, error in enumerate(each.engine.errors.tolist())
        if error > highest
    )
    return Verdict(phases, rounding, limits, min(beyond, default=None))

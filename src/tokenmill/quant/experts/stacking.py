"""From the experts of a checkpoint, one at a time, to the weights of all slots."""

from collections.abc import Sequence

from tokenmill.quant.experts.base import ExpertWeights
from tokenmill.quant.experts.in_turn import ExpertsInTurn
from tokenmill.quant.loading import StoredLinear


def load_experts(experts: Sequence[StoredLinear]) -> tuple[ExpertWeights, str | None]:
    """Their weights by slot, and for the log why they are not in the format one would expect."""
    remark = next((each.remark for each in experts if each.remark), None)
    return ExpertsInTurn(tuple(each.load() for each in experts)), remark

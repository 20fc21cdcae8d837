"""How far each prediction is from that of transformers in float32."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.errors import ModelError
from tokenmill.tools.verify.rounding import Numbers
from tokenmill.tools.verify.serving import Served
from tokenmill.tools.verify.stock import Stock
from tokenmill.tools.verify.ties import Tie, Ties

EXACT_LIMIT = 1e-3  # of a log-probability, in float32
_FLOAT32 = Numbers(torch.float32)
_MOST_RETRIES = 16  # of a sequence, for ties
_ROWS = 128  # of logits at a time


@dataclass(frozen=True)
class Distance:
    """For each of a sequence's rows."""

    errors: Tensor  # the largest among the candidates' log-probabilities
    agrees: Tensor  # on the likeliest token


@dataclass(frozen=True)
class Measured:
    served: Served
    engine: Distance
    rounding: Distance | None  # of transformers itself, in the engine's number formats
    flipped_ties: int


def measure(stock: Stock, served: Served, numbers: Numbers, missing: list[str]) -> Measured:
    """`missing` names the weights that transformers did not find."""
    logits, ties = _run(stock, served, set())
    if logits.isnan().any():
        cause = f"it finds no tensor for {missing[0]}" if missing else "its logits are not finite"
        raise ModelError(f"there is nothing to compare with in transformers: {cause}")
    engine = _distance(logits, served.ids, served.logprobs, served.picks)
    if numbers.are_exact:
        del logits
        return _with_ties_settled(stock, served, engine, ties)
    theirs = stock.logits(served.tokens[:-1], numbers)[served.first :]
    if theirs.isnan().any():
        raise ModelError(
            f"there is no limit to judge by, as transformers' logits in {numbers} are not finite: "
            "choose another dtype"
        )
    ids = theirs.topk(served.ids.shape[1]).indices
    rounding = _distance(logits, ids, _logprobs(theirs, ids), ids[:, 0])
    return Measured(served, engine, rounding, 0)


def _run(stock: Stock, served: Served, flipped: set[Tie]) -> tuple[Tensor, list[Tie]]:
    with Ties(len(served.tokens) - 1, flipped) as ties:
        return stock.logits(served.tokens[:-1], _FLOAT32)[served.first :], ties.found


def _with_ties_settled(stock: Stock, served: Served, best: Distance, ties: list[Tie]) -> Measured:
    """A tie is broken the other way if that mends the first row that is off."""
    flipped, tried = set[Tie](), set[Tie]()
    while (off := _rows_within_limit(best)) < len(best.errors) and len(tried) < _MOST_RETRIES:
        untried = [tie for tie in ties if tie.position <= served.first + off and tie not in tried]
        if not untried:
            break
        tried.add(tie := max(untried))
        logits, found = _run(stock, served, flipped | {tie})
        other = _distance(logits, served.ids, served.logprobs, served.picks)
        if _rows_within_limit(other) > off:
            best, ties, flipped = other, found, flipped | {tie}
    return Measured(served, best, None, len(flipped))


def _rows_within_limit(distance: Distance) -> int:
    """Before the first that is not."""
    return int((distance.errors <= EXACT_LIMIT).cumprod(dim=0).sum())


def _distance(truth: Tensor, ids: Tensor, logprobs: Tensor, picks: Tensor) -> Distance:
    ids, logprobs, picks = ids.cpu(), logprobs.cpu(), picks.cpu()[:, None]
    favourites = truth.argmax(dim=1, keepdim=True).cpu()
    wanted = _logprobs(truth, torch.cat([ids, favourites, picks], dim=1))
    errors = (logprobs - wanted[:, :-2]).abs().amax(dim=1)
    # A favourite that is not among the candidates is at best as likely as the last of them.
    errors = errors.maximum((wanted[:, -2] - logprobs[:, -1]) * (ids != favourites).all(dim=1))
    # Two errors of half its deficit could make any token the likeliest.
    errors = errors.maximum((wanted[:, -2] - wanted[:, -1]) / 2)
    return Distance(errors.nan_to_num(nan=torch.inf, posinf=torch.inf), (picks == favourites)[:, 0])


def _logprobs(logits: Tensor, ids: Tensor) -> Tensor:
    parts = zip(logits.split(_ROWS), ids.to(logits.device).split(_ROWS), strict=True)
    return torch.cat([rows.float().log_softmax(dim=1).gather(1, own) for rows, own in parts]).cpu()

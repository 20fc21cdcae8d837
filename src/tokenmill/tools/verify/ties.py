"""Near ties between experts, which float32's own rounding may break either way."""

from collections.abc import Set as AbstractSet
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

NEAR = 1e-4  # of a token's largest score; two float32 runs differ by less


class Tie(NamedTuple):
    position: int
    call: int  # of topk, in a pass


class Ties(TorchFunctionMode):
    """Notes each tie at the edge of a top-k, and takes the runner-up at those in `flipped`."""

    def __init__(self, tokens: int, flipped: AbstractSet[Tie]) -> None:
        super().__init__()
        self._tokens, self._flipped, self._calls = tokens, flipped, 0
        self.found: list[Tie] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk) or not args:
            return result
        scores, count = args[0], result.indices.shape[-1]
        if scores.shape[:-1].numel() != self._tokens or count >= scores.shape[-1]:
            return result
        self._calls += 1
        by_token = scores.reshape(self._tokens, -1)
        values, indices = (each.view(self._tokens, count) for each in result)
        last, place = values.min(dim=1)
        runner_up, other = by_token.scatter(1, indices, -torch.inf).max(dim=1)
        is_near = last - runner_up <= NEAR * values.abs().amax(dim=1)
        for position in is_near.nonzero()[:, 0].tolist():
            self.found.append(tie := Tie(position, self._calls))
            if tie in self._flipped:
                values[position, place[position]] = runner_up[position]
                indices[position, place[position]] = other[position]
        return result

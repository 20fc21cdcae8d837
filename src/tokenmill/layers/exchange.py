"""Taking tokens to the ranks that hold their experts, and the results back.

Every rank has the same number of tokens, padding included, and so takes the same way.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tokenmill.kernels.experts.combine import combine
from tokenmill.kernels.experts.groups import NO_SLOT, sort_pairs_reference
from tokenmill.kernels.experts.parcels import Routed, pack_parcels, unpack_parcels
from tokenmill.kernels.launch import cdiv
from tokenmill.parallel.ranks import Ranks

MAX_TOKENS = 8192  # that experts take at a time, which bounds their scratch memory


def most_tokens_in_parcels(ranks: Ranks) -> int:
    """A larger step makes the host wait for the routing, and so can have no graph."""
    return MAX_TOKENS // ranks.count


class Exchange:
    """`multiply` gives the weighted sum of this rank's experts, for tokens from any rank."""

    def __init__(self, ranks: Ranks, slots_per_rank: int) -> None:
        self._ranks, self._slots_per_rank = ranks, slots_per_rank

    def __call__(
        self, own: Routed, rows: Tensor, multiply: Callable[[Routed], Tensor], shared: Tensor | None
    ) -> Tensor:
        if len(own.x) <= most_tokens_in_parcels(self._ranks):
            total = self._in_parcels(own, multiply)
            return total if shared is None else total.add_(shared)
        stops = self._find_stops(own.slots, rows)
        results = self._by_routing(own, stops, multiply)
        return combine(results, stops, None, shared, sparse=True)

    def _in_parcels(self, own: Routed, multiply: Callable[[Routed], Tensor]) -> Tensor:
        """With room for every token on every rank, so that no size depends on the routing."""
        ranks, slots = self._ranks, self._slots_per_rank
        parcels = ranks.exchange(pack_parcels(own, ranks.count, slots))
        results = multiply(unpack_parcels(parcels, own, slots))
        return ranks.exchange(results.view(ranks.count, *own.x.shape)).sum(dim=0)

    def _find_stops(self, slots: Tensor, rows: Tensor) -> Tensor:
        """[tokens, choices]: each rank that a token visits, at its first choice there."""
        holders = slots // self._slots_per_rank
        is_repeat = (holders[:, :, None] == holders[:, None, :]).tril(-1).any(dim=2)
        # While kernels are only being compiled, even padding may seem to have slots.
        return holders.masked_fill_(is_repeat | (rows < 0)[:, None], NO_SLOT)

    def _by_routing(
        self, own: Routed, stops: Tensor, multiply: Callable[[Routed], Tensor]
    ) -> Tensor:
        """-> [tokens * choices, width]: what each stop has added. Only the visits travel.

        Buffers have the size for the worst routing, so that warm-up takes all the memory needed.
        """
        ranks, (tokens, choices) = self._ranks, stops.shape
        visits = sort_pairs_reference(stops, ranks.count)
        assert visits.order is not None and visits.counts is not None
        counts = ranks.gather(visits.counts).cpu().numpy()  # [sender, receiver]
        # Cutting a run into equal parts can round each sender's part up by one.
        rounds = max(cdiv(int(counts.sum(axis=0).max()), MAX_TOKENS - ranks.count), 1)
        sizes = np.stack([(counts + turn) // rounds for turn in range(rounds)])
        order = visits.order[: counts[ranks.index].sum()].long()
        parts = order.split_with_sizes(sizes[:, ranks.index].T.ravel().tolist())

        results = own.x.new_empty(tokens * choices, own.x.shape[1])
        outgoing = own.empty(tokens * min(choices, ranks.count))
        incoming = own.empty(MAX_TOKENS)
        for turn, size in enumerate(sizes):
            pairs = torch.cat(parts[turn::rounds])
            sent, received = size[ranks.index].tolist(), size[:, ranks.index].tolist()
            incoming.slots.fill_(NO_SLOT)
            for field, out, into in zip(own, outgoing, incoming, strict=True):
                torch.index_select(field, 0, pairs // choices, out=out[: len(pairs)])
                ranks.exchange_runs(out, sent, into, received)
            ranks.exchange_runs(multiply(self._keep_own(incoming)), received, outgoing.x, sent)
            results.index_copy_(0, pairs, outgoing.x[: len(pairs)])
        return results

    def _keep_own(self, routed: Routed) -> Routed:
        slots = routed.slots - self._ranks.index * self._slots_per_rank
        is_elsewhere = (slots < 0) | (slots >= self._slots_per_rank)
        return routed._replace(slots=slots.masked_fill_(is_elsewhere, NO_SLOT))

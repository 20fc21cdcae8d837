"""The sparse MLP that every mixture-of-experts family shares."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn
from transformers import PreTrainedConfig

from tokenmill.errors import ModelError
from tokenmill.kernels.experts.routing import Routing
from tokenmill.kernels.experts.top_one import TOP_ONE
from tokenmill.layers.batch import Batch
from tokenmill.layers.experts import Experts, Part
from tokenmill.layers.linear import Linear
from tokenmill.layers.stored_experts import find_experts, read_router
from tokenmill.layers.top_one import TopOneExperts
from tokenmill.layers.weights import Weights
from tokenmill.models.llama import MLP, Block, BuildBlock
from tokenmill.parallel.ranks import ALONE


@dataclass(frozen=True)
class Mixture:
    """The sizes of a model's sparse layers. They need no weights, so they are checked first."""

    layers: Sequence[int]  # the others have a dense MLP
    hidden: int
    experts: int
    inner: int  # of one expert
    choices: int
    shared_inner: int = 0  # of all shared experts together
    groups: int = 1
    kept_groups: int = 1
    dense_inner: int | None = None  # of the other layers, if not the config's intermediate_size
    # How checkpoints hold them.
    block: str = "mlp"
    shared_block: str = "shared_experts"
    stacks_transposed: bool = False

    def __post_init__(self) -> None:
        if not self.layers:
            return
        experts, choices, groups, kept = self.experts, self.choices, self.groups, self.kept_groups
        sizes = {
            "number of experts": experts,
            "intermediate size of an expert": self.inner,
            "num_experts_per_tok": choices,
            "n_group": groups,
            "topk_group": kept,
        }
        for name, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise ModelError(f"the config's {name} is {size}, but must be at least 1")
        if self.shared_inner < 0:
            raise ModelError(f"the config's shared experts have the size {self.shared_inner}")
        if experts % groups:
            raise ModelError(f"n_group is {groups}, which does not divide the {experts} experts")
        if kept > groups:
            raise ModelError(f"topk_group is {kept}, but n_group is only {groups}")
        if choices > (offered := experts // groups * kept):
            raise ModelError(
                f"num_experts_per_tok is {choices}, but a token has only {offered} experts to "
                "choose from"
            )

    def mlp(self, sparse: BuildBlock, dense: BuildBlock) -> BuildBlock:
        return lambda layer, weights: (sparse if layer in self.layers else dense)(layer, weights)


def dense_inner(config: PreTrainedConfig, mixture: Mixture | None) -> int:
    return int((mixture and mixture.dense_inner) or config.intermediate_size)


class SparseMLP(Block):
    """`weights` is the block's place, such as `model.layers.3.mlp`."""

    def __init__(
        self,
        layer: int,
        weights: Weights,
        mixture: Mixture,
        routing: Routing,
        shared: nn.Module | None = None,  # an MLP through which every token passes as well
        *,
        router: Weights | None = None,  # its place, if that is not `gate`
    ) -> None:
        super().__init__()
        matrix = read_router(router or weights.at("gate"), mixture.experts, mixture.hidden)
        seating = weights.seatings.get(layer)
        block = replace(weights, ranks=ALONE) if seating else weights  # seated experts are whole
        sizes = mixture.experts, mixture.hidden, mixture.inner
        stored = find_experts(block, *sizes, stacks_transposed=mixture.stacks_transposed)
        if routing == TOP_ONE and isinstance(shared, MLP) and seating is None:
            parts: dict[Part, Linear] = {"gate_up": shared.gate_up_proj, "down": shared.down_proj}
            self.experts: Experts = TopOneExperts(matrix, stored, parts)
        else:
            self.experts = Experts(matrix, routing, stored, seating)
        self.shared_experts = shared

    @property
    def entry(self) -> None:
        """The router reads a plain input."""

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        shared = None
        if self.shared_experts is not None and not self.experts.adds_shared(len(x)):
            shared = self.shared_experts(x, batch)
        mixed: Tensor = self.experts(x, batch, shared)
        return mixed

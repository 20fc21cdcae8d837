"""A view of a checkpoint in which stacked experts appear as ordinary modules."""

import math
from dataclasses import dataclass

from torch import Tensor

from tokenmill.checkpoint.tensors import Tensors
from tokenmill.errors import ModelError

# The roles whose names in a stack are not just the role's own, after an underscore.
_SUFFIXES = {"weight": "", "weight_scale_inv": "_scale_inv"}


@dataclass(frozen=True)
class Stack:
    """One projection of all experts, which are the first axis of each of its tensors."""

    name: str
    experts: int
    parts: int  # that follow one another in each expert's rows: 2 for gate and up
    is_module: bool  # its weight is `name.weight`; if not, `name` itself
    holds_weights: bool  # or only their scales
    is_transposed: bool = False  # each expert's matrices, packed or of scales, have inputs first

    def tensor(self, role: str) -> str:
        if self.is_module:
            return f"{self.name}.{role}"
        return self.name + _SUFFIXES.get(role, f"_{role}")


@dataclass(frozen=True)
class Share:
    """What one module has of a stack."""

    stack: Stack
    expert: int
    part: int

    def read(self, files: Tensors, name: str) -> Tensor:
        """Of the stack's tensor `name`. All experts may share a scale, as may the parts of one."""
        stack, shape = self.stack, files.shape(name)
        if math.prod(shape) == 1:
            return files.read(name)
        if shape[0] != stack.experts:
            raise ModelError(
                f"tensor {name} has the shape {list(shape)}, "
                f"but the config has {stack.experts} experts"
            )
        own = files.read(name, (slice(self.expert, self.expert + 1),))[0]
        if own.numel() == 1:
            return own
        if stack.is_transposed and own.dim() == 2:
            own = own.T
        if len(own) % stack.parts:
            raise ModelError(
                f"tensor {name} has the shape {list(shape)}, which cannot be split evenly between "
                "the gate and the up projection"
            )
        return own.tensor_split(stack.parts)[self.part]


class Unstacked:
    """Tensors go by `module.role`, whether the files hold them so or as a slice of a stack."""

    def __init__(self, files: Tensors) -> None:
        self.files = files
        self._shares: dict[str, Share] = {}

    def add(self, module: str, share: Share) -> None:
        self._shares[module] = share

    def stack_of(self, module: str) -> Stack | None:
        return self._shares[module].stack if module in self._shares else None

    def share_of(self, name: str) -> Share | None:
        """None for a tensor of its own. A missing one is expected where its module's weight is."""
        module, _, role = name.rpartition(".")
        if (share := self._shares.get(module)) is None:
            return None
        if share.stack.tensor(role) in self.files:
            return share
        return share if share.stack.holds_weights and name not in self.files else None

    def stored_name(self, name: str) -> str:
        share = self.share_of(name)
        return name if share is None else share.stack.tensor(name.rpartition(".")[2])

    def read(self, name: str) -> Tensor:
        """As `Tensors.read`."""
        if (share := self.share_of(name)) is None:
            return self.files.read(name)
        return share.read(self.files, self.stored_name(name))

    def shape(self, name: str) -> tuple[int, ...]:
        return self.files.shape(name) if self.share_of(name) is None else (*self.read(name).shape,)

    def misshapen(self, name: str, shape: tuple[int, ...]) -> ModelError:
        """For a tensor that should have had `shape`."""
        if share := self.share_of(name):
            rows = [share.stack.parts * size for size in shape[:1]]
            own = [*rows, *shape[1:]]
            shape = (share.stack.experts, *(own[::-1] if share.stack.is_transposed else own))
        stored = self.stored_name(name)
        return ModelError(
            f"tensor {stored} has the shape {list(self.files.shape(stored))}, "
            f"but the config implies {list(shape)}"
        )

"""Where a checkpoint keeps the router and the experts of a sparse block."""

from itertools import product

from torch import Tensor

from tokenmill.checkpoint.module import find_quantized_tensor
from tokenmill.checkpoint.reader import CheckpointReader
from tokenmill.checkpoint.stacks import Share, Stack
from tokenmill.layers.experts import StoredExpert
from tokenmill.layers.split import feeding, split_inputs, split_outputs
from tokenmill.layers.weights import Weights
from tokenmill.quant.loading import StoredLinear

# Of one expert: gate, up and down.
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_MIXTRAL_PROJECTIONS = ("w1", "w3", "w2")
# Of all experts: gate and up together, and down.
_STACKED_MODULES = ("input_linear", "output_linear")  # Granite
_STACKED_TENSORS = ("experts.gate_up_proj", "experts.down_proj")  # transformers 5


def read_router(module: Weights, outputs: int, hidden: int) -> Tensor:
    """Plain, whatever the config says: rounding would change which experts a token gets."""
    reader = module.reader
    reader.pass_over_zeros(module.name("bias"))  # older releases of AutoGPTQ give every layer one
    if find_quantized_tensor(reader, module.prefix):
        return StoredLinear(reader, module.quantization, {module.prefix: outputs}, hidden).decode()
    return module.read("weight", outputs, hidden)


def find_experts(
    block: Weights, experts: int, hidden: int, inner: int, *, stacks_transposed: bool = False
) -> list[StoredExpert]:
    """Reads no weights. Each of the block's ranks gets a part of every expert's inner size."""
    modules = _name_modules(block, experts)
    if isinstance(block.reader, CheckpointReader):
        _unstack(block, block.reader, modules, stacks_transposed)
    return [_find_expert(block, parts, hidden, inner) for parts in modules]


def _find_expert(block: Weights, parts: list[str], hidden: int, inner: int) -> StoredExpert:
    for part in parts:
        block.reader.pass_over_zeros(block.name(f"{part}.bias"))
    down = split_inputs(block, inner, parts[2], hidden)
    gate_up = dict.fromkeys(parts[:2], feeding(down, block.ranks, inner))
    return StoredExpert(split_outputs(block, hidden, gate_up), down)


def _name_modules(block: Weights, experts: int) -> list[list[str]]:
    """Each expert's three, as the block calls them if they are stored singly."""
    prefixes = [f"experts.{expert}" for expert in range(experts)]
    is_mixtral = any(
        block.reader.has_module(block.name(f"{prefix}.{part}"))
        for prefix, part in product(prefixes, _MIXTRAL_PROJECTIONS)
    )
    parts = _MIXTRAL_PROJECTIONS if is_mixtral else PROJECTIONS
    return [[f"{prefix}.{part}" for part in parts] for prefix in prefixes]


def _unstack(
    block: Weights, reader: CheckpointReader, modules: list[list[str]], transposed: bool
) -> None:
    """Weights may be stored singly and their scales stacked, so any stacked tensor counts."""
    are_modules = any(reader.has_module(block.name(name)) for name in _STACKED_MODULES)
    if not are_modules and not reader.has_tensors_of(block.name("experts")):
        return
    names = [block.name(name) for name in (_STACKED_MODULES if are_modules else _STACKED_TENSORS)]
    holds_weights = are_modules or any(reader.has(name, expected=False) for name in names)
    gate_up = Stack(names[0], len(modules), 2, are_modules, holds_weights, transposed)
    down = Stack(names[1], len(modules), 1, are_modules, holds_weights, transposed)
    for expert, own in enumerate(modules):
        shares = Share(gate_up, expert, 0), Share(gate_up, expert, 1), Share(down, expert, 0)
        for module, share in zip(own, shares, strict=True):
            reader.tensors.add(block.name(module), share)

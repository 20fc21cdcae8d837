"""A quantized checkpoint as plain tensors, since transformers reads few producers' formats."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tokenmill.checkpoint.module import find_quantized_tensor
from tokenmill.checkpoint.reader import CheckpointReader
from tokenmill.checkpoint.stacks import Share, Stack
from tokenmill.checkpoint.tensors import TensorFiles
from tokenmill.quant.description import Quantization
from tokenmill.quant.formats.int4 import WORD
from tokenmill.quant.loading import StoredLinear

# By the end of their names: how many projections each holds, and whether it is a module.
_STACKS = {
    ".experts.gate_up_proj": (2, False),
    ".experts.down_proj": (1, False),
    ".input_linear": (2, True),
    ".output_linear": (1, True),
}
_WEIGHT_ROLES = ("weight", "weight_packed", "qweight")
_SINGLE_NAMES = {2: [("gate_proj", "w1"), ("up_proj", "w3")], 1: [("down_proj", "w2")]}


def decode_checkpoint(
    files: TensorFiles, quantization: Quantization, dtype: torch.dtype, *, inputs_first: bool
) -> dict[str, Tensor]:
    """Under the checkpoint's own names. `inputs_first` is of stacked experts, as in Llama 4."""
    reader = CheckpointReader(files, torch.device("cpu"), dtype, lambda size: None)
    modules = {name.rpartition(".")[0] for name in files.names if name.endswith(_WEIGHT_ROLES)}
    tensors = {}
    for stack in _find_stacks(files):
        if not stack.holds_weights:
            _share_scales(reader, stack, modules)
            continue
        stack = replace(stack, is_transposed=inputs_first)
        experts = [_decode_expert(reader, quantization, stack, i) for i in range(stack.experts)]
        stacked = torch.stack(experts)
        tensors[stack.tensor("weight")] = stacked.mT.contiguous() if inputs_first else stacked
        modules.discard(stack.name)
    for module in modules:
        if find_quantized_tensor(reader, module):
            tensors[f"{module}.weight"] = _decode(reader, quantization, module)
    rest = (name for name in files.names if name not in tensors)
    return tensors | {name: files.read(name) for name in rest if not _is_of_codes(name, tensors)}


def _is_of_codes(name: str, decoded: dict[str, Tensor]) -> bool:
    """A scale or the like, which transformers might take for an expert's weight by its name."""
    module, _, role = name.rpartition(".")
    is_of_stack = ".experts." in name and role.startswith(("gate_up_proj_", "down_proj_"))
    return (is_of_stack or f"{module}.weight" in decoded) and not role.endswith("bias")


def _find_stacks(files: TensorFiles) -> Iterator[Stack]:
    """Those with scales."""
    counts: dict[tuple[str, str], int] = {}
    scaled = set()
    for name in files.names:
        for ending in _STACKS:
            block, found, role = name.partition(ending)
            if found:
                counts[block, ending] = max(
                    counts.get((block, ending), 1), *files.shape(name)[:1], 1
                )
                scaled |= {(block, ending)} if "scale" in role else set()
    for block, ending in scaled:
        name, (parts, is_module) = block + ending, _STACKS[ending]
        yield Stack(name, counts[block, ending], parts, is_module, is_module or name in files)


def _share_scales(reader: CheckpointReader, stack: Stack, modules: set[str]) -> None:
    """Among experts whose weights are stored singly."""
    experts = stack.name.rpartition(".")[0]
    for expert in range(stack.experts):
        for part, spellings in enumerate(_SINGLE_NAMES[stack.parts]):
            for module in modules & {f"{experts}.{expert}.{each}" for each in spellings}:
                reader.tensors.add(module, Share(stack, expert, part))


def _decode_expert(
    reader: CheckpointReader, quantization: Quantization, stack: Stack, expert: int
) -> Tensor:
    block = stack.name.rpartition(".")[0].removesuffix(".experts")
    parts = []
    for part, (name, _) in enumerate(_SINGLE_NAMES[stack.parts]):
        module = f"{block}.experts.{expert}.{name}"
        reader.tensors.add(module, Share(stack, expert, part))
        parts.append(_decode(reader, quantization, module))
    return torch.cat(parts)


def _decode(reader: CheckpointReader, quantization: Quantization, module: str) -> Tensor:
    outputs, inputs = _shape(reader, quantization, module)
    return StoredLinear(reader, quantization, {module: outputs}, inputs).decode()


def _shape(reader: CheckpointReader, quantization: Quantization, module: str) -> tuple[int, int]:
    """Outputs and inputs, from however the codes are packed."""
    names = (f"{module}.{role}" for role in _WEIGHT_ROLES)
    codes = next(name for name in names if reader.has(name, expected=False))
    rows, columns = reader.stored_shape(codes)
    if codes.endswith("qweight"):  # GPTQ packs the inputs, and AWQ the outputs
        outputs = reader.stored_shape(f"{module}.scales")[1]
        return outputs, rows * WORD if columns == outputs else rows
    if reader.stored_dtype(codes) == torch.int32:
        return rows, columns * WORD
    if reader.stored_dtype(codes) == torch.uint8:
        scheme = quantization.scheme_unless_excluded(module)
        return (2 * rows, columns) if scheme and scheme.format == "int4" else (rows, 2 * columns)
    return rows, columns

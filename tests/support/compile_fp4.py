"""`python -m tests.support.compile_fp4 100 232448 [experts]`: compile the FP4 linear layer, or the
4-bit experts, for a GPU of that capability and shared memory. Prints each variant's name, shared
memory and PTX as JSON."""

import json
import sys
from dataclasses import replace
from unittest import mock

import torch

from tests.support.kernel_compile import CARDS, compiling_for
from tokenmill.kernels.experts.groups import Groups
from tokenmill.kernels.fp4_matmul import fp4_linear
from tokenmill.kernels.fp4_operands import tile_weight
from tokenmill.kernels.launch import Hardware, hardware
from tokenmill.quant.experts.stacking import as_experts, stack_weights
from tokenmill.quant.formats import nvfp4_native
from tokenmill.quant.formats.int4 import Int4Weight
from tokenmill.quant.formats.nvfp4 import Nvfp4Weight

CPU = torch.device("cpu")


def launch_layers():
    for outputs, inputs in [(256, 512), (48, 16), (16, 4112)]:
        weight = Nvfp4Weight.quantize(torch.ones(outputs, inputs))
        tiled = tile_weight(weight.codes, weight.block_scales)
        for tokens in (1, 2, 16, 32, 33, 128, 1000):
            x = torch.empty(tokens, inputs, dtype=torch.bfloat16)
            fp4_linear(x, torch.ones(1), *tiled, weight.row_scales, x.new_empty(outputs))


def launch_experts(weight, tokens, *, slots=128, dtype=torch.bfloat16, swiglu=True):
    """On two choices a token, which are sorted unless there is only one token."""
    with mock.patch.object(nvfp4_native, "_is_trusted", return_value=True):  # no kernel runs here
        prepared = weight.prepare(dtype, activations=True)
        experts = as_experts(stack_weights(1, lambda slot: prepared, CPU))
    chosen = torch.zeros(tokens, 2, dtype=torch.int32)
    groups = Groups(chosen, slots) if tokens == 1 else Groups(chosen, slots, chosen, chosen)
    x = torch.empty(tokens, weight.shape[1], dtype=dtype)
    return experts.multiply_swiglu(x, groups, None) if swiglu else experts.multiply(x, groups)


def launch_four_bit_experts(variants=False):
    """Each of their kernels once, or with `variants` in each plan and dtype."""
    plain = torch.ones(256, 512)
    nvfp4 = Nvfp4Weight.quantize(plain)
    int4 = replace(Int4Weight.quantize(plain, 128, symmetric=False), order=torch.arange(512))
    launch_experts(nvfp4, 64, swiglu=False)  # as many slots as a step has scales
    launch_experts(int4, 1024)
    if variants:
        for tokens in (1, 2048, 8192, 16384):
            launch_experts(nvfp4, tokens)
        launch_experts(int4, 8192, dtype=torch.float16)
        launch_experts(int4, 1, dtype=torch.float32)
    if hardware(CPU).capability >= nvfp4_native.BLACKWELL:
        native = replace(nvfp4, input_scale=torch.ones(1))
        for tokens in (64, 8192) if variants else (64,):
            launch_experts(native, tokens)
        if variants:
            launch_experts(native, 1, swiglu=False)


if __name__ == "__main__":
    capability, shared_memory = map(int, sys.argv[1:3])
    CARDS[capability] = Hardware(capability, processors=148, shared_memory=shared_memory)
    with compiling_for(capability) as compiled:
        if "experts" in sys.argv:
            launch_four_bit_experts(variants=True)
        else:
            launch_layers()
    print(json.dumps([(each.name, each.metadata.shared, each.asm["ptx"]) for each in compiled]))

"""`python -m tests.support.compile_fp4 100 232448`: compile the FP4 linear layer for a GPU of
that capability and shared memory. Prints each variant's name, shared memory and PTX as JSON."""

import json
import sys

import torch

from tests.support.kernel_compile import CARDS, compiling_for
from tokenmill.kernels.fp4_matmul import fp4_linear
from tokenmill.kernels.fp4_operands import tile_weight
from tokenmill.kernels.launch import Hardware
from tokenmill.quant.formats.nvfp4 import Nvfp4Weight


def launch_layers():
    for outputs, inputs in [(256, 512), (48, 16), (16, 4112)]:
        weight = Nvfp4Weight.quantize(torch.ones(outputs, inputs))
        tiled = tile_weight(weight.codes, weight.block_scales)
        for tokens in (1, 2, 16, 32, 33, 128, 1000):
            x = torch.empty(tokens, inputs, dtype=torch.bfloat16)
            fp4_linear(x, torch.ones(1), *tiled, weight.row_scales, x.new_empty(outputs))


if __name__ == "__main__":
    capability, shared_memory = map(int, sys.argv[1:])
    CARDS[capability] = Hardware(capability, processors=148, shared_memory=shared_memory)
    with compiling_for(capability) as compiled:
        launch_layers()
    print(json.dumps([(each.name, each.metadata.shared, each.asm["ptx"]) for each in compiled]))

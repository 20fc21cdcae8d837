"""`python -m tests.support.compile_all 90:usual ...`: compile what engines launch on such GPUs.

Real runners warm up on the CPU, for their smallest and largest step, with their kernels diverted to
the compiler. Prints a line of JSON for each card, with what `describe` finds in each kernel. After
the colon, `usual` asks for each kernel in its main formats, `one` for only the first of those, and
`variants` for many more.
"""

import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from transformers import AutoConfig
from triton.runtime import cache

from tests.support.compile_attention import launch_scored_attention
from tests.support.compile_experts import launch_experts
from tests.support.compile_fp4 import launch_four_bit_experts
from tests.support.compile_latent import launch_latent_kernels, launch_latent_variants
from tests.support.kernel_compile import compiling_for, keep_to_first_variants
from tests.support.sass import disassemble, overwritten_operands, unset_descriptors
from tokenmill.checkpoint.reader import RandomReader
from tokenmill.config.settings import Settings
from tokenmill.kernels.attention.segments import Segments, choose_tiles, segment_attention
from tokenmill.kernels.bandwidth import BLOCK_SIZE, block_sums
from tokenmill.kernels.ngram import continue_matches
from tokenmill.kernels.rope import rotate
from tokenmill.kernels.swiglu import swiglu
from tokenmill.layers.weights import Weights
from tokenmill.models.factory import FAMILIES
from tokenmill.quant.formats import nvfp4_native
from tokenmill.quant.readers import read_quantization
from tokenmill.runner import runner
from tokenmill.runner.capacity import Capacity
from tokenmill.runner.kv_cache import CacheLayout
from tokenmill.runner.runner import Runner

SHAPE = {
    "vocab_size": 9600,
    "hidden_size": 512,
    "intermediate_size": 4800,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
WINDOWED = {"use_sliding_window": True, "max_window_layers": 0, "attention_bias": True}
LLAMA4 = {
    "num_hidden_layers": 2,
    "no_rope_layers": [1, 0],
    "moe_layers": [1],
    "intermediate_size": 512,
    "intermediate_size_mlp": 512,
    "num_attention_heads": 10,
}


def compressed_tensors(packing, weights, inputs=None, kv_cache=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": packing,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "kv_cache_scheme": kv_cache,
    }


def numbers(kind, bits, strategy, **more):
    common = {"symmetric": True, "dynamic": False}
    return common | {"type": kind, "num_bits": bits, "strategy": strategy} | more


STATIC = compressed_tensors("float-quantized", *[numbers("float", 8, "tensor")] * 3)
BLOCKS = compressed_tensors(
    "float-quantized",
    numbers("float", 8, "block", block_structure=[128, 128]),
    numbers("float", 8, "group", group_size=128, dynamic=True),
)
NVFP4 = compressed_tensors(
    "nvfp4-pack-quantized",
    numbers("float", 4, "tensor_group", group_size=16),
    numbers("float", 4, "tensor_group", group_size=16, dynamic="local"),
)
INT4 = compressed_tensors("pack-quantized", numbers("int", 4, "group", group_size=128))


@dataclass
class Engine:
    tokens: int  # in its largest step; 0 for no step
    quantization_config: dict | None = None
    settings: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    family: str = "llama"
    dtype: torch.dtype = torch.bfloat16
    narrow_tokens: tuple[int, ...] = ()  # further batches for one layer alone, which is quicker
    wide_tokens: tuple[int, ...] = ()

    def warm_up(self):
        config = AutoConfig.for_model(self.family, **SHAPE | self.config)
        no_files = Path(__file__).parent
        quantization = read_quantization(
            no_files, self.quantization_config, Settings(**self.settings)
        )
        reader = RandomReader(torch.device("cpu"), self.dtype, seed=0)
        model = FAMILIES[self.family].build(config, Weights(reader, quantization))
        if self.tokens:
            capacity = Capacity(self.tokens, self.tokens, max_model_len=64, num_pages=1)
            Runner(model, CacheLayout(model.cache_specs, 32), capacity, config.vocab_size).warm_up()
        mlp = model.get_submodule("layers.0.mlp")
        for tokens in self.narrow_tokens:
            mlp.down_proj(torch.zeros(tokens, config.intermediate_size, dtype=self.dtype))
        for tokens in self.wide_tokens:
            x = torch.zeros(tokens, config.hidden_size, dtype=self.dtype)
            mlp.gate_up_proj.swiglu(x, feeds=mlp.down_proj)


EACH_KERNEL = [
    Engine(1, STATIC, wide_tokens=(2048,)),
    Engine(0, STATIC, {"quantize_activations": False}, narrow_tokens=(1, 256)),
    Engine(0, BLOCKS, narrow_tokens=(16, 256)),
    Engine(0, NVFP4, narrow_tokens=(1, 128)),
    Engine(0, INT4, narrow_tokens=(1, 64, 4096)),
]
VARIANTS = [
    Engine(512, narrow_tokens=(32, 64, 128), wide_tokens=(32, 128)),
    Engine(2048, STATIC, narrow_tokens=(8, 16, 128), wide_tokens=(32, 128)),
    Engine(
        1,
        settings={"quantization": "fp8", "kv_cache_dtype": "fp8"},
        config=WINDOWED | {"head_dim": 64},
        family="qwen3",
        dtype=torch.float16,
    ),
    Engine(1, STATIC, {"quantize_activations": False}, {"head_dim": 256}),
    Engine(64, STATIC, config=LLAMA4, family="llama4_text"),
    Engine(1, config={"head_dim": 80}, dtype=torch.float32),
    Engine(1, BLOCKS, narrow_tokens=(16, 128, 256), wide_tokens=(16, 64)),
    Engine(1, NVFP4, narrow_tokens=(128, 512, 4096)),
    Engine(1, INT4, narrow_tokens=(64, 4096)),
]


def launch_tower_kernels(variants):
    kinds = [(torch.bfloat16, 80, False)]
    if variants:
        kinds = [(torch.bfloat16, 80, True), (torch.float16, 128, True), (torch.float32, 24, True)]
    for dtype, head_size, long in kinds:
        qkv = torch.empty(8, 3, 16, head_size, dtype=dtype)
        rotate(qkv[:, :2].flatten(1, 2), torch.empty(8, head_size))
        tiles = choose_tiles(head_size, dtype, long=long)
        segment_attention(qkv, Segments.of(np.array([8]), tiles, qkv.device))


def skipped_matmul(x, weight, bias=None):
    return x.new_zeros(len(x), len(weight))


def describe(kernel):
    ptx = kernel.asm["ptx"]
    sass = disassemble(kernel) if "wgmma" in ptx else ""
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "shuffles": ptx.count("shfl."),
        "races": len(overwritten_operands(sass)),
        "unset": len(unset_descriptors(sass)),
    }


def compile_for(capability, extent="usual"):
    """It leaves torch and Triton changed, so it needs a process of its own."""
    variants = {"one": False, "usual": False, "variants": True}[extent]
    if extent == "one":
        keep_to_first_variants()
    torch.nn.functional.linear = skipped_matmul  # slow on a CPU, and its results are not used
    # The FP4 kernel's trial needs results, and here no kernel runs.
    trusting = mock.patch.object(nvfp4_native, "_is_trusted", return_value=True)
    extremes = mock.patch.object(runner, "doublings", lambda largest: [largest, 1])
    with trusting, extremes, compiling_for(int(capability)) as compiled:
        block_sums(torch.empty(1, BLOCK_SIZE))
        swiglu(torch.empty(1, 256))
        history = torch.empty(2, 4096, dtype=torch.int32)
        continue_matches(history, *history[:, :1], depth=3, longest=8)
        for engine in VARIANTS if variants else EACH_KERNEL:
            engine.warm_up()
        launch_tower_kernels(variants)
        if variants or capability == "90":
            launch_scored_attention(variants)
        launch_experts(variants)
        launch_four_bit_experts(variants)
        launch_latent_variants() if variants else launch_latent_kernels()
    return [describe(each) for each in compiled]


if __name__ == "__main__":
    # The forks share the imports, and these two, which take seconds.
    AutoConfig.for_model("llama")
    cache.triton_key()
    for job in sys.argv[1:]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            print(json.dumps(fork.submit(compile_for, *job.split(":")).result()), flush=True)

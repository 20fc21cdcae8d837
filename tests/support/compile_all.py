"""`python -m tests.support.compile_all 90`: compile what engines launch on such a GPU.

Real runners warm up on the CPU with their kernels diverted to the compiler. Prints each kernel's
name and shared memory as JSON.
"""

import json
import sys
from dataclasses import replace

import torch
from transformers import AutoConfig

from tests.support.kernel_compile import compiling_for
from tokenmill.checkpoint.reader import RandomReader
from tokenmill.kernels.bandwidth import BLOCK_SIZE, block_sums
from tokenmill.layers.weights import Weights
from tokenmill.models.factory import FAMILIES
from tokenmill.quant.description import Quantization
from tokenmill.runner.kv_cache import CacheLayout
from tokenmill.runner.runner import Capacity, Runner

SHAPE = {
    "vocab_size": 9600,
    "hidden_size": 512,
    "intermediate_size": 4800,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
STATIC = Quantization(stored="fp8", kv_cache="fp8", stored_kv_scales=True)
DYNAMIC = Quantization(on_load="fp8", kv_cache="fp8")
WINDOWED = {"use_sliding_window": True, "max_window_layers": 0, "attention_bias": True}
# family, config, dtype, quantization, tokens in a step
ENGINES = [
    ("llama", {}, torch.bfloat16, Quantization(), 512),
    ("llama", {}, torch.bfloat16, STATIC, 2048),
    ("qwen3", WINDOWED | {"head_dim": 64}, torch.float16, DYNAMIC, 16),
    ("llama", {"head_dim": 256}, torch.bfloat16, replace(STATIC, activations=False), 16),
    ("llama", {"head_dim": 80}, torch.float32, Quantization(), 16),
]


def warm_up(family, overrides, dtype, quantization, tokens):
    config = AutoConfig.for_model(family, **SHAPE | overrides)
    reader = RandomReader(torch.device("cpu"), dtype, seed=0)
    model = FAMILIES[family](config, Weights(reader, quantization))
    capacity = Capacity(tokens, tokens, max_model_len=64, num_pages=1)
    Runner(model, CacheLayout(model.cache_specs, 32), capacity, config.vocab_size).warm_up()


if __name__ == "__main__":
    capability = int(sys.argv[1])
    with compiling_for(capability) as compiled:
        block_sums(torch.empty(1, BLOCK_SIZE))
        for engine in ENGINES:
            if capability >= 89 or not engine[3].uses_fp8:
                warm_up(*engine)
    print(json.dumps([(each.name, each.metadata.shared) for each in compiled]))

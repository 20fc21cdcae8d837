"""Launches of the experts layer on plain and FP8 weights, to be diverted to the compiler."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from tests.support.top_one import STATIC, build_block
from tokenmill.balance.seating import Seatings
from tokenmill.checkpoint.reader import RandomReader
from tokenmill.config.settings import Settings
from tokenmill.kernels.experts.routing import Grouping, Routing
from tokenmill.kernels.experts.top_one import route_top_one
from tokenmill.kernels.launch import hardware
from tokenmill.kernels.paged_kv import TokenPlaces
from tokenmill.layers.experts import Experts
from tokenmill.layers.stored_experts import find_experts
from tokenmill.layers.weights import Weights
from tokenmill.parallel.ranks import ALONE
from tokenmill.quant.readers import read_quantization

COUNT, HIDDEN, INNER = 4, 1280, 256
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
SOFTMAX = Routing(2)
GROUPED = Routing(2, "sigmoid", bias=torch.zeros(COUNT), grouping=Grouping(2, 1, 2))


def launch_layer(sizes, config, routing=SOFTMAX, dtype=torch.bfloat16, seating=None, **settings):
    quantization = read_quantization(Path(__file__).parent, config, Settings(**settings))
    block = Weights(RandomReader(torch.device("cpu"), dtype, seed=0), quantization, "mlp")
    router = torch.empty(COUNT, HIDDEN, dtype=dtype)
    layer = Experts(router, routing, find_experts(block, COUNT, HIDDEN, INNER), seating)
    for tokens in sizes:
        places = TokenPlaces(*torch.empty(2, 4 * tokens, dtype=torch.int32)[:, :tokens])
        layer(torch.empty(tokens, HIDDEN, dtype=dtype), SimpleNamespace(places=places))


def launch_top_one(sizes, config, **settings):
    block, _ = build_block(config, "cpu", torch.bfloat16, HIDDEN, INNER, COUNT, **settings)
    for tokens in sizes:
        places = TokenPlaces(*torch.empty(2, 16, dtype=torch.int32)[:, :tokens])
        block(torch.empty(tokens, HIDDEN, dtype=torch.bfloat16), SimpleNamespace(places=places))


def launch_experts(variants):
    logits, x = torch.empty(8, 4, 128), torch.empty(4, 5120, dtype=torch.bfloat16)
    route_top_one(logits, x, torch.empty(4, dtype=torch.int32), None, shared=True)
    seatings = Seatings(
        {0: np.arange(COUNT)}, ALONE, torch.device("cpu"), exchanges=True, may_change=False
    )
    launch_layer([2], BLOCKS, GROUPED, seating=seatings[0])
    if hardware(torch.device("cpu")).capability == 90:  # for the check of its machine code
        launch_layer([2], STATIC, GROUPED, quantize_activations=False)
    if variants:
        launch_top_one([1, 8], STATIC)
        launch_top_one([1], BLOCKS)
        launch_top_one([2], None, quantization="fp8")
        launch_top_one([1], None, quantization="nvfp4")
        launch_layer([1, 32, 64, 256, 1024], None)
        launch_layer([1, 1024], STATIC)
        launch_layer([1, 64, 1024], STATIC, quantize_activations=False)
        launch_layer([1024], BLOCKS)
        launch_layer([1, 1024], BLOCKS, quantize_activations=False)
        launch_layer([1, 1024], BLOCKS, dtype=torch.float32)
        launch_layer([1, 1024], BLOCKS, dtype=torch.float32, quantize_activations=False)
        launch_layer([1024], None, dtype=torch.float32)

"""A sparse block as Llama 4 has it, on random weights."""

from pathlib import Path

import torch

from tokenmill.checkpoint.reader import RandomReader
from tokenmill.config.settings import Settings
from tokenmill.kernels.experts.top_one import TOP_ONE
from tokenmill.layers.stored_experts import PROJECTIONS, _find_expert, find_experts
from tokenmill.layers.weights import Weights
from tokenmill.models.llama import MLP
from tokenmill.models.moe import Mixture, SparseMLP
from tokenmill.quant.readers import read_quantization

STATIC = {"quant_method": "fp8", "activation_scheme": "static"}


def build_block(config, device, dtype, hidden=64, inner=64, experts=3, **settings):
    """The block, and each expert's two matrices in float64, the shared one's last."""
    quantization = read_quantization(Path(__file__).parent, config, Settings(**settings))
    place = Weights(RandomReader(torch.device(device), dtype, seed=0), quantization, "mlp")
    shared = MLP(place.at("shared_expert"), hidden, inner)
    block = SparseMLP(0, place, Mixture([0], hidden, experts, inner, 1, inner), TOP_ONE, shared)
    stored = find_experts(place, experts, hidden, inner)
    stored.append(_find_expert(place.at("shared_expert"), list(PROJECTIONS), hidden, inner))
    return block, [(_rounded(each.gate_up), _rounded(each.down)) for each in stored]


def _rounded(stored):
    """What is quantized on loading is decoded as it was before that."""
    decoded = stored.decode()
    return (stored._quantize(decoded).decode() if stored._wanted else decoded).double()

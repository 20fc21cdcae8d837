"""transformers' own modules, with their weights read as ours are."""

from contextlib import AbstractContextManager
from copy import deepcopy

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedConfig

from tokenmill.checkpoint.cut import ALL
from tokenmill.layers.split import Outputs, split_outputs
from tokenmill.layers.weights import Weights


def borrow(config: PreTrainedConfig, weights: Weights, *names: str) -> list[nn.Module]:
    """Those children of transformers' base model, which `weights` is the place of."""
    from transformers import AutoModel  # its modelling code takes seconds to import

    with torch.device("meta"):
        whole = AutoModel.from_config(deepcopy(config), attn_implementation="sdpa")
    return [_filled(whole.get_submodule(name), weights.at(name)) for name in names]


def prebuilt_attention() -> AbstractContextManager[object]:
    """Not cuDNN's, which is compiled for each number of tiles."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def _filled(module: nn.Module, weights: Weights) -> nn.Module:
    tensors = {}
    for name, child in module.named_modules():
        if isinstance(child, nn.Linear):  # which may be stored in any number format
            parts = {name: Outputs(child.out_features, ALL)}
            tensors[f"{name}.weight"] = split_outputs(weights, child.in_features, parts).decode()
    for name, empty in module.state_dict().items():
        if name not in tensors:
            tensors[name] = weights.read(name, *empty.shape)
    module.load_state_dict(tensors, assign=True)
    for name, child in [*module.named_modules()]:
        if type(child).__name__.endswith("RotaryEmbedding"):  # its table is computed, not stored
            module.set_submodule(name, type(child)(child.config).to(weights.reader.device))
    assert all(each.device.type == weights.reader.device.type for each in module.buffers())
    return module.eval().requires_grad_(False)

"""Which modules of a checkpoint are linear layers and which run as one, as the model itself says.

The model is built without data, which also checks each tensor's name, shape and type.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tokenmill.checkpoint.cut import Cut
from tokenmill.checkpoint.reader import CheckpointReader
from tokenmill.checkpoint.stacks import Unstacked
from tokenmill.checkpoint.tensors import TensorFiles
from tokenmill.layers.attention import PagedAttention
from tokenmill.layers.experts import Experts
from tokenmill.layers.linear import Linear
from tokenmill.models.base import CausalLM
from tokenmill.models.factory import VISION_FAMILIES, read_model
from tokenmill.quant.description import Quantization
from tokenmill.quant.experts.in_turn import ExpertsInTurn
from tokenmill.quant.formats.base import LinearWeight
from tokenmill.quant.formats.plain import PlainWeight


@dataclass(frozen=True)
class FusedLayer:
    path: str  # in tokenmill's model: "layers.0.mlp.gate_up_proj"; a layer's experts share theirs
    modules: tuple[str, ...]  # in the checkpoint: "model.layers.0.mlp.gate_proj", and up_proj
    shape: tuple[int, int]


@dataclass(frozen=True)
class Survey:
    linears: list[FusedLayer]  # with each expert's, but no router, vision tower or output layer
    attentions: dict[int, str]  # the checkpoint's attention modules, by layer
    tensors: Unstacked  # has the weight of each of those modules under its own name
    towers: list[str]  # the checkpoint's modules that encode images


def survey(config: PreTrainedConfig, files: TensorFiles) -> Survey:
    reader = _HollowReader(files)
    model = read_model(config, reader, Quantization())
    model.vision = None  # it has been checked, and is kept as it is
    linears = [
        FusedLayer(path, reader.modules_in(weight), weight.shape)
        for path, weight in _weights(model)
    ]
    # Attention has no tensors of its own; its module is the one that holds its projections.
    holders = {_parent(each.path): _parent(each.modules[0]) for each in linears}
    attentions = {
        module.layer: holders[_parent(path)]
        for path, module in model.named_modules()
        if isinstance(module, PagedAttention)
    }
    vision = VISION_FAMILIES.get(config.model_type)
    towers = list(filter(reader.has_module, vision.towers)) if vision else []
    return Survey(linears, attentions, reader.tensors, towers)


def first_modules(layers: Sequence[FusedLayer]) -> dict[str, str]:
    """By path: of the modules that share an input scale, the one that stands for them all."""
    return {layer.path: layer.modules[0] for layer in reversed(layers)}


def _weights(model: CausalLM) -> Iterator[tuple[str, LinearWeight]]:
    for path, module in model.named_modules():
        if isinstance(module, Linear) and module is not model.lm_head:
            yield path, module.weight
        elif isinstance(module, Experts):
            for name, held in (("gate_up", module.gate_up), ("down", module.down)):
                assert isinstance(held, ExpertsInTurn)
                yield from ((f"{path}.{name}", weight) for weight in held.experts)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


class _Hollow(Tensor):
    def equal(self, other: Tensor) -> bool:
        """Asked of tied weights. With no data, there is nothing to tell them apart."""
        return True


class _HollowReader(CheckpointReader):
    def __init__(self, files: TensorFiles) -> None:
        # No CPU library repacks float16, and so none asks for the data.
        super().__init__(files, torch.device("meta"), torch.float16, lambda size: None)
        self._modules: dict[torch.UntypedStorage, list[str]] = defaultdict(list)

    def read(self, name: str, shape: tuple[int, ...] | Cut) -> Tensor:
        return super().read(name, shape).as_subclass(_Hollow)

    def read_into(self, name: str, out: Tensor, cut: Cut | None = None) -> None:
        super().read_into(name, out, cut)
        self._modules[out.untyped_storage()].append(_parent(name))

    def modules_in(self, weight: LinearWeight) -> tuple[str, ...]:
        """The parts of a fused layer are read straight into its one matrix."""
        assert isinstance(weight, PlainWeight)
        return tuple(self._modules[weight.values.untyped_storage()])

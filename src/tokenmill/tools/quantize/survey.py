"""Which modules of a checkpoint are linear layers and which run as one, as the model itself says.

The model is built without data, which also checks each tensor's name, shape and type.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tokenmill.checkpoint.reader import CheckpointReader
from tokenmill.checkpoint.tensors import TensorFiles
from tokenmill.layers.attention import PagedAttention
from tokenmill.layers.linear import Linear
from tokenmill.layers.weights import Weights
from tokenmill.models.factory import FAMILIES
from tokenmill.quant.description import Quantization
from tokenmill.quant.formats.plain import PlainWeight


@dataclass(frozen=True)
class FusedLayer:
    path: str  # in tokenmill's model: "layers.0.mlp.gate_up_proj"
    modules: tuple[str, ...]  # in the checkpoint: "model.layers.0.mlp.gate_proj", and up_proj
    shape: tuple[int, int]


@dataclass(frozen=True)
class Survey:
    linears: list[FusedLayer]  # all but the output layer
    attentions: dict[int, str]  # the checkpoint's attention modules, by layer


def survey(config: PreTrainedConfig, files: TensorFiles) -> Survey:
    reader = _HollowReader(files)
    model = FAMILIES[config.model_type](config, Weights(reader, Quantization()))
    reader.check_all_read()
    linears = [
        FusedLayer(path, reader.modules_in(module), module.weight.shape)
        for path, module in model.named_modules()
        if isinstance(module, Linear) and module is not model.lm_head
    ]
    # Attention has no tensors of its own; its module is the one that holds its projections.
    holders = {_parent(each.path): _parent(each.modules[0]) for each in linears}
    attentions = {
        module.layer: holders[_parent(path)]
        for path, module in model.named_modules()
        if isinstance(module, PagedAttention)
    }
    return Survey(linears, attentions)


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

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return super().read(name, shape).as_subclass(_Hollow)

    def read_into(self, name: str, out: Tensor) -> None:
        super().read_into(name, out)
        self._modules[out.untyped_storage()].append(_parent(name))

    def modules_in(self, linear: Linear) -> tuple[str, ...]:
        """The parts of a fused layer are read straight into its one matrix."""
        assert isinstance(linear.weight, PlainWeight)
        return tuple(self._modules[linear.weight.values.untyped_storage()])

"""Running transformers' model, with one layer at a time on the device and in the wanted dtype."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from tokenmill.tools.verify.loading import blaming_transformers
from tokenmill.tools.verify.rounding import Fp8Cache, Numbers, RoundedProducts

_ROUTERS = ("gate.weight", "router.weight", "router.layer.weight")
Named = list[tuple[str, Tensor]]


class Stock:
    """So float32 takes no more memory than the checkpoint, and no GPU need hold the whole."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device = model, device
        self._layers = {layer: _tensors(layer) for layer in _layers_of(model)}
        in_layers = {id(each) for named in self._layers.values() for _, each in named}
        self._rest = [(name, each) for name, each in _tensors(model) if id(each) not in in_layers]
        self.has_experts = any(
            "expert" in name or weight.dim() == 3
            for named in self._layers.values()
            for name, weight in named
        )

    def logits(self, tokens: list[int], numbers: Numbers) -> Tensor:
        """[tokens, vocabulary], from one pass over the whole sequence."""
        options: dict[str, Any] = {"use_cache": False}
        if numbers.cache:
            is_renamed = "cache" in inspect.signature(self._model.forward).parameters
            options = {"use_cache": True, "cache" if is_renamed else "past_key_values": Fp8Cache()}
        with blaming_transformers("run"), torch.no_grad(), ExitStack() as stack:
            stack.enter_context(self._placing(self._rest, numbers.dtype))
            matrices = stack.enter_context(self._streaming(numbers.dtype))
            if numbers.weights or numbers.activations:
                stack.enter_context(RoundedProducts(numbers, lambda x: _address(x) in matrices))
            ids = torch.tensor([tokens], device=self._device)
            logits: Tensor = self._model(input_ids=ids, **options).logits[0]
        return logits

    @contextmanager
    def _streaming(self, dtype: torch.dtype) -> Iterator[set[int]]:
        """-> the addresses of the running layer's matrices, its router aside."""
        matrices: set[int] = set()
        with ExitStack() as hooks, ExitStack() as running:

            def enter(layer: nn.Module, inputs: object) -> None:
                running.enter_context(self._placing(named := self._layers[layer], dtype))
                own = (x for name, x in named if x.dim() > 1 and not name.endswith(_ROUTERS))
                matrices.update(map(_address, own))
                running.callback(matrices.clear)

            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(enter))
                hooks.enter_context(layer.register_forward_hook(lambda *_: running.close()))
            yield matrices

    @contextmanager
    def _placing(self, named: Named, dtype: torch.dtype) -> Iterator[None]:
        held = [each.data for _, each in named]
        try:
            for name, each in named:
                # RoPE's frequencies are float32 in any model.
                is_cast = each.is_floating_point() and "freq" not in name
                each.data = each.data.to(self._device, dtype if is_cast else None)
            yield
        finally:
            for (_, each), data in zip(named, held, strict=True):
                each.data = data


def _layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from (each for each in child if not isinstance(each, nn.ModuleList))
        else:
            yield from _layers_of(child)


def _tensors(module: nn.Module) -> Named:
    return list(chain(module.named_parameters(), module.named_buffers()))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()

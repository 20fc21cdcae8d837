"""Which linear layers of a transformers model are given the very same tensor."""

from collections import defaultdict
from collections.abc import Container
from functools import partial
from typing import Any

from torch import Tensor, nn

from tokenmill.autodeploy.skeleton import decoder_of


class SharedInputs:
    """Learnt from the decoder's first pass, which comes before any of its layers is loaded."""

    def __init__(self, stock: Any, watched: Container[str]) -> None:
        self._takers: dict[Tensor, list[str]] = defaultdict(list)
        self._groups: dict[str, list[str]] = {}
        self._hooks = [decoder_of(stock).register_forward_hook(self._finish)]
        for name, module in stock.named_modules():
            if name in watched:
                self._hooks.append(module.register_forward_pre_hook(partial(self._note, name)))
            if type(module).__name__ == "Llama4TextMoe":  # replaced whole, so its parts never run
                pair = [f"{name}.shared_expert.{part}" for part in ("gate_proj", "up_proj")]
                self._join([each for each in pair if each in watched])

    def group_of(self, name: str) -> list[str]:
        return self._groups.get(name, [name])

    def _note(self, name: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._takers[inputs[0]].append(name)

    def _finish(self, *_: object) -> None:
        for hook in self._hooks:
            hook.remove()
        while self._takers:
            self._join(self._takers.popitem()[1])

    def _join(self, names: list[str]) -> None:
        self._groups |= dict.fromkeys(names, names)

"""A checkpoint's tensors under the names of the transformers model's modules."""

from collections.abc import Set as AbstractSet
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from tokenmill.autodeploy.skeleton import name_of
from tokenmill.checkpoint.tensors import Tensors

EMBEDDING, OUTPUT = "model.embed_tokens", "lm_head"  # as `load_vocabulary` looks for them


class RenamedFiles(Tensors):
    """Conv1D's weights, which have their inputs first, appear as a linear layer's."""

    def __init__(self, files: Tensors, model: Any) -> None:
        self.folder, self._inner = files.folder, files
        ends = {
            name_of(model, model.get_input_embeddings()): EMBEDDING,
            name_of(model, model.get_output_embeddings()): OUTPUT,
        }
        self._stored = {}
        for stored, name in module_names(self._inner.names, model).items():
            module, _, role = name.rpartition(".")
            is_end = module in ends and role != "bias"
            self._stored[f"{ends[module]}.{role}" if is_end else name] = stored
        modules = {f"{n}.weight": m for n, m in model.named_modules() if isinstance(m, Conv1D)}
        # ModelOpt turns every one of them itself, which shows in those that are not square.
        are_linear = any(
            files.shape(self._stored[name])[:1] == (each.nf,) != (each.nx,)
            for name, each in modules.items()
            if name in self._stored
        )
        self._turned = set() if are_linear else set(modules)

    def close(self) -> None:
        self._inner.close()

    @property
    def names(self) -> AbstractSet[str]:
        return self._stored.keys()

    def dtype(self, name: str) -> torch.dtype:
        return self._inner.dtype(self._find(name))

    def shape(self, name: str) -> tuple[int, ...]:
        shape = self._inner.shape(self._find(name))
        return shape[::-1] if name in self._turned else shape

    def read(self, name: str, index: tuple[slice, ...] = ()) -> Tensor:
        if name in self._turned:
            return self._inner.read(self._find(name)).T[index]
        return self._inner.read(self._find(name), index)

    def _find(self, name: str) -> str:
        self._check_present(name)
        return self._stored[name]


def module_names(stored: AbstractSet[str], model: Any) -> dict[str, str]:
    """Experts stay as they are stored: our layer reads each layout, a slice at a time."""
    steps = get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    known = model.state_dict().keys()
    names = {each: rename_source_key(each, renamings, [])[0] for each in stored}
    names |= {each: each for each in known & stored if names[each] not in known}
    prefix = f"{model.base_model_prefix}."
    if any(name.startswith(prefix) for name in names.values()):
        return names
    outer = tuple(f"{name}." for name, _ in model.named_children())
    return {key: name if name.startswith(outer) else prefix + name for key, name in names.items()}

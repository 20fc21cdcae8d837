"""A model's logits for given token ids, with no scheduler or sampler in between."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor

from tokenmill.autodeploy.choice import choose_factory
from tokenmill.checkpoint.config import load_config
from tokenmill.config.settings import Settings
from tokenmill.errors import SettingsError
from tokenmill.kernels.attention.work import AttentionWork
from tokenmill.kernels.latent.shares import AbsorbedWork
from tokenmill.kernels.launch import cdiv
from tokenmill.kernels.paged_kv import TokenPlaces
from tokenmill.layers.batch import Batch, Taps
from tokenmill.models.base import CausalLM
from tokenmill.runner.device import check_machine, choose_dtype, device_name
from tokenmill.runner.kv_cache import CacheLayout, KVCache
from tokenmill.runner.memory import gib, is_out_of_memory
from tokenmill.runner.planning import make_planners


class TooLargeError(SettingsError):
    """The device's free memory is too small for the work."""


class Scorer:
    """Runs one sequence at a time, in one step, through the engine's own layers and cache."""

    def __init__(self, model: CausalLM, max_length: int, page_size: int) -> None:
        self.model = model
        self.device, self.dtype = model.embed_tokens.weight.device, model.embed_tokens.weight.dtype
        layout = CacheLayout(model.cache_specs, page_size)
        self._planner = make_planners(layout.widest, self.dtype, self.device).mixed
        self._cache = KVCache(layout, layout.pages_for(max_length), 1, max_length, self.device)
        pages = cdiv(max_length, page_size)
        for group in range(len(layout.groups)):
            entries = [(group, 0, index, group * pages + index) for index in range(pages)]
            self._cache.write_pages([number for entry in entries for number in entry])
        self._length = 0

    def logits(self, ids: Sequence[int]) -> Tensor:
        """Float32 [tokens, vocabulary]. To hold less, apply `model.lm_head` to rows of `hidden`."""
        return self.model.lm_head.forward(self.hidden(ids)).float()

    def hidden(self, ids: Sequence[int], taps: Taps | None = None) -> Tensor:
        """[tokens, hidden]: the final hidden states."""
        self._length = length = len(ids)
        places = TokenPlaces(self._integers([0] * length), self._integers(range(length)))
        batch = Batch(places, self._work(length), self._cache.layers, taps=taps or Taps(()))
        return self.model.forward(self.model.embed_tokens(self._integers(ids)), batch)

    def cached(self, layer: int) -> tuple[Tensor, Tensor]:
        """The last sequence's keys and values as they are stored: [tokens, kv heads, head size]."""
        kv = self._cache.layers[layer]
        positions = torch.arange(self._length, device=self.device)[:, None]
        slots = kv.slots(torch.zeros_like(positions), positions)[..., 0]
        return kv.keys.flatten(0, 2)[slots], kv.values.flatten(0, 2)[slots]

    def close(self) -> None:
        """Give the memory back, whoever still holds the scorer."""
        del self.model, self._cache
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _work(self, length: int) -> AttentionWork | AbsorbedWork:
        tables = self._planner.tables(np.empty(0, np.int32), [(0, length)])
        shapes = self._planner.table_shapes(length, 0, 1)
        padded = (
            self._integers(np.pad(table, [(0, rows - len(table)), (0, 0)]))
            for table, (rows, _) in zip(tables, shapes, strict=True)
        )
        return self._planner.work(self._integers(list(map(len, tables))), *padded)

    def _integers(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


@contextmanager
def open_scorer(folder: Path, settings: Settings, max_length: int) -> Iterator[Scorer]:
    """Use it inside the block alone. Running out of memory there is a `TooLargeError`."""
    config = load_config(
        folder, overrides=settings.hf_overrides, trust_remote_code=settings.trust_remote_code
    )
    device = check_machine(settings)
    dtype = choose_dtype(settings.dtype, config.dtype, device)
    factory = choose_factory(folder, config, settings)
    if device.type == "cpu":
        _check_ram(factory.least_weight_bytes(dtype), dtype)
    with computing_on(device):
        scorer = Scorer(factory.build(device, dtype), max_length, settings.block_size)
        try:
            yield scorer
        finally:
            scorer.close()


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    current = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    try:
        with torch.inference_mode(), current:
            yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        hint = " (--device cpu uses main memory)" if device.type == "cuda" else ""
        raise TooLargeError(
            f"the model does not fit in the free memory of {device_name(device)}{hint}"
        ) from None


def _check_ram(weight_bytes: int, dtype: torch.dtype) -> None:
    """Linux would grant the memory, and then kill the process while it loads."""
    if weight_bytes > (free := psutil.virtual_memory().available):
        hint = " (--dtype bfloat16 needs less)" if dtype == torch.float32 else ""
        raise TooLargeError(
            f"the model does not fit in memory: it needs {gib(weight_bytes)}, "
            f"and {gib(free)} is free{hint}"
        )

"""What the engine needs from a way of building models, and what all such ways share."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from tqdm import tqdm
from transformers import PreTrainedConfig

from tokenmill.balance.placement import first_placement
from tokenmill.balance.seating import NO_SEATINGS, Seating, Slots
from tokenmill.checkpoint.layout import MODELOPT_STATE
from tokenmill.checkpoint.reader import CheckpointReader, WeightReader
from tokenmill.checkpoint.tensors import Tensors
from tokenmill.config.settings import Settings
from tokenmill.errors import ModelError
from tokenmill.layers.weights import Weights
from tokenmill.models.base import CausalLM
from tokenmill.models.formats import log_layers
from tokenmill.parallel.ranks import ALONE, Ranks
from tokenmill.quant.readers import OWN_FILES, embedded_quantization, read_quantization

logger = logging.getLogger(__name__)

_BITS: dict[str | None, float] = {"fp8": 8, "nvfp4": 4.5, "int4": 4}  # for each weight


class ModelFactory(ABC):
    """Making one runs the checks that need no weights.

    `graph` describes the model's own quantizers as a config would, and then no config is read.
    """

    longest_context: int
    quantization_source: Literal["none", "config", "graph"]  # quantizing on load is not one

    def __init__(
        self,
        folder: Path,
        whole: PreTrainedConfig,
        settings: Settings,
        graph: Mapping[str, Any] | None = None,
    ) -> None:
        self._folder, self._whole, self._settings = folder, whole, settings
        if graph is not None:
            self.quantization = read_quantization(Path(os.devnull), graph, settings)
        elif has_saved_quantizers(folder, whole):
            raise ModelError(f"only AutoDeploy reads the quantizers in {folder / MODELOPT_STATE}")
        else:
            self.quantization = read_quantization(folder, embedded_quantization(whole), settings)
        self.quantization_source = "none"
        if self.quantization.rules or self.quantization.stored_kv_scales:
            self.quantization_source = "config" if graph is None else "graph"
        self.placement: Mapping[int, Slots] = {}  # by layer, if experts are kept whole

    @abstractmethod
    def least_weight_bytes(self, dtype: torch.dtype) -> int:
        """A lower bound, from the config alone."""

    def build(
        self,
        device: torch.device,
        dtype: torch.dtype,
        ranks: Ranks = ALONE,
        seatings: Mapping[int, Seating] = NO_SEATINGS,
        *,
        sees: bool = False,  # whether to load the vision tower, if there is one
    ) -> CausalLM:
        place = partial(Weights, quantization=self.quantization, ranks=ranks, seatings=seatings)
        model = self._load(device, dtype, place, sees)
        if self.quantization_source != "none":
            logger.info("quantization source: %s", self.quantization_source)
        if self.quantization.rules or self.quantization.on_load:
            log_layers(model)
        if self.quantization.stored_kv_scales and any(
            s.has_token_scales for s in model.cache_specs
        ):
            logger.warning(
                "The config promises scales for an FP8 KV cache, but tensors such as k_scale are "
                "missing. Each token gets scales of its own instead."
            )
        return model

    @abstractmethod
    def _load(
        self,
        device: torch.device,
        dtype: torch.dtype,
        place: Callable[[WeightReader], Weights],
        sees: bool,
    ) -> CausalLM: ...

    def _place(self, layers: Sequence[int], experts: int) -> None:
        """For a model with so many experts in each of these layers."""
        settings = self._settings
        if settings.keeps_experts_whole and layers:
            ranks = settings.tensor_parallel_size
            self.placement = first_placement(settings.balancing, layers, experts, ranks)
        elif settings.keeps_experts_whole and not settings.enable_attention_dp:
            logger.warning("The settings for experts have no effect, as this model has none")

    def _fewest_bits(self, dtype: torch.dtype) -> float:
        formats = [*self.quantization.stored_formats, self.quantization.on_load]
        return min(_BITS.get(each, 8 * dtype.itemsize) for each in formats)


def has_saved_quantizers(folder: Path, whole: PreTrainedConfig) -> bool:
    """A state that is left beside an exported checkpoint says nothing of its packed weights."""
    has_config = embedded_quantization(whole) or any((folder / n).is_file() for n in OWN_FILES)
    return not has_config and (folder / MODELOPT_STATE).exists()


@contextmanager
def reading(files: Tensors, device: torch.device, dtype: torch.dtype) -> Iterator[CheckpointReader]:
    """With a progress bar, on a terminal only. It closes the files."""
    bar = partial(tqdm, desc="Loading weights", unit="B", unit_scale=True, leave=False)
    with files, bar(total=files.total_bytes, disable=None) as progress:
        _check_no_lone_ranges(files)
        yield CheckpointReader(files, device, dtype, progress.update)


def _check_no_lone_ranges(files: Tensors) -> None:
    ranges = [name for name in files.names if name.endswith("_quantizer._amax")]
    if ranges and not any(name.endswith("weight_scale") for name in files.names):
        raise ModelError(
            f"the checkpoint in {files.folder} has the ranges of ModelOpt's quantizers, such as "
            f"{min(ranges)}, but not the {MODELOPT_STATE} that describes them. save_pretrained "
            "writes it after ModelOpt's enable_huggingface_checkpointing()"
        )

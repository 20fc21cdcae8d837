"""From a config to a rewritten transformers model."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tokenmill.autodeploy.calibrated_files import CalibratedFiles
from tokenmill.autodeploy.calibration import Calibration
from tokenmill.autodeploy.held import ModelTensors, check_runs_as
from tokenmill.autodeploy.mixtures import MixtureSite
from tokenmill.autodeploy.model import DeployedModel
from tokenmill.autodeploy.names import RenamedFiles
from tokenmill.autodeploy.positions import context_of, pin_frequencies, with_one_longrope
from tokenmill.autodeploy.quantizers import States, saved_states, states_in_memory
from tokenmill.autodeploy.refusals import refusing, running_their_code
from tokenmill.autodeploy.skeleton import build_skeleton, decoder_of, name_of, towers_of
from tokenmill.autodeploy.wiring import find_sites
from tokenmill.checkpoint.reader import CheckpointReader, RandomReader, WeightReader
from tokenmill.checkpoint.tensors import TensorFiles, Tensors
from tokenmill.config.settings import Settings
from tokenmill.errors import SettingsError
from tokenmill.layers.weights import Weights
from tokenmill.models.base import CausalLM
from tokenmill.models.loading import ModelFactory, has_saved_quantizers, reading

# Masks that older releases saved, and attention to an encoder that is not there.
_NEVER_USED = r"\.(attn\.bias|masked_bias)$|\.encoder_attn\."


class AutoFactory(ModelFactory):
    def __init__(
        self, source: Path | PreTrainedModel, config: PreTrainedConfig, settings: Settings
    ) -> None:
        self._source = source
        if settings.speculation and settings.speculation.method == "eagle3":
            raise SettingsError("an EAGLE-3 head needs a native model; with AutoDeploy use ngram")
        with refusing(config):
            states = _quantizers_of(source, config, settings)
            stock = _skeleton(config, torch.float32, settings)
            if not isinstance(source, Path):
                check_runs_as(source, stock)
            decoder = decoder_of(stock)
            with running_their_code("looking at its modules"):
                sites = find_sites(decoder, name_of(stock, decoder))
            self._calibration = None if states is None else Calibration(states, stock, sites)
        graph = self._calibration.as_config() if self._calibration else None
        super().__init__(source if isinstance(source, Path) else Path(), config, settings, graph)
        self.longest_context = context_of(config.get_text_config(), settings.max_model_len)
        self._matrix_weights = sum(each.numel() for each in decoder.parameters())
        mixtures = [site for site in sites.values() if isinstance(site, MixtureSite)]
        self._place([site.layer for site in mixtures], mixtures[0].experts if mixtures else 0)

    def least_weight_bytes(self, dtype: torch.dtype) -> int:
        return int(self._matrix_weights * self._fewest_bits(dtype) / 8)

    def _load(
        self,
        device: torch.device,
        dtype: torch.dtype,
        place: Callable[[WeightReader], Weights],
        sees: bool,
    ) -> CausalLM:
        with refusing(self._whole):
            config = with_one_longrope(self._whole, self.longest_context)
            stock = _skeleton(config, dtype, self._settings)
            pin_frequencies(stock)
            if self._settings.load_format == "dummy":
                random = RandomReader(device, dtype, self._settings.seed or 0)
                return DeployedModel(stock, place(random), self.longest_context)
            expected = _expected_to_be_unread(stock)
            with reading(self._open(stock, device), device, dtype) as reader:
                model = DeployedModel(stock, place(reader), self.longest_context)
                _account_for(reader, expected)
                return model

    def _open(self, stock: Any, device: torch.device) -> Tensors:
        source = self._source
        stored = TensorFiles(source) if isinstance(source, Path) else ModelTensors(source)
        files = RenamedFiles(stored, stock)
        if self._calibration is None:
            return files
        return CalibratedFiles(files, self._calibration, stock, device)


def _skeleton(config: PreTrainedConfig, dtype: torch.dtype, settings: Settings) -> Any:
    with running_their_code("building it"):
        return build_skeleton(config, dtype, settings.trust_remote_code)


def _quantizers_of(
    source: Path | PreTrainedModel, config: PreTrainedConfig, settings: Settings
) -> States | None:
    """None if it is for a config to say."""
    if not isinstance(source, Path):
        return states_in_memory(source)
    is_saved = has_saved_quantizers(source, config)
    return saved_states(source, settings.trust_remote_code) if is_saved else None


def _expected_to_be_unread(stock: Any) -> re.Pattern[str]:
    """Also towers, buffers that are computed, and what transformers ignores."""
    stored = stock.state_dict().keys()
    buffers = [name for name, _ in stock.named_buffers() if name not in stored]
    patterns = [*map(re.escape, (*towers_of(stock), *buffers)), _NEVER_USED]
    return re.compile("|".join([*patterns, *(stock._keys_to_ignore_on_load_unexpected or ())]))


def _account_for(reader: CheckpointReader, expected: re.Pattern[str]) -> None:
    for name in filter(expected.search, reader.tensors.files.names):
        reader.pass_over(name)
    reader.check_all_read()

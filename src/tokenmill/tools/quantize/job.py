"""The steps of quantizing a model, with every cheap check before the download."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tokenmill.checkpoint.layout import weight_files
from tokenmill.checkpoint.tensors import TensorFiles
from tokenmill.config.files import read_bytes
from tokenmill.config.settings import Settings
from tokenmill.errors import ModelError, TokenmillError
from tokenmill.layers.rope import longest_context
from tokenmill.models.factory import has_latent_cache
from tokenmill.runner.device import check_machine
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.tools.corpus import Corpus, Sample, require_tokenizer
from tokenmill.tools.destination import Destination
from tokenmill.tools.logits import TooLargeError, computing_on, open_scorer
from tokenmill.tools.quantize.calibration import Peaks, calibrate
from tokenmill.tools.quantize.conversion import Conversion, under
from tokenmill.tools.quantize.quality import Quality, measure_quality
from tokenmill.tools.quantize.schemes import SCHEMES, encode_kv_scales
from tokenmill.tools.quantize.shards import Tensors, write_shards
from tokenmill.tools.quantize.source import Source
from tokenmill.tools.quantize.survey import FusedLayer, Survey, survey

logger = logging.getLogger(__name__)

CALIBRATION_TOKENS = 16_384
QUALITY_TOKENS = 4096
SEQUENCE_TOKENS = 1024
_FEW_TOKENS = 512


@dataclass(frozen=True, kw_only=True)
class Recipe:
    format: str
    kv_cache: bool = False
    calibration: Corpus | None = None  # for the KV cache alone, there is a default
    quality: bool = True
    quality_text: Corpus | None = None


@dataclass(frozen=True)
class Written:
    numbers: str  # in words
    layers: list[FusedLayer]
    unfit: list[str]  # modules whose shape the format cannot hold
    has_tower: bool
    calibration: Sample | None
    bytes_before: int
    bytes_after: int


class QuantizeJob:
    """Making one runs the cheap checks. Then `write`, and then `measure`."""

    def __init__(
        self, model: str, destination: Destination, recipe: Recipe, settings: Settings
    ) -> None:
        self._destination, self._recipe, self._settings = destination, recipe, settings
        self._scheme = SCHEMES[recipe.format]
        self._calibrates_inputs = self._scheme.calibrates_inputs and bool(recipe.calibration)
        self._device = check_machine(settings)
        self._source = Source(model, settings)
        if recipe.kv_cache and has_latent_cache(self._source.text_config):
            raise ModelError(
                "--kv-cache does not apply to this model, which caches latents and needs no scales "
                "for them: leave it out, and run the result with --kv-cache-dtype fp8"
            )
        destination.protect(filter(Path.is_file, self._source.folder.iterdir()))
        self._calibration = self._calibration_sample()
        self._quality_sample = self._held_out_sample() if recipe.quality else None

    def write(self) -> Written:
        source, scheme = self._source, self._scheme
        source.download()
        with TensorFiles(source.folder) as files:
            found = survey(source.config, files)
            layers, unfit = self._sort_by_fit(found)
            _warn_of_unstacking(found, source.text_config.model_type)
            conversion = Conversion(found.tensors, scheme, layers)
            self._destination.check_room(conversion.least_bytes)
            conversion.check_weights()
            peaks = self._calibrate(found)
            with self._destination.writing() as folder, computing_on(self._device):
                write_shards(folder, self._tensors(conversion, peaks))
                plain = ["lm_head", *unfit, *conversion.plain_modules]
                self._write_small_files(folder, ignore=_exclusions(plain, found.towers))
        numbers = scheme.describe(calibrated=self._calibrates_inputs)
        numbers += ", FP8 KV cache" if self._recipe.kv_cache else ""
        sizes = map(_weight_bytes, (source.folder, self._destination.path))
        return Written(numbers, layers, unfit, bool(found.towers), self._calibration, *sizes)

    def measure(self, written: Written) -> Quality | None:
        """None if it was not asked for, or cannot be had here; a warning then says why."""
        if self._quality_sample is None:
            return None
        folders = self._source.folder, self._destination.path
        fp4_inputs = written.layers if self._calibrates_inputs else []
        try:
            return measure_quality(*folders, self._settings, self._quality_sample, fp4_inputs)
        except TooLargeError as error:
            logger.warning("the checkpoint is written, but its quality is not measured: %s", error)
            return None
        except TokenmillError as error:
            raise ModelError(
                f"the checkpoint is written, but measuring it failed: {error}"
            ) from None

    def _calibration_sample(self) -> Sample | None:
        recipe = self._recipe
        if not (self._calibrates_inputs or recipe.kv_cache):
            if recipe.calibration:
                logger.warning(
                    "--calibration is not used: with %s, only --kv-cache needs it, "
                    "as activations get their scales token by token",
                    recipe.format,
                )
            return None
        sample = self._sample(recipe.calibration or Corpus.python_reference(1), CALIBRATION_TOKENS)
        if sample.tokens < _FEW_TOKENS:
            logger.warning(
                "%s has only %d tokens: scales from so few may clip the values of other text",
                sample.source,
                sample.tokens,
            )
        return sample

    def _held_out_sample(self) -> Sample | None:
        if given := self._recipe.quality_text:
            return self._sample(given, QUALITY_TOKENS, self._calibration)
        try:
            return self._sample(Corpus.python_reference(0), QUALITY_TOKENS, self._calibration)
        except TokenmillError as error:
            logger.warning("quality will not be measured: %s", error)
            return None

    def _sample(self, corpus: Corpus, tokens: int, without: Sample | None = None) -> Sample:
        return corpus.sample(
            self._tokenizer,
            vocab_size=self._source.text_config.vocab_size,
            length=min(SEQUENCE_TOKENS, longest_context(self._source.text_config)),
            most_tokens=tokens,
            without=without.sequences if without else (),
        )

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        folder = self._source.folder
        require_tokenizer(folder)
        return Tokenizer(folder, trust_remote_code=self._settings.trust_remote_code)

    def _sort_by_fit(self, found: Survey) -> tuple[list[FusedLayer], list[str]]:
        multiple = self._scheme.input_multiple
        fitting = [layer for layer in found.linears if layer.shape[1] % multiple == 0]
        if not fitting:
            raise ModelError(
                f"no layer fits {self._recipe.format}, "
                f"which needs a number of inputs that is a multiple of {multiple}"
            )
        unfit = [layer for layer in found.linears if layer.shape[1] % multiple]
        return fitting, [module for layer in unfit for module in layer.modules]

    def _calibrate(self, found: Survey) -> Peaks:
        if self._calibration is None:
            return Peaks()
        try:
            with open_scorer(self._source.folder, self._settings, SEQUENCE_TOKENS) as scorer:
                return calibrate(scorer, found, self._calibration)
        except TooLargeError as error:
            raise TooLargeError(
                f"cannot calibrate, as {error}; without --calibration and --kv-cache, "
                "a model of any size can be quantized"
            ) from None

    def _tensors(self, conversion: Conversion, peaks: Peaks) -> Iterator[Tensors]:
        yield from conversion.tensors(peaks.inputs if self._calibrates_inputs else {}, self._device)
        if self._recipe.kv_cache:
            for module in peaks.keys:
                yield under(module, encode_kv_scales(peaks.keys[module], peaks.values[module]))

    def _write_small_files(self, folder: Path, ignore: list[str]) -> None:
        quantization = self._scheme.config(
            ignore, calibrated=self._calibrates_inputs, kv_cache=self._recipe.kv_cache
        )
        config = self._source.config_json | {"quantization_config": quantization}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        texts = filter(None, (self._recipe.calibration, self._recipe.quality_text))
        private = {text.path.resolve() for text in texts if text.path}
        for path in self._source.companions():
            if path.resolve() in private:  # the checkpoint may well be published
                continue
            copy = folder / path.relative_to(self._source.folder)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(read_bytes(path))


def _exclusions(plain: list[str], towers: list[str]) -> list[str]:
    """A tower goes by a pattern, as loaders hold it under other parents than the files do."""
    inside = tuple(f"{tower}." for tower in towers)
    patterns = [rf"re:(.*\.)?{tower.rpartition('.')[2]}\..*" for tower in towers]
    return [*dict.fromkeys(name for name in plain if not name.startswith(inside)), *patterns]


def _warn_of_unstacking(found: Survey, model_type: str) -> None:
    """transformers joins single experts for the other families, under their usual names."""
    weights = (f"{layer.modules[0]}.weight" for layer in found.linears)
    if model_type in ("granitemoe", "mixtral") and any(map(found.tensors.share_of, weights)):
        logger.warning(
            "the experts are written singly, as the format requires. tokenmill loads them, but "
            "transformers does not know this family's experts by their new names"
        )


def _weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in weight_files(folder))

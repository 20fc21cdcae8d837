"""The engine first, and transformers once the engine has gone."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from tokenmill.autodeploy.choice import settle_model_impl, uses_autodeploy
from tokenmill.checkpoint.config import load_config
from tokenmill.checkpoint.hub import locate
from tokenmill.config.settings import Settings
from tokenmill.engine.info import EngineInfo
from tokenmill.errors import ModelError, SettingsError
from tokenmill.quant.readers import embedded_quantization, read_quantization
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.tools.corpus import Corpus
from tokenmill.tools.progress import progress_bar
from tokenmill.tools.verify.loading import load_stock
from tokenmill.tools.verify.measure import measure
from tokenmill.tools.verify.prompts import Material, random_material, read_material
from tokenmill.tools.verify.rounding import Numbers
from tokenmill.tools.verify.serving import serve
from tokenmill.tools.verify.stock import Stock
from tokenmill.tools.verify.verdict import Verdict, judge

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verification:
    model: str
    config: PreTrainedConfig
    is_native: bool
    info: EngineInfo
    numbers: Numbers
    is_decoded: bool  # whether transformers got its weights from our readers
    source: str
    lengths: list[int]  # of the sequences, answers included
    failed_requests: int
    flipped_ties: int
    verdict: Verdict

    @property
    def matches(self) -> bool:
        return not self.failed_requests and all(map(self.verdict.passes, self.verdict.phases))


def verify_model(
    model: str, options: Mapping[str, Any], corpus: Corpus | None, length: int
) -> Verification:
    """`length` is that of the longest prompt."""
    settings = Settings(**options)
    if settings.load_format == "dummy":
        raise SettingsError("verify needs real weights, and load_format is 'dummy'")
    folder = locate(model, revision=settings.revision, weights=False)
    trusts = settings.trust_remote_code
    config = load_config(folder, overrides=settings.hf_overrides, trust_remote_code=trusts)
    material = _material(folder, config, settings, corpus, length)

    # A snapshot's folder is named after its commit, which holds if the branch moves.
    pinned = {**options, "revision": folder.name or None}
    info, sequences = serve(model, pinned, material, length)

    quantization = read_quantization(folder, embedded_quantization(config), settings)
    numbers = Numbers.of(info, quantization)
    loaded, missing = load_stock(folder, config, quantization, numbers.dtype, trusts)
    stock, measured = Stock(loaded, torch.device(info.device)), []
    answered = [each for each in sequences if not each.has_failed]
    with progress_bar("Running transformers", len(answered), "seq") as progress:
        for served in answered:
            measured.append(measure(stock, served, numbers, missing))
            progress.update()
    return Verification(
        model=model,
        config=config,
        is_native=not uses_autodeploy(config, settle_model_impl(folder, config, settings)),
        info=info,
        numbers=numbers,
        is_decoded=bool(quantization.rules),
        source=material.source,
        lengths=[len(each.tokens) for each in sequences],
        failed_requests=len(sequences) - len(answered),
        flipped_ties=sum(each.flipped_ties for each in measured),
        verdict=judge(measured, has_experts=stock.has_experts),
    )


def _material(
    folder: Path, config: PreTrainedConfig, settings: Settings, corpus: Corpus | None, length: int
) -> Material:
    vocab_size = getattr(config.get_text_config(), "vocab_size", None)
    if not vocab_size or vocab_size < 0:
        raise ModelError(f"{folder / 'config.json'} has no vocabulary, so it is no language model")
    if settings.skip_tokenizer_init:
        if corpus:
            raise SettingsError("--text needs a tokenizer, and skip_tokenizer_init is set")
        return random_material(vocab_size, length)
    if settings.tokenizer:
        folder = locate(settings.tokenizer, revision=None, weights=False)
    try:
        tokenizer = Tokenizer(folder, trust_remote_code=settings.trust_remote_code)
    except ModelError as error:
        if corpus or settings.tokenizer:
            raise
        logger.info("Using random token ids: %s", error)
        return random_material(vocab_size, length)
    return read_material(corpus or Corpus.python_reference(0), tokenizer, vocab_size, length)

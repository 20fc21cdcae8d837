"""From a model's name to a running engine, with every cheap check before the download."""

import logging
from pathlib import Path

from tokenmill.checkpoint.config import load_config
from tokenmill.checkpoint.generation import GenerationConfig, load_generation_config
from tokenmill.checkpoint.hub import locate
from tokenmill.config.sampling import MAX_EOS_IDS, SamplingParams
from tokenmill.config.settings import Settings
from tokenmill.engine.core import Engine
from tokenmill.engine.frontend import Frontend
from tokenmill.errors import ModelError, RequestError
from tokenmill.models.factory import check_supported
from tokenmill.runner.device import check_machine
from tokenmill.runner.timing import PhaseTimer
from tokenmill.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def start(model: str, settings: Settings, timer: PhaseTimer) -> Frontend:
    check_machine(settings)
    timer.mark("machine check")

    folder = locate(model, revision=settings.revision, weights=False)
    config = load_config(
        folder, overrides=settings.hf_overrides, trust_remote_code=settings.trust_remote_code
    )
    check_supported(config)
    generation = load_generation_config(folder, config)
    sampling_defaults = _sampling_defaults(generation, settings)
    timer.mark("config")

    tokenizer = _load_tokenizer(model, folder, settings)
    eos_ids = _eos_ids(generation, tokenizer, config.get_text_config().vocab_size)
    timer.mark("tokenizer")

    if settings.load_format != "dummy":
        # A snapshot's folder is named after its commit, which holds if the branch moves meanwhile.
        folder = locate(model, revision=folder.name, weights=True)
        timer.mark("download")

    vocab_size = tokenizer.size if tokenizer else None
    frontend = Frontend(
        Engine(folder, config, settings, vocab_size=vocab_size, timer=timer),
        tokenizer,
        eos_ids=eos_ids,
        sampling_defaults=sampling_defaults,
        seed=settings.seed,
        timer=timer,
    )
    timer.mark("engine thread")
    logger.info("ready in %s", timer.summary())
    return frontend


def _load_tokenizer(model: str, folder: Path, settings: Settings) -> Tokenizer | None:
    if settings.skip_tokenizer_init:
        return None
    if settings.tokenizer not in (None, model):
        folder = locate(str(settings.tokenizer), revision=None, weights=False)
    return Tokenizer(folder, trust_remote_code=settings.trust_remote_code)


def _eos_ids(
    generation: GenerationConfig, tokenizer: Tokenizer | None, vocab_size: int
) -> frozenset[int]:
    named = set(generation.eos_ids)
    if tokenizer is not None:
        vocab_size = min(vocab_size, tokenizer.size)
        if tokenizer.eos_token_id is not None:
            named.add(tokenizer.eos_token_id)
    eos_ids = frozenset(token for token in named if 0 <= token < vocab_size)
    if len(eos_ids) > MAX_EOS_IDS:
        raise ModelError(
            f"the model names {len(eos_ids)} end-of-sequence tokens; the limit is {MAX_EOS_IDS}"
        )
    return eos_ids


def _sampling_defaults(generation: GenerationConfig, settings: Settings) -> dict[str, float]:
    overrides = dict(settings.override_generation_config or {})
    inherited: dict[str, float] = {}
    if settings.generation_config == "auto":
        for name, value in generation.sampling.items():
            try:
                checked = SamplingParams(**{name: value})
            except RequestError as error:
                logger.warning("ignoring a value of generation_config.json: %s", error)
            else:
                if name not in overrides:
                    inherited[name] = getattr(checked, name)
    if inherited:
        logger.info(
            "sampling defaults from the model's generation_config.json: %s "
            "(generation_config='none' turns them off)",
            _listed(inherited),
        )
    if overrides:
        logger.info("sampling defaults from override_generation_config: %s", _listed(overrides))
    return inherited | overrides


def _listed(values: dict[str, float]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())

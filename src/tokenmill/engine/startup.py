"""From a model's name to a running engine, with every cheap check before the download."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.autodeploy.choice import check_text_suffices, without_origin
from tokenmill.autodeploy.refusals import muted
from tokenmill.checkpoint.config import load_config
from tokenmill.checkpoint.generation import GenerationConfig, load_generation_config
from tokenmill.checkpoint.hub import locate
from tokenmill.config.sampling import MAX_EOS_IDS, SamplingParams
from tokenmill.config.settings import Settings
from tokenmill.engine.blueprint import Blueprint
from tokenmill.engine.core import Engine
from tokenmill.engine.frontend import Frontend
from tokenmill.engine.traits import ModelTraits
from tokenmill.errors import ModelError, RequestError, SettingsError
from tokenmill.media.recipes import pack_recipe
from tokenmill.runner.device import check_machine
from tokenmill.runner.timing import PhaseTimer
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:  # takes seconds to import
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)


class Startup:
    """Making one runs the cheap checks; `load_engine` does the rest."""

    model: str  # these two, unless the model is in memory
    folder: Path

    def __init__(
        self, model: "str | PreTrainedModel", settings: Settings, timer: PhaseTimer
    ) -> None:
        self.timer = timer
        self.device = check_machine(settings)
        timer.mark("machine check")

        source: Path | PreTrainedModel
        if isinstance(model, str):
            self.model = model
            self.folder = source = locate(model, revision=settings.revision, weights=False)
            trust = settings.trust_remote_code
            config = load_config(source, overrides=settings.hf_overrides, trust_remote_code=trust)
            generation = load_generation_config(source, config)
        else:
            from tokenmill.autodeploy import held

            source, config = model, held.config_of(model, settings)
            generation = held.generation_config_of(model, config)
        self._source, self.config, self._settings = source, config, settings
        blueprint = self._check_model(settings)
        self.drafts, recipe = blueprint.drafts, blueprint.recipe
        sampling_defaults = _sampling_defaults(generation, settings)
        timer.mark("config")
        if not blueprint.is_native:
            from tokenmill.engine.trial import ensure_tried  # takes seconds to import

            check_text_suffices(config, settings)
            ensure_tried(without_origin(config), settings.trust_remote_code)
            timer.mark("trial")

        self.tokenizer = folder = None
        if not settings.skip_tokenizer_init:
            if settings.tokenizer not in (None, model):
                folder = locate(str(settings.tokenizer), revision=None, weights=False)
            else:
                folder = source if isinstance(source, Path) else held.tokenizer_folder_of(source)
            self.tokenizer = Tokenizer(folder, trust_remote_code=settings.trust_remote_code)
        self.vocab_size = self.tokenizer.size if self.tokenizer else None  # for the engine
        vocab_size = config.get_text_config().vocab_size
        self.traits = ModelTraits(
            tokenizer_folder=str(folder) if self.tokenizer else None,
            vocab_size=vocab_size,
            eos_ids=_eos_ids(generation, self.tokenizer, vocab_size),
            sampling_defaults=sampling_defaults,
            packed_recipe=pack_recipe(recipe) if recipe else None,
        )
        self.grammars = self.traits.grammars(self.tokenizer)
        timer.mark("tokenizer")

    def can_split(self, ranks: int) -> bool:
        try:
            self._check_model(replace(self._settings, tensor_parallel_size=ranks))
        except SettingsError:
            return False
        return True

    def download(self) -> Path:
        if self._settings.load_format == "dummy":
            return self.folder
        # A snapshot's folder is named after its commit, which holds if the branch moves.
        folder = locate(self.model, revision=self.folder.name, weights=True)
        if self.drafts:
            self.drafts.download()
        self.timer.mark("download")
        return folder

    def load_engine(self) -> Engine:
        return Engine(
            self.download() if isinstance(self._source, Path) else self._source,
            self.config,
            self._settings,
            vocab_size=self.vocab_size,
            timer=self.timer,
            grammars=self.grammars,
        )

    def load_vocabulary(self) -> None:
        """Now, rather than in the first request for structured output."""
        if self.grammars is not None:
            with suppress(RequestError):  # such requests will be told
                self.grammars.load_vocabulary()

    def _check_model(self, settings: Settings) -> Blueprint:
        # The engine's own blueprint will say the same.
        with muted("tokenmill.quant"), muted("tokenmill.models"), muted("tokenmill.balance"):
            return Blueprint(self._source, self.config, settings)


def start(model: "str | PreTrainedModel", settings: Settings, timer: PhaseTimer) -> Frontend:
    """An engine in a thread of this process."""
    startup = Startup(model, settings, timer)
    frontend = Frontend(
        startup.load_engine(), startup.traits, startup.tokenizer, startup.grammars, settings, timer
    )
    timer.mark("engine thread")
    logger.info("ready in %s", timer.summary())
    return frontend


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

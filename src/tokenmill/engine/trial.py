"""Before AutoDeploy first serves a config: a shrunken copy, through the engine and as it came."""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig

from tokenmill.autodeploy.refusals import muted, refusing, running_their_code
from tokenmill.autodeploy.shrink import VOCABULARY, shrink
from tokenmill.autodeploy.skeleton import stock_model
from tokenmill.config.sampling import SamplingParams
from tokenmill.config.settings import Settings
from tokenmill.engine.core import Engine
from tokenmill.errors import ModelError
from tokenmill.scheduler.sequence import SequenceSpec
from tokenmill.version import __version__

logger = logging.getLogger(__name__)

TOLERANCE = 1e-3  # of a log-probability; less if the logits are small
_PROMPT_LENGTHS, _NEW_TOKENS, _COMPARED = (21, 2, 11), 4, 8
_MOST_WEIGHTS = 500_000_000
_SETTINGS = {
    "device": "cpu",
    "dtype": "float32",
    "model_impl": "autodeploy",
    "block_size": 4,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 13,  # so that chunks share steps, with each other and with decodes
    "max_model_len": 32,
    "kv_cache_max_tokens": 128,
}
# By sequence and position: some tokens that could follow it, and their log-probabilities.
Scores = dict[tuple[int, int], tuple[list[int], list[float]]]


def ensure_tried(config: PreTrainedConfig, trust_remote_code: bool) -> None:
    """A pass is remembered, unless the model's own code ran: that can change at any time."""
    mark = _cache_folder() / _fingerprint(config)
    with suppress(OSError):
        if mark.exists() and not trust_remote_code:
            return
    error = run_trial(config, trust_remote_code)
    logger.info("A shrunken copy matches transformers: log-probabilities within %.0e", error)
    if not trust_remote_code:
        with suppress(OSError):  # it is then tried again next time
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def run_trial(config: PreTrainedConfig, trust_remote_code: bool = False) -> float:
    """-> the largest error."""
    with tempfile.TemporaryDirectory(prefix="tokenmill-trial-") as folder, _quietly():
        with refusing(config), running_their_code("making a shrunken copy to check it"):
            small = shrink(config)
            stock = _with_random_weights(small, trust_remote_code)
            stock.save_pretrained(folder)
        settings = Settings(trust_remote_code=trust_remote_code, **_SETTINGS)  # type: ignore[arg-type]
        with closing(Engine(Path(folder), small, settings)) as engine, refusing(config):
            with running_their_code("running a shrunken copy in the engine"):
                texts, scores = _serve(engine)
            with running_their_code("running a shrunken copy in transformers"), torch.no_grad():
                logits = [stock(torch.tensor([text]), use_cache=False).logits[0] for text in texts]
            return _compare(scores, logits)


def _with_random_weights(config: PreTrainedConfig, trust_remote_code: bool) -> Any:
    """Large enough that every layer shows in the logits."""
    with torch.device("meta"):
        count = stock_model(config, torch.float32, trust_remote_code).num_parameters()
    if count > _MOST_WEIGHTS:
        raise ModelError(f"it cannot be checked, as a shrunken copy still has {count:,} weights")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = stock_model(config, torch.float32, trust_remote_code)
        for name, weight in model.named_parameters():
            if weight.dim() > 1:
                weight.normal_(0, weight.shape[-1] ** -0.5)
            else:
                weight.normal_(float(not name.endswith("bias")), 0.2)
    model.generation_config = transformers.GenerationConfig()  # saving would check the real one
    return model


def _serve(engine: Engine) -> tuple[list[list[int]], Scores]:
    generator, scores = torch.Generator().manual_seed(0), Scores()
    # The ends of a vocabulary hold the special tokens.
    texts = [torch.randint(8, VOCABULARY - 8, (n,), generator=generator) for n in _PROMPT_LENGTHS]
    tokens: list[list[int]] = [(text % engine.info.vocab_size).tolist() for text in texts]
    params = SamplingParams(
        logprobs=_COMPARED,
        prompt_logprobs=_COMPARED,
        logit_bias=dict.fromkeys((*range(8), VOCABULARY - 1), -100),
    ).inherit({})
    for number, prompt in enumerate(tokens):
        engine.add(SequenceSpec(number, list(prompt), params, _NEW_TOKENS, number, frozenset()))
    while engine.has_work:
        report = engine.step()
        for number, first, found in report.prompt_logprobs:
            for position, pair in enumerate(zip(found.ids, found.values, strict=True), first - 1):
                scores[number, position] = pair[0].tolist(), pair[1].tolist()
        for new in report.tokens:
            assert report.logprobs is not None
            ids, values = report.logprobs.ids[new.index], report.logprobs.values[new.index]
            text = tokens[new.sequence_id]
            scores[new.sequence_id, len(text) - 1] = ids.tolist(), values.tolist()
            text.append(new.token)
    if len(scores) != sum(_PROMPT_LENGTHS) + len(tokens) * (_NEW_TOKENS - 1):
        raise ModelError("a shrunken copy's logits are not finite")
    return tokens, scores


def _compare(scores: Scores, logits: list[Tensor]) -> float:
    errors = {}
    for (number, position), (ids, values) in scores.items():
        row = logits[number][position].float().log_softmax(dim=0)
        want, got = torch.cat([row[ids], row.max()[None]]), torch.tensor([*values, max(values)])
        errors[number, position] = float((want - got).abs().max())
    bound = TOLERANCE * min(float(torch.cat(logits).std()), 1)
    wrong = [place for place, error in errors.items() if not error <= bound]
    if not wrong:
        return max(errors.values())
    number, position = min(wrong, key=lambda place: place[1])
    phase = "prefill" if position < _PROMPT_LENGTHS[number] else "cached decoding"
    raise ModelError(
        f"a shrunken copy differs from transformers in {phase}, from position {position} on: "
        f"log-probabilities are off by up to {max(errors[each] for each in wrong):.2g}"
    )


@contextmanager
def _quietly() -> Iterator[None]:
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        with muted("tokenmill"):
            yield
    finally:
        if bars:
            transformers.logging.enable_progress_bar()


def _cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tokenmill"
    return Path(os.environ.get("TOKENMILL_CACHE") or usual) / "tried"


def _fingerprint(config: PreTrainedConfig) -> str:
    fields = config.to_dict() | {"_name_or_path": None}
    versions = __version__, torch.__version__, transformers.__version__
    return hashlib.sha256(json.dumps([fields, versions], default=str).encode()).hexdigest()

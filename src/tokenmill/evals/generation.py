"""A task's `generation_kwargs`, which are transformers' keywords, as sampling parameters."""

from collections.abc import Mapping
from typing import Any

from lm_eval.models.utils import normalize_gen_kwargs

from tokenmill.config.sampling import SamplingParams
from tokenmill.errors import RequestError

# Tasks spell these out at their neutral values.
_ONLY = {"num_beams": 1, "num_return_sequences": 1, "length_penalty": 1, "early_stopping": False}


def sampling_of(given: Mapping[str, Any], special_ids: Mapping[str, int]) -> SamplingParams:
    """`special_ids` has the tokenizer's special tokens, by their text."""
    keywords = dict(normalize_gen_kwargs(dict(given)))
    del keywords["do_sample"]  # the temperature now says it
    keywords.setdefault("temperature", 0)
    for name, neutral in _ONLY.items():
        if (value := keywords.pop(name, neutral)) != neutral:
            raise RequestError(f"the task generates with {name}={value}, which is not supported")
    until = [text for text in keywords.pop("until") if text]
    return SamplingParams(
        max_tokens=keywords.pop("max_gen_toks"),
        stop=until,
        # Special tokens are left out of the text, so no stop string would find them.
        stop_token_ids=[special_ids[text] for text in until if text in special_ids],
        **keywords,
    )

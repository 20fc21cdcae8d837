"""How one request's tokens are chosen, and when it ends."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass

from tokenmill.config.declare import option, options_of, unknown_key, validated
from tokenmill.config.kinds import TOKEN_ID, Integer, LogitBias, Number, Several, Switch, Text
from tokenmill.config.structured import Structure, StructuredOutputsParams
from tokenmill.errors import RequestError

MAX_ALLOWED_TOKEN_IDS = 2**18
MAX_BAD_WORDS = 256
MAX_BAD_WORD_LENGTH = 256
MAX_CHOICES = 1024
MAX_LOGIT_BIAS = 1024
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 128
MAX_EOS_IDS = 32  # of a model; the sampler has room to mask this many under min_tokens

# The parameters that a checkpoint may set, with the value that leaves the logits alone.
NEUTRAL: Mapping[str, float] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}

# Other libraries' keywords, where the nearest spelling would be the wrong advice.
_INSTEAD = {
    "bad": "bad_words",
    "bad_token_ids": "logit_bias",
    "best_of": "n",
    "do_sample": "temperature",
    "embedding_bias": "logit_bias",
    "end_id": "stop_token_ids or ignore_eos",
    "guided_decoding": "structured_outputs",
    "num_return_sequences": "n",
    "return_context_logits": "prompt_logprobs",
}


def _describe_unknown(name: str) -> str:
    if name in _INSTEAD:
        return f"the sampling parameter {name!r} is not supported; see {_INSTEAD[name]}"
    return unknown_key("sampling parameter", name, options_of(SamplingParams))


@validated(RequestError, _describe_unknown)
@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate for one prompt. Invalid values raise `RequestError` at once.

    `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty` are inherited when left at
    None: from the setting `override_generation_config`, else from the checkpoint.
    """

    n: int = option(1, Integer(1, MAX_CHOICES), "Answers to generate for each prompt.")
    max_tokens: int | None = option(
        16, Integer(1), "Most tokens in an answer; the context's end also stops it.", unset=(None,)
    )
    min_tokens: int = option(0, Integer(0), "Tokens to generate before an answer may stop.")
    temperature: float | None = option(
        None, Number(0, 1000), "Divides the logits. 0 always picks the likeliest token."
    )
    top_k: int | None = option(
        None, Integer(-1), "Sample among this many likeliest tokens. 0 or -1 is off."
    )
    top_p: float | None = option(
        None,
        Number(0, 1, above_low=True),
        "Sample among the likeliest tokens that together hold this probability.",
    )
    min_p: float | None = option(
        None, Number(0, 1), "Drop tokens less likely than this share of the likeliest."
    )
    repetition_penalty: float | None = option(
        None, Number(0.001, 1000), "Above 1, discourages tokens of the prompt and the answer."
    )
    presence_penalty: float = option(
        0.0, Number(-2, 2), "Subtracted from the logit of each token already in the answer."
    )
    frequency_penalty: float = option(
        0.0, Number(-2, 2), "Subtracted from a token's logit for each time it is in the answer."
    )
    logit_bias: Mapping[int, float] | None = option(
        None, LogitBias(MAX_LOGIT_BIAS), "Added to the logits, by token id; clamped to -100..100."
    )
    allowed_token_ids: Sequence[int] = option(
        (), Several(TOKEN_ID, MAX_ALLOWED_TOKEN_IDS, "token ids"), "Generate only these tokens."
    )
    bad_words: Sequence[str] = option(
        (),
        Several(
            Text(MAX_BAD_WORD_LENGTH),
            MAX_BAD_WORDS,
            f"strings of 1 to {MAX_BAD_WORD_LENGTH} characters",
        ),
        "Words whose usual tokens, with or without a space before them, are never completed.",
    )
    structured_outputs: StructuredOutputsParams | None = option(
        None, Structure(), "A JSON schema, pattern, choice or grammar that the answer must match."
    )
    seed: int | None = option(
        None, Integer(0, 2**63 - 1), "Makes this request's random draws repeat.", unset=(-1,)
    )
    stop: Sequence[str] = option(
        (),
        Several(
            Text(MAX_STOP_STRING_LENGTH),
            MAX_STOP_STRINGS,
            f"strings of 1 to {MAX_STOP_STRING_LENGTH} characters",
        ),
        "Text that ends the answer.",
    )
    stop_token_ids: Sequence[int] = option(
        (), Several(TOKEN_ID, MAX_STOP_TOKEN_IDS, "token ids"), "Tokens that end the answer."
    )
    ignore_eos: bool = option(False, Switch(), "Go on past the model's end-of-sequence tokens.")
    include_stop_str_in_output: bool = option(
        False, Switch(), "Keep the stop string at the end of the text."
    )
    logprobs: int | None = option(
        None,
        Integer(0, MAX_LOGPROBS),
        "Report the log-probability of each generated token and of this many likeliest ones.",
    )
    prompt_logprobs: int | None = option(
        None, Integer(0, MAX_LOGPROBS), "Report log-probabilities for the prompt's tokens likewise."
    )
    detokenize: bool = option(True, Switch(), "Turn the answer's tokens into text.")
    skip_special_tokens: bool = option(True, Switch(), "Leave special tokens out of the text.")
    truncate_prompt_tokens: int | None = option(
        None, Integer(1), "Keep only this many tokens from the end of the prompt."
    )

    def __post_init__(self) -> None:
        if self.top_k == -1:
            object.__setattr__(self, "top_k", 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})"
            )
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need text: use detokenize=True, or stop_token_ids")

    def inherit(self, defaults: Mapping[str, float]) -> "SamplingParams":
        """Fill what was left at None from `defaults`, else with the neutral value."""
        filled = copy(self)  # `replace` would check every field again
        for name, neutral in NEUTRAL.items():
            if getattr(self, name) is None:
                default = defaults.get(name)
                object.__setattr__(filled, name, neutral if default is None else default)
        return filled

"""What a request returns. Each object is a snapshot, which later tokens do not change."""

from dataclasses import dataclass

_LOWEST_LOGPROB = -9999.0


@dataclass(slots=True)
class Logprob:
    """A token's log-probability under the model, before penalties, bias and temperature."""

    logprob: float
    rank: int
    """1 for the likeliest token."""
    decoded_token: str | None
    """None without a tokenizer, or with `detokenize=False`."""


def finite_logprob(value: float) -> float:
    """For JSON, which has neither minus infinity nor NaN."""
    return value if value > _LOWEST_LOGPROB else _LOWEST_LOGPROB


@dataclass(slots=True, kw_only=True)
class CompletionOutput:
    """One of a request's `n` choices."""

    index: int
    text: str
    token_ids: list[int]
    """Every generated token, the one that stopped generation included."""
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    """For each token, itself and the `SamplingParams.logprobs` likeliest."""
    finish_reason: str | None
    """One of "stop", "length", "abort" and "error"; None while it is running."""
    stop_reason: int | str | None
    """The stop string or stop token that ended it; None for an end-of-sequence token."""
    text_diff: str
    """The end of `text` that is new since the stream's previous update."""
    token_ids_diff: list[int]
    logprobs_diff: list[dict[int, Logprob]] | None


@dataclass(slots=True, kw_only=True)
class RequestMetrics:
    """Times are readings of `time.monotonic()`."""

    arrival_time: float
    first_token_time: float | None
    finished_time: float | None
    acceptance_length: float | None = None
    """Tokens a step, after the first token: 1 unless drafts stood. None until there is a second."""


@dataclass(slots=True, kw_only=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    """None if the prompt was given as token ids."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    """One entry for each prompt token. The first is None, as nothing predicts it."""
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    """Prompt tokens that came from the prefix cache."""
    metrics: RequestMetrics

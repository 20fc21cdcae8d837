"""What the engine predicts, asked as any user would ask."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor

from tokenmill.config.sampling import MAX_LOGPROBS, SamplingParams
from tokenmill.engine.info import EngineInfo
from tokenmill.llm import LLM
from tokenmill.outputs import Logprob, RequestOutput
from tokenmill.tools.verify.prompts import NEW_TOKENS, Material, fitting_length

_GREEDY = SamplingParams(
    temperature=0,
    repetition_penalty=1.0,
    max_tokens=NEW_TOKENS,
    ignore_eos=True,
    logprobs=MAX_LOGPROBS,
)


class Phase(StrEnum):
    PREFILL = "Ragged prefill"
    DECODE = "Cached decode"
    PREFIX = "After a prefix hit"


@dataclass(frozen=True)
class Served:
    """One sequence. Row i is the engine's prediction from `tokens[: first + i + 1]`."""

    tokens: list[int]
    first: int
    phases: list[Phase]
    ids: Tensor  # [rows, candidates]: the likeliest first
    logprobs: Tensor  # likewise
    picks: Tensor  # [rows]: the token that it generated, or would have
    has_failed: bool  # then it has no rows


def serve(
    model: str, settings: Mapping[str, Any], material: Material, length: int
) -> tuple[EngineInfo, list[Served]]:
    """The model is gone from memory afterwards."""
    try:
        with LLM(model, **_for_the_check(settings, length)) as llm:
            info = llm._frontend.info
            prompts = material.prompts(fitting_length(length, info.max_model_len))
            return info, _ask(llm.generate, prompts)
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def _for_the_check(settings: Mapping[str, Any], length: int) -> dict[str, Any]:
    # With steps this small, chunks begin in mid-page and share steps with decodes.
    defaults = {"max_num_seqs": 8, "max_num_batched_tokens": max(2 * length // 5 | 1, 13)}
    given = {name: value for name, value in settings.items() if value is not None}
    # A tokenizer would cut the vocabulary to its own size, and so change the softmax.
    fixed = {"skip_tokenizer_init": True, "tokenizer": None, "language_model_only": True}
    return defaults | given | fixed


def _ask(generate: Callable[..., list[RequestOutput]], prompts: list[list[int]]) -> list[Served]:
    # The shortest go first, and are decoding while the others' chunks run.
    results = generate(
        prompts[::-1], replace(_GREEDY, prompt_logprobs=MAX_LOGPROBS), use_tqdm=False
    )
    results += generate([prompts[0][:-3]], _GREEDY, use_tqdm=False)
    return [_collect(each) for each in results]


def _collect(result: RequestOutput) -> Served:
    prompt, answer = result.prompt_token_ids, result.outputs[0]
    tokens = prompt + answer.token_ids
    if answer.finish_reason == "error" or not answer.logprobs:
        nothing = torch.empty(0)
        return Served(tokens, 0, [], nothing, nothing, nothing, has_failed=True)
    scored = [entry for entry in result.prompt_logprobs or () if entry is not None]
    phases = [Phase.PREFILL] * (len(scored) + 1) + [Phase.DECODE] * (len(answer.logprobs) - 1)
    if result.num_cached_tokens:
        phases = [Phase.PREFIX] * len(phases)
    ids, logprobs = zip(*map(_likeliest, scored + answer.logprobs), strict=True)
    picks = [each[0] for each in ids[: len(scored)]] + answer.token_ids
    first = len(prompt) - 1 - len(scored)
    tensors = torch.tensor(ids), torch.tensor(logprobs), torch.tensor(picks)
    return Served(tokens, first, phases, *tensors, has_failed=False)


def _likeliest(entry: dict[int, Logprob]) -> tuple[list[int], list[float]]:
    ids = sorted(entry, key=lambda token: -entry[token].logprob)[:MAX_LOGPROBS]
    return ids, [entry[token].logprob for token in ids]

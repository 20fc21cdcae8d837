"""How likely continuations are, with many of them in each of the engine's steps."""

from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import NamedTuple

from tqdm.auto import tqdm

from tokenmill.config.sampling import MAX_LOGPROBS, SamplingParams
from tokenmill.engine.handle import RequestHandle
from tokenmill.llm import LLM
from tokenmill.outputs import Logprob, RequestOutput

Tokens = tuple[int, ...]

# Enough to fill the largest steps. A score for every token of a data set would not fit in memory.
_OPEN_TOKENS = 2**18
_NEXT_TOKEN = SamplingParams(max_tokens=1, temperature=0, logprobs=MAX_LOGPROBS, detokenize=False)
_WHOLE_PROMPT = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)


class Pair(NamedTuple):
    context: Tokens
    continuation: Tokens


class Likelihood(NamedTuple):
    logprob: float
    is_greedy: bool


def score(llm: LLM, pairs: Sequence[Pair]) -> list[Likelihood]:
    """Each pair must leave room in the model's context for one more token."""
    distinct = dict.fromkeys(pairs)
    found = {pair: Likelihood(0.0, True) for pair in distinct if not pair.continuation}
    # Scoring a prompt bypasses the prefix cache. Asking for the likeliest next tokens does not,
    # and answers for all the letters of a multiple-choice question at once.
    choices: dict[Tokens, list[Pair]] = defaultdict(list)
    for pair in distinct:
        if len(pair.continuation) == 1:
            choices[pair.context].append(pair)

    bar = tqdm(total=len(distinct) - len(found), desc="Scoring", unit="answer", disable=None)
    with bar, closing(_results(llm, choices, _NEXT_TOKEN)) as results:
        for group, result in zip(choices.values(), results, strict=True):
            likeliest = (result.outputs[0].logprobs or [{}])[0]
            for pair in group:
                if entry := likeliest.get(pair.continuation[0]):
                    found[pair] = _total([entry])
                    bar.update()

        others = [pair for pair in distinct if pair not in found]
        prompts = (pair.context + pair.continuation for pair in others)
        with closing(_results(llm, prompts, _WHOLE_PROMPT)) as results:
            for pair, result in zip(others, results, strict=True):
                rows = (result.prompt_logprobs or [])[len(pair.context) :]
                scored = zip(rows, pair.continuation, strict=True)
                found[pair] = _total([(row or {})[token] for row, token in scored])
                bar.update()
    return [found[pair] for pair in pairs]


def _total(entries: Sequence[Logprob]) -> Likelihood:
    return Likelihood(
        sum(entry.logprob for entry in entries), all(entry.rank == 1 for entry in entries)
    )


def _results(
    llm: LLM, prompts: Iterable[Tokens], params: SamplingParams
) -> Generator[RequestOutput, None, None]:
    """In order. The engine works on later prompts while the caller reads one."""
    waiting: deque[RequestHandle] = deque()
    open_tokens = 0
    try:
        for prompt in prompts:
            waiting.append(llm.generate_async(prompt, params))
            open_tokens += len(prompt)
            while open_tokens > _OPEN_TOKENS:
                result = waiting.popleft().result()
                open_tokens -= len(result.prompt_token_ids)
                yield result
        while waiting:
            yield waiting.popleft().result()
    finally:
        for handle in waiting:
            handle.abort()

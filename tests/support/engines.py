"""Running the engine on token ids, and asking transformers the same."""

from contextlib import closing
from dataclasses import dataclass, field
from itertools import count

import pytest
import torch
from transformers import AutoModelForCausalLM

from tokenmill import SamplingParams
from tokenmill.checkpoint.config import load_config
from tokenmill.config.settings import Settings
from tokenmill.engine.core import Engine
from tokenmill.scheduler.sequence import SequenceSpec

SMALL = {"dtype": "float32", "max_num_seqs": 32, "max_num_batched_tokens": 128, "block_size": 8}
_ids = count()


def start_engine(folder, device="cpu", *, vocab_size=None, grammars=None, **settings):
    settings = Settings(device=device, **SMALL | settings)
    config = load_config(folder, overrides=settings.hf_overrides, trust_remote_code=False)
    return closing(Engine(folder, config, settings, vocab_size=vocab_size, grammars=grammars))


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: dict = field(default_factory=dict)  # by position
    num_cached: int = 0
    finish_reason: str | None = None
    failure: str | None = None


class Illustrated(list):
    """Token ids, with the `media` that goes with them."""

    def __init__(self, token_ids, media):
        super().__init__(token_ids)
        self.media = media


def submit(
    engine, prompt, max_tokens, *, eos_ids=(), priority=0, constraint=None, salt=b"", **options
):
    params = SamplingParams(max_tokens=max_tokens, **{"temperature": 0, "logprobs": 0} | options)
    spec = SequenceSpec(
        next(_ids),
        list(prompt),
        params.inherit({}),
        max_tokens,
        params.seed or 0,
        frozenset(eos_ids),
        priority=priority,
        cache_salt=salt,
        constraint=constraint,
        media=getattr(prompt, "media", None),
    )
    engine.add(spec)
    return spec.id


def drain(engine, ids):
    answers = {each: Answer() for each in ids}
    while engine.has_work:
        report = engine.step()
        for new in report.tokens:
            answer = answers[new.sequence_id]
            assert answer.failure is None
            answer.tokens.append(new.token)
            answer.num_cached, answer.finish_reason = new.num_cached, new.finish_reason
            if report.logprobs is not None:
                answer.logprobs.append(report.logprobs.values[new.index, 0].item())
        for sequence_id, first, scores in report.prompt_logprobs:
            answers[sequence_id].prompt_logprobs |= enumerate(scores.values[:, 0].tolist(), first)
        for sequence_id, message in report.failures:
            assert answers[sequence_id].failure is None
            answers[sequence_id].failure = message
    return list(answers.values())


def generate(engine, prompts, max_tokens, **options):
    return drain(engine, [submit(engine, prompt, max_tokens, **options) for prompt in prompts])


def forbid_waiting(engine, monkeypatch):
    """From now on, launching a step raises if it makes the host wait for the GPU."""

    def without_waiting(function):
        def checked(*args):
            before = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                return function(*args)
            finally:
                torch.cuda.set_sync_debug_mode(before)

        return checked

    for name in ("launch", "forward", "sample"):
        monkeypatch.setattr(engine._runner, name, without_waiting(getattr(engine._runner, name)))


def generated_logits(engine, prompts, max_tokens):
    """Greedy answers, and for each the logits behind its tokens."""
    runner, rows = engine._runner, {}
    launch, sample = runner.launch, runner._sampler.sample
    sequence_in_row = {}

    def noting_launch(plan):
        sequence_in_row.update({each.row: each.spec.id for each in plan.admitted})
        return launch(plan)

    def noting_sample(logits, device_rows, positions, host_rows, masks):
        for row, each in zip(host_rows, logits.clone(), strict=True):
            rows.setdefault(sequence_in_row[row], []).append(each)
        return sample(logits, device_rows, positions, host_rows, masks)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "launch", noting_launch)
        patch.setattr(runner._sampler, "sample", noting_sample)
        ids = [submit(engine, prompt, max_tokens) for prompt in prompts]
        answers = drain(engine, ids)
    return answers, [torch.stack(rows[each]).float().cpu() for each in ids]


def logits_by_position(engine, tokens):
    """[positions, vocabulary], from one request for each prefix of `tokens`."""
    media = getattr(tokens, "media", None)
    prefixes = [Illustrated(tokens[: stop + 1], media) for stop in range(len(tokens))]
    return torch.cat(generated_logits(engine, prefixes, 1)[1])


def load_reference(folder, device="cpu", dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    return model.to(device)


@torch.inference_mode()
def reference_logits(model, tokens):
    return model(torch.tensor([tokens], device=model.device)).logits[0].float().cpu()


def assert_greedy_by_reference(model, prompt, answer):
    """Every token is the one that transformers would pick next, at the same log-probability."""
    logits = reference_logits(model, prompt + answer.tokens[:-1])[len(prompt) - 1 :]
    best = logits.log_softmax(dim=-1).max(dim=-1)
    assert answer.tokens == best.indices.tolist()
    assert answer.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)


def random_prompts(lengths, vocab_size=256, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(vocab_size, (n,), generator=generator).tolist() for n in lengths]

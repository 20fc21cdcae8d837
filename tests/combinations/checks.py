"""What must hold of a draw's outcome. Each check yields its faults, so that one log has all."""

import re

import numpy as np
import torch

from tests.combinations.draws import MIXTURES
from tests.combinations.models import CONTEXT, ids_of
from tests.combinations.runs import started
from tests.combinations.traffic import PATTERN, ROUNDS, TURNS, score, send
from tests.support.numerics import relative_error
from tests.support.tiny_tokenizers import EOS
from tokenmill.text.tokenizer import Tokenizer

EXACT_LOGPROBS = 1e-3
# Relative errors of logits, against float32 on the decoded weights. The *gap* is the plain run's.
BFLOAT16_ERROR, GAPS, WIDEST_GAP = 0.03, 1.3, 0.25
WORST_PLACES = 2.5  # one place's error, in those of the plain run's worst


def idle_features(draw, outcome, device):
    """A feature leaves its traces if it was drawn, and only then."""
    info, stats, seen = outcome.info, outcome.stats, outcome.seen
    first, whole_experts = seen[0], draw.ranks in ("expert", "attention_dp")
    has_graphs = draw.graphs and not (draw.ranks and device == "cuda")  # two ranks on one card
    stored = draw.dtype if draw.format == "plain" else draw.format.partition("_")[0]
    traces = {
        f"weights in {stored}": (True, info.weight_format == stored),
        f"activations in {draw.dtype}": (True, info.dtype == draw.dtype),
        "an FP8 cache": (draw.fp8_kv, info.kv_cache_format == "fp8"),
        "reused tokens": (draw.reuse, stats.prompt_tokens_hit),
        "preemptions": (draw.preemption, stats.preemptions),
        "accepted drafts": (draw.drafts, stats.accepted_tokens),
        "rejected drafts": (draw.drafts, stats.draft_tokens - stats.accepted_tokens),
        "encoded pictures": (draw.images, sum(each["pictures"] for each in seen)),
        "expanded chunks": (draw.expanded, first["expanded chunks"]),
        "steps on a second rank": (draw.ranks, seen[1:] and seen[1]["steps"]),
        "split layers": (draw.ranks in ("tensor", "expert"), first["sharers"] > 1),
        "moved experts": (draw.balancing, all(each["moves"] for each in seen)),
        "graphs": (has_graphs, first["graphs"]),
        "whole steps of drafts in one graph": (
            has_graphs and draw.drafts and not first["peers"],
            first["whole steps"],
        ),
        "pages that were never freed": (False, stats.total_pages - stats.free_pages),
    }
    if draw.family in MIXTURES:
        traces["whole experts"] = whole_experts, first["whole experts"]
    if draw.chunk < CONTEXT:
        traces["prompts in chunks"] = True, first["cut prompts"]
    for name, (wanted, found) in traces.items():
        if bool(wanted) != bool(found):
            yield f"{'expected' if wanted else 'did not expect'} {name}"


def broken_rules(folder, requests, answers):
    tokenizer = Tokenizer(folder, trust_remote_code=False).hf
    for request, answer in zip(requests, answers, strict=True):
        if request.has_grammar:
            text = tokenizer.decode(answer.tokens[:-1])
            if not (re.fullmatch(PATTERN, text) and answer.tokens[-1] == EOS):
                yield f"{request.title}: {text!r} and token {answer.tokens[-1]} break the grammar"
        elif (len(answer.tokens), answer.finish_reason) != (request.max_tokens, "length"):
            yield f"{request.title}: ended by {answer.finish_reason} at {len(answer.tokens)} tokens"


class Comparison:
    """With plain runs on the CPU, which are fed the tokens that the draw gave."""

    def __init__(self, draw, folder, waves, answers):
        self._draw, self._folder, self._answers = draw, folder, answers
        self._requests = [request for wave in waves for request in wave]
        self._sampled_ids = Tokenizer(folder, trust_remote_code=False).size
        with started(draw.unrounded(), folder, "cpu") as (engine, _):
            self._wanted = self._plain = self._score(engine)
            self._plain_answers = send(engine, [self._requests]) if draw.is_exact else None
        if not draw.is_exact:
            with started(draw.plain(), folder, "cpu") as (engine, _):
                self._plain = self._score(engine)
        self._shown = [n for n, each in enumerate(self._requests) if each.shows_logits]
        scores = {n: torch.tensor(np.stack(answers[n].scores)) for n in self._shown}
        self._logprobs = {n: each[:, 0] for n, each in scores.items()}
        self._got = {n: each[:, 1:] for n, each in scores.items()}
        self.error, self.gap = (self._error_of(each) for each in (self._got, self._plain))
        pairs = list(zip(self._plain, self._wanted, strict=True))
        self._worst_place = max(_by_place(*pair).max().item() for pair in pairs)
        self._near_tie = 2 * max((plain - wanted).abs().max().item() for plain, wanted in pairs)

    def differences(self):
        yield from self._exact_faults() if self._draw.is_exact else self._rounded_faults()
        for n, request in enumerate(self._requests):
            tokens = torch.tensor(self._answers[n].tokens)[:, None]
            if n in self._shown:
                own = self._got[n].log_softmax(dim=1).gather(1, tokens)[:, 0]
                off = (own - self._logprobs[n]).abs()
                yield from self._beyond(n, off, EXACT_LOGPROBS, "log-probabilities of its logits")
            if not request.sampling:
                behind = self._behind_best(n, self._wanted[n])
                yield from self._beyond(n, behind, self._near_tie + 1e-4, "tokens behind the best")
                if n in self._shown:
                    behind = self._behind_best(n, self._got[n])
                    yield from self._beyond(n, behind, 0, "tokens behind their own logits' best")

    def describe(self):
        lines = [f"error {self.error:.4g}, gap {self.gap:.4g}"]
        for n, (request, answer) in enumerate(zip(self._requests, self._answers, strict=True)):
            lines += [
                f"{request.title}: {len(request.prompt)} tokens in, {answer.num_cached} cached",
                f"  tokens {answer.tokens}, after drafts at {answer.drafted}",
                f"  plain run's errors {_brief(_by_place(self._plain[n], self._wanted[n]))}",
            ]
            if n in self._shown:
                lines += [
                    f"  this run's errors  {_brief(_by_place(self._got[n], self._wanted[n]))}"
                ]
        return lines

    def _exact_faults(self):
        for n, plain in enumerate(self._plain_answers):
            if plain.tokens != self._answers[n].tokens:
                yield f"{self._requests[n].title}: the plain run gives {plain.tokens}"
        for n in self._shown:
            off = (self._got[n].log_softmax(dim=1) - self._wanted[n].log_softmax(dim=1)).abs()
            yield from self._beyond(n, off.amax(dim=1), EXACT_LOGPROBS, "log-probabilities off")

    def _rounded_faults(self):
        has_fp8 = self._draw.fp8_activations or self._draw.fp8_kv
        most = GAPS * self.gap if has_fp8 else BFLOAT16_ERROR
        if not self.error <= most:
            yield f"the logits' error is {self.error:.4f}, and may be {most:.4f}"
        if not EXACT_LOGPROBS < self.gap < WIDEST_GAP:
            yield f"the plain run's own error is {self.gap:.4f}"
        for n in self._shown:
            errors = _by_place(self._got[n], self._wanted[n])
            yield from self._beyond(n, errors, WORST_PLACES * self._worst_place, "errors")

    def _beyond(self, n, values, most, what):
        if places := (~(values <= most)).nonzero()[:, 0].tolist():  # NaN too
            title = self._requests[n].title
            yield f"{title}: {what} by {_brief(values[places])} at {places}; at most {most:.3g}"

    def _behind_best(self, n, logits):
        """How far each token's logit is below the best that its place allows."""
        tokens = torch.tensor(self._answers[n].tokens)[:, None]
        allowed = [list(range(self._sampled_ids))] * len(tokens)
        if self._requests[n].has_grammar:
            allowed = [ids_of(self._folder, each) for each in TURNS] * ROUNDS + [[EOS]] * len(
                tokens
            )
        best = torch.stack([row[ids].max() for row, ids in zip(logits, allowed, strict=False)])
        return best - logits.gather(1, tokens)[:, 0]

    def _score(self, engine):
        pairs = zip(self._requests, self._answers, strict=True)
        return [score(engine, request, answer.tokens) for request, answer in pairs]

    def _error_of(self, logits):
        got, wanted = (torch.cat([each[n] for n in self._shown]) for each in (logits, self._wanted))
        return relative_error(got, wanted)


def _by_place(got, wanted):
    """In the mean size of a place's logits, as those of one place may all be small."""
    return (got - wanted).norm(dim=1) / wanted.norm(dim=1).mean()


def _brief(values):
    return " ".join(f"{each:.2g}" for each in values.tolist())

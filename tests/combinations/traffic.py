"""The requests of a draw, and sending them."""

import random
from dataclasses import dataclass, field
from itertools import chain

import torch

from tests.combinations.models import CONTEXT, LIKELY, ids_of
from tests.engine.test_constraints import matching
from tests.support.engines import Illustrated, submit
from tests.support.seeing import PLAIN_IDS, Illustrator
from tests.support.vision import random_image

# The characters that each place allows, in turn. Some of the likely ones are never allowed.
TURNS, ROUNDS = ("ab0X", "b12Y"), 7
PATTERN = "(" + "".join(f"[{each}]" for each in TURNS) + f"){{{ROUNDS}}}"
_MOST_STEPS = 5000


@dataclass
class Request:
    title: str
    prompt: list
    max_tokens: int
    sampling: dict = field(default_factory=dict)  # empty for greedy
    has_grammar: bool = False
    shows_logits: bool = True

    def followed_by(self, tokens):
        return Illustrated([*self.prompt, *tokens], getattr(self.prompt, "media", None))


@dataclass
class Answer:
    title: str
    tokens: list = field(default_factory=list)
    scores: list = field(default_factory=list)  # for each token: its log-probability, then logits
    num_cached: int = 0
    finish_reason: str | None = None
    drafted: list = field(default_factory=list)  # the places that follow a draft that stood


def waves_of(draw, folder):
    """The first leaves pages to reuse, and the second is a crowd.

    The third asks for tokens alone, as only then are drafting and accepting one graph.
    """
    chance, likely = random.Random(str(draw)), ids_of(folder, LIKELY)

    def text(length):
        others = chance.sample(range(3, PLAIN_IDS), len(likely))
        return chance.choices(likely + others, k=length)

    opening, ending = text(32), text(3)
    middles = [text(9), text(14)]
    join = Illustrator(folder) if draw.images else lambda parts: [*chain(*parts)]
    if draw.images:  # of one size, so that their prompts differ in nothing but pixels
        size = (140, 112) if draw.family == "qwen2_5_vl" else (60, 30)
        middles = [random_image(*size, seed) for seed in range(2)]
    first, second = (join([opening[:10], each, opening[10:20]]) for each in middles)
    long = opening + text(CONTEXT - 32 - 22)
    seeded = {"temperature": 1, "top_k": 4, "seed": 5}  # breaks loops that no draft would guess
    shown = [
        Request("first middle again", first, 24),
        Request("one token", text(1), 30),
        Request("seeded and penalized", text(5), 40, seeded | {"frequency_penalty": 0.5}),
        Request("second middle", second, 16, has_grammar=draw.grammar),
        Request("whole pages", opening, 25),
        Request("whole pages again", opening, 16, has_grammar=draw.grammar),
        Request("penalized", text(3), 28, {"frequency_penalty": 0.2}),
        Request("up to the context's end", long, 22),
        Request("first middle, longer", join([opening[:10], middles[0], opening[10:], ending]), 9),
        Request("seeded, short", text(2), 16, seeded, has_grammar=draw.grammar),
    ]
    unshown = [
        Request("tokens alone", text(4), 24, shows_logits=False),
        Request("second middle, tokens alone", second, 20, shows_logits=False),
        Request("whole pages, tokens alone", opening + ending, 20, shows_logits=False),
        Request("seeded, tokens alone", text(2), 50, seeded, shows_logits=False),
    ]
    return [[Request("first middle", first, 2)], shown, unshown]


def send(engine, waves, *, by_priority=False):
    """One request arrives in each step. Works on an engine, and on a leader of several."""
    answers = {}
    for wave in waves:
        waiting = list(wave)
        for _ in range(_MOST_STEPS):
            if waiting:
                priority = len(waiting) % 3 * by_priority
                request = waiting.pop(0)
                answers[_submit(engine, request, priority)] = Answer(request.title)
            reports = engine.step()
            for report in reports if isinstance(reports, list) else [reports]:
                _note(report, answers)
            if not (waiting or engine.has_work):
                break
        assert not engine.has_work, f"no end after {_MOST_STEPS} steps: {engine.stats()}"
    return list(answers.values())


def score(engine, request, tokens):
    """[tokens, vocabulary]: the logits before each of these, all from one step."""
    submit(engine, request.followed_by(tokens[:-1]), 1, prompt_logprobs=0)
    rows = []
    while engine.has_work:
        report = engine.step()
        rows += [each.logprobs.values for each in report.prompt_logprobs]
        rows += [report.logprobs.values] if report.tokens else []
    return torch.cat([torch.tensor(each) for each in rows])[-len(tokens) :, 1:]


def _submit(engine, request, priority):
    options = request.sampling | (matching(PATTERN) if request.has_grammar else {})
    options["logprobs"] = 0 if request.shows_logits else None
    return submit(engine, request.prompt, request.max_tokens, priority=priority, **options)


def _note(report, answers):
    assert not report.failures, report.failures
    for new in report.tokens:
        answer = answers[new.sequence_id]
        assert new.token >= 0, f"{answer.title}: the logits after {answer.tokens} hold no number"
        if new.is_extra:
            answer.drafted.append(len(answer.tokens))
        answer.tokens.append(new.token)
        answer.num_cached, answer.finish_reason = new.num_cached, new.finish_reason
        if report.logprobs is not None:
            answer.scores.append(report.logprobs.values[new.index].copy())

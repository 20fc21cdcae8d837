"""Starting the engine that a draw describes, and watching what it does."""

import random
import socket
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import pytest
import torch

from tests.combinations.models import CONTEXT
from tests.combinations.traffic import send
from tests.engine.test_constraints import wait_until_compiled
from tests.support.drafts import GraphsByHand
from tests.support.latent import force_form
from tests.support.mixtures import RESTLESS, move_at_random, moves
from tests.support.ranks import on_ranks
from tests.support.tiny_tokenizers import EOS
from tokenmill.checkpoint.config import load_config
from tokenmill.config.settings import Settings
from tokenmill.engine.core import Engine
from tokenmill.engine.info import EngineInfo
from tokenmill.engine.ranks.lockstep import follow, lead
from tokenmill.kernels.logprobs import top_logprobs
from tokenmill.runner import runner, startup
from tokenmill.runner.drafting import runner as drafting_runner
from tokenmill.runner.graphs import StepGraphs
from tokenmill.runner.results import Stopwatch
from tokenmill.scheduler.geometry import lookahead_of
from tokenmill.scheduler.news import SchedulerStats
from tokenmill.text.grammar import Grammars
from tokenmill.text.tokenizer import Tokenizer

DEPTH = 3


@dataclass
class Outcome:
    answers: list
    info: EngineInfo
    stats: SchedulerStats
    seen: list  # for each rank, how often things happened


def settings_of(draw, folder, device):
    settings = {
        "device": device,
        "dtype": draw.dtype,
        "quantization": draw.format if draw.format in ("fp8", "nvfp4") else None,
        "quantize_activations": draw.fp8_activations,
        "kv_cache_dtype": "fp8" if draw.fp8_kv else "model",
        "max_num_batched_tokens": draw.chunk,
        "max_num_seqs": 8,
        "block_size": draw.page,
        "enable_prefix_caching": draw.reuse,
        "tensor_parallel_size": 2 if draw.ranks else 1,
        "enable_expert_parallel": draw.ranks == "expert",
        "enable_attention_dp": draw.ranks == "attention_dp",
        "eplb_config": RESTLESS if draw.balancing else None,
        "enforce_eager": not draw.graphs,
        "async_scheduling": draw.overlap,
        "max_model_len": CONTEXT,
        "kv_cache_memory_bytes": 16 << 20,
        "encoder_cache_bytes": 1 << 20,
    }
    if draw.preemption:  # room for one whole context
        settings["kv_cache_max_tokens"] = CONTEXT + lookahead_of(DEPTH if draw.drafts else 0)
    if draw.drafts:
        depth = {"num_speculative_tokens": DEPTH, "adaptive_depth": draw.adaptive}
        head = {"model": str(folder / "head")} if draw.drafts == "eagle3" else {}
        settings["speculative_config"] = {"method": draw.drafts} | depth | head
    return settings


def run(draw, folder, waves, device):
    if not draw.ranks:
        with started(draw, folder, device) as (engine, seen):
            return _serve(engine, draw, waves, seen)
    with ExitStack() as stack:
        ends = [stack.enter_context(each) for each in socket.socketpair()]
        outcome, seen = on_ranks(2, _be_rank, draw, folder, waves, device, ends, device=device)
    outcome.seen.append(seen)
    return outcome


@contextmanager
def started(draw, folder, device):
    """On one rank."""
    parts, vocabulary = _parts_of(draw, folder, device)
    with _watching(draw, device) as seen, closing(Engine(*parts, **vocabulary)) as engine:
        yield engine, seen


def _be_rank(ranks, draw, folder, waves, device, ends):
    parts, vocabulary = _parts_of(draw, folder, device)
    if draw.balancing:
        move_at_random(ranks)
    with _watching(draw, device) as seen:
        if ranks.index:
            follow(*parts, ranks, ends[1], **vocabulary)
            return seen + Counter(moves=len(moves))
        with closing(lead(*parts, ranks, ends[:1], **vocabulary)) as leader:
            return _serve(leader, draw, waves, seen)


def _serve(engine, draw, waves, seen):
    answers = send(engine, waves, by_priority=draw.preemption)
    return Outcome(answers, engine.info, engine.stats(), [seen + Counter(moves=len(moves))])


def _parts_of(draw, folder, device):
    config = load_config(folder, overrides=None, trust_remote_code=False)
    tokenizer = Tokenizer(folder, trust_remote_code=False)
    grammars = Grammars(tokenizer, frozenset({EOS}), tokenizer.size)
    vocabulary = {"vocab_size": tokenizer.size, "grammars": grammars}
    return (folder, config, Settings(**settings_of(draw, folder, device))), vocabulary


@contextmanager
def _watching(draw, device):
    seen = Counter()

    def after(owner, name, note):
        original = getattr(owner, name)

        def noting(*args):
            result = original(*args)
            note(result, *args)
            return result

        patch.setattr(owner, name, noting)

    def note_runner(made, *_):
        if draw.graphs and device == "cpu":
            made.capture(made.graph_shapes(draw.chunk))
        seen["whole experts"] = int(made.team.balancer is not None)
        seen["sharers"] = made.team.sharers.count
        seen["peers"] = made.team.peers.count - 1

    def note_step(_, __, step):
        seen["steps"] += 1
        seen["cut prompts"] += sum(not span.samples for span in step.spans)
        seen["pictures"] += len(step.encodings)

    def note_shape(_, __, arranged, *rest):
        seen["expanded chunks"] += len(arranged.expanded)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "top_logprobs", _with_logits)
        if device == "cpu":
            patch.setattr(runner, "StepGraphs", GraphsByHand)
        if draw.adaptive:  # depths then vary, and alike in every run
            clock = random.Random(0)
            patch.setattr(Stopwatch, "seconds", lambda _: clock.uniform(0.009, 0.011))
        if draw.expanded:
            force_form(patch, "both")
        after(
            Engine, "add", lambda _, engine, spec: wait_until_compiled(engine)
        )  # for a fixed order
        after(startup._Loaded, "runner", note_runner)
        after(runner.Runner, "_compute", note_step)
        after(runner.Runner, "_run", note_shape)
        after(StepGraphs, "pad", lambda shape, *_: seen.update(graphs=shape is not None))
        after(
            drafting_runner.DraftingRunner, "_replay_whole", lambda *_: seen.update(["whole steps"])
        )
        yield seen


def _with_logits(logits, tokens, count):
    """In place of the likeliest tokens' scores, so that they reach rank 0 from anywhere."""
    ids, values, ranks = top_logprobs(logits, tokens, count)
    return ids, torch.cat([values[:, :1], logits.float()], dim=1), ranks

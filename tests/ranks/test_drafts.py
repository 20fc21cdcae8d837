"""Speculative decoding on several ranks."""

import pytest
import torch

from tests.ranks.test_lockstep import CRAMPED, MODES, be_busy, cut_logits_small
from tests.support.drafts import GraphsByHand, pinned, start_drafting, write_head
from tests.support.engines import generate, random_prompts, start_engine
from tests.support.marks import slow
from tests.support.mixtures import write_mixture
from tests.support.ranks import on_engine
from tests.support.tiny_llm import answer, greedy, open_llm, write_tiny_chat_model
from tests.support.tiny_models import write_tiny_model
from tokenmill.runner import runner
from tokenmill.runner.drafting.runner import DraftingRunner


@MODES
@pytest.mark.parametrize("method", [slow("ngram"), "eagle3"])
def test_busy_traffic_gets_the_answers_of_one_rank_without_drafts(own_requests, method, tmp_path):
    folder = write_mixture(tmp_path, "qwen2_moe")
    head = {"model": write_head(tmp_path / "head")} if method == "eagle3" else {}
    with start_engine(folder, **CRAMPED) as engine:
        want, _, _ = be_busy(engine)

    settings = {"enable_attention_dp": own_requests, "speculative_config": pinned(**head)}
    answers, _, stats = on_engine(2, folder, be_busy, set_up=cut_logits_small, **CRAMPED | settings)

    assert [each.tokens for each in answers] == [each.tokens for each in want]
    assert stats.draft_tokens > 100 and stats.free_pages == stats.total_pages


def take_the_path_of_graphs(_):
    runner.StepGraphs, build = GraphsByHand, DraftingRunner.__init__

    def build_and_capture(self, *parts):
        build(self, *parts)
        with torch.inference_mode():
            self.capture(self.graph_shapes(64))

    DraftingRunner.__init__ = build_and_capture


def sample_few_kinds(engine):
    answers = generate(engine, random_prompts([3, 20, 9], 6), 40, temperature=2.0, logprobs=None)
    return answers, engine.stats().accepted_tokens


@pytest.mark.parametrize(
    "method, ranks",
    [("ngram", 2), ("eagle3", 2), slow("eagle3", 4)],
)
def test_a_split_head_drafts_alike_in_steps_of_one_graph(tmp_path, method, ranks):
    folder = write_tiny_model(tmp_path, vocab_size=6)
    head = {"model": write_head(tmp_path / "head", 6, 4)} if method == "eagle3" else {}
    with start_drafting(folder, speculation=pinned(**head)) as engine:
        want = sample_few_kinds(engine)
    settings = {"set_up": take_the_path_of_graphs, "speculative_config": pinned(**head)}
    assert on_engine(ranks, folder, sample_few_kinds, **settings) == want and want[1] > 5


@pytest.mark.slow
def test_other_processes_find_a_head_by_its_relative_path(tmp_path, monkeypatch):
    folder = write_tiny_chat_model(tmp_path / "model")
    write_head(tmp_path / "head", 384)
    with open_llm(folder) as llm:
        want = answer(llm, "hello", greedy())
    monkeypatch.chdir(tmp_path)
    with open_llm(folder, tensor_parallel_size=2, speculative_config={"model": "head"}) as llm:
        assert answer(llm, "hello", greedy()) == want

"""The scorer, and the comparison of two models, against transformers."""

import weakref

import pytest
import torch

from tests.support.engines import load_reference, reference_logits
from tests.support.tiny_models import write_tiny_model
from tokenmill.config.settings import Settings
from tokenmill.tools.comparison import Baseline
from tokenmill.tools.corpus import Sample
from tokenmill.tools.logits import open_scorer

SOME_WINDOWS = {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 11}


def random_ids(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(256, (length,), generator=generator).tolist() for length in lengths]


def test_each_sequence_gets_the_logits_of_transformers(tmp_path, device):
    folder = write_tiny_model(tmp_path, "qwen3", num_hidden_layers=3, **SOME_WINDOWS)
    reference = load_reference(folder)
    with open_scorer(folder, Settings(device=device, dtype="float32"), 70) as scorer:
        for ids in random_ids(70, 1, 33):
            want = reference_logits(reference, ids)
            torch.testing.assert_close(scorer.logits(ids).cpu(), want, atol=1e-3, rtol=0)


def test_a_closed_scorer_holds_no_weights(tmp_path):
    with open_scorer(write_tiny_model(tmp_path), Settings(device="cpu"), 3) as scorer:
        baseline = Baseline(scorer, Sample("three ids", [(1, 2, 3)]))
        layer = weakref.ref(scorer.model.layers[0].mlp.down_proj.weight)
    assert baseline and layer() is None


def test_a_comparison_gives_the_textbook_figures(tmp_path):
    original = write_tiny_model(tmp_path / "original")
    other = write_tiny_model(tmp_path / "other", rms_norm_eps=0.02)
    sequences, settings = random_ids(200, 2, 31), Settings(device="cpu", dtype="float32")
    with open_scorer(original, settings, 200) as scorer:
        baseline = Baseline(scorer, Sample("random ids", sequences))
    with open_scorer(other, settings, 200) as scorer:
        got = baseline.compare(scorer, "the other")

    following = torch.tensor([token for ids in sequences for token in ids[1:]])
    p, q = (
        torch.distributions.Categorical(
            logits=torch.cat([reference_logits(model, ids)[:-1] for ids in sequences])
        )
        for model in map(load_reference, (original, other))
    )
    want = [
        (-p.log_prob(following).mean()).exp().item(),
        (-q.log_prob(following).mean()).exp().item(),
        torch.distributions.kl_divergence(p, q).mean().item(),
        (p.mode == q.mode).float().mean().item(),
    ]
    assert list(vars(got).values()) == pytest.approx(want, rel=1e-4)
    assert 0.1 < got.top1_agreement < 0.9

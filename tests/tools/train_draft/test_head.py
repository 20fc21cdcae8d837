"""The unrolled head and its loss, against one that drafts row by row."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig

from tests.support.draft_head import NaiveHead, streams_and_logits
from tests.support.engines import load_reference, random_prompts
from tests.support.tiny_models import write_tiny_model
from tokenmill.config.settings import Settings
from tokenmill.tools.logits import open_scorer
from tokenmill.tools.train_draft import loss, pack, trainer
from tokenmill.tools.train_draft.acceptance import Acceptance, Request, decode, repeated_share
from tokenmill.tools.train_draft.examples import Example
from tokenmill.tools.train_draft.schedule import Step, plan_steps
from tokenmill.tools.train_draft.shape import HeadShape, choose_taps
from tokenmill.tools.train_draft.teacher import Teacher, choose_vocabulary

STEPS = 4
VOCABULARY = torch.arange(256)[torch.arange(256) % 3 > 0]
ANSWERS = {17: [range(3, 9), range(11, 17)], 3: [range(1, 3)], 9: [range(1, 9)]}  # by length
EXAMPLES = [
    Example(np.array(ids[:1]), np.array(ids), tuple(ANSWERS[len(ids)]))
    for ids in random_prompts(list(ANSWERS))
]


def naive_loss(head, reference, shape):
    total = 0
    for example in EXAMPLES:
        ids = example.ids.tolist()
        streams, logits = streams_and_logits(reference, ids, shape.tapped_outputs)
        features, entries = head.read(streams, ids)
        for answer in example.answers:
            for first in answer[:-1]:  # the last token that the target has chosen
                g, cache = features[first - 1], entries[: first - 1]
                for step, position in enumerate(range(first, answer.stop - 1)[:STEPS]):
                    g, drafted = head.step(g, ids[position], cache)
                    if logits[position].argmax() in VOCABULARY:
                        wanted = logits[position, VOCABULARY].softmax(dim=0)
                        total += 0.8**step * F.cross_entropy(drafted, wanted)
    return total / (5 + 5 + 1 + 7)


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_loss_and_gradients_are_those_of_drafting_row_by_row(tmp_path, monkeypatch, device, family):
    monkeypatch.setattr(pack, "BLOCK_DRAFTS", 4)
    monkeypatch.setattr(trainer, "PACK_TOKENS", 20)
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", 3 * STEPS * len(VOCABULARY))
    folder = write_tiny_model(tmp_path, family, num_hidden_layers=3)
    reference = load_reference(folder)
    shape = replace(HeadShape.for_target(reference.config, len(VOCABULARY)), rope_theta=50.0)
    settings = Settings(device=device, dtype="float32")
    with open_scorer(folder, settings, 20) as scorer, torch.inference_mode(False):
        learner = trainer.Trainer(Teacher(scorer, shape, VOCABULARY), shape, STEPS)
        learner.start(EXAMPLES)
        torch.manual_seed(0)
        for weight in learner.head.parameters():
            weight.data *= 1.5 + 0.3 * torch.randn_like(weight)  # so that no two norms are alike
        got = learner.find_gradients(Step(EXAMPLES, 0, 1), will_recur=False)
        published = learner.head.published()
        tensors = {name: each.cpu().clone().requires_grad_() for name, each in published.items()}

    embeddings = reference.get_input_embeddings().weight
    naive = NaiveHead(tensors, embeddings, head_size=16, rope_theta=50.0, eps=shape.norm_eps)
    want = naive_loss(naive, reference, shape)
    want.backward()
    tensors["fc.weight"].grad *= learner.head.stream_gains.cpu()
    assert torch.nn.utils.clip_grad_norm_(tensors.values(), 0.5) > 0.5
    assert got == pytest.approx(want.item(), rel=1e-4)
    for name, weight in learner.head.named_parameters():
        torch.testing.assert_close(weight.grad.cpu(), tensors[name].grad, atol=1e-6, rtol=1e-3)


def test_a_step_takes_its_accepted_run_and_one_token_more():
    first, second, third = (
        [mark == "x" for mark in row] for row in ("xxxxx.xx.xx", "xxxxxxx.xxx", "xxxxxxxxxx.")
    )
    # Steps begin at tokens 0 (3 accepted), 4 (3), 8 (0) and 9 (2, and the answer ends).
    assert decode([first, second, third]) == Request(tokens=11, steps=4)
    assert decode([[False] * 5, [True] * 5, [True] * 5]) == Request(5, 5)


def test_the_mean_is_over_requests_and_the_pooled_figure_over_steps():
    acceptance = Acceptance([Request(4, 1), Request(9, 9)], 0)
    assert (acceptance.mean, acceptance.pooled) == (2.5, 1.3)


def test_4_grams_count_as_repeated_only_within_an_answer():
    assert repeated_share([[1, 2] * 4, [1, 2, 1, 2], [7, 7]]) == 3 / 6
    assert repeated_share([[7, 7]]) == 0


def test_the_vocabulary_is_the_commonest_drafted_tokens_and_then_the_lowest():
    example = Example.answered(np.array([90] * 9), [80, 70, 50, 70, 60, 60, 70])
    shape = HeadShape.for_target(AutoConfig.for_model("llama", vocab_size=100), 2)
    assert choose_vocabulary([example], shape).tolist() == [60, 70]
    wider = replace(shape, draft_vocab_size=5)
    assert choose_vocabulary([example], wider).tolist() == [0, 1, 50, 60, 70]


def test_the_head_for_llama_8b_has_the_published_sizes():
    sizes = {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}
    shape = HeadShape.for_target(AutoConfig.for_model("llama", **sizes), 32000)
    attention = (4096 + 2 * 1024) * 8192 + 4096 * 4096
    assert shape.weights == 4096 * 12288 + attention + 3 * 4096 * 14336 + 32000 * 4096
    assert shape.tapped_outputs == (1, 15, 28)


@pytest.mark.parametrize("layers", range(1, 10))
def test_taps_are_layers_of_the_target_and_differ_where_they_can(layers):
    taps = choose_taps(layers)
    assert list(taps) == sorted(taps) and {*taps} <= {*range(layers)}
    assert len({*taps}) == min(3, layers)


def test_each_epoch_has_each_example_once_in_an_order_of_its_own():
    examples = [Example.answered(np.array([1]), [2] * (100 + index)) for index in range(90)]
    steps = plan_steps(examples, 2, 0.1)
    first, second = (
        [each for step in steps if step.epoch == epoch for each in step.examples]
        for epoch in (1, 2)
    )
    assert first != second and {*first} == {*second} == {*examples} and len(first + second) == 180
    rates = [step.learning_rate for step in steps]
    assert 0 < rates[-1] < rates[0] < 0.05 < 0.09 < max(rates) <= 0.1

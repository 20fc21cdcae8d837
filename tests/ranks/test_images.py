"""Vision models on several ranks, each of which has the whole tower."""

import pytest

from tests.support.engines import generate, start_engine
from tests.support.marks import slow
from tests.support.ranks import on_engine
from tests.support.seeing import Illustrator
from tests.support.vision import random_image, write_tiny_idefics3, write_tiny_qwen_vl


def answer(engine, folder):
    parts = [[[5, 6], random_image(170, 30 * n, n), [7]] for n in (1, 4, 7)] + [[[3, 4]]]
    return generate(engine, list(map(Illustrator(folder), parts)), 8)


@pytest.mark.parametrize("enable_attention_dp", [False, True])
@pytest.mark.parametrize("write", [write_tiny_qwen_vl, slow(write_tiny_idefics3)])
def test_two_ranks_see_as_one(tmp_path, write, enable_attention_dp, device):
    folder, settings = write(tmp_path), {"max_num_batched_tokens": 16}
    with start_engine(folder, device, enforce_eager=True, **settings) as engine:
        wanted = answer(engine, folder)
    answers = on_engine(
        2,
        folder,
        answer,
        folder,
        device=device,
        enable_attention_dp=enable_attention_dp,
        **settings,
    )
    for got, want in zip(answers, wanted, strict=True):
        assert got.tokens == want.tokens
        assert got.logprobs == pytest.approx(want.logprobs, abs=1e-3)

"""bfloat16 and float16 logits, with graphs and overlap on where there is a GPU."""

import os
from pathlib import Path

import pytest
import torch

from tests.support.engines import (
    generated_logits,
    load_reference,
    random_prompts,
    reference_logits,
    start_engine,
)
from tests.support.numerics import relative_error
from tests.support.smollm_slice import write_smollm_slice
from tests.support.tiny_models import write_tiny_model

WIDE = {"hidden_size": 512, "intermediate_size": 1024, "max_position_embeddings": 1024}
MODELS = {
    "head size 64": ("qwen2", {"head_dim": 64, "num_attention_heads": 14}),
    "head size 128": ("llama", {"head_dim": 128, "num_attention_heads": 8}),
    "head size 128, norms": ("qwen3", {"head_dim": 128, "num_attention_heads": 4}),
}
LENGTHS = [700, 1, 33, 260, *range(5, 45)]  # split decodes, and both sides of the cuBLAS handover


@pytest.fixture(scope="module", params=[*MODELS, "SmolLM2's first layers"])
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if request.param in MODELS:
        family, overrides = MODELS[request.param]
        return write_tiny_model(folder, family, **WIDE | overrides), random_prompts(LENGTHS)
    # A machine with no network can be given a slice that was written elsewhere.
    folder = Path(os.environ.get("TOKENMILL_TEST_SMOLLM_SLICE") or write_smollm_slice(folder))
    return folder, random_prompts(LENGTHS, vocab_size=4096)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_as_close_to_float32_as_transformers_is(case, dtype, record_property):
    folder, prompts = case
    exact = load_reference(folder, "cuda")
    rounded = load_reference(folder, "cuda", getattr(torch, dtype))
    settings = {"max_num_seqs": 64, "max_num_batched_tokens": 256, "block_size": 32}
    with start_engine(folder, "cuda", dtype=dtype, **settings) as engine:
        answers, logits = generated_logits(engine, prompts, 12)

    def by(model):
        pairs = zip(prompts, answers, strict=True)
        return [reference_logits(model, p + a.tokens[:-1])[len(p) - 1 :] for p, a in pairs]

    want, theirs = by(exact), by(rounded)
    our_error = relative_error(torch.cat(logits), torch.cat(want))
    their_error = relative_error(torch.cat(theirs), torch.cat(want))
    record_property("errors", (our_error, their_error))
    assert our_error < 1.2 * their_error
    assert max(map(relative_error, logits, want)) < 0.03
    assert max(map(relative_error, logits, theirs)) < 0.03


def test_greedy_tokens_part_only_at_near_ties(tmp_path, device):
    """T9: alone, among 31 others, in other chunks, and on a prefix hit."""
    folder = write_tiny_model(tmp_path)
    prompt, *others = random_prompts([50, *range(3, 34)])
    runs = []
    for chunk, batches in [
        (128, [[prompt], [prompt]]),
        (128, [[prompt, *others]]),
        (7, [[prompt]]),
    ]:
        with start_engine(folder, device, dtype="bfloat16", max_num_batched_tokens=chunk) as engine:
            for batch in batches:
                answers, logits = generated_logits(engine, batch, 24)
                runs.append((answers[0], logits[0]))

    assert runs[1][0].num_cached == 48
    reference = load_reference(folder)
    for answer, logits in runs:
        want = reference_logits(reference, prompt + answer.tokens[:-1])[len(prompt) - 1 :]
        assert relative_error(logits, want) < 0.03
        # Each token is the best, or within a few bfloat16 steps of it.
        behind = want.amax(dim=1) - want[range(24), answer.tokens]
        assert (behind <= 4 * 2**-7 * want.amax(dim=1)).all()

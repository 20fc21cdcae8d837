"""A real mixture of experts. It takes 5 GB in float32, so one copy is held at a time."""

import subprocess
import sys

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.engines import generate, load_reference, start_engine
from tests.support.tiny_models import GRANITE
from tokenmill.checkpoint.hub import locate

pytestmark = pytest.mark.slow

QUESTIONS = [
    "What is the capital of Norway?",
    "Write a Python function that reverses a string.",
    "Explain in two sentences why the sky is blue.",
]
NEW_TOKENS = 32


@pytest.fixture(scope="module")
def folder():
    return locate(GRANITE, revision=None, weights=True)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def exchanges(folder, tokenizer):
    """Prompts, and transformers' greedy answers."""
    reference, found = load_reference(folder), []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
        ids = reference.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)
        found.append((prompt, ids[0, len(prompt) :].tolist()))
    return found


def test_greedy_tokens(folder, tokenizer, exchanges, device):
    prompts, wanted = map(list, zip(*exchanges, strict=True))
    with start_engine(folder, device, max_model_len=256, kv_cache_max_tokens=1024) as engine:
        answers = generate(engine, prompts, NEW_TOKENS, eos_ids=[tokenizer.eos_token_id])
    assert [answer.tokens for answer in answers] == wanted


def test_chat(tokenizer, exchanges):
    flags = f"--device cpu --dtype float32 --temperature 0 --max-tokens {NEW_TOKENS}"
    command = [sys.executable, "-m", "tokenmill", "chat", GRANITE, *flags.split()]

    result = subprocess.run(command, input=QUESTIONS[0], capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert "Oslo" in result.stdout
    assert result.stdout.strip() == tokenizer.decode(exchanges[0][1], skip_special_tokens=True)

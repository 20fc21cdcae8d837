"""A tiny random model with a tokenizer, behind the public interface."""

import threading
from contextlib import contextmanager

from tests.support.tiny_models import write_tiny_model
from tests.support.tiny_tokenizers import write_sentencepiece
from tokenmill import LLM, SamplingParams
from tokenmill.engine.core import Engine

VOCAB_SIZE = 384  # wider than the tokenizer
MAX_MODEL_LEN = 128
PATIENCE_S = 60  # turns a hang into a failure


def write_tiny_chat_model(folder, **config_overrides):
    return write_sentencepiece(write_tiny_model(folder, vocab_size=VOCAB_SIZE, **config_overrides))


def open_llm(folder, **settings):
    defaults = {"device": "cpu", "max_model_len": MAX_MODEL_LEN, "kv_cache_memory_bytes": 2**22}
    return LLM(folder, **defaults | settings)


def greedy(**params):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True} | params)


def answer(llm, prompt, params):
    return llm.generate(prompt, params)[0].outputs[0]


def is_idle(llm):
    stats = llm._frontend.stats()
    return stats.running == stats.waiting == 0 and stats.free_pages == stats.total_pages


@contextmanager
def stepping_by_hand(llm, monkeypatch):
    """Gives a function that lets the engine take so many more steps. It runs free afterwards."""
    # An earlier request that stopped has left a step in flight, which would use up a permit.
    thread = llm._frontend._thread
    while thread._call(lambda: thread._engine.has_work):
        pass
    permits = threading.Semaphore(0)
    step = Engine.step

    def step_when_allowed(engine):
        assert permits.acquire(timeout=PATIENCE_S)
        return step(engine)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", step_when_allowed)
        try:
            yield permits.release
        finally:
            permits.release(1000)

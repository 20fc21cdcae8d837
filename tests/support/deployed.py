"""Small models of any architecture, and engines that AutoDeploy builds for them."""

from functools import partial

from benchmarks.architectures import tiny_config, write_model
from tests.support.engines import (
    assert_greedy_by_reference,
    generate,
    load_reference,
    random_prompts,
    start_engine,
)

AUTODEPLOY = {"model_impl": "autodeploy"}
PROMPTS = random_prompts([1, 37, 12], 250)  # of other lengths than the one that is traced

start_deployed = partial(start_engine, **AUTODEPLOY, max_num_batched_tokens=19, max_num_seqs=8)


def write_architecture(folder, model_type, **changes):
    return write_model(tiny_config(model_type, 2, **changes), folder)


def answer_all(engine):
    return generate(engine, PROMPTS, 5)


def assert_as_transformers(folder, answers):
    reference = load_reference(folder)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        assert_greedy_by_reference(reference, prompt, answer)

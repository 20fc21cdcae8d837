"""Split over real processes, a model still answers as transformers does."""

import pytest

from tests.support.deployed import (
    AUTODEPLOY,
    answer_all,
    assert_as_transformers,
    write_architecture,
)
from tests.support.marks import slow
from tests.support.mixtures import RESTLESS, move_at_random
from tests.support.ranks import on_engine
from tests.support.split import Pretended, build_on
from tokenmill.models.cost import ModelCost

MOVING = {"eplb_config": RESTLESS, "set_up": move_at_random}


@pytest.mark.parametrize(
    "model_type, settings",
    [
        *(slow(each, {}) for each in ("gpt2", "phi3", "gemma2", "gpt_neox", "gpt_oss", "mixtral")),
        slow("llama4_text", {}),
        slow("gpt_oss", {"enable_expert_parallel": True} | MOVING),
        slow("mixtral", {"enable_attention_dp": True} | MOVING),
        slow("llama4_text", {"enable_expert_parallel": True}),
    ],
    ids=lambda each: "-".join(each) if isinstance(each, dict) else each,
)
def test_two_ranks(tmp_path, model_type, settings):
    folder = write_architecture(tmp_path, model_type)
    answers = on_engine(2, folder, answer_all, max_model_len=64, **AUTODEPLOY, **settings)
    assert_as_transformers(folder, answers)


def test_each_of_two_ranks_holds_half_the_weights_and_half_the_cache(tmp_path):
    folder = write_architecture(tmp_path, "phi3")
    whole, half = (ModelCost.of(build_on(Pretended(0, n), folder, **AUTODEPLOY)) for n in (1, 2))
    assert whole.weight_bytes == 2 * half.weight_bytes
    assert whole.kv_bytes_per_token == 2 * half.kv_bytes_per_token

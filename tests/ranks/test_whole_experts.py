"""Expert parallelism and attention DP give one rank's output, also while experts move."""

import pytest
import torch

from tests.support import mixtures
from tests.support.checkpoints import WEIGHTS_ONLY, change_config, change_tensors, tensors_of
from tests.support.engines import drain, forbid_waiting, random_prompts, start_engine, submit
from tests.support.marks import slow
from tests.support.mixtures import (
    MIXTURE_FAMILIES,
    QUANTIZED_MIXTURES,
    RESTLESS,
    move_at_random,
    write_mixture,
)
from tests.support.ranks import on_engine
from tests.support.stored_modules import GROUP, gptq_module
from tests.support.tiny_models import GRANITE, write_tiny_model
from tokenmill.checkpoint.hub import locate
from tokenmill.layers import exchange
from tokenmill.layers.experts import Experts
from tokenmill.models.factory import FAMILIES

MODES = {"expert parallel": "enable_expert_parallel", "attention DP": "enable_attention_dp"}
# One is longer than a step, and they end at different times, which leaves ranks idle.
REQUESTS = list(zip(random_prompts([5, 150, 33, 1, 70]), [9, 4, 2, 7, 3], strict=True))


def answer(engine):
    ids = [submit(engine, prompt, most, prompt_logprobs=0) for prompt, most in REQUESTS]
    return drain(engine, ids)


def answer_and_list_moves(engine):
    remarks = [(each.gate_up_remark, each.down_remark) for each in sparse_layers(engine)]
    assert "decoded" not in str(remarks)
    return answer(engine), mixtures.moves, engine._runner.team.balancer._steps


def sparse_layers(engine):
    return [each for each in engine._runner.model.modules() if isinstance(each, Experts)]


def answer_alone(folder, device="cpu", **settings):
    with start_engine(folder, device, **settings) as engine:
        return answer(engine)


def assert_same(answers, want):
    for got, expected in zip(answers, want, strict=True):
        assert got.tokens == expected.tokens
        assert got.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        assert got.prompt_logprobs == pytest.approx(expected.prompt_logprobs, abs=1e-3)


def check_at_rest(folder, count, mode, device="cpu", **settings):
    got = on_engine(count, folder, answer, device=device, **{MODES[mode]: True}, **settings)
    assert_same(got, answer_alone(folder, device, **settings))


def check_moving(folder, count, mode, device="cpu", set_up=move_at_random, **settings):
    balancing = {MODES[mode]: True, "eplb_config": RESTLESS, "set_up": set_up}
    got, moves, steps = on_engine(
        count, folder, answer_and_list_moves, device=device, **balancing, **settings
    )
    assert moves == list(range(1, steps + 1))
    assert_same(got, answer_alone(folder, device, **settings))


def sweep(names, quick):
    """Each name with 2 and 4 ranks in both modes. Of those, CI runs one for each `quick` name."""
    ways = [
        (2, "attention DP"),
        (2, "expert parallel"),
        (4, "expert parallel"),
        (4, "attention DP"),
    ]
    return [
        pytest.param(name, *way, marks=() if name in quick and n == row % 4 else pytest.mark.slow)
        for row, name in enumerate(names)
        for n, way in enumerate(ways)
    ]


@pytest.mark.parametrize("family, count, mode", sweep(MIXTURE_FAMILIES, ["deepseek_v3"]))
def test_each_family(family, count, mode, tmp_path):
    check_at_rest(write_mixture(tmp_path, family), count, mode)


@pytest.mark.parametrize("name, count, mode", sweep(QUANTIZED_MIXTURES, ["modelopt-mixtral-fp8"]))
def test_each_producer(name, count, mode, checkpoints):
    check_at_rest(checkpoints / name, count, mode, **WEIGHTS_ONLY)


@pytest.mark.parametrize("family, count, mode", sweep(MIXTURE_FAMILIES, MIXTURE_FAMILIES))
def test_each_family_with_a_move_on_every_step(family, count, mode, tmp_path):
    check_moving(write_mixture(tmp_path, family), count, mode)


@pytest.mark.parametrize("quantization", ["fp8", "nvfp4"])
@pytest.mark.parametrize("family, count, mode", sweep(MIXTURE_FAMILIES, ["deepseek_v2"]))
def test_each_family_quantized_with_a_move_on_every_step(
    family, count, mode, quantization, tmp_path
):
    folder = write_mixture(tmp_path, family)
    check_moving(folder, count, mode, quantization=quantization, **WEIGHTS_ONLY)


@pytest.mark.parametrize("name, count, mode", sweep(QUANTIZED_MIXTURES, QUANTIZED_MIXTURES[:2]))
def test_each_producer_with_a_move_on_every_step(name, count, mode, checkpoints):
    """M6: their experts all have different scales."""
    check_moving(checkpoints / name, count, mode, **WEIGHTS_ONLY)


@pytest.mark.parametrize("name, count, mode", sweep(["mixtral"], ["mixtral"]))
def test_int4_experts_move_though_only_the_last_ranks_need_extras(
    name, count, mode, tmp_path, device
):
    """Expert 7 alone has zero points and orders of its own, so all must be laid out like it."""
    folder, changes = write_mixture(tmp_path, name, intermediate_size=64), {}
    torch.manual_seed(0)
    for order, (key, plain) in enumerate(tensors_of(folder).items()):
        if ".experts." in key:
            extras = {"zeros": True, "order": order} if ".experts.7." in key else {}
            tensors, _ = gptq_module(*plain.shape, **extras)
            changes |= {key: None} | {key.replace("weight", r): t for r, t in tensors.items()}
    change_tensors(folder, changes)
    gptq = {"quant_method": "gptq", "bits": 4, "format": "gptq_v2", "group_size": GROUP}
    change_config(folder, quantization_config=gptq | {"sym": False, "desc_act": True})

    check_moving(folder, count, mode, device)


def exchange_by_routing(ranks):
    """For any step of more than a few tokens, and in several rounds."""
    exchange.MAX_TOKENS = 40
    move_at_random(ranks)


@pytest.mark.parametrize(
    "family, count",
    [
        ("deepseek_v3", 4),
        slow("qwen2_moe", 2),
        slow("mixtral", 1),
    ],
)
def test_large_steps_of_attention_dp(family, count, tmp_path, device):
    folder = write_mixture(tmp_path, family)
    check_moving(folder, count, "attention DP", device, exchange_by_routing)


def test_random_weights_are_the_same_in_every_copy(tmp_path):
    check_moving(write_mixture(tmp_path, "mixtral"), 2, "attention DP", load_format="dummy")


def test_attention_dp_without_experts_on_ranks_that_divide_nothing(tmp_path):
    check_at_rest(write_tiny_model(tmp_path), 3, "attention DP")


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("family", sorted({*FAMILIES} - {*MIXTURE_FAMILIES}))
def test_attention_dp_of_each_dense_family(family, count, tmp_path):
    check_at_rest(write_tiny_model(tmp_path, family), count, "attention DP")


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("name", ["ct-qwen3-fp8-block", "modelopt-llama-nvfp4", "ct-llama-w4a16"])
def test_attention_dp_of_each_dense_format(name, count, checkpoints):
    check_at_rest(checkpoints / name, count, "attention DP", **WEIGHTS_ONLY)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("count", [2, 4])
def test_granite(count, mode):
    folder = locate(GRANITE, revision=None, weights=True)
    check_moving(folder, count, mode, max_model_len=256)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", QUANTIZED_MIXTURES)
def test_two_ranks_on_one_card_with_a_move_on_every_step(name, mode, checkpoints):
    check_moving(checkpoints / name, 2, mode, "cuda", max_model_len=256, **WEIGHTS_ONLY)


def answer_from_graphs(engine):
    """Nothing may compile, make the host wait, or leave its place in memory."""
    import triton

    layers = sparse_layers(engine)
    before = [each.data_ptr() for layer in layers for each in layer.in_slot(0)]
    compiled, replays, replay = [], [], torch.cuda.CUDAGraph.replay
    patch = pytest.MonkeyPatch()
    patch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k["repr"]))
    patch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    forbid_waiting(engine, patch)
    answers, moves, steps = answer_and_list_moves(engine)
    assert before == [each.data_ptr() for layer in layers for each in layer.in_slot(0)]
    assert (compiled, len(replays)) == ([], steps)
    return answers, moves


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype, use_async", [("float32", False), ("bfloat16", True)])
@pytest.mark.parametrize("name", QUANTIZED_MIXTURES)
def test_experts_move_over_nccl_under_graphs(name, dtype, use_async, mode, checkpoints):
    """M6, with activations quantized. On one rank no sum changes its order, so no bit may."""
    settings = {"device": "cuda", "dtype": dtype, "max_model_len": 256, MODES[mode]: True}
    folder, moving = checkpoints / name, RESTLESS | {"use_async": use_async}
    got, moves = on_engine(
        1, folder, answer_from_graphs, eplb_config=moving, set_up=move_at_random, **settings
    )
    resting = moving | {"layer_updates_per_iter": 0}
    assert len(moves) >= 2 and got == on_engine(1, folder, answer, eplb_config=resting, **settings)

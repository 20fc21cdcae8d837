"""Every kernel compiles for every generation of GPU and fits its shared memory (K7)."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch

import tokenmill.kernels
from tokenmill.kernels.fp8 import FP8
from tokenmill.kernels.fp8_matmul.scales import WeightScales
from tokenmill.kernels.hopper_matmul import streamed
from tokenmill.kernels.launch import cdiv, next_power_of_2
from tokenmill.kernels.small_matmul import choose_tiles, max_tokens

pytest.importorskip("triton")
from tests.support.kernel_compile import CARDS
from tests.support.sass import overwritten_operands, unset_descriptors

# The kernels that only some cards launch.
ONLY_ON = {
    "_quantize_kernel": {89, 90, 100},
    "_tiled_blocks_kernel": {89, 90, 100},
    "_cuda_core_matmul_kernel": {89},
    "_fp4_matmul_kernel": {100},
    "_fp4_quantize_kernel": {100},
    "_fp4_grouped_kernel": {100},
    "_fp4_quantize_pairs_kernel": {100},
    "_streamed_matmul_kernel": {90},
    "_tiled_swiglu_kernel": {90},
    "_hopper_prefill_kernel": {90},
    "_tall_attention_kernel": {90},
    "_short_attention_kernel": {90},
}


def defined_kernels():
    sources = Path(tokenmill.kernels.__file__).parent.rglob("*.py")
    return {
        name for each in sources for name in re.findall(r"def (_\w+_kernel)\(", each.read_text())
    }


# Every card gets every kernel. Its other formats are for sm_90, whose machine code is searched.
QUICK = {80: "one", 89: "one", 90: "usual", 100: "one"}
SLOW = [(each, "usual") for each in (80, 89, 100)] + [(each, "variants") for each in CARDS]


def compile_all(extents):
    jobs = [f"{capability}:{extent}" for capability, extent in extents.items()]
    finished = subprocess.run(
        [sys.executable, "-m", "tests.support.compile_all", *jobs],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr[-4000:]
    return dict(zip(extents, map(json.loads, finished.stdout.splitlines()), strict=True))


@pytest.fixture(scope="module")
def compiled_by_card():
    return compile_all(QUICK)


@pytest.mark.parametrize("capability", CARDS)
def test_kernels_compile_and_fit(compiled_by_card, capability):
    check(compiled_by_card[capability], capability)


@pytest.mark.slow
@pytest.mark.parametrize("capability, extent", SLOW)
def test_more_variants_compile_and_fit(capability, extent):
    check(compile_all({capability: extent})[capability], capability)


def check(compiled, capability):
    expected = {name for name in defined_kernels() if capability in ONLY_ON.get(name, CARDS)}
    assert {each["name"] for each in compiled} == expected
    assert [each for each in compiled if each["shared"] > CARDS[capability].shared_memory] == []
    # Its last sum takes a few. Far more mean that this Triton lays the dot out in another way.
    few_tokens = [each for each in compiled if each["name"] == "_four_bit_few_tokens_kernel"]
    assert max(each["shuffles"] for each in few_tokens) < 40
    assert [each for each in compiled if each["races"] or each["unset"]] == []


def test_the_check_for_unset_descriptors_sees_one():
    addition = "/*10*/ UIADD3 UR8, UP0, UR19, 0x20, URZ ;"
    assert len(unset_descriptors(addition)) == 1
    assert unset_descriptors(f"/*00*/ ULDC.64 UR18, c[0x0][0x208] ;\n{addition}") == []


@pytest.mark.parametrize("pending, faults", [(0, 0), (1, 1)])
def test_the_check_for_races_sees_one_across_a_loop(pending, faults):
    loop = f""".L_x_1:
        /*00*/ LDS.64 R88, [R16] ;
        /*10*/ HGMMA.64x128x16.F32.BF16 R24, R89, gdesc[UR16], R24, gsb0 ;
        /*20*/ WARPGROUP.DEPBAR.LE gsb0, {pending:#x} ;
        /*30*/ @!P4 BRA `(.L_x_1) ;"""
    assert len(overwritten_operands(loop)) == faults


@pytest.mark.parametrize("card", CARDS.values(), ids=map(str, CARDS))
@pytest.mark.parametrize("dtype", [FP8, torch.bfloat16, torch.float32])
def test_tiles_follow_the_batch_and_stay_pipelined(card, dtype):
    for outputs in (64, 4096, 150_000):
        weight = torch.empty(outputs, 4096, dtype=dtype, device="meta")
        for tokens in range(1, max_tokens(weight) + 1):
            tiles = choose_tiles(tokens, weight, dtype.itemsize, card)
            assert tokens <= tiles.tokens < max(2 * tokens, 17)
            assert tiles.stages >= 4
            assert tiles.inputs * dtype.itemsize >= 64  # two sectors of memory a row


@pytest.mark.parametrize("processors", [78, 114, 132], ids=["H20", "H100 PCIe", "H100 SXM"])
@pytest.mark.parametrize("has_blocks", [False, True])
def test_streamed_tiles_fit_and_stay_pipelined_for_any_shape(processors, has_blocks):
    card = replace(CARDS[90], processors=processors)
    lengths = [128 * n for n in (2, 7, 32, 127, 128, 129, 231, 255, 256, 257, 416)]
    for outputs, inputs in product((64, 2048, 5120, 8192, 12288, 17024, 150_000), lengths):
        weight = torch.empty(outputs, inputs, dtype=FP8, device="meta")
        grid = torch.empty(cdiv(outputs, 128), inputs // 128, device="meta")
        scales, group = (WeightScales(grid, (128, 128)), 128) if has_blocks else (None, None)
        for power in range(streamed.max_tokens(weight, scales, group).bit_length()):
            tiles = streamed.choose_tiles(1 << power, weight, has_blocks, card)
            steps = cdiv(inputs, tiles.fold * streamed.ROW_BYTES)
            row_bytes = tiles.stages * streamed.ROW_BYTES
            row_bytes += has_blocks * 4 * next_power_of_2(2 * steps)
            assert (64 + max(8, tiles.fold << power)) * row_bytes + 1024 <= card.shared_memory
            assert tiles.stages >= min(2, steps)

"""Block scales for few tokens, where reading the weights is the whole cost.

A dot for each run of columns under one scale would stop the tensor cores every 128 bytes of a
row. But few tokens leave most columns of their narrow side empty. So each token takes a column
for each of several runs, holding that run's inputs and zeros elsewhere, and one deep dot yields
the sums of all those runs apart.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from tokenmill.kernels.e4m3 import kernel_view, widen
from tokenmill.kernels.epilogue import finish_tile, prepare_epilogue, weight_rows
from tokenmill.kernels.fp8 import Activation, Fp8Input, needs_widening, values_of
from tokenmill.kernels.fp8_matmul.scales import (
    WeightScales,
    group_arguments,
    input_group,
    load_scales,
)
from tokenmill.kernels.launch import (
    Hardware,
    Pointer,
    await_inputs,
    cdiv,
    hardware,
    kernel,
    launch,
    next_power_of_2,
    release_next,
    tl,
)

MAX_FP8_TOKENS = 16  # with more, no columns are spare, and the tiled kernel is faster


@dataclass(frozen=True)
class Tiles:
    tokens: int
    outputs: int
    runs: int  # in one dot
    stages: int
    warps: int = 4


def choose_tiles(tokens: int, outputs: int, run: int, input_bytes: int, card: Hardware) -> Tiles:
    # As in `small_matmul`, the few programs of a narrow layer keep many loads in flight.
    is_narrow = cdiv(outputs, 64) <= card.processors
    depth, in_flight = (256 * input_bytes, 2048) if is_narrow else (256, 1024)
    block_tokens = next_power_of_2(tokens)
    runs = max(1, min(depth // run // input_bytes, 32 // block_tokens))
    while True:
        columns = max(16, runs * block_tokens)
        stage_bytes = runs * run * (64 + columns * input_bytes) + 4 * (64 * runs + columns)
        # Weights that must be widened first take room for one more tile.
        spare = 64 * runs * run * input_bytes if input_bytes > 1 else 0
        stages = min(in_flight // (runs * run), (card.shared_memory - spare) // stage_bytes, 10)
        if stages >= 4 or runs == 1:
            return Tiles(columns // runs, 64, runs, max(stages, 1))
        runs //= 2


@kernel("tokens")
def _few_token_blocks_kernel(
    x_ptr: Pointer,
    weight_ptr: Pointer,
    scales_ptr: Pointer,
    group_scales_ptr: Pointer,
    x_scale_ptr: Pointer,
    bias_ptr: Pointer,
    out_ptr: Pointer,
    out_scale_ptr: Pointer,
    tokens: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    WIDEN: tl.constexpr,
    SWIGLU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    BLOCK_K: tl.constexpr = RUNS * RUN
    row = weight_rows(OUTPUTS, SWIGLU, BLOCK_N)[:, None]
    depth = tl.arange(0, BLOCK_K)
    token = tl.arange(0, BLOCK_M * RUNS)[None, :] // RUNS
    run = tl.arange(0, BLOCK_M * RUNS)[None, :] % RUNS
    in_run = (token < tokens) & (depth[:, None] // RUN == run)
    weight_ptrs = weight_ptr + row.to(tl.int64) * INPUTS + depth[None, :]
    x_ptrs = x_ptr + token * INPUTS + depth[:, None]

    await_inputs(CHAINED)
    total = tl.zeros((BLOCK_N, BLOCK_M * RUNS), tl.float32)
    # With stages given to the loop, the scales too are fetched ahead, not only the dot's operands.
    for start in tl.range(0, INPUTS, BLOCK_K, num_stages=STAGES):
        row_runs, token_runs = start + tl.arange(0, RUNS)[None, :] * RUN, start + run * RUN
        if INPUTS % BLOCK_K == 0:
            weight = tl.load(weight_ptrs + start, eviction_policy="evict_first")
            x = tl.load(x_ptrs + start, mask=in_run, other=0.0)
        else:
            inside = depth < INPUTS - start
            weight = tl.load(weight_ptrs + start, mask=inside[None, :], other=0.0)
            x = tl.load(x_ptrs + start, mask=in_run & inside[:, None], other=0.0)
            row_runs, token_runs = (
                tl.minimum(row_runs, INPUTS - 1),
                tl.minimum(token_runs, INPUTS - 1),
            )
        scales = load_scales(scales_ptr, row, row_runs, INPUTS, ROWS, COLUMNS)
        scales = tl.reshape(
            tl.broadcast_to(scales[:, None, :], BLOCK_N, BLOCK_M, RUNS), total.shape
        )
        if GROUP:
            group_ptrs = group_scales_ptr + token_runs // GROUP * tokens + token
            scales *= tl.load(group_ptrs, mask=token < tokens, other=0.0)
        if WIDEN:
            x = x.to(tl.float16)
        total += tl.dot(widen(weight, x.dtype), x, input_precision="ieee") * scales
    release_next(CHAINED)  # any earlier, and waiting programs crowd out working ones

    out = tl.trans(tl.sum(tl.reshape(total, (BLOCK_N, BLOCK_M, RUNS)), axis=2))
    finish_tile(
        out, x_scale_ptr, bias_ptr, out_ptr, out_scale_ptr, tokens, OUTPUTS, PER_TOKEN, SWIGLU
    )


def few_token_matmul(
    x: Activation,
    weight: Tensor,
    scales: WeightScales,
    bias: Tensor | None = None,
    *,
    swiglu: bool = False,
    wanted: Fp8Input | None = None,
) -> Activation:
    """As `small_matmul`, where the weight's or the input's scale changes along a row."""
    values, run = values_of(x), scales.run_length(input_group(x))
    assert values.is_contiguous() and weight.is_contiguous() and run
    outputs, inputs = weight.shape
    result, epilogue = prepare_epilogue(x, outputs, bias, swiglu, wanted)
    input_bytes = 2 if needs_widening(x) else values.itemsize
    tiles = choose_tiles(len(values), outputs, run, input_bytes, hardware(values.device))
    launch(
        _few_token_blocks_kernel,
        (cdiv(outputs, tiles.outputs),),
        values,
        kernel_view(weight, values.dtype),
        INPUTS=inputs,
        WIDEN=needs_widening(x),
        BLOCK_M=tiles.tokens,
        BLOCK_N=tiles.outputs,
        RUN=run,
        RUNS=tiles.runs,
        STAGES=tiles.stages,
        num_warps=tiles.warps,
        **scales.arguments,
        **group_arguments(x),
        **epilogue,
    )
    return result

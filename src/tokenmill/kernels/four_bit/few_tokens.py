"""A 4-bit linear layer for a few tokens, from memory straight into the tensor cores' registers.

A program takes a few rows, and its warps share the columns, so even a narrow layer fills the chip
with no sum between programs.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from tokenmill.kernels.four_bit.decode import decode_tiles, load_tiles
from tokenmill.kernels.four_bit.epilogue import load_row_terms, own_row_tiles, store_outputs
from tokenmill.kernels.four_bit.tiles import ROWS, TiledWeight
from tokenmill.kernels.launch import (
    Block,
    Hardware,
    Pointer,
    await_inputs,
    cdiv,
    hardware,
    kernel,
    launch,
    release_next,
    tl,
    triton,
)

MAX_TOKENS = 16
REGISTERS = 128  # of a thread. Left alone, the assembler saves some by delaying loads.
WARPS_PER_PROCESSOR = 65_536 // (32 * REGISTERS)
# Triton deals this dot's columns to threads in fours, and from 3.8 on in twos.
_FOUR_COLUMNS_AT_ONCE = tl and tl.constexpr(triton.__version__.startswith(("3.6.", "3.7.")))


@dataclass(frozen=True)
class Plan:
    tokens: int
    row_tiles: int
    warps: int
    ahead: int  # the steps whose weights are on their way at any time


def choose_plan(tokens: int, weight: TiledWeight, swiglu: bool, card: Hardware) -> Plan:
    row_tiles = 2 if swiglu else 1
    programs = cdiv(len(weight.words), row_tiles)
    # As many warps as still let all programs run at once.
    warps = next((n for n in (8, 4) if programs * n <= WARPS_PER_PROCESSOR * card.processors), 2)
    block, ahead = (8, 4) if tokens <= 8 else (16, 2)
    return Plan(block, row_tiles, warps, ahead)


@kernel()
def _by_thread(x: Block) -> Block:
    """[warps, n, 64], the columns so ordered that a thread's share of the dot is the block of 16
    that it has loaded. Any other order gives the same sums, after shuffles between threads."""
    pairs = x.reshape(x.shape[0], x.shape[1], 4, 2, 2, 2, 2)
    if _FOUR_COLUMNS_AT_ONCE:
        pairs = pairs.permute(0, 1, 3, 5, 2, 4, 6)
    else:
        pairs = pairs.permute(0, 1, 3, 4, 5, 2, 6)
    return pairs.reshape(x.shape)


@kernel()
def input_tokens(BLOCK_M: tl.constexpr, WARPS: tl.constexpr) -> Block:
    """Whose each of a step's inputs is. They are [eights of tokens * 2 * warps, 256]."""
    outer, lane = tl.arange(0, BLOCK_M // 4 * WARPS)[:, None], tl.arange(0, 256)[None, :]
    return outer // (2 * WARPS) * 8 + lane // 32


@kernel()
def _load_inputs(inputs: Block, step: Block, INPUTS: tl.constexpr, WARPS: tl.constexpr) -> Block:
    """Each thread takes its block in two loads."""
    x_ptr, x_row, inside = inputs
    outer, lane = tl.arange(0, inside.shape[0])[:, None], tl.arange(0, 256)[None, :]
    column = (step * WARPS + outer % WARPS) * 64 + outer // WARPS % 2 * 8
    column += lane // 8 % 4 * 16 + lane % 8
    if INPUTS % (64 * WARPS):
        inside &= column < INPUTS
    return tl.load(x_ptr + x_row * INPUTS + column, mask=inside, other=0.0)


@kernel()
def _accumulate(total: Block, packed: Block, x: Block, IS_INT4: tl.constexpr) -> Block:
    WARPS: tl.constexpr = total.shape[0]
    BLOCK_N: tl.constexpr = total.shape[1]
    BLOCK_M: tl.constexpr = total.shape[2]
    weights = decode_tiles(packed, x.dtype, IS_INT4).reshape(BLOCK_N // 16, WARPS, 16, 64)
    weights = weights.permute(1, 0, 2, 3).reshape(WARPS, BLOCK_N, 64)
    x = x.reshape(BLOCK_M // 8, 2, WARPS, 8, 4, 8).permute(2, 0, 3, 4, 1, 5)
    x = _by_thread(x.reshape(WARPS, BLOCK_M, 64))
    return tl.dot(_by_thread(weights), x.permute(0, 2, 1), total)


@kernel()
def _load_step(
    weight: Block,
    rows: Block,
    step: Block,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    WARPS: tl.constexpr,
) -> Block:
    columns = step * WARPS + tl.arange(0, rows.shape[0]) % WARPS
    return load_tiles(weight, rows, columns, INPUTS, GROUP, INPUTS % (64 * WARPS) != 0, True)


@kernel()
def start_queue(
    weight: Block,
    rows: Block,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    WARPS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> Block:
    """The weights of the first steps. `rows` names each row tile WARPS times in a row."""
    queue: Block = ()
    for step in tl.static_range(AHEAD):
        queue += (_load_step(weight, rows, step, INPUTS, GROUP, WARPS),)
    return queue


@kernel()
def sum_products(
    queue: Block,
    weight: Block,
    rows: Block,
    inputs: Block,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    WARPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> Block:
    """Float32 [warps, rows, tokens]. Shortly before its end it releases the next kernel.

    `inputs` is x's pointer, and for each of `input_tokens` its row there and whether it is real.
    """
    AHEAD: tl.constexpr = len(queue)
    STEPS: tl.constexpr = (INPUTS + 64 * WARPS - 1) // (64 * WARPS)
    total = tl.zeros((WARPS, 16 * rows.shape[0] // WARPS, BLOCK_M), tl.float32)
    x = _load_inputs(inputs, 0, INPUTS, WARPS)
    for step in tl.range(STEPS - AHEAD, num_stages=1, loop_unroll_factor=AHEAD):
        next_x = _load_inputs(inputs, step + 1, INPUTS, WARPS)
        later = _load_step(weight, rows, step + AHEAD, INPUTS, GROUP, WARPS)
        total = _accumulate(total, queue[0], x, GROUP > 0)
        queue, x = queue[1:] + (later,), next_x  # noqa: RUF005 - Triton cannot unpack tuples
    release_next(CHAINED)
    for last in tl.static_range(1, AHEAD):
        next_x = _load_inputs(inputs, STEPS - AHEAD + last, INPUTS, WARPS)
        total = _accumulate(total, queue[last - 1], x, GROUP > 0)
        x = next_x
    return _accumulate(total, queue[AHEAD - 1], x, GROUP > 0)


@kernel("tokens")
def _four_bit_few_tokens_kernel(
    x_ptr: Pointer,
    bias_ptr: Pointer,
    out_ptr: Pointer,
    out_scale_ptr: Pointer,
    tokens: int,
    words_ptr: Pointer,
    scales_ptr: Pointer,
    zeros_ptr: Pointer,
    row_scales_ptr: Pointer,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    SWIGLU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    ROW_TILES: tl.constexpr,
    WARPS: tl.constexpr,
    AHEAD: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    weight = (words_ptr, scales_ptr, zeros_ptr)
    index, part = tl.arange(0, ROW_TILES * WARPS) // WARPS, tl.program_id(0)
    rows = own_row_tiles(part, index, ROW_TILES, OUTPUTS, SWIGLU)

    # Weights do not depend on the kernel before, so they travel while it still runs.
    queue = start_queue(weight, rows, INPUTS, GROUP, WARPS, AHEAD)
    terms = load_row_terms(part, row_scales_ptr, bias_ptr, ROW_TILES, OUTPUTS, SWIGLU)
    await_inputs(CHAINED)

    x_row = input_tokens(BLOCK_M, WARPS)
    inputs = x_ptr, x_row, x_row < tokens
    sums = sum_products(queue, weight, rows, inputs, INPUTS, GROUP, BLOCK_M, WARPS, CHAINED)
    token, total = tl.arange(0, BLOCK_M), tl.sum(sums, 0)
    store_outputs(part, total, terms, out_ptr, out_scale_ptr, token, tokens, None, OUTPUTS, SWIGLU)


def multiply(
    x: Tensor,
    weight: TiledWeight,
    bias: Tensor | None,
    out: Tensor,
    out_scale: Tensor | None,
    swiglu: bool,
) -> None:
    """Write `out`."""
    plan = choose_plan(len(x), weight, swiglu, hardware(x.device))
    steps = cdiv(weight.words.shape[1], plan.warps)
    launch(
        _four_bit_few_tokens_kernel,
        (cdiv(weight.shape[0], ROWS * plan.row_tiles),),
        x,
        bias,
        out,
        out_scale,
        len(x),
        **weight.arguments(),
        SWIGLU=swiglu,
        BLOCK_M=plan.tokens,
        ROW_TILES=plan.row_tiles,
        WARPS=plan.warps,
        AHEAD=min(plan.ahead, steps),
        num_warps=plan.warps,
        maxnreg=REGISTERS,
    )

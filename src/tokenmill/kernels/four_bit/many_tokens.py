"""A 4-bit linear layer for up to some hundreds of tokens, which the warps of a program share."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.kernels.four_bit.decode import decode_tiles, load_tiles
from tokenmill.kernels.four_bit.epilogue import load_row_terms, own_row_tiles, store_outputs
from tokenmill.kernels.four_bit.tiles import COLUMNS, ROWS, TiledWeight
from tokenmill.kernels.launch import (
    Block,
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
from tokenmill.kernels.products import add_decoded_product

MAX_TOKENS = 512  # beyond this, decoding for cuBLAS is faster
_STEP = 2 * COLUMNS


@dataclass(frozen=True)
class Plan:
    tokens: int
    row_tiles: int
    splits: int  # of the columns, where a narrow layer would leave processors idle
    stages: int


def choose_plan(tokens: int, weight: TiledWeight, card: Hardware) -> Plan:
    padded = next_power_of_2(tokens)
    is_wide = len(weight.words) > 8 * card.processors
    # `resident` programs fit on a processor at once.
    if padded <= 32:
        block, row_tiles, stages, resident = padded, 4, 4, 4
    elif padded == 64:
        block, row_tiles, stages, resident = padded, 8 if is_wide else 4, 3, 4
    else:
        block, row_tiles, stages, resident = 128, 4, 3, 2
    while stages * _STEP * (2 * block + 10 * row_tiles) > card.shared_memory:
        stages -= 1

    programs = cdiv(len(weight.words), row_tiles) * (padded // block)
    room = min(resident * card.processors // programs, weight.shape[1] // (2 * _STEP))
    return Plan(block, row_tiles, 4 if room >= 4 else 2 if room >= 2 else 1, stages)


@kernel()
def sum_products(
    weight: Block,
    rows: Block,
    inputs: Block,
    split: Block,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMN_TILES: tl.constexpr,
    SPLITS: tl.constexpr,
) -> Block:
    """Float32 [rows, tokens], over one split of the columns.

    `rows` names each row tile COLUMN_TILES times in a row. `inputs` is x's pointer, and
    [tokens, 1] each token's row there and whether it is real.
    """
    x_ptr, x_row, is_token = inputs
    ROW_TILES: tl.constexpr = rows.shape[0] // COLUMN_TILES
    BLOCK_N: tl.constexpr = 16 * ROW_TILES
    BLOCK_K: tl.constexpr = 64 * COLUMN_TILES
    STEPS: tl.constexpr = (INPUTS + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS)
    RAGGED: tl.constexpr = INPUTS % (BLOCK_K * SPLITS) != 0
    total = tl.zeros((BLOCK_N, x_row.shape[0]), tl.float32)
    for own_step in range(STEPS):
        step = split * STEPS + own_step
        columns = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        inside = is_token
        if RAGGED:
            inside &= columns < INPUTS
        x = tl.load(x_ptr + x_row * INPUTS + columns, mask=inside, other=0.0)
        tiles = step * COLUMN_TILES + tl.arange(0, rows.shape[0]) % COLUMN_TILES
        packed = load_tiles(weight, rows, tiles, INPUTS, GROUP, RAGGED, False)
        weights = decode_tiles(packed, x.dtype, GROUP > 0)
        weights = weights.reshape(ROW_TILES, COLUMN_TILES, 16, 64).permute(0, 2, 1, 3)
        total = add_decoded_product(total, weights.reshape(BLOCK_N, BLOCK_K), x.trans())
    return total


@kernel("tokens")
def _four_bit_many_tokens_kernel(
    x_ptr: Pointer,
    bias_ptr: Pointer,
    out_ptr: Pointer,
    out_scale_ptr: Pointer,
    partials_ptr: Pointer,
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
    COLUMN_TILES: tl.constexpr,
    SPLITS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    BLOCK_N: tl.constexpr = 16 * ROW_TILES
    weight, part, split = (words_ptr, scales_ptr, zeros_ptr), tl.program_id(0), tl.program_id(2)
    index = tl.arange(0, ROW_TILES * COLUMN_TILES) // COLUMN_TILES
    rows = own_row_tiles(part, index, ROW_TILES, OUTPUTS, SWIGLU)
    token = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)

    await_inputs(CHAINED)
    inputs = x_ptr, token[:, None], token[:, None] < tokens
    total = sum_products(weight, rows, inputs, split, INPUTS, GROUP, COLUMN_TILES, SPLITS)
    release_next(CHAINED)

    if SPLITS == 1:
        terms = load_row_terms(part, row_scales_ptr, bias_ptr, ROW_TILES, OUTPUTS, SWIGLU)
        store_outputs(
            part, total, terms, out_ptr, out_scale_ptr, token, tokens, None, OUTPUTS, SWIGLU
        )
    else:
        sums = part * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        offsets = (token[None, :] * SPLITS + split) * (tl.num_programs(0) * BLOCK_N)
        tl.store(partials_ptr + offsets + sums, total, mask=token[None, :] < tokens)


@kernel("tokens")
def _four_bit_merge_kernel(
    partials_ptr: Pointer,
    row_scales_ptr: Pointer,
    bias_ptr: Pointer,
    out_ptr: Pointer,
    out_scale_ptr: Pointer,
    tokens: int,
    OUTPUTS: tl.constexpr,
    SWIGLU: tl.constexpr,
    BLOCK_M: tl.constexpr,
    ROW_TILES: tl.constexpr,
    SPLITS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    BLOCK_N: tl.constexpr = 16 * ROW_TILES
    token = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    part = tl.program_id(0)
    sums = part * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    terms = load_row_terms(part, row_scales_ptr, bias_ptr, ROW_TILES, OUTPUTS, SWIGLU)
    await_inputs(CHAINED)
    release_next(CHAINED)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for split in tl.static_range(SPLITS):
        offsets = (token[None, :] * SPLITS + split) * (tl.num_programs(0) * BLOCK_N)
        total += tl.load(partials_ptr + offsets + sums, mask=token[None, :] < tokens, other=0.0)
    store_outputs(part, total, terms, out_ptr, out_scale_ptr, token, tokens, None, OUTPUTS, SWIGLU)


def multiply(
    x: Tensor,
    weight: TiledWeight,
    bias: Tensor | None,
    out: Tensor,
    out_scale: Tensor | None,
    swiglu: bool,
) -> None:
    """Write `out`. Split columns are summed by a second kernel, in a fixed order."""
    plan = choose_plan(len(x), weight, hardware(x.device))
    tokens, block = len(x), ROWS * plan.row_tiles
    programs = cdiv(weight.shape[0], block)
    partials = None
    if plan.splits > 1:
        partials = x.new_empty(tokens, plan.splits, programs * block, dtype=torch.float32)
    shared = {"SWIGLU": swiglu, "ROW_TILES": plan.row_tiles, "SPLITS": plan.splits}
    launch(
        _four_bit_many_tokens_kernel,
        (programs, cdiv(tokens, plan.tokens), plan.splits),
        x,
        bias,
        out,
        out_scale,
        partials,
        tokens,
        **weight.arguments(),
        **shared,
        BLOCK_M=plan.tokens,
        COLUMN_TILES=_STEP // COLUMNS,
        num_stages=plan.stages,
    )
    if partials is not None:
        launch(
            _four_bit_merge_kernel,
            (programs, cdiv(tokens, 8)),
            partials,
            weight.row_scales,
            bias,
            out,
            out_scale,
            tokens,
            **shared,
            OUTPUTS=weight.shape[0],
            BLOCK_M=8,
        )

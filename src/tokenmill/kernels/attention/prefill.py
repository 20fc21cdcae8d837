"""Attention for chunks of many new tokens. The heads that share keys share a tile."""

from __future__ import annotations

from torch import Tensor

from tokenmill.kernels.attention.hopper import _hopper_prefill_kernel
from tokenmill.kernels.attention.scoring import Scoring
from tokenmill.kernels.attention.softmax import (
    MAX_PROGRAMS,
    Tiles,
    add_sinks,
    attend_range,
    begin_softmax,
    end_softmax,
    first_seen,
    shared_arguments,
)
from tokenmill.kernels.attention.work import AttentionWork, suits_hopper
from tokenmill.kernels.fp8 import load_scale, store_scaled
from tokenmill.kernels.launch import (
    Pointer,
    await_inputs,
    cdiv,
    hardware,
    kernel,
    launch,
    release_next,
    tl,
)
from tokenmill.kernels.paged_kv import PagedKV, TokenPlaces


def choose_tiles(query: Tensor, kv: PagedKV) -> Tiles:
    if query.itemsize == 4 or kv.head_size > 128:
        return Tiles(keys=32, stages=1, warps=4)
    return Tiles(keys=64, stages=2, warps=4)


@kernel("table_stride")
def _prefill_attention_kernel(
    query_ptr: Pointer,
    out_ptr: Pointer,
    out_scale_ptr: Pointer,
    counts_ptr: Pointer,
    tiles_ptr: Pointer,
    rows_ptr: Pointer,
    positions_ptr: Pointer,
    page_table_ptr: Pointer,
    keys_ptr: Pointer,
    values_ptr: Pointer,
    key_token_scales_ptr: Pointer,
    value_token_scales_ptr: Pointer,
    sinks_ptr: Pointer,
    table_stride: int,
    score_scale: float,
    value_scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    MASKS_ALL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    dims = tl.arange(0, BLOCK_D)[None, :]
    steps = tl.arange(0, BLOCK_M) // GROUP  # from the tile's first token
    heads = tl.program_id(0) * GROUP + tl.arange(0, BLOCK_M) % GROUP
    await_inputs(CHAINED)
    release_next(CHAINED)

    for tile in range(tl.program_id(1), tl.load(counts_ptr + 1), tl.num_programs(1)):
        token = tl.load(tiles_ptr + 2 * tile).to(tl.int64)
        count = tl.load(tiles_ptr + 2 * tile + 1)
        pages_ptr = page_table_ptr + tl.load(rows_ptr + token).to(tl.int64) * table_stride
        position = tl.load(positions_ptr + token)
        offsets = ((token + steps) * (KV_HEADS * GROUP) + heads)[:, None] * HEAD_SIZE + dims
        inside = (steps < count)[:, None] & (dims < HEAD_SIZE)
        query, state = begin_softmax(tl.load(query_ptr + offsets, mask=inside, other=0.0), keys_ptr)

        first = 0 if WINDOW is None else first_seen(position, WINDOW)
        if MASKS_ALL:
            masked_from = first
        else:  # every row sees all of the tiles before the diagonal
            masked_from = position // BLOCK_N * BLOCK_N
            if WINDOW is not None:  # unless some lie in the next chunk
                is_one_chunk = first == first_seen(position + count - 1, WINDOW)
                masked_from = tl.where(is_one_chunk, masked_from, first)
            state = attend_range(
                state, query, None, first, masked_from,
                pages_ptr, keys_ptr, values_ptr, key_token_scales_ptr, value_token_scales_ptr,
                score_scale, KV_HEADS, HEAD_SIZE, PAGE_SIZE, WINDOW, SOFTCAP, BLOCK_N, MASKED=False,
            )  # fmt: skip
        state = attend_range(
            state, query, position + steps, masked_from, position + count,
            pages_ptr, keys_ptr, values_ptr, key_token_scales_ptr, value_token_scales_ptr,
            score_scale, KV_HEADS, HEAD_SIZE, PAGE_SIZE, WINDOW, SOFTCAP, BLOCK_N, MASKED=True,
        )  # fmt: skip
        if sinks_ptr is not None:
            state = add_sinks(state, tl.load(sinks_ptr + heads))
        out, _ = end_softmax(state, value_scale, value_token_scales_ptr)
        store_scaled(out_ptr + offsets, out, inside, load_scale(out_scale_ptr))


def prefill_attention(
    query: Tensor,
    kv: PagedKV,
    places: TokenPlaces,
    work: AttentionWork,
    scoring: Scoring,
    out: Tensor,
    out_scale: Tensor | None,
) -> None:
    """Write the rows of `out` that `work.prefill_tiles` name."""
    tokens, heads, _ = query.shape
    # Idle programs are not free, so expect a few ragged tiles; more only lengthen the loop.
    full_tiles = cdiv(tokens, work.tile_rows // (heads // kv.kv_heads))
    programs = full_tiles + cdiv(full_tiles, 4) + 4
    tensors = query, out, out_scale, work.counts, work.prefill_tiles
    shared, card = shared_arguments(query, kv, places, scoring), hardware(query.device)
    if work.tile_rows == 128 and suits_hopper(kv.head_size, query.dtype, card):
        grid = (min(programs * kv.kv_heads, card.processors),)
        launch(_hopper_prefill_kernel, grid, *tensors, **shared)
        return
    tiles, window = choose_tiles(query, kv), kv.window
    launch(
        _prefill_attention_kernel,
        (kv.kv_heads, min(programs, MAX_PROGRAMS)),
        *tensors,
        BLOCK_M=work.tile_rows,
        MASKS_ALL=window is not None and (window.slides or window.size % tiles.keys != 0),
        **shared,
        **tiles.arguments(kv.head_size),
    )

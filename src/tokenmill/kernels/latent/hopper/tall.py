"""Absorbed attention for tiles of 64 pairs, where the arithmetic is the cost.

The queries and two tiles of keys fill shared memory. With only two, Triton starts to fetch the
next when it has finished with the present one, and it has both warp groups compute all scores.
Here the fetch runs behind the arithmetic, and each group takes half of the keys, then half of the
channels.
"""

from __future__ import annotations

from tokenmill.kernels.gluon import barrier, gl, gluon_kernel, hopper
from tokenmill.kernels.gluon_tiles import allocate, columns, publish, rows, to_float16
from tokenmill.kernels.latent.hopper.tiles import fetch, load_key_scales, load_pages, slots_in
from tokenmill.kernels.latent.shares import read_item
from tokenmill.kernels.launch import Block, Pointer, await_inputs, release_next, tl


@gluon_kernel()
def _place_queries(tile: Block, query_ptr: Pointer, first: Block, count: Block) -> None:
    ROWS: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0])
    row = rows(ROWS)[:, None]
    ptrs = query_ptr + (first + row) * tile.shape[1] + columns(tile.shape[1], ROWS)
    query = gl.load(ptrs, mask=row < count, other=0.0)
    if query.dtype != tile.dtype:
        query = to_float16(query)
    tile.store(query)


@gluon_kernel()
def _sum_by_thread(weights: Block) -> Block:
    """[64, 64] -> [64, 8]: each of a row's threads sums the columns that it holds."""
    return gl.sum(gl.sum(weights.reshape(64, 2, 4, 4, 2), axis=4), axis=2).reshape(64, 8)


@gluon_kernel()
def _add_values(totals: Block, fade: Block, weights: Block, latents: Block) -> Block:
    """`totals * fade + weights @ latents`, a quarter of the channels at a time.

    The sum is made outside the tensor cores, in which a long one would drift low.
    """
    nothing = gl.zeros_like(totals[0])
    added: Block = ()
    product = hopper.warpgroup_mma(
        weights, latents.slice(0, 128, dim=1), nothing, use_acc=False, is_async=True
    )
    for quarter in gl.static_range(4):
        running = product
        if quarter < 3:
            following = latents.slice(128 * quarter + 128, 128, dim=1)
            product = hopper.warpgroup_mma(
                weights, following, nothing, use_acc=False, is_async=True
            )
        done = hopper.warpgroup_mma_wait(1 if quarter < 3 else 0, deps=[running])
        added += (gl.fma(totals[quarter], fade[:, None], done),)
    return added


@gluon_kernel()
def _store(ptr: Pointer, totals: Block, factor: Block, pairs: Block, SUMS: tl.constexpr) -> None:
    row = rows(SUMS)[:, None]
    for quarter in gl.static_range(4):
        ptrs = ptr + row * 512 + 128 * quarter + columns(128, SUMS)
        gl.store(ptrs, totals[quarter] * factor[:, None], mask=row < pairs)


@gluon_kernel("table_stride")
def _tall_attention_kernel(
    query_ptr: Pointer,
    rotated_ptr: Pointer,
    out_ptr: Pointer,
    parts_ptr: Pointer,
    logs_ptr: Pointer,
    shares_ptr: Pointer,
    items_ptr: Pointer,
    rows_ptr: Pointer,
    positions_ptr: Pointer,
    page_table_ptr: Pointer,
    latents_ptr: Pointer,
    keys_ptr: Pointer,
    key_scales_ptr: Pointer,
    table_stride: int,
    score_scale: float,
    latent_scale: float,
    HEADS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    IS_FP8: tl.constexpr = key_scales_ptr is not None
    dtype: tl.constexpr = gl.float16 if IS_FP8 else query_ptr.dtype.element_ty
    SCORES: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16])
    SUMS: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 64, 16])
    TILES: tl.constexpr = 1 if IS_FP8 else 2
    COPIES: tl.constexpr = gl.BlockedLayout(
        [1, 16 // TILES], [8 // TILES, 4 * TILES], [8, 1], [1, 0]
    )
    latent_tiles, key_tiles = allocate(dtype, TILES, 64, 512), allocate(dtype, TILES, 64, 64)
    if IS_FP8:  # a tile arrives as bytes, and is widened into the one that is multiplied
        arriving = allocate(gl.float8e4nv, 1, 64, 512), allocate(gl.float8e4nv, 1, 64, 64)
    else:
        arriving = latent_tiles, key_tiles
    query, rotated = allocate(dtype, 1, 64, 512).index(0), allocate(dtype, 1, 64, 64).index(0)
    shared_weights = allocate(dtype, 1, 64, 64).index(0)
    cache, first_pair = (latents_ptr, keys_ptr), gl.program_id(0) * 64
    first_item = gl.load(shares_ptr + 2 * gl.program_id(1))
    end_item = gl.load(shares_ptr + 2 * gl.program_id(1) + 1)
    await_inputs(CHAINED)
    release_next(CHAINED)

    for item in range(first_item, end_item):
        token, count, position, start, stop, part = read_item(items_ptr, positions_ptr, item)
        pages_ptr = page_table_ptr + gl.load(rows_ptr + token).to(gl.int64) * table_stride
        first_row, pairs = token * HEADS + first_pair, count * HEADS - first_pair

        ahead = start + rows(COPIES)
        slots = slots_in(load_pages(pages_ptr, ahead, stop, PAGE_SIZE), ahead, PAGE_SIZE)
        barrier()  # the last item's tiles are free
        fetch(arriving[0].index(0), arriving[1].index(0), cache, slots, COPIES)
        scales = load_key_scales(key_scales_ptr, slots)
        pages = load_pages(pages_ptr, ahead + 64, stop, PAGE_SIZE)
        _place_queries(query, query_ptr, first_row, pairs)
        _place_queries(rotated, rotated_ptr, first_row, pairs)
        publish()
        last_seen = gl.minimum(position + (first_pair + rows(SCORES)) // HEADS, stop - 1)

        nothing = gl.zeros([64, 128], gl.float32, SUMS)
        totals = nothing, nothing, nothing, nothing
        largest = gl.full([64], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
        denominators = _sum_by_thread(gl.zeros([64, 64], gl.float32, SCORES))
        for tile in range((stop - start + 63) // 64):
            latents, keys = latent_tiles.index(tile % TILES), key_tiles.index(tile % TILES)
            hopper.async_copy.wait_group(0)
            barrier()
            if IS_FP8:
                latents.store(arriving[0].index(0).load(COPIES).to(dtype))
                key_codes = arriving[1].index(0).load(COPIES)
                keys.store(to_float16(key_codes.to(gl.float32) * scales[:, None]))
                publish()
            scores = gl.zeros([64, 64], gl.float32, SCORES)
            scores = hopper.warpgroup_mma(
                rotated, keys.permute((1, 0)), scores, is_async=not IS_FP8
            )
            if IS_FP8:  # into the latents' unit, so that the two sums are one
                scores *= 1.0 / latent_scale
            scores = hopper.warpgroup_mma(query, latents.permute((1, 0)), scores, is_async=True)
            ahead += 64
            slots, free = slots_in(pages, ahead, PAGE_SIZE), (tile + 1) % TILES
            fetch(arriving[0].index(free), arriving[1].index(free), cache, slots, COPIES)
            scales = load_key_scales(key_scales_ptr, slots)
            pages = load_pages(pages_ptr, ahead + 64, stop, PAGE_SIZE)
            scores = hopper.warpgroup_mma_wait(0, deps=[scores])

            visible = start + tile * 64 + columns(64, SCORES) <= last_seen[:, None]
            scores = gl.where(visible, scores * (score_scale * latent_scale), float("-inf"))
            new_largest = gl.maximum(largest, gl.max(scores, axis=1))
            weights, fade = gl.exp2(scores - new_largest[:, None]), gl.exp2(largest - new_largest)
            largest = new_largest
            by_thread = gl.convert_layout(fade, gl.SliceLayout(1, denominators.type.layout))
            denominators = denominators * by_thread[:, None] + _sum_by_thread(weights)
            shared_weights.store(weights.to(dtype))
            publish()
            fade = gl.convert_layout(fade, gl.SliceLayout(1, SUMS))
            totals = _add_values(totals, fade, shared_weights, latents)
        hopper.async_copy.wait_group(0)

        denominator = gl.convert_layout(gl.sum(denominators, axis=1), largest.type.layout)
        denominator = gl.maximum(denominator, 1e-30)
        factor = gl.convert_layout(latent_scale / denominator, gl.SliceLayout(1, SUMS))
        if part < 0:
            _store(out_ptr + first_row * 512, totals, factor, pairs, SUMS)
        else:
            first = part * gl.num_programs(0) * 64 + first_pair
            _store(parts_ptr + first * 512, totals, factor, pairs, SUMS)
            log = largest + gl.log2(denominator)
            gl.store(logs_ptr + first + rows(SCORES), log, mask=rows(SCORES) < pairs)

"""Absorbed attention for tiles of 16 pairs, where reading the cache is the cost.

Everything is transposed: keys, and then channels, take the tensor cores' tall side. That is also
the side that may come from registers, where FP8 is widened. Codes travel in pairs, because shared
memory transposes only 16-bit elements, so an FP8 tile is its even channels and its odd ones.
"""

from __future__ import annotations

from tokenmill.kernels.e4m3 import PAIRS_TO_FLOAT16
from tokenmill.kernels.gluon import barrier, gl, gluon_kernel, hopper
from tokenmill.kernels.gluon_tiles import allocate, columns, publish, rows, to_float16
from tokenmill.kernels.latent.hopper.tiles import fetch, load_key_scales, load_pages, slots_in
from tokenmill.kernels.latent.shares import read_item
from tokenmill.kernels.launch import Block, Pointer, await_inputs, release_next, tl


@gluon_kernel()
def _load_queries(ptr: Pointer, pairs: Block, WIDTH: tl.constexpr, IS_FP8: tl.constexpr) -> Block:
    ROWS: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    row = rows(ROWS, 16)[:, None]
    query = gl.load(ptr + row * WIDTH + columns(WIDTH, ROWS), mask=row < pairs, other=0.0)
    return to_float16(query) if IS_FP8 else query


@gluon_kernel()
def _widened(codes: Block, SUMS: tl.constexpr) -> Block:
    """Pairs of codes in shared memory -> the first and the second ones, ready for a dot."""
    pairs = codes.load(gl.DotOperandLayout(0, SUMS, 2))
    return gl.inline_asm_elementwise(
        PAIRS_TO_FLOAT16, "=r,=r,r", [pairs], (gl.float16, gl.float16), is_pure=True, pack=2
    )


@gluon_kernel()
def _fp8_scores(latents: Block, keys: Block, queries: Block, SUMS: tl.constexpr) -> Block:
    """Of the latents, and of the rotated keys."""
    even_query, odd_query, even_rotated, odd_rotated = queries
    nothing = gl.zeros([64, 16], gl.float32, SUMS)
    even, odd = _widened(keys, SUMS)
    rotary = hopper.warpgroup_mma(even, even_rotated.permute((1, 0)), nothing, is_async=True)
    rotary = hopper.warpgroup_mma(odd, odd_rotated.permute((1, 0)), rotary, is_async=True)
    scores = nothing
    for half in gl.static_range(2):  # all at once would not fit the registers
        even, odd = _widened(latents.slice(128 * half, 128, dim=1), SUMS)
        query = even_query.slice(128 * half, 128, dim=1).permute((1, 0))
        scores = hopper.warpgroup_mma(even, query, scores, is_async=True)
        query = odd_query.slice(128 * half, 128, dim=1).permute((1, 0))
        scores = hopper.warpgroup_mma(odd, query, scores, is_async=True)
        scores, rotary = hopper.warpgroup_mma_wait(0, deps=[scores, rotary])
    return scores, rotary


@gluon_kernel()
def _add_fp8_values(totals: Block, fade: Block, latents: Block, weights: Block) -> Block:
    """`totals` are the even and the odd channels of the first half, then of the second."""
    SUMS: tl.constexpr = totals[0].type.layout
    nothing = gl.zeros_like(totals[0])
    added: Block = ()
    for half in gl.static_range(2):
        codes = latents.slice(128 * half, 128, dim=1).permute((1, 0))
        even, odd = _widened(codes, SUMS)
        even = hopper.warpgroup_mma(even, weights, nothing, use_acc=False, is_async=True)
        odd = hopper.warpgroup_mma(odd, weights, nothing, use_acc=False, is_async=True)
        even, odd = hopper.warpgroup_mma_wait(0, deps=[even, odd])
        added += (gl.fma(totals[2 * half], fade, even), gl.fma(totals[2 * half + 1], fade, odd))
    return added


@gluon_kernel()
def _store(ptr: Pointer, totals: Block, factor: Block, pairs: Block) -> None:
    if len(totals) == 1:
        _store_channels(ptr, totals[0] * factor, pairs)
    else:
        for half in gl.static_range(2):
            both = gl.join(totals[2 * half] * factor, totals[2 * half + 1] * factor)
            _store_channels(ptr + 256 * half, both.permute(0, 2, 1).reshape(256, 16), pairs)


@gluon_kernel()
def _store_channels(ptr: Pointer, out: Block, pairs: Block) -> None:
    LAYOUT: tl.constexpr = out.type.layout
    channel, pair = rows(LAYOUT, out.shape[0])[:, None], columns(16, LAYOUT)
    gl.store(ptr + pair * 512 + channel, out, mask=pair < pairs)


@gluon_kernel("table_stride")
def _short_attention_kernel(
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
    PIECES: tl.constexpr = 2 if IS_FP8 else 1
    dtype: tl.constexpr = gl.float16 if IS_FP8 else query_ptr.dtype.element_ty
    stored: tl.constexpr = gl.int16 if IS_FP8 else dtype
    SUMS: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 16, 16])
    # In FP8 a warp copies the keys that it scores, so their scales need not leave it.
    COPIES: tl.constexpr = gl.BlockedLayout([2, 8], [8, 4] if IS_FP8 else [4, 8], [4, 1], [1, 0])
    latent_tiles = allocate(stored, 2, 64, 512 // PIECES)
    key_tiles = allocate(stored, 2, 64, 64 // PIECES)
    query = allocate(dtype, PIECES, 16, 512 // PIECES)
    rotated = allocate(dtype, PIECES, 16, 64 // PIECES)
    shared_weights = allocate(dtype, 1, 16, 64).index(0).permute((1, 0))
    cache = latents_ptr, keys_ptr
    first_item = gl.load(shares_ptr + 2 * gl.program_id(1))
    end_item = gl.load(shares_ptr + 2 * gl.program_id(1) + 1)

    for item in range(first_item, end_item):
        # The step's layout was fixed before the first layer, so it needs no wait.
        token, count, position, start, stop, part = read_item(items_ptr, positions_ptr, item)
        pages_ptr = page_table_ptr + gl.load(rows_ptr + token).to(gl.int64) * table_stride
        first_row, pairs, ahead = token * HEADS, count * HEADS, start + rows(COPIES)
        first = slots_in(load_pages(pages_ptr, ahead, stop, PAGE_SIZE), ahead, PAGE_SIZE)
        ahead += 64
        second = slots_in(load_pages(pages_ptr, ahead, stop, PAGE_SIZE), ahead, PAGE_SIZE)
        ahead += 64
        pages = load_pages(pages_ptr, ahead, stop, PAGE_SIZE)
        await_inputs(CHAINED)
        release_next(CHAINED)

        barrier()  # the last item's tiles are free
        fetch(latent_tiles.index(0), key_tiles.index(0), cache, first, COPIES)
        scales = load_key_scales(key_scales_ptr, first)
        next_scales = load_key_scales(key_scales_ptr, second)
        plain = _load_queries(query_ptr + first_row * 512, pairs, 512, IS_FP8)
        turned = _load_queries(rotated_ptr + first_row * 64, pairs, 64, IS_FP8)
        fetch(latent_tiles.index(1), key_tiles.index(1), cache, second, COPIES)
        if IS_FP8:
            queries: Block = query.index(0), query.index(1), rotated.index(0), rotated.index(1)
            pieces = plain.reshape(16, 256, 2).split() + turned.reshape(16, 32, 2).split()
            nothing = gl.zeros([128, 16], gl.float32, SUMS)
            totals: Block = nothing, nothing, nothing, nothing
        else:
            queries, pieces = (query.index(0), rotated.index(0)), (plain, turned)
            totals = (gl.zeros([512, 16], gl.float32, SUMS),)
        for piece in gl.static_range(len(pieces)):
            queries[piece].store(pieces[piece])
        publish()
        last_seen = gl.minimum(position + columns(16, SUMS) // HEADS, stop - 1)
        largest = gl.full([16], -1e30, gl.float32, gl.SliceLayout(0, SUMS))
        denominators = gl.zeros([64, 16], gl.float32, SUMS)

        for tile in range((stop - start + 63) // 64):
            latents, keys = latent_tiles.index(tile % 2), key_tiles.index(tile % 2)
            hopper.async_copy.wait_group(1)
            barrier()
            if IS_FP8:
                scores, rotary = _fp8_scores(latents, keys, queries, SUMS)
                key_scales = gl.convert_layout(scales, gl.SliceLayout(1, SUMS))
                scores = scores * latent_scale + rotary * key_scales[:, None]
            else:
                scores = gl.zeros([64, 16], gl.float32, SUMS)
                scores = hopper.warpgroup_mma(
                    keys, queries[1].permute((1, 0)), scores, is_async=True
                )
                scores = hopper.warpgroup_mma(
                    latents, queries[0].permute((1, 0)), scores, is_async=True
                )
                scores = hopper.warpgroup_mma_wait(0, deps=[scores])
            visible = start + tile * 64 + rows(SUMS)[:, None] <= last_seen
            scores = gl.where(visible, scores * score_scale, float("-inf"))
            new_largest = gl.maximum(largest, gl.max(scores, axis=0))
            weights = gl.exp2(scores - new_largest[None, :])
            largest, fade = new_largest, gl.exp2(largest - new_largest)[None, :]
            denominators = denominators * fade + weights
            shared_weights.store(weights.to(dtype))
            publish()
            slots, ahead = slots_in(pages, ahead, PAGE_SIZE), ahead + 64
            pages = load_pages(pages_ptr, ahead, stop, PAGE_SIZE)
            scales, next_scales = next_scales, load_key_scales(key_scales_ptr, slots)

            # Added outside the tensor cores, in which a long sum would drift low.
            if IS_FP8:
                totals = _add_fp8_values(totals, fade, latents, shared_weights)
            else:
                product = hopper.warpgroup_mma(
                    latents.permute((1, 0)), shared_weights, gl.zeros_like(totals[0]), use_acc=False
                )
                totals = (gl.fma(totals[0], fade, product),)
            barrier()
            fetch(latents, keys, cache, slots, COPIES)
        hopper.async_copy.wait_group(0)

        denominator = gl.maximum(gl.sum(denominators, axis=0), 1e-30)
        factor = (latent_scale / denominator)[None, :]
        if part < 0:
            _store(out_ptr + first_row * 512, totals, factor, pairs)
        else:
            _store(parts_ptr + part * (16 * 512), totals, factor, pairs)
            pair = gl.arange(0, 16, gl.SliceLayout(0, SUMS))
            gl.store(logs_ptr + part * 16 + pair, largest + gl.log2(denominator), mask=pair < pairs)
    if gl.program_id(1) == 0:  # even with no work, this kernel must not end before the last one
        await_inputs(CHAINED)

"""A linear layer for few tokens, which starts to read its weights before its input exists.

Weights depend on no earlier kernel. So each program fills its ring of tiles, and only then waits
for the input: memory stays busy during the norms and the attention, and while one matmul ends.

Small programs hand their room to the next kernel's in small steps, but the tensor cores take 64
rows. So each row of the weights is *folded* into several shorter ones, as is each token. Of the
products of their parts, those of matching parts are added up.
"""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from tokenmill.kernels.epilogue import prepare_epilogue
from tokenmill.kernels.fp8 import Activation, Fp8Input, load_scale, store_scaled, values_of
from tokenmill.kernels.fp8_matmul.scales import WeightScales, group_arguments
from tokenmill.kernels.gluon import barrier, gl, gluon_kernel, hopper
from tokenmill.kernels.gluon_tiles import (
    COPY_UNIT,
    allocate,
    await_filled,
    columns,
    copyable,
    describe,
    make_signals,
    publish,
    rows,
    stage_of,
)
from tokenmill.kernels.launch import (
    Block,
    Hardware,
    Pointer,
    await_inputs,
    cdiv,
    hardware,
    launch,
    next_power_of_2,
    release_next,
    tl,
    triton,
)
from tokenmill.kernels.swiglu import gated

ROW_BYTES = 256  # of a tile
BLOCK = 128  # the only columns to a scale that it takes, short of a whole row


def max_tokens(weight: Tensor, scales: WeightScales | None, input_group: int | None) -> int:
    """0 for a layer that it cannot multiply."""
    if scales is None or scales.run_length(input_group) is None:
        return 128
    blocks, rest = divmod(weight.shape[1], BLOCK)
    if rest or scales.block[1] != BLOCK or input_group not in (BLOCK, None):
        return 0
    return 64 if blocks <= 128 else 32 if blocks <= 256 else 0  # the scales take shared memory


@dataclass(frozen=True)
class Tiles:
    fold: int
    stages: int
    is_narrow: bool  # its programs leave room for the next kernels' from the start


def choose_tiles(tokens: int, weight: Tensor, has_blocks: bool, card: Hardware) -> Tiles:
    """For a power of two of tokens."""
    row_bytes, bands = weight.shape[1] * weight.itemsize, cdiv(len(weight), 64)
    most_in_two = 64 if 2 * bands <= card.processors else 32
    fold = 4 if tokens <= 8 else 2 if tokens <= most_in_two else 1
    while row_bytes % (fold * (BLOCK if has_blocks else COPY_UNIT)):
        fold //= 2
    steps, sharers = cdiv(row_bytes, fold * ROW_BYTES), cdiv(bands * fold, card.processors)
    tile_rows = 64 + max(8, tokens * fold)
    stage_bytes, other_bytes = tile_rows * ROW_BYTES, 2048
    if has_blocks:
        other_bytes += tile_rows * next_power_of_2(2 * steps) * 4
    stages = 3 if stage_bytes <= 32 << 10 else 2
    if sharers == 1 or (sharers == 2 and steps > 8):  # few programs must keep memory busy for long
        stages = max(stages, (card.shared_memory // sharers - other_bytes) // stage_bytes)
    return Tiles(fold, min(stages, steps, 8), is_narrow=sharers <= 2)


@gluon_kernel()
def _fetch_weights(
    weight_desc: Block, weights: Block, filled: Block, step: Block, BYTES: tl.constexpr
) -> None:
    """The step's signal comes when these have arrived, and its inputs too."""
    tile, arrival = stage_of(weights, step), stage_of(filled, step)
    hopper.mbarrier.expect(arrival, BYTES)
    place = [0, gl.program_id(0) * tile.shape[1], step * tile.shape[2]]
    hopper.tma.async_copy_global_to_shared(weight_desc, place, arrival, tile)


@gluon_kernel()
def _fetch_inputs(x_desc: Block, inputs: Block, filled: Block, step: Block) -> None:
    tile, arrival = stage_of(inputs, step), stage_of(filled, step)
    hopper.tma.async_copy_global_to_shared(x_desc, [0, step * tile.shape[1]], arrival, tile)


@gluon_kernel()
def _weight_row(
    folded_row: Block, FOLD: tl.constexpr, OWN: tl.constexpr, WIDTH: tl.constexpr
) -> Block:
    """Past the end, the last one."""
    row = gl.minimum(gl.program_id(0) * OWN + folded_row // FOLD % OWN, WIDTH - 1)
    return row + folded_row // FOLD // OWN * WIDTH


@gluon_kernel()
def _share_scales(
    firsts: Block, stride: Block, FOLD: tl.constexpr, BLOCKS: tl.constexpr, LAYOUT: tl.constexpr
) -> Block:
    """From each folded row's pointer to its whole row's first scale: [blocks, folded rows]."""
    COUNT: tl.constexpr = firsts.shape[1]
    ROOM: tl.constexpr = triton.next_power_of_2(BLOCKS + BLOCKS % 2)
    block = rows(LAYOUT, ROOM)[:, None]
    ptrs = firsts + (columns(COUNT, LAYOUT) % FOLD * BLOCKS + block) * stride
    table = gl.allocate_shared_memory(
        gl.float32, [ROOM, COUNT], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    )
    table.store(gl.load(ptrs, mask=block < BLOCKS, other=0.0))
    return table._reinterpret(gl.float32, [ROOM, COUNT], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon_kernel()
def _add_blocks(
    sums: Block, tile: Block, x: Block, step: Block, weight_scales: Block, x_scales: Block
) -> Block:
    """A tile's two blocks, each under its own scales."""
    SUMS: tl.constexpr = sums.type.layout
    products: Block = ()
    for half in gl.static_range(2):
        left, right = tile.slice(128 * half, 128, dim=1), x.slice(128 * half, 128, dim=1)
        right, nothing = right.permute((1, 0)), gl.zeros_like(sums)
        products += (hopper.warpgroup_mma(left, right, nothing, use_acc=False, is_async=True),)
    products = hopper.warpgroup_mma_wait(0, deps=products)
    for half in gl.static_range(2):
        scale = weight_scales.index(2 * step + half).load(gl.SliceLayout(1, SUMS))[:, None]
        if x_scales is not None:
            scale = scale * x_scales.index(2 * step + half).load(gl.SliceLayout(0, SUMS))[None, :]
        sums += products[half] * scale
    return sums


@gluon_kernel("tokens")
def _streamed_matmul_kernel(
    out_ptr: Pointer,
    x_desc: Pointer,
    weight_desc: Pointer,
    scales_ptr: Pointer,
    group_scales_ptr: Pointer,
    x_scale_ptr: Pointer,
    bias_ptr: Pointer,
    out_scale_ptr: Pointer,
    tokens: int,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    SWIGLU: tl.constexpr,
    FOLD: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    IS_NARROW: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    dtype: tl.constexpr = x_desc.dtype
    COLUMNS: tl.constexpr = x_desc.block_shape[0]
    DEPTH: tl.constexpr = x_desc.block_shape[1]
    BYTES: tl.constexpr = (64 + COLUMNS) * DEPTH * dtype.primitive_bitwidth // 8
    HALVES: tl.constexpr = 2 if SWIGLU else 1  # of a tile: the gate's rows, then the others
    WIDTH: tl.constexpr = OUTPUTS // HALVES
    OWN: tl.constexpr = 64 // FOLD // HALVES  # columns of the result
    SUMS: tl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, COLUMNS, 256 // dtype.primitive_bitwidth]
    )
    weights = gl.allocate_shared_memory(
        dtype, [STAGES, HALVES, 64 // HALVES, DEPTH], weight_desc.layout
    )
    inputs, filled = allocate(dtype, STAGES, COLUMNS, DEPTH), make_signals(STAGES, 1)
    publish()
    for step in range(STAGES):
        _fetch_weights(weight_desc, weights, filled, step, BYTES)
    if IS_NARROW:
        release_next(CHAINED)

    folded_row, folded_token = rows(SUMS)[:, None], columns(COLUMNS, SUMS)
    row, scale = _weight_row(folded_row, FOLD, OWN, WIDTH), 1.0
    SCALES: tl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    if BLOCKS:  # of each folded row
        firsts = _weight_row(columns(64, SCALES), FOLD, OWN, WIDTH) // ROWS * (FOLD * BLOCKS)
        weight_scales = _share_scales(scales_ptr + firsts, 1, FOLD, BLOCKS, SCALES)
    elif scales_ptr is not None:
        scale = gl.load(scales_ptr + row // ROWS)
    bias = 0.0 if bias_ptr is None else gl.load(bias_ptr + row).to(gl.float32) / FOLD
    out_scale = load_scale(out_scale_ptr)
    if not PER_TOKEN:
        x_scale = load_scale(x_scale_ptr)
    await_inputs(CHAINED)
    release_next(CHAINED)
    for step in range(STAGES):
        _fetch_inputs(x_desc, inputs, filled, step)
    if PER_TOKEN:
        x_scale = gl.load(x_scale_ptr + gl.minimum(folded_token // FOLD, tokens - 1))
    if group_scales_ptr is not None:
        owners = gl.minimum(columns(COLUMNS, SCALES) // FOLD, tokens - 1)
        x_scales = _share_scales(group_scales_ptr + owners, tokens, FOLD, BLOCKS, SCALES)

    sums = gl.zeros([64, COLUMNS], gl.float32, SUMS)
    for step in range(STEPS):
        await_filled(filled, step)
        tile = stage_of(weights, step)._reinterpret(dtype, [64, DEPTH], inputs.layout)
        x = stage_of(inputs, step)
        if BLOCKS:
            groups: tl.constexpr = group_scales_ptr is not None
            sums = _add_blocks(sums, tile, x, step, weight_scales, x_scales if groups else None)
        else:
            running = hopper.warpgroup_mma(tile, x.permute((1, 0)), sums, is_async=True)
            sums = hopper.warpgroup_mma_wait(0, deps=[running])
        if step + STAGES < STEPS:
            barrier()
            _fetch_weights(weight_desc, weights, filled, step + STAGES, BYTES)
            _fetch_inputs(x_desc, inputs, filled, step + STAGES)
    for stage in gl.static_range(STAGES):
        hopper.mbarrier.invalidate(filled.index(stage))

    sums = gl.where(folded_row % FOLD == folded_token % FOLD, sums * scale * x_scale + bias, 0.0)
    TOKENS: tl.constexpr = COLUMNS // FOLD
    sums = gl.sum(gl.sum(sums.reshape(HALVES, OWN, FOLD, TOKENS, FOLD), axis=4), axis=2)
    STORES: tl.constexpr = gl.BlockedLayout(
        [1, max(OWN // 8, 1), HALVES], [4, 8, 1], [4, 1, 1], [2, 1, 0]
    )
    out = gl.convert_layout(sums.permute(2, 1, 0), STORES)
    out = gated(*gl.split(out)) if SWIGLU else gl.sum(out, axis=2)
    OUT: tl.constexpr = out.type.layout
    token = rows(OUT, TOKENS)[:, None]
    column = gl.program_id(0) * OWN + columns(OWN, OUT)
    inside = (token < tokens) & (column < WIDTH)
    store_scaled(out_ptr + token * WIDTH + column, out, inside, out_scale)


def streamed_matmul(
    x: Activation,
    weight: Tensor,
    scales: WeightScales | None = None,
    bias: Tensor | None = None,
    *,
    swiglu: bool = False,
    wanted: Fp8Input | None = None,
) -> Activation:
    """As `small_matmul`, up to `max_tokens`. The weights' rows start at `COPY_UNIT`s."""
    values, (outputs, inputs) = copyable(values_of(x)), weight.shape
    result, epilogue = prepare_epilogue(x, outputs, bias, swiglu, wanted)
    room, halves = next_power_of_2(len(values)), 2 if swiglu else 1
    has_blocks = scales is not None and scales.grid.shape[1] > 1
    tiles = choose_tiles(room, weight, has_blocks, hardware(weight.device))
    folded, depth = inputs // tiles.fold, ROW_BYTES // weight.itemsize
    launch(
        _streamed_matmul_kernel,
        (cdiv(outputs * tiles.fold, 64),),
        epilogue.pop("out_ptr"),
        describe(values.view(-1, folded), max(8, room * tiles.fold), depth),
        describe(weight.view(halves, -1, folded), halves, 64 // halves, depth),
        scales and scales.grid,
        group_arguments(x)["group_scales_ptr"],
        ROWS=scales.block[0] if scales else 1,
        BLOCKS=folded // BLOCK if has_blocks else 0,
        FOLD=tiles.fold,
        STEPS=cdiv(folded, depth),
        STAGES=tiles.stages,
        IS_NARROW=tiles.is_narrow,
        **epilogue,
    )
    return result

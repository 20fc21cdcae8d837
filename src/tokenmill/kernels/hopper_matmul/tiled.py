"""The gate and up projections of many tokens, with SwiGLU and quantization in the epilogue.

One program stays on each processor. A warp of it fetches, also while the last tile is being
finished, and two warp groups multiply 64 of a tile's 128 tokens each. Without SwiGLU to save,
cuBLASLt is as fast.
"""

from __future__ import annotations

from torch import Tensor

from tokenmill.kernels.epilogue import prepare_epilogue
from tokenmill.kernels.fp8 import Activation, Fp8Input, load_scale, values_of
from tokenmill.kernels.gluon import barrier, gl, gluon_kernel, hopper
from tokenmill.kernels.gluon_tiles import (
    allocate,
    await_filled,
    await_freed,
    columns,
    copyable,
    describe,
    make_signals,
    publish,
    rows,
    signal,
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
)
from tokenmill.kernels.swiglu import gated

_STAGES = {128: 4, 64: 6}  # by a tile's columns of the result


def choose_columns(tokens: int, width: int, card: Hardware) -> int:
    """Half a tile takes 60% of the time, so it pays only where many processors would be idle."""
    bands = cdiv(next_power_of_2(tokens), 128)
    whole, halves = (cdiv(bands * cdiv(width, each), card.processors) for each in (128, 64))
    return 64 if 0.6 * halves < whole else 128


@gluon_kernel()
def _count_tiles(tokens: Block, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> Block:
    return (tokens + 127) // 128 * ((WIDTH + COLUMNS - 1) // COLUMNS)


@gluon_kernel()
def _place(tile: Block, tokens: Block, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> Block:
    """Its first token and column. Tiles that run together share 2,048 tokens, to stay in L2."""
    GROUP: tl.constexpr = 16 * ((WIDTH + COLUMNS - 1) // COLUMNS)
    first_band, within = tile // GROUP * 16, tile % GROUP
    bands = gl.minimum((tokens + 127) // 128 - first_band, 16)
    return (first_band + within % bands) * 128, within // bands * COLUMNS


@gluon_kernel()
def _fetch(
    operands: Block, ring: Block, tokens: Block, WIDTH: tl.constexpr, INPUTS: tl.constexpr
) -> None:
    x_desc, weight_desc = operands
    inputs, weights, filled, freed = ring
    COLUMNS: tl.constexpr = weights.shape[1] // 2
    step = 0
    for tile in range(gl.program_id(0), _count_tiles(tokens, WIDTH, COLUMNS), gl.num_programs(0)):
        token, column = _place(tile, tokens, WIDTH, COLUMNS)
        for start in range(0, INPUTS, inputs.shape[2]):
            await_freed(freed, step)
            x, arrival = stage_of(inputs, step), stage_of(filled, step)
            hopper.mbarrier.expect(arrival, (128 + 2 * COLUMNS) * 128)
            hopper.tma.async_copy_global_to_shared(x_desc, [token, start], arrival, x)
            for half in gl.static_range(2):
                place = [half * WIDTH + column, start]
                part = stage_of(weights, step).slice(half * COLUMNS, COLUMNS)
                hopper.tma.async_copy_global_to_shared(weight_desc, place, arrival, part)
            step += 1


@gluon_kernel()
def _add_step(
    ring: Block, step: Block, sums: Block, PART: tl.constexpr, ADDS: tl.constexpr
) -> Block:
    inputs, weights, filled, _ = ring
    await_filled(filled, step)
    x, weight = stage_of(inputs, step).slice(64 * PART, 64), stage_of(weights, step)
    return hopper.warpgroup_mma(x, weight.permute((1, 0)), sums, use_acc=ADDS, is_async=True)


@gluon_kernel()
def _scaled(
    sums: Block, row: Block, inside: Block, scale: Block, row_scales_ptr: Pointer, bias_ptr: Pointer
) -> Block:
    if row_scales_ptr is not None:
        scale = scale * gl.load(row_scales_ptr + row, mask=inside)
    sums *= scale
    if bias_ptr is not None:
        sums += gl.load(bias_ptr + row, mask=inside).to(gl.float32)
    return sums


@gluon_kernel()
def _multiply(
    out_desc: Block,
    outgoing: Block,
    ring: Block,
    x_scale_ptr: Pointer,
    weight_scale_ptr: Pointer,
    bias_ptr: Pointer,
    out_scale_ptr: Pointer,
    tokens: Block,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    PER_ROW: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    weights, freed = ring[1], ring[3]
    COLUMNS: tl.constexpr = outgoing.shape[1]
    DEPTH: tl.constexpr = weights.shape[2]
    SUMS: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 2 * COLUMNS, DEPTH // 4])
    OUT: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, DEPTH // 4])
    fixed_scale = load_scale(None if PER_ROW else weight_scale_ptr)
    fixed_scale *= load_scale(None if PER_TOKEN else x_scale_ptr)
    to_codes, step = 1.0 / load_scale(out_scale_ptr), 0
    for tile in range(gl.program_id(0), _count_tiles(tokens, WIDTH, COLUMNS), gl.num_programs(0)):
        running = _add_step(ring, step, gl.zeros([64, 2 * COLUMNS], gl.float32, SUMS), PART, False)
        for _ in range(DEPTH, INPUTS, DEPTH):
            running = _add_step(ring, step + 1, running, PART, True)
            hopper.warpgroup_mma_wait(1, deps=[running])
            signal(freed, step)
            step += 1
        sums = hopper.warpgroup_mma_wait(0, deps=[running])
        signal(freed, step)
        step += 1

        token, column = _place(tile, tokens, WIDTH, COLUMNS)
        token, row = token + 64 * PART, column + columns(COLUMNS, OUT)
        inside, scale = row < WIDTH, fixed_scale
        if PER_TOKEN:
            scale *= gl.load(x_scale_ptr + gl.minimum(token + rows(OUT), tokens - 1))[:, None]
        gate, up = gl.split(sums.reshape(64, 2, COLUMNS).permute(0, 2, 1))
        gate, up = gl.convert_layout(gate, OUT), gl.convert_layout(up, OUT)
        gate = _scaled(gate, row, inside, scale, weight_scale_ptr if PER_ROW else None, bias_ptr)
        row += WIDTH
        up = _scaled(up, row, inside, scale, weight_scale_ptr if PER_ROW else None, bias_ptr)
        out = (gated(gate, up) * to_codes).to(outgoing.dtype)  # a cast to FP8 saturates
        hopper.tma.store_wait(0)
        barrier()
        outgoing.store(out)
        publish()
        hopper.tma.async_copy_shared_to_global(out_desc, [token, column], outgoing)
    hopper.tma.store_wait(0)


@gluon_kernel("tokens")
def _tiled_swiglu_kernel(
    out_ptr: Pointer,
    x_desc: Pointer,
    weight_desc: Pointer,
    out_desc: Pointer,
    weight_scale_ptr: Pointer,
    x_scale_ptr: Pointer,
    bias_ptr: Pointer,
    out_scale_ptr: Pointer,
    tokens: int,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PER_ROW: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = OUTPUTS // 2
    COLUMNS: tl.constexpr = weight_desc.block_shape[0]
    DEPTH: tl.constexpr = weight_desc.block_shape[1]
    ring = (
        allocate(x_desc.dtype, STAGES, 128, DEPTH),
        allocate(x_desc.dtype, STAGES, 2 * COLUMNS, DEPTH),
        make_signals(STAGES, 1),
        make_signals(STAGES, 2),
    )
    first = allocate(out_desc.dtype, 1, 64, COLUMNS).index(0)
    second = allocate(out_desc.dtype, 1, 64, COLUMNS).index(0)
    release_next(CHAINED)
    await_inputs(CHAINED)
    gl.warp_specialize(
        [
            (_multiply, (
                out_desc, first, ring, x_scale_ptr, weight_scale_ptr, bias_ptr, out_scale_ptr,
                tokens, WIDTH, INPUTS, PER_ROW, PER_TOKEN, gl.constexpr(0),
            )),
            (_multiply, (
                out_desc, second, ring, x_scale_ptr, weight_scale_ptr, bias_ptr, out_scale_ptr,
                tokens, WIDTH, INPUTS, PER_ROW, PER_TOKEN, gl.constexpr(1),
            )),
            (_fetch, ((x_desc, weight_desc), ring, tokens, WIDTH, INPUTS)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )  # fmt: skip


def tiled_swiglu(
    x: Activation,
    weight: Tensor,
    weight_scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    swiglu: bool,
    wanted: Fp8Input | None = None,
) -> Activation:
    """As `small_matmul`, for any number of tokens. The result's rows start at `COPY_UNIT`s."""
    assert swiglu
    values, (outputs, inputs), card = copyable(values_of(x)), weight.shape, hardware(weight.device)
    result, epilogue = prepare_epilogue(x, outputs, bias, swiglu, wanted)
    del epilogue["SWIGLU"]
    out, depth = epilogue.pop("out_ptr"), 128 // weight.itemsize
    tile_columns = choose_columns(len(out), outputs // 2, card)
    launch(
        _tiled_swiglu_kernel,
        (min(cdiv(len(out), 128) * cdiv(outputs // 2, tile_columns), card.processors),),
        out,
        describe(values, 128, depth),
        describe(weight, tile_columns, depth),
        describe(out, 64, tile_columns),
        weight_scale,
        INPUTS=inputs,
        PER_ROW=weight_scale is not None and len(weight_scale) > 1,
        STAGES=_STAGES[tile_columns],
        **epilogue,
    )
    return result

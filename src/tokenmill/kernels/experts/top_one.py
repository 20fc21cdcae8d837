"""Llama 4's routing for a few tokens: choosing, sorting, weighing and quantizing in one launch."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from tokenmill.kernels.experts.groups import NO_SLOT, Groups, sort_pairs_reference
from tokenmill.kernels.experts.routing import TAKEN, Routing, choose_experts_reference, ordered
from tokenmill.kernels.fp8 import (
    Activation,
    Fp8Input,
    empty_activation,
    quantize_reference,
    split_for,
    store_row,
)
from tokenmill.kernels.launch import (
    Block,
    Pointer,
    await_inputs,
    kernel,
    launch,
    next_power_of_2,
    release_next,
    tl,
    uses_triton,
)
from tokenmill.kernels.rows import row_place

TOP_ONE = Routing(1, "sigmoid", normalize=False, weighs_inputs=True)
MOST_TOKENS = 8  # the shortest tile of pairs, so that the shared expert is read once


def route_top_one_reference(
    logits: Tensor, x: Tensor, rows: Tensor, wanted: Fp8Input | None, shared: bool
) -> tuple[Activation, Groups]:
    slots, weights = choose_experts_reference(logits, TOP_ONE, rows)
    if shared:
        slots = torch.cat([slots + 1, 0 * slots], dim=1).masked_fill(slots < 0, NO_SLOT)
        weights = torch.cat([weights, torch.ones_like(weights)], dim=1)
    groups = sort_pairs_reference(slots, logits.shape[2] + shared)
    weighed = (x[:, None] * weights[..., None]).to(x.dtype).flatten(0, 1)
    if wanted is None or wanted.scale is None:
        return quantize_reference(weighed, wanted, x.dtype), groups
    by_pair = Fp8Input(wanted.scale[slots.view(-1, 1)])
    quantized = quantize_reference(weighed, by_pair, x.dtype)
    assert not isinstance(quantized, Tensor)
    return replace(quantized, scale=wanted.scale), groups


@kernel()
def _store_groups(
    slots: Block,
    tokens: Block,
    slots_ptr: Pointer,
    order_ptr: Pointer,
    counts_ptr: Pointer,
    SHARED: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
) -> None:
    token = tl.arange(0, slots.shape[0])
    pair, is_routed = token * (1 + SHARED), slots >= 0
    tl.store(slots_ptr + pair, slots, mask=token < tokens)
    if SHARED:
        tl.store(slots_ptr + pair + 1, tl.minimum(slots, 0), mask=token < tokens)
    if order_ptr is not None:
        slot = tl.arange(0, BLOCK_SLOTS)
        counts = tl.sum((slots[None, :] == slot[:, None]).to(tl.int32), axis=1)
        if SHARED:
            is_earlier = is_routed[None, :] & (token[None, :] < token[:, None])
            tl.store(order_ptr + tl.sum(is_earlier.to(tl.int32), axis=1), pair + 1, mask=is_routed)
            routed = tl.sum(is_routed.to(tl.int32))
            counts = tl.where(slot == 0, routed, counts)
            order_ptr += routed
        keys = slots * slots.shape[0] + token
        is_before = is_routed[None, :] & (keys[None, :] < keys[:, None])
        tl.store(order_ptr + tl.sum(is_before.to(tl.int32), axis=1), pair, mask=is_routed)
        tl.store(counts_ptr + slot, counts, mask=slot < SLOTS)


@kernel("tokens")
def _route_top_one_kernel(
    logits_ptr: Pointer,
    x_ptr: Pointer,
    rows_ptr: Pointer,
    out_ptr: Pointer,
    scale_ptr: Pointer,
    tokens: int,
    slots_ptr: Pointer,
    order_ptr: Pointer,
    counts_ptr: Pointer,
    SLOTS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    SHARED: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Every program routes every token, so none waits for another."""
    EXPERTS: tl.constexpr = SLOTS - SHARED
    pair, cols = row_place(WIDTH, BLOCK)
    own = pair // (1 + SHARED)
    token, expert = tl.arange(0, BLOCK_TOKENS), tl.arange(0, BLOCK_EXPERTS)[None, :]
    row = tl.load(rows_ptr + token, mask=token < tokens, other=-1)
    await_inputs(CHAINED)
    release_next(CHAINED)

    x = tl.load(x_ptr + own * WIDTH + cols, mask=cols < WIDTH, other=0.0)
    inside = (token < tokens)[:, None] & (expert < EXPERTS)
    logits = tl.zeros(inside.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        offsets = (split * tokens + token[:, None]) * EXPERTS + expert
        logits += tl.load(logits_ptr + offsets, mask=inside, other=0.0)
    keys = tl.where(expert < EXPERTS, ordered(logits), TAKEN)
    best = tl.min(tl.where(keys == tl.max(keys, axis=1)[:, None], expert, EXPERTS), axis=1)

    slot = tl.sum(tl.where(token == own, best + SHARED, 0))
    is_chosen = (token == own)[:, None] & (expert == best[:, None])
    weight = tl.sigmoid(tl.sum(tl.where(is_chosen, logits, 0.0)))
    if SHARED:
        slot, weight = tl.where(pair % 2 == 0, slot, 0), tl.where(pair % 2 == 0, weight, 1.0)
    if scale_ptr is not None and SPAN == 0:
        scale_ptr += slot
    weighed = (x.to(tl.float32) * weight).to(x.dtype)  # rounded as on the way for many tokens
    store_row(out_ptr, scale_ptr, weighed.to(tl.float32), WIDTH, SPAN)

    if tl.program_id(0) == 0:
        slots = tl.where(row >= 0, best + SHARED, -1)
        _store_groups(slots, tokens, slots_ptr, order_ptr, counts_ptr, SHARED, SLOTS, BLOCK_SLOTS)


def route_top_one(
    logits: Tensor, x: Tensor, rows: Tensor, wanted: Fp8Input | None, *, shared: bool
) -> tuple[Activation, Groups]:
    """Logits [splits, tokens, experts] -> each pair's input, and the pairs' groups.

    With `shared`, slot 0 holds an expert that is every token's second choice, at full weight, and
    slot n + 1 holds expert n. A fixed scale is [slots].
    """
    if not uses_triton(x):
        return route_top_one_reference(logits, x, rows, wanted, shared)
    (splits, tokens, experts), width = logits.shape, x.shape[1]
    assert tokens <= MOST_TOKENS and x.is_contiguous()
    slots = rows.new_empty(tokens, 1 + shared)
    groups = Groups(slots, experts + shared)
    if tokens > 1:
        order, counts = slots.new_empty(groups.pairs), slots.new_empty(groups.num_slots)
        groups = replace(groups, order=order, counts=counts)
    result, out, scale = empty_activation(groups.pairs, width, wanted, x.dtype, x.device)
    split = split_for(width, wanted)
    launch(
        _route_top_one_kernel,
        split.grid(groups.pairs),
        logits,
        x,
        rows,
        out,
        scale,
        tokens,
        **groups.arguments(),
        SHARED=int(shared),
        SPLITS=splits,
        BLOCK_TOKENS=1 if tokens == 1 else MOST_TOKENS,
        BLOCK_EXPERTS=next_power_of_2(experts),
        **split.arguments,
    )
    return result, groups

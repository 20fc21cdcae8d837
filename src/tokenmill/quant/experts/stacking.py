"""From the experts of a checkpoint, one at a time, to the weights of all slots."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import is_dataclass, replace
from functools import reduce
from operator import itemgetter, or_
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from tokenmill.kernels.fp8 import group_within
from tokenmill.kernels.fp8_matmul.scales import SHORTEST_RUN, WeightScales
from tokenmill.kernels.launch import uses_triton
from tokenmill.parallel.ranks import ALONE, Ranks
from tokenmill.quant.experts.base import ExpertWeights
from tokenmill.quant.experts.fp8 import Fp8Experts
from tokenmill.quant.experts.in_turn import ExpertsInTurn
from tokenmill.quant.experts.nvfp4_native import FailedTrialError, NativeNvfp4Experts
from tokenmill.quant.experts.plain import PlainExperts
from tokenmill.quant.experts.separate import SeparateExperts
from tokenmill.quant.experts.smoothed import SmoothedExperts
from tokenmill.quant.experts.tiled import TiledExperts
from tokenmill.quant.formats.base import Extras, LinearWeight, tensors_in
from tokenmill.quant.formats.fp8 import Fp8Weight
from tokenmill.quant.formats.nvfp4_native import NativeNvfp4Weight
from tokenmill.quant.formats.plain import PlainWeight
from tokenmill.quant.formats.separate import SeparateWeights
from tokenmill.quant.formats.smoothed import SmoothedWeight
from tokenmill.quant.formats.tiled import TiledFourBit
from tokenmill.quant.loading import StoredLinear
from tokenmill.quant.placement import apart_from_weights

Weight = TypeVar("Weight", bound=LinearWeight)
# The weights by slot, and for the log why they are not in the format that one would expect.
Loaded = tuple[ExpertWeights, str | None]


class CannotStackError(Exception):
    """No one kernel multiplies all these experts."""


def load_experts(
    experts: Sequence[StoredLinear],
    device: torch.device,
    ranks: Ranks = ALONE,
    may_move: bool = False,
) -> Loaded:
    """`ranks` hold the other experts. All get one layout, so that any expert fits any slot."""
    remark = remark_on(experts)
    if not may_move and not uses_triton(torch.empty(0, device=device)):
        return ExpertsInTurn(tuple(each.load() for each in experts)), remark
    try:
        stack = _stack_alike(experts, device, ranks)
    except CannotStackError as error:
        remark = f"decoded once, as {error}"
    else:
        for scale in stack.shared_scales:
            scale.copy_(ranks.maximum(scale))
        return stack, remark
    return _stack(len(experts), lambda slot: PlainWeight(experts[slot].decode()), device), remark


def remark_on(experts: Sequence[StoredLinear]) -> str | None:
    return next((each.remark for each in experts if each.remark), None)


class SharedFirst(NamedTuple):
    """Three views of one stack, whose slot 0 holds a shared expert."""

    whole: ExpertWeights
    shared: LinearWeight
    routed: ExpertWeights


def load_behind(
    shared: LinearWeight, experts: Sequence[StoredLinear], device: torch.device
) -> SharedFirst | None:
    """None unless one kernel multiplies them all. Slot 0 is sure to be aligned for cuBLAS."""
    if not uses_triton(torch.empty(0, device=device)):
        return None
    with apart_from_weights(device):
        if _layout_of(experts[0].prepare()) != _layout_of(shared):
            return None
    try:
        stack = stack_weights(
            1 + len(experts), lambda slot: experts[slot - 1].prepare() if slot else shared, device
        )
        first, rest = (_map_tensors(itemgetter(at), stack) for at in (0, slice(1, None)))
        return SharedFirst(as_experts(stack), first, as_experts(rest))
    except (CannotStackError, FailedTrialError):
        return None


def _stack_alike(
    experts: Sequence[StoredLinear], device: torch.device, ranks: Ranks
) -> ExpertWeights:
    """Experts seldom differ in their extras, so only then are they read more than once."""
    try:
        return _stack_like_other_ranks(experts, Extras.NONE, device, ranks)
    except CannotStackError:
        with apart_from_weights(device):
            own = reduce(or_, (each.prepare().extras for each in experts))
        extras = Extras(reduce(or_, ranks.compare(own.value)[:, 0].tolist()))
        if not extras:
            raise
    return _stack_like_other_ranks(experts, extras, device, ranks)


def _stack_like_other_ranks(
    experts: Sequence[StoredLinear], extras: Extras, device: torch.device, ranks: Ranks
) -> ExpertWeights:
    """Fails on all ranks or on none."""
    try:
        stack = _stack(len(experts), lambda slot: experts[slot].prepare(extras), device)
    except CannotStackError:
        ranks.compare(-1)
        raise
    digest = zlib.crc32(repr(_layout_of(stack)).encode())
    if (ranks.compare(digest) != digest).any():
        raise CannotStackError("the experts of different ranks differ in format")
    return stack


def _stack(count: int, make: Callable[[int], LinearWeight], device: torch.device) -> ExpertWeights:
    if not uses_triton(torch.empty(0, device=device)):
        stack = stack_weights(count, lambda slot: _map_tensors(Tensor.to_dense, make(slot)), device)
        return ExpertsInTurn(tuple(_map_tensors(itemgetter(n), stack) for n in range(count)))
    with suppress(FailedTrialError):
        return as_experts(stack_weights(count, make, device))
    return as_experts(stack_weights(count, make, device))  # now prepared for other kernels


def stack_weights(count: int, make: Callable[[int], Weight], device: torch.device) -> Weight:
    """The same dataclass, each of its tensors with a new first axis of slots."""
    with apart_from_weights(device):
        first = make(0)
    stack: Weight = _map_tensors(lambda each: each.new_empty(count, *each.shape), first)
    layout = _layout_of(first)
    with apart_from_weights(device):
        for slot in range(count):
            weight = make(slot) if slot else first
            if _layout_of(weight) != layout:
                raise CannotStackError(f"experts 0 and {slot} differ in format")
            for slots, own in zip(tensors_in(stack), tensors_in(weight), strict=True):
                slots[slot] = own
    return stack


def as_experts(stacked: LinearWeight) -> ExpertWeights:
    match stacked:
        case PlainWeight():
            return PlainExperts(stacked.values)
        case Fp8Weight():
            _check_blocks(stacked)
            return Fp8Experts.of(stacked, _map_tensors(lambda each: each[0], stacked).title)
        case TiledFourBit():
            return TiledExperts.of(stacked)
        case NativeNvfp4Weight():
            return NativeNvfp4Experts.of(stacked)
        case SmoothedWeight():
            return SmoothedExperts(as_experts(stacked.inner), stacked.factors)
        case SeparateWeights():
            return SeparateExperts(tuple(map(as_experts, stacked.parts)))
    raise TypeError(f"no stack holds {type(stacked).__name__}")


def _check_blocks(stacked: Fp8Weight) -> None:
    group = group_within(stacked.input_format, stacked.values.shape[-1])
    run = WeightScales(stacked.scales, stacked.block).run_length(group)
    if run and run < SHORTEST_RUN:
        raise CannotStackError(f"their blocks are not a multiple of {SHORTEST_RUN} columns wide")


def _layout_of(weight: LinearWeight | ExpertWeights) -> object:
    return _map_tensors(lambda each: (each.shape, each.dtype), weight)


def _map_tensors(function: Callable[[Tensor], object], value: Any) -> Any:
    """In the order of `tensors_in`."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple):
        return tuple(_map_tensors(function, each) for each in value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{k: _map_tensors(function, v) for k, v in vars(value).items()})
    return value

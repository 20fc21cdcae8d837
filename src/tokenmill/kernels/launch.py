"""The one door to Triton: whether to use it, on what hardware, and how to launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from tokenmill.garbage import without_collections

try:
    import triton
    import triton.language as tl
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError:  # Triton has no wheels beyond Linux; the references run without it
    triton = tl = gdc_launch_dependents = gdc_wait = TensorDescriptor = None

__all__ = ["TensorDescriptor", "tl", "triton"]  # kernels must import without Triton too

if TYPE_CHECKING or tl is None:
    Pointer: TypeAlias = Any  # a tensor argument, as a kernel sees it
    Block: TypeAlias = Any  # a value inside a kernel
else:  # Triton evaluates a kernel's annotations, and accepts only its own types
    Pointer = Block = tl.tensor

_triton_override: ContextVar[bool | None] = ContextVar("triton_override", default=None)
_compiling: ContextVar[list[Any] | None] = ContextVar("compiling", default=None)


def kernel(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    """`triton.jit`. Arguments named as `varying` never cause a recompile, whatever their value."""
    if triton is None:
        return lambda function: function
    decorate: Callable[[Callable[..., Any]], Any] = triton.jit(do_not_specialize=list(varying))
    return decorate


# The interpreter runs no inline PTX, so a kernel that has some gives it the same in plain Triton.
INTERPRETED = None if triton is None else tl.constexpr(triton.knobs.runtime.interpret)


@dataclass(frozen=True)
class Hardware:
    capability: int  # 90 for Hopper
    processors: int
    shared_memory: int  # bytes that one program may use

    @property
    def has_fp8(self) -> bool:
        """Whether kernels know the E4M3 type, as the interpreter does and Ampere does not."""
        return not 0 < self.capability < 89


INTERPRETER = Hardware(capability=0, processors=4, shared_memory=1 << 20)
SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}

_posed_capability: int | None = None  # not a context variable: engines step in their own thread


def hardware(device: torch.device) -> Hardware:
    """The card that kernels and formats are chosen for."""
    card = _installed(device)
    if _posed_capability is None:
        return card
    return Hardware(_posed_capability, card.processors, SHARED_MEMORY[_posed_capability])


@contextmanager
def posing_as(capability: int) -> Iterator[None]:
    """Choose as on another generation of GPU, in every thread. For tests and benchmarks.

    Weights are prepared for a card, so an engine must both start and run inside.
    """
    global _posed_capability
    before, _posed_capability = _posed_capability, capability
    try:
        yield
    finally:
        _posed_capability = before


@functools.cache
def _installed(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return INTERPRETER
    card: Any = torch.cuda.get_device_properties(device)
    return Hardware(
        card.major * 10 + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin
    )


def uses_triton(tensor: torch.Tensor) -> bool:
    """Kernels on a GPU, references elsewhere."""
    override = _triton_override.get()
    return tensor.is_cuda if override is None else override


@contextmanager
def forcing_triton(enabled: bool) -> Iterator[None]:
    """Choose kernels or references whatever the device. On a CPU, set TRITON_INTERPRET=1 first."""
    token = _triton_override.set(enabled)
    try:
        yield
    finally:
        _triton_override.reset(token)


def launch(function: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run a kernel whose first argument is a tensor and whose last is `CHAINED: tl.constexpr`.

    From Hopper on, a kernel may start as soon as the one before it has called `release_next`,
    when several before it may still run. Until it has called `await_inputs`, as one of its programs
    must, it may write nothing, and read only weights and the step's layout. So a kernel that writes
    either of those never calls `release_next`.
    """
    device = args[0].device
    chained = hardware(device).capability >= 90 and _installed(device).capability >= 90
    if chained:
        options["launch_pdl"] = True
    if (pending := _compiling.get()) is not None:
        pending.append(function.warmup(*args, grid=grid, CHAINED=chained, **options))
    else:
        function[grid](*args, CHAINED=chained, **options)


@contextmanager
def compiling_in_parallel() -> Iterator[list[Any]]:
    """Inside, `launch` only compiles, on every core. Outputs are left unwritten."""
    compiled: list[Any] = []
    token = _compiling.set(compiled)
    try:
        # In some releases of Python, `ast.parse` fails if a collection switches threads in it.
        with without_collections(), ThreadPoolExecutor() as pool:
            with triton.AsyncCompileMode(pool):
                yield compiled
            compiled[:] = {each.result() if hasattr(each, "result") else each for each in compiled}
            # Triton 3.6 also builds a C launcher per kernel, one by one unless they are cached.
            build_launcher = triton.runtime.driver.active.launcher_cls
            list(pool.map(lambda each: build_launcher(each.src, each.metadata), compiled))
    finally:
        _compiling.reset(token)


@kernel()
def await_inputs(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        gdc_wait()


@kernel()
def release_next(CHAINED: tl.constexpr) -> None:
    """Let the next kernel take its place on the chip. It still waits for this one's results."""
    if CHAINED:
        gdc_launch_dependents()


@kernel()
def prefetch(ptrs: Block, CHAINED: tl.constexpr) -> None:
    """Bring the lines at these addresses into L2, which is safe even before they are written."""
    if CHAINED:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1];", "=r,l", [ptrs], tl.int32, is_pure=False, pack=1
        )


def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()

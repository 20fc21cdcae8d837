"""How fast this device can read memory and multiply matrices, measured on the spot."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from itertools import pairwise

import torch

from tokenmill.bench.floor import Ceilings
from tokenmill.kernels.bandwidth import BLOCK_SIZE, block_sums
from tokenmill.kernels.launch import hardware

# Each is far larger than the caches, and long enough to hide the cost of a launch.
GPU_READ_BYTES = 4 << 30
CPU_READ_BYTES = 1 << 30
GPU_MATMUL_SIZE = 8192

REPEATS = 10
CPU_SECONDS = 0.25  # for each measurement; a CPU stops repeating after this


def measure_ceilings(device: torch.device, formats: Iterable[str]) -> Ceilings:
    """Call while no engine holds the device's memory. `formats` are torch's names, or "fp8"."""
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        _free_memory()
        ceilings = Ceilings(
            read=_read_rate(device),
            matmul={name: _matmul_rate(device, name) for name in sorted(set(formats))},
        )
        _free_memory()
    return ceilings


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _read_rate(device: torch.device) -> float:
    on_gpu = device.type == "cuda"
    size = min(GPU_READ_BYTES, torch.cuda.mem_get_info()[0] // 2) if on_gpu else CPU_READ_BYTES
    row = _random((BLOCK_SIZE,), device)
    blocks = row.repeat(size // row.nbytes, 1)
    seconds = _best_seconds(lambda: block_sums(blocks), device)
    if not on_gpu:  # BLAS reads faster than torch's reduction on some processors
        seconds = min(seconds, _best_seconds(lambda: blocks @ row, device))
    return blocks.nbytes / seconds


def _matmul_rate(device: torch.device, number_format: str) -> float:
    if number_format == "fp8" and hardware(device).capability < 89:
        # No FP8 units: the operands are widened first.
        return max(_matmul_rate(device, wider) for wider in ("bfloat16", "float32"))
    if device.type == "cuda":
        _free_memory()  # or cuBLAS's lasting workspace pins a large freed block
        size = GPU_MATMUL_SIZE
    else:
        size = 1024 if torch.get_num_threads() <= 8 else 2048
    operands = _random((2, size, size), device)
    if number_format == "fp8":
        a, b = operands.to(torch.float8_e4m3fn)
        one = torch.ones((), device=device)
        seconds = _best_seconds(
            lambda: torch._scaled_mm(
                a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True
            ),
            device,
        )
    else:
        a, b = operands.to(getattr(torch, number_format))
        seconds = _best_seconds(lambda: a @ b.T, device)
    return 2 * size**3 / seconds


def _random(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Zeros would not do: they draw less power, so a card clocks higher on them."""
    return torch.randn(shape, device=device, generator=torch.Generator(device).manual_seed(0))


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """The fastest run, since a ceiling is what the device can do at best."""
    return min(_gpu_seconds(work) if device.type == "cuda" else _cpu_seconds(work))


def _gpu_seconds(work: Callable[[], object]) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEATS + 1)]
    for event in events:  # the first run, which compiles, comes before the first event
        work()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in pairwise(events)]


def _cpu_seconds(work: Callable[[], object]) -> list[float]:
    seconds: list[float] = []
    while len(seconds) < 2 or (len(seconds) < REPEATS and sum(seconds) < CPU_SECONDS):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return seconds

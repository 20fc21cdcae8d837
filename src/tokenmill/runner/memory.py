"""The memory plan: what is left for the KV cache once everything else has its share."""

from dataclasses import dataclass

import psutil
import torch

from tokenmill.config.settings import Settings
from tokenmill.errors import SettingsError

GIB = 1 << 30
# What torch's allocator does not see: the CUDA context, loaded kernels, and each graph.
DRIVER_BYTES = GIB
GRAPH_BYTES = 4 << 20
NCCL_BYTES = GIB  # of its buffers, with several ranks
TABLE_BYTES = 2 * GIB  # the most for page tables, unless the context is set
CPU_CACHE_BYTES = 4 * GIB  # only pages that have been used take real memory


@dataclass(frozen=True)
class Needs:
    """Bytes on a GPU, measured on this process alone."""

    weights: int
    workspace: int  # the largest step, the sequences' state, the graphs and the driver


def cache_budget(settings: Settings, needs: Needs, free: int, total: int) -> int:
    """Bytes for the KV cache on a GPU. `free` is with the weights loaded and nothing else.

    Other processes never count as our use; they matter only if they leave too little.
    """
    if settings.kv_cache_memory_bytes is not None:
        return settings.kv_cache_memory_bytes
    available = free - needs.workspace
    if settings.free_gpu_memory_fraction is not None:
        return int(available * settings.free_gpu_memory_fraction)
    allowed = int(total * settings.gpu_memory_utilization) - needs.weights - needs.workspace
    return min(allowed, available)


def cpu_cache_budget(settings: Settings, ranks_on_machine: int = 1) -> int:
    if settings.kv_cache_memory_bytes is not None:
        return settings.kv_cache_memory_bytes
    available: int = psutil.virtual_memory().available
    return min(CPU_CACHE_BYTES, available // 2 // ranks_on_machine)


def check_fits_in_ram(weight_bytes: int) -> None:
    """Linux would grant the memory, and then kill the process while it loads."""
    total = psutil.virtual_memory().total + psutil.swap_memory().total
    if weight_bytes > total:
        raise SettingsError(
            f"the weights need {gib(weight_bytes)}, and this machine has {gib(total)} of memory: "
            "use a smaller model or, if it is not quantized, dtype='bfloat16' or quantization='fp8'"
        )


def keep_freed_ram() -> None:
    """Spare each step on a CPU the page faults of its temporaries.

    glibc hands freed blocks back to the system unless it has seen a larger one, up to 32 MiB.
    """
    torch.empty(31 << 20, dtype=torch.uint8)


def is_out_of_memory(error: RuntimeError) -> bool:
    """The CPU's allocator has no error type of its own."""
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def held_bytes() -> int:
    """What torch holds on the current GPU once it has given back all that it can."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def gib(size: int) -> str:
    return f"{size / GIB:.2f} GiB"

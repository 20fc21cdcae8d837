"""Compile kernels for a GPU that is not there, through their real launchers.

In a process without TRITON_INTERPRET, and on CPU tensors:

    with compiling_for(90) as compiled:
        swiglu(torch.empty(4, 256, dtype=torch.bfloat16))
    print([(each.name, each.metadata.shared) for each in compiled])
"""

from contextlib import contextmanager
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from tokenmill.kernels import launch

PROCESSORS = {80: 108, 89: 128, 90: 132, 100: 148}
CARDS = {
    capability: launch.Hardware(capability, processors, launch.SHARED_MEMORY[capability])
    for capability, processors in PROCESSORS.items()
}


class AbsentDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # kernels are cached by device

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        return None


@contextmanager
def compiling_for(capability):
    triton.runtime.driver.set_active(AbsentDriver(capability))
    launch._installed.cache_clear()
    with (
        mock.patch.object(launch, "INTERPRETER", CARDS[capability]),
        launch.forcing_triton(True),
        launch.compiling_in_parallel() as compiled,
    ):
        yield compiled
    launch._installed.cache_clear()


def keep_to_first_variants():
    """From now on, a kernel's first variant stands in for its others."""
    firsts, warmup = {}, triton.JITFunction.warmup

    def warm_up_once(kernel, *args, **options):
        if kernel.fn not in firsts:
            firsts[kernel.fn] = warmup(kernel, *args, **options)
        return firsts[kernel.fn]

    triton.JITFunction.warmup = warm_up_once

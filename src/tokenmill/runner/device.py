"""Choosing a device and a dtype, and finding what the machine lacks before any weights load."""

import logging
import os
import platform
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import torch

from tokenmill.config.files import expand_home
from tokenmill.config.settings import Settings
from tokenmill.errors import SettingsError
from tokenmill.kernels.launch import hardware

logger = logging.getLogger(__name__)

_OR_CPU = "or set device='cpu'"


def check_machine(settings: Settings) -> torch.device:
    """The device to run on, once it is known to work."""
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise SettingsError(f"device is {settings.device!r}, but torch finds no CUDA device")
    if find_spec("triton") is None:
        if settings.device != "auto":
            raise SettingsError(f"a GPU needs Triton, which is for Linux: install it, {_OR_CPU}")
        logger.warning("Running on the CPU: a GPU needs Triton, which is not installed")
        return torch.device("cpu")

    index = int(settings.device.partition(":")[2] or torch.cuda.current_device())
    if index >= (count := torch.cuda.device_count()):
        raise SettingsError(f"device is {settings.device!r}, but torch finds only {count} GPU(s)")
    device = torch.device("cuda", index)
    if hardware(device).capability < 80:
        raise SettingsError(f"{device_name(device)} is too old: use Ampere or newer, {_OR_CPU}")
    check_triton_toolchain()
    return device


def check_triton_toolchain() -> None:
    """Triton builds a small C module at run time, and keeps kernels in a folder."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        raise SettingsError(
            f"Triton needs a C compiler, and {' or '.join(compilers)} was not found: "
            f"install one (apt install gcc) or point CC at it, {_OR_CPU}"
        )
    if not (header := Path(sysconfig.get_path("include"), "Python.h")).is_file():
        raise SettingsError(
            f"Triton needs Python's headers, and {header} is missing: "
            f"install them (apt install python3-dev), {_OR_CPU}"
        )
    home = expand_home(os.environ.get("TRITON_HOME", "~"))
    cache = Path(os.environ.get("TRITON_CACHE_DIR", home / ".triton" / "cache"))
    try:
        cache.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache).close()
    except OSError as error:
        os.environ["TRITON_CACHE_DIR"] = tempfile.mkdtemp(prefix="tokenmill-kernels-")
        logger.warning(
            "The kernel cache %s is not writable (%s), so every start compiles again. "
            "Point TRITON_CACHE_DIR at a writable folder.",
            cache,
            error.strerror,
        )


def choose_dtype(setting: str, stored: object, device: torch.device) -> torch.dtype:
    if setting != "auto":
        chosen: torch.dtype = getattr(torch, setting)
        return chosen
    if device.type == "cuda":
        return torch.float16 if stored == torch.float16 else torch.bfloat16
    # Without instructions for it, bfloat16 is several times slower than float32 in a batch.
    is_native = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_native and stored == torch.bfloat16 else torch.float32


@contextmanager
def sparing_openmp() -> Iterator[None]:
    """Compute on one thread inside, if a second team of threads would outnumber the cores.

    Each thread that computes in parallel gets an OpenMP team for life. Once teams outnumber the
    cores, all of them sleep between operations, and a step on the CPU takes a fifth longer.
    """
    threads = torch.get_num_threads()
    if 2 * threads > (os.cpu_count() or 1):
        torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"

"""Gluon, Triton's lower level. It has no interpreter, so each kernel has a twin in plain Triton."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

from tokenmill.kernels.launch import INTERPRETED, Hardware, triton

# Gluon is experimental, so under any other release the twins run.
_KNOWN_RELEASES = ("3.6.", "3.7.", "3.8.")

gluon: Any = None
gl: Any = None
hopper: Any = None
barrier: Any = None
descriptors: Any = None
if triton is not None and not INTERPRETED and triton.__version__.startswith(_KNOWN_RELEASES):
    gluon = import_module("triton.experimental.gluon")
    gl = import_module("triton.experimental.gluon.language")
    hopper = import_module("triton.experimental.gluon.language.nvidia.hopper")
    descriptors = import_module("triton.experimental.gluon.nvidia.hopper")
    barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # its name in Triton 3.6

__all__ = ["barrier", "descriptors", "gl", "hopper"]


def gluon_kernel(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    """As `launch.kernel`."""
    if gluon is None:
        return lambda function: function
    decorate: Callable[[Callable[..., Any]], Any] = gluon.jit(do_not_specialize=list(varying))
    return decorate


def runs_hopper_gluon(card: Hardware) -> bool:
    return gluon is not None and card.capability == 90

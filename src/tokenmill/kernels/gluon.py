"""Gluon, Triton's lower level. It has no interpreter, so each kernel has a twin in plain Triton."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tokenmill.kernels.launch import INTERPRETED, Hardware, triton

gluon: Any = None
gl: Any = None
hopper: Any = None
barrier: Any = None
if triton is not None and not INTERPRETED:
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia import hopper

    barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # its name in Triton 3.6

__all__ = ["barrier", "gl", "hopper"]


def gluon_kernel(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    """As `launch.kernel`."""
    if gluon is None:
        return lambda function: function
    decorate: Callable[[Callable[..., Any]], Any] = gluon.jit(do_not_specialize=list(varying))
    return decorate


def runs_hopper_gluon(card: Hardware) -> bool:
    return gluon is not None and card.capability == 90

"""Keeping the garbage collector from running at a bad moment."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# A step's short-lived objects must not start a collection by themselves.
_YOUNG_OBJECTS = 20_000


def settle_garbage() -> None:
    """Call once start-up is over. A collection that visits all of it takes tenths of a second."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


@contextmanager
def without_collections() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

"""Putting off Python's full garbage collections while a graph is built.

Each walks every object of the process, and a growing graph sets off one after another, which would
be a quarter of the time to compile it. Young objects are still collected meanwhile.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**31 - 2


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Of several threads, the first to enter restores the setting, unless the host changed it."""
    before = gc.get_threshold()
    paused = (*before[:2], _NEVER)
    try:
        if before != paused:
            gc.set_threshold(*paused)
        yield
    finally:
        if before != paused == gc.get_threshold():
            gc.set_threshold(*before)

"""Sharing work on weights among threads, since NumPy does it without the GIL."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import numpy as np

from convopt.support.interrupts import uninterrupted

Item = TypeVar("Item")
Result = TypeVar("Result")

_FEWEST_SHARED_BYTES = 8 << 20  # small layers spend their time in Python
_MOST_THREADS = 4  # each holds a layer's intermediate arrays


def map_weights(
    function: Callable[[Item], Result], layers: Iterable[Item], total_bytes: int, threads: int
) -> list[Result]:
    """Overflow and underflow pass silently in every thread, whatever the host's `np.seterr`."""
    layers, function = list(layers), np.errstate(all="ignore")(function)
    if threads > 1 and total_bytes > _FEWEST_SHARED_BYTES:
        # Python starts no pool once the main thread has ended, though a service's may go on.
        with suppress(RuntimeError):
            return _map_in_pool(function, layers, min(threads, _MOST_THREADS))
    return list(map(function, layers))


@uninterrupted
def _map_in_pool(
    function: Callable[[Item], Result], layers: list[Item], threads: int
) -> list[Result]:
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, layers))

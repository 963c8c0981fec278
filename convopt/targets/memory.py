"""Refusing a run that would not fit in memory.

Linux grants an allocation beyond a container's limit, and kills the process when that is used.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from convopt.errors import InputError
from convopt.targets import cgroups

if sys.platform != "win32":
    import resource

SMALLEST_CHECKED = 32 << 20  # bytes; reading the limits takes longer than a small run
_MEMINFO = Path("/proc/meminfo")


def check_total_memory(needed: int) -> None:
    """Refuse what could never fit, whatever else were freed."""
    if needed >= SMALLEST_CHECKED and needed > (limit := min(_limits(), default=needed)):
        raise InputError(
            f"a run needs {needed >> 20} MiB, and this process may use {limit >> 20} MiB"
        )


def check_free_memory(needed: int) -> None:
    """Refuse what does not fit now."""
    if needed >= SMALLEST_CHECKED and needed > (free := min(_free(), default=needed)):
        raise InputError(f"a run needs {needed >> 20} MiB more, and {free >> 20} MiB are free")


def out_of_memory(error: MemoryError) -> InputError:
    return InputError(f"a run needs more memory than this process can get: {error}".rstrip(": "))


def _limits() -> Iterator[int]:
    yield from (limit for limit, _ in cgroups.memory_limits())
    if sys.platform != "win32":
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield limit


def _free() -> Iterator[int]:
    """Under a resource limit an allocation just fails, so those need no forecast."""
    yield from (max(0, free) for _, free in cgroups.memory_limits())
    if "MemAvailable" in (kibibytes := cgroups.read_figures(_MEMINFO)):
        yield (kibibytes["MemAvailable"] + kibibytes.get("SwapFree", 0)) << 10

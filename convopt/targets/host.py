"""The machine that this process runs on."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm

from convopt.errors import OptionError
from convopt.interrupts import uninterrupted
from convopt.targets.cgroups import cpu_quotas
from convopt.targets.files import built_in
from convopt.targets.target import Target

_WIDEST_FIRST = ("x86-64-v4", "x86-64-v3", "x86-64-v2", "cortex-a76", "cortex-a53")
_EXTRAS = {"x86-64-v4": ("avx512vnni", "avx512vbmi", "avx512bf16"), "x86-64-v3": ("avxvnni",)}
MOST_THREADS = 256
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_CACHE_INDEXES = {"l1_bytes": 0, "l2_bytes": 2, "l3_bytes": 3}


def host_target() -> Target:
    """The widest built-in target that runs here, with this machine's cores and caches."""
    return replace(_host_processor(), cores=usable_cores())


def runs_here(target: Target) -> bool:
    architecture = process_triple().split("-")[0].replace("arm64", "aarch64")
    return target.architecture == architecture and _host_features().issuperset(target.features)


@cache
@uninterrupted
def process_triple() -> str:
    return str(llvm.get_process_triple())


def checked_threads(threads: Any, target: Target) -> int:
    """None, or onnxruntime's 0, means the target's cores."""
    if threads is None or threads == 0:
        return min(target.cores, MOST_THREADS)
    if not isinstance(threads, Integral) or not 1 <= int(threads) <= MOST_THREADS:
        raise OptionError(
            f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}"
        )
    return int(threads)


def usable_cores() -> int:
    """Threads beyond the affinity mask or a container's CPU quota only wait for each other."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *cpu_quotas()]) or 1


@cache
def _host_processor() -> Target:
    for name in _WIDEST_FIRST:
        base = built_in(name)
        if runs_here(base):
            found = {
                key: size for key, index in _CACHE_INDEXES.items() if (size := _cache_bytes(index))
            }
            sources = {**base.sources, **dict.fromkeys(["cores", *found], "read from this machine")}
            extras = [name for name in _EXTRAS.get(base.name, ()) if name in _host_features()]
            found["features"] = (*base.features, *extras)
            # AMD's cores, which alone have SSE4a, add in pipes of their own, beside the FMAs.
            if base.registers >= 32 and "sse4a" in _host_features():
                found["variants"], sources["variants"] = ("paired",), "read from this machine"
            return replace(
                base, name="host", description=f"This machine, as {name}", sources=sources, **found
            )
    raise OptionError(f"no built-in target runs on this CPU ({process_triple()})")


@cache
@uninterrupted
def _host_features() -> frozenset[str]:
    # Every AArch64 CPU has NEON, though not every system lists it.
    present = {name for name, on in llvm.get_host_cpu_features().items() if on}
    return frozenset({*present, "neon"})


def _cache_bytes(index: int) -> Any:
    with suppress(OSError, ValueError):
        return int((_CACHES / f"index{index}/size").read_text().strip().removesuffix("K")) * 1024
    return None

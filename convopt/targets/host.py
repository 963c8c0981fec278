"""The machine that this process runs on."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from llvmlite import binding as llvm

from convopt.errors import OptionError
from convopt.targets.target import BUILT_IN, Target, read_target

_WIDEST_FIRST = ("x86-64-v4", "x86-64-v3", "x86-64-v2", "cortex-a76", "cortex-a53")
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_CGROUP = Path("/sys/fs/cgroup")


def host_target() -> Target:
    """The widest built-in target that runs here, with this machine's cores and caches."""
    return replace(_host_processor(), cores=usable_cores())


def runs_here(target: Target) -> bool:
    architecture = llvm.get_process_triple().split("-")[0].replace("arm64", "aarch64")
    return target.architecture == architecture and _host_features().issuperset(target.features)


def usable_cores() -> int:
    """Threads beyond the affinity mask or a container's CPU quota only wait for each other."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            text = " ".join((_CGROUP / name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                cores = min(cores or 1, quota // period)
    return cores or 1


@cache
def _host_processor() -> Target:
    for name in _WIDEST_FIRST:
        base = read_target(BUILT_IN / f"{name}.toml")
        if runs_here(base):
            l1_bytes, l2_bytes = _cache_bytes(0, base.l1_bytes), _cache_bytes(2, base.l2_bytes)
            return replace(base, name="host", l1_bytes=l1_bytes, l2_bytes=l2_bytes)
    raise OptionError(f"no built-in target runs on this CPU ({llvm.get_process_triple()})")


@cache
def _host_features() -> frozenset[str]:
    # Every AArch64 CPU has NEON, though not every system lists it.
    present = {name for name, on in llvm.get_host_cpu_features().items() if on}
    return frozenset({*present, "neon"})


def _cache_bytes(index: int, default: int) -> int:
    try:
        return int((_CACHES / f"index{index}/size").read_text().strip().removesuffix("K")) * 1024
    except (OSError, ValueError):
        return default

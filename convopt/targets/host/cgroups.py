"""The limits that Linux's control groups, of either version, put on this process."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_PROCESS = Path("/proc/self")
# For versions 2 and 1: the limit, the use, and the statistics that count the cache of files.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def cpu_quotas() -> Iterator[int]:
    """The whole cores that each group allows."""
    for folder in _folders("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                text = " ".join((folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota // period


def memory_limits() -> Iterator[tuple[int, int]]:
    """Each group's limit, and the bytes left under it. Cached files would make way."""
    for folder in _folders("memory"):
        for limit_file, use_file, caches in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
                statistics = read_figures(folder / "memory.stat")
                yield limit, limit - used + sum(statistics.get(name, 0) for name in caches)


def read_figures(path: Path) -> dict[str, int]:
    """One of the kernel's tables of a name and a number a line; empty if it cannot be read."""
    with suppress(OSError, ValueError):
        rows = map(str.split, path.read_text().splitlines())
        return {name.rstrip(":"): int(number) for name, number, *_ in rows}
    return {}


@cache
def _folders(controller: str) -> list[Path]:
    """The process's group and those around it, as far out as a container lets it see."""
    folders: list[Path] = []
    with suppress(OSError, ValueError):
        lines = (line.split(":", 2) for line in _read("cgroup"))
        groups = {name: Path(group) for _, names, group in lines for name in names.split(",")}
        for mount in map(str.split, _read("mountinfo")):
            root, place, kind, options = mount[3], mount[4], mount[-3], mount[-1].split(",")
            if kind == "cgroup2" or (kind == "cgroup" and controller in options):
                group = groups.get("" if kind == "cgroup2" else controller, Path(root))
                inner = group.relative_to(root) if group.is_relative_to(root) else Path()
                folders += [place / each for each in (inner, *inner.parents)]
    return folders


def _read(name: str) -> list[str]:
    return (_PROCESS / name).read_text(errors="surrogateescape").splitlines()

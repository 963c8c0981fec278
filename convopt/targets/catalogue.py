"""Finding a target by its name or its file."""

import os
from pathlib import Path

from convopt.errors import OptionError
from convopt.targets.host import host_target
from convopt.targets.target import BUILT_IN, Target, read_target


def target_names() -> list[str]:
    return ["host", *sorted(path.stem for path in BUILT_IN.glob("*.toml"))]


def find_target(target: str | os.PathLike[str] | Target) -> Target:
    if isinstance(target, Target):
        return target
    if target == "host":
        return host_target()
    if target in target_names():
        return read_target(BUILT_IN / f"{target}.toml")
    if Path(target).suffix == ".toml":
        return read_target(Path(target))
    raise OptionError(
        f"unknown target {str(target)!r}: give a .toml file or one of {', '.join(target_names())}"
    )

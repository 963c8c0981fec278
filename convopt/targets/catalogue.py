"""Finding a target by its name or its file."""

import os
from pathlib import Path

from convopt.errors import OptionError
from convopt.targets.files import built_in, built_in_names, read_target
from convopt.targets.host import host_target
from convopt.targets.target import Target


def target_names() -> list[str]:
    return ["host", *built_in_names()]


def find_target(target: str | os.PathLike[str] | Target) -> Target:
    if isinstance(target, Target):
        return target
    if target == "host":
        return host_target()
    if target in target_names():
        return built_in(str(target))
    if isinstance(target, str | os.PathLike) and Path(target).suffix.lower() == ".toml":
        return read_target(Path(target))
    raise OptionError(
        f"unknown target {str(target)!r}: give a .toml file or one of {', '.join(target_names())}"
    )

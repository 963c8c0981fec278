"""A machine as a handful of numbers, read from a TOML file."""

import math
import tomllib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from convopt.errors import OptionError

BUILT_IN = Path(__file__).parent
_CHOICES: dict[str, tuple[object, ...]] = {
    "architecture": ("x86_64", "aarch64"),
    "lanes": (4, 8, 16),
    "registers": (16, 32),
}


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    features: tuple[str, ...]  # as LLVM spells them
    lanes: int  # float32 values in a vector
    registers: int
    cores: int
    l1_bytes: int
    l2_bytes: int
    # Rates are for one core, a second.
    multiply_rate: float
    add_rate: float
    cache_bandwidth: float  # bytes from L2
    memory_bandwidth: float  # bytes from beyond L2
    step_seconds: float  # to start and end one step

    @property
    def has_fma(self) -> bool:
        return self.architecture == "aarch64" or "fma" in self.features

    def padded(self, channels: int) -> int:
        """`channels` rounded up to whole vectors."""
        return -(-channels // self.lanes) * self.lanes


def read_target(path: Path) -> Target:
    try:
        table: dict[str, Any] = {"name": path.stem} | tomllib.loads(
            path.read_text(encoding="utf-8-sig")
        )
    except (OSError, ValueError) as error:
        raise OptionError(f"cannot read the target {path}: {error}") from error
    kinds = {field.name: field.type for field in fields(Target)}
    problems = [f"{key} is not a known key" for key in table if key not in kinds]
    for key, kind in kinds.items():
        if key not in table:
            problems.append(f"{key} is missing")
        elif expected := _unmet_expectation(key, kind, table[key]):
            problems.append(f"{key} must be {expected}, not {table[key]!r}")
    if problems:
        raise OptionError(f"target {path}: {'; '.join(problems)}")
    table["features"] = tuple(table["features"])
    return Target(**table)


def _unmet_expectation(key: str, kind: object, value: Any) -> str | None:
    if key in _CHOICES:
        met = type(value) is kind and value in _CHOICES[key]
        expected = "one of " + ", ".join(map(str, _CHOICES[key]))
    elif kind is str:
        met, expected = isinstance(value, str), "text"
    elif kind is int:
        met, expected = type(value) is int and value > 0, "a positive whole number"
    elif kind is float:
        met, expected = type(value) in (int, float) and 0 < value < math.inf, "a positive number"
    else:
        met = isinstance(value, list) and all(isinstance(item, str) for item in value)
        expected = "a list of names"
    return None if met else expected

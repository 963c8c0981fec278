"""The options of a compilation, checked."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import numpy as np

from convopt.algorithms.catalogue import ALGORITHMS
from convopt.compiler.records import CostModel
from convopt.errors import OptionError
from convopt.graph.decisions import CameraInput
from convopt.targets import Target

AUTO = "auto"  # in place of an algorithm, it leaves the choice to the cost model again
# A mean or std above _LARGEST_STATISTIC was meant for pixels from 0 to 255. With a std of at least
# _SMALLEST_STD, no constant overflows float32.
_LARGEST_STATISTIC, _SMALLEST_STD = 10, 1e-9


@dataclass(frozen=True)
class Options:
    input_shapes: Mapping[str, Sequence[int]] | None = None
    target: str | os.PathLike[str] | Target | None = None
    threads: int | None = None
    cost_model: str | CostModel | None = None
    algorithm: str | Mapping[str, str] | None = None
    disable: Iterable[str] = ()
    passes: Iterable[Any] = ()
    sram_limit: int | None = None
    power_budget: float | None = None
    dump_after: str | None = None
    strict: bool = False
    io_layout: str | None = None
    fix_input: Mapping[str, Any] | None = None
    keep_overridable: bool = False
    max_error: float | None = None
    calibration: Any = None  # feeds, or a file of them
    sample: Mapping[str, Any] | str | os.PathLike[str] | None = None  # a feed, or a file of one
    camera_input: str | None = None
    mean: Any = None  # a number for each channel, or one for all
    std: Any = None
    bgr: bool = False

    @classmethod
    def of(cls, **keywords: Any) -> "Options":
        known = [field.name for field in fields(cls)]
        for name in keywords.keys() - known:
            raise OptionError(f"there is no option {name!r}: the options are {', '.join(known)}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        for key in ("disable", "passes"):
            value = getattr(self, key)
            object.__setattr__(
                self, key, (value,) if isinstance(value, str) else tuple(value or ())
            )
        for key in ("sram_limit", "power_budget", "max_error"):
            value = getattr(self, key)
            if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise OptionError(f"{key} must be a number, zero or more, not {value!r}")
        if not isinstance(self.input_shapes or {}, Mapping):
            raise OptionError(
                f"input_shapes must map names to shapes, not be {self.input_shapes!r}"
            )
        if not isinstance(self.algorithm or {}, str | Mapping):
            raise OptionError(
                f"algorithm must be a name, or map globs to names, not be {self.algorithm!r}"
            )
        if not isinstance(self.fix_input or {}, Mapping):
            raise OptionError(f"fix_input must map names to values, not be {self.fix_input!r}")
        if not isinstance(self.sample, Mapping | str | os.PathLike | None):
            raise OptionError(
                f"sample must be a feed or a file, not a {type(self.sample).__name__}"
            )
        if (self.max_error is None) != (self.calibration is None):
            raise OptionError(
                "--max-error and --calibration go together: "
                "a budget is kept by measuring on real inputs"
            )
        if isinstance(self.calibration, Iterator):  # An iterator may reuse one buffer.
            object.__setattr__(self, "calibration", list(map(deepcopy, self.calibration)))
        if self.io_layout not in (None, "nchw", "nhwc"):
            raise OptionError(f"io_layout must be nchw or nhwc, not {self.io_layout!r}")
        self._check_camera()
        for pattern, name in self.forced.items():
            if not isinstance(pattern, str):
                raise OptionError(f"a glob of layer names must be text, not {pattern!r}")
            if not isinstance(name, str) or name not in (*ALGORITHMS, AUTO):
                raise OptionError(
                    f"unknown algorithm {name!r}: choose from {', '.join(ALGORITHMS)} or {AUTO}"
                )

    def _check_camera(self) -> None:
        if not isinstance(self.camera_input, str | None):
            raise OptionError(f"camera_input must be an input's name, not {self.camera_input!r}")
        if not isinstance(self.bgr, int | np.bool_ | None):
            raise OptionError(f"bgr must be True or False, not {self.bgr!r}")
        for key, lowest in (("mean", -_LARGEST_STATISTIC), ("std", _SMALLEST_STD)):
            if (given := getattr(self, key)) is None:
                continue
            numbers = np.array([*given] if isinstance(given, Iterator) else given, object).ravel()
            if not numbers.size or not all(
                isinstance(each, Real) and lowest <= float(each) <= _LARGEST_STATISTIC
                for each in numbers
            ):
                raise OptionError(
                    f"{key} must be numbers from {lowest:g} to {_LARGEST_STATISTIC}, "
                    f"not {given!r}. It applies to pixels that have been divided by 255"
                )
            object.__setattr__(self, key, tuple(map(float, numbers)))
        if self.camera_input is None and (self.mean or self.std or self.bgr):
            raise OptionError("--mean, --std and --bgr need --camera-input, to name their input")

    @property
    def camera(self) -> CameraInput | None:
        if self.camera_input is None:
            return None
        return CameraInput(
            self.camera_input, self.mean or (0.0,), self.std or (1.0,), bool(self.bgr)
        )

    @property
    def any_given(self) -> bool:
        arrays = ("calibration", "sample")  # These hold arrays, which `in` cannot compare.
        values = (getattr(self, field.name) for field in fields(self) if field.name not in arrays)
        return self.sample is not None or any(
            value is not None and value is not False and value not in ((), {}) for value in values
        )

    @property
    def forced(self) -> Mapping[str, str]:
        """Globs of layer names, each with the algorithm that those layers must use."""
        return {"*": self.algorithm} if isinstance(self.algorithm, str) else self.algorithm or {}

"""Calibration inputs, from a list of feeds or from a file."""

import os
import pickle
from collections.abc import Iterable, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.compiled import CompiledModel
from convopt.errors import InputError, OptionError
from convopt.feeds import read_arrays
from convopt.graph.interface import required_inputs
from convopt.graph.nodes import name_of
from convopt.graph.shapes import declared_shape


class CalibrationFile:
    """A file's arrays, which only the model can divide into feeds."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.arrays = read_arrays(self.path)


def calibration_feeds(compiled: CompiledModel, given: Any) -> list[dict[str, Any]]:
    """Checked, and each only once: a copy that was held back would prove nothing."""
    if isinstance(given, CalibrationFile):
        given = _from_file(compiled, given)
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise InputError(
            f"calibration must be a list of feeds or a file, not a {type(given).__name__}"
        )
    feeds = map(compiled.signature.checked, given)
    distinct = {sha256(pickle.dumps(sorted(feed.items()))).digest(): feed for feed in feeds}
    if len(distinct) < 2:
        raise OptionError(
            "needs at least two different calibration inputs, so that one can be held back"
        )
    return list(distinct.values())


def _from_file(compiled: CompiledModel, file: CalibrationFile) -> list[dict[str, Array]]:
    """Arrays go by their names, unless the model has one input: then they are all that one's."""
    arrays, inputs = file.arrays, required_inputs(compiled.model.graph)
    shapes = {name_of(value): declared_shape(value) for value in compiled.model.graph.inputs}
    if len(inputs) == 1 and not arrays.keys() <= shapes.keys():
        name = name_of(inputs[0])
        return [{name: x} for stack in arrays.values() for x in _unstacked(stack, shapes[name])]
    columns = {name: _unstacked(stack, shapes.get(name)) for name, stack in arrays.items()}
    if len(set(map(len, columns.values()))) > 1:
        raise InputError(f"{file.path} holds more values for some inputs than for others")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _unstacked(stack: Array, shape: list[int | str | None] | None) -> list[Array]:
    """Values lie along a new first axis, or along the batch."""
    if not shape or stack.ndim != len(shape):
        return list(np.atleast_1d(stack))
    batch = max(1, shape[0]) if isinstance(shape[0], int) else 1
    return [stack[start : start + batch] for start in range(0, len(stack), batch)]

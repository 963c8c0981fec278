"""The table of operators, and evaluating one on what is known about its inputs.

A shape rule has its operator's signature and works on phantoms: arrays with a shape and a type
but no data. An operator that only makes views needs no rule, since it can run on phantoms itself.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.errors import ShapeError

Shape = tuple[int, ...]
Function = TypeVar("Function", bound=Callable[..., Any])

SMALL = 64  # elements; a tensor this small may be a shape, so its value is carried along
_LARGEST_GROWTH = 1 << 18  # elements by which a folded constant may outgrow its inputs


class Unsupported(Exception):
    """convopt does not run this case of an operator. The message says why."""


class Fact(NamedTuple):
    """What is known about a tensor before the model runs."""

    shape: Shape
    dtype: np.dtype[Any]
    value: Array | None = None
    fixed: bool = False  # true of every run, not just at the input shapes in hand

    @property
    def constant(self) -> Array | None:
        return self.value if self.fixed else None


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    since: int = 1
    rule: Callable[..., Any] | None = None
    steering: tuple[int, ...] = ()  # inputs whose values decide the output's shape
    constants: tuple[int, ...] = ()  # inputs that must be the same on every run
    is_view: bool = False  # the output is the input's memory under another shape
    reads_data: bool = True
    has_function: bool = True  # if not, `function` is only a shape rule, and a kernel computes it
    outputs: int | None = 1  # the most that it gives; with None it is told how many

    @cached_property
    def keywords(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.function).parameters)


OPERATORS: dict[str, list[Operator]] = {}


def operator(op_type: str, **traits: Any) -> Callable[[Function], Function]:
    """List a function. Where an opset changed the meaning, list the new one later with `since`."""

    def register(function: Function) -> Function:
        OPERATORS.setdefault(op_type, []).append(Operator(function, **traits))
        return function

    return register


def phantom(shape: Sequence[int], dtype: Any) -> Array:
    return np.ndarray(tuple(shape), dtype, bytes(16), strides=(0,) * len(shape))


@dataclass(frozen=True, eq=False)
class Operation:
    """One node's operator and attributes, with nothing of the ONNX format left."""

    op_type: str
    opset: int
    attributes: Mapping[str, Any] = field(default_factory=dict)
    outputs: int = 1

    @cached_property
    def operator(self) -> Operator:
        versions = [entry for entry in OPERATORS.get(self.op_type, ()) if entry.since <= self.opset]
        if not versions:
            raise Unsupported(f"convopt has no {self.op_type}")
        latest = versions[-1]
        if unknown := sorted(self.attributes.keys() - latest.keywords):
            raise Unsupported(f"convopt's {self.op_type} has no attribute {unknown[0]}")
        if self.outputs > (latest.outputs or self.outputs):
            raise Unsupported(f"convopt's {self.op_type} gives only its first output")
        return latest

    def run(self, arrays: Sequence[Array | None]) -> list[Array]:
        with np.errstate(all="ignore"):
            return self._call(self.operator.function, arrays)

    def evaluate(self, inputs: Sequence[Fact | None]) -> list[Fact]:
        """The outputs' shapes and types, and their values where those are known and modest."""
        entry, given = self.operator, [fact for fact in inputs if fact is not None]
        for index, fact in enumerate(inputs):
            if fact is None:
                continue
            _check_type(fact.dtype)
            if index in entry.steering and fact.value is None:
                raise Unsupported("its output's shape depends on the data")
            if index in entry.constants and fact.constant is None:
                raise Unsupported("its parameters are computed while the model runs")
        arrays = [fact and _stand_in(fact) for fact in inputs]
        results = self._call(entry.rule or entry.function, arrays)
        for result in results:
            _check_type(result.dtype)

        fixed = all(fact.fixed for fact in given)
        known = all(fact.value is not None for fact in given) or not entry.reads_data
        room = _LARGEST_GROWTH + sum(_stand_in(fact).size for fact in given) if fixed else SMALL
        modest = not given or entry.is_view or sum(result.size for result in results) <= room
        if not (known and modest and entry.has_function):
            return [Fact(result.shape, result.dtype, None, fixed) for result in results]
        values = self.run(arrays) if entry.rule else results
        return [Fact(value.shape, value.dtype, value, fixed) for value in values]

    def _call(self, function: Callable[..., Any], arrays: Sequence[Array | None]) -> list[Array]:
        told = {"outputs": self.outputs} if self.operator.outputs is None else {}
        try:
            results = function(*arrays, **self.attributes, **told)
        except (ValueError, IndexError) as error:
            raise ShapeError(str(error)) from error
        return [
            np.asarray(result) for result in (results if isinstance(results, list) else [results])
        ]


def _stand_in(fact: Fact) -> Array:
    return phantom(fact.shape, fact.dtype) if fact.value is None else fact.value


def _check_type(dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "biuf" or dtype.isbuiltin == 2:
        raise Unsupported(f"convopt does not compute with {dtype}")

"""The table of operators, and evaluating one on what is known about its inputs.

A shape rule has its operator's signature and works on phantoms: arrays with a shape and a type
but no data. An operator that only makes views needs no rule, since it can run on phantoms itself.
A composite operator writes its result through array loops, which either executor can carry out.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.errors import ShapeError
from convopt.operators.array_loops import ArrayLoops

Shape = tuple[int, ...]
Function = TypeVar("Function", bound=Callable[..., Any])

MAP_RANKS = (3, 4, 5)  # of a feature map: a batch, channels, and one to three spatial axes
SMALL = 64  # elements; a tensor this small may be a shape, so its value is carried along
LARGEST_GROWTH = 1 << 18  # elements by which a folded constant may outgrow its inputs
_ZERO = bytes(16)  # enough bytes for one zero of any type


class Unsupported(Exception):
    """convopt does not run this case of an operator. The message says why."""


class Fact(NamedTuple):
    """What is known about a tensor before the model runs."""

    shape: Shape
    dtype: np.dtype[Any]
    value: Array | None = None
    fixed: bool = False  # whether the fact holds in every run, and not just at these input shapes

    @property
    def constant(self) -> Array | None:
        return self.value if self.fixed else None

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def is_map(self) -> bool:
        """Whether it is a feature map, which could be stored channels last."""
        return (
            len(self.shape) in MAP_RANKS
            and self.dtype in ("float32", "int8", "uint8", "int16", "uint16", "bool")
            and self.value is None
        )


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    since: int = 1
    rule: Callable[..., Any] | None = None
    steering: tuple[int, ...] = ()  # inputs whose values decide the output's shape
    constants: tuple[int, ...] = ()  # inputs that must be the same on every run
    only_moves: bool = False  # it does no arithmetic, so float16 need not be widened for it
    is_view: bool = False  # the output is the input's memory under another shape
    any_layout: bool = False  # it is as fast on NHWC feature maps as on NCHW ones
    plain_sequences: bool = False  # `any_layout` does not extend to its tensors of three axes
    is_composite: bool = False
    reads_data: bool = True
    has_function: bool = True  # if not, `function` is only a shape rule, and a kernel computes it
    attributes: tuple[str, ...] = ()  # those that `function` takes through **keywords
    outputs: int | None = 1  # the most outputs; None for any number, passed as `outputs=`
    # If the output's length depends on the data, the rule gives the largest possible shape, and
    # `trim` cuts the real output from that. No node in the same partition may read it.
    trim: Callable[[Array], Array] | None = None

    @property
    def read_ahead(self) -> tuple[int, ...]:
        """The inputs whose values it may read during planning, before the model runs."""
        return self.steering + self.constants

    def takes_channels_last(self, fact: Fact | None) -> bool:
        """Whether the operator can read or write this tensor channels last."""
        is_sequence = self.plain_sequences and fact is not None and len(fact.shape) == 3
        return self.any_layout and not is_sequence

    @cached_property
    def keywords(self) -> frozenset[str]:
        return frozenset((*inspect.signature(self.function).parameters, *self.attributes))


OPERATORS: dict[str, list[Operator]] = {}


def operator(op_type: str, **traits: Any) -> Callable[[Function], Function]:
    """Register an operator. If an opset changed its meaning, register each with its `since`."""

    def register(function: Function) -> Function:
        OPERATORS.setdefault(op_type, []).append(Operator(function, **traits))
        return function

    return register


def composite(
    op_type: str, rule: Callable[..., Any], **traits: Any
) -> Callable[[Function], Function]:
    """Register an operator whose function takes `loops`, the output, inputs and attributes."""
    return operator(op_type, rule=rule, is_composite=True, **traits)


def same_shape(x: Array, *others: Any, **attributes: Any) -> Array:
    return phantom(x.shape, x.dtype)


def phantom(shape: Sequence[int], dtype: Any) -> Array:
    return np.ndarray(shape, dtype, _ZERO, 0, (0,) * len(shape))


def _checked(
    function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Any:
    """Call a function, and report NumPy's complaints about its arguments as a ShapeError."""
    try:
        return function(*arguments, **keywords)
    except (ValueError, IndexError, OverflowError, ZeroDivisionError) as error:
        raise ShapeError(str(error)) from error


_quietly = np.errstate(all="ignore")(_checked)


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
        latest = max(versions, key=lambda entry: entry.since)
        if unknown := sorted(self.attributes.keys() - latest.keywords):
            raise Unsupported(f"convopt's {self.op_type} has no attribute {unknown[0]}")
        if self.outputs > (latest.outputs or self.outputs):
            raise Unsupported(f"convopt's {self.op_type} gives only its first output")
        return latest

    def run(self, arrays: Sequence[Array | None]) -> list[Array]:
        entry = self.operator
        results = self._run(arrays, self._call(entry.rule, arrays) if entry.is_composite else [])
        return [*map(entry.trim, results)] if entry.trim else results

    def run_into(
        self,
        loops: ArrayLoops,
        outputs: list[Array],
        arrays: Sequence[Array | None],
        *,
        ahead: bool = False,
    ) -> None:
        """Write the results to `outputs`. With `ahead`, the loops are only being recorded.

        The inputs then hold no data yet, so only views of them may be taken.
        """
        entry = self.operator
        if entry.is_composite and outputs[0].dtype == np.float16 and not entry.only_moves:
            if ahead:
                raise Unsupported
            # Compute in float32, since a sum of squares would overflow float16.
            wide = [
                array.astype(np.float32)
                if array is not None and array.dtype == np.float16
                else array
                for array in arrays
            ]
            for output, result in zip(outputs, self.run(wide), strict=True):
                with np.errstate(over="ignore"):
                    output[...] = result
        elif entry.is_composite:
            out = outputs[0] if entry.outputs else outputs
            _quietly(entry.function, (loops, out, *arrays), self.attributes)
        elif entry.steering == tuple(range(len(arrays))):  # All its inputs are known already.
            loops.copy(outputs[0], loops.constant(self.run(arrays)[0]))
        elif ahead and entry.rule:
            raise Unsupported
        else:
            for output, result in zip(outputs, self.run(arrays), strict=True):
                loops.copy(output, result)

    def evaluate(self, inputs: Sequence[Fact | None]) -> list[Fact]:
        """The outputs' shapes and types, and their values if those are known and not too large."""
        entry = self.operator
        arrays: list[Array | None] = []
        fixed = known = True
        for index, fact in enumerate(inputs):
            if fact is None:
                arrays.append(None)
                continue
            shape, dtype, value, is_fixed = fact
            _check_type(dtype)
            if value is None and index in entry.steering:
                raise Unsupported("its output's shape depends on the data")
            if index in entry.constants and fact.constant is None:
                raise Unsupported("its parameters are computed while the model runs")
            if value is None:
                value, known = _checked(phantom, (shape, dtype), {}), False
            arrays.append(value)
            fixed = fixed and is_fixed
        results, size = self._call(entry.rule or entry.function, arrays), 0
        for result in results:
            _check_type(result.dtype)
            size += result.size

        if entry.trim:
            return [Fact(result.shape, result.dtype) for result in results]
        if (known or not entry.reads_data) and entry.has_function:
            room = LARGEST_GROWTH + sum(prod(x.shape) for x in inputs if x) if fixed else SMALL
            # An operator with no rule only makes views, which take no memory at any size.
            if size <= room or (fixed and not entry.rule):
                values = self._run(arrays, results) if entry.rule else results
                return [Fact(value.shape, value.dtype, value, fixed) for value in values]
        return [Fact(result.shape, result.dtype, None, fixed) for result in results]

    def _run(self, arrays: Sequence[Array | None], phantoms: Sequence[Array]) -> list[Array]:
        """A composite operator needs the `phantoms` that its rule gives."""
        if not self.operator.is_composite:
            return self._call(self.operator.function, arrays, _quietly)
        outputs = [np.empty(each.shape, each.dtype) for each in phantoms]
        self.run_into(ArrayLoops(), outputs, arrays)
        return outputs

    def _call(
        self, function: Any, arrays: Sequence[Array | None], caller: Callable[..., Any] = _checked
    ) -> list[Array]:
        keywords = self.attributes
        if self.operator.outputs is None:
            keywords = {**keywords, "outputs": self.outputs}
        results = caller(function, arrays, keywords)
        return list(map(np.asarray, results)) if type(results) is list else [np.asarray(results)]


def is_plain(dtype: np.dtype[Any]) -> bool:
    """Whether NumPy itself computes with it: not strings, bfloat16, float8 or four bits."""
    return dtype.kind in "biuf" and dtype.isbuiltin != 2


@cache
def _check_type(dtype: np.dtype[Any]) -> None:
    if not is_plain(dtype):
        raise Unsupported(f"convopt does not compute with {dtype}")

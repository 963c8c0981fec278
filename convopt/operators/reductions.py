"""Reductions along any axes, the global pools that are such, and Softmax."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from convopt.arithmetic.elementwise import (
    FORMULAS,
    absolute,
    divide,
    logarithm,
    multiply,
    reciprocal,
    square,
    square_root,
    subtract,
    unchanged,
)
from convopt.arithmetic.primitives import Array, Lanes, Math
from convopt.operators.array_steps import RUN, ArraySteps, Effort, Formula, Routine
from convopt.operators.movement import Integers
from convopt.operators.operation import Unsupported, composite, phantom, same_shape
from convopt.operators.row_normalisation import are_rows


def reduced_axes(
    rank: int, axes: Integers | None = None, noop_with_empty_axes: int = 0, **_: Any
) -> tuple[int, ...]:
    if axes is None or not np.size(axes):
        return () if noop_with_empty_axes else tuple(range(rank))
    return tuple(sorted(set(normalize_axis_tuple(np.ravel(axes), rank, allow_duplicate=True))))


def _reduced(x: Array, axes: Integers | None = None, keepdims: int = 1, **options: int) -> Array:
    reduced = reduced_axes(x.ndim, axes, **options)
    result = phantom([1 if axis in reduced else size for axis, size in enumerate(x.shape)], x.dtype)
    return result if keepdims else result.squeeze(reduced)


def _list_reduction(
    op_type: str, reduction: str, before: Formula | None = None, after: Formula = unchanged
) -> None:
    @composite(op_type, _reduced, steering=(1,), any_layout=True)
    def form(
        steps: ArraySteps,
        out: Array,
        x: Array,
        axes: Integers | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> None:
        reduced = reduced_axes(x.ndim, axes, noop_with_empty_axes)
        out = out if keepdims else np.expand_dims(out, reduced)
        if reduction == "sum" and x.dtype.kind == "f":
            total, finish = steps.wide_sum(x, reduced, before), steps.convert
        else:
            total = steps.reduce(reduction, x, reduced, before)
            is_whole = op_type not in ("ReduceMean", "ReduceL2")
            finish = steps.convert if is_whole else steps.map
        if op_type == "ReduceMean":
            finish(out, divide, total, float(prod(x.shape[axis] for axis in reduced)))
        elif op_type == "ReduceLogSum":  # generated code has no logarithm of a float64
            finish(out, unchanged, total)
            steps.map(out, logarithm, out)
        else:
            finish(out, after, total)


_list_reduction("ReduceSum", "sum")
_list_reduction("ReduceMean", "sum")
_list_reduction("ReduceProd", "product")
_list_reduction("ReduceMax", "max")
_list_reduction("ReduceMin", "min")
_list_reduction("ReduceL1", "sum", absolute)
_list_reduction("ReduceSumSquare", "sum", square)
_list_reduction("ReduceL2", "sum", square, square_root)
_list_reduction("ReduceLogSum", "sum")


def _pooled(x: Array, p: int = 2) -> Array:
    if p != 2:
        raise Unsupported("convopt's GlobalLpPool takes only p = 2")
    return _reduced(x, range(2, x.ndim), noop_with_empty_axes=1)


@composite("GlobalMaxPool", _pooled, any_layout=True)
def global_max_pool(steps: ArraySteps, out: Array, x: Array) -> None:
    steps.copy(out, steps.reduce("max", x, tuple(range(2, x.ndim))))


@composite("GlobalLpPool", _pooled, any_layout=True)
def global_lp_pool(steps: ArraySteps, out: Array, x: Array, p: int = 2) -> None:
    steps.convert(out, square_root, steps.wide_sum(x, tuple(range(2, x.ndim)), square))


def _exp_of_difference(math: Math, x: Lanes, peak: Lanes) -> Lanes:
    return math.exp(x - peak)


def _exp_below_peak(math: Math, x: Lanes) -> Lanes:
    return math.where(x >= 0, 0.0, math.exp(x))


def _at_peak(math: Math, x: Lanes) -> Lanes:
    return math.where(x >= 0, x + 1.0, 0.0)


def _log_of_total(math: Math, below: Lanes, peaks: Lanes) -> Lanes:
    """One peak's 1 is kept out of the sum, or it would round a tiny remainder away."""
    rest = below + (peaks - 1.0)
    return math.where(
        rest < 0.5, math.log_of_ratio(rest / (rest + 2.0), terms=6), math.log(rest + 1.0)
    )


@dataclass(frozen=True)
class RowSoftmax(Routine):
    """Along the last axis, which has no gaps."""

    LANES = 16  # of the sum on every target, so that the order of summing is the same

    def compute(self, out: Array, x: Array) -> None:
        _softmax_in_passes(ArraySteps(), out, x, (x.ndim - 1,))

    def effort(self, out: Array, x: Array) -> Effort:
        return Effort(operations=out.size * (FORMULAS["Exp"].cost + 4))


def softmax(steps: ArraySteps, out: Array, x: Array, axes: tuple[int, ...]) -> None:
    is_last = axes == (x.ndim - 1,) and are_rows(out, x)
    if is_last and RowSoftmax.LANES <= x.shape[-1] <= RUN * RowSoftmax.LANES:
        steps.run(RowSoftmax(), out, x)
    else:
        _softmax_in_passes(steps, out, x, axes)


def _softmax_in_passes(steps: ArraySteps, out: Array, x: Array, axes: tuple[int, ...]) -> None:
    steps.map(out, _exp_of_difference, x, steps.reduce("max", x, axes))
    total = steps.reduce("sum", out, axes)
    steps.map(total, reciprocal, total)
    steps.map(out, multiply, out, total)


def _log_softmax(steps: ArraySteps, out: Array, x: Array, axes: tuple[int, ...]) -> None:
    steps.map(out, subtract, x, steps.reduce("max", x, axes))
    total = steps.reduce("sum", out, axes, _exp_below_peak)
    steps.map(total, _log_of_total, total, steps.reduce("sum", out, axes, _at_peak))
    steps.map(out, subtract, out, total)


def _list_softmax(op_type: str, along: Any) -> None:
    @composite(op_type, same_shape, any_layout=True)
    def of_flattened_rows(steps: ArraySteps, out: Array, x: Array, axis: int = 1) -> None:
        along(steps, out, x, tuple(range(normalize_axis_index(axis, x.ndim), x.ndim)))

    @composite(op_type, same_shape, since=13, any_layout=True)
    def of_one_axis(steps: ArraySteps, out: Array, x: Array, axis: int = -1) -> None:
        along(steps, out, x, (normalize_axis_index(axis, x.ndim),))


_list_softmax("Softmax", softmax)
_list_softmax("LogSoftmax", _log_softmax)

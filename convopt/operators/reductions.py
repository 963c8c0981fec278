"""Reductions along any axes, GlobalMaxPool and GlobalLpPool, and Softmax."""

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
from convopt.operators.array_loops import RUN, ArrayLoops, Effort, LaneFunction, Routine
from convopt.operators.movement import Integers
from convopt.operators.operation import Unsupported, composite, phantom, same_shape
from convopt.operators.row_normalisation import are_rows


def reduced_axes(
    rank: int, axes: Integers | None = None, noop_with_empty_axes: int = 0, **_: Any
) -> tuple[int, ...]:
    if axes is None or not np.size(axes):
        return () if noop_with_empty_axes else tuple(range(rank))
    return tuple(sorted(set(normalize_axis_tuple(np.ravel(axes), rank, allow_duplicate=True))))


def _reduction_rule(
    x: Array, axes: Integers | None = None, keepdims: int = 1, **options: int
) -> Array:
    reduced = reduced_axes(x.ndim, axes, **options)
    result = phantom([1 if axis in reduced else size for axis, size in enumerate(x.shape)], x.dtype)
    return result if keepdims else result.squeeze(reduced)


def _register_reduction(
    op_type: str,
    reduction: str,
    before: LaneFunction | None = None,
    after: LaneFunction = unchanged,
) -> None:
    @composite(op_type, _reduction_rule, steering=(1,), any_layout=True)
    def form(
        loops: ArrayLoops,
        out: Array,
        x: Array,
        axes: Integers | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> None:
        reduced = reduced_axes(x.ndim, axes, noop_with_empty_axes)
        out = out if keepdims else np.expand_dims(out, reduced)
        if reduction == "sum" and x.dtype.kind == "f":
            total, finish = loops.wide_sum(x, reduced, before), loops.convert
        else:
            total = loops.reduce(reduction, x, reduced, before)
            stays_integer = op_type not in ("ReduceMean", "ReduceL2")
            finish = loops.convert if stays_integer else loops.map
        if op_type == "ReduceMean":
            finish(out, divide, total, float(prod(x.shape[axis] for axis in reduced)))
        elif op_type == "ReduceLogSum":  # generated code has no logarithm of a float64
            finish(out, unchanged, total)
            loops.map(out, logarithm, out)
        else:
            finish(out, after, total)


_register_reduction("ReduceSum", "sum")
_register_reduction("ReduceMean", "sum")
_register_reduction("ReduceProd", "product")
_register_reduction("ReduceMax", "max")
_register_reduction("ReduceMin", "min")
_register_reduction("ReduceL1", "sum", absolute)
_register_reduction("ReduceSumSquare", "sum", square)
_register_reduction("ReduceL2", "sum", square, square_root)
_register_reduction("ReduceLogSum", "sum")


def _global_pool_rule(x: Array, p: int = 2) -> Array:
    if p != 2:
        raise Unsupported("convopt's GlobalLpPool takes only p = 2")
    return _reduction_rule(x, range(2, x.ndim), noop_with_empty_axes=1)


@composite("GlobalMaxPool", _global_pool_rule, any_layout=True)
def global_max_pool(loops: ArrayLoops, out: Array, x: Array) -> None:
    loops.copy(out, loops.reduce("max", x, tuple(range(2, x.ndim))))


@composite("GlobalLpPool", _global_pool_rule, any_layout=True)
def global_lp_pool(loops: ArrayLoops, out: Array, x: Array, p: int = 2) -> None:
    loops.convert(out, square_root, loops.wide_sum(x, tuple(range(2, x.ndim)), square))


def _exp_of_difference(math: Math, x: Lanes, peak: Lanes) -> Lanes:
    return math.exp_of_negative(x - peak)


def _exp_below_peak(math: Math, x: Lanes) -> Lanes:
    return math.where(x >= 0, 0.0, math.exp(x))


def _at_peak(math: Math, x: Lanes) -> Lanes:
    return math.where(x >= 0, x + 1.0, 0.0)


def _log_of_total(math: Math, below: Lanes, peaks: Lanes) -> Lanes:
    """log(below + peaks), as a log1p, since adding the maximum's 1 would lose a tiny rest."""
    rest = below + (peaks - 1.0)
    return math.where(
        rest < 0.5, math.log_of_ratio(rest / (rest + 2.0), terms=6), math.log(rest + 1.0)
    )


@dataclass(frozen=True)
class RowSoftmax(Routine):
    """Softmax along the last axis, which must be contiguous."""

    LANES = 16  # The sum has this many lanes on every target, so its order is the same on all.

    def compute(self, out: Array, x: Array) -> None:
        _softmax_in_passes(ArrayLoops(), out, x, (x.ndim - 1,))

    def effort(self, out: Array, x: Array) -> Effort:
        return Effort(operations=out.size * (FORMULAS["Exp"].cost + 4))


@dataclass(frozen=True)
class StridedSoftmax(RowSoftmax):
    """Softmax along a short last axis that is not contiguous, such as the channels of NCHW."""

    LONGEST = 24  # With more, planes that are a power of two apart evict each other from the cache.


def softmax(loops: ArrayLoops, out: Array, x: Array, axes: tuple[int, ...]) -> None:
    is_last = axes == (x.ndim - 1,) and are_rows(out, x)
    is_strided = len(axes) == 1 and x.size > 0 and x.strides[axes[0]] > x.itemsize
    if is_last and RowSoftmax.LANES <= x.shape[-1] <= RUN * RowSoftmax.LANES:
        loops.run(RowSoftmax(), out, x)
    elif is_strided and x.shape[axes[0]] <= StridedSoftmax.LONGEST:
        loops.run(StridedSoftmax(), out.swapaxes(axes[0], -1), x.swapaxes(axes[0], -1))
    else:
        _softmax_in_passes(loops, out, x, axes)


def _softmax_in_passes(loops: ArrayLoops, out: Array, x: Array, axes: tuple[int, ...]) -> None:
    loops.map(out, _exp_of_difference, x, loops.reduce("max", x, axes))
    total = loops.reduce("sum", out, axes)
    loops.map(total, reciprocal, total)
    loops.map(out, multiply, out, total)


def _log_softmax(loops: ArrayLoops, out: Array, x: Array, axes: tuple[int, ...]) -> None:
    loops.map(out, subtract, x, loops.reduce("max", x, axes))
    total = loops.reduce("sum", out, axes, _exp_below_peak)
    loops.map(total, _log_of_total, total, loops.reduce("sum", out, axes, _at_peak))
    loops.map(out, subtract, out, total)


def _register_softmax(op_type: str, along: Any) -> None:
    @composite(op_type, same_shape, any_layout=True)
    def of_flattened_rows(loops: ArrayLoops, out: Array, x: Array, axis: int = 1) -> None:
        along(loops, out, x, tuple(range(normalize_axis_index(axis, x.ndim), x.ndim)))

    @composite(op_type, same_shape, since=13, any_layout=True)
    def of_one_axis(loops: ArrayLoops, out: Array, x: Array, axis: int = -1) -> None:
        along(loops, out, x, (normalize_axis_index(axis, x.ndim),))


_register_softmax("Softmax", softmax)
_register_softmax("LogSoftmax", _log_softmax)

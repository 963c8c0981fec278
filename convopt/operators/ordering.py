"""Operators that go along one axis in order: CumSum, ArgMax, ArgMin and TopK."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from convopt.arithmetic.primitives import Array
from convopt.operators.array_loops import ArrayLoops, Routine
from convopt.operators.operation import Unsupported, composite, phantom, same_shape


@dataclass(frozen=True)
class RunningSum(Routine):
    """A cumulative sum along the last axis. Like onnxruntime, it rounds after each term."""

    def compute(self, out: Array, x: Array) -> None:
        np.cumsum(x, -1, x.dtype, out)


@composite("CumSum", same_shape, since=11, steering=(1,), any_layout=True)
def cumulative_sum(
    loops: ArrayLoops, out: Array, x: Array, axis: Array, exclusive: int = 0, reverse: int = 0
) -> None:
    out, x = (np.moveaxis(each, axis.item(), -1)[..., :: -1 if reverse else 1] for each in (out, x))
    if exclusive:
        loops.copy(out[..., :1], 0.0)
        out, x = out[..., 1:], x[..., :-1]
    loops.run(RunningSum(), out, x)


@dataclass(frozen=True)
class ArgExtreme(Routine):
    """The index of the largest or smallest value along the last axis, which the result lacks.

    ONNX says nothing of NaN. As in onnxruntime, a NaN is chosen only if it is the first element.
    """

    largest: bool
    last: bool  # whether the last of several equal values is chosen, or the first

    def compute(self, out: Array, x: Array) -> None:
        extreme = (np.fmax if self.largest else np.fmin).reduce(x, -1, keepdims=True)
        found = x == extreme
        place = x.shape[-1] - 1 - found[..., ::-1].argmax(-1) if self.last else found.argmax(-1)
        out[...] = np.where(np.isnan(x[..., 0]), 0, place)


def _arg_extreme_rule(
    x: Array, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Array:
    if not x.ndim or not x.shape[axis := normalize_axis_index(axis, x.ndim)]:
        raise Unsupported("its input is a scalar, or is empty along its axis")
    return phantom((*x.shape[:axis], *[1] * bool(keepdims), *x.shape[axis + 1 :]), np.int64)


def _register_arg_extreme(op_type: str, *, largest: bool) -> None:
    @composite(op_type, _arg_extreme_rule, any_layout=True)
    def form(
        loops: ArrayLoops,
        out: Array,
        x: Array,
        axis: int = 0,
        keepdims: int = 1,
        select_last_index: int = 0,
    ) -> None:
        routine = ArgExtreme(largest, bool(select_last_index))
        loops.run(routine, out.squeeze(axis) if keepdims else out, np.moveaxis(x, axis, -1))


_register_arg_extreme("ArgMax", largest=True)
_register_arg_extreme("ArgMin", largest=False)


@dataclass(frozen=True)
class TopK(Routine):
    """The top k along the last axis, sorted. Ties keep their order, and NaN counts as largest."""

    largest: bool

    def compute(self, values: Array, places: Array, x: Array) -> None:
        if not values.size:
            return
        # Only the values that rank at least as high as the kth need sorting.
        lines, ranks = x.reshape(-1, x.shape[-1]), np.arange(values.shape[-1])
        ranks, sign = (-1 - ranks, -1) if self.largest else (ranks, 1)
        limits = np.partition(lines, ranks[-1])[:, ranks[-1], None]
        is_beyond = lines < limits if self.largest else lines > limits
        rows, columns = np.divmod(np.flatnonzero(~is_beyond), x.shape[-1])
        order = np.lexsort((sign * columns, lines[rows, columns], rows))
        ends = np.searchsorted(rows, np.arange(len(lines)), "right" if self.largest else "left")
        places[...] = columns[order[ends[:, None] + ranks]].reshape(places.shape)
        values[...] = np.take_along_axis(x, places, -1)


def _top_k_rule(x: Array, k: Any, axis: int = -1, **options: int) -> list[Array]:
    axis, count = normalize_axis_index(axis, x.ndim), np.asarray(k).item()
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"cannot take {count} of {x.shape[axis]} values")
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return [phantom(shape, x.dtype), phantom(shape, np.int64)]


@composite("TopK", _top_k_rule, steering=(1,), outputs=None, only_moves=True)
def top_k(
    loops: ArrayLoops,
    outputs: list[Array],
    x: Array,
    k: Any,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> None:
    loops.run(TopK(bool(largest)), *(np.moveaxis(each, axis, -1) for each in (*outputs, x)))

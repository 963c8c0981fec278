"""Applying the Reshapes, Transposes and Slices around an operator as strides, without copies."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.operators.array_loops import ArrayLoops
from convopt.operators.operation import Operation, Shape, composite, phantom

STRIDED_ATTENTION, STRIDED_MATMUL, REORDER = "attention", "MatMul+views", "Transposes"
RESHAPING = ("Cast", "Flatten", "Reshape", "Squeeze", "Unsqueeze")  # Cast: only to the same type
SELECTING = ("Expand", "Gather", "Slice", "Split")  # Gather: only with one constant index
# The first TENSORS inputs are data. The rest are shapes, axes and indices, known at planning time.
TENSORS, MOST_INPUTS = 12, 128


class ViewNode(NamedTuple):
    """One reshaping, transposing or selecting node. A list of them is called `moves`."""

    operation: Operation
    steering: tuple[int, ...] = ()  # where its other inputs are, among the fused operator's
    output: int = 0


class Path(NamedTuple):
    """The views that lead from input number `source` to an operand of the inner operator."""

    source: int
    moves: tuple[ViewNode, ...] = ()


def common_refinement(*shapes: Shape) -> Shape | None:
    """The coarsest shape that each of `shapes` can be split into, if any. A split is a view."""
    ends = sorted({1, *(end for shape in shapes for end in accumulate(shape, mul))})
    if not ends[0] or any(outer % inner for inner, outer in pairwise(ends)):
        return None
    return tuple(outer // inner for inner, outer in pairwise(ends))


def packed(loops: ArrayLoops, x: Array) -> Array:
    """A C-contiguous copy."""
    loops.copy(copy := row_major(loops, x.shape, x.dtype), x)
    return copy


def row_major(loops: ArrayLoops, shape: Shape, dtype: Any = np.float32) -> Array:
    return loops.temporary(np.empty(0), shape, dtype)


def reshaped(loops: ArrayLoops | None, x: Array, shape: Shape) -> Array:
    """Reshape `x`, copying it if need be. If that needs a copy and `loops` is None, raise."""
    try:
        return x.reshape(shape, copy=False)
    except ValueError:
        if loops is None:
            raise
        return packed(loops, x).reshape(shape)


class _View(NamedTuple):
    """A tensor of `shape` whose elements, in order, are those of `data`.

    This lets axes that are not adjacent in memory be merged, and later split again, with no copy.
    """

    data: Array
    shape: Shape

    def whole(self, loops: ArrayLoops | None) -> Array:
        return reshaped(loops, self.data, self.shape)

    def store(self, loops: ArrayLoops, out: Array) -> None:
        if parts := common_refinement(self.data.shape, out.shape):
            loops.copy(out.reshape(parts, copy=False), self.data.reshape(parts))
        else:
            loops.copy(out, self.whole(loops))

    def transposed(self, loops: ArrayLoops | None, order: Sequence[int]) -> "_View":
        shape = tuple(self.shape[axis] for axis in order)
        if not (parts := common_refinement(self.data.shape, self.shape)):
            return _View(self.whole(loops).transpose(order), shape)
        # Find the axis of `shape` that each axis of `parts` was split from.
        owners = np.searchsorted(np.cumprod(self.shape), np.cumprod(parts))
        moved = [part for axis in order for part in np.flatnonzero(owners == axis % len(order))]
        return _View(self.data.reshape(parts).transpose(moved), shape)

    def moved(self, loops: ArrayLoops | None, move: ViewNode, inputs: Sequence[Any]) -> "_View":
        operation, steering = move.operation, [inputs[place] for place in move.steering]
        if operation.op_type == "Transpose":
            return self.transposed(loops, _order(move, len(self.shape)))
        if operation.op_type == "Cast":
            return self
        if operation.op_type in RESHAPING:
            return _View(self.data, operation.run([phantom(self.shape, bool), *steering])[0].shape)
        x = self.whole(loops)
        if operation.op_type == "Gather":
            before = (slice(None),) * (operation.attributes.get("axis", 0) % x.ndim)
            x = x[*before, int(steering[0]), ...]
        else:
            x = operation.run([x, *steering])[move.output]
        return _View(x, x.shape)


def _order(move: ViewNode, rank: int) -> list[int]:
    order = move.operation.attributes.get("perm", range(rank)[::-1])
    if sorted(axis % rank for axis in order) != list(range(rank)):
        raise ValueError(f"cannot order {rank} axes as {list(order)}")
    return [axis % rank for axis in order]


def _follow(
    loops: ArrayLoops | None, x: Array, moves: Sequence[ViewNode], inputs: Sequence[Any]
) -> list[_View]:
    """The tensor as it is at first, and after each move."""
    views = [_View(x, x.shape)]
    for move in moves:
        views.append(views[-1].moved(loops, move, inputs))
    return views


def _reorder_rule(*inputs: Array, moves: Sequence[ViewNode]) -> Array:
    x = inputs[0]
    return phantom(_follow(None, phantom(x.shape, bool), moves, inputs)[-1].shape, x.dtype)


@composite(
    REORDER,
    _reorder_rule,
    steering=tuple(range(1, MOST_INPUTS)),
    only_moves=True,
    any_layout=True,
    plain_sequences=True,
)
def reorder(loops: ArrayLoops, out: Array, *inputs: Array, moves: Sequence[ViewNode]) -> None:
    """Do several Transposes in one copy, such as those that cut a feature map into patches."""
    _follow(loops, inputs[0], moves, inputs)[-1].store(loops, out)


def _phantom_result(inputs: Sequence[Any], inner: Operation, paths: Sequence[Path]) -> Array:
    operands = []
    for source, moves in paths:
        x = inputs[source]
        if moves:
            x = phantom(_follow(None, phantom(x.shape, bool), moves, inputs)[-1].shape, x.dtype)
        operands.append(x)
    entry = inner.operator
    result: Array = (entry.rule or entry.function)(*operands, **inner.attributes)
    return phantom(result.shape, result.dtype)


def _rule(
    *inputs: Any, inner: Operation, paths: Sequence[Path], after: Sequence[ViewNode]
) -> Array:
    result = _phantom_result(inputs, inner, paths)
    return phantom(_follow(None, result, after, inputs)[-1].shape, result.dtype)


@composite(STRIDED_ATTENTION, _rule, steering=tuple(range(TENSORS, MOST_INPUTS)))
@composite(STRIDED_MATMUL, _rule, steering=tuple(range(TENSORS, MOST_INPUTS)))
def through_views(
    loops: ArrayLoops,
    out: Array,
    *inputs: Any,
    inner: Operation,
    paths: Sequence[Path],
    after: Sequence[ViewNode],
) -> None:
    """`inner` reads its inputs along `paths`, and its result is then reshaped and transposed."""
    operands = [_follow(loops, inputs[x], moves, inputs)[-1].whole(loops) for x, moves in paths]
    result = _phantom_result(inputs, inner, paths)
    shapes = [view.shape for view in _follow(None, result, after, inputs)]
    if (place := _undone(out, after, shapes)) is not None:
        inner.operator.function(loops, place, *operands, **inner.attributes)
        return
    result = row_major(loops, result.shape, result.dtype)
    inner.operator.function(loops, result, *operands, **inner.attributes)
    _follow(loops, result, after, inputs)[-1].store(loops, out)


def _undone(out: Array, moves: Sequence[ViewNode], shapes: Sequence[Shape]) -> Array | None:
    """A view of `out` as the tensor was before these moves, if there is one."""
    view = _View(out, out.shape)
    with suppress(ValueError):
        for move, shape in zip(moves[::-1], shapes[-2::-1], strict=True):
            if move.operation.op_type == "Transpose":
                view = view.transposed(None, np.argsort(_order(move, len(shape))).tolist())
            view = _View(view.data, shape)
        return view.whole(None)
    return None

"""Operators that make, move or describe data without computing on it.

Where a later opset turned an attribute into an input, one parameter takes either.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import ceil, prod

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from convopt.arithmetic.elementwise import unchanged
from convopt.arithmetic.primitives import Array, Lanes, Math
from convopt.operators.array_loops import ArrayLoops
from convopt.operators.float16 import Float16Cast
from convopt.operators.operation import composite, operator, phantom

Integers = Sequence[int] | Array


@operator("Constant")
def constant(
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Array:
    if value is not None:
        return value
    if value_float is not None or value_floats is not None:
        return np.array(value_floats if value_float is None else value_float, np.float32)
    return np.array(value_ints if value_int is None else value_int, np.int64)


@operator("ConstantOfShape", steering=(0,))
def constant_of_shape(shape: Array, value: Array | None = None) -> Array:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), tuple(shape))


@operator("Shape", reads_data=False)
def shape_of(x: Array, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size", reads_data=False)
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


def _range_rule(start: Array, limit: Array, delta: Array) -> Array:
    return phantom([max(0, ceil((limit.item() - start.item()) / delta.item()))], start.dtype)


@operator("Range", rule=_range_rule, steering=(0, 1, 2))
def range_of(start: Array, limit: Array, delta: Array) -> Array:
    return np.asarray(
        start.item() + np.arange(len(_range_rule(start, limit, delta))) * delta.item(), start.dtype
    )


@operator("Identity", is_view=True)
def identity(x: Array) -> Array:
    return x


@operator("Reshape", since=5, steering=(1,), is_view=True)
def reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    sizes = enumerate(shape.tolist())
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in sizes])


@operator("Flatten", is_view=True)
def flatten(x: Array, axis: int = 1) -> Array:
    return x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))


@operator("Squeeze", steering=(1,), is_view=True)
def squeeze(x: Array, axes: Integers | None = None) -> Array:
    return x.squeeze(None if axes is None or not len(axes) else tuple(axes))


@operator("Unsqueeze", steering=(1,), is_view=True)
def unsqueeze(x: Array, axes: Integers) -> Array:
    return np.expand_dims(x, np.asarray(axes).ravel().tolist())


@operator("Transpose")
def transpose(x: Array, perm: Sequence[int] | None = None) -> Array:
    return x.transpose(perm)


@operator("Expand", steering=(1,))
def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))


@operator("Slice", steering=(1, 2, 3, 4), any_layout=True)
def slice_of(
    x: Array,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Array:
    index = [slice(None)] * x.ndim
    for place, axis in enumerate(range(len(starts)) if axes is None else axes):
        # Stepping backwards from before the first element, ONNX starts at it; Python gives nothing.
        start = max(int(starts[place]), -x.shape[axis])
        index[axis] = slice(start, int(ends[place]), 1 if steps is None else int(steps[place]))
    return x[tuple(index)]


@operator("Split", steering=(1,), outputs=None, any_layout=True)
def split_up(
    x: Array, split: Integers | None = None, *, outputs: int, axis: int = 0, num_outputs: int = 0
) -> list[Array]:
    extent = x.shape[axis]
    if split is None or not len(split):
        sizes = [-(-extent // outputs)] * outputs
    else:
        sizes = np.asarray(split).tolist()
        if sum(sizes) != extent or len(sizes) != outputs or min(sizes) < 0:
            raise ValueError(f"cannot split {extent} into {sizes}")
    before = (slice(None),) * (axis % x.ndim)
    return [x[*before, start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


def concat_rule(*parts: Array, axis: int) -> Array:
    axis = normalize_axis_index(axis, parts[0].ndim)
    others = {(part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    if len(others) > 1 or len({part.dtype for part in parts}) > 1:
        raise ValueError(f"cannot join {[part.shape for part in parts]} along axis {axis}")
    before, after = others.pop()
    return phantom((*before, sum(part.shape[axis] for part in parts), *after), parts[0].dtype)


@composite("Concat", concat_rule, since=4, any_layout=True)
def concat(loops: ArrayLoops, out: Array, *parts: Array, axis: int) -> None:
    start, before = 0, (slice(None),) * (axis % out.ndim)
    for part in parts:
        loops.copy(out[*before, start : start + part.shape[axis]], part)
        start += part.shape[axis]


def _is_not_zero(math: Math, x: Lanes) -> Lanes:
    return x != 0


@composite(
    "CastLike", lambda x, like, **_: phantom(x.shape, like.dtype), any_layout=True, only_moves=True
)
@composite(
    "Cast", lambda x, to, **_: phantom(x.shape, to), since=6, any_layout=True, only_moves=True
)
def cast(
    loops: ArrayLoops,
    out: Array,
    x: Array,
    like: object = None,
    to: object = None,
    saturate: int = 1,
    round_mode: str = "up",
) -> None:
    if out.dtype == x.dtype:
        loops.copy(out, x)
    elif Float16Cast.applies_to(out, x):
        loops.run(Float16Cast(), out, x)
    else:
        loops.convert(out, _is_not_zero if out.dtype == bool else unchanged, x)

"""Operators that compute: element-wise formulas, normalisation, reductions and matrix products."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from convopt.arithmetic.elementwise import FORMULAS
from convopt.arithmetic.primitives import Array, ArrayMath
from convopt.operators.movement import Integers, flatten
from convopt.operators.operation import Unsupported, operator, phantom


def _broadcast_rule(*inputs: Array | None, **attributes: Any) -> Array:
    arrays = [array for array in inputs if array is not None]
    return phantom(np.broadcast_shapes(*(array.shape for array in arrays)), arrays[0].dtype)


def _same_rule(x: Array, *others: Array, **attributes: Any) -> Array:
    return phantom(x.shape, x.dtype)


def _on_arrays(op_type: str) -> Callable[..., Array]:
    formula = partial(FORMULAS[op_type].function, ArrayMath())

    def function(x: Array, *others: Any, **attributes: Any) -> Array:
        if op_type == "Div" and x.dtype.kind in "iu":
            (divisor,) = others
            return np.asarray((x - np.fmod(x, divisor)) // divisor)  # ONNX rounds towards zero
        return np.asarray(formula(x, *others, **attributes), x.dtype)

    function.__signature__ = inspect.signature(formula)  # type: ignore[attr-defined]
    return function


for _op_type, _formula in FORMULAS.items():
    if _formula.is_operator:
        operator(_op_type, since=7, rule=_broadcast_rule)(_on_arrays(_op_type))


def scale_and_shift(
    statistics: Sequence[Array], epsilon: float = 1e-5, **_: Any
) -> tuple[Array, Array]:
    """BatchNormalization as x * scale + shift, in float64."""
    gain, offset, mean, variance = (array.astype(np.float64) for array in statistics)
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + epsilon)
        return scale, offset - mean * scale


def _batch_norm_rule(
    x: Array, *statistics: Array, training_mode: int = 0, spatial: int = 1, **_: Any
) -> Array:
    if training_mode:
        raise Unsupported("it is in training mode")
    if not spatial or x.ndim < 2:
        raise Unsupported("its statistics are not by channel")
    if any(array.shape != x.shape[1:2] for array in statistics):
        raise ValueError(f"its statistics do not fit {x.shape[1]} channels")
    return phantom(x.shape, x.dtype)


@operator("BatchNormalization", since=7, rule=_batch_norm_rule)
def batch_norm(
    x: Array,
    *statistics: Array,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Array:
    by_channel = (-1, *[1] * (x.ndim - 2))
    scale, shift = scale_and_shift([array.reshape(by_channel) for array in statistics], epsilon)
    return np.asarray(x * scale + shift, x.dtype)


@operator("Softmax", rule=_same_rule)
def softmax_of_rows(x: Array, axis: int = 1) -> Array:
    return softmax(flatten(x, axis)).reshape(x.shape)


@operator("Softmax", since=13, rule=_same_rule)
def softmax(x: Array, axis: int = -1) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return np.asarray(powers / powers.sum(axis, np.float64, keepdims=True).astype(x.dtype))


def reduced_axes(
    rank: int, axes: Integers | None = None, noop_with_empty_axes: int = 0, **_: Any
) -> tuple[int, ...]:
    if axes is None or not np.size(axes):
        return () if noop_with_empty_axes else tuple(range(rank))
    return tuple(sorted(set(normalize_axis_tuple(np.ravel(axes), rank, allow_duplicate=True))))


def _reduce_rule(
    x: Array, axes: Integers | None = None, keepdims: int = 1, **options: int
) -> Array:
    reduced = reduced_axes(x.ndim, axes, **options)
    kept = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
    result = phantom(kept, x.dtype)
    return result if keepdims else result.squeeze(reduced)


@operator("ReduceMean", rule=_reduce_rule, steering=(1,))
def reduce_mean(
    x: Array, axes: Integers | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Array:
    reduced = reduced_axes(x.ndim, axes, noop_with_empty_axes)
    return np.asarray(x.mean(reduced, np.float64, keepdims=bool(keepdims)), x.dtype)


def _matmul_rule(a: Array, b: Array) -> Array:
    if a.shape[-1] != b.shape[max(0, b.ndim - 2)]:
        raise ValueError(f"cannot multiply {a.shape} by {b.shape}")
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return phantom((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]), a.dtype)


@operator("MatMul", rule=_matmul_rule)
def matmul(a: Array, b: Array) -> Array:
    return np.asarray(a @ b)


def _gemm_rule(
    a: Array, b: Array, c: Array | None = None, transA: int = 0, transB: int = 0, **_: float
) -> Array:
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError(f"needs two matrices, not {a.shape} and {b.shape}")
    product = _matmul_rule(a.T if transA else a, b.T if transB else b)
    if c is not None:
        np.broadcast_to(c, product.shape)
    return product


@operator("Gemm", since=7, rule=_gemm_rule)
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    product = alpha * ((a.T if transA else a) @ (b.T if transB else b))
    return np.asarray(product if c is None or not beta else product + beta * c, a.dtype)

"""Batch, layer, instance and group normalisation."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from convopt.arithmetic.elementwise import divide, square, unchanged
from convopt.arithmetic.primitives import Array, ArrayMath, Lanes, Math
from convopt.operators.array_loops import ArrayLoops, Routine
from convopt.operators.operation import Unsupported, composite, phantom, same_shape
from convopt.operators.row_normalisation import RowNormalisation, are_rows

STATISTICS = "A normalisation's statistics"


def scale_and_shift(
    statistics: Sequence[Array], epsilon: float = 1e-5, **_: Any
) -> tuple[Array, Array]:
    """BatchNormalization as x * scale + shift, in float64."""
    gain, offset, mean, variance = (array.astype(np.float64) for array in statistics)
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + epsilon)
        return scale, offset - mean * scale


def _by_channel(x: Array, parameter: Array) -> Array:
    return parameter.reshape(-1, *[1] * (x.ndim - 2))


def _per_channel_rule(
    x: Array, *parameters: Array, training_mode: int = 0, spatial: int = 1, **_: Any
) -> Array:
    if training_mode:
        raise Unsupported("it is in training mode")
    if not spatial or x.ndim < 2:
        raise Unsupported("its statistics are not per channel")
    if any(array.shape != x.shape[1:2] for array in parameters):
        raise ValueError(f"its parameters do not fit {x.shape[1]} channels")
    return same_shape(x)


def _from_statistics(
    math: Math, x: Lanes, gain: Lanes, offset: Lanes, mean: Lanes, variance: Lanes, epsilon: Lanes
) -> Lanes:
    return (x - mean) / math.sqrt(variance + epsilon) * gain + offset


@composite("BatchNormalization", _per_channel_rule, since=7, any_layout=True)
def batch_norm(
    loops: ArrayLoops,
    out: Array,
    x: Array,
    *statistics: Array,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> None:
    loops.map(out, _from_statistics, x, *(_by_channel(x, array) for array in statistics), epsilon)


def _centre(math: Math, x: Lanes, mean: Lanes) -> Lanes:
    return math.widen(x) - mean


def _inverse_deviation(math: Math, squares: Lanes, count: Lanes, epsilon: Lanes) -> Lanes:
    return 1.0 / math.sqrt(squares / count + epsilon)


def _rescale(math: Math, centred: Lanes, inverse: Lanes, gain: Lanes, offset: Lanes) -> Lanes:
    return math.fma(centred * inverse, gain, offset)


def _normalise(
    loops: ArrayLoops,
    out: Array,
    x: Array,
    axes: tuple[int, ...],
    gain: Array | float,
    offset: Array | float,
    epsilon: float,
) -> tuple[Array, Array]:
    """Normalise `x` along `axes`, and return the float64 mean and 1 / standard deviation.

    The mean is subtracted first, in float64, so a large mean costs no precision.
    """
    count, mean = float(prod(x.shape[axis] for axis in axes)), loops.wide_sum(x, axes)
    loops.convert(mean, divide, mean, count)
    loops.convert(out, _centre, x, mean)
    squares = loops.wide_sum(out, axes, square)
    inverse = loops.temporary(squares, squares.shape, x.dtype)
    loops.convert(inverse, _inverse_deviation, squares, count, epsilon)
    loops.map(out, _rescale, out, inverse, gain, offset)
    return mean, inverse


def _layer_norm_rule(
    x: Array, *parameters: Array | None, outputs: int, axis: int = -1, stash_type: int = 1, **_: Any
) -> list[Array]:
    if x.dtype != np.float32 or stash_type != 1:
        raise Unsupported("convopt's LayerNormalization takes only float32")
    for parameter in parameters:
        np.broadcast_to(0 if parameter is None else parameter, x.shape)
    kept = x.shape[: normalize_axis_index(axis, x.ndim)]
    return [same_shape(x), *[phantom(kept + (1,) * (x.ndim - len(kept)), x.dtype)] * (outputs - 1)]


@composite("LayerNormalization", _layer_norm_rule, outputs=None, any_layout=True)
def layer_norm(
    loops: ArrayLoops,
    outs: list[Array],
    x: Array,
    gain: Array | None = None,
    offset: Array | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> None:
    axes = tuple(range(axis % x.ndim, x.ndim))
    is_usual = len(axes) == len(outs) == 1
    if is_usual and gain is not None and offset is not None and are_rows(*outs, x, gain, offset):
        loops.run(RowNormalisation(epsilon), *outs, x, gain, offset)
        return
    statistics = _normalise(
        loops,
        outs[0],
        x,
        axes,
        1.0 if gain is None else gain,
        0.0 if offset is None else offset,
        epsilon,
    )
    for out, statistic in zip(outs[1:], statistics, strict=False):
        loops.convert(out, unchanged, statistic)


@dataclass(frozen=True)
class Statistics(Routine):
    """Computes the terms with which x is normalised as (x - centre) * scale + shift.

    x is [images, groups, channels, pixels], and each term is [images, groups, channels]. The centre
    is the mean, rounded to x's type. The shift corrects for that rounding, so a large mean costs no
    precision.
    """

    epsilon: float

    def compute(
        self, centre: Array, scale: Array, shift: Array, x: Array, gain: Array, offset: Array
    ) -> None:
        count, wide = prod(x.shape[2:]), x.astype(np.float64)
        centre[...] = mean = wide.sum((2, 3))[..., None] / count
        wide -= mean[..., None]
        variance = np.einsum("ngcp,ngcp->ng", wide, wide)[..., None] / count
        given = mean - centre, variance, gain, offset
        scale[...], shift[...] = self.scale_and_shift(ArrayMath(), *given)

    def scale_and_shift(
        self, math: Math, mean_error: Lanes, variance: Lanes, gain: Lanes, offset: Lanes
    ) -> tuple[Lanes, Lanes]:
        scale = gain / math.sqrt(variance + self.epsilon)
        return scale, offset - mean_error * scale


def _statistics_rule(
    x: Array, *parameters: Array, outputs: int, num_groups: int | None = None, **_: Any
) -> list[Array]:
    if num_groups is None:
        _per_channel_rule(x, *parameters)
    else:
        _group_norm_rule(x, *parameters, num_groups=num_groups)
    return [phantom((*x.shape[:2], *[1] * (x.ndim - 2)), x.dtype)] * outputs


@composite(STATISTICS, _statistics_rule, outputs=None, any_layout=True)
def statistics(
    loops: ArrayLoops,
    outs: list[Array],
    x: Array,
    gain: Array,
    offset: Array,
    num_groups: int | None = None,
    epsilon: float = 1e-5,
) -> None:
    """`gain` and `offset` have a value per group in opset 18, and per channel in opset 21."""
    groups = num_groups or x.shape[1]
    shape = len(x), groups, x.shape[1] // max(1, groups)
    loops.run(
        Statistics(epsilon),
        *(out.reshape(shape, copy=False) for out in outs),
        x.reshape(*shape, prod(x.shape[2:])),
        *(each.reshape(groups, each.size // max(1, groups)) for each in (gain, offset)),
    )


def _standardise(math: Math, x: Lanes, centre: Lanes, scale: Lanes, shift: Lanes) -> Lanes:
    return (x - centre) * scale + shift


def _group_norm_rule(x: Array, *parameters: Array, num_groups: int, **_: Any) -> Array:
    if (
        num_groups < 1
        or x.shape[1] % num_groups
        or any(each.size not in (num_groups, x.shape[1]) for each in parameters)
    ):
        raise ValueError(
            f"its {num_groups} groups and its parameters do not fit {x.shape[1]} channels"
        )
    return same_shape(x)


@composite("InstanceNormalization", _per_channel_rule, since=6, any_layout=True)
@composite("GroupNormalization", _group_norm_rule, any_layout=True)
def group_norm(
    loops: ArrayLoops,
    out: Array,
    x: Array,
    gain: Array,
    offset: Array,
    num_groups: int | None = None,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> None:
    terms = [loops.temporary(x, (*x.shape[:2], *[1] * (x.ndim - 2))) for _ in range(3)]
    statistics(loops, terms, x, gain, offset, num_groups, epsilon)
    loops.map(out, _standardise, x, *terms)

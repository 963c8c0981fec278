"""Resize, Upsample and Pad: each axis in turn takes its values from a table of source positions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from convopt.arithmetic.primitives import Array
from convopt.operators.array_loops import ArrayLoops
from convopt.operators.movement import Integers
from convopt.operators.operation import Unsupported, composite, phantom

_HALF = np.float32(0.5)
_TIE = 1e-6  # A position this near to halfway is a tie, moved only by the scale's rounding.
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda at: np.ceil(at.astype(np.float64) - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: np.floor(at.astype(np.float64) + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
)


class _Table(NamedTuple):
    axis: int
    indices: Array  # [outputs, taps]
    weights: Array | None


def _apply(loops: ArrayLoops, out: Array, x: Array, tables: Sequence[_Table]) -> None:
    for table in tables:
        shape = (*x.shape[: table.axis], len(table.indices), *x.shape[table.axis + 1 :])
        result = out if table is tables[-1] else loops.temporary(x, shape)
        loops.mix(result, x, *table)
        x = result
    if not tables:
        loops.copy(out, x)


def _scaling(
    shape: Sequence[int],
    scales: Any,
    sizes: Array | None,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    **_: Any,
) -> tuple[Array, list[int]]:
    """Each axis's scale and new size. Like onnxruntime's, the arithmetic is in float32."""
    chosen = list(range(len(shape)) if axes is None else normalize_axis_tuple(axes, len(shape)))
    old = np.array(shape, np.float32)
    factors = np.ones(len(shape), np.float32)
    new = np.array(shape)
    given = scales if sizes is None or not sizes.size else sizes
    if (
        given is None
        or np.shape(given) != (len(chosen),)
        or not all(0 <= each < 2**31 for each in np.asarray(given).tolist())
    ):
        raise ValueError(f"it needs a scale or a size for each of {len(chosen)} axes")
    if given is scales:
        factors[chosen] = scales
        new[chosen] = (old * factors)[chosen]
    else:
        factors[chosen] = np.asarray(given, np.float32) / np.maximum(old[chosen], 1)
        new[chosen] = given
        if keep_aspect_ratio_policy != "stretch":
            pick = np.min if keep_aspect_ratio_policy == "not_larger" else np.max
            factors[chosen] = pick(factors[chosen])
            new[chosen] = (old * factors + _HALF)[chosen]
    if any(size and not extent for size, extent in zip(new, shape, strict=True)):
        raise ValueError("it cannot enlarge an empty axis")
    return factors, new.tolist()


def _resize_rule(
    x: Array,
    roi: Array | None = None,
    scales: Any = None,
    sizes: Array | None = None,
    **attributes: Any,
) -> Array:
    mode = attributes.get("mode", "nearest")
    coordinates = attributes.get("coordinate_transformation_mode", "half_pixel")
    if attributes.get("antialias") or coordinates not in _COORDINATES:
        raise Unsupported("convopt's Resize neither antialiases nor crops")
    if (
        mode not in ("nearest", "linear", "cubic")
        or attributes.get("nearest_mode", "floor") not in _ROUNDINGS
    ):
        raise Unsupported("convopt's Resize does not know this mode")
    if mode != "nearest" and x.dtype != np.float32:
        raise Unsupported("convopt interpolates only float32")
    return phantom(_scaling(x.shape, scales, sizes, **attributes)[1], x.dtype)


def _sources(coordinates: str, old: int, new: int, scale: np.float32) -> Array:
    at = np.arange(new, dtype=np.float32)
    match coordinates:
        case "asymmetric":
            return at / scale
        case "align_corners":
            return at * (old - 1) / max(new - 1, 1)
        case "tf_half_pixel_for_nn":
            return (at + _HALF) / scale
        case "pytorch_half_pixel" if new == 1:
            return at
        case "half_pixel_symmetric":
            offset = old * _HALF * (1 - new / (scale * old))
            return np.asarray(offset + (at.astype(np.float64) + 0.5) / scale - 0.5, np.float32)
    return (at + _HALF) / scale - _HALF


def doubles_each_pixel(
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    **_: Any,
) -> bool:
    """Whether a nearest Resize by two makes input i its outputs 2i and 2i + 1, at any size."""
    coordinates = coordinate_transformation_mode
    if coordinates == "align_corners" or coordinates not in _COORDINATES:
        return False  # In these modes, the source position depends on the size.
    rounding = _ROUNDINGS.get(nearest_mode, np.ceil)
    return bool((rounding(_sources(coordinates, 2, 4, np.float32(2))) == [0, 0, 1, 1]).all())


def _interpolation(
    at: Array, extent: int, mode: str, sharpness: float, exclude_outside: int
) -> tuple[Array, Array]:
    if mode == "linear":
        at = np.clip(at, 0, extent - 1)
    indices = np.floor(at)[:, None] + ([0, 1] if mode == "linear" else [-1, 0, 1, 2])
    gap = np.abs(indices - at[:, None])
    if mode == "linear":
        return indices, 1 - gap
    weights = np.where(
        gap <= 1,
        ((sharpness + 2) * gap - (sharpness + 3)) * gap**2 + 1,
        sharpness * (((gap - 5) * gap + 8) * gap - 4),
    )
    if exclude_outside:
        weights *= (indices >= 0) & (indices < extent)
        weights /= weights.sum(1, keepdims=True)
    return indices, weights


@composite("Resize", _resize_rule, since=11, steering=(2, 3), any_layout=True)
def resize(
    loops: ArrayLoops,
    out: Array,
    x: Array,
    roi: Array | None = None,
    scales: Any = None,
    sizes: Array | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str | None = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    extrapolation_value: float = 0.0,
) -> None:
    factors, _ = _scaling(x.shape, scales, sizes, axes, keep_aspect_ratio_policy)
    tables = []
    for axis in np.flatnonzero((factors != 1) & (out.shape != x.shape)).tolist()[::-1]:
        at = _sources(coordinate_transformation_mode, x.shape[axis], out.shape[axis], factors[axis])
        weights = None
        if mode == "nearest":
            rounding = nearest_mode or ("ceil" if factors[axis] < 1 else "floor")
            indices = _ROUNDINGS[rounding](at)[:, None]
        else:
            indices, wide = _interpolation(at, x.shape[axis], mode, cubic_coeff_a, exclude_outside)
            weights = wide.astype(np.float32)
        inside = np.minimum(np.maximum(indices, 0), x.shape[axis] - 1)  # np.clip has more overhead.
        tables.append(_Table(axis, inside.astype(np.int64), weights))
    _apply(loops, out, x, tables)


def _upsample_rule(x: Array, scales: Any, mode: str = "nearest") -> Array:
    return _resize_rule(x, None, scales, mode=mode)


@composite("Resize", _upsample_rule, since=10, steering=(1,), any_layout=True)
@composite("Upsample", _upsample_rule, since=7, steering=(1,), any_layout=True)
def upsample(loops: ArrayLoops, out: Array, x: Array, scales: Any, mode: str = "nearest") -> None:
    resize(loops, out, x, None, scales, None, mode, "asymmetric", nearest_mode=None)


def pad_widths(rank: int, pads: Integers, axes: Integers | None = None) -> list[tuple[int, int]]:
    chosen = range(rank) if axes is None else normalize_axis_tuple(np.ravel(axes), rank)
    amounts = np.ravel(pads).tolist()
    if len(amounts) != 2 * len(chosen):
        raise ValueError(f"it needs two pads for each of {len(chosen)} axes")
    widths = dict(zip(chosen, zip(amounts, amounts[len(chosen) :], strict=False), strict=True))
    return [widths.get(axis, (0, 0)) for axis in range(rank)]


def _cropped(x: Array, widths: Sequence[tuple[int, int]]) -> Array:
    """A view of `x` without the elements that negative widths remove."""
    pairs = zip(x.shape, widths, strict=True)
    kept = (slice(max(0, -before), max(0, size + min(0, after))) for size, (before, after) in pairs)
    return np.asarray(x[tuple(kept)])


def _pad_rule(
    x: Array,
    pads: Integers,
    value: Any = None,
    axes: Integers | None = None,
    mode: str = "constant",
) -> Array:
    widths = pad_widths(x.ndim, pads, axes)
    if mode not in ("constant", "edge", "reflect", "wrap") or any(
        size + min(0, a) + min(0, b) < (mode != "constant" and max(a, b) > 0)
        for size, (a, b) in zip(x.shape, widths, strict=True)
    ):
        raise Unsupported("convopt's Pad does not know this mode, or has nothing left to pad")
    return phantom([size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)], x.dtype)


@composite("Pad", _pad_rule, since=2, steering=(1, 3), any_layout=True)
def pad(
    loops: ArrayLoops,
    out: Array,
    x: Array,
    pads: Integers,
    value: Any = None,
    axes: Integers | None = None,
    mode: Any = "constant",
) -> None:
    widths = pad_widths(x.ndim, pads, axes)
    x, widths = _cropped(x, widths), [(max(0, before), max(0, after)) for before, after in widths]
    if mode != "constant":
        tables = [
            _Table(axis, np.pad(np.arange(x.shape[axis]), pair, mode)[:, None], None)
            for axis, pair in enumerate(widths)
            if any(pair)
        ]
        _apply(loops, out, x, tables)
        return
    fill = 0.0 if value is None or not np.size(value) else value
    fill = fill if isinstance(fill, float) else fill.reshape(())
    for axis, (before, after) in enumerate(widths):
        lines, end = out.swapaxes(0, axis), before + x.shape[axis]
        if before:
            loops.copy(lines[:before], fill)
        if after:
            loops.copy(lines[end:], fill)
        out = lines[before:end].swapaxes(0, axis)
    loops.copy(out, x)

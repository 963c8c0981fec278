"""STFT and DFT, as matrix products. A frame's rounding error depends only on its own values.

A short transform is one product. A long one is two, by one Cooley-Tukey step: with w = exp(-2 pi i
/ n) and n = A B,

    X[p + A q] = sum over b of w^(b (p + A q)) * sum over a of w^(B a p) x[B a + b]
"""

from functools import lru_cache, partial
from math import isqrt, prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from convopt.arithmetic.elementwise import FORMULAS
from convopt.arithmetic.primitives import Array
from convopt.operators.array_loops import ArrayLoops
from convopt.operators.matrices import MatrixProduct
from convopt.operators.operation import Unsupported, composite, phantom
from convopt.operators.views import row_major

_LONGEST_UNSPLIT = 256
_LARGEST_MATRIX = 1 << 22  # elements; beyond this, onnxruntime's FFT is faster


def _radix(length: int) -> int:
    """The factor A in the module's formula, or 1 if the transform is a single product."""
    candidates = range(isqrt(length) if length > _LONGEST_UNSPLIT else 1, 2, -1)
    return next((each for each in candidates if length % each == 0), 1)


@lru_cache(8)
def _matrices(length: int, radix: int, parts: int, bins: int, inverse: int, dtype: str) -> Array:
    """The real matrices of the outer sum in the module's formula, one for each p.

    A "part" is the real or the imaginary one. Rows are indexed by (part of the inner sum, b, part
    of x), and columns by (q, part of X).
    """
    turns, rest = np.arange(length), length // radix
    roots = np.exp((2j if inverse else -2j) * np.pi * turns / length)
    # Make 1, i, -1 and -i exact, so that a real signal's first and middle bins are real.
    roots = np.where(4 * turns % length, roots, roots.round()) / (rest if inverse else 1)
    p, inner, b, part, q = np.ogrid[:radix, : min(radix, 2), :rest, :parts, : -(-bins // radix)]
    factors = roots[b * (p + radix * q) % length] * np.array([1, 1j, -1])[inner + part]
    pairs = np.ascontiguousarray(factors).view(np.float64)
    return pairs.reshape(radix, -1, pairs.shape[-1]).astype(dtype)


def _bins(x: Array, length: int, onesided: int) -> int:
    if x.shape[-1] not in (1, 2) or length < 1:
        raise ValueError(f"cannot transform {list(x.shape)} at a length of {length}")
    if onesided and x.shape[-1] == 2:
        raise Unsupported("convopt has no one-sided transform of complex values")
    if length > _LARGEST_MATRIX or 4 * length**2 // _radix(length) > _LARGEST_MATRIX:
        raise Unsupported(f"a transform of {length} samples is too long for convopt")
    return length // 2 + 1 if onesided else length


def _transform(loops: ArrayLoops, out: Array, x: Array, inverse: int = 0) -> None:
    """Both arrays are [batch, frame, sample or bin, part], and contiguous in the last two axes."""
    (batch, frames, length, parts), bins = x.shape, out.shape[2]
    radix, dtype = _radix(length), out.dtype.name
    matrices = loops.constant(_matrices(length, radix, parts, bins, inverse, dtype))
    if radix == 1:
        result, rows = (each.reshape(batch, frames, -1, copy=False) for each in (out, x))
        loops.run(MatrixProduct(), result, rows, matrices[0])
        return
    first = loops.constant(_matrices(radix, 1, 1, radix, inverse, dtype))[0].T
    inner = row_major(loops, (batch, frames, 2 * radix, length // radix * parts), out.dtype)
    loops.run(MatrixProduct(), inner, first, x.reshape(batch, frames, radix, -1, copy=False))
    outer = row_major(loops, (batch * frames, radix, matrices.shape[2]), out.dtype)
    rows = inner.reshape(batch * frames, radix, -1)
    loops.run(MatrixProduct(), outer.swapaxes(0, 1), rows.swapaxes(0, 1), matrices)
    # The real and imaginary parts of a float32 bin are copied as one int64.
    words = out.view(np.int64)
    by_bin = outer.view(np.int64).reshape(batch, frames, radix, -1, words.shape[3]).swapaxes(2, 3)
    whole, left = divmod(bins, radix)
    filled = words[:, :, : bins - left].reshape(batch, frames, whole, radix, -1, copy=False)
    loops.copy(filled, by_bin[:, :, :whole])
    if left:
        loops.copy(words[:, :, -left:], by_bin[:, :, whole, :left])


def _with_parts(signal: Array) -> Array:
    """PyTorch exports a real signal without its last axis, and onnxruntime accepts that."""
    return signal[..., None] if signal.ndim == 2 else signal


def _stft_rule(
    signal: Array,
    step: Array,
    window: Array | None = None,
    length: Array | None = None,
    onesided: int = 1,
) -> Array:
    signal = _with_parts(signal)
    sizes: set[Any] = {
        None if window is None else window.size,
        None if length is None else length.item(),
    }
    sizes.discard(None)
    if signal.ndim != 3 or len(sizes) != 1 or (window is not None and window.ndim != 1):
        raise Unsupported("convopt's STFT needs a signal of three axes, and one frame length")
    (size,), (batch, samples, _) = sizes, signal.shape
    if step.item() < 1 or size > samples:
        raise ValueError(f"cannot cut {samples} samples into frames of {size}, {step} apart")
    frames = (samples - size) // step.item() + 1
    return phantom((batch, frames, _bins(signal, size, onesided), 2), signal.dtype)


@composite("STFT", _stft_rule, since=17, steering=(1, 3))
def stft(
    loops: ArrayLoops,
    out: Array,
    signal: Array,
    step: Array,
    window: Array | None = None,
    length: Array | None = None,
    onesided: int = 1,
) -> None:
    if not out.size:
        return
    signal = _with_parts(signal)
    size = np.asarray(length).item() if window is None else len(window)
    (_, samples, parts), item = signal.shape, signal.itemsize
    shape = *out.shape[:2], size, parts
    strides = samples * parts * item, min(step.item(), samples) * parts * item, parts * item, item
    frames: Array = np.ndarray(shape, signal.dtype, np.ascontiguousarray(signal), 0, strides)
    if window is not None:
        plain, frames = frames, row_major(loops, shape, out.dtype)
        loops.map(frames, FORMULAS["Mul"].function, plain, window[:, None])
    _transform(loops, out, frames)


def _dft_rule(
    x: Array, length: Array | None = None, axis: Array | int | None = None, **attributes: int
) -> Array:
    along = normalize_axis_index(-2 if axis is None else np.asarray(axis).item(), x.ndim)
    if along == x.ndim - 1 or not x.shape[along]:
        raise ValueError(f"cannot transform {list(x.shape)} along axis {along}")
    if attributes.get("inverse") and attributes.get("onesided"):
        raise Unsupported("convopt has no one-sided inverse transform")
    size = x.shape[along] if length is None else length.item()
    bins = _bins(x, size, attributes.get("onesided", 0))
    return phantom((*x.shape[:along], bins, *x.shape[along + 1 : -1], 2), x.dtype)


@composite("DFT", _dft_rule, since=20, steering=(1, 2))
def dft(
    loops: ArrayLoops,
    out: Array,
    x: Array,
    length: Array | None = None,
    axis: Array | int | None = None,
    inverse: int = 0,
    onesided: int = 0,
) -> None:
    if not out.size:
        return
    along = -2 if axis is None else np.asarray(axis).item()
    size = x.shape[along] if length is None else length.item()
    x, out = np.moveaxis(x, along, -2)[..., :size, :], np.moveaxis(out, along, -2)
    *frames, samples, parts = x.shape
    source = row_major(loops, (1, prod(frames), size, parts), x.dtype)
    result = row_major(loops, (1, prod(frames), *out.shape[-2:]), x.dtype)
    loops.copy(source.reshape(*frames, size, parts)[..., :samples, :], x)
    loops.copy(source[..., samples:, :], 0.0)
    _transform(loops, result, source, inverse)
    loops.copy(out, result.reshape(out.shape))


composite("DFT", partial(_dft_rule, axis=1), since=17, steering=(1,))(partial(dft, axis=1))

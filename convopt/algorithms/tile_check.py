"""Finds the output pixels of a tile whose rounding error may exceed the accuracy contract.

A transform mixes all the pixels of a tile, so its rounding errors grow with the largest of them. A
pixel may only err by 2e-5 of its own scale: the largest, over the output channels, of
sum |w||x| + |bias| on its window. The check compares two figures, the noise and the floor. Both
come from the inputs alone, so that threads which share the output channels reach the same verdict.

- The tile's noise is several standard deviations of any output's error, divided by 2e-5. It is the
  root of the sum of squares of the transformed inputs, each times a gain. The gain combines the
  largest transformed weight that multiplies the value, the most that the inverse transform
  magnifies its plane, and the number of roundings on the way. Roundings are taken to be
  independent, so an input that is computed to make them all fall one way can err by more.
- A pixel's floor is a lower bound on its scale. No scale is less than a weighted mean over the
  output channels, and the mean weight of a tap and an input channel is at least the product of a
  factor for the tap and a gain for the channel. So the floor is a small convolution of the tap
  factors with each input pixel's loudness: the sum of gain * |x| over its channels.

A slice of a volume is measured once, with gains that hold for every slice of the window, up to a
factor for each. A tile's figures are then those of the slices that it reads, times their factors.

A pixel is in doubt if its floor is under the noise, or if either is not finite. It is also in doubt
if its window may be all zeros, where only a plain sum gives exactly the bias. A tile of zeros is
exact.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import cycle
from math import log2, prod
from operator import add, mul
from typing import NamedTuple

import numpy as np

from convopt.algorithms.convolution import Convolution
from convopt.algorithms.transform import Transform
from convopt.arithmetic.bit_true import BitTrueMath, lane_sum
from convopt.arithmetic.contract import ROUNDINGS_ALLOWED, channel_shares
from convopt.arithmetic.primitives import Array, ArrayMath, Lanes, Math
from convopt.codegen.values import Index, round_up
from convopt.kernels.allocation import empty_weights, zero_padded
from convopt.kernels.summation import Summation

LANES = 16  # Channels are summed in this many lanes on every target, so that verdicts agree.
_CHAIN = 8  # Squares are summed this many at a time, so that the multiply-adds can overlap.
_MOST_CELLS = 16
_ROUNDING = 0.43  # This is the standard deviation of one rounding, in units of 2**-24.
_DEVIATIONS = 4.5  # The noise allows for this many standard deviations of the error.
# An input can be built so that its products with one output channel all have one sign. That is
# unlikely, so the noise allows fewer standard deviations for it, unless the output channels are so
# alike that one input matches them all. Likeness is a channel's mean squared weight, after dividing
# each weight by the largest for the same input. The number of deviations is interpolated between
# these two points.
_LIKENESSES, _MATCHED_DEVIATIONS = (0.4, 1.0), (2.5, 4.0)
# Lower limits, so that the check still notices a value whose product or square underflows to zero.
_LEAST_GAIN, _LEAST_NOISE, _LEAST_LOUDNESS_SHARE = 2.0**-100, 2.0**-45, 2.0**-24
_LEAST_SLICE_SHARE = 2.0**-8
_SILENT_SHARE = 2.0**-12  # A window of zeros has a floor under this share of the noise.
_LOSSY_SHARE = 2.0**-30  # A lossy variant keeps this much noise, so that it still finds a NaN.
_MOST_VALUES_AT_ONCE = 1 << 16  # weights per NumPy call, few enough to stay in cache


class Gains(NamedTuple):
    loudness: Array  # [piece, in channel]
    noise: Array  # [plane, piece, in channel]
    taps: Array  # [rows of a piece, columns of a piece]
    biases: Array  # [weighted mean of |bias|, largest |bias|]
    slices: Array  # [slice of the window, 2]: the factors of its loudness and its squared noise


@dataclass(frozen=True)
class TileCheck:
    convolution: Convolution
    transform: Transform
    pieces: int
    summation: Summation
    is_lossy: bool

    def gains(self, weights: Array, bias: Array, matrices: Array) -> Gains:
        """`weights` are split into pieces. `matrices` are [group, (plane, input), output]."""
        with np.errstate(all="ignore"):  # Weights that are not finite put every pixel in doubt.
            noise = np.maximum(self._noise_gains(matrices), _LEAST_GAIN)
            loudness, taps, biases = self._floor_gains(weights, bias)
            loudness, loudness_factors = _floor_as_product(self._by_slice(loudness))
            noise, noise_factors = _ceiling_as_product(self._by_slice(noise))
            slices = np.column_stack([loudness_factors, noise_factors**2])
            loudness = np.fmax(loudness, noise.max(1) * _LEAST_LOUDNESS_SHARE)
            noise = noise.swapaxes(0, 1) * (_LOSSY_SHARE if self.is_lossy else 1)
            arrays = self._by_piece(loudness), self._by_piece(noise), taps, biases, slices
            return Gains(*(array.astype(np.float32) for array in arrays))

    @property
    def slices(self) -> int:
        return self.convolution.window.through.taps

    def _by_slice(self, gains: Array) -> Array:
        """[..., (slice, input)] as [..., input, slice]."""
        return gains.reshape(*gains.shape[:-1], self.slices, -1).swapaxes(-1, -2)

    def _noise_gains(self, matrices: Array) -> Array:
        """[groups, plane, (slice, piece, channel)]."""
        transform, depth = self.transform, self.summation.terms
        chunk, chunks = self.summation.chunk, self.summation.count
        planes = matrices.reshape(len(matrices), transform.planes, depth, -1)
        largest, matched = np.empty(planes.shape[:3]), np.empty((*planes.shape[:2], 1))
        count = max(1, _MOST_VALUES_AT_ONCE // planes[:, 0].size)
        for first in range(0, transform.planes, count):
            some = slice(first, first + count)
            sizes = np.abs(planes[:, some])
            largest[:, some] = tops = sizes.max(-1)
            sizes /= np.maximum(tops, np.float32(_LEAST_GAIN))[..., None]
            # By Cauchy-Schwarz, no sum's square exceeds this many times that of the noise.
            matched[:, some, 0] = np.einsum("gpco,gpco->gpo", sizes, sizes).max(-1)
        passes = log2(prod(transform.inputs))  # roundings on the way through one transform
        deviations = np.interp(matched / depth, _LIKENESSES, _MATCHED_DEVIATIONS)
        roundings = np.maximum(
            _DEVIATIONS**2 * (chunk + chunks + passes),
            deviations**2 * matched * ((chunk / chunks + chunks) / 3 + passes),
        )
        squares = largest**2 * transform.backward_gains.max(0)[:, None]
        # The forward transform's rounding leaks a little of every plane into the others.
        spread = transform.forward_gains[:, None]
        leaked = (squares * spread).mean(1, keepdims=True) / spread
        variances = squares * roundings + leaked * _DEVIATIONS**2 * 2 * passes
        return np.asarray(np.sqrt(variances) * _ROUNDING / ROUNDINGS_ALLOWED)

    def _floor_gains(self, weights: Array, bias: Array) -> tuple[Array, Array, Array]:
        """A ConvTranspose's phases are separate pixels, so the floor is the lowest of theirs."""
        groups, phases, taps = self.convolution.groups, self.convolution.phases, self.transform.taps
        sizes = np.abs(weights, out=empty_weights(weights.shape, weights.dtype))
        sizes = sizes.reshape(groups, phases, -1, weights[0].size)
        bias = np.abs(bias).reshape(sizes.shape[:3])
        shares = channel_shares(np.einsum("gpok->gpo", sizes), axis=(0, 2))
        means = np.einsum("gpo,gpok->gpk", shares, sizes).min(1)
        loudness, factors = _floor_as_product(means.reshape(groups, -1, prod(taps)))
        biases = (shares * bias).sum((0, 2)).min(), bias.max((0, 2)).min()
        return loudness, factors.reshape(taps), np.array(biases)

    def _by_piece(self, values: Array) -> Array:
        """[..., groups, (piece, channel)] as [..., piece, (group, channel)]."""
        split = values.reshape(*values.shape[:-1], self.pieces, -1)
        return split.swapaxes(-2, -3).reshape(*values.shape[:-2], self.pieces, -1)

    @property
    def line_cells(self) -> int:
        """Cells in a line. Noise is summed by cell: a plane of a small tile, else a whole line."""
        return self.transform.line_planes if self.transform.planes <= _MOST_CELLS else 1

    @property
    def cells(self) -> int:
        return self.transform.lines * self.line_cells

    @cached_property
    def noise_shares(self) -> Array:
        """[cell, rows, columns]: how much of each cell's squared noise reaches each output.

        Outputs inside a tile get less than its corners, and only those at an edge get any from
        the planes that hold that edge's inputs. If all cells are alike, there is one for all.
        """
        gains, outputs = self.transform.backward_gains, self.transform.outputs
        if len(gains) == 1:
            return np.ones((1, *outputs), np.float32)
        is_reached = gains.reshape(len(gains), self.cells, -1).any(2).T
        return np.float32(is_reached * (gains / gains.max(0)).max(1)).reshape(-1, *outputs)

    # Arithmetic shared by the NumPy form and the generated code

    def line_noises(
        self, math: Math, values: Sequence[Lanes], gains: Sequence[Lanes], earlier: Sequence[Lanes]
    ) -> Iterator[Lanes]:
        """For each cell of a line, its `earlier` squared noise plus that of `values`."""
        terms = [value * gain for value, gain in zip(values, gains, strict=True)]
        size = len(terms) // self.line_cells
        for cell, total in enumerate(earlier):
            own = terms[cell * size :][:size]
            for first, *others in (own[at : at + _CHAIN] for at in range(0, size, _CHAIN)):
                total = total + reduce(lambda part, x: math.fma(x, x, part), others, first * first)
            yield total

    def is_trusted(
        self,
        math: Math,
        tap: Callable[[Index, int], tuple[Lanes, Lanes]],
        cells: Sequence[Lanes],
        shares: Sequence[Lanes],
        biases: Sequence[Lanes],
        loop: Callable[..., Iterable[Index]] = lambda count, carry: range(count),
    ) -> Lanes:
        """Whether each output is not in doubt. `tap(row, column)` gives (loudness, tap factor)."""
        floor = [math.spread(0.0)]
        for row in loop(self.transform.taps[0], floor):
            part = mul(*tap(row, 0))
            for column in range(1, self.transform.taps[1]):
                part = math.fma(*tap(row, column), part)
            floor[0] = floor[0] + part
        noise = math.sqrt(reduce(add, map(mul, cells, cycle(shares)))) + _LEAST_NOISE
        mean_bias, largest_bias = biases
        margin = math.at_least(floor[0] + mean_bias, largest_bias) - noise
        return (floor[0] > noise * _SILENT_SHARE) & (margin >= 0)

    # The NumPy form

    def doubts(self, math: ArrayMath, tiles: Array, planes: Array, gains: Gains) -> Array:
        """A mask of the outputs in doubt, as [row, column, tile row, tile column]."""
        rows, columns = self.transform.outputs
        tiles, planes = (
            each.reshape(*each.shape[:-1], self.convolution.groups, self.slices, -1)
            for each in (tiles, planes)
        )
        measure = self._measure_in_lanes if isinstance(math, BitTrueMath) else self._measure
        loudness: Lanes = math.spread(0.0)
        noises: Lanes = loudness
        has_signal: Lanes = False
        for index, (of_loudness, of_noises) in enumerate(gains.slices):
            own = [self._by_piece(each[..., index, :]) for each in (tiles, planes)]
            own_loudness, own_noises = measure(math, own[0], own[1], gains)
            loudness = math.fma(own_loudness, of_loudness, loudness)
            noises = math.fma(own_noises, of_noises, noises)
            has_signal |= own_loudness.any((0, 1)) | own_noises.any(0)
        is_trusted = self.is_trusted(
            math,
            lambda y, x: (loudness[y : y + rows, x : x + columns], gains.taps[y, x]),
            list(noises.reshape(self.cells, -1, *noises.shape[1:]).sum(1)),
            list(self.noise_shares[..., None, None]),
            list(gains.biases),
        )
        return np.asarray(has_signal & ~is_trusted)

    @staticmethod
    def _measure(math: Math, tiles: Array, planes: Array, gains: Gains) -> tuple[Array, Array]:
        """The loudness of each pixel, and the squared noise of each plane."""
        terms = planes * gains.noise[:, None, None]
        squares = np.einsum("...pc,...pc->...", terms, terms)
        return np.einsum("...pc,pc->...", np.abs(tiles), gains.loudness), squares

    def _measure_in_lanes(
        self, math: Math, tiles: Array, planes: Array, gains: Gains
    ) -> tuple[Array, Array]:
        """Like `_measure`, but by cell, and summed in the order of the generated code."""
        by_line = self.transform.lines, self.transform.line_planes
        values, factors = (
            _in_vectors(each.reshape(*by_line, *each.shape[1:]).swapaxes(0, 1))
            for each in (planes, gains.noise[:, None, None])
        )
        loudness, noises = math.spread(0.0), [math.spread(0.0)] * self.line_cells
        for pixels, gain in zip(_in_vectors(tiles), _in_vectors(gains.loudness), strict=True):
            loudness = math.fma(np.abs(pixels), gain, loudness)
        for line_values, line_gains in zip(values, factors, strict=True):
            noises = list(self.line_noises(math, line_values, line_gains, noises))
        return lane_sum(loudness), lane_sum(np.stack(noises, 1)).reshape(-1, *tiles.shape[2:4])


def _in_vectors(values: Array) -> Array:
    """[..., piece, channel] as [(piece, vector), ..., lane]."""
    padded = zero_padded(values, round_up(values.shape[-1], LANES))
    return np.moveaxis(padded.reshape(*values.shape[:-2], -1, LANES), -2, 0)


def _floor_as_product(values: Array) -> tuple[Array, Array]:
    """A gain for each row and a factor for each column, whose products are at most the values.

    A column that is often zero, as where a ConvTranspose's phase lacks a tap, has a factor of zero.
    """
    if values.shape[-1] == 1:
        return _finite(values[..., 0]), np.ones(1)
    profiles = _finite(values / values.max(-1, keepdims=True))[values.any(-1)]
    factors = np.zeros(values.shape[-1])
    if len(profiles):
        factors = np.sort(profiles, 0)[(len(profiles) - 1) // 4]  # the lower quartile
    gains = np.min(values / factors, axis=-1, initial=np.inf, where=factors > 0)
    return _finite(gains), factors


def _finite(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


def _ceiling_as_product(values: Array) -> tuple[Array, Array]:
    """Like `_floor_as_product`, but the products are at least the values."""
    if values.shape[-1] == 1:
        return values[..., 0], np.ones(1)
    profiles = np.nan_to_num(values / values.max(-1, keepdims=True), nan=1)
    factors = np.maximum(np.median(profiles.reshape(-1, values.shape[-1]), 0), _LEAST_SLICE_SHARE)
    return np.max(values / factors, -1), factors

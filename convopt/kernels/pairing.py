"""A matrix product by Winograd's inner product, for CPUs whose adders work beside their FMAs.

    x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1

The last two terms belong to a row and to an output channel, so are summed once for each. Taking
two k of every three this way, and the third plainly, keeps both kinds of pipe full: three products
for two FMAs and two adds.

Adding activations to weights is accurate only if they are of a size, so each row and each output
channel is scaled to about one, by a power of two. The error is then a few roundings of |x| |w|, not
of the products. Where that is far more, as when a loud input has tiny weights, an alarm has the run
made again plainly.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from convopt.arithmetic.primitives import Array, Lanes, Math
from convopt.codegen.values import ceil_div, round_up
from convopt.targets import Target

LANES = 16  # of a row's own sums, on every target, so that their bits are the same
TRIPLE = 3 * LANES
# Of x1 and w1, or x0 x1 would pile up after a Relu.
SIGNS = np.resize(np.array([1, -1], np.float32), LANES)
# The squares of a faint row would underflow, so it is measured again, boosted.
FAINT, BOOST = 2.0**-40, 2.0**80
MOST_ROWS = 256  # that count against a loud one, or a lone pixel on a blank would alarm
BIAS_SHARE = 1 / 16  # that counts as a result: a normalisation may take the bias away again
_SCALE_OF_ZEROS = 2.0**-63
_ROW_SLOTS, _VALUE_SLOTS, _RESULT_SLOTS = 28, 6, 3  # to scale a row, its vectors, and a result


@dataclass(frozen=True)
class Pairing:
    """Of rows with `depth` values: a vector each of x0, x1 and x2, over and over.

    What is left at the end is cut in three. Once scaled, those pieces are whole vectors too.
    """

    depth: int
    largest_loss: float  # by how much its rounding errors may exceed the plain product's

    @property
    def third(self) -> int:
        return int(ceil_div(self.depth, 3))

    @property
    def scaled_size(self) -> int:
        """After so many values, a scaled row has its scale and minus its x0 x1."""
        return int(round_up(self.depth, TRIPLE))

    @property
    def pitch(self) -> int:
        return self.scaled_size + LANES

    @property
    def whole(self) -> int:
        """The values before the tail."""
        return self.depth // TRIPLE * TRIPLE

    @property
    def tail(self) -> list[range]:
        """The x0, x1 and x2 that do not fill three vectors."""
        left = range(self.whole, self.depth)
        size = ceil_div(len(left), 3)
        return [left[index * size :][:size] for index in range(3)]

    @property
    def packed_depth(self) -> int:
        """A channel is w0, w1 and w2 for each k in turn, then its scale and minus its w0 w1."""
        return 3 * self.third + 2

    @property
    def least_share(self) -> float:
        """A result's square is about `depth` times the two scales' squares, and must be this."""
        return self.depth / self.largest_loss**2

    def scaling_slots(self, target: Target) -> int:
        """Multiply-add slots that scaling one row takes."""
        return _ROW_SLOTS * target.lanes + _VALUE_SLOTS * self.pitch

    def result_slots(self, channels: int, target: Target) -> int:
        return _RESULT_SLOTS * target.padded(channels)

    def scaled_weights(self, weights: Array) -> Array:
        """[..., k, channel] as [..., `packed_depth`, channel]."""
        *planes, _, channels = weights.shape
        # In the weights' own order in memory, so that dealing transposes nothing.
        packed = np.empty_like(weights, shape=(*planes, self.packed_depth, channels))
        values = packed[..., :-2, :].reshape(*planes, self.third, 3, channels, copy=False)
        self._deal(weights, values)
        squares = np.einsum("...kio,...kio->...o", values, values, dtype=np.float64)
        exponent = np.clip(np.frexp(squares / self.depth)[1] // 2, -126, 126)
        values *= np.ldexp(np.float32(1), -exponent)[..., None, None, :]
        values[..., 1::2, 1, :] *= -1
        packed[..., -2, :] = np.ldexp(np.float32(squares > 0), exponent)
        w0, w1 = values[..., 0, :], values[..., 1, :]
        packed[..., -1, :] = -np.einsum("...ko,...ko->...o", w0, w1, dtype=np.float64)
        return packed

    def _deal(self, matrix: Array, out: Array) -> None:
        """[..., depth, n] into [..., k, which third, n]."""
        *planes, _, count = matrix.shape
        whole = self.whole // 3
        vectors = matrix[..., : self.whole, :].reshape(*planes, -1, 3, LANES, count)
        places = out[..., :whole, :, :].reshape(*planes, -1, LANES, 3, count, copy=False)
        places[...] = vectors.swapaxes(-2, -3)
        out[..., whole:, :, :] = 0
        for index, piece in enumerate(self.tail):
            out[..., whole : whole + len(piece), index, :] = matrix[
                ..., piece.start : piece.stop, :
            ]

    def matmul(self, math: Math, rows: Array, weights: Array, start: Lanes) -> Array:
        """start + rows @ weights, in the order of the generated code; NaN where it would alarm."""
        *packed, scale, sums = np.moveaxis(self.scaled_weights(weights), -2, 0)[..., None, :]
        is_faint = self._scaled_rows(math, rows)[1] <= FAINT
        x, size, cross = self._scaled_rows(math, np.where(is_faint, rows * BOOST, rows))
        size, sums = np.where(is_faint, unboosted(math, size), size), sums + cross
        for k, (x0, x1, x2) in enumerate(x):
            w0, w1, w2 = packed[3 * k : 3 * k + 3]
            sums = math.fma(x2, w2, math.fma(x0 + w1, x1 + w0, sums))
        products = sums * size * scale
        is_accurate = self.is_accurate(
            math, products, rows**2 @ weights**2 + (start * BIAS_SHARE) ** 2, size * scale
        )
        return np.asarray(products + (start if is_accurate else np.nan))

    def is_accurate(self, math: Math, sums: Array, squared_products: Array, scales: Array) -> bool:
        """For every channel. Small sums are no loss if they are so in the plain product too."""
        squares = scales**2
        noise = loudness(math, squares.sum(-2), squares.max(-2), min(sums.shape[-2], MOST_ROWS))
        found, bound = (
            each.reshape(-1, sums.shape[-1]).sum(0)
            for each in (sums**2 + squared_products, noise * self.least_share)
        )
        return bool(((found >= bound) & (found < np.inf)).all())

    def _scaled_rows(self, math: Math, rows: Array) -> tuple[Array, Array, Array]:
        """[k, which third, ..., 1]; each row's scale; and minus its x0 x1."""
        x = np.zeros((*rows.shape[:-1], self.scaled_size // 3, 3, 1), np.float32)
        self._deal(rows[..., None], x)
        vectors = np.moveaxis(x.reshape(*rows.shape[:-1], -1, LANES, 3), (-3, -1), (0, 1))
        measures = self.measure(math, vectors, SIGNS, lambda values, picks: values[..., picks])
        size, inverse, cross = (each[..., :1] for each in measures)
        x[..., 1::2, 1, :] *= -1
        return np.moveaxis(x, (-3, -2), (0, 1))[: self.third] * inverse, size, cross

    def measure(
        self,
        math: Math,
        vectors: Iterable[Iterable[Lanes]],
        signs: Lanes,
        shuffle: Callable[..., Lanes],
        sums: list[Lanes] | None = None,
    ) -> tuple[Lanes, Lanes, Lanes]:
        """A row's scale, the reciprocal, and minus its x0 x1 once scaled, each in every lane."""
        sums = [0.0] * 4 if sums is None else sums
        for x0, x1, x2 in vectors:
            sums[:] = map(math.fma, (x0, x1, x2, x0), (x0, x1, x2, x1), sums[:])
        squares, cross = sums[0] + sums[1] + sums[2], sums[3] * signs
        for power in range(LANES.bit_length() - 1):
            picks = [lane ^ 1 << power for lane in range(LANES)]
            squares, cross = squares + shuffle(squares, picks), cross + shuffle(cross, picks)
        size, inverse = _scale_of(math, squares * (1 / self.depth))
        return size, inverse, -(cross * inverse * inverse)


def loudness(math: Math, total: Lanes, largest: Lanes, rows: Lanes) -> Lanes:
    """From the squares of rows' scales. Quiet rows must not cover for a loud one."""
    return math.at_least(total, largest * rows)


def unboosted(math: Math, scale: Lanes) -> Lanes:
    """A row of zeros gets a scale of zero, so that its results are exact."""
    return math.where(scale > _SCALE_OF_ZEROS, scale * (1 / BOOST), 0.0)


def _scale_of(math: Math, mean_square: Lanes) -> tuple[Lanes, Lanes]:
    """A power of two near the root of `mean_square`, and its reciprocal."""
    exponent = (math.to_bits(mean_square) >> 24) + 64
    return math.from_bits(exponent << 23), math.from_bits((254 - exponent) << 23)

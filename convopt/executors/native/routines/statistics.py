"""The statistics of a normalisation, in one pass over the map.

Each channel's values are summed in float64, with their squares, as distances from its first value.
That value lies within sqrt(n) deviations of the mean, so the variance loses at most log2(n) of
float64's bits. Sums go by fixed blocks of pixels, so they do not depend on threads or vector width.
"""

from dataclasses import dataclass

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.codegen.code import Code
from convopt.codegen.values import Vector, ceil_div, least
from convopt.executors.native.array_code import ArrayLoop, LoopRow
from convopt.executors.native.loop_recorder import (
    LoopAxis,
    LoopRecorder,
    record_routine,
    require_floats,
)
from convopt.operators import Unsupported
from convopt.operators.normalisation import Statistics

_LANES = 16  # pixels in a vector of NCHW sums, the same on every target
_BLOCK_VECTORS = 256
_PIXELS_AT_ONCE = 8  # pixels added to a sum in registers before it is stored again


@record_routine.register(Statistics)
def _note(statistics: Statistics, loops: LoopRecorder, *arrays: Array) -> None:
    centre, scale, shift, x, gain, offset = arrays
    require_floats(*arrays)
    if not x.size:
        raise Unsupported
    images, groups, members, pixels = x.shape
    maps = x.reshape(images, groups * members, pixels, copy=False)
    is_planar = pixels == 1 or maps.strides[2] == x.itemsize
    moments = Moments(2, False, is_planar)
    blocks = ceil_div(pixels, moments.block)
    sums = loops.temporary(np.empty(0), (images, blocks, 2, groups * members), np.float64)

    def strides_of(array: Array) -> list[int]:
        return [stride // array.itemsize for stride in array.strides]

    (to_image, to_block, to_squares, _), (image, channel, pixel) = (
        strides_of(sums),
        strides_of(maps),
    )
    rows = [LoopAxis(images, (to_image, image))]
    rows += [LoopAxis(maps.shape[1], (1, channel))] * is_planar
    rows += [LoopAxis(blocks, (to_block, moments.block * pixel))]
    numbers = [maps.shape[1], pixels]
    loops.note(moments, [sums, maps], rows, [(to_squares, 0), (pixel, 0)], numbers, x.size)

    shape = images, groups, members
    views = [*(np.broadcast_to(each, shape) for each in (centre, scale, shift, gain, offset))]
    views += x[..., 0], sums[:, 0, 0].reshape(shape)
    image_strides, group_strides, member_strides = zip(*map(strides_of, views), strict=True)
    loops.note(
        CombineMoments(len(views), True, statistics),
        views,
        [LoopAxis(images, image_strides), LoopAxis(groups, group_strides)],
        [(stride, to_squares) for stride in member_strides],
        [members, pixels, blocks],
        sums.size,
    )


@dataclass(frozen=True)
class Moments(ArrayLoop):
    """Sums the distances, and their squares, for each channel and block of pixels.

    The last outer axis counts blocks. `numbers` are the counts of channels and of pixels. The first
    stride leads from a sum to its sum of squares in the result, and to the next pixel in the input.
    """

    is_planar: bool  # The lanes are pixels of one channel, and not channels of one pixel.

    def dtype(self, array: int) -> str:
        return ("float64", "float32")[array]

    @property
    def block(self) -> int:
        return _BLOCK_VECTORS * (_LANES if self.is_planar else 1)

    def emit_row(self, code: Code, row: LoopRow) -> None:
        (sums, x), ((to_squares, _), (pitch, _)) = row.starts, row.strides
        channels, done = row.numbers[0], row.index * self.block
        pixels, firsts = least(row.numbers[1] - done, self.block), x + -(done * pitch)
        if self.is_planar:
            code = code.with_lanes(_LANES)
            first, totals = firsts.broadcast(_LANES), [code.widen(0.0)] * 2
            for at, mask in code.whole_vectors_first(0, pixels, totals):
                values = (x + at).load(_LANES, mask)
                _accumulate(
                    code, totals, values if mask is None else mask.select(values, first), first
                )
            for address, total in zip((sums, sums + to_squares), totals, strict=True):
                address.store(code.across(total), code.first_lanes(1))
            return
        for at, mask in code.vectors(0, 2 * channels):
            (sums + at).store(code.widen(0.0), mask)
        for start in code.range(0, pixels, _PIXELS_AT_ONCE):
            for at, mask in code.whole_vectors_first(0, channels):
                addresses = sums + at, sums + at + to_squares
                first = (firsts + at).load(code.lanes, mask)
                totals = [address.load(code.lanes, mask) for address in addresses]
                for pixel in code.range(start, least(start + _PIXELS_AT_ONCE, pixels), 1, totals):
                    address = x + pixel * pitch + at
                    (address + 2 * _PIXELS_AT_ONCE * pitch).prefetch()
                    _accumulate(code, totals, address.load(code.lanes, mask), first)
                for address, total in zip(addresses, totals, strict=True):
                    address.store(total, mask)


def _accumulate(code: Code, totals: list[Vector], values: Vector, first: Vector) -> None:
    distance = code.widen(values) - code.widen(first)
    totals[:] = totals[0] + distance, code.fma(distance, distance, totals[1])


@dataclass(frozen=True)
class CombineMoments(ArrayLoop):
    """Combines one group's `Moments` into its centre, scale and shift.

    `numbers` are the counts of its channels, of pixels and of blocks. The arrays are the three
    results, the gain, the offset, each channel's first value, and its sums. `strides` lead to the
    next channel, and from a sum to its sum of squares.
    """

    statistics: Statistics

    def dtype(self, array: int) -> str:
        return "float64" if array == self.arrays - 1 else "float32"

    def emit_row(self, code: Code, row: LoopRow) -> None:
        (members, pixels, blocks), to_squares = row.numbers, row.strides[-1][1]
        pairs = list(zip(row.starts, row.strides, strict=True))
        origin, totals = code.widen(row.starts[-2].load(1)), [code.widen(0.0)] * 2
        for member in code.range(0, members, carry=totals):
            first, sums = (start + member * stride for start, (stride, _) in pairs[-2:])
            own = [code.widen(0.0)] * 2
            for at in code.range(0, blocks * 2 * to_squares, 2 * to_squares, own):
                own[:] = own[0] + (sums + at).load(1), own[1] + (sums + at + to_squares).load(1)
            # Shift the sums, from the channel's first value as origin to the group's first value.
            gap = code.widen(first.load(1)) - origin
            moved = own[0] + gap * code.widen(pixels)
            totals[:] = totals[0] + moved, totals[1] + own[1] + gap * (own[0] + moved)
        distance, square = (total / code.widen(members * pixels) for total in totals)
        variance, mean = square - distance * distance, origin + distance
        variance, centre = code.where(variance < 0, code.widen(0.0), variance), code.to_float(mean)
        for member in code.range(0, members):
            *results, gain, offset = (start + member * stride for start, (stride, _) in pairs[:-2])
            given = (
                mean - code.widen(centre),
                variance,
                *(code.widen(x.load(1)) for x in (gain, offset)),
            )
            values = centre, *self.statistics.scale_and_shift(code, *given)
            for address, value in zip(results, values, strict=True):
                address.store(code.to_float(value))

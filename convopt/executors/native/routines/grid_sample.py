"""GridSample's loop. It finds the taps of a vector of pixels, and then blends every channel."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.codegen.code import Code
from convopt.codegen.values import F32, I32, Index, Pointer, Vector, ceil_div, least
from convopt.executors.native.array_code import ArrayLoop, LoopRow
from convopt.executors.native.loop_recorder import (
    LoopAxis,
    LoopRecorder,
    loop_axes,
    record_routine,
    require_floats,
)
from convopt.operators import Unsupported
from convopt.operators.grid_sample import Sampling
from convopt.operators.views import row_major

_BLOCK = 256  # pixels in one row of the loop


@record_routine.register(Sampling)
def _note(sampling: Sampling, loops: LoopRecorder, out: Array, x: Array, grid: Array) -> None:
    require_floats(x, grid)
    if not out.size:
        return
    pixels = loop_axes(out.shape[2:], out[0, 0], x[0, 0, 0, 0, ...], grid[0, ..., 0])
    *rows, (length, (out_stride, _, grid_stride)) = pixels or [LoopAxis(1, (1, 0, 0))]
    if not (is_planar := out_stride == 1) and x.strides[1] != x.itemsize:  # such as a constant
        stored = row_major(loops, np.moveaxis(x, 1, -1).shape, x.dtype)
        loops.copy(channels_last := np.moveaxis(stored, -1, 1), x)
        x = channels_last
    arrays = [out, x, grid]
    out_strides, x_strides, grid_strides = (
        [stride // 4 for stride in each.strides] for each in arrays
    )
    # Offsets within a vector are int32.
    reach = max(int(np.abs(x_strides[2:]) @ x.shape[2:]), abs(grid_stride) * loops.target.lanes)
    if reach >= 2**31 or 1 not in (out_stride, out_strides[1]):
        raise Unsupported
    images = LoopAxis(len(x), (out_strides[0], x_strides[0], grid_strides[0]))
    blocks = LoopAxis(ceil_div(length, _BLOCK), (_BLOCK * out_stride, 0, _BLOCK * grid_stride))
    loops.note(
        Sample(3, False, sampling, is_planar),
        arrays,
        [images, *rows, blocks],
        [(out_strides[1], out_stride), (x_strides[1], 0), (grid_strides[3], grid_stride)],
        [length, x.shape[1]],
        4 * out.size,
        [np.array([*x.shape[2:], *x_strides[2:]], np.int64)],
    )


class _Taps(NamedTuple):
    """The taps of a vector of output pixels, or of one pixel broadcast to every lane."""

    offsets: list[Vector]  # of each tap in the input, in elements; taps are in row-major order
    masks: list[Vector]  # for each tap, all ones, or zero where it is outside the input
    weights: list[Vector]  # two vertical and two horizontal; none in nearest mode


@dataclass(frozen=True)
class Sample(ArrayLoop):
    """Each loop row is a block of output pixels. The arrays are the result, input and grid.

    `numbers` are the pixels in all the blocks of the last outer axis, the channels, and the offset
    of a table of the input's height, width and their strides. `strides` lead to the next channel or
    coordinate, and to the next pixel.
    """

    sampling: Sampling
    is_planar: bool  # the lanes are pixels, which are gathered; otherwise they are channels

    def emit_row(self, code: Code, row: LoopRow) -> None:
        (total, channels, _), (out, x, _) = row.numbers, row.starts
        (out_plane, out_stride), (plane, _), _ = row.strides
        length = least(total - row.index * _BLOCK, _BLOCK)
        for first, mask in code.vectors(0, length):
            count = least(length - first, code.lanes)
            taps = self._taps(code, row, first, count)
            if self.is_planar:
                for channel in code.range(0, channels):
                    pixels = [(x + channel * plane).gather(offsets) for offsets in taps.offsets]
                    (out + channel * out_plane + first).store(self._blend(pixels, taps), mask)
                continue
            spilled = [[_spill(code, vector) for vector in vectors] for vectors in taps]
            for lane in code.range(0, count):
                own = _Taps(
                    *([(at + lane).broadcast(code.lanes) for at in each] for each in spilled)
                )
                sources = [x + offsets.first() for offsets in own.offsets]
                for channel, some in code.whole_vectors_first(0, channels):
                    pixels = [(source + channel).load(code.lanes, some) for source in sources]
                    (out + (first + lane) * out_stride + channel).store(
                        self._blend(pixels, own), some
                    )

    def _taps(self, code: Code, row: LoopRow, first: Index, count: Index) -> _Taps:
        (to_y, spacing), numbers = row.strides[2], row.table(2, 4)
        xs = row.starts[2] + first * spacing
        down, across = (
            self.sampling.taps(code, code.load_spaced(start, spacing, count), code.vector(size))
            for start, size in zip((xs + to_y, xs), numbers, strict=False)
        )
        pitch, stride = (code.vector(number, I32) for number in numbers[2:])
        pairs = list(product(down, across))
        insides = [y.is_inside & x.is_inside for y, x in pairs]
        return _Taps(
            [y.pixel.convert(I32) * pitch + x.pixel.convert(I32) * stride for y, x in pairs],
            [-inside.as_numbers(I32) for inside in insides if inside is not True],
            [tap.weight for tap in (*down, *across) if tap.weight is not None],
        )

    def _blend(self, pixels: list[Vector], taps: _Taps) -> Vector:
        """Interpolate. Out-of-bounds taps are masked to 0, since a weight of 0 keeps a NaN."""
        for index, mask in enumerate(taps.masks):
            pixels[index] = (pixels[index].bits_as(I32) & mask).bits_as(F32)
        blended: Vector = self.sampling.blend(pixels, taps.weights[:2], taps.weights[2:])
        return blended


def _spill(code: Code, vector: Vector) -> Pointer:
    (slot := code.stack(code.lanes, vector.llvm.type.element)).store(vector)
    return slot

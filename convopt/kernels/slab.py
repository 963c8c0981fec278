"""What a kernel's NumPy form is given: some rows of its input, and the rows to compute."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from operator import add, sub

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.kernels.window import Axis, Frame, Span, Window


@dataclass(frozen=True)
class Slab:
    data: Array  # [rows, columns, channels]: just the input rows that `rows` read
    frame: Frame
    rows: Span

    def padded(self, window: Window, sizes: Sequence[int], fill: float = 0) -> Array:
        """The padded input, `sizes` pixels along each axis from the first window's corner."""
        _, *others = self.frame.extents
        top = max(0, self.frame.pad_top - self.rows.begin * window.rows.stride)
        starts = list(map(min, sizes, [top, *(extent.pad_before for extent in others)]))
        data = self.data.reshape(len(self.data), *(each.inputs for each in others), self._channels)
        inside = data[tuple(map(slice, map(sub, sizes, starts)))]
        if inside.shape[:-1] == tuple(sizes):
            return inside
        padded = np.full((*sizes, self._channels), fill, inside.dtype)
        padded[tuple(map(slice, starts, map(add, starts, inside.shape)))] = inside
        return padded

    def taps(self, window: Window, fill: float = 0) -> Iterator[Array]:
        """For each tap in row order, the pixel that it reads for every output."""
        counts = [self.rows.size, *(extent.outputs for extent in self.frame.extents[1:])]
        padded = self.padded(window, list(map(Axis.inputs_for, window.axes, counts)), fill)
        runs = [
            [
                slice(at, at + count * axis.stride, axis.stride)
                for at in range(0, axis.reach, axis.dilation)
            ]
            for axis, count in zip(window.axes, counts, strict=True)
        ]
        for tap in product(*runs):
            yield padded[tap].reshape(self.rows.size, self.frame.out_columns, self._channels)

    def slices_read(self, window: Window) -> Iterator[list["Slab"]]:
        """For each slice of the output, the slices that it reads. A 2-D map is one slice."""
        if (of_slice := self.frame.of_slice) is None:
            yield [self]
            return
        axis, rows = window.through, Span(0, of_slice.out_rows)
        height = window.of_slice.input_rows(rows, of_slice).end  # A stride may leave rows unread.
        extents = axis.inputs_for(self.rows.size), height, of_slice.in_columns
        unpadded = self.frame._replace(of_slice=of_slice._replace(pad_top=0, pad_left=0))
        slices = Slab(self.data, unpadded, self.rows).padded(window, extents)
        for first in range(0, self.rows.size * axis.stride, axis.stride):
            yield [
                Slab(each, of_slice, rows) for each in slices[first:][: axis.reach : axis.dilation]
            ]

    @property
    def _channels(self) -> int:
        return int(self.data.shape[-1])

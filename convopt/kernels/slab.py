"""What a kernel's NumPy form is given: some rows of its input, and the rows to compute."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.kernels.window import Frame, Span, Window


@dataclass(frozen=True)
class Slab:
    data: Array  # [rows, columns, channels]: just the input rows that `rows` read
    frame: Frame
    rows: Span

    def padded(self, window: Window, height: int, width: int, fill: float = 0) -> Array:
        """`height` x `width` pixels, from the corner of the first output's window."""
        top = min(height, max(0, self.frame.pad_top - self.rows.begin * window.rows.stride))
        left = min(width, self.frame.pad_left)
        inside = self.data[: height - top, : width - left]
        if inside.shape[:2] == (height, width):
            return inside
        padded = np.full((height, width, inside.shape[2]), fill, inside.dtype)
        padded[top : top + inside.shape[0], left : left + inside.shape[1]] = inside
        return padded

    def taps(self, window: Window, fill: float = 0) -> Iterator[Array]:
        """For each tap in row order, the pixel that it reads for every output."""
        down, across = window.axes
        rows, columns = self.rows.size, self.frame.out_columns
        padded = self.padded(window, down.inputs_for(rows), across.inputs_for(columns), fill)
        height, width = rows * down.stride, columns * across.stride
        for y in range(0, down.reach, down.dilation):
            for x in range(0, across.reach, across.dilation):
                yield padded[y : y + height : down.stride, x : x + width : across.stride]

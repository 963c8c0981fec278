"""A window with no dilation, as a sum of small windows with a stride of one.

Splitting by phase removes the stride: the taps at `offset`, `offset + stride`, ... read only every
stride-th pixel. A phase with too many taps is cut into shifted runs. The pieces then act as more
input channels, so they share one output transform. Each slice of a 3-D window is cut the same way.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.kernels.allocation import empty_weights
from convopt.kernels.window import Axis, Window


@dataclass(frozen=True)
class Pieces:
    window: Window  # the 2-D window of one slice
    taps: tuple[int, int]  # the rows and columns of one piece
    slices: int = 1  # the window's taps along the third axis

    @cached_property
    def offsets(self) -> list[tuple[int, int]]:
        """Where each piece's first tap lies in the window."""
        down, across = map(_piece_offsets, self.window.axes, self.taps)
        return list(product(down, across))

    def __len__(self) -> int:
        return len(self.offsets)

    def split(self, weights: Array) -> Array:
        """Cut weights [out, in, lines, columns] into [out, (slice, piece, in), rows, columns]."""
        if self.slices == 1:
            return self._split_slice(weights)
        return np.concatenate([*map(self._split_slice, np.split(weights, self.slices, 2))], 1)

    def _split_slice(self, weights: Array) -> Array:
        down, across = self.window.axes
        if len(self) == 1 and weights.shape[2:] == self.taps:
            return weights
        shape = len(weights), len(self), weights.shape[1], *self.taps
        pieces = empty_weights(shape, weights.dtype)
        pieces.fill(0)
        for index, (top, left) in enumerate(self.offsets):
            phase = weights[:, :, top :: down.stride, left :: across.stride]
            own = phase[:, :, : self.taps[0], : self.taps[1]]
            pieces[:, index, :, : own.shape[2], : own.shape[3]] = own
        return pieces.reshape(len(weights), -1, *self.taps)


def phase_taps(axis: Axis) -> int:
    """The most taps in one phase."""
    return -(-axis.taps // axis.stride)


def _piece_offsets(axis: Axis, taps: int) -> list[int]:
    return [at for at in range(axis.taps) if at // axis.stride % taps == 0]

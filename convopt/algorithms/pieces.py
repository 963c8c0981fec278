"""A window as a sum of small windows with a stride and a dilation of one.

Splitting by phase removes the stride: the taps at `offset`, `offset + stride`, ... read only every
stride-th pixel. A phase with too many taps is cut into shifted runs. The pieces then act as more
input channels, so they share one output transform. In a volume, each slice of the window is cut so.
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
    window: Window  # on one slice
    taps: tuple[int, int]  # of one piece
    slices: int = 1  # of the whole window

    @cached_property
    def offsets(self) -> list[tuple[int, int]]:
        """Where each piece's first tap lies in the window."""
        down, across = map(piece_offsets, self.window.axes, self.taps)
        return list(product(down, across))

    def __len__(self) -> int:
        return len(self.offsets)

    def split(self, weights: Array) -> Array:
        """[out, in, lines, columns] as [out, (slice, piece, in), rows, columns] of a piece."""
        parts = list(map(self._split_slice, np.split(weights, self.slices, 2)))
        return np.concatenate(parts, 1) if self.slices > 1 else parts[0]

    def _split_slice(self, weights: Array) -> Array:
        down, across = self.window.axes
        if len(self) == 1 and weights.shape[2:] == self.taps and not self.window.is_dilated:
            return weights
        shape = len(weights), len(self), weights.shape[1], *self.taps
        pieces = empty_weights(shape, weights.dtype)
        pieces.fill(0)
        for index, (top, left) in enumerate(self.offsets):
            ys, rows = _members(down, top, self.taps[0])
            xs, columns = _members(across, left, self.taps[1])
            pieces[:, index][:, :, ys[:, None], xs] = weights[:, :, rows[:, None], columns]
        return pieces.reshape(len(weights), -1, *self.taps)


def phase_taps(axis: Axis) -> int:
    """The most taps in one phase, counting the gaps that dilation leaves."""
    return -(-axis.reach // axis.stride)


def piece_offsets(axis: Axis, taps: int) -> list[int]:
    positions = range(0, axis.reach, axis.dilation)
    return sorted(
        {at % axis.stride + at // (axis.stride * taps) * (axis.stride * taps) for at in positions}
    )


def _members(axis: Axis, offset: int, taps: int) -> tuple[Array, Array]:
    """The taps of a piece that hold a weight, and which of the window's taps those are."""
    positions = offset + np.arange(taps) * axis.stride
    (held,) = np.nonzero((positions % axis.dilation == 0) & (positions < axis.reach))
    return held, positions[held] // axis.dilation

"""Winograd's minimal filtering: F(m x m, 3x3) takes (m + 2)^2 multiplies for direct's 9 m^2."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from typing import ClassVar

import numpy as np

from convopt.algorithms.convolution import Convolution
from convopt.algorithms.pieces import phase_taps
from convopt.algorithms.tiled import Tiled
from convopt.algorithms.transform import Transform
from convopt.arithmetic.primitives import Array, Lanes, Math
from convopt.arithmetic.toom_cook import ToomCook, on_doubled_inputs, toom_cook, transform
from convopt.codegen.values import ceil_div
from convopt.kernels.allocation import empty_weights
from convopt.kernels.window import Axis

# Finite interpolation points, by the size of the input tile. Pairs p, -p share their arithmetic.
# For a tile of six, these have a quarter of the error of the usual 0, 1, -1, 2, -2, and are exact
# in binary.
_POINTS = {
    1: "",
    4: "0 1 -1",
    5: "3/4 -3/4 3/2 -3/2",
    6: "0 3/4 -3/4 3/2 -3/2",
    7: "3/8 -3/8 7/8 -7/8 7/4 -7/4",
    8: "0 1 -1 2 -2 1/2 -1/2",
}
_FEWEST_SKIPPED_INPUTS, _LARGEST_LIVE_SHARE = 16, 0.9
_VALUES_AT_ONCE = 1 << 15  # transformed weights per NumPy call, few enough to stay in cache
# Points for integer layers. With them, transformed 8-bit values still fit 16 bits.
_INTEGER_POINTS = _POINTS | {6: "0 1 -1 2 -2"}


@dataclass(frozen=True)
class WinogradTransform(Transform):
    down: ToomCook
    across: ToomCook

    @property
    def inputs(self) -> tuple[int, int]:
        return len(self.down.forward[0]), len(self.across.forward[0])

    @property
    def lines(self) -> int:
        return len(self.across.forward)

    @property
    def line_planes(self) -> int:
        return len(self.down.forward)

    @property
    def outputs(self) -> tuple[int, int]:
        return len(self.down.backward), len(self.across.backward)

    @property
    def shift(self) -> int:
        """The exponent of 2 in the factor by which the integer transform scales its outputs."""
        scale = self.down.scale * self.across.scale
        return (scale & -scale).bit_length() - 1

    @cached_property
    def forward_gains(self) -> Array:
        down, across = (
            np.array(axis.forward, np.float64) ** 2 for axis in (self.down, self.across)
        )
        return np.outer(across.sum(1), down.sum(1)).ravel()

    @cached_property
    def backward_gains(self) -> Array:
        down, across = (np.array(axis.backward, np.float64) for axis in (self.down, self.across))
        return np.asarray(np.einsum("ya,xb->yxba", down, across).reshape(-1, self.planes) ** 2)

    @cached_property
    def _kernel_matrix(self) -> Array:
        """[plane, tap]."""
        down, across = (np.array(axis.kernel, np.float64) for axis in (self.down, self.across))
        return np.asarray(np.einsum("ay,bx->bayx", down, across).reshape(self.planes, -1))

    def kernel(self, weights: Array) -> Array:
        planes = empty_weights((self.planes, weights.shape[1], len(weights)), weights.dtype)
        taps = weights.reshape(*weights.shape[:2], -1).transpose(1, 2, 0)
        count = ceil_div(_VALUES_AT_ONCE, self.planes * len(weights))
        for first in range(0, len(taps), count):
            some = slice(first, first + count)
            planes[:, some] = (self._kernel_matrix @ taps[some].astype(np.float64)).swapaxes(0, 1)
        return planes

    def forward_row(self, math: Math, values: Sequence[Lanes]) -> list[Lanes]:
        return transform(math, self.across.forward, values)

    def forward_column(self, math: Math, values: Sequence[Lanes]) -> list[Lanes]:
        return transform(math, self.down.forward, values)

    def backward_column(self, math: Math, values: Sequence[Lanes]) -> list[Lanes]:
        return transform(math, self.down.backward, values)

    def backward_row(self, math: Math, values: Sequence[Lanes]) -> list[Lanes]:
        outputs = transform(math, self.across.backward, values)
        # Sums may wrap, but modulo 2**32 an odd factor still has an inverse.
        if (odd := self.down.scale * self.across.scale >> self.shift) > 1:
            inverse = int(np.uint32(pow(odd, -1, 2**32)).view(np.int32))
            outputs = [value * inverse for value in outputs]
        return [value >> self.shift for value in outputs] if self.shift else outputs


@cache
def winograd_transform(
    outputs: int, taps: tuple[int, ...], on_integers: bool = False
) -> WinogradTransform:
    """F(outputs, taps) on each axis."""
    sizes = [(_outputs(outputs, count), count) for count in taps]
    points = _INTEGER_POINTS if on_integers else _POINTS
    axes = [toom_cook(m, r, tuple(map(Fraction, points[m + r - 1].split()))) for m, r in sizes]
    return WinogradTransform(*(axis.in_whole_numbers() if on_integers else axis for axis in axes))


@cache
def _doubled_transform(taps: tuple[int, ...]) -> WinogradTransform:
    axes = (on_doubled_inputs() if count == 3 else toom_cook(1, 1, ()) for count in taps)
    return WinogradTransform(*axes)


def _outputs(wanted: int, taps: int) -> int:
    """Outputs per tile: 1 for one tap, and 3 for five, as 8-wide tiles are too inexact."""
    return {1: 1, 5: 3}.get(taps, wanted)


def _piece_taps(axis: Axis) -> int:
    """The taps per piece that cover one phase of the window with the fewest multiplies."""
    phase = phase_taps(axis)
    return int(
        min(
            range(1, min(phase, 5) + 1),
            key=lambda taps: ceil_div(phase, taps) * (1 + (taps - 1) / _outputs(4, taps)),
        )
    )


@dataclass(frozen=True)
class Winograd(Tiled):
    tile_outputs: ClassVar[int]

    @classmethod
    def refusal(cls, convolution: Convolution) -> str | None:
        window = convolution.window.of_slice
        if window.taps == 1 or any(axis.taps not in (1, 3) for axis in window.axes):
            return "needs a 3x3, 3x1 or 1x3 window"
        if window.is_strided:
            return "needs a stride of 1"
        if convolution.integers is not None:
            if cls.tile_outputs > 4:
                return "is not exact on integers"
            if convolution.integers.bound << cls(convolution).transform.shift >= 2**31:
                return "its scaled sums could overflow 32 bits"
        return super().refusal(convolution)

    @property
    def transform(self) -> WinogradTransform:
        taps = tuple(axis.taps for axis in self.window.of_slice.axes)
        if self.convolution.reads_doubled_pixels and self.tile_outputs == 4:
            return _doubled_transform(taps)
        return winograd_transform(self.tile_outputs, taps, self.encoding.is_integer)


@dataclass(frozen=True)
class WinogradF2(Winograd):
    name = "winograd_f2"
    tile_outputs = 2
    safer = "direct"


@dataclass(frozen=True)
class WinogradF4(Winograd):
    name = "winograd_f4"
    tile_outputs = 4
    safer = "winograd_f2"


@dataclass(frozen=True)
class WinogradF6(Winograd):
    name = "winograd_f6"
    tile_outputs = 6
    safer = "winograd_f4"
    is_coarse = True


@dataclass(frozen=True)
class Decomposed(Tiled):
    """A large or strided window as an exact sum of Winograd convolutions of at most 5x5."""

    name = "decomposed"
    safer = "direct"

    @classmethod
    def refusal(cls, convolution: Convolution) -> str | None:
        window = convolution.window.of_slice
        if convolution.integers is not None:
            return "is not exact on integers"
        if all(axis.taps <= axis.stride for axis in window.axes):
            return "needs a window that is larger than its stride"
        if any(axis.stride > 1 and axis.tap_step > 1 for axis in window.axes):
            return "needs a stride or a dilation of 1"
        if not WinogradF4.refusal(convolution):
            return "the window needs no splitting; use winograd_f4"
        return super().refusal(convolution)

    @property
    def transform(self) -> WinogradTransform:
        return winograd_transform(4, tuple(map(_piece_taps, self.tile_window.axes)))

    @cached_property
    def live(self) -> Array | None:
        """A piece without its last tap has zero weights at the interpolation point infinity.

        A 3x3 window of stride 2 thus needs only 81 of its 100 products.
        """
        window, transform = self.pieces.window, self.transform
        if self.convolution.group_inputs < _FEWEST_SKIPPED_INPUTS:
            return None
        ones = np.ones((1, 1, window.lines * self.pieces.slices, window.columns.taps))
        held = self.pieces.split(ones)[0, : len(self.pieces)]
        down, across = (np.array(axis.kernel) != 0 for axis in (transform.down, transform.across))
        live = np.einsum("ay,bx,pyx->bap", down, across, held).reshape(transform.planes, -1) > 0
        return live.astype(np.int64) if live.mean() <= _LARGEST_LIVE_SHARE else None

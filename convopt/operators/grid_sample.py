"""GridSample, which samples a feature map at positions that a second input gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convopt.arithmetic.primitives import Array, ArrayMath, Lanes, Math
from convopt.operators.array_loops import ArrayLoops, Routine
from convopt.operators.operation import Unsupported, composite, phantom

# Positions are clamped to this many pixels, up to which float32 holds every whole number.
_LARGEST_POSITION = 2.0**23


class Tap(NamedTuple):
    """One of the pixels along an axis that a sample reads."""

    pixel: Lanes  # its index, as a float; within the axis, whatever the grid holds
    weight: Lanes  # None in nearest mode, which has only one tap
    is_inside: Lanes  # where it is False, the pixel counts as zero


@dataclass(frozen=True)
class Sampling(Routine):
    is_linear: bool
    padding: str
    align_corners: bool

    def taps(self, math: Math, coordinate: Lanes, size: Lanes) -> list[Tap]:
        if self.align_corners:
            at = (coordinate + 1.0) * 0.5 * (size - 1.0)
        else:
            at = ((coordinate + 1.0) * size - 1.0) * 0.5
        at = math.at_most(math.at_least(at, -_LARGEST_POSITION), _LARGEST_POSITION)
        if not self.is_linear:
            return [self._tap(math, math.round(at), None, size)]
        before = math.floor(at)
        after = before + 1.0
        return [
            self._tap(math, before, after - at, size),
            self._tap(math, after, at - before, size),
        ]

    def _tap(self, math: Math, pixel: Lanes, weight: Lanes, size: Lanes) -> Tap:
        last = size - 1.0
        if self.padding == "reflection":
            # The mirrors are at the centres of the end pixels, or else at their outer edges.
            period = math.at_least(last + last, 1.0) if self.align_corners else size + size
            pixel = pixel - math.floor(pixel / period) * period
            mirrored = (period if self.align_corners else period - 1.0) - pixel
            pixel = math.where(pixel > last, mirrored, pixel)
        is_inside = (pixel >= 0) & (pixel <= last) if self.padding == "zeros" else True
        return Tap(math.where(pixel > 0, math.at_most(pixel, last), 0.0), weight, is_inside)

    def blend(
        self, pixels: Sequence[Lanes], down: Sequence[Lanes], across: Sequence[Lanes]
    ) -> Lanes:
        """Interpolate the taps' pixels, given row by row, with the weights along each axis."""
        if not self.is_linear:
            return pixels[0]
        upper, lower = (across[0] * a + across[1] * b for a, b in (pixels[:2], pixels[2:]))
        return down[0] * upper + down[1] * lower

    def compute(self, out: Array, x: Array, grid: Array) -> None:
        sizes, images = np.array(x.shape[2:], grid.dtype), np.arange(len(x))[:, None, None]
        down, across = (self.taps(ArrayMath(), grid[..., 1 - axis], sizes[axis]) for axis in (0, 1))
        pixels = [
            np.where(
                row.is_inside & column.is_inside,
                np.moveaxis(x[images, :, row.pixel.astype(int), column.pixel.astype(int)], -1, 0),
                0,
            )
            for row in down
            for column in across
        ]
        weights = ([tap.weight for tap in taps] for taps in (down, across))
        out.swapaxes(0, 1)[...] = self.blend(pixels, *weights)


def _rule(
    x: Array, grid: Array, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Array:
    if (
        x.ndim != 4
        or mode not in ("linear", "bilinear", "nearest")
        or padding_mode not in ("zeros", "border", "reflection")
    ):
        raise Unsupported("convopt's GridSample takes only 2-D maps, in linear or nearest mode")
    if x.dtype.kind != "f" or not all(0 < size <= _LARGEST_POSITION // 2 for size in x.shape[2:]):
        raise Unsupported("convopt's GridSample takes floats, on axes of 1 to 4,194,304 pixels")
    if grid.ndim != 4 or (len(grid), grid.shape[3]) != (len(x), 2):
        raise ValueError(f"a grid of shape {grid.shape} does not fit {x.shape}")
    return phantom((*x.shape[:2], *grid.shape[1:3]), x.dtype)


@composite("GridSample", _rule, since=16, any_layout=True)
def grid_sample(
    loops: ArrayLoops,
    out: Array,
    x: Array,
    grid: Array,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> None:
    loops.run(Sampling(mode != "nearest", padding_mode, bool(align_corners)), out, x, grid)

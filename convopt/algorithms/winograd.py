"""Winograd's minimal filtering: F(m x m, 3x3) takes (m + 2)^2 multiplies where direct takes 9 m^2."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import ClassVar

import numpy as np

from convopt.algorithms.algorithm import Convolution
from convopt.algorithms.tiled import Tiled
from convopt.algorithms.transform import Transform
from convopt.arithmetic.primitives import Array, Lanes, Math
from convopt.arithmetic.toom_cook import ToomCook, toom_cook, transform

# Finite interpolation points, by the size of the input tile. Pairs p, -p share their arithmetic.
# At six, these have a quarter of the error of the usual 0, 1, -1, 2, -2, and are exact in binary.
_POINTS = {1: "", 2: "0", 3: "1 -1", 4: "0 1 -1", 6: "0 3/4 -3/4 3/2 -3/2"}


@dataclass(frozen=True)
class WinogradTransform(Transform):
    down: ToomCook
    across: ToomCook

    @property
    def inputs(self) -> tuple[int, int]:
        return len(self.down.forward), len(self.across.forward)

    @property
    def outputs(self) -> tuple[int, int]:
        return len(self.down.backward), len(self.across.backward)

    def kernel(self, weights: Array) -> Array:
        down, across = (np.array(axis.kernel, np.float64) for axis in (self.down, self.across))
        both = np.einsum("ay,bx->yxba", down, across).reshape(-1, self.planes)
        taps = weights.reshape(-1, len(both))
        return np.asarray(taps @ both, np.float32).reshape(*weights.shape[:2], self.planes)

    def forward_row(self, math: Math, values: Sequence[Lanes]) -> list[Lanes]:
        return transform(math, self.across.forward, values)

    def forward_column(self, math: Math, values: Sequence[Lanes]) -> list[Lanes]:
        return transform(math, self.down.forward, values)

    def backward_column(self, math: Math, values: Sequence[Lanes]) -> list[Lanes]:
        return transform(math, self.down.backward, values)

    def backward_row(self, math: Math, values: Sequence[Lanes]) -> list[Lanes]:
        return transform(math, self.across.backward, values)


@cache
def winograd_transform(outputs: int, *taps: int) -> WinogradTransform:
    """F(outputs, taps) on each axis; an axis with one tap is left as it is."""
    sizes = [(outputs if count > 1 else 1, count) for count in taps]
    points = [tuple(map(Fraction, _POINTS[m + r - 1].split())) for m, r in sizes]
    return WinogradTransform(toom_cook(*sizes[0], points[0]), toom_cook(*sizes[1], points[1]))


@dataclass(frozen=True)
class Winograd(Tiled):
    tile_outputs: ClassVar[int]

    @classmethod
    def refusal(cls, convolution: Convolution) -> str | None:
        window = convolution.window
        if window.taps == 1 or any(axis.taps not in (1, 3) for axis in window.axes):
            return "needs a 3x3, 3x1 or 1x3 window"
        if window.is_strided or window.is_dilated:
            return "needs a stride and a dilation of 1"
        return None

    @property
    def transform(self) -> Transform:
        return winograd_transform(
            self.tile_outputs, self.window.rows.taps, self.window.columns.taps
        )


@dataclass(frozen=True)
class WinogradF2(Winograd):
    name = "winograd_f2"
    tile_outputs = 2


@dataclass(frozen=True)
class WinogradF4(Winograd):
    name = "winograd_f4"
    tile_outputs = 4

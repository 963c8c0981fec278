"""Convolution by the FFT of real tiles, joined by overlap-save.

A tile's circular correlation is right wherever the window does not wrap, and only those outputs
are kept. A complex product is taken as three real ones, so each frequency is three planes:

    (a + bi)(c + di) = ((a + b) c - b (c + d)) + ((a + b) c + a (d - c)) i
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import prod

import numpy as np

from convopt.algorithms.convolution import Convolution
from convopt.algorithms.pieces import phase_taps
from convopt.algorithms.tiled import Tiled
from convopt.algorithms.transform import Transform
from convopt.arithmetic.fourier import Complex, fft, inverse_real_fft, real_fft
from convopt.arithmetic.primitives import Array, Lanes, Math
from convopt.kernels.allocation import empty_weights
from convopt.kernels.window import Window

_LONGEST = 64  # tile length; each 1-D pass is unrolled, so longer windows are cut into pieces


@dataclass(frozen=True)
class Circular(Transform):
    """The tile sizes of the FFT and the NTT, whose products give a circular correlation."""

    window_taps: tuple[int, int]

    @property
    def inputs(self) -> tuple[int, int]:
        rows, columns = (
            1 if taps == 1 else max(8, 1 << (2 * taps - 3).bit_length())
            for taps in self.window_taps
        )
        return rows, columns

    @property
    def outputs(self) -> tuple[int, int]:
        (rows, columns), (down, across) = self.inputs, self.window_taps
        return rows - down + 1, columns - across + 1


def circular_taps(window: Window) -> tuple[int, int]:
    down, across = (min(phase_taps(axis), _LONGEST // 2 + 1) for axis in window.axes)
    return down, across


@dataclass(frozen=True)
class FourierTransform(Circular):
    """Rows take a real FFT and columns a complex one. A one-column tile takes only a real FFT."""

    @property
    def parts(self) -> int:
        return 1 if self.inputs[1] == 1 else 2

    @property
    def lines(self) -> int:
        return self.inputs[1] // 2 + 1

    @property
    def line_planes(self) -> int:
        return 3 * (self.inputs[0] if self.parts == 2 else self.inputs[0] // 2 + 1)

    @property
    def forward_gains(self) -> Array:
        return np.resize(np.multiply([1, 0.5, 0.5], prod(self.inputs)), self.planes)

    @property
    def backward_gains(self) -> Array:
        """A frequency stands for its conjugate too, and its first plane goes into both parts."""
        return np.resize([8.0, 4.0, 4.0], (1, self.planes))

    def kernel(self, weights: Array) -> Array:
        planes = empty_weights(
            (self.lines, self.line_planes // 3, 3, weights.shape[1], len(weights)), np.float32
        )
        sizes, axes = (self.inputs, (1, 0)) if self.parts == 2 else (self.inputs[:1], (1,))
        for channel, taps in enumerate(weights.transpose(1, 3, 2, 0)):
            spectrum = np.fft.rfftn(taps.astype(np.float64), sizes, axes, "forward")
            # ONNX's Conv is a correlation, hence the conjugate.
            real, imaginary = spectrum.real, -spectrum.imag
            for part, values in enumerate((real, imaginary - real, real + imaginary)):
                planes[:, :, part, channel] = values
        return planes.reshape(self.planes, *planes.shape[3:])

    def forward_row(self, math: Math, values: Sequence[Lanes]) -> list[Lanes]:
        return _flat(real_fft(math, values)) if self.parts == 2 else list(values)

    def forward_column(self, math: Math, values: Sequence[Lanes]) -> list[Lanes]:
        spectrum = fft(math, _paired(values), -1) if self.parts == 2 else real_fft(math, values)
        return [plane for a, b in spectrum for plane in (a + b, a, b)]

    def backward_column(self, math: Math, values: Sequence[Lanes]) -> list[Lanes]:
        triples = zip(values[::3], values[1::3], values[2::3], strict=True)
        spectrum = [Complex(both - of_b, both + of_a) for both, of_a, of_b in triples]
        if self.parts == 1:
            return inverse_real_fft(math, spectrum)[: self.outputs[0]]
        return _flat(fft(math, spectrum, +1)[: self.outputs[0]])

    def backward_row(self, math: Math, values: Sequence[Lanes]) -> list[Lanes]:
        return (
            inverse_real_fft(math, _paired(values))[: self.outputs[1]]
            if self.parts == 2
            else list(values)
        )


def _paired(values: Sequence[Lanes]) -> list[Complex]:
    return list(map(Complex, values[::2], values[1::2]))


def _flat(numbers: Sequence[Complex]) -> list[Lanes]:
    return [part for number in numbers for part in number]


_fourier_transform = cache(FourierTransform)  # so that its operations are counted once


@dataclass(frozen=True)
class Fft(Tiled):
    name = "fft"
    safer = "direct"

    @classmethod
    def refusal(cls, convolution: Convolution) -> str | None:
        if convolution.integers is not None:
            return "is not exact on integers; use ntt"
        if convolution.window.of_slice.taps == 1:
            return "needs a window of more than one tap"
        return super().refusal(convolution)

    @property
    def transform(self) -> Transform:
        return _fourier_transform(circular_taps(self.tile_window))

"""Depthwise convolution in the NEON style: lanes of channels, the bias first, taps in order."""

from dataclasses import dataclass

import numpy as np

from convopt.algorithms.algorithm import Algorithm, Convolution
from convopt.arithmetic.primitives import Array, Lanes, Math
from convopt.codegen.values import Index
from convopt.kernels.kernel import FLOAT_BYTES, Parameters
from convopt.kernels.sliding import WIDEST_WINDOW, Lookup, Sliding
from convopt.kernels.window import Frame
from convopt.kernels.work import Work
from convopt.targets import Target


@dataclass(frozen=True)
class Depthwise(Algorithm, Sliding):
    name = "depthwise"

    @classmethod
    def family(cls) -> str:
        return "direct"

    @classmethod
    def refusal(cls, convolution: Convolution) -> str | None:
        if not convolution.is_depthwise:
            return "needs one input and one output channel in each group"
        if convolution.window.columns.taps > WIDEST_WINDOW:
            return f"needs a window of at most {WIDEST_WINDOW} columns"
        return None

    def initial(self, parameter: Lookup) -> Lanes:
        return parameter(0)

    def take(self, math: Math, total: Lanes, pixel: Lanes, parameter: Lookup, tap: Index) -> Lanes:
        return math.fma(pixel, parameter(tap), total)

    def packed_bytes(self, target: Target) -> int:
        return (1 + self.window.taps) * target.padded(self.in_channels) * FLOAT_BYTES

    def work(self, frame: Frame, rows: int, parts: int, target: Target) -> Work:
        multiplies = rows * frame.out_columns * self.window.taps * self.in_channels
        return Work(
            multiplies,
            idle_multiplies=0
            if target.array_rows
            else self.slots(frame, rows, target) - multiplies,
        )

    def prepare(self, parameters: Parameters) -> Array:
        """[bias and taps, channels]."""
        return np.vstack([parameters.bias, parameters.weights.reshape(self.in_channels, -1).T])

    def pack(self, parameters: Parameters, target: Target) -> list[Array]:
        spare = target.padded(self.in_channels) - self.in_channels
        table = np.pad(self.prepare(parameters), ((0, 0), (0, spare)))
        return [table.reshape(len(table), -1, target.lanes).swapaxes(0, 1)]

"""Depthwise convolution, with channels in the lanes. A sum starts at the bias and adds each tap.

On 8-bit layers, up to four taps of a column are packed into one word for a dot product; see
kernels/sliding_dots.py.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from convopt.algorithms.algorithm import Algorithm
from convopt.algorithms.convolution import Convolution
from convopt.arithmetic.primitives import Array, Lanes, Math
from convopt.codegen.values import Index, ceil_div
from convopt.kernels.allocation import zero_padded
from convopt.kernels.dot_formats import DotFormat, values_per_word
from convopt.kernels.gaps import multiply_add
from convopt.kernels.kernel import FLOAT_BYTES, Parameters
from convopt.kernels.sliding import WIDEST_WINDOW, Lookup
from convopt.kernels.sliding_dots import SlidingDots
from convopt.kernels.window import Frame
from convopt.kernels.work import Work
from convopt.targets import Target

_LARGEST_DOT_WINDOW = 12  # pixels along either axis; the dot-product code is fully unrolled
_GATHERING_SHARE = 0.4  # the time to pack bytes into words, as a fraction of a float layer's time


@dataclass(frozen=True)
class Depthwise(Algorithm, SlidingDots):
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

    @property
    def dot_format(self) -> DotFormat | None:
        return self.product.dot_format

    def initial(self, parameter: Lookup) -> Lanes:
        return parameter(0)

    def take(self, math: Math, total: Lanes, pixel: Lanes, parameter: Lookup, tap: Index) -> Lanes:
        return self.multiply_add(math, pixel, parameter(tap), total)

    def multiply_add(self, math: Math, value: Lanes, weight: Lanes, total: Lanes) -> Lanes:
        return multiply_add(math, value, weight, total, self.convolution.has_gaps)

    def packed_bytes(self, target: Target) -> int:
        return (1 + self._words) * target.padded(self.out_channels) * FLOAT_BYTES

    @classmethod
    def integer_dot_format(cls, convolution: Convolution) -> DotFormat | None:
        window = convolution.window
        is_compact = max(window.columns.inputs_for(2), window.lines) <= _LARGEST_DOT_WINDOW
        return super().integer_dot_format(convolution) if is_compact and not window.middle else None

    @property
    def _words(self) -> int:
        """The number of 32-bit words of weights for one channel."""
        rows = ceil_div(self.window.lines, values_per_word(self.product.dot_format))
        return int(rows * self.window.columns.taps * self.convolution.group_inputs)

    def work(self, frame: Frame, rows: int, parts: int, target: Target) -> Work:
        multiplies = rows * frame.out_columns * self.window.taps * self.in_channels
        slots: float = self.slots(frame, rows, target)
        if dot_format := self.product.dot_format:
            gathering = _GATHERING_SHARE / self.vectors_at_once(target)
            slots *= gathering + dot_format.slots(target) * self._words / self.window.taps
        return Work(multiplies, idle_multiplies=slots - multiplies)

    def prepare(self, parameters: Parameters) -> Any:
        return weight_table(parameters)

    def pack(self, parameters: Parameters, target: Target) -> list[Array]:
        table = weight_table(parameters)
        if dot_format := self.product.dot_format:
            by_column = parameters.weights.T.reshape(1, self.window.taps, -1)
            bias = dot_format.bias(parameters.bias, by_column, target)
            table = np.vstack([bias, *dot_format.words(by_column, self.window.rows.taps)])
        table = zero_padded(table, target.padded(self.out_channels))
        return [table.reshape(len(table), -1, target.lanes).swapaxes(0, 1)]


def weight_table(parameters: Parameters) -> Array:
    """A column for each output channel: its bias, then its weights by (tap, group input)."""
    by_tap = parameters.weights.transpose(2, 3, 1, 0)
    return np.vstack([parameters.bias, by_tap.reshape(-1, len(parameters.bias))])

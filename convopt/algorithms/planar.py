"""Convolution with pixels in the lanes, for a layer with few output channels.

FIR filters, blurs and the last layer of a decoder are such. Each weight is broadcast, and
multiplies a run of one plane of the input. The sum is a plain one: the bias, then taps in order.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from convopt.algorithms.algorithm import Algorithm
from convopt.algorithms.convolution import Convolution
from convopt.algorithms.depthwise import weight_table
from convopt.arithmetic.primitives import Array, ArrayMath, Lanes
from convopt.codegen.code import Code, tile_sizes
from convopt.codegen.values import Index, Pointer, Vector, ceil_div
from convopt.kernels.gaps import multiply_add
from convopt.kernels.kernel import FLOAT_BYTES, Parameters
from convopt.kernels.packing import Packing
from convopt.kernels.planes import MOST_CHANNELS, Planes, Run
from convopt.kernels.slab import Slab
from convopt.kernels.summation import Summation, Totals
from convopt.kernels.task import Task
from convopt.kernels.window import Frame, Span
from convopt.kernels.work import Work
from convopt.targets import Target

_LONGEST_SUM = 1 << 13  # Its code holds an offset for each term.
_WIDEST_TILE = 8  # vectors
# Most loads straddle two cache lines, and each term waits for the one before.
_LOAD_SLOTS, _LATENCY_SLOTS = 2.5, 8


@dataclass(frozen=True)
class Planar(Algorithm):
    name = "planar"

    @classmethod
    def family(cls) -> str:
        return "direct"

    @classmethod
    def refusal(cls, convolution: Convolution) -> str | None:
        if convolution.integers or convolution.out_channels > MOST_CHANNELS:
            return f"needs a float layer with at most {MOST_CHANNELS} output channels"
        if convolution.depth > _LONGEST_SUM or not cls(convolution).planes.fits:
            return "needs a window whose inputs stay in cache"
        return None

    @classmethod
    def integer_packing(cls, convolution: Convolution) -> Packing | None:
        return None

    @property
    def planes(self) -> Planes:
        return Planes(self.window, self.in_channels, self.out_channels)

    @property
    def summation(self) -> Summation:
        return Summation.of(self.convolution.depth)

    def packed_bytes(self, target: Target) -> int:
        return (1 + self.convolution.depth) * self.out_channels * FLOAT_BYTES

    def scratch_bytes(self, target: Target) -> int:
        return self.planes.scratch_bytes(target)

    def work(self, frame: Frame, rows: int, parts: int, target: Target) -> Work:
        convolution, multiplies = self.convolution, rows * frame.out_columns
        multiplies *= convolution.macs_per_pixel
        patch, lines, columns = self.planes.shape(frame, rows, target)
        left, slots = ceil_div(columns, target.lanes), 0.0
        for width in tile_sizes(min(self._widest_tile(target), patch.vectors)):
            tiles, left = divmod(left, width)
            each = max(convolution.group_outputs * (1 + convolution.has_gaps), _LOAD_SLOTS)
            slots += tiles * max(width * each, _LATENCY_SLOTS)
        slots *= lines * convolution.groups * (convolution.depth + 1) * target.lanes
        moving = self.planes.work(frame, rows, target)
        return Work(multiplies, idle_multiplies=slots - multiplies) + moving

    def prepare(self, parameters: Parameters) -> Any:
        return weight_table(parameters)

    def pack(self, parameters: Parameters, target: Target) -> list[Array]:
        return [weight_table(parameters)]

    def compute(self, math: ArrayMath, slab: Slab, prepared: Any) -> Array:
        convolution, taps = self.convolution, list(slab.taps(self.window))
        firsts = (
            np.arange(self.out_channels) // convolution.group_outputs * convolution.group_inputs
        )

        def add_up(chunk: Span, total: Lanes) -> Lanes:
            for term in range(*chunk):
                tap, member = divmod(term, convolution.group_inputs)
                pixels, weights = taps[tap][..., firsts + member], prepared[1 + term]
                total = multiply_add(math, pixels, weights, total, convolution.has_gaps)
            return total

        return self.summation.total(prepared[0], add_up)

    def emit(self, task: Task) -> None:
        code, convolution = task.code, self.convolution
        inputs, outputs = convolution.group_inputs, convolution.group_outputs
        for run in self.planes.runs(task):
            widest = min(self._widest_tile(code.target), run.patch.vectors)
            for group in code.range(0, convolution.groups):
                planes = run.corner + group * (inputs * run.patch.width)
                results = run.results + group * (outputs * run.patch.columns)
                for vector, width in code.tiles(0, run.vectors, widest):
                    place, weights = vector * code.lanes, task.weights + group * outputs
                    for index, total in enumerate(
                        self._sums(code, run, planes + place, weights, width)
                    ):
                        channel, step = divmod(index, width)
                        offset = channel * run.patch.columns + step * code.lanes
                        (results + place + offset).store(total)

    def _widest_tile(self, target: Target) -> int:
        """A power of two. Its sums, its pixels and a weight each take a register."""
        fitting = (target.registers - 2) // (self.convolution.group_outputs + 1)
        return min(_WIDEST_TILE, 1 << (fitting.bit_length() - 1))

    def _sums(
        self, code: Code, run: Run, corner: Pointer, weights: Pointer, width: int
    ) -> list[Vector]:
        """For each output channel of a group, `width` vectors."""
        convolution, summation, (down, across) = (
            self.convolution,
            self.summation,
            run.patch.window.axes,
        )
        offsets = run.patch.offsets(
            code, np.ndindex(down.taps, across.taps, convolution.group_inputs)
        )

        def row_of_weights(row: Index) -> list[Vector]:
            first = weights + row * self.out_channels
            return [
                (first + each).broadcast(code.lanes) for each in range(convolution.group_outputs)
            ]

        def add_up(terms: Span, sums: list[Vector]) -> list[Vector]:
            for term in code.range(*terms, carry=sums, hot=True, is_entered=True):
                first = corner + (offsets + term).read()
                pixels = [(first + step * code.lanes).load(code.lanes) for step in range(width)]
                pairs = ((x, weight) for weight in row_of_weights(term + 1) for x in pixels)
                sums[:] = [
                    multiply_add(code, *pair, total, convolution.has_gaps)
                    for pair, total in zip(pairs, sums, strict=True)
                ]
            return sums

        biases = [bias for bias in row_of_weights(0) for _ in range(width)]
        if not summation.is_chunked:
            return add_up(Span(0, summation.terms), biases)
        totals = Totals(code, summation, biases)
        for chunk in summation.chunks(loop=code.range):
            totals.add(add_up(chunk, totals.zeros()))
        return totals.results()

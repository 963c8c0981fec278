"""Maximum, average, Lp and global average pooling."""

from dataclasses import dataclass, field
from functools import partial, reduce
from math import inf
from operator import mul
from typing import Any

import numpy as np

from convopt.arithmetic.elementwise import power
from convopt.arithmetic.primitives import Array, ArrayMath, Lanes, Math
from convopt.codegen.values import Index, Vector, ceil_div
from convopt.errors import ShapeError
from convopt.kernels.encoding import FLOAT, Encoding
from convopt.kernels.kernel import Kernel
from convopt.kernels.slab import Slab
from convopt.kernels.sliding import Lookup, Patch, Sliding
from convopt.kernels.summation import Summation
from convopt.kernels.task import Task
from convopt.kernels.window import Frame, Place, Span, Window
from convopt.kernels.work import Work
from convopt.targets import Target

_MOST_COLUMNS = 24  # each takes a register


@dataclass(frozen=True)
class Pool(Sliding):
    channels: int
    pool_window: Window
    encoding: Encoding = field(default=FLOAT, kw_only=True)

    @property
    def in_channels(self) -> int:
        return self.channels

    @property
    def window(self) -> Window:
        return self.pool_window

    def initial(self, parameter: Lookup) -> Lanes:
        return np.float32(self.fill)

    def work(self, frame: Frame, rows: int, parts: int, target: Target) -> Work:
        across = self.window.columns
        share = across.stride / across.taps + 1 / self.window.rows.taps if self._by_columns else 1
        return Work(adds=self.slots(frame, rows, target) * min(1, share))

    def term(self, math: Math, pixel: Lanes) -> Lanes:
        return self.encoding.real(math, pixel)

    def combine(self, math: Math, a: Lanes, b: Lanes) -> Lanes:
        return a + b

    def take(self, math: Math, total: Lanes, pixel: Lanes, parameter: Lookup, tap: Index) -> Lanes:
        return self.combine(math, total, self.term(math, pixel))

    @property
    def _by_columns(self) -> bool:
        """Windows that overlap much share their columns, so each of those is pooled only once."""
        if self.window.middle:
            return False
        down, across = self.window.axes
        overlaps = across.dilation == 1 and across.taps > 2 * across.stride and down.taps > 1
        return overlaps and across.inputs_for(7) <= _MOST_COLUMNS and not self.summation.is_chunked

    def totals(self, math: ArrayMath, slab: Slab, parameter: Lookup) -> Lanes:
        if not self._by_columns:
            return super().totals(math, slab, parameter)
        down, across = self.window.axes
        width, count = across.inputs_for(slab.frame.out_columns), slab.frame.out_columns
        padded = slab.padded(self.window, (down.inputs_for(slab.rows.size), width), self.fill)
        columns = self.initial(parameter)
        for y in range(0, down.reach, down.dilation):
            pixels = padded[y :: down.stride][: slab.rows.size]
            columns = self.combine(math, columns, self.term(math, pixels))
        taps = (columns[:, x :: across.stride][:, :count] for x in range(across.taps))
        return reduce(partial(self.combine, math), taps)

    def slide(self, task: Task, patch: Patch) -> list[Vector]:
        if not self._by_columns:
            return super().slide(task, patch)
        code, across = task.code, self.window.columns
        padding = self.encoding.padding(code, code.lanes, self.fill)
        columns = [code.vector(float(self.fill))] * across.inputs_for(patch.outputs)
        for _, first in self.rows_inside(task, patch, columns):
            for offset, total in enumerate(columns):
                pixel = self.encoding.decode(self.load(task, patch, first, offset, padding))
                columns[offset] = self.combine(code, total, self.term(code, pixel))
        windows = (
            columns[index * across.stride :][: across.taps] for index in range(patch.outputs)
        )
        return [reduce(partial(self.combine, code), window) for window in windows]


@dataclass(frozen=True)
class MaxPool(Pool):
    name = "max_pool"

    @property
    def fill(self) -> float:
        dtype, zero = self.encoding.dtype, self.encoding.zero
        return np.iinfo(dtype).min - zero if self.encoding.is_integer else -inf

    @property
    def summation(self) -> Summation:
        return Summation.whole(self.window.taps)

    def combine(self, math: Math, a: Lanes, b: Lanes) -> Lanes:
        return math.maximum(a, b)


@dataclass(frozen=True)
class AveragePool(Pool):
    name = "average_pool"
    counts_padding: bool

    def finish(self, math: Math, total: Lanes, frame: Frame, place: Place) -> Lanes:
        window, counts = self.window, []
        if self.counts_padding and window.rows.pads_overhang:
            return total / float(window.taps)
        corner = window.corner(place, frame)
        for axis, first, extent in zip(window.axes, corner, frame.extents, strict=True):
            # What ceil_mode adds beyond the stated padding does not count.
            padded = Span(-extent.pad_before, extent.inputs + extent.pad_after)
            counted = padded if self.counts_padding else Span(0, extent.inputs)
            counts.append(axis.taps_within(first, counted).size)
        return total / math.to_float(reduce(mul, counts))


@dataclass(frozen=True)
class LpPool(Pool):
    name = "lp_pool"
    p: int

    def term(self, math: Math, pixel: Lanes) -> Lanes:
        return power(math, math.absolute(pixel), float(self.p))

    def finish(self, math: Math, total: Lanes, frame: Frame, place: Place) -> Lanes:
        return power(math, total, 1 / self.p)


@dataclass(frozen=True)
class GlobalAveragePool(Kernel):
    """It sums in float64, so that a flat map of any size is exactly its own mean."""

    name = "global_average_pool"
    reads_strips = writes_strips = False
    channels: int
    encoding: Encoding = FLOAT

    @property
    def in_channels(self) -> int:
        return self.channels

    def frame(self, rows: int, columns: int, channels: int) -> Frame:
        if not rows * columns:
            raise ShapeError("a map with no pixels has no average")
        return Frame(rows, columns, channels, 1, 1)

    def input_rows(self, rows: Span, frame: Frame) -> Span:
        return Span(0, frame.in_rows)

    def channel_units(self, target: Target) -> int:
        return int(ceil_div(self.channels, target.lanes))

    def work(self, frame: Frame, rows: int, parts: int, target: Target) -> Work:
        return Work(adds=2 * frame.in_rows * frame.in_columns * target.padded(self.channels))

    def compute(self, math: ArrayMath, slab: Slab, prepared: Any) -> Array:
        pixels = self.encoding.real(math, slab.data).reshape(-1, self.channels)
        means = math.total(math.widen(pixels)) / len(pixels)
        return means.astype(pixels.dtype).reshape(1, 1, -1)

    def emit(self, task: Task) -> None:
        code, pixels = task.code, task.frame.in_rows * task.frame.in_columns
        for unit, vectors in code.tiles(*task.share(self.channel_units(code.target)), 4):
            channel = unit * code.lanes
            left = self.channels - channel - (vectors - 1) * code.lanes
            mask = code.first_lanes(left) if self.channels % code.lanes else None
            totals = [code.widen(0.0)] * vectors
            for pixel in code.range(0, pixels, carry=totals):
                first = task.source.at(pixel, channel)
                for index in range(vectors):
                    address = first + index * code.lanes
                    stored = address.load(code.lanes, mask if index == vectors - 1 else None)
                    totals[index] += code.widen(code.to_float(self.encoding.decode(stored)))
            means = [code.to_float(total / code.widen(pixels)) for total in totals]
            task.sink.at(0, channel).put_tile(means, 1, mask)

"""The geometry of a sliding window, shared by shape evaluation, planning and both executors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.codegen.values import Index, ceil_div, least, most
from convopt.errors import ShapeError


class Span(NamedTuple):
    begin: Index
    end: Index

    @property
    def size(self) -> Index:
        return self.end - self.begin

    def scaled(self, factor: Index) -> "Span":
        return Span(self.begin * factor, self.end * factor)


class Frame(NamedTuple):
    """The sizes that a kernel learns only when it runs."""

    in_rows: Index
    in_columns: Index
    in_channels: Index
    out_rows: Index
    out_columns: Index
    pad_top: Index = 0
    pad_bottom: Index = 0
    pad_left: Index = 0
    pad_right: Index = 0


@dataclass(frozen=True)
class Axis:
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] | Literal["SAME_UPPER", "SAME_LOWER"] = (0, 0)
    ceil_mode: bool = False
    may_overhang: bool = (
        False  # a pool a little larger than its map has one output, as in onnxruntime
    )
    pads_overhang: bool = False  # an average takes what lies beyond the padding for padding too

    @cached_property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def pads(self, extent: int) -> tuple[int, int]:
        if isinstance(self.padding, tuple):
            return self.padding
        total = max(0, self.inputs_for(ceil_div(extent, self.stride)) - extent)
        halves = total // 2, total - total // 2
        return halves if self.padding == "SAME_UPPER" else halves[::-1]

    @property
    def overhang(self) -> tuple[int, int]:
        """The furthest that a window reaches beyond either end, at any extent."""
        before, after = self.pads(1)
        return before, after + (self.stride - 1 if self.ceil_mode or self.may_overhang else 0)

    def outputs(self, extent: int) -> int:
        return self.sizes(extent)[0]

    def sizes(self, extent: int) -> tuple[int, int, int]:
        """The number of outputs, and the padding before and after."""
        if self._is_one_tap:
            return extent, 0, 0
        before, after = self.pads(extent)
        room = extent + before + after - self.reach
        rounds_up = self.ceil_mode or (self.may_overhang and room < 0)
        count = (ceil_div(room, self.stride) if rounds_up else room // self.stride) + 1
        if self.ceil_mode and (count - 1) * self.stride >= extent + before:
            count -= 1  # a window may not start in the padding after the map
        if count < 1 or extent < 1:
            raise ShapeError(f"a window of {self.reach} does not fit {extent} pixels")
        return int(count), before, after

    @cached_property
    def _is_one_tap(self) -> bool:
        return self == _ONE_TAP

    def inputs_for(self, outputs: Index) -> Index:
        return (outputs - 1) * self.stride + self.reach

    def outputs_inside(self, extent: int) -> Array:
        """For each tap, the outputs for which it falls inside the map."""
        starts = np.arange(self.taps) * self.dilation - self.pads(extent)[0]
        first, end = (
            np.clip(ceil_div(bound - starts, self.stride), 0, self.outputs(extent))
            for bound in (0, extent)
        )
        return np.asarray(end - first)

    def taps_within(self, origin: Index, bounds: Span) -> Span:
        """The taps that fall inside `bounds` when the first is at `origin`."""
        first = ceil_div(most(bounds.begin - origin, 0), self.dilation)
        end = least(ceil_div(most(bounds.end - origin, 0), self.dilation), self.taps)
        return Span(least(first, end), end)


_ONE_TAP = Axis()


@dataclass(frozen=True)
class Window:
    """A 1-D window lies along the rows of a map that is one column wide."""

    rows: Axis = _ONE_TAP
    columns: Axis = _ONE_TAP

    @property
    def axes(self) -> tuple[Axis, Axis]:
        return self.rows, self.columns

    @property
    def taps(self) -> int:
        return self.rows.taps * self.columns.taps

    @property
    def is_padded(self) -> bool:
        return any(axis.overhang != (0, 0) for axis in self.axes)

    @property
    def is_strided(self) -> bool:
        return any(axis.stride > 1 for axis in self.axes)

    @property
    def is_dilated(self) -> bool:
        return any(axis.reach > axis.taps for axis in self.axes)

    def frame(self, rows: int, columns: int, channels: int) -> Frame:
        out_rows, top, bottom = self.rows.sizes(rows)
        out_columns, left, right = self.columns.sizes(columns)
        return Frame(rows, columns, channels, out_rows, out_columns, top, bottom, left, right)

    def input_rows(self, rows: Span, frame: Frame) -> Span:
        """The rows of the input map that output `rows` read."""
        top = rows.begin * self.rows.stride - frame.pad_top
        bottom = top + self.rows.inputs_for(rows.size)
        return Span(*(least(most(row, 0), frame.in_rows) for row in (top, bottom)))

    def __str__(self) -> str:
        text = f"{self.rows.taps}x{self.columns.taps}"
        for mark, down, across in (
            ("/", self.rows.stride, self.columns.stride),
            ("d", self.rows.dilation, self.columns.dilation),
        ):
            if (down, across) != (1, 1):
                text += f"{mark}{down}" if down == across else f"{mark}{down},{across}"
        return text


POINT = Window()

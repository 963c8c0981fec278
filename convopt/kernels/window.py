"""The geometry of a sliding window, shared by shape evaluation, planning and both executors.

Plans cut every map into runs of rows. A volume's rows are its slices, and its columns are all the
pixels of one slice. Only a 3-D window needs the height and width of a slice, which `Frame.of_slice`
holds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from math import prod
from operator import and_
from typing import Literal, NamedTuple

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.codegen.values import Flag, Index, ceil_div, least, most
from convopt.errors import ShapeError


class Span(NamedTuple):
    begin: Index
    end: Index

    @property
    def size(self) -> Index:
        return self.end - self.begin

    def scaled(self, factor: Index) -> "Span":
        return Span(self.begin * factor, self.end * factor)


Position = Sequence[Index]  # a pixel's coordinates, with the column last


class Extent(NamedTuple):
    """A frame along one axis."""

    inputs: Index
    outputs: Index
    pad_before: Index
    pad_after: Index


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
    of_slice: "Frame | None" = None  # only for a window of three axes

    @property
    def numbers(self) -> tuple[Index, ...]:
        return self[:-1] if self.of_slice is None else self[:-1] + self.of_slice.numbers

    @property
    def extents(self) -> tuple[Extent, ...]:
        rows = Extent(self.in_rows, self.out_rows, self.pad_top, self.pad_bottom)
        if self.of_slice is not None:
            return rows, *self.of_slice.extents
        return rows, Extent(self.in_columns, self.out_columns, self.pad_left, self.pad_right)

    def output_shape(self, pixels: Sequence[int]) -> tuple[int, ...]:
        """The output's spatial shape, for an input whose spatial shape is `pixels`.

        A volume whose frame has no `of_slice` either keeps its shape or is pooled to one pixel.
        """
        if len(pixels) <= len(self.extents):
            return tuple(extent.outputs for extent in self.extents[: len(pixels)])
        return tuple(pixels) if self.out_rows * self.out_columns == prod(pixels) else (1, 1, 1)

    def output_place(self, pixel: Index) -> Position:
        return _unravelled(pixel, [extent.outputs for extent in self.extents])

    def output_after(self, place: Position) -> Position:
        """The place of the next output pixel, found without a division. For generated code only."""
        following = [*place[:-1], place[-1] + 1]
        for axis in range(len(place) - 1, 0, -1):
            wraps = following[axis] >= self.extents[axis].outputs
            following[axis - 1] = wraps.select(following[axis - 1] + 1, following[axis - 1])
            following[axis] = wraps.select(0, following[axis])
        return following

    def input_pixel(self, place: Position) -> Index:
        return _ravelled(place, [extent.inputs for extent in self.extents])

    def output_pixel(self, place: Position) -> Index:
        return _ravelled(place, [extent.outputs for extent in self.extents])

    def holds(self, corner: Position, offsets: Position) -> Flag:
        """Whether the input at `offsets` from a window's corner is in the map, not in padding."""
        triples = zip(corner, offsets, self.extents, strict=True)
        return _all([(at + more).within(extent.inputs) for at, more, extent in triples])


def _all(flags: Sequence[Flag]) -> Flag:
    return reduce(and_, flags)


def _ravelled(place: Position, sizes: Sequence[Index]) -> Index:
    number = place[0]
    for at, size in zip(place[1:], sizes[1:], strict=True):
        number = number * size + at
    return number


def _unravelled(number: Index, sizes: Sequence[Index]) -> Position:
    place = []
    for size in sizes[:0:-1]:
        number, at = number // size, number % size
        place.append(at)
    return number, *reversed(place)


@dataclass(frozen=True)
class Axis:
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: tuple[int, int] | Literal["SAME_UPPER", "SAME_LOWER"] = (0, 0)
    ceil_mode: bool = False
    # As in onnxruntime, a pool that is a little larger than its map has one output.
    may_overhang: bool = False
    pads_overhang: bool = False  # an average counts taps beyond the padding as padding too

    @cached_property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def tap_step(self) -> int:
        """The dilation, or 1 if there is only one tap."""
        return self.dilation if self.taps > 1 else 1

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
        """For each tap, the number of outputs for which it falls inside the map."""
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
    middle: Axis | None = None  # in a volume, down the rows of each slice

    @classmethod
    def of(cls, axes: Sequence[Axis]) -> "Window":
        return cls(axes[0], axes[2], axes[1]) if len(axes) == 3 else cls(*axes)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (self.rows, self.middle, self.columns) if self.middle else (self.rows, self.columns)

    @property
    def of_slice(self) -> "Window":
        """The 2-D window on one slice: the last two axes."""
        return Window(self.middle, self.columns) if self.middle else self

    @property
    def through(self) -> Axis:
        """The axis from slice to slice of a volume. For a 2-D window it has one tap."""
        return self.rows if self.middle else _ONE_TAP

    @property
    def taps(self) -> int:
        return self.lines * self.columns.taps

    @property
    def lines(self) -> int:
        """The number of rows of taps, over all the window's slices."""
        return self.rows.taps * (self.middle.taps if self.middle else 1)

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

    def volume_frame(self, shape: Sequence[int], channels: int) -> Frame:
        slices, rows, columns = shape
        of_slice = self.of_slice.frame(rows, columns, channels)
        out_slices, front, back = self.rows.sizes(slices)
        pixels = of_slice.out_rows * of_slice.out_columns
        return Frame(
            slices, rows * columns, channels, out_slices, pixels, front, back, of_slice=of_slice
        )

    def corner(self, output: Position, frame: Frame) -> Position:
        """Where an output's first tap lies in the input."""
        triples = zip(output, self.axes, frame.extents, strict=True)
        return [at * axis.stride - extent.pad_before for at, axis, extent in triples]

    def tap_offsets(self, tap: Index) -> Position:
        """The offsets of a tap from the window's corner."""
        return self._dilated(tap, self.axes)

    def line_offsets(self, line: Index) -> Position:
        return *self._dilated(line, self.axes[:-1]), 0

    @staticmethod
    def _dilated(number: Index, axes: Sequence[Axis]) -> Position:
        place = _unravelled(number, [axis.taps for axis in axes])
        return [at * axis.dilation for at, axis in zip(place, axes, strict=True)]

    def is_inside(self, corner: Position, frame: Frame, outputs: int = 1) -> Flag:
        """Whether the windows of `outputs` consecutive outputs in a row need no padding."""
        reaches = [*(axis.reach for axis in self.axes[:-1]), self.columns.inputs_for(outputs)]
        triples = zip(corner, reaches, frame.extents, strict=True)
        return _all([(at >= 0) & (at + reach <= size.inputs) for at, reach, size in triples])

    def input_rows(self, rows: Span, frame: Frame) -> Span:
        """The rows of the input map that output `rows` read."""
        top = rows.begin * self.rows.stride - frame.pad_top
        bottom = top + self.rows.inputs_for(rows.size)
        return Span(*(least(most(row, 0), frame.in_rows) for row in (top, bottom)))

    def __str__(self) -> str:
        text = "x".join(str(axis.taps) for axis in self.axes)
        for mark, steps in (
            ("/", [axis.stride for axis in self.axes]),
            ("d", [axis.dilation for axis in self.axes]),
        ):
            if max(steps) > 1:
                text += mark + ",".join(map(str, steps if len({*steps}) > 1 else steps[:1]))
        return text


POINT = Window()

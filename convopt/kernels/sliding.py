"""The loop nest of kernels that slide a window over each channel alone: depthwise and pooling.

Channels fill the lanes. An output starts from an initial value and takes its taps in row order.
The sum of a large window goes in chunks of whole rows.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from convopt.arithmetic.primitives import Array, ArrayMath, Lanes, Math
from convopt.codegen.code import Code, tile_sizes
from convopt.codegen.values import Flag, Index, Pointer, Vector, ceil_div, least, most
from convopt.kernels.kernel import Kernel
from convopt.kernels.slab import Slab
from convopt.kernels.summation import Summation, Totals
from convopt.kernels.task import Task
from convopt.kernels.window import Axis, Frame, Position, Span
from convopt.targets import Target

# Reads one of a channel's parameters: 0 is the bias, and the taps' weights follow.
Lookup = Callable[[Index], Lanes]
WIDEST_WINDOW = 128  # the taps of one row are unrolled
_NARROW_PIXEL_BYTES, _WIDE_ROW_BYTES, _BAND_ROWS = 128, 8192, 8
WIDEST_TILE = 7  # outputs
_FEWEST_UPRIGHT_TAPS = 3
_LOAD_SLOTS, _STORE_SLOTS, _LATENCY_SLOTS = 2, 2, 4


class Patch(NamedTuple):
    """The pixels that a few neighbouring outputs read, for one vector of channels."""

    top: Index
    left: Index
    outputs: int
    channel: Index
    mask: Flag | None
    is_upright: bool = False  # The outputs run down a one-column map, and read no padding.
    middle: Index = None  # in a volume, the first row within a slice; `top` is then the first slice


class Sliding(Kernel):
    @property
    def fill(self) -> float:
        """What padding reads as."""
        return 0

    @property
    @abstractmethod
    def in_channels(self) -> int: ...

    @property
    def out_channels(self) -> int:
        return self.in_channels

    def first_input(self, channel: Index) -> Index:
        """The first channel that the vector of outputs at `channel` reads."""
        return channel

    @property
    def tap_terms(self) -> int:
        """How many terms each tap adds to a sum."""
        return 1

    @property
    def summation(self) -> Summation:
        terms, row = (
            self.tap_terms * taps for taps in (self.window.taps, self.window.columns.taps)
        )
        summation = (
            Summation.whole(terms) if self.encoding.is_integer else Summation.of(terms, [row])
        )
        return replace(summation, chunk=summation.period)

    @abstractmethod
    def initial(self, parameter: Lookup) -> Lanes: ...

    @abstractmethod
    def take(self, math: Math, total: Lanes, pixel: Lanes, parameter: Lookup, tap: Index) -> Lanes:
        """Return `total` with one more tap added in."""

    def finish(self, math: Math, total: Lanes, frame: Frame, place: Position) -> Lanes:
        return total

    def channel_units(self, target: Target) -> int:
        return int(ceil_div(self.out_channels, target.lanes))

    def slots(self, frame: Frame, rows: int, target: Target) -> int:
        """The multiply-add slots (see `Work`) that the taps take, or their loads if slower."""
        if self.goes_upright(frame, rows):
            slots = _LOAD_SLOTS * self.window.taps + _STORE_SLOTS
            return slots * rows * target.padded(self.in_channels)
        across, left, slots = self.window.columns, frame.extents[-1].outputs, 0
        rows *= frame.out_columns // left
        for width in tile_sizes(WIDEST_TILE):
            tiles, left = divmod(left, width)
            loads = min(across.inputs_for(width), width * across.taps) + across.taps
            row = max(width * across.taps, _LOAD_SLOTS * loads, _LATENCY_SLOTS * across.taps)
            slots += tiles * (self.window.lines * row + _STORE_SLOTS * width)
        return int(slots * rows * target.padded(self.in_channels))

    def compute(self, math: ArrayMath, slab: Slab, prepared: Any) -> Array:
        if prepared is not None:  # repeated along a row, which is then NumPy's inner loop
            prepared = prepared[:, None].repeat(slab.frame.out_columns, 1)

        def parameter(index: int) -> Lanes:
            return prepared[index]

        total = self.totals(math, slab, parameter)
        width = slab.frame.out_columns
        pixels = np.arange(*slab.rows.scaled(width)).reshape(-1, width, 1)
        return np.asarray(self.finish(math, total, slab.frame, slab.frame.output_place(pixels)))

    def totals(self, math: ArrayMath, slab: Slab, parameter: Lookup) -> Lanes:
        taps = list(slab.taps(self.window, self.fill))

        def add_up(chunk: Span, total: Lanes) -> Lanes:
            for tap in range(chunk.begin // self.tap_terms, chunk.end // self.tap_terms):
                total = self.take(math, total, taps[tap], parameter, 1 + tap)
            return total

        return self.summation.total(self.initial(parameter), add_up)

    @property
    def _has_upright_tiles(self) -> bool:
        """Whether tiles may run down a 1-D map, so that several sums hide the FMA latency."""
        is_upright = self.window.columns == Axis() and self.window.taps >= _FEWEST_UPRIGHT_TAPS
        return is_upright and not (self.window.middle or self.encoding.is_integer)

    def goes_upright(self, frame: Frame, rows: int) -> bool:
        """Whether most of `rows` output rows are computed in tiles that run down a 1-D map."""
        clear = frame.in_rows - self.window.rows.reach
        is_long = 2 * clear > frame.out_rows * self.window.rows.stride and rows >= 2 * WIDEST_TILE
        return bool(self._has_upright_tiles and frame.in_columns == 1 and is_long)

    def spacing(self, patch: Patch) -> int:
        """Pixels from one output's window to the next's."""
        return (self.window.rows if patch.is_upright else self.window.columns).stride

    def emit(self, task: Task) -> None:
        if not self._has_upright_tiles:
            self._emit_tiles(task, is_upright=False)
            return
        frame, down = task.frame, self.window.rows
        top = least(most(task.rows.begin, ceil_div(frame.pad_top, down.stride)), task.rows.end)
        clear = ceil_div(most(frame.in_rows + frame.pad_top + 1 - down.reach, 0), down.stride)
        count = most(least(clear, task.rows.end) - top, 0) // WIDEST_TILE * WIDEST_TILE
        bottom = top + (frame.in_columns < 2).select(count, 0)
        self._emit_tiles(replace(task, rows=Span(top, bottom)), is_upright=True)
        for side in task.code.range(0, 2):
            rows = Span(*map((side < 1).select, (task.rows.begin, top), (bottom, task.rows.end)))
            self._emit_tiles(replace(task, rows=rows), is_upright=False)

    def _emit_tiles(self, task: Task, is_upright: bool) -> None:
        code, frame = task.code, task.frame
        mine = task.share(self.channel_units(code.target)).scaled(code.lanes)
        block = self._channel_block(code.target)
        end, whole = least(mine.end, self.out_channels), self.out_channels % code.lanes == 0
        for start in code.range(mine.begin, end, block):
            for (*line, column), width in self._tiles(task, is_upright):
                top, *middle, left = corner = self.window.corner((*line, column), frame)
                sink = task.sink.at(frame.output_pixel((*line, column)))
                for channel, mask in code.vectors(start, least(start + block, end), whole=whole):
                    patch = Patch(top, left, width, channel, mask, is_upright, *middle)
                    totals = self.slide(task, patch)
                    if not is_upright:
                        self._prefetch(task, corner, width, self.first_input(channel))
                    for index, total in enumerate(totals):
                        place = (line[0] + index, column) if is_upright else (*line, column + index)
                        totals[index] = self.finish(code, total, frame, place)
                    sink.at(0, channel).put_tile(totals, width, mask)

    def _tiles(self, task: Task, is_upright: bool) -> Iterator[tuple[Position, int]]:
        """The first output of each tile, and its width."""
        if is_upright:
            yield from (((row, 0), WIDEST_TILE) for row in task.code.range(*task.rows, WIDEST_TILE))
        elif task.frame.of_slice is None:
            yield from self._slice_tiles(task)
        else:
            for index in task.code.range(*task.rows):
                for place, width in self._slice_tiles(task.on_slices(0, index)):
                    yield (index, *place), width

    def _slice_tiles(self, task: Task) -> Iterator[tuple[Position, int]]:
        """Go down each column of tiles, so that the input rows that they share stay in L1."""
        code, frame = task.code, task.frame
        bands: Iterable[Span] = [task.rows]
        if (pixel_bytes := self.in_channels * self.encoding.itemsize) < _NARROW_PIXEL_BYTES:
            # Narrow pixels give too little work per row to hide cache misses, so use short bands.
            is_wide = frame.in_columns * pixel_bytes > _WIDE_ROW_BYTES
            height = is_wide.select(_BAND_ROWS, task.rows.size)
            tops = code.range(*task.rows, height)
            bands = (Span(top, least(top + height, task.rows.end)) for top in tops)
        for band in bands:
            for column, width in code.tiles(0, frame.out_columns, WIDEST_TILE):
                for row in code.range(*band):
                    yield (row, column), width

    def _channel_block(self, target: Target) -> int:
        down, across = self.window.of_slice.axes
        units, rows = self.channel_units(target), down.reach + down.stride
        pixels = rows * across.inputs_for(WIDEST_TILE) * self.window.through.taps + 2 * WIDEST_TILE
        fitting = max(
            1, target.l1_bytes * 5 // 6 // (pixels * target.lanes * self.encoding.itemsize)
        )
        return int(ceil_div(units, ceil_div(units, fitting)) * target.lanes)

    def _prefetch(self, task: Task, corner: Position, width: int, channel: Index) -> None:
        """Prefetch the new rows of the tile below: too many streams for the hardware prefetcher."""
        (*slices, top, left), (down, across) = corner, self.window.of_slice.axes
        slices = [first + self.window.through.reach - 1 for first in slices]
        left += across.reach - across.stride
        for row in range(max(0, down.reach - min(down.stride, 4)), down.reach):
            pixel = task.frame.input_pixel((*slices, top + (down.stride + row), left))
            first = task.source.at(pixel, channel)
            for offset in range(width * min(across.stride, 4)):
                (first + offset * task.source.pitch).prefetch()

    def slide(self, task: Task, patch: Patch) -> list[Vector]:
        code, across = task.code, self.window.columns
        padding = self.encoding.padding(code, code.lanes, self.fill)
        parameters = task.weights + patch.channel * (1 + self.window.taps)
        initial = self.initial(lambda index: parameters.load(code.lanes))
        totals = [code.vector(initial)] * patch.outputs
        for tap_row, first in self.rows_inside(task, patch, totals):
            row_parameters = parameters + tap_row * (across.taps * code.lanes)

            @cache
            def pixel(offset: int, first: Pointer = first) -> Vector:
                return self.encoding.decode(self.load(task, patch, first, offset, padding))

            @cache
            def parameter(index: int, origin: Pointer = row_parameters) -> Vector:
                return (origin + index * code.lanes).load(code.lanes)

            # Going pixel by pixel keeps only one pixel live, so a tile fits in 16 registers.
            for offset, index, tap in sorted(
                (index * self.spacing(patch) + tap * across.dilation, index, tap)
                for index, tap in product(range(patch.outputs), range(across.taps))
            ):
                totals[index] = self.take(code, totals[index], pixel(offset), parameter, 1 + tap)
        return totals

    def rows_inside(
        self, task: Task, patch: Patch, carry: list[Vector]
    ) -> Iterator[tuple[Index, Pointer]]:
        """Loop over the window rows that are not padding, as (index, address of first pixel)."""
        code, frame, window = task.code, task.frame, self.window
        inside = window.rows.taps_within(patch.top, Span(0, frame.in_rows))
        inside = inside.scaled(window.middle.taps) if window.middle else inside
        for lines in self._chunks_of_rows(code, inside, carry):
            for line in code.range(*lines, carry=carry):
                down, *offsets, _ = window.line_offsets(line)
                middle = [patch.middle + offset for offset in offsets]
                is_inside = middle[0].within(frame.extents[1].inputs) if middle else None
                for _ in code.once_if(is_inside, carry):
                    pixel = frame.input_pixel((patch.top + down, *middle, patch.left))
                    yield line, task.source.at(pixel, self.first_input(patch.channel))

    def _chunks_of_rows(self, code: Code, rows: Span, sums: list[Vector]) -> Iterator[Span]:
        """Loop over the parts of `rows` that are summed apart. In the end `sums` hold them all."""
        summation, row_terms = self.summation, self.window.columns.taps * self.tap_terms
        if not summation.is_chunked:
            yield rows
            return
        totals, height = Totals(code, summation, sums), summation.chunk // row_terms
        for top in code.range(rows.begin // height * height, rows.end, height):
            sums[:] = totals.zeros()
            yield Span(most(top, rows.begin), least(top + height, rows.end))
            totals.add(sums)
        sums[:] = totals.results()

    def load(self, task: Task, patch: Patch, row: Pointer, offset: int, padding: Pointer) -> Vector:
        """A pixel of one of the patch's rows, as it is stored."""
        return self.address(task, patch, row, offset, padding).load(task.code.lanes, patch.mask)

    def address(
        self, task: Task, patch: Patch, row: Pointer, offset: int, padding: Pointer
    ) -> Pointer:
        across = self.window.columns
        address: Pointer = row + offset * task.source.pitch
        # Every output of the tile exists, so only its outermost columns can be padding.
        before, after = across.overhang
        if not (patch.is_upright or before <= offset < across.inputs_for(patch.outputs) - after):
            is_inside = (patch.left + offset).within(task.frame.extents[-1].inputs)
            address = is_inside.select(address, padding)
        return address

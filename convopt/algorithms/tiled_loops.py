"""The generated loops for the algorithms in tiled.py."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from convopt.algorithms.algorithm import Algorithm
from convopt.algorithms.depthwise import Depthwise
from convopt.algorithms.direct import Direct
from convopt.algorithms.tile_blocks import BlockEntry, TileBlock, TileBlocks
from convopt.algorithms.tile_meter import TileMeter
from convopt.arithmetic.primitives import Array
from convopt.codegen import ir
from convopt.codegen.values import (
    I16,
    I64,
    Flag,
    Index,
    Pointer,
    Vector,
    least,
)
from convopt.kernels.dot_formats import Shorts
from convopt.kernels.encoding import FLOAT
from convopt.kernels.micro_kernel import Panel
from convopt.kernels.sliding import Patch
from convopt.kernels.task import Task
from convopt.kernels.window import Span

LARGEST_PRODUCT = 1e30  # The inverse transform could overflow on a larger one.
_NARROW_LOOKAHEAD = 48


@dataclass(frozen=True)
class TiledLoops(TileBlocks):
    repair: Algorithm | None
    live: Array | None  # see `Tiled.live`

    @property
    def lookahead(self) -> int:
        """The prefetch distance, in output columns: one tile, or more for short 1-D tiles."""
        return _NARROW_LOOKAHEAD if self.transform.inputs[1] == 1 else int(self.grid[1].start(1))

    def emit(
        self, task: Task, bias: Pointer, weights: Pointer, gains: Pointer, reserve: Pointer
    ) -> None:
        """`gains` points to the meter's gains, and `reserve` to the weights of `repair`."""
        code = task.code
        inputs = self._staging(task) + self._fixed_size
        products = inputs + self.transform.planes * self._plane_pitch
        sums = products + self.block * self._product_pitch
        inputs = inputs.to(self.panels.dot_format.element) if self.panels.dot_format else inputs
        repairing = replace(task, weights=reserve)

        if self.is_by_channel:
            for panel in self.panels.each(code, weights, task.share):
                for tile in code.range(*self._tiles(task)):
                    self._forward(task, tile, inputs, self._plane_pitch, only=panel)
                    self._multiply_depthwise(panel, inputs, products)
                    self._backward(task, tile, products, panel, bias)
                    self._repair_channels(repairing, tile, products, panel)
            return

        meter = None
        if self.meter:
            partials = self._staging(task) + self.transform.staged * self._lanes
            meter = TileMeter(code, self.meter, gains, partials)
            meter.clear()
        for block in self._blocks(task):
            for entry in block.inputs():
                self._take_tile(entry, inputs, bias, meter)
                if meter:
                    meter.end_tile(sums + entry.number * meter.layout.sums)
            for panel in self.panels.each(code, weights, task.share):
                self._multiply(block, panel, inputs, products, bias)
                for entry in block.outputs():
                    planes = products + entry.number * self._product_pitch
                    self._backward(entry.task, entry.tile, planes, panel, bias)
            if meter:
                self._repair_pixels(repairing, block, meter, sums)

    def _repair_pixels(self, task: Task, block: TileBlock, meter: TileMeter, sums: Pointer) -> None:
        assert isinstance(self.repair, Direct)
        code, (down, across), size = task.code, self.grid, meter.layout.sums
        pixels, count = (sums + (self.block + self._halo) * size).to(I64), [code.integer(0)]
        for entry in block.outputs(count):
            for y, x in meter.doubts(sums + entry.number * size, block.tap_step * size, count):
                top, left = self._corner(entry.task, entry.tile)
                width = entry.task.frame.out_columns
                row, column = top + y * down.spacing, left + x * across.spacing
                for _ in code.once_if((row < entry.task.rows.end) & (column < width), count):
                    (pixels + count[0]).write(row * width + column + entry.first_pixel)
                    count[0] += 1
        with code.when(count[0] > 0):
            self.repair.emit_pixels(task, pixels, count[0])

    def _repair_channels(self, task: Task, tile: Index, products: Pointer, panel: Panel) -> None:
        """Recompute a depthwise tile in the lanes whose products are too large or not finite."""
        if not isinstance(self.repair, Depthwise):
            return
        code, frame, window = task.code, task.frame, self.convolution.window
        largest = [code.vector(0.0)]
        for plane in code.range(0, self.transform.planes, carry=largest):
            size = code.absolute((products + plane * code.lanes).load(code.lanes))
            largest[0] = code.maximum(largest[0], size)
        lanes = ~(largest[0] < LARGEST_PRODUCT)
        lanes = lanes if panel.mask is None else lanes & panel.mask
        with code.when(lanes.any()):
            (top, left), (down, across) = self._corner(task, tile), self.grid
            bottom = least(top + down.outputs * down.spacing, task.rows.end)
            right = least(left + across.outputs * across.spacing, frame.out_columns)
            for row in code.range(top, bottom, down.spacing):
                for column in code.range(left, right, across.spacing):
                    y = row * window.rows.stride - frame.pad_top
                    x = column * window.columns.stride - frame.pad_left
                    (total,) = self.repair.slide(task, Patch(y, x, 1, panel.channel, panel.mask))
                    task.sink.put(total, lanes, row * frame.out_columns + column, panel.channel)

    def _staging(self, task: Task) -> Pointer:
        return task.scratch.to(self.convolution.encoding.accumulator)

    def _corner(self, task: Task, tile: Index) -> tuple[Index, Index]:
        """The row and the column of a tile's first output."""
        across = self._across(task)
        return self.grid[0].start(tile // across), self.grid[1].start(tile % across)

    def _take_tile(
        self, entry: BlockEntry, inputs: Pointer, bias: Pointer, meter: TileMeter | None
    ) -> None:
        """Transform a tile into its entry of the block."""
        if not self.rewritten:
            place = inputs + entry.number * self._tile_pitch
            self._forward(entry.task, entry.tile, place, self._plane_pitch, meter)
            return
        code, staged = entry.task.code, inputs + -self._waiting_size
        self._forward(entry.task, entry.tile, staged, self._row_size, meter)
        for plane in code.range(0, self.transform.planes):
            rows = self.rewritten.rows(code, bias, plane, inputs + plane * self._plane_pitch)
            rows.rewrite(staged + plane * self._row_size, entry.number)

    @property
    def transforms_shorts(self) -> bool:
        """Whether the input transform runs in 16-bit lanes, on twice as many channels at once."""
        is_whole = self.convolution.in_channels % (2 * self._lanes) == 0
        return isinstance(self.panels.dot_format, Shorts) and is_whole and not self.is_by_channel

    def _forward(
        self,
        task: Task,
        tile: Index,
        planes: Pointer,
        pitch: int,
        meter: TileMeter | None = None,
        only: Panel | None = None,
    ) -> None:
        """Transform one tile: every channel, or `only` those of one depthwise panel."""
        staging = self._staging(task)
        if self.transforms_shorts:
            task, staging = (
                replace(task, code=task.code.with_lanes(2 * self._lanes)),
                staging.to(I16),
            )
        code, frame, window = task.code, task.frame, self.convolution.window.of_slice
        row, column = self._corner(task, tile)
        down, steps = self.grid[0], [axis.tap_step for axis in window.axes]
        rows = Span(row, least(row + down.period - down.spacing + 1, frame.out_rows))
        bottom = window.input_rows(rows, frame).end  # a strip holds only rows that outputs read
        offsets = code.table(np.multiply(self.pieces.offsets, steps), I64)
        for piece in code.range(0, len(self.pieces)):
            top = row * window.rows.stride - frame.pad_top + (offsets + 2 * piece).read()
            left = (
                column * window.columns.stride - frame.pad_left + (offsets + 2 * piece + 1).read()
            )
            # A partial vector is stored whole, and the next piece overwrites the excess.
            first = planes + piece * self._piece_pitch
            vectors = (
                [(only.channel, only.mask)]
                if only
                else code.vectors(0, self.convolution.in_channels)
            )
            for channel, mask in vectors:
                read_row = _RowReader(task, self, top, left, bottom, channel, mask, staging.element)
                output = first if only else first + channel
                self.transform.emit_forward(
                    code,
                    read_row,
                    staging,
                    output,
                    pitch,
                    self.panels.dot_format,
                    meter.of_vector(piece, channel) if meter else None,
                )

    def _multiply(
        self, block: TileBlock, panel: Panel, inputs: Pointer, products: Pointer, bias: Pointer
    ) -> None:
        code, planes = panel.code, self.transform.planes
        for plane in code.range(0, planes):
            part = panel.part(plane, planes)
            if self.rewritten:
                rows = self.rewritten.rows(code, bias, plane, inputs + plane * self._plane_pitch)
                tiles = rows.products(part, block.size, FLOAT.padding(code, part.width))
            else:
                tiles = self._plane_products(block, part, plane, inputs)
            for first, sums in tiles:
                output = products + first * self._product_pitch + plane * self.panels.broadest
                for index, total in enumerate(sums):
                    row, vector = divmod(index, panel.vectors)
                    (output + (row * self._product_pitch + vector * code.lanes)).store(total)

    def _plane_products(
        self, block: TileBlock, panel: Panel, plane: Index, inputs: Pointer
    ) -> Iterator[tuple[Index, list[Vector]]]:
        """Loop over the register tiles of one plane's rows: the first row, and the sums."""
        code, channels = panel.code, self.convolution.group_inputs
        depth = len(self.pieces) * channels
        is_one_run = self.convolution.groups == 1 and self.live is None
        runs = 1 if is_one_run else len(self.pieces)
        for first, height, multiply in panel.tiles(Span(0, block.size)):
            origin = (
                inputs
                + plane * self._plane_pitch
                + first * self._tile_pitch
                + panel.group * channels
            )
            zero = code.vector(0, self.convolution.encoding.accumulator)
            sums = multiply.start([zero] * (height * panel.vectors))
            for tap in code.range(0, self.pieces.slices, carry=sums):
                shifted = origin + tap * self._tile_pitch * block.tap_step
                for run in code.range(0, runs, carry=sums):
                    start = shifted + run * self._piece_pitch
                    starts = [start + row * self._tile_pitch for row in range(height)]
                    wanted = None
                    if self.live is not None:
                        wanted = (code.table(self.live, I64) + plane * runs + run).read() > 0
                    multiply(sums, starts, tap * runs + run, depth // runs, wanted=wanted)
            yield first, multiply.finish(sums)

    def _multiply_depthwise(self, panel: Panel, inputs: Pointer, products: Pointer) -> None:
        code, pieces = panel.code, len(self.pieces)
        for plane in code.range(0, self.transform.planes):
            total = [code.vector(0, inputs.element)]
            for piece in code.range(0, pieces, carry=total):
                value = (inputs + plane * self._plane_pitch + piece * code.lanes).load(code.lanes)
                (weight,) = panel.load(panel.weights + (plane * pieces + piece) * code.lanes)
                total[0] = code.fma(value, weight, total[0])
            (products + plane * code.lanes).store(total[0])

    def _backward(
        self, task: Task, tile: Index, planes: Pointer, panel: Panel, bias: Pointer
    ) -> None:
        code, frame, (down, across) = task.code, task.frame, self.grid
        (row, column), width = self._corner(task, tile), across.outputs
        rows, columns = down.within(row, task.rows.end), across.within(column, frame.out_columns)
        channels = least((panel.group + 1) * self.panels.channels - panel.channel, panel.width)
        whole = self.panels.channels % code.lanes == 0
        for offset, mask in code.vectors(0, channels, whole=whole):
            shift = (bias + panel.channel + offset).load(code.lanes)
            sink = task.sink.at(row * frame.out_columns + column, panel.channel + offset)
            for y, values in self.transform.emit_backward(
                code, planes + offset, self.panels.broadest, self._staging(task), rows
            ):
                first = y * down.spacing * frame.out_columns
                sink.at(first + self.lookahead).spaced(across.spacing).prefetch(width)
                sink.at(first).spaced(across.spacing).put_tile(
                    [value + shift for value in values], width, mask, columns
                )


@dataclass(frozen=True)
class _RowReader:
    """Loads one row of one piece of a tile, with padding wherever the map ends."""

    task: Task
    loops: TiledLoops
    top: Index
    left: Index
    bottom: Index
    channel: Index
    mask: Flag | None
    element: ir.Type  # the type in which the transform computes

    def __call__(self, row: Index) -> list[Vector]:
        code, source, width = self.task.code, self.task.source, self.task.frame.in_columns
        down, across = self.loops.convolution.window.of_slice.axes
        encoding = self.loops.convolution.encoding
        tall, wide = self.loops.grid
        y, padding = (
            self.top + row * (down.stride * tall.spacing),
            encoding.padding(code, code.lanes),
        )
        first = source.at(y * width + self.left, self.channel)
        columns = y.within(self.bottom).select(width, 0)
        offsets = [x * across.stride * wide.spacing for x in range(self.loops.transform.inputs[1])]
        for x in sorted({x + self.loops.lookahead * across.stride for x in offsets} - {*offsets}):
            (first + x * source.pitch).prefetch()  # the pixels that only the next tile reads
        addresses = [
            (self.left + x).within(columns).select(first + x * source.pitch, padding)
            for x in offsets
        ]
        stored = (address.load(code.lanes, self.mask) for address in addresses)
        return [encoding.decode(each, self.element) for each in stored]

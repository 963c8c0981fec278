"""The native form of the tiled skeleton.

Scratch holds one tile between the two passes of a transform, the meter's partial sums, a block of
transformed tiles as [plane, tile, piece, channel], one panel's products as [tile, plane, channel],
the meter's sums for each tile, and the numbers of the block's pixels that are in doubt. A depthwise
layer shares nothing between channels, so it takes one vector of one tile all the way through.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from convopt.algorithms.algorithm import Algorithm
from convopt.algorithms.convolution import Convolution
from convopt.algorithms.depthwise import Depthwise
from convopt.algorithms.direct import Direct
from convopt.algorithms.pieces import Pieces
from convopt.algorithms.tile_grid import TileAxis
from convopt.algorithms.tile_meter import MeterLayout, TileMeter
from convopt.algorithms.transform import Transform
from convopt.codegen.values import I64, Flag, Index, Pointer, Vector, ceil_div, least, round_up
from convopt.kernels.kernel import FLOAT_BYTES
from convopt.kernels.micro_kernel import Panel
from convopt.kernels.packing import values_a_lane
from convopt.kernels.panels import Panels
from convopt.kernels.sliding import Patch
from convopt.kernels.task import Task
from convopt.kernels.window import Span
from convopt.kernels.work import missed

LARGEST_PRODUCT = 1e30  # The transform back could take a larger one to infinity.
_LARGEST_BLOCK_BYTES = 8 << 20
_MOST_TILES = 57
_WRITE_PENALTY = 3  # a scattered write beyond L2, in sequential reads


@dataclass(frozen=True)
class TiledLoops:
    convolution: Convolution
    transform: Transform
    pieces: Pieces
    grid: tuple[TileAxis, ...]
    panels: Panels
    is_by_channel: bool
    meter: MeterLayout | None
    repair: Algorithm | None

    @cached_property
    def block(self) -> int:
        """The most tiles transformed at once: whatever moves the fewest bytes beyond L2."""
        if self.is_by_channel:
            return 1
        target, height = self.panels.target, self.panels.tallest(self.panels.vectors)
        best = min(range(height, _MOST_TILES, height), key=self.spilled_bytes)
        room = target.scratch_room(_LARGEST_BLOCK_BYTES) // FLOAT_BYTES - self._fixed_size
        return max(1, min(best, room // (self._tile_size + self.transform.planes * self._lanes)))

    def even_block(self, tiles: Index) -> Index:
        """Each block costs a pass over all the weights, so the last should not be a sliver."""
        size = ceil_div(tiles, ceil_div(tiles, self.block))
        return least(round_up(size, self.panels.tallest(self.panels.vectors)), self.block)

    def spilled_bytes(self, block: int) -> float:
        """For one tile. A block passes once over the weights, and each panel over the block."""
        l2_bytes, weights = self.panels.target.l2_bytes, self.panels.size * FLOAT_BYTES
        sharing = values_a_lane(self.panels.packing)
        inputs = self.transform.planes * self._tile_pitch * FLOAT_BYTES // sharing
        scratch = block * (inputs + self._product_pitch * FLOAT_BYTES)
        passes = _WRITE_PENALTY + self.panels.count
        return (
            missed(weights + scratch, l2_bytes) * weights / block
            + missed(scratch + min(weights, scratch), l2_bytes) * inputs * passes
        )

    @property
    def scratch_size(self) -> int:
        inputs = self.transform.planes * self._plane_pitch
        return self._fixed_size + inputs + self.block * (self._product_pitch + self._check_size)

    @property
    def _fixed_size(self) -> int:
        """The scratch before the block."""
        return self.transform.staged * self._lanes + (self.meter.partials if self.meter else 0)

    @property
    def _check_size(self) -> int:
        """For one tile. Its pixels may all be in doubt, and the number of each takes two words."""
        if not self.meter:
            return 0
        return self.meter.sums + int(round_up(2 * prod(self.transform.outputs), self._lanes))

    @property
    def _tile_size(self) -> int:
        return self.transform.planes * self._tile_pitch + self._product_pitch + self._check_size

    @property
    def _lanes(self) -> int:
        return self.panels.target.lanes

    @property
    def _piece_pitch(self) -> int:
        return self._lanes if self.is_by_channel else self.convolution.in_channels

    # An odd number of vectors between planes, and between tiles, spreads them over the cache.

    @property
    def _tile_pitch(self) -> int:
        used = (len(self.pieces) - 1) * self._piece_pitch + round_up(self._piece_pitch, self._lanes)
        return int(round_up(used, self._lanes) | self._lanes)

    @property
    def _plane_pitch(self) -> int:
        return self.block * self._tile_pitch | self._lanes

    @cached_property
    def _product_pitch(self) -> int:
        return self.transform.planes * self.panels.broadest | self._lanes

    def emit(
        self, task: Task, bias: Pointer, weights: Pointer, gains: Pointer, reserve: Pointer
    ) -> None:
        """`gains` are the meter's, and `reserve` is the weights of the algorithm that repairs."""
        code = task.code
        inputs = self._staging(task) + self._fixed_size
        products = inputs + self.transform.planes * self._plane_pitch
        sums = products + self.block * self._product_pitch
        inputs = inputs.to(self.panels.packing.element) if self.panels.packing else inputs
        across = self._across(task)
        tiles = Span(*map(self.grid[0].count, task.rows)).scaled(across)
        repairing = replace(task, weights=reserve)

        if self.is_by_channel:
            for panel in self.panels.each(code, weights, task.share):
                for tile in code.range(*tiles):
                    self._forward(task, tile, inputs, only=panel)
                    self._scale(panel, inputs, products)
                    self._backward(task, tile, products, panel, bias)
                    self._repair_channels(repairing, tile, products, panel)
            return

        meter = None
        if self.meter:
            partials = self._staging(task) + self.transform.staged * self._lanes
            meter = TileMeter(code, self.meter, gains, partials)
            meter.clear()
        size = self.even_block(tiles.size)
        for start in code.range(*tiles, size):
            block = Span(start, least(start + size, tiles.end))
            for tile in code.range(*block):
                self._forward(task, tile, inputs + (tile - start) * self._tile_pitch, meter)
                if meter:
                    meter.end_tile(sums + (tile - start) * meter.layout.sums)
            for panel in self.panels.each(code, weights, task.share):
                self._multiply(task, panel, inputs, products, block.size)
                for tile in code.range(*block):
                    planes = products + (tile - start) * self._product_pitch
                    self._backward(task, tile, planes, panel, bias)
            if meter:
                self._repair_pixels(repairing, block, meter, sums)

    def _repair_pixels(self, task: Task, tiles: Span, meter: TileMeter, sums: Pointer) -> None:
        assert isinstance(self.repair, Direct)
        code, (down, across), width = task.code, self.grid, task.frame.out_columns
        pixels, count = (sums + self.block * meter.layout.sums).to(I64), [code.integer(0)]
        for tile in code.range(*tiles, carry=count):
            for y, x in meter.doubts(sums + (tile - tiles.begin) * meter.layout.sums, count):
                top, left = self._corner(task, tile)
                row, column = top + y * down.spacing, left + x * across.spacing
                for _ in code.once_if((row < task.rows.end) & (column < width), count):
                    (pixels + count[0]).write(row * width + column)
                    count[0] += 1
        with code.when(count[0] > 0):
            self.repair.emit_pixels(task, pixels, count[0])

    def _repair_channels(self, task: Task, tile: Index, products: Pointer, panel: Panel) -> None:
        """Compute a depthwise tile again, in those lanes that are not finite."""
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

    def _across(self, task: Task) -> Index:
        """Tiles in a row of the map."""
        return self.grid[1].count(task.frame.out_columns)

    def _corner(self, task: Task, tile: Index) -> tuple[Index, Index]:
        """The row and the column of a tile's first output."""
        across = self._across(task)
        return self.grid[0].start(tile // across), self.grid[1].start(tile % across)

    def _forward(
        self,
        task: Task,
        tile: Index,
        planes: Pointer,
        meter: TileMeter | None = None,
        only: Panel | None = None,
    ) -> None:
        """Transform one tile: every channel, or `only` those of one depthwise panel."""
        code, frame, window = task.code, task.frame, self.convolution.window
        row, column = self._corner(task, tile)
        down, across = self.grid
        rows = Span(row, least(row + down.period - down.spacing + 1, frame.out_rows))
        bottom = window.input_rows(rows, frame).end  # a strip holds only rows that outputs read
        offsets = code.table(np.multiply(self.pieces.offsets, (down.spacing, across.spacing)), I64)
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
                read_row = _RowReader(task, self, top, left, bottom, channel, mask)
                output = first if only else first + channel
                self.transform.emit_forward(
                    code,
                    read_row,
                    self._staging(task),
                    output,
                    self._plane_pitch,
                    self.panels.packing,
                    meter.of_vector(piece, channel) if meter else None,
                )

    def _multiply(
        self, task: Task, panel: Panel, inputs: Pointer, products: Pointer, tiles: Index
    ) -> None:
        code, planes = task.code, self.transform.planes
        for plane in code.range(0, planes):
            part = panel.part(plane, planes)
            for first, sums in self._plane_products(task, part, plane, inputs, tiles):
                output = products + first * self._product_pitch + plane * self.panels.broadest
                for index, total in enumerate(sums):
                    row, vector = divmod(index, panel.vectors)
                    (output + (row * self._product_pitch + vector * code.lanes)).store(total)

    def _plane_products(
        self, task: Task, panel: Panel, plane: Index, inputs: Pointer, tiles: Index
    ) -> Iterator[tuple[Index, list[Vector]]]:
        """Loop over the register tiles of one plane's rows: the first row, and the sums."""
        code, channels = task.code, self.convolution.group_inputs
        depth = len(self.pieces) * channels
        runs = 1 if self.convolution.groups == 1 else len(self.pieces)  # of adjacent values
        for first, height, multiply in panel.tiles(Span(0, tiles)):
            origin = (
                inputs
                + plane * self._plane_pitch
                + first * self._tile_pitch
                + panel.group * channels
            )
            zero = code.vector(0, self.convolution.encoding.accumulator)
            sums = multiply.start([zero] * (height * panel.vectors))
            for run in code.range(0, runs, carry=sums):
                start = origin + run * self._piece_pitch
                starts = [start + row * self._tile_pitch for row in range(height)]
                multiply(sums, starts, run, depth // runs)
            yield first, multiply.finish(sums)

    def _scale(self, panel: Panel, inputs: Pointer, products: Pointer) -> None:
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
                sink.at(first + across.start(1)).spaced(across.spacing).prefetch(width)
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

    def __call__(self, row: Index) -> list[Vector]:
        code, source, width = self.task.code, self.task.source, self.task.frame.in_columns
        down, across = self.loops.convolution.window.axes
        encoding = self.loops.convolution.encoding
        tall, wide = self.loops.grid
        y, padding = (
            self.top + row * (down.stride * tall.spacing),
            encoding.padding(code, code.lanes),
        )
        first = source.at(y * width + self.left, self.channel)
        columns = y.within(self.bottom).select(width, 0)
        offsets = [x * across.stride * wide.spacing for x in range(self.loops.transform.inputs[1])]
        for x in sorted({x + wide.start(1) * across.stride for x in offsets} - {*offsets}):
            (first + x * source.pitch).prefetch()  # what the next tile adds
        addresses = [
            (self.left + x).within(columns).select(first + x * source.pitch, padding)
            for x in offsets
        ]
        return [encoding.decode(address.load(code.lanes, self.mask)) for address in addresses]

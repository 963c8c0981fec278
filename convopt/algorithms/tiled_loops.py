"""The native form of the tiled skeleton.

Scratch holds one tile between the two passes of a transform, then a block of transformed tiles as
[plane, tile, piece, channel], then one panel's products as [tile, plane, channel]. A depthwise
layer shares nothing between channels, so it takes one vector of one tile all the way through.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from convopt.algorithms.algorithm import Convolution
from convopt.algorithms.pieces import Pieces
from convopt.algorithms.tile_grid import TileAxis
from convopt.algorithms.transform import Transform
from convopt.codegen.values import I64, Flag, Index, Pointer, Vector, ceil_div, least, round_up
from convopt.kernels.kernel import FLOAT_BYTES
from convopt.kernels.micro_kernel import Panel
from convopt.kernels.packing import values_a_lane
from convopt.kernels.panels import Panels
from convopt.kernels.task import Task
from convopt.kernels.window import Span
from convopt.kernels.work import missed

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

    @cached_property
    def block(self) -> int:
        """The most tiles transformed at once: whatever moves the fewest bytes beyond L2."""
        if self.convolution.is_depthwise:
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
        return self._fixed_size + inputs + self.block * self._product_pitch

    @property
    def _fixed_size(self) -> int:
        """The scratch before the block."""
        return self.transform.staged * self._lanes

    @property
    def _tile_size(self) -> int:
        return self.transform.planes * self._tile_pitch + self._product_pitch

    @property
    def _lanes(self) -> int:
        return self.panels.target.lanes

    @property
    def _piece_pitch(self) -> int:
        return self._lanes if self.convolution.is_depthwise else self.convolution.in_channels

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

    def emit(self, task: Task, bias: Pointer, weights: Pointer) -> None:
        code = task.code
        inputs = self._staging(task) + self._fixed_size
        products = inputs + self.transform.planes * self._plane_pitch
        inputs = inputs.to(self.panels.packing.element) if self.panels.packing else inputs
        across = self._across(task)
        tiles = Span(*map(self.grid[0].count, task.rows)).scaled(across)

        if self.convolution.is_depthwise:
            for panel in self.panels.each(code, weights, task.share):
                for tile in code.range(*tiles):
                    self._forward(task, tile, inputs, self._plane_pitch, panel)
                    self._scale(panel, inputs, products)
                    self._backward(task, tile, products, panel, bias)
            return

        size = self.even_block(tiles.size)
        for start in code.range(*tiles, size):
            block = Span(start, least(start + size, tiles.end))
            self._forward_block(task, block, inputs)
            for panel in self.panels.each(code, weights, task.share):
                self._multiply(task, panel, inputs, products, block.size)
                for tile in code.range(*block):
                    planes = products + (tile - start) * self._product_pitch
                    self._backward(task, tile, planes, panel, bias)

    def _staging(self, task: Task) -> Pointer:
        return task.scratch.to(self.convolution.encoding.accumulator)

    def _across(self, task: Task) -> Index:
        """Tiles in a row of the map."""
        return self.grid[1].count(task.frame.out_columns)

    def _corner(self, task: Task, tile: Index) -> tuple[Index, Index]:
        """The row and the column of a tile's first output."""
        across = self._across(task)
        return self.grid[0].start(tile // across), self.grid[1].start(tile % across)

    def _forward_block(self, task: Task, tiles: Span, inputs: Pointer) -> None:
        for tile in task.code.range(*tiles):
            planes = inputs + (tile - tiles.begin) * self._tile_pitch
            self._forward(task, tile, planes, self._plane_pitch)

    def _forward(
        self, task: Task, tile: Index, planes: Pointer, pitch: int, only: Panel | None = None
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
                    pitch,
                    self.panels.packing,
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
            sums = [code.vector(0, self.convolution.encoding.accumulator)] * (
                height * panel.vectors
            )
            for run in code.range(0, runs, carry=sums):
                start = origin + run * self._piece_pitch
                starts = [start + row * self._tile_pitch for row in range(height)]
                multiply(sums, starts, run, depth // runs)
            yield first, sums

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
        is_float = not self.convolution.encoding.is_integer
        poison = [code.vector(0.0)]  # zero times a value is NaN just when the value is not finite
        for offset, mask in code.vectors(
            0, channels, poison, whole=self.panels.channels % code.lanes == 0
        ):
            shift = (bias + panel.channel + offset).load(code.lanes)
            sink = task.sink.at(row * frame.out_columns + column, panel.channel + offset)
            staging = self._staging(task)
            for y, values in self.transform.emit_backward(
                code, planes + offset, self.panels.broadest, staging, rows, poison
            ):
                if is_float:
                    poison[0] = code.fma(sum(values[1:], values[0]), 0.0, poison[0])
                first = y * down.spacing * frame.out_columns
                sink.at(first + across.start(1)).spaced(across.spacing).prefetch(width)
                sink.at(first).spaced(across.spacing).put_tile(
                    [value + shift for value in values], width, mask, columns
                )
        with code.when((poison[0] != poison[0]).any()):
            task.alarm.write(1)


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

"""How the algorithms in tiled.py cut a map's tiles into blocks, and lay a block out in scratch.

Scratch holds one tile between the two passes of a transform, the meter's partial sums, a block of
transformed tiles as [plane, tile, piece, channel], one panel's products as [tile, plane, channel],
the meter's sums for each tile, and the numbers of the block's pixels that are in doubt. A depthwise
layer shares nothing between channels, so it takes one vector of one tile all the way through.

If the product rewrites its rows, one tile's planes are staged before the block until then.

In a volume, a block is the same few tiles of several slices. Its transformed tiles include those of
the further slices that its windows reach, so each slice of the window reads them at another offset.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from convopt.algorithms.convolution import Convolution
from convopt.algorithms.pieces import Pieces
from convopt.algorithms.rewriting_loops import RewrittenPlanes
from convopt.algorithms.tile_grid import TileAxis
from convopt.algorithms.tile_meter import MeterLayout
from convopt.algorithms.transform import Transform
from convopt.codegen.values import (
    Index,
    ceil_div,
    least,
    most,
    round_up,
)
from convopt.kernels.dot_formats import values_per_word
from convopt.kernels.kernel import FLOAT_BYTES
from convopt.kernels.panels import Panels
from convopt.kernels.task import Task
from convopt.kernels.window import Axis, Span
from convopt.kernels.work import miss_rate

_LARGEST_BLOCK_BYTES = 8 << 20
_MOST_TILES = 57
_WRITE_PENALTY = 3  # the cost of a scattered write beyond L2, relative to a sequential read
_FEWEST_SLICE_TILES = 2  # per slice of a volume's block; neighbours share a third of their inputs
_HALO_TILES = 4  # the room, in tiles, for each extra input slice that a block's windows reach


class BlockEntry(NamedTuple):
    number: Index  # its index in the block
    task: Task  # the 2-D task for its slice
    tile: Index
    first_pixel: Index  # the index of the first pixel of its output slice


@dataclass(frozen=True)
class TileBlock:
    """Some tiles of some slices. A 2-D map is one slice."""

    task: Task
    through: Axis
    slices: Span
    tiles: Span

    @property
    def size(self) -> Index:
        return self.slices.size * self.tiles.size

    @property
    def tap_step(self) -> Index:
        """The distance, in the block's tiles, from one slice of a window to the next."""
        return self.through.dilation * self.tiles.size

    def inputs(self) -> Iterator[BlockEntry]:
        """Loop over the tiles to transform."""
        return self._each(self.slices.size + self.through.reach - 1, None)

    def outputs(self, carry: list[Any] | None = None) -> Iterator[BlockEntry]:
        return self._each(self.slices.size, carry)

    def _each(self, slices: Index, carry: list[Any] | None) -> Iterator[BlockEntry]:
        task, code = self.task, self.task.code
        for index in code.range(0, slices, carry=carry):
            own, result = task, self.slices.begin + index
            if task.frame.of_slice is not None:
                own = task.on_slices(result * self.through.stride - task.frame.pad_top, result)
            for tile in code.range(*self.tiles, carry=carry):
                number = tile - self.tiles.begin + index * self.tiles.size
                yield BlockEntry(number, own, tile, result * task.frame.out_columns)


@dataclass(frozen=True)
class TileBlocks:
    convolution: Convolution
    transform: Transform
    pieces: Pieces
    grid: tuple[TileAxis, ...]
    panels: Panels
    is_by_channel: bool
    meter: MeterLayout | None
    rewritten: RewrittenPlanes | None

    @cached_property
    def block(self) -> int:
        """The most tiles transformed at once: whatever moves the fewest bytes beyond L2."""
        if self.is_by_channel:
            return 1
        target, height = self.panels.target, self.panels.tile_rows(self.panels.vectors)
        best = min(range(height, _MOST_TILES, height), key=self.spilled_bytes)
        room = target.scratch_room(_LARGEST_BLOCK_BYTES) // FLOAT_BYTES - self._fixed_size
        room -= self._halo * self._tile_size
        return max(1, min(best, room // (self._tile_size + self.transform.planes * self._lanes)))

    def even_block(self, tiles: Index) -> Index:
        """A block size that spreads `tiles` evenly, as each block costs a pass over the weights."""
        size = ceil_div(tiles, ceil_div(tiles, self.block))
        return least(round_up(size, self.panels.tile_rows(self.panels.vectors)), self.block)

    def volume_block(self, slices: Index, tiles: Index) -> tuple[Index, Index]:
        """(slices, tiles per slice) of a block. Deeper blocks transform fewer slices twice."""
        halo = self.convolution.window.through.reach - 1
        deepest = most(self.block // (least(tiles, _FEWEST_SLICE_TILES) if halo else tiles), 1)
        depth = ceil_div(slices, ceil_div(slices, deepest))
        widest = least(self.block // depth, (self.block + self._halo) // (depth + halo))
        return depth, ceil_div(tiles, ceil_div(tiles, widest))

    def spilled_bytes(self, block: int) -> float:
        """Bytes moved beyond L2 per tile. A block reads all weights; each panel reads the block."""
        l2_bytes, weights = self.panels.target.l2_bytes, self.panels.size * FLOAT_BYTES
        sharing = values_per_word(self.panels.dot_format)
        inputs = self.transform.planes * self._tile_pitch * FLOAT_BYTES // sharing
        scratch = block * (inputs + self._product_pitch * FLOAT_BYTES)
        passes = _WRITE_PENALTY + self.panels.count
        return (
            miss_rate(weights + scratch, l2_bytes) * weights / block
            + miss_rate(scratch + min(weights, scratch), l2_bytes) * inputs * passes
        )

    @property
    def scratch_size(self) -> int:
        inputs = self.transform.planes * self._plane_pitch
        checks = (self.block + self._halo) * self._check_size
        return self._fixed_size + inputs + self.block * self._product_pitch + checks

    @property
    def _halo(self) -> int:
        """The room, in tiles, for the extra input slices that a volume's windows reach."""
        return (self.convolution.window.through.reach - 1) * _HALO_TILES

    @property
    def _fixed_size(self) -> int:
        """The words of scratch that come before the block."""
        partials = self.meter.partials if self.meter else 0
        return self.transform.staged * self._lanes + partials + self._waiting_size

    @property
    def _waiting_size(self) -> int:
        return self.transform.planes * self._row_size if self.rewritten else 0

    @property
    def _check_size(self) -> int:
        """Words per tile for the check: its sums, and a 64-bit index for each output pixel."""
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
        return self.rewritten.pitch if self.rewritten else self._row_size

    @property
    def _row_size(self) -> int:
        used = (len(self.pieces) - 1) * self._piece_pitch + round_up(self._piece_pitch, self._lanes)
        return int(round_up(used, self._lanes) | self._lanes)

    @property
    def _plane_pitch(self) -> int:
        size = (self.block + self._halo) * self._tile_pitch
        return int(round_up(size, self._lanes) | self._lanes)

    @cached_property
    def _product_pitch(self) -> int:
        return self.transform.planes * self.panels.broadest | self._lanes

    def _tiles(self, task: Task) -> Span:
        return task.cut_of(Span(*map(self.grid[0].count, task.rows)).scaled(self._across(task)))

    def _blocks(self, task: Task) -> Iterator[TileBlock]:
        if task.frame.of_slice is None:
            slices, tiles = Span(0, 1), self._tiles(task)
            depth, size = 1, self.even_block(tiles.size)
        else:
            slices, tiles = task.rows, self._tiles(task.on_slices(0, 0))
            depth, size = self.volume_block(slices.size, tiles.size)
        for first in task.code.range(*slices, depth):
            some = Span(first, least(first + depth, slices.end))
            for start in task.code.range(*tiles, size):
                own = Span(start, least(start + size, tiles.end))
                yield TileBlock(task, self.convolution.window.through, some, own)

    def _across(self, task: Task) -> Index:
        """Tiles in a row of the map."""
        return self.grid[1].count(task.frame.out_columns)

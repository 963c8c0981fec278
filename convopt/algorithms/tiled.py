"""The skeleton of convolution in a transform domain, which Winograd, the FFT and the NTT share.

Cut the input into overlapping tiles, transform each, take one matrix product for each plane
(frequency) of the transform, transform back, add the bias, and apply the epilogue.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from convopt.algorithms.algorithm import Convolution
from convopt.algorithms.pieces import Pieces
from convopt.algorithms.product import Product
from convopt.algorithms.tile_grid import TileAxis
from convopt.algorithms.tiled_loops import TiledLoops
from convopt.algorithms.transform import Transform
from convopt.arithmetic.primitives import Array, ArrayMath
from convopt.codegen.values import ceil_div
from convopt.kernels.kernel import FLOAT_BYTES, Alarm, Parameters
from convopt.kernels.packing import Packing, Shorts, values_a_lane
from convopt.kernels.panels import Panels
from convopt.kernels.slab import Slab
from convopt.kernels.task import Task
from convopt.kernels.window import Frame, Window
from convopt.kernels.work import Work
from convopt.targets import Target

_MOST_WEIGHTS = 1 << 28  # once transformed


@dataclass(frozen=True)
class Tiled(Product):
    loop_nests = 3

    @property
    @abstractmethod
    def transform(self) -> Transform: ...

    @classmethod
    def refusal(cls, convolution: Convolution) -> str | None:
        if cls(convolution).depth * convolution.out_channels > _MOST_WEIGHTS:
            return (
                f"its transformed weights would take over {_MOST_WEIGHTS * FLOAT_BYTES >> 30} GiB"
            )
        return None

    @cached_property
    def pieces(self) -> Pieces:
        pairs = zip(self.window.axes, self.spacing, strict=True)
        axes = (replace(axis, dilation=axis.dilation // spacing) for axis, spacing in pairs)
        return Pieces(Window(*axes), self.transform.taps)

    @property
    def spacing(self) -> tuple[int, ...]:
        """Of the pixels of a tile. What this leaves of the dilation becomes zero weights."""
        return 1, 1

    @cached_property
    def grid(self) -> tuple[TileAxis, ...]:
        return tuple(map(TileAxis, self.transform.outputs, self.spacing))

    @property
    def alarm(self) -> Alarm:
        return Alarm(0) if self.encoding.is_integer else Alarm.NOT_FINITE

    @property
    def operand_bits(self) -> int:
        return 16 if self.encoding.is_integer else 32  # a transform widens the range

    @property
    def input_passes(self) -> int:
        return len(self.pieces)

    @property
    def row_multiple(self) -> int:
        return self.grid[0].period

    @cached_property
    def planes(self) -> int:
        return self.transform.planes

    @cached_property
    def depth(self) -> int:
        return self.planes * len(self.pieces) * self.convolution.group_inputs

    @property
    def run(self) -> int:
        pieces = len(self.pieces) if self.convolution.groups == 1 else 1
        return pieces * self.convolution.group_inputs

    def packing(self, target: Target) -> Packing | None:
        is_dot = self.encoding.is_integer and not self.convolution.is_depthwise
        return Shorts() if is_dot and target.architecture != "accelerator" else None

    def panels(self, target: Target) -> Panels:
        if self.convolution.is_depthwise:  # lanes are channels, and each panel is one vector
            return Panels(1, self.out_channels, self.depth, target, widest=1)
        return super().panels(target)

    def scratch_bytes(self, target: Target) -> int:
        return self._loops(target).scratch_size * FLOAT_BYTES

    def work(self, frame: Frame, rows: int, parts: int, target: Target) -> Work:
        transform = self.transform
        tiles = prod(map(TileAxis.count, self.grid, (rows, frame.out_columns)))
        inputs = len(self.pieces) * target.padded(self.in_channels)
        outputs = target.padded(self.out_channels)
        if self.convolution.is_depthwise:
            multiplies = tiles * self.depth * self.out_channels
            products = Work(
                multiplies, idle_multiplies=2 * tiles * self.depth * outputs - multiplies
            )
        else:
            size, inputs = self._loops(target).even_block(tiles), inputs * parts
            blocks = ceil_div(tiles, size)
            products = self.product_work(size, parts, target) * (blocks - 1)
            products += self.product_work(tiles - (blocks - 1) * size, parts, target)
            products += Work(
                shared_bytes=self.refetched_bytes(blocks, target),
                awaited_bytes=self.spilled_bytes(tiles, min(tiles, size), target),
            )
        adds, multiplies = (
            tiles * (inputs * transform.forward_cost + outputs * transform.backward_cost)
        ).tolist()
        moved = (
            tiles
            * 2
            * transform.planes
            * (inputs * self.storage_bits(target) / 8 + outputs * FLOAT_BYTES)
        )
        return products + Work(
            transform_adds=adds, transform_multiplies=multiplies, cache_bytes=moved
        )

    def storage_bits(self, target: Target) -> int:
        """Of a transformed input."""
        packing = self.packing(target)
        return 32 // values_a_lane(packing)

    def prepare(self, parameters: Parameters) -> Any:
        return Parameters(self.plane_matrices(self.transform, parameters.weights), parameters.bias)

    def plane_matrices(self, transform: Transform, weights: Array) -> Array:
        """[groups, (plane, piece, in channel), out channel]."""
        planes = transform.kernel(self.pieces.split(weights))
        grouped = planes.reshape(
            transform.planes, -1, self.convolution.groups, self.convolution.group_outputs
        )
        return grouped.reshape(-1, *grouped.shape[2:]).swapaxes(0, 1)

    def compute(self, math: ArrayMath, slab: Slab, prepared: Any) -> Array:
        outputs = self.through_domain(math, self._tiles(slab), prepared)
        rows, columns = (
            starts + axis.spacing * np.arange(axis.outputs)[:, None]
            for starts, axis in zip(self._starts(slab), self.grid, strict=True)
        )
        pixels = np.empty((rows.max() + 1, columns.max() + 1, outputs.shape[-1]), outputs.dtype)
        pixels[_crossed(rows, columns)] = outputs
        return np.asarray(pixels[: slab.rows.size, : slab.frame.out_columns] + prepared.bias)

    def through_domain(self, math: ArrayMath, tiles: Array, prepared: Any) -> Array:
        """[row, column, tile row, tile column, (group, piece, channel)] to the outputs' tiles."""
        transform, groups = self.transform, self.convolution.groups
        planes = transform.forward(math, tiles)
        rows = planes.reshape(transform.planes, -1, groups, self.depth // transform.planes)
        weights = prepared.weights.reshape(groups, transform.planes, rows.shape[-1], -1)
        products = self.matmul(math, rows.transpose(2, 0, 1, 3), weights, 0).transpose(1, 2, 0, 3)
        return transform.backward(math, products.reshape(*planes.shape[:3], -1))

    def _starts(self, slab: Slab) -> list[Array]:
        """Along each axis, the first output of each tile."""
        pairs = zip(self.grid, (slab.rows.size, slab.frame.out_columns), strict=True)
        return [axis.start(np.arange(axis.count(extent))) for axis, extent in pairs]

    def _tiles(self, slab: Slab) -> Array:
        axes, starts = self.pieces.window.axes, self._starts(slab)
        # For each axis, [piece, input of a tile]: its place from the corner of the first window.
        places = [
            offsets[:, None] + np.arange(inputs) * axis.stride
            for offsets, inputs, axis in zip(
                np.transpose(self.pieces.offsets), self.transform.inputs, axes, strict=True
            )
        ]
        rows, columns = (
            own[..., None] * spacing + first * axis.stride
            for own, spacing, first, axis in zip(places, self.spacing, starts, axes, strict=True)
        )
        padded = slab.padded(self.window, rows.max() + 1, columns.max() + 1)
        pieces = [padded[_crossed(*piece)] for piece in zip(rows, columns, strict=True)]
        for tiles, own in zip(pieces, places[0], strict=True):
            # Rows that meet only zero weights would change the rounding, and a strip may lack them.
            tiles[own >= axes[0].inputs_for(self.transform.outputs[0])] = 0
        shape = pieces[0].shape[:4]
        grouped = [tiles.reshape(*shape, self.convolution.groups, -1) for tiles in pieces]
        return np.stack(grouped, axis=-2).reshape(*shape, -1)

    def emit(self, task: Task) -> None:
        self._loops(task.code.target).emit(task, *self.unpack(task))

    def _loops(self, target: Target) -> TiledLoops:
        return TiledLoops(
            self.convolution, self.transform, self.pieces, self.grid, self.panels(target)
        )


def _crossed(rows: Array, columns: Array) -> tuple[Array, Array]:
    """Each is [place in a tile, tile]. They index [row, column, tile row, tile column]."""
    return rows[:, None, :, None], columns[:, None]

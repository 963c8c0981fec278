"""The skeleton of convolution in a transform domain, which Winograd, the FFT and the NTT share.

Cut the input into overlapping tiles, transform each, take one matrix product for each plane
(frequency) of the transform, transform back, add the bias, and apply the epilogue. On floats, the
pixels that `TileCheck` doubts are then repaired: computed again as plain sums, from a second copy
of the weights.

A volume is transformed a slice at a time. The window's slices then act as more input channels, and
each transformed slice serves every output that reads it.

A depthwise layer takes each channel through by itself, so it never has a whole pixel to check. It
repairs only those channels of a tile whose products are not finite or could overflow.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from math import gcd, prod
from typing import Any

import numpy as np

from convopt.algorithms.algorithm import Algorithm
from convopt.algorithms.convolution import Convolution
from convopt.algorithms.depthwise import Depthwise
from convopt.algorithms.direct import Direct
from convopt.algorithms.matrix_algorithm import Blocks, MatrixAlgorithm
from convopt.algorithms.pieces import Pieces
from convopt.algorithms.product import Rewriting
from convopt.algorithms.rewriting_loops import RewrittenPlanes
from convopt.algorithms.tile_check import Gains, TileCheck
from convopt.algorithms.tile_grid import TileAxis
from convopt.algorithms.tile_meter import MeterLayout
from convopt.algorithms.tiled_loops import LARGEST_PRODUCT, TiledLoops
from convopt.algorithms.transform import Transform
from convopt.arithmetic.primitives import Array, ArrayMath
from convopt.codegen.values import ceil_div
from convopt.kernels.dot_formats import DotFormat, Shorts, values_per_word
from convopt.kernels.kernel import FLOAT_BYTES, Parameters
from convopt.kernels.panels import Panels
from convopt.kernels.slab import Slab
from convopt.kernels.summation import Summation
from convopt.kernels.task import Task
from convopt.kernels.window import Axis, Frame, Window
from convopt.kernels.work import Work
from convopt.targets import Target

_MOST_WEIGHTS = 1 << 28  # the most transformed weights that a layer may have
_MOST_SLICES = 17
_REPAIRED = {1: 1.0, 2: 0.5}  # the fraction of a volume's pixels repaired, by output channel count
_REPAIRED_TAPS = 7  # With gaps in the weights, repairs take as long as this many taps would.
_LONGEST_CHUNK = 64  # terms; short, since the inverse transform magnifies a sum's rounding error


@dataclass(frozen=True, eq=False)
class _Repairable(Parameters):
    plain: Any  # the parameters as prepared by the `repair` algorithm
    gains: Gains | None


@dataclass(frozen=True)
class Tiled(MatrixAlgorithm):
    loop_nests, sums_plainly = 3, False

    @property
    @abstractmethod
    def transform(self) -> Transform: ...

    @classmethod
    def refusal(cls, convolution: Convolution) -> str | None:
        through = convolution.window.through
        if convolution.window.middle and cls(convolution).is_by_channel:
            return "needs a 1-D or 2-D window on a depthwise layer"
        if through.taps > 1 and (through.stride > 1 or through.reach > _MOST_SLICES):
            return f"needs a stride of 1 from slice to slice, over at most {_MOST_SLICES} slices"
        if cls(convolution).depth * convolution.out_channels > _MOST_WEIGHTS:
            return (
                f"its transformed weights would take over {_MOST_WEIGHTS * FLOAT_BYTES >> 30} GiB"
            )
        return None

    def product_refusal(self) -> str | None:
        is_split = isinstance(self.product, Rewriting) and self.pieces.slices > 1
        return "needs a window of one slice, since it scales whole rows" if is_split else None

    @cached_property
    def pieces(self) -> Pieces:
        return Pieces(self.tile_window, self.transform.taps, self.window.through.taps)

    @cached_property
    def tile_window(self) -> Window:
        """The window as it lies on the pixels of a tile, which are a dilation apart."""
        pairs = zip(self.window.of_slice.axes, self.spacing, strict=True)
        return Window(*(Axis(axis.taps, axis.stride * own // axis.tap_step) for axis, own in pairs))

    @property
    def spacing(self) -> tuple[int, ...]:
        """The distance between a tile's outputs: the least at which they share a dilated grid."""
        return tuple(
            axis.tap_step // gcd(axis.stride, axis.tap_step) for axis in self.window.of_slice.axes
        )

    @cached_property
    def grid(self) -> tuple[TileAxis, ...]:
        return tuple(map(TileAxis, self.transform.outputs, self.spacing))

    @property
    def is_by_channel(self) -> bool:
        """Whether the lanes are channels that share nothing, and each panel is one vector."""
        return self.convolution.is_depthwise and self.convolution.groups > 1

    @cached_property
    def live(self) -> Array | None:
        """A [plane, piece] mask that is 0 where weights are always zero, or None to skip none."""
        return None

    @cached_property
    def repair(self) -> Algorithm | None:
        if self.encoding.is_integer:
            return None
        return (Depthwise if self.is_by_channel else Direct)(self.convolution)

    @cached_property
    def check(self) -> TileCheck | None:
        if not self.repair or self.is_by_channel:
            return None
        is_relaxed = self.is_lossy and not self.product.keeps_tile_check
        summation = self.summation if is_relaxed else self._dense_summation
        return TileCheck(self.convolution, self.transform, len(self.pieces), summation, is_relaxed)

    @property
    def _dense_summation(self) -> Summation:
        terms = self.depth // self.planes
        if self.is_by_channel:
            return Summation.whole(terms)
        return Summation.of(terms, [self.run], _LONGEST_CHUNK)

    @property
    def operand_bits(self) -> int:
        return 16 if self.encoding.is_integer else super().operand_bits  # Transforms widen bytes.

    @property
    def input_passes(self) -> int:
        return len(self.pieces)

    @property
    def row_multiple(self) -> int:
        return 1 if self.window.middle else self.grid[0].period

    @cached_property
    def planes(self) -> int:
        return self.transform.planes

    @cached_property
    def depth(self) -> int:
        return self.planes * self.pieces.slices * len(self.pieces) * self.convolution.group_inputs

    @cached_property
    def plane_layer(self) -> Convolution:
        if not isinstance(self.product, Rewriting):
            return self.convolution
        return Convolution(self.depth // self.planes, self.out_channels)

    @property
    def run(self) -> int:
        pieces = len(self.pieces) if self.convolution.groups == 1 and self.live is None else 1
        return pieces * self.convolution.group_inputs

    @classmethod
    def integer_dot_format(cls, convolution: Convolution) -> DotFormat | None:
        return Shorts() if convolution.integers and not cls(convolution).is_by_channel else None

    def panels(self, target: Target) -> Panels:
        if self.is_by_channel:
            return Panels(1, self.out_channels, self.depth, target, widest=1)
        return super().panels(target)

    def channel_units(self, target: Target) -> int:
        """A thread repairs its share of the panels, so those must hold the same channels."""
        own = self.panels(target)
        if isinstance(self.repair, Direct) and self.repair.panels(target).width != own.width:
            return 1
        return super().channel_units(target)

    def packed_bytes(self, target: Target) -> int:
        gains = MeterLayout(self.check, target).packed_size if self.check else 0
        words = super().packed_bytes(target) // FLOAT_BYTES + gains
        return words * self.product.word_bits(self.convolution) // 8

    def reserve_bytes(self, target: Target) -> int:
        return self.repair.packed_bytes(target) if self.repair else 0

    def scratch_bytes(self, target: Target) -> int:
        return self._loops(target).scratch_size * FLOAT_BYTES

    @property
    def row_values(self) -> int:
        return self.depth // self.pieces.slices

    def pixel_units(self, frame: Frame, rows: int) -> int:
        """The number of tiles. For a volume, those of one slice: threads cut all slices alike."""
        own = frame.of_slice
        sizes = (own.out_rows, own.out_columns) if own else (rows, frame.out_columns)
        return int(prod(map(TileAxis.count, self.grid, sizes)))

    def blocks(self, frame: Frame, rows: int, target: Target) -> Blocks:
        return self._blocks(frame, rows, target)[0]

    def _blocks(self, frame: Frame, rows: int, target: Target) -> tuple[Blocks, int]:
        """The blocks, and how many tiles of the input they transform."""
        tiles = self.pixel_units(frame, rows)
        if frame.of_slice is None:
            size = 1 if self.is_by_channel else self._loops(target).even_block(tiles)
            return Blocks(tiles, size), tiles
        slices, each = self._loops(target).volume_block(rows, tiles)
        halos = ceil_div(rows, slices) * (self.window.through.reach - 1)
        return Blocks(rows * tiles, slices * each), (rows + halos) * tiles

    def work(self, frame: Frame, rows: int, parts: int, target: Target) -> Work:
        transform, (blocks, transformed) = self.transform, self._blocks(frame, rows, target)
        tiles = blocks.rows
        inputs = len(self.pieces) * target.padded(self.in_channels) * transformed / tiles
        outputs = target.padded(self.out_channels)
        if self.is_by_channel:
            multiplies = tiles * self.depth * self.out_channels
            products = Work(
                multiplies, idle_multiplies=2 * tiles * self.depth * outputs - multiplies
            )
        else:
            products, inputs = self.gathered_work(blocks, parts, target), inputs * parts
            if self.live is not None:
                # Their weights are still fetched, so skipping them saves about half their time.
                skipped = products.multiplies * (1 - self.live.mean())
                products += Work(-skipped, idle_multiplies=skipped / 2)
        is_halved = self.encoding.is_integer and self._loops(target).transforms_shorts
        forward = transform.forward_cost / (2 if is_halved else 1)
        adds, multiplies = (tiles * (inputs * forward + outputs * transform.backward_cost)).tolist()
        if self.check:
            products += Work(adds=tiles * MeterLayout(self.check, target).operations(inputs, parts))
        if self.repair and (share := self._repaired_share):
            products += self.repair.work(frame, rows, parts, target) * share
        input_bits = self.product.word_bits(self.convolution) / values_per_word(
            self.product.dot_format
        )
        moved = tiles * 2 * transform.planes * (inputs * input_bits / 8 + outputs * FLOAT_BYTES)
        return products + Work(
            transform_adds=adds, transform_multiplies=multiplies, cache_bytes=moved
        )

    @property
    def _repaired_share(self) -> float:
        """The estimated fraction of pixels that are repaired, on random input.

        It is large only for a volume whose weights give `TileCheck` a low floor.

        With few output channels, each input has some tap whose weights are all small. With gaps,
        the floor is that of the phase which has the fewest taps.
        """
        if self.pieces.slices == 1:
            return 0
        share = _REPAIRED.get(self.convolution.group_outputs // self.convolution.phases, 0)
        return min(1, share + self.convolution.has_gaps * _REPAIRED_TAPS / self.window.taps)

    def prepare(self, parameters: Parameters) -> Any:
        matrices = self.plane_matrices(self.transform, parameters.weights)
        plain = self.repair.prepare(parameters) if self.repair else None
        gains = None
        if self.check:
            gains = self.check.gains(
                self.pieces.split(parameters.weights), parameters.bias, matrices
            )
        return _Repairable(self.product.rounded(matrices), parameters.bias, plain, gains)

    def pack(self, parameters: Parameters, target: Target) -> list[Array]:
        prepared = self.prepare(parameters)
        arrays = self.pack_prepared(prepared, target)
        if self.check:
            arrays += MeterLayout(self.check, target).pack(prepared.gains)
        if isinstance(self.repair, Direct):
            return arrays + self.repair.pack_prepared(prepared.plain, target)
        return arrays + (self.repair.pack(parameters, target) if self.repair else [])

    def plane_matrices(self, transform: Transform, weights: Array) -> Array:
        """[groups, (plane, slice, piece, in channel), out channel]."""
        planes = transform.kernel(self.pieces.split(weights))
        grouped = planes.reshape(
            transform.planes, -1, self.convolution.groups, self.convolution.group_outputs
        )
        return grouped.reshape(-1, *grouped.shape[2:]).swapaxes(0, 1)

    def compute(self, math: ArrayMath, slab: Slab, prepared: Any) -> Array:
        sums, verdicts = [], []
        for slices in slab.slices_read(self.window):
            outputs, in_doubt = self.through_domain(math, self._tiles(slices), prepared)
            sums.append(self._untiled(outputs, slices[0]))
            verdicts += [] if in_doubt is None else [self._untiled(in_doubt, slices[0])]
        shape = slab.rows.size, slab.frame.out_columns
        pixels: Array = np.reshape(sums, (*shape, -1)) + prepared.bias
        if not np.any(verdicts):
            return pixels
        doubts = np.reshape(verdicts, (*shape, *verdicts[0].shape[2:]))
        if isinstance(self.repair, Direct):
            pixels[doubts] = self.repair.sum_windows(math, slab, prepared.plain, doubts)
        elif self.repair:
            pixels[doubts] = self.repair.compute(math, slab, prepared.plain)[doubts]
        return pixels

    def through_domain(
        self, math: ArrayMath, tiles: Array, prepared: Any
    ) -> tuple[Array, Array | None]:
        """The outputs' tiles, and which of their pixels, or of their values, are in doubt.

        `tiles` are [row, column, tile row, tile column, (group, slice, piece, channel)].
        """
        transform, groups = self.transform, self.convolution.groups
        planes = transform.forward(math, tiles)
        rows = planes.reshape(transform.planes, -1, groups, self.depth // transform.planes)
        rows = rows.transpose(2, 0, 1, 3)
        weights = prepared.weights.reshape(groups, transform.planes, rows.shape[-1], -1)
        sums = self.summed(math, lambda chunk: rows[..., chunk.begin : chunk.end], weights, 0)
        products = sums.transpose(1, 2, 0, 3).reshape(*planes.shape[:3], -1)
        outputs = transform.backward(math, products)
        if self.check:
            return outputs, self.check.doubts(math, tiles, planes, prepared.gains)
        if self.repair:
            is_finite = (np.abs(products) < LARGEST_PRODUCT).all(0)
            return outputs, np.broadcast_to(~is_finite, outputs.shape)
        return outputs, None

    def _untiled(self, tiles: Array, slab: Slab) -> Array:
        """[row, column, tile row, tile column, ...] as the slab's [row, column, ...]."""
        rows, columns = (
            starts + axis.spacing * np.arange(axis.outputs)[:, None]
            for starts, axis in zip(self._starts(slab), self.grid, strict=True)
        )
        pixels = np.empty((rows.max() + 1, columns.max() + 1, *tiles.shape[4:]), tiles.dtype)
        pixels[_crossed(rows, columns)] = tiles
        return pixels[: slab.rows.size, : slab.frame.out_columns]

    def _starts(self, slab: Slab) -> list[Array]:
        """Along each axis, the first output of each tile."""
        pairs = zip(self.grid, (slab.rows.size, slab.frame.out_columns), strict=True)
        return [axis.start(np.arange(axis.count(extent))) for axis, extent in pairs]

    def _tiles(self, slabs: Sequence[Slab]) -> Array:
        """Cut tiles from the input slices that one output slice reads."""
        axes, starts = self.pieces.window.axes, self._starts(slabs[0])
        # For each axis, [piece, input of a tile]: its place from the corner of the first window.
        places = [
            offsets[:, None] + np.arange(inputs) * axis.stride
            for offsets, inputs, axis in zip(
                np.transpose(self.pieces.offsets), self.transform.inputs, axes, strict=True
            )
        ]
        rows, columns = (
            own[..., None] * axis.tap_step + first * axis.stride
            for own, first, axis in zip(places, starts, self.window.of_slice.axes, strict=True)
        )
        sizes = rows.max() + 1, columns.max() + 1
        slices = [slab.padded(self.window.of_slice, sizes) for slab in slabs]
        crossings = list(map(_crossed, rows, columns))
        pieces = [each[crossing] for each in slices for crossing in crossings]
        for tiles, own in zip(pieces, cycle(places[0])):
            # Rows that meet only zero weights would change the rounding, and a strip may lack them.
            tiles[own >= axes[0].inputs_for(self.transform.outputs[0])] = 0
        shape = pieces[0].shape[:4]
        grouped = [tiles.reshape(*shape, self.convolution.groups, -1) for tiles in pieces]
        return np.stack(grouped, axis=-2).reshape(*shape, -1)

    def emit(self, task: Task) -> None:
        target = task.code.target
        gains = task.weights + super().packed_bytes(target) // FLOAT_BYTES
        reserve = task.weights + self.packed_bytes(target) // FLOAT_BYTES
        self._loops(target).emit(task, *self.unpack(task), gains, reserve)

    def _loops(self, target: Target) -> TiledLoops:
        meter = MeterLayout(self.check, target) if self.check else None
        parts = self.transform, self.pieces, self.grid, self.panels(target)
        rewritten = None
        if isinstance(self.product, Rewriting):
            rewritten = RewrittenPlanes(self.product, self.plane_layer, self.bias_size(target))
        return TiledLoops(
            self.convolution, *parts, self.is_by_channel, meter, rewritten, self.repair, self.live
        )


def _crossed(rows: Array, columns: Array) -> tuple[Array, Array]:
    """Broadcast two [place in tile, tile] indices to [row, column, tile row, tile column]."""
    return rows[:, None, :, None], columns[:, None]

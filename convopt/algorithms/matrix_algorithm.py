"""What the algorithms that multiply by panels of weights have in common."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple

import numpy as np

from convopt.algorithms.algorithm import Algorithm
from convopt.algorithms.convolution import Convolution
from convopt.algorithms.product import Rewriting
from convopt.arithmetic.bit_true import BitTrueMath
from convopt.arithmetic.primitives import Array, ArrayMath, Lanes
from convopt.codegen.values import Pointer, ceil_div
from convopt.kernels.allocation import zero_padded
from convopt.kernels.dot_formats import values_per_word
from convopt.kernels.gaps import is_weight
from convopt.kernels.kernel import FLOAT_BYTES, Parameters
from convopt.kernels.panels import Panels
from convopt.kernels.slab import Slab
from convopt.kernels.summation import Summation
from convopt.kernels.task import Task
from convopt.kernels.window import Frame, Span
from convopt.kernels.work import Work, miss_rate
from convopt.targets import Target


class Blocks(NamedTuple):
    """The rows of a matrix product, divided into blocks of `size` rows."""

    rows: int
    size: int

    @property
    def number(self) -> int:
        return int(ceil_div(self.rows, self.size))

    @property
    def last(self) -> int:
        return self.rows - (self.number - 1) * self.size


@dataclass(frozen=True)
class MatrixAlgorithm(Algorithm):
    """The packed parameters are the bias, the product's table if it has one, and the panels."""

    @property
    def depth(self) -> int:
        """The number of rows (k) in one group's weight matrix."""
        return self.convolution.depth

    @property
    def planes(self) -> int:
        """The number of independent products that share `depth`: one for each transform plane."""
        return 1

    @property
    def plane_layer(self) -> Convolution:
        """The layer that its product sees in each plane."""
        return self.convolution

    @property
    def run(self) -> int:
        """The number of consecutive k whose activations are contiguous in memory."""
        return self.depth

    @property
    def row_values(self) -> int:
        """The number of activations that a block holds for each of its rows."""
        return self.depth

    @property
    def _is_flat(self) -> bool:
        """Whether output pixel n reads input pixel n, and nothing else."""
        return self.convolution.is_pointwise and not self.window.is_strided

    @property
    def summation(self) -> Summation:
        """How the products of one plane are summed."""
        return self.product.summation(self._dense_summation)

    @property
    def _dense_summation(self) -> Summation:
        inputs = self.convolution.group_inputs
        if self.convolution.has_gaps:
            return Summation.in_periods(self.depth, inputs)
        return Summation.of(self.depth, (self.window.columns.taps * inputs, inputs))

    def panels(self, target: Target) -> Panels:
        convolution, dot_format = self.convolution, self.product.dot_format
        depth = self.depth // self.run * ceil_div(self.run, values_per_word(dot_format))
        is_chunked = self.summation.is_chunked and not self.encoding.is_integer
        usual = Panels(
            convolution.groups,
            convolution.group_outputs,
            depth,
            target,
            dot_format=dot_format,
            summation=self.summation if is_chunked else None,
            has_gaps=self._skips_gaps,
        )
        if self.planes == 1 or not isinstance(self.product, Rewriting):
            return self.product.panels(usual)
        plane = self.product.panels(replace(usual, depth=depth // self.planes))
        return replace(plane, depth=plane.depth * self.planes)

    @property
    def _skips_gaps(self) -> bool:
        return self.convolution.has_gaps and self.sums_plainly

    def pixel_units(self, frame: Frame, rows: int) -> int:
        return int(rows * frame.out_columns)

    def channel_units(self, target: Target) -> int:
        panels = self.panels(target)
        return panels.groups * panels.count

    def packed_bytes(self, target: Target) -> int:
        return (self._panels_offset(target) + self.panels(target).size) * FLOAT_BYTES

    def block_rows(
        self, target: Target, row_bytes: int, multiple: int, near_bytes: int, limit: float = inf
    ) -> int:
        """How many rows to take at a time, so that they stay in cache while each panel passes.

        Weights that stay in L2 are cheap to pass over again, so the rows then take only
        `near_bytes`. They take at most `limit` bytes, unless one `multiple` of them needs more.
        """
        weights_stay = self.packed_bytes(target) <= target.l2_bytes // 4
        room = int(min(near_bytes if weights_stay else target.l2_bytes // 2, limit))
        return max(1, room // (row_bytes * multiple)) * multiple

    def blocks(self, frame: Frame, rows: int, target: Target) -> Blocks:
        """How the matrix rows for `rows` rows of the output map are divided into blocks."""
        pixels = rows * frame.out_columns
        return Blocks(pixels, max(1, pixels))

    def product_work(self, rows: int, parts: int, target: Target) -> Work:
        multiplies = rows * self.depth * self.out_channels
        panels = self.panels(target)
        usual = Work(
            multiplies,
            panels.slots(rows, self.planes) - multiplies,
            reread_bytes=panels.reread_bytes(rows, self.planes),
        )
        return self.product.work(usual, self.plane_layer, rows * self.planes, parts, target)

    def refetched_bytes(self, blocks: Blocks, target: Target) -> int:
        """Weights too large for L2 are fetched again for each block."""
        weight_bytes = self.packed_bytes(target)
        return (blocks.number - 1) * weight_bytes * (weight_bytes > target.l2_bytes * 2 // 3)

    def gathered_work(self, blocks: Blocks, parts: int, target: Target) -> Work:
        """The work of multiplying gathered blocks, including rows that the panels evict from L2."""
        panels = self.panels(target)
        row_bytes = self.row_values * FLOAT_BYTES / values_per_word(panels.dot_format)
        held = (
            min(blocks.rows, blocks.size) * row_bytes
            + 2 * panels.depth * panels.width * FLOAT_BYTES
        )
        reread = blocks.rows * row_bytes * panels.groups * panels.count
        return (
            self.product_work(blocks.size, parts, target) * (blocks.number - 1)
            + self.product_work(blocks.last, parts, target)
            + Work(
                shared_bytes=self.refetched_bytes(blocks, target),
                awaited_bytes=reread * miss_rate(held, target.l2_bytes),
            )
        )

    def prepare(self, parameters: Parameters) -> Any:
        matrices = self.convolution.matrices(parameters.weights)
        return Parameters(self.product.rounded(matrices), parameters.bias)

    def compute(self, math: ArrayMath, slab: Slab, prepared: Any) -> Array:
        sums = self.sum_windows(math, slab, prepared)
        return sums.reshape(slab.rows.size, slab.frame.out_columns, -1)

    def sum_windows(
        self, math: ArrayMath, slab: Slab, prepared: Parameters, pixels: Any = ...
    ) -> Array:
        """The sums as [pixel, out channel]. `pixels` is a mask that selects outputs of the slab."""
        groups, inputs = self.convolution.groups, self.convolution.group_inputs
        taps = [tap.reshape(*tap.shape[:2], groups, inputs) for tap in slab.taps(self.window)]

        def columns(chunk: Span) -> Array:
            parts = [
                taps[tap][..., max(0, chunk.begin - tap * inputs) : chunk.end - tap * inputs][
                    pixels
                ]
                for tap in range(chunk.begin // inputs, ceil_div(chunk.end, inputs))
            ]
            joined = np.concatenate(parts, -1) if len(parts) > 1 else parts[0]
            return np.asarray(joined.reshape(-1, groups, chunk.size).swapaxes(0, 1))

        sums = self.summed(math, columns, prepared.weights, prepared.bias.reshape(groups, 1, -1))
        return sums.swapaxes(0, 1).reshape(-1, self.out_channels)

    def summed(
        self, math: ArrayMath, columns: Callable[[Span], Array], weights: Array, start: Lanes
    ) -> Array:
        """start + rows @ weights, in chunks. `columns` gives a chunk's columns of the rows."""
        if isinstance(self.product, Rewriting) and isinstance(math, BitTrueMath):
            # BLAS has no such product, so only the bit-true mode computes it this way.
            (rows,) = columns(Span(0, self.depth))
            bias = np.squeeze(start)
            return self.product.bit_true(math, self.plane_layer, rows, weights[0], bias)[None]

        def add_up(chunk: Span, start: Lanes) -> Array:
            own = weights[..., chunk.begin : chunk.end, :]
            sums = self.product.matmul(math, self.convolution, columns(chunk), own, start)
            if self._skips_gaps:
                return np.where(is_weight(math, own[..., :1, :]), sums, 0)
            return sums

        return self.summation.total(start, add_up)

    def pack(self, parameters: Parameters, target: Target) -> list[Array]:
        return self.pack_prepared(self.prepare(parameters), target)

    def pack_prepared(self, prepared: Parameters, target: Target) -> list[Array]:
        panels, bias, matrices = self.panels(target), prepared.bias, prepared.weights
        if dot_format := self.product.dot_format:
            bias, matrices = (
                dot_format.bias(bias, matrices, target),
                dot_format.words(matrices, self.run),
            )
        if panels.groups < len(matrices):  # one-channel groups, side by side in the lanes
            matrices = matrices.T
        head = zero_padded(bias, self.bias_size(target))
        if isinstance(self.product, Rewriting):
            planes = np.split(matrices[0], self.planes)
            packed = (self.product.packed(self.plane_layer, plane) for plane in planes)
            tables, parts = zip(*packed, strict=True)
            matrix = np.concatenate(parts) if self.planes > 1 else parts[0]
            return [head, *tables, *panels.pack(matrix[None])]
        return [head, *panels.pack(matrices)]

    def unpack(self, task: Task) -> tuple[Pointer, Pointer]:
        """The addresses of the bias and of the panels."""
        return task.weights, task.weights + self._panels_offset(task.code.target)

    def _panels_offset(self, target: Target) -> int:
        product = self.product
        table = product.table_size(self.plane_layer) if isinstance(product, Rewriting) else 0
        return self.bias_size(target) + table * self.planes

    def bias_size(self, target: Target) -> int:
        # A group's last vector may start anywhere, and is loaded whole.
        return target.padded(self.out_channels) + target.lanes

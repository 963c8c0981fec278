"""What the algorithms that multiply by panels of weights have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from convopt.algorithms.algorithm import Algorithm
from convopt.arithmetic.primitives import Array, ArrayMath, Lanes
from convopt.codegen.values import Pointer, ceil_div
from convopt.kernels.gaps import is_weight
from convopt.kernels.kernel import FLOAT_BYTES, Parameters
from convopt.kernels.packing import values_a_lane
from convopt.kernels.panels import Panels
from convopt.kernels.slab import Slab
from convopt.kernels.summation import Summation
from convopt.kernels.task import Task
from convopt.kernels.window import Frame, Span
from convopt.kernels.work import Work, missed
from convopt.targets import Target


@dataclass(frozen=True)
class Product(Algorithm):
    """Packed, its parameters are the bias and then the panels."""

    @property
    def depth(self) -> int:
        """Rows of one group's weight matrix."""
        return self.window.taps * self.convolution.group_inputs

    @property
    def planes(self) -> int:
        """Equal runs of those rows, each a product of its own."""
        return 1

    @property
    def run(self) -> int:
        """Rows of that matrix whose activations lie side by side."""
        return self.depth

    @property
    def _is_flat(self) -> bool:
        """Output pixel n reads input pixel n, and nothing else."""
        return self.convolution.is_pointwise and not self.window.is_strided

    @property
    def summation(self) -> Summation:
        """How the products of one plane are summed."""
        inputs = self.convolution.group_inputs
        if self.convolution.has_gaps:
            return Summation.in_periods(self.depth, inputs)
        return Summation.of(self.depth, (self.window.columns.taps * inputs, inputs))

    def panels(self, target: Target) -> Panels:
        convolution, packing = self.convolution, self.packing(target)
        depth = self.depth // self.run * ceil_div(self.run, values_a_lane(packing))
        is_chunked = self.summation.is_chunked and not self.encoding.is_integer
        return Panels(
            convolution.groups,
            convolution.group_outputs,
            depth,
            target,
            packing=packing,
            summation=self.summation if is_chunked else None,
            has_gaps=self._skips_gaps,
        )

    @property
    def _skips_gaps(self) -> bool:
        return self.convolution.has_gaps and self.sums_plainly

    def channel_units(self, target: Target) -> int:
        panels = self.panels(target)
        return panels.groups * panels.count

    def packed_bytes(self, target: Target) -> int:
        return (self._bias_size(target) + self.panels(target).size) * FLOAT_BYTES

    def work(self, frame: Frame, rows: int, parts: int, target: Target) -> Work:
        return self.product_work(rows * frame.out_columns, parts, target)

    def product_work(self, rows: int, parts: int, target: Target) -> Work:
        multiplies = rows * self.depth * self.out_channels
        panels = self.panels(target)
        return Work(
            multiplies,
            panels.slots(rows, self.planes) - multiplies,
            reread_bytes=panels.reread_bytes(rows, self.planes),
        )

    def refetched_bytes(self, passes: int, target: Target) -> int:
        return (
            (passes - 1)
            * self.packed_bytes(target)
            * (self.packed_bytes(target) > target.l2_bytes * 2 // 3)
        )

    def spilled_bytes(self, rows: int, block: int, target: Target) -> float:
        """Of rows that are gathered in blocks: what weights push out of L2 from panel to panel."""
        panels = self.panels(target)
        row_bytes = self.depth * FLOAT_BYTES / values_a_lane(panels.packing)
        held = block * row_bytes + 2 * panels.depth * panels.width * FLOAT_BYTES
        share = missed(held, target.l2_bytes) * (target.architecture != "accelerator")
        return rows * row_bytes * panels.groups * panels.count * share

    def prepare(self, parameters: Parameters) -> Any:
        return Parameters(self.convolution.matrices(parameters.weights), parameters.bias)

    def compute(self, math: ArrayMath, slab: Slab, prepared: Any) -> Array:
        sums = self.sum_windows(math, slab, prepared)
        return sums.reshape(slab.rows.size, slab.frame.out_columns, -1)

    def sum_windows(
        self, math: ArrayMath, slab: Slab, prepared: Parameters, pixels: Any = ...
    ) -> Array:
        """[pixels, out channels], for the pixels that a mask of the slab's outputs picks."""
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

        def add_up(chunk: Span, start: Lanes) -> Array:
            own = weights[..., chunk.begin : chunk.end, :]
            sums = self.matmul(math, columns(chunk), own, start)
            if self._skips_gaps:
                return np.where(is_weight(math, own[..., :1, :]), sums, 0)
            return sums

        return self.summation.total(start, add_up)

    def matmul(self, math: ArrayMath, rows: Array, weights: Array, start: Lanes) -> Array:
        """Where a variant brings in its precision."""
        return math.matmul(rows, weights, start)

    def pack(self, parameters: Parameters, target: Target) -> list[Array]:
        return self.pack_prepared(self.prepare(parameters), target)

    def pack_prepared(self, prepared: Parameters, target: Target) -> list[Array]:
        panels, bias, matrices = self.panels(target), prepared.bias, prepared.weights
        if packing := self.packing(target):
            bias, matrices = packing.bias(bias, matrices, target), packing.words(matrices, self.run)
        if panels.groups < len(matrices):  # one-channel groups, side by side in the lanes
            matrices = matrices.T
        spare = self._bias_size(target) - self.out_channels
        return [np.pad(bias, (0, spare)), *panels.pack(matrices)]

    def unpack(self, task: Task) -> tuple[Pointer, Pointer]:
        """The addresses of the bias and of the panels."""
        return task.weights, task.weights + self._bias_size(task.code.target)

    def _bias_size(self, target: Target) -> int:
        # A group's last vector may start anywhere, and is loaded whole.
        return target.padded(self.out_channels) + target.lanes

"""What the algorithms that multiply by panels of weights have in common."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from convopt.algorithms.algorithm import Algorithm
from convopt.arithmetic.primitives import Array, ArrayMath, Lanes
from convopt.codegen.values import Pointer, ceil_div
from convopt.kernels.kernel import FLOAT_BYTES, Parameters
from convopt.kernels.packing import values_a_lane
from convopt.kernels.panels import Panels
from convopt.kernels.task import Task
from convopt.kernels.window import Frame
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

    def panels(self, target: Target) -> Panels:
        convolution, packing = self.convolution, self.packing(target)
        depth = self.depth // self.run * ceil_div(self.run, values_a_lane(packing))
        return Panels(convolution.groups, convolution.group_outputs, depth, target, packing=packing)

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

    def multiply(self, math: ArrayMath, rows: Array, matrices: Array, start: Array) -> Array:
        """start + [rows, groups, k] @ [groups, k, channels], as [rows, out channels]."""
        groups = self.convolution.groups
        start = start.reshape(len(start), groups, -1).swapaxes(0, 1)
        sums = self.matmul(math, rows.swapaxes(0, 1), matrices, start)
        return sums.swapaxes(0, 1).reshape(len(rows), -1)

    def matmul(self, math: ArrayMath, rows: Array, weights: Array, start: Lanes) -> Array:
        """Where a variant brings in its precision."""
        return math.matmul(rows, weights, start)

    def operands(self, parameters: Parameters, target: Target) -> Parameters:
        """The bias and the matrices, as the micro-kernel takes them."""
        prepared = self.prepare(parameters)
        bias, matrices = prepared.bias, prepared.weights
        if packing := self.packing(target):
            bias, matrices = packing.bias(bias, matrices, target), packing.words(matrices, self.run)
        return Parameters(matrices, bias)

    def pack(self, parameters: Parameters, target: Target) -> list[Array]:
        panels, operands = self.panels(target), self.operands(parameters, target)
        matrices = operands.weights
        if panels.groups < len(matrices):  # one-channel groups, side by side in the lanes
            matrices = matrices.T
        spare = self._bias_size(target) - self.out_channels
        return [np.pad(operands.bias, (0, spare)), *panels.pack(matrices)]

    def unpack(self, task: Task) -> tuple[Pointer, Pointer]:
        """The addresses of the bias and of the panels."""
        return task.weights, task.weights + self._bias_size(task.code.target)

    def _bias_size(self, target: Target) -> int:
        # A group's last vector may start anywhere, and is loaded whole.
        return target.padded(self.out_channels) + target.lanes

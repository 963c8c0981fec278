"""What the algorithms that multiply by panels of weights have in common."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from convopt.algorithms.algorithm import Algorithm
from convopt.arithmetic.primitives import Array, ArrayMath
from convopt.codegen.values import Pointer, ceil_div
from convopt.kernels.kernel import FLOAT_BYTES, Parameters
from convopt.kernels.micro_kernel import Panels
from convopt.kernels.task import Task
from convopt.kernels.window import Frame
from convopt.kernels.work import Work
from convopt.targets import Target


@dataclass(frozen=True)
class Product(Algorithm):
    """Packed, its parameters are the bias and then the panels."""

    @property
    def depth(self) -> int:
        """Rows of one group's weight matrix."""
        return self.window.taps * self.convolution.group_inputs

    @property
    def run(self) -> int:
        """Rows of that matrix whose activations lie side by side."""
        return self.depth

    def in_bytes(self, target: Target) -> bool:
        """Whether the target's dot product takes four rows at once."""
        integers = self.convolution.integers
        return target.has_dot and integers is not None and integers.has_byte_weights

    def panels(self, target: Target) -> Panels:
        in_bytes = self.in_bytes(target)
        depth = self.depth // self.run * ceil_div(self.run, 4) if in_bytes else self.depth
        return Panels(
            self.convolution.groups,
            self.convolution.group_outputs,
            depth,
            target,
            in_bytes=in_bytes,
        )

    def channel_units(self, target: Target) -> int:
        panels = self.panels(target)
        return panels.groups * panels.count

    def packed_bytes(self, target: Target) -> int:
        return (self._bias_size(target) + self.panels(target).size) * FLOAT_BYTES

    def work(self, frame: Frame, rows: int, parts: int, target: Target) -> Work:
        return self.product_work(rows * frame.out_columns, target)

    def product_work(self, rows: int, target: Target, planes: int = 1) -> Work:
        multiplies = rows * self.depth * self.out_channels
        panels = self.panels(target)
        return Work(
            multiplies,
            panels.slots(rows, planes) - multiplies,
            reread_bytes=panels.reread_bytes(rows, planes),
        )

    def refetched_bytes(self, passes: int, target: Target) -> int:
        return (
            (passes - 1)
            * self.packed_bytes(target)
            * (self.packed_bytes(target) > target.l2_bytes * 2 // 3)
        )

    def prepare(self, parameters: Parameters) -> Any:
        return Parameters(self.convolution.matrices(parameters.weights), parameters.bias)

    def multiply(self, math: ArrayMath, rows: Array, matrices: Array, start: Array) -> Array:
        """start + [rows, groups, k] @ [groups, k, channels], as [rows, out channels]."""
        groups = self.convolution.groups
        start = start.reshape(len(start), groups, -1).swapaxes(0, 1)
        return (
            math.matmul(rows.swapaxes(0, 1), matrices, start).swapaxes(0, 1).reshape(len(rows), -1)
        )

    def pack(self, parameters: Parameters, target: Target) -> list[Array]:
        prepared = self.prepare(parameters)
        if self.in_bytes(target):
            prepared = self._as_bytes(prepared)
        bias = np.pad(prepared.bias, (0, self._bias_size(target) - self.out_channels))
        panels, matrices = self.panels(target), prepared.weights
        if panels.groups < len(matrices):  # one-channel groups, side by side in the lanes
            matrices = matrices.T
        return [bias, *panels.pack(matrices)]

    def _as_bytes(self, prepared: Parameters) -> Parameters:
        groups, _, channels = prepared.weights.shape
        runs = prepared.weights.astype(np.int8).reshape(groups, -1, self.run, channels)
        fours = np.pad(runs, ((0, 0), (0, 0), (0, -self.run % 4), (0, 0))).reshape(
            groups, -1, 4, channels
        )
        zero = self.encoding.zero - int(np.iinfo(self.encoding.dtype).min)
        bias = prepared.bias - zero * prepared.weights.sum(1, np.int64).ravel()
        return Parameters(fours.swapaxes(2, 3).copy().view(np.int32)[..., 0], bias.astype(np.int32))

    def unpack(self, task: Task) -> tuple[Pointer, Pointer]:
        """The addresses of the bias and of the panels."""
        return task.weights, task.weights + self._bias_size(task.code.target)

    def _bias_size(self, target: Target) -> int:
        # A group's last vector may start anywhere, and is loaded whole.
        return target.padded(self.out_channels) + target.lanes

"""The skeleton of convolution in a transform domain.

Cut the input into overlapping tiles, transform each, take one matrix product for each plane
(frequency) of the transform, transform back, add the bias, and apply the epilogue.
"""

from abc import abstractmethod
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from convopt.algorithms.product import Product
from convopt.algorithms.transform import Transform
from convopt.arithmetic.primitives import Array, ArrayMath
from convopt.codegen.values import F32, Flag, Index, Pointer, Vector, ceil_div, least, round_up
from convopt.kernels.kernel import FLOAT_BYTES, Parameters
from convopt.kernels.micro_kernel import Panel
from convopt.kernels.slab import Slab
from convopt.kernels.task import Task
from convopt.kernels.window import Frame, Span
from convopt.kernels.work import Work
from convopt.targets import Target


@dataclass(frozen=True)
class Tiled(Product):
    spreads_nan = True

    @property
    @abstractmethod
    def transform(self) -> Transform: ...

    @property
    def row_multiple(self) -> int:
        return self.transform.outputs[0]

    @property
    def depth(self) -> int:
        return self.transform.planes * self.convolution.group_inputs

    def scratch_bytes(self, target: Target) -> int:
        tile = self._tile_pitch(target) + self._product_pitch(self.panels(target).width, target)
        return (self._block(target) * tile + self.transform.staged * target.lanes) * FLOAT_BYTES

    def work(self, frame: Frame, rows: int, parts: int, target: Target) -> Work:
        transform = self.transform
        tiles = prod(map(ceil_div, (rows, frame.out_columns), transform.outputs))
        blocks = ceil_div(tiles, self._block(target))
        inputs, outputs = parts * target.padded(self.in_channels), target.padded(self.out_channels)
        refetched = (blocks - 1) * (self.packed_bytes(target) > target.l2_bytes // 2)
        return self.product_work(ceil_div(tiles, blocks), target) * blocks + Work(
            transform_adds=tiles
            * (inputs * transform.forward_cost + outputs * transform.backward_cost),
            cache_bytes=tiles * 2 * transform.planes * (inputs + outputs) * FLOAT_BYTES,
            weight_bytes=refetched * self.packed_bytes(target),
        )

    def prepare(self, parameters: Parameters) -> Parameters:
        weights = self.transform.kernel(parameters.weights)
        return Parameters(self.convolution.matrices(weights), parameters.bias)

    # The NumPy form

    def compute(self, math: ArrayMath, slab: Slab, prepared: Parameters) -> Array:
        transform, groups = self.transform, self.convolution.groups
        (height, width), (step_down, step_across) = transform.inputs, transform.outputs
        down, across = (
            ceil_div(slab.rows.size, step_down),
            ceil_div(slab.frame.out_columns, step_across),
        )
        padded = slab.padded(
            self.window, (down - 1) * step_down + height, (across - 1) * step_across + width
        )
        tiles = sliding_window_view(padded, (height, width), (0, 1))[::step_down, ::step_across]

        planes = transform.forward(math, tiles.transpose(3, 4, 0, 1, 2))
        rows = planes.reshape(transform.planes, down * across, groups, -1).transpose(2, 0, 1, 3)
        weights = prepared.weights.reshape(groups, transform.planes, rows.shape[-1], -1)
        products = math.matmul(rows, weights, 0).transpose(1, 2, 0, 3)
        outputs = transform.backward(math, products.reshape(transform.planes, down, across, -1))

        pixels = outputs.transpose(2, 0, 3, 1, 4).reshape(
            down * step_down, across * step_across, -1
        )
        return np.asarray(pixels[: slab.rows.size, : slab.frame.out_columns] + prepared.bias)

    # The native form. Scratch holds one tile between the two passes of a transform, then a block's
    # inputs as [tile, plane, channel], then one panel's products in the same order.

    def emit(self, task: Task) -> None:
        code, target, transform = task.code, task.code.target, self.transform
        bias, weights = self.unpack(task)
        inputs = task.scratch.to(F32) + transform.staged * code.lanes
        products = inputs + self._block(target) * self._tile_pitch(target)
        across = ceil_div(task.frame.out_columns, transform.outputs[1])
        tile_rows = Span(
            task.rows.begin // self.row_multiple, ceil_div(task.rows.end, self.row_multiple)
        )
        tiles = tile_rows.scaled(across)
        # Blocks of even size, since each costs a pass over all the weights.
        panels = self.panels(target)
        size = ceil_div(tiles.size, ceil_div(tiles.size + 1, self._block(target) + 1))
        size = least(round_up(size, panels.tallest(panels.vectors)), self._block(target))

        def corner(tile: Index) -> tuple[Index, Index]:
            return tile // across * transform.outputs[0], tile % across * transform.outputs[1]

        for start in code.range(*tiles, size):
            count = least(size, tiles.end - start)
            for tile in code.range(0, count):
                self._emit_forward(
                    task, *corner(start + tile), inputs + tile * self._tile_pitch(target)
                )
            for panel in panels.each(code, weights, task.share):
                self._emit_products(panel, inputs, products, count)
                for tile in code.range(0, count):
                    planes = products + tile * self._product_pitch(panel.width, target)
                    self._emit_backward(task, *corner(start + tile), planes, panel, bias)

    def _emit_forward(self, task: Task, row: Index, column: Index, planes: Pointer) -> None:
        code, frame, staging = task.code, task.frame, task.scratch.to(F32)
        zeros = code.table(np.zeros(code.lanes, np.float32))
        top, left = row - frame.pad_top, column - frame.pad_left
        # A strip holds only the rows that real outputs read.
        bottom = self.input_rows(task.rows, frame).end
        pitch = self._plane_pitch(code.target)
        for channel, mask in code.vectors(0, self.in_channels):

            def read_row(
                y: Index, channel: Index = channel, mask: Flag | None = mask
            ) -> list[Vector]:
                first = task.source.at((top + y) * frame.in_columns + left, channel)
                columns = (top + y).within(bottom).select(frame.in_columns, 0)
                return [
                    (left + x)
                    .within(columns)
                    .select(first + x * task.source.pitch, zeros)
                    .load(code.lanes, mask)
                    for x in range(self.transform.inputs[1])
                ]

            self.transform.emit_forward(code, read_row, staging, planes + channel, pitch)

    def _emit_products(
        self, panel: Panel, inputs: Pointer, products: Pointer, tiles: Index
    ) -> None:
        code, target, depth = panel.code, panel.code.target, self.convolution.group_inputs
        product_pitch = self._product_pitch(panel.width, target)
        for plane in code.range(0, self.transform.planes):
            for first, height, multiply in panel.slice(plane * depth, depth).tiles(Span(0, tiles)):
                origin = inputs + first * self._tile_pitch(target) + panel.group * depth
                origin += plane * self._plane_pitch(target)
                sums = [code.vector(0.0)] * (height * panel.vectors)
                multiply(
                    sums,
                    [origin + row * self._tile_pitch(target) for row in range(height)],
                    0,
                    depth,
                )
                output = products + first * product_pitch + plane * panel.width
                for index, total in enumerate(sums):
                    row, vector = divmod(index, panel.vectors)
                    (output + (row * product_pitch + vector * code.lanes)).store(total)

    def _emit_backward(
        self, task: Task, row: Index, column: Index, planes: Pointer, panel: Panel, bias: Pointer
    ) -> None:
        code, frame, (height, width) = task.code, task.frame, self.transform.outputs
        rows, columns = least(task.rows.end - row, height), least(frame.out_columns - column, width)
        outputs = self.convolution.group_outputs
        channels = least((panel.group + 1) * outputs - panel.channel, panel.width)
        poison = [code.vector(0.0)]  # zero times a value is NaN just when the value is not finite
        for offset, mask in code.vectors(0, channels, poison, whole=outputs % code.lanes == 0):
            offsets = (bias + panel.channel + offset).load(code.lanes)
            sink = task.sink.at(row * frame.out_columns + column, panel.channel + offset)
            staging = task.scratch.to(F32)
            for y, values in self.transform.emit_backward(
                code, planes + offset, panel.width, staging, rows, poison
            ):
                poison[0] = code.fma(sum(values[1:], values[0]), 0.0, poison[0])
                biased = [value + offsets for value in values]
                sink.at(y * frame.out_columns).put_tile(biased, width, mask, columns)
        with code.when((poison[0] != poison[0]).any()):
            task.alarm.write(1)

    def _block(self, target: Target) -> int:
        """The most tiles transformed at once. Weights that stay in L2 need no large block."""
        if self.packed_bytes(target) <= target.l2_bytes * 2 // 3:
            return 24 if self.packed_bytes(target) <= target.l2_bytes // 3 else 12
        return 30 if self.packed_bytes(target) <= 4 * target.l2_bytes else 54

    # An odd number of vectors between planes, and between tiles, spreads them over the cache.

    def _plane_pitch(self, target: Target) -> int:
        return target.padded(self.in_channels) | target.lanes

    def _tile_pitch(self, target: Target) -> int:
        return self.transform.planes * self._plane_pitch(target) | target.lanes

    def _product_pitch(self, width: int, target: Target) -> int:
        return self.transform.planes * width | target.lanes

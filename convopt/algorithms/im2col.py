"""im2col: copy the windows of a block of pixels into rows, and multiply them as one matrix.

It pays when there are few input channels, so that direct convolution would spend its time finding
taps. It sums in the same order as direct convolution.
"""

from dataclasses import dataclass

from convopt.algorithms.product import Product
from convopt.codegen.values import Index, Pointer, ceil_div, least
from convopt.kernels.kernel import FLOAT_BYTES
from convopt.kernels.packing import values_a_lane
from convopt.kernels.task import Task
from convopt.kernels.window import Frame, Span
from convopt.kernels.work import Work
from convopt.targets import Target

_TILE_MULTIPLE = 24  # the usual heights of a register tile divide it


@dataclass(frozen=True)
class Im2col(Product):
    name = "im2col"
    loop_nests = 2

    @property
    def input_passes(self) -> int:
        return 1

    def scratch_bytes(self, target: Target) -> int:
        return (self._block(target) * self._patch + target.lanes) * FLOAT_BYTES

    def work(self, frame: Frame, rows: int, parts: int, target: Target) -> Work:
        pixels: int = rows * frame.out_columns
        runs = self._patch // self._run
        copied = pixels * parts * runs * (target.padded(self._run) + 2 * target.lanes)
        blocks: int = ceil_div(pixels, self._block(target))
        full = self.product_work(self._block(target), parts, target) * (blocks - 1)
        last = self.product_work(pixels - (blocks - 1) * self._block(target), parts, target)
        return (
            full
            + last
            + Work(
                cache_bytes=copied * FLOAT_BYTES,
                shared_bytes=self.refetched_bytes(blocks, target),
                awaited_bytes=self.spilled_bytes(pixels, min(pixels, self._block(target)), target),
            )
        )

    def emit(self, task: Task) -> None:
        code, pixels, packing = task.code, task.pixels, self.packing(task.code.target)
        patches = task.scratch.to(packing.element if packing else self.encoding.element)
        bias, weights = self.unpack(task)
        size = self._block(code.target)
        for start in code.range(*pixels, size):
            block = Span(start, least(start + size, pixels.end))
            (self._gather_pixels if self._is_flat else self._gather)(task, block, patches)
            for panel in self.panels(code.target).each(code, weights, task.share):
                for first, height, multiply in panel.tiles(block):
                    origin = patches + (first - start) * self._patch + panel.group * self.depth
                    rows = [origin + row * self._patch for row in range(height)]
                    sums = multiply.start(panel.load(bias + panel.channel) * height)
                    multiply(sums, rows, 0, self.depth, self.encoding)
                    sink = task.sink.at(first, panel.channel)
                    sink.put_tile(multiply.finish(sums), height, panel.mask)

    @property
    def _patch(self) -> int:
        """Values in one pixel's windows, group after group."""
        return self.depth * self.convolution.groups

    @property
    def _run(self) -> int:
        """Values of a window that lie side by side in a map with no gaps between pixels."""
        across = self.window.columns
        joined = self.convolution.groups == 1 and across.dilation == 1
        return self.convolution.group_inputs * (across.taps if joined else 1)

    def _block(self, target: Target) -> int:
        weights_stay = self.packed_bytes(target) <= target.l2_bytes // 4
        room = target.l1_bytes // 2 if weights_stay else target.l2_bytes // 2
        packing = self.packing(target)
        patch_bytes = self._patch * FLOAT_BYTES // values_a_lane(packing)
        wanted = max(1, room // (patch_bytes * _TILE_MULTIPLE)) * _TILE_MULTIPLE
        spare = (
            target.scratch_room((wanted * self._patch + target.lanes) * FLOAT_BYTES) // FLOAT_BYTES
            - target.lanes
        )
        return max(1, spare // self._patch)

    def _gather_pixels(self, task: Task, block: Span, patches: Pointer) -> None:
        for pixel in task.code.range(*block):
            patch = patches + (pixel - block.begin) * self._patch
            self._copy(task, task.source.at(pixel), patch, self._patch)

    def _gather(self, task: Task, block: Span, patches: Pointer) -> None:
        code, frame, (down, across) = task.code, task.frame, self.window.axes
        zeros = self.encoding.padding(code, self.convolution.group_inputs)
        # Away from the border, a window's rows can be copied whole.
        by_rows = self._run == across.taps * task.source.pitch and down.taps <= 16
        for row in code.range(
            block.begin // frame.out_columns, ceil_div(block.end, frame.out_columns)
        ):
            first = row * frame.out_columns
            columns = Span(
                block.begin - least(block.begin, first), least(block.end - first, frame.out_columns)
            )
            top = row * down.stride - frame.pad_top
            rows_inside = (top >= 0) & (top + down.reach <= frame.in_rows)
            for column in code.range(*columns):
                left = column * across.stride - frame.pad_left
                patch = patches + (first + column - block.begin) * self._patch
                inside = rows_inside & (left >= 0) & (left + across.reach <= frame.in_columns)
                if by_rows:
                    with code.when(inside):
                        for y in range(down.taps):
                            start = task.source.at(
                                (top + y * down.dilation) * frame.in_columns + left
                            )
                            self._copy(task, start, patch + y * self._run, self._run)
                with code.when(~inside if by_rows else True):
                    self._gather_taps(task, top, left, patch, zeros)

    def _gather_taps(
        self, task: Task, top: Index, left: Index, patch: Pointer, zeros: Pointer
    ) -> None:
        code, frame, (down, across) = task.code, task.frame, self.window.axes
        inputs = self.convolution.group_inputs
        for group in code.range(0, self.convolution.groups):
            for tap_row in code.range(0, down.taps):
                for tap_column in code.range(0, across.taps):
                    y, x = top + tap_row * down.dilation, left + tap_column * across.dilation
                    inside = y.within(frame.in_rows) & x.within(frame.in_columns)
                    pixel = task.source.at(y * frame.in_columns + x, group * inputs)
                    offset = group * self.depth + (tap_row * across.taps + tap_column) * inputs
                    self._copy(task, inside.select(pixel, zeros), patch + offset, inputs)

    def _copy(self, task: Task, source: Pointer, destination: Pointer, count: int) -> None:
        """The last store is a whole vector: what it overwrites is filled next, or is spare."""
        code, packing = task.code, self.packing(task.code.target)
        for at, mask in code.whole_vectors_first(0, count):
            values = (source + at).load(code.lanes, mask)
            (destination + at).store(packing.narrow(code, values) if packing else values)

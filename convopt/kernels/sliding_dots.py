"""The loop nest of a depthwise layer on bytes.

The bytes under up to four taps of one window column are interleaved into a 32-bit word for each
channel, so that one dot-product instruction applies all four taps.
"""

from abc import abstractmethod
from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import NamedTuple

from convopt.codegen.code import Code
from convopt.codegen.dots import interleave_to_words
from convopt.codegen.values import Flag, Index, Pointer, Vector, ceil_div, least, round_up
from convopt.kernels.dot_formats import DotFormat
from convopt.kernels.sliding import Patch, Sliding
from convopt.kernels.task import Task
from convopt.kernels.window import Span
from convopt.targets import Target


class _Channels(NamedTuple):
    """One or two consecutive vectors of channels, starting at `channel`."""

    channel: Index
    vectors: int
    mask: Flag | None


class SlidingDots(Sliding):
    @property
    @abstractmethod
    def dot_format(self) -> DotFormat | None:
        """The dot-product format, or None to take one tap at a time as `Sliding` does."""

    def vectors_at_once(self, target: Target) -> int:
        """With VBMI's byte permutes, one load serves two vectors of channels."""
        can_pair = self.dot_format and target.has("avx512vbmi") and target.registers >= 32
        return 2 if can_pair and self.in_channels >= 2 * target.lanes else 1

    def channel_units(self, target: Target) -> int:
        return int(ceil_div(self.out_channels, self.vectors_at_once(target) * target.lanes))

    def _channel_block(self, target: Target) -> int:
        step = self.vectors_at_once(target) * target.lanes
        return int(round_up(super()._channel_block(target), step))

    def emit(self, task: Task) -> None:
        if not self.dot_format:
            super().emit(task)
            return
        code, frame, block = task.code, task.frame, self._channel_block(task.code.target)
        step = self.vectors_at_once(code.target) * code.lanes
        mine = task.share(self.channel_units(code.target)).scaled(step)
        end = least(mine.end, self.in_channels)
        for start in code.range(mine.begin, end, block):
            for place, width in self._slice_tiles(task):
                corner = self.window.corner(place, frame)
                pixels = self._pixels(task, Patch(corner[0], corner[1], width, 0, None))
                sink = task.sink.at(frame.output_pixel(place))
                for run in self._runs(code, Span(start, least(start + block, end))):
                    totals = self._sums(task, pixels, width, run)
                    self._prefetch(task, corner, width, run.channel)
                    sink.at(0, run.channel).put_tile(totals, width, run.mask)

    def _runs(self, code: Code, some: Span) -> Iterator[_Channels]:
        """Loop over the channels in pairs of vectors, if the target allows, and then singly."""
        channels, pair, begin = self.in_channels, 2 * code.lanes, some.begin
        if self.vectors_at_once(code.target) > 1:
            begin = some.end - some.size % pair
            yield from (
                _Channels(channel, 2, None) for channel in code.range(some.begin, begin, pair)
            )
            if channels % pair == 0:
                return
        for channel, mask in code.vectors(begin, some.end, whole=channels % code.lanes == 0):
            yield _Channels(channel, 1, mask)

    def _pixels(self, task: Task, patch: Patch) -> dict[int, list[Pointer]]:
        """For each input column of a tile, the address of its pixel in each window row."""
        frame, (down, across) = task.frame, self.window.axes
        # The bias corrects for the zero point on every tap, so rows of padding cannot be skipped.
        size = (across.inputs_for(patch.outputs) - 1) * task.source.pitch + self.in_channels
        padding, rows = self.encoding.padding(task.code, size), []
        for y in (patch.top + tap * down.dilation for tap in range(down.taps)):
            first = task.source.at(y * frame.in_columns + patch.left)
            rows.append(y.within(frame.in_rows).select(first, padding))
        return {
            offset: [self.address(task, patch, row, offset, padding) for row in rows]
            for offset in range(across.inputs_for(patch.outputs))
        }

    def _sums(
        self,
        task: Task,
        pixels: dict[int, list[Pointer]],
        width: int,
        run: _Channels,
    ) -> list[Vector]:
        """The sums of `width` outputs, ordered by output and then by vector of channels."""
        code, lanes, (down, across) = task.code, task.code.lanes, self.window.axes
        (channel, vectors, mask), dot_format = run, self.dot_format
        assert dot_format is not None
        row_groups = ceil_div(down.taps, 4)
        size = 1 + row_groups * across.taps  # a bias, and then the words of weights
        parameters = task.weights + channel * size

        @cache
        def parameter(vector: int, index: int) -> Vector:
            address: Pointer = parameters + (vector * size + index) * lanes
            return address.load(lanes)

        @cache
        def words(row_group: int, offset: int) -> list[Vector]:
            rows = pixels[offset][4 * row_group : 4 * row_group + 4]
            stored = [(row + channel).load(vectors * lanes, mask) for row in rows]
            return [
                dot_format.activations(code, each) for each in interleave_to_words(stored, lanes)
            ]

        totals = [parameter(vector, 0) for vector in range(vectors)] * width
        for row_group, index, tap in product(range(row_groups), range(width), range(across.taps)):
            for vector, x in enumerate(
                words(row_group, index * across.stride + tap * across.dilation)
            ):
                at, weights = (
                    index * vectors + vector,
                    parameter(vector, 1 + tap * row_groups + row_group),
                )
                totals[at] = dot_format.add(code, totals[at], x, weights)
        return totals

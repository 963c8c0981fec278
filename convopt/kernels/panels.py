"""How a layer's output channels divide into the micro-kernel's panels, and what that costs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from convopt.arithmetic.primitives import Array
from convopt.codegen.code import Code, tile_sizes
from convopt.codegen.values import (
    Index,
    Pointer,
    ceil_div,
    least,
    most,
    round_up,
)
from convopt.kernels.allocation import zero_padded
from convopt.kernels.dot_formats import DotFormat
from convopt.kernels.micro_kernel import Panel
from convopt.kernels.summation import Summation
from convopt.kernels.task import FeatureMap
from convopt.kernels.window import Span
from convopt.kernels.work import miss_rate
from convopt.targets import Target

_PAIRED_SHARE = 0.76  # the paired loop's time over the plain loop's; 2/3 would be ideal
# The time, in vector multiply-adds, to start and end a tile, and to store one of its vectors.
_TILE_SLOTS, _STORE_SLOTS = 16, 2
_SUMS_TO_HIDE_LATENCY = 8  # two FMA pipes, each with a latency of four cycles
_DEEPEST_UNPREFETCHED = 40  # k; prefetching a panel this small costs more than it saves


@dataclass(frozen=True)
class Panels:
    """How the output channels of each group divide into panels."""

    groups: int
    channels: int  # of one group
    depth: int
    target: Target
    widest: int = 8  # vectors
    dot_format: DotFormat | None = None  # with one, `depth` counts words
    is_paired: bool = False  # for `in_pairs`, which holds two k of weights at once
    summation: Summation | None = None  # None where each sum is one chunk
    has_gaps: bool = False

    @cached_property
    def vectors(self) -> int:
        """A full panel's width in vectors. A divisor of the total avoids code for a remainder."""
        total = ceil_div(self.channels, self.target.lanes)
        widths: tuple[int, ...] = (4, 3, 5) if self.target.registers >= 32 else (2, 3)
        if self.is_paired and self.target.registers >= 32:  # Taller tiles read less from L2.
            widths = (3,) if total >= 16 and self.depth >= 256 else (3, 4)
        return int(
            min(
                total,
                self.widest,
                next((width for width in widths if total % width == 0), widths[0]),
            )
        )

    @property
    def width(self) -> int:
        return self.vectors * self.target.lanes

    @property
    def broadest(self) -> int:
        """The channels in the widest panel. The last panel may be wider than a full one."""
        return max(vectors for vectors, _ in self._runs) * self.target.lanes

    @property
    def count(self) -> int:
        """Panels in one group."""
        return int(self._runs[-1][1].end)

    @property
    def size(self) -> int:
        """The total size of the packed panels, in words."""
        return self.groups * self.depth * self.target.padded(self.channels)

    def tile_rows(self, vectors: int) -> int:
        """The number of rows (MR) in a full register tile that is `vectors` wide."""
        if self._by_lanes:  # each row holds a register of activations too
            return min(8, (self.target.registers - vectors - 2) // (vectors + 1))
        holds_halves = self.is_paired or self._word_slots > 2  # an emulated dot splits its words
        held = 2 * vectors + 4 if holds_halves else vectors + 1
        return max(1, min(8, (self.target.registers - held) // vectors))

    def slots(self, rows: int, planes: int = 1) -> int:
        """The multiply-add slots (see `Work`) for `rows` rows, in `planes` separate products."""
        vector_slots = 0.0
        for vectors, run in self._runs:
            left = rows
            for height in tile_sizes(self.tile_rows(vectors)):
                tiles, left = divmod(left, height)
                # Each k loads a vector of weights and a value for each row, two a cycle.
                bound = max(
                    height * vectors * (_PAIRED_SHARE if self.is_paired else self._word_slots),
                    height + vectors + 1,
                    _SUMS_TO_HIDE_LATENCY,
                )
                ends = planes * (
                    _TILE_SLOTS
                    + _STORE_SLOTS
                    * height
                    * vectors
                    * (1 + (self.channels % self.target.lanes > 0))
                )
                vector_slots += run.size * tiles * (bound * self.depth + ends)
        return int(vector_slots * self.groups * self.target.lanes)

    def reread_bytes(self, rows: int, planes: int = 1) -> float:
        """Bytes read again from L2: the weights for each tile, and the rows for each panel."""
        depth, target = self.depth // planes, self.target
        weights = (
            miss_rate(depth * self.width * 4, target.l1_bytes)
            * self.size
            * (ceil_div(rows, self.tile_rows(self.vectors)) - 1)
        )
        activations = (
            miss_rate(depth * rows * 4, target.l1_bytes)
            * self.groups
            * self.depth
            * rows
            * (self.count - 1)
        )
        return float(4 * (weights + activations)) if rows else 0

    def pack(self, matrices: Array) -> list[Array]:
        """Cut weights [group, depth, channel] into panels."""
        padded = zero_padded(matrices, self.target.padded(self.channels))
        edges = [*range(0, self.count * self.width, self.width), None]
        return [matrix[:, begin:end] for matrix in padded for begin, end in pairwise(edges)]

    def each(self, code: Code, weights: Pointer, share: Callable[[int], Span]) -> Iterator[Panel]:
        """Loop over a task's share of the panels of all groups."""
        mine = share(self.groups * self.count)
        for group in code.range(0, self.groups):
            for vectors, run in self._runs:
                begin = most(mine.begin - group * self.count, run.begin)
                end = least(mine.end - group * self.count, run.end)
                for index in code.range(begin, end):
                    channel = index * self.width
                    left = self.channels - channel - (vectors - 1) * code.lanes
                    yield Panel(
                        code,
                        weights + group * (self.size // self.groups) + channel * self.depth,
                        self.depth,
                        vectors,
                        self.tile_rows(vectors),
                        group * self.channels + channel,
                        code.first_lanes(left) if self.channels % code.lanes else None,
                        self.summation,
                        group=group,
                        dot_format=self.dot_format,
                        prefetches=self.depth > _DEEPEST_UNPREFETCHED,
                        by_lanes=self._by_lanes,
                        has_gaps=self.has_gaps,
                    )

    @property
    def _by_lanes(self) -> bool:
        is_neon = self.target.has("neon") and self.target.lanes == 4
        return is_neon and self._word_slots == 1 and not self.is_paired

    @property
    def _word_slots(self) -> float:
        return self.dot_format.slots(self.target) if self.dot_format else 1

    @cached_property
    def _runs(self) -> list[tuple[int, Span]]:
        """(width in vectors, panel indices) for the full panels, then for any remainder."""
        full, left = divmod(ceil_div(self.channels, self.target.lanes), self.vectors)
        if self.is_paired and (left, self.vectors) == (1, 3):  # A one-vector panel is load-bound.
            full, left = full - 1, 4
        return [(self.vectors, Span(0, full))] + [(left, Span(full, full + 1))] * (left > 0)


def panels_in_place(
    code: Code,
    matrix: FeatureMap,
    depth: Index,
    channels: Index,
    vectors: int,
    summation: Summation | None,
) -> Iterator[Panel]:
    """Loop over the panels of a matrix whose sizes only the running code knows.

    All have one width, so only one loop body is generated. The last panel overlaps the one before
    it if needed, so `channels` must exceed `vectors - 1` whole vectors.
    """
    width = vectors * code.lanes
    tile_rows = min(6, (code.target.registers - 2 - vectors) // vectors)
    for first in code.range(0, channels, width):
        channel = least(first, round_up(channels, code.lanes) - width)
        mask = code.first_lanes(channels - channel - (width - code.lanes))
        weights = matrix.at(0, channel)
        yield Panel(
            code, weights, depth, vectors, tile_rows, channel, mask, summation, matrix.pitch
        )

"""Cutting a chain into tasks for threads, and each task into strips that stay in cache."""

from collections.abc import Sequence
from itertools import pairwise
from math import gcd
from typing import NamedTuple

from convopt.codegen.values import ceil_div, round_up
from convopt.kernels.kernel import FLOAT_BYTES, Kernel, footprint
from convopt.kernels.window import Frame, Span
from convopt.program.memory import ALIGNMENT
from convopt.program.schedule import Call, Chain, Step
from convopt.program.strips import Link, buffer_rows
from convopt.targets import Target

# Below this many values read, written and multiplied by, a second thread costs more than it saves.
_SMALLEST_SHARED_STEP = 16_000


class Tiling(NamedTuple):
    """A task is one band of rows of one image, for one part of the output channels."""

    images: int
    rows: int
    band_rows: int
    parts: int
    strip_rows: int
    own_bytes: int  # the scratch that its kernels use in turn
    buffer_bytes: Sequence[int]  # of the buffer after each stage but the last

    @property
    def bands(self) -> list[Span]:
        starts = range(0, self.rows, self.band_rows)
        return [Span(start, min(start + self.band_rows, self.rows)) for start in starts]

    @property
    def tasks(self) -> int:
        return int(self.images * ceil_div(self.rows, self.band_rows) * self.parts)


class TiledChain(NamedTuple):
    chain: Chain
    frames: tuple[Frame, ...]
    tiling: Tiling


def unsized(step: TiledChain | Call) -> Step:
    return step.chain if isinstance(step, TiledChain) else step


def strip_pitch(channels: int, target: Target) -> int:
    """Elements from pixel to pixel between stages: whole vectors, unless that is mostly gaps."""
    return channels if channels < target.lanes else target.padded(channels)


class Tiler:
    """Tiles one chain at any size."""

    def __init__(self, kernels: Sequence[Kernel], strip_bytes: int | None, target: Target) -> None:
        footprints = [footprint(kernel, target) for kernel in kernels]
        self._target, last = target, kernels[-1]
        self._multiple, self._out_channels = last.row_multiple, last.out_channels
        self._links = [Link(b.window.rows, a.row_multiple) for a, b in pairwise(kernels)]
        self._itemsizes = [kernel.encoding.itemsize for kernel in kernels[1:]]
        self._weights = sum([each.packed_bytes for each in footprints]) // FLOAT_BYTES
        self._own = own = max([each.scratch_bytes for each in footprints])
        wanted = strip_bytes or target.l2_bytes // 4
        self._room = max(0, target.scratch_room(own + wanted) - own)  # for the buffers
        # Threads that write parts of one cache line take it from each other.
        channels = last.out_channels or 1
        lines = channels // (16 if channels % 16 == 0 else 64)
        self._channel_units = 1 if self._links else min(footprints[0].channel_units, lines) or 1

    def tile(self, frames: Sequence[Frame], images: int, threads: int) -> Tiling:
        rows, multiple = frames[-1].out_rows, self._multiple
        ways = threads // gcd(threads, images)
        bands, parts = self._division(frames, ways) if ways > 1 else (1, 1)
        band_rows = round_up(ceil_div(rows, bands) or 1, multiple)
        strip_rows, buffers = self._strips(frames, band_rows) if self._links else (band_rows, ())
        return Tiling(images, rows, band_rows, parts, strip_rows, self._own, buffers)

    def _division(self, frames: Sequence[Frame], ways: int) -> tuple[int, int]:
        """Into how many bands and parts to cut an image, for `ways` threads."""
        first, last, weights = frames[0], frames[-1], self._weights
        inputs = first.in_rows * first.in_columns * first.in_channels
        outputs = last.out_rows * last.out_columns * (self._out_channels or first.in_channels)
        if inputs + outputs + weights < _SMALLEST_SHARED_STEP:
            return 1, 1
        rows, channels = ceil_div(last.out_rows, self._multiple), self._channel_units

        def burden(bands: int) -> float:
            """The busiest thread's share, and a little for what threads fetch twice."""
            parts = ways // bands
            share = ceil_div(rows, bands) / rows * ceil_div(channels, parts) / channels
            refetched = (bands * weights + parts * inputs) / (ways * (weights + inputs))
            return float(share * (1 + refetched / 2))

        bands = min([count for count in range(ways, 0, -1) if ways % count == 0], key=burden)
        return bands, min(ways // bands, channels)

    def _strips(self, frames: Sequence[Frame], band_rows: int) -> tuple[int, list[int]]:
        """The rows of even strips, as tall as there is room for, and the sizes of their buffers."""
        row_bytes = []
        for index, itemsize in enumerate(self._itemsizes, 1):
            pitch = strip_pitch(frames[index].in_channels, self._target)
            row_bytes.append(frames[index].in_columns * pitch * itemsize)
        units = band_units = band_rows // self._multiple
        while True:
            sizes = buffer_rows(self._links, frames, units * self._multiple)
            for index, row in enumerate(row_bytes):
                sizes[index] = -(-sizes[index] * row // ALIGNMENT) * ALIGNMENT
            if units == 1 or (total := sum(sizes)) <= self._room:
                return units * self._multiple, sizes
            # The halo does not shrink with the strip, so this may take a few turns.
            tallest = max(1, units * self._room // total)
            units = ceil_div(band_units, ceil_div(band_units, tallest))

"""Cutting a chain into tasks for threads, and each task into strips that stay in cache."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from math import gcd
from typing import NamedTuple

from convopt.codegen.values import ceil_div, round_up
from convopt.kernels.kernel import FLOAT_BYTES, LINE_BYTES, LINE_FLOATS, Kernel, footprint
from convopt.kernels.window import Frame, Span
from convopt.program.memory import ALIGNMENT
from convopt.program.schedule import Call, Chain, Step
from convopt.program.strips import Link, buffer_rows
from convopt.targets import Target

# Below this many values read, written and multiplied by, a second thread costs more than it saves.
_SMALLEST_THREADED_STEP = 16_000
_FETCH_PIXELS = 64  # With few pixels, fetching a weight takes longer than using it.
_PASS_EFFORT = 64  # Passing one value through a stage costs about this many multiplies.
# A thread's share is split into several tasks only if each gets at least this many pixels or tiles,
# and this many multiplies.
_FEWEST_UNITS, _LEAST_EFFORT, _MOST_TASKS_EACH = 512, 20_000_000, 4


class Tiling(NamedTuple):
    """How a chain is divided into tasks, and each task into strips.

    An image is divided into bands of rows, a band into cuts (ranges of its pixels or tiles), and
    the output channels into parts. A task is one cut for one part. Cuts and parts divide only the
    last stage, so each of them computes the band's earlier stages again.
    """

    images: int
    rows: int
    band_rows: int
    cuts: int
    parts: int
    strip_rows: int
    own_bytes: int  # the scratch that the kernels share, apart from the strip buffers
    buffer_bytes: Sequence[int]  # of the buffer after each stage but the last

    @property
    def bands(self) -> list[Span]:
        starts = range(0, self.rows, self.band_rows)
        return [Span(start, min(start + self.band_rows, self.rows)) for start in starts]

    @property
    def tasks(self) -> int:
        return int(self.images * ceil_div(self.rows, self.band_rows) * self.cuts * self.parts)


class TiledChain(NamedTuple):
    chain: Chain
    frames: tuple[Frame, ...]
    tiling: Tiling


def unsized(step: TiledChain | Call) -> Step:
    return step.chain if isinstance(step, TiledChain) else step


def strip_pitch(channels: int, target: Target) -> int:
    """Elements from pixel to pixel between stages: whole vectors, unless that is mostly gaps."""
    return channels if channels < target.lanes else target.padded(channels)


def share_read(kernel: Kernel, frame: Frame) -> float:
    """The fraction of its input that a kernel reads. A stride beyond the window skips pixels."""
    reads = frame.out_rows * frame.out_columns * kernel.window.taps
    pixels = frame.in_rows * frame.in_columns
    return float(reads / pixels) if kernel.window.is_strided and reads < pixels else 1.0


class Tiler:
    """Tiles one chain at any size."""

    def __init__(self, kernels: Sequence[Kernel], strip_bytes: int | None, target: Target) -> None:
        footprints = [footprint(kernel, target) for kernel in kernels]
        self._target, last = target, kernels[-1]
        self._first, self._last = kernels[0], last
        self._multiple, self._out_channels = last.row_multiple, last.out_channels
        self._links = [Link(b.window.rows, a.row_multiple) for a, b in pairwise(kernels)]
        self._itemsizes = [kernel.encoding.itemsize for kernel in kernels[1:]]
        self._weights = [each.packed_bytes // FLOAT_BYTES for each in footprints]
        self._kernel_scratch = own = max([each.scratch_bytes for each in footprints])
        wanted = strip_bytes or target.l2_bytes // 4
        self._buffer_limit = max(0, target.scratch_room(own + wanted) - own)  # bytes
        # Channels are divided at cache lines, to avoid false sharing.
        channels = last.out_channels or 1
        lines = channels // (LINE_FLOATS if channels % LINE_FLOATS == 0 else LINE_BYTES)
        self._channel_units = min(footprints[-1].channel_units, lines) or 1

    def tile(self, frames: Sequence[Frame], images: int, threads: int) -> Tiling:
        rows = frames[-1].out_rows
        ways = threads // gcd(threads, images)
        bands, cuts, parts = self._division(frames, ways) if ways > 1 else (1, 1, 1)
        band_rows = self._band_rows(rows, bands)
        strip_rows, buffers = self._strips(frames, band_rows) if self._links else (band_rows, ())
        return Tiling(
            images, rows, band_rows, cuts, parts, strip_rows, self._kernel_scratch, buffers
        )

    def _band_rows(self, rows: int, bands: int) -> int:
        return int(round_up(ceil_div(rows, bands) or 1, self._multiple))

    def _division(self, frames: Sequence[Frame], ways: int) -> tuple[int, int, int]:
        """Into how many bands, cuts and parts to divide an image, for `ways` threads."""
        first, last, weights = frames[0], frames[-1], sum(self._weights)
        rows, channels, kernel = last.out_rows, self._channel_units, self._last
        inputs = first.in_rows * first.in_columns * first.in_channels
        outputs = rows * last.out_columns * (self._out_channels or first.in_channels)
        if inputs + outputs + weights < _SMALLEST_THREADED_STEP or not outputs:
            return 1, 1, 1
        efforts = [
            frame.out_rows * frame.out_columns * (own + _PASS_EFFORT * frame.in_channels)
            for frame, own in zip(frames, self._weights, strict=True)
        ]
        repeated = 1 - efforts[-1] / sum(efforts)  # the share of the work that each task repeats
        inputs *= share_read(self._first, first)
        fetching = max(0.5, _FETCH_PIXELS / (rows * last.out_columns))

        def most_cuts(band_rows: int) -> int:
            """No cut may be empty, even in the last band, or in a strip of one row."""
            return kernel.pixel_units(last, 1 if self._links else rows % band_rows or band_rows)

        def option(bands: int, parts: int) -> tuple[float, int, int, int]:
            """The cost of a division, followed by its parts, cuts and bands.

            The cost is the busiest thread's share, raised for data that several threads fetch.
            """
            band_rows, pieces = min(self._band_rows(rows, bands), rows), ways // parts
            units = kernel.pixel_units(last, band_rows)
            cuts = min(pieces // bands, most_cuts(band_rows))
            of_band = ceil_div(units, cuts) / units * ceil_div(channels, parts) / channels
            share = band_rows / rows * (repeated + (1 - repeated) * of_band)
            halo = (kernel.window.rows.reach - 1) / band_rows if last.of_slice and bands > 1 else 0
            readers = parts * cuts if self._links else parts
            refetched = (pieces * weights + readers * inputs * (1 + halo)) / (weights + inputs)
            return share * (1 + fetching * refetched / ways), min(parts, channels), cuts, bands

        _, parts, cuts, bands = min(
            option(bands, parts) for parts in _divisors(ways) for bands in _divisors(ways // parts)
        )
        if parts == 1 and not self._links:
            # Smaller tasks let a thread that is ahead relieve one that is behind.
            units = most_cuts(self._band_rows(rows, bands)) // cuts
            finest = min(units // _FEWEST_UNITS, efforts[-1] // ways // _LEAST_EFFORT)
            cuts *= max(1, min(finest, _MOST_TASKS_EACH))
        return bands, cuts, parts

    def _strips(self, frames: Sequence[Frame], band_rows: int) -> tuple[int, list[int]]:
        """The height of equal strips, as tall as there is room for, and their buffers' bytes."""
        row_bytes = []
        for index, itemsize in enumerate(self._itemsizes, 1):
            pitch = strip_pitch(frames[index].in_channels, self._target)
            row_bytes.append(frames[index].in_columns * pitch * itemsize)
        units = band_units = band_rows // self._multiple
        while True:
            sizes = buffer_rows(self._links, frames, units * self._multiple)
            for index, row in enumerate(row_bytes):
                sizes[index] = -(-sizes[index] * row // ALIGNMENT) * ALIGNMENT
            if units == 1 or (total := sum(sizes)) <= self._buffer_limit:
                return units * self._multiple, sizes
            # The halo does not shrink with the strip, so this may take a few iterations.
            most_units = max(1, units * self._buffer_limit // total)
            units = ceil_div(band_units, ceil_div(band_units, most_units))


@cache
def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]

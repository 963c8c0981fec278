"""Cutting a chain into tasks for threads, and each task into strips that stay in cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

from convopt.codegen.values import ceil_div, round_up
from convopt.kernels.kernel import FLOAT_BYTES, Kernel, footprint
from convopt.kernels.window import Frame, Span
from convopt.program.schedule import Call, Chain, Step
from convopt.program.strips import buffer_rows
from convopt.targets import Target

# Below this many values read, written and multiplied by, a second thread costs more than it saves.
_SMALLEST_SHARED_STEP = 16_000


@dataclass(frozen=True)
class Tiling:
    """A task is one band of rows of one image, for one part of the output channels."""

    images: int
    rows: int
    band_rows: int
    parts: int
    strip_rows: int

    @property
    def bands(self) -> list[Span]:
        starts = range(0, self.rows, self.band_rows)
        return [Span(start, min(start + self.band_rows, self.rows)) for start in starts]

    @property
    def tasks(self) -> int:
        return int(self.images * ceil_div(self.rows, self.band_rows) * self.parts)


@dataclass(frozen=True)
class TiledChain:
    chain: Chain
    frames: tuple[Frame, ...]
    tiling: Tiling


def unsized(step: TiledChain | Call) -> Step:
    return step.chain if isinstance(step, TiledChain) else step


def tile(
    chain: Chain, frames: Sequence[Frame], images: int, target: Target, threads: int
) -> Tiling:
    kernels = [stage.kernel for stage in chain.stages]
    last, rows = kernels[-1], frames[-1].out_rows
    ways = threads // gcd(threads, images)
    bands, parts = _division(kernels, frames, target, ways) if ways > 1 else (1, 1)
    band_rows = round_up(max(1, ceil_div(rows, bands)), last.row_multiple)
    if len(kernels) == 1:
        return Tiling(images, rows, band_rows, parts, band_rows)
    own = max(footprint(kernel, target).scratch_bytes for kernel in kernels)
    room = target.scratch_room(own + (chain.stages[-1].strip_bytes or target.l2_bytes // 4)) - own
    return Tiling(
        images, rows, band_rows, parts, _strip_rows(kernels, frames, band_rows, room, target)
    )


def strip_pitch(channels: int, target: Target) -> int:
    """Elements from pixel to pixel between stages: whole vectors, unless that is mostly gaps."""
    return channels if channels < target.lanes else target.padded(channels)


def buffer_bytes(
    kernels: Sequence[Kernel], frames: Sequence[Frame], strip_rows: int, target: Target
) -> list[int]:
    """The size of the buffer after each stage but the last."""
    sizes: list[int] = []
    if len(kernels) == 1:
        return sizes
    counts = buffer_rows(kernels, frames, strip_rows)
    for rows, reader, frame in zip(counts, kernels[1:], frames[1:], strict=True):
        values = rows * frame.in_columns * strip_pitch(frame.in_channels, target)
        sizes.append(round_up(values * reader.encoding.itemsize, 64))
    return sizes


def _division(
    kernels: Sequence[Kernel], frames: Sequence[Frame], target: Target, ways: int
) -> tuple[int, int]:
    """Into how many bands and parts to cut an image, for `ways` threads."""
    first, last = frames[0], kernels[-1]
    inputs = first.in_rows * first.in_columns * first.in_channels
    outputs = (
        frames[-1].out_rows * frames[-1].out_columns * (last.out_channels or first.in_channels)
    )
    weights = sum(footprint(kernel, target).packed_bytes for kernel in kernels) // FLOAT_BYTES
    if inputs + outputs + weights < _SMALLEST_SHARED_STEP:
        return 1, 1
    row_units = ceil_div(frames[-1].out_rows, last.row_multiple)
    channel_units = footprint(last, target).channel_units if len(kernels) == 1 else 1

    # Threads that write parts of one cache line take it from each other.
    channel_units = (
        min(
            channel_units,
            (last.out_channels or 1) // (16 if (last.out_channels or 1) % 16 == 0 else 64),
        )
        or 1
    )

    def burden(bands: int) -> float:
        """The busiest thread's share, and a little for what threads fetch twice."""
        parts = ways // bands
        share = (
            ceil_div(row_units, bands) / row_units * ceil_div(channel_units, parts) / channel_units
        )
        refetched = (bands * weights + parts * inputs) / (ways * (weights + inputs))
        return float(share * (1 + refetched / 2))

    bands = min((count for count in range(ways, 0, -1) if ways % count == 0), key=burden)
    return bands, min(ways // bands, channel_units)


def _strip_rows(
    kernels: Sequence[Kernel], frames: Sequence[Frame], band_rows: int, room: int, target: Target
) -> int:
    """Even strips, as tall as their buffers' `room` allows."""
    multiple = kernels[-1].row_multiple
    low, high = 1, band_rows // multiple
    while low < high:
        middle = (low + high + 1) // 2
        if sum(buffer_bytes(kernels, frames, middle * multiple, target)) <= room:
            low = middle
        else:
            high = middle - 1
    return int(round_up(ceil_div(band_rows, ceil_div(band_rows, low * multiple)), multiple))

"""The work of each stage of a chain, as it would really be cut up and run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from convopt.codegen.values import ceil_div
from convopt.kernels.kernel import FLOAT_BYTES
from convopt.kernels.window import Frame
from convopt.kernels.work import Work
from convopt.schedule.steps import Stage
from convopt.schedule.strips import walk
from convopt.schedule.tiling import buffer_bytes, tile
from convopt.targets import Target

_USABLE_CACHE = 0.75


def count_work(
    stages: Sequence[Stage], frames: Sequence[Frame], images: int, target: Target, threads: int
) -> list[Work]:
    kernels = [stage.kernel for stage in stages]
    tiling = tile(kernels, frames, images, target, threads)
    if not tiling.tasks:
        return [Work() for _ in stages]
    units = kernels[-1].channel_units(target)
    largest_task = tiling.band_rows / max(tiling.rows, tiling.band_rows)
    largest_task *= ceil_div(units, tiling.parts) / units / images
    speed_up = max(1.0, 1 / (largest_task * ceil_div(tiling.tasks, threads)))

    strips = [
        moves for band in tiling.bands for moves in walk(kernels, frames, band, tiling.strip_rows)
    ]
    buffers = buffer_bytes(kernels, frames, tiling.strip_rows, target)
    room = target.l2_bytes * _USABLE_CACHE
    weights_stay = sum(buffers) + sum(kernel.packed_bytes(target) for kernel in kernels) <= room
    fetches = min(threads, images * len(tiling.bands)) if weights_stay else images * len(strips)

    works = []
    for index, (stage, frame) in enumerate(zip(stages, frames, strict=True)):
        kernel, work = stage.kernel, Work()
        heights = Counter(moves[index].fresh.size for moves in strips)
        for rows, times in heights.items():
            if rows:
                work += kernel.work(frame, rows, tiling.parts, target) * (times * images)
        outputs = images * sum(rows * times for rows, times in heights.items()) * frame.out_columns
        outputs *= kernel.out_channels or frame.in_channels
        work += Work(
            adds=outputs * stage.epilogue.cost,
            weight_bytes=fetches * kernel.packed_bytes(target),
            steps=1 / len(stages),
        )

        read = images * frame.in_rows * frame.in_columns * frame.in_channels * FLOAT_BYTES
        written = outputs * FLOAT_BYTES
        residuals = written * sum(
            kind.per_pixel and kind.per_channel for kind in stage.epilogue.operands
        )
        for size, is_stored in (
            (read, index == 0),
            (written, stage is stages[-1]),
            (residuals, True),
        ):
            # The larger a stored map, the less of it is still in L2 when it is read.
            missed = min(1.0, size / threads / room) * is_stored
            work += Work(memory_bytes=size * missed, cache_bytes=size * (1 - missed))
        scratch = kernel.scratch_bytes(target) + sum(buffers[index : index + 1])
        works.append(replace(work, scratch_bytes=scratch, threads=speed_up))
    return works

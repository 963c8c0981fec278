"""The work of each stage of a chain, as it would really be cut up and run."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from convopt.codegen.values import ceil_div, round_up
from convopt.estimate.accelerators import as_estimated, work_on
from convopt.kernels.kernel import Kernel, footprint
from convopt.kernels.window import Frame
from convopt.kernels.work import Work, miss_rate
from convopt.operators import Fact
from convopt.program.schedule import Chain
from convopt.program.strips import StageRows, walk
from convopt.program.tiling import Tiler, Tiling, share_read
from convopt.targets import Target

_MOST_STRIPS = 64
# The fraction of a map that still moves between cores when threads divide it by rows. It is below 1
# because a thread often had the same band in the step before.
EXCHANGED_BY_ROWS = 0.6


@dataclass(frozen=True)
class SizedChain:
    chain: Chain
    facts: Mapping[str, Fact]
    images: int
    frames: tuple[Frame, ...]
    target: Target
    threads: int
    model_bytes: int  # the size of all the model's weights, which decides how many stay in cache

    @cached_property
    def kernels(self) -> list[Kernel]:
        return [as_estimated(stage.kernel, self.target) for stage in self.chain.stages]

    @cached_property
    def tiling(self) -> Tiling:
        tiler = Tiler(self.kernels, self.chain.stages[-1].strip_bytes, self.target)
        return tiler.tile(self.frames, self.images, self.threads)

    @cached_property
    def scratch_bytes(self) -> int:
        return (
            max(footprint(kernel, self.target).scratch_bytes for kernel in self.kernels)
            + self._buffers
        )

    @cached_property
    def works(self) -> list[Work]:
        stages, tiling = self.chain.stages, self.tiling
        if not tiling.tasks:
            return [Work() for _ in stages]
        last, band_rows = self.kernels[-1], min(tiling.band_rows, tiling.rows)
        channels = footprint(last, self.target).channel_units
        pixels = last.pixel_units(self.frames[-1], band_rows) or 1
        of_band = (
            ceil_div(pixels, tiling.cuts) / pixels * ceil_div(channels, tiling.parts) / channels
        )
        # The busiest thread's share of each stage. Its tasks do all of a band's earlier stages.
        share = band_rows / tiling.rows / self.images * ceil_div(tiling.tasks, self.threads)
        shares = [share] * (len(stages) - 1) + [share * of_band]
        return [
            replace(
                self._arithmetic(index) + self._traffic(index),
                scratch_bytes=self.scratch_bytes,
                threads=max(1.0, 1 / shares[index]),
                steps=1 / len(stages) + kernel.loop_nests - 1,
                operand_bits=self.target.operand_bits or kernel.operand_bits,
            )
            for index, kernel in enumerate(self.kernels)
        ]

    @cached_property
    def _buffers(self) -> int:
        return sum(self.tiling.buffer_bytes)

    @cached_property
    def _strips(self) -> list[list[StageRows]]:
        tiling, rows = self.tiling, self.tiling.strip_rows
        if len(self.kernels) == 1 and not self.frames[0].of_slice:  # Count each cut as a strip.
            rows = round_up(ceil_div(rows, tiling.cuts), self.kernels[-1].row_multiple)
        return [
            strip_rows
            for band in tiling.bands
            for strip_rows in islice(walk(self.kernels, self.frames, band, rows), _MOST_STRIPS)
        ]

    @cached_property
    def _repeats(self) -> float:
        """The factor that scales the sampled `_strips` up to all strips of all images."""
        return float(
            self.images
            * self.tiling.rows
            / sum(strip_rows[-1].fresh.size for strip_rows in self._strips)
        )

    def _arithmetic(self, index: int) -> Work:
        stage, frame, work = self.chain.stages[index], self.frames[index], Work()
        channels = self.target.padded(stage.kernel.out_channels or frame.in_channels)
        for rows, times in Counter(
            strip_rows[index].fresh.size for strip_rows in self._strips
        ).items():
            if rows:
                parts = self.tiling.parts if stage is self.chain.stages[-1] else 1
                strip = work_on(self.target, self.kernels[index], frame, rows, parts)
                strip += Work(adds=rows * frame.out_columns * channels * stage.epilogue.cost)
                work += strip * (times * self._repeats)
        # Kernels count their own traffic as float32, and all of it as staying in L2.
        narrowing = (self.target.operand_bits or 32) / 32
        spilled = miss_rate(
            footprint(self.kernels[index], self.target).scratch_bytes * narrowing,
            self.target.l2_bytes,
        ) * bool(self.target.l3_bytes)
        refetched = self._beyond_l2(work.shared_bytes * narrowing, self._weight_bytes[index])
        cached = work.cache_bytes * narrowing
        return (
            replace(work, cache_bytes=cached * (1 - spilled), shared_bytes=cached * spilled)
            + refetched
        )

    def _traffic(self, index: int) -> Work:
        stages, frame, target = self.chain.stages, self.frames[index], self.target
        stage = stages[index]
        read = self._bytes(
            frame.in_rows * frame.in_columns * frame.in_channels, stage.kernel.encoding.dtype
        )
        outputs = (
            frame.out_rows * frame.out_columns * (stage.kernel.out_channels or frame.in_channels)
        )
        written = self._bytes(outputs, stage.epilogue.dtype)
        residuals = written * sum(
            kind.per_pixel and kind.per_channel for kind in stage.epilogue.operands
        )

        weights = self._weight_bytes
        held = self._buffers + sum(weights) / self.tiling.parts
        maps = [(read, index == 0), (written, stage is stages[-1]), (residuals, True)]
        maps += [(read, True)] * bool(stage.statistics)
        exchanged = sum(size for size, is_stored in maps if is_stored) * (1 - 1 / self.threads)
        if self.tiling.parts == 1 and self.tiling.tasks >= self.threads:
            exchanged *= EXCHANGED_BY_ROWS
        awaited = 0.0
        if stage.kernel.input_passes and index == 0:
            exchanged += read * share_read(stage.kernel, frame) * (self.tiling.parts - 1)
            awaited = (
                stage.kernel.input_passes
                * read
                * miss_rate(2 * read / self.threads, target.l2_bytes)
            )
        # Each flow is its bytes, the share of them that misses L2, and the footprint that it has.
        flows = [
            (size, miss_rate(2 * size / self.threads, target.l2_bytes), size)
            if is_stored
            else (size, miss_rate(held, target.l2_bytes), held)
            for size, is_stored in maps
        ]

        # Each thread fetches its weights once, and again for each strip if they do not stay in L2.
        copies = min(self.threads, self.tiling.tasks // self.tiling.parts)
        again = max(0, self._repeats * len(self._strips) - copies) * miss_rate(
            held, target.l2_bytes
        )
        model_bytes = self.model_bytes * (target.operand_bits or 32) / 32
        cold = miss_rate(model_bytes / self.threads, target.l2_bytes)
        own = weights[index]
        flows += [(own * copies, cold, model_bytes + own), (own * again, 1, own)]
        beyond_l2 = sum(size * share for size, share, _ in flows)
        dram = sum(
            size * share * miss_rate(extent, target.l3_bytes) for size, share, extent in flows
        )
        return Work(
            cache_bytes=sum(size * (1 - share) for size, share, _ in flows),
            shared_bytes=beyond_l2 - dram,
            dram_bytes=dram,
            awaited_bytes=awaited,
            exchanged_bytes=exchanged,
        )

    def _bytes(self, values: int, dtype: str) -> float:
        return self.images * values * (self.target.operand_bits / 8 or np.dtype(dtype).itemsize)

    @cached_property
    def _weight_bytes(self) -> list[float]:
        narrowing = (self.target.operand_bits or 32) / 32
        return [footprint(kernel, self.target).packed_bytes * narrowing for kernel in self.kernels]

    def _beyond_l2(self, moved: float, extent: float) -> Work:
        share = miss_rate(extent, self.target.l3_bytes)
        return Work(shared_bytes=moved * (1 - share), dram_bytes=moved * share)

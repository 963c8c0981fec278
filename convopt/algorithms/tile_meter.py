"""The generated code for tile_check.py, which defines loudness, noise, cells and gains.

The meter measures a tile during its transform. It keeps `LANES` partial sums for each input pixel's
loudness and each cell's noise, and adds up their lanes at the end of the tile. The loudness sums
are laid out like the tile's inputs, so one vector load at a tap's offset gives that tap for a run
of outputs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import prod
from operator import or_
from typing import Any

import numpy as np

from convopt.algorithms.tile_check import LANES, Gains, TileCheck
from convopt.arithmetic.primitives import Array
from convopt.codegen.code import Code
from convopt.codegen.values import I32, Flag, Index, Pointer, Vector, round_up
from convopt.kernels.allocation import zero_padded
from convopt.kernels.encoding import FLOAT
from convopt.targets import Target

_SPEED_UP = 2  # The meter's operations overlap the transform's, so take about half their time.


@dataclass(frozen=True)
class MeterLayout:
    check: TileCheck
    target: Target

    @property
    def pixels(self) -> int:
        return prod(self.check.transform.inputs)

    @property
    def sums(self) -> int:
        """The number of sums for one tile: one for each pixel and cell, padded to whole vectors."""
        return int(round_up(self.pixels + self.check.cells, self.target.lanes))

    @property
    def partials(self) -> int:
        return self.sums * LANES

    @property
    def vector_gains(self) -> int:
        """The number of gains for a channel: one for loudness, then one for each plane's noise."""
        return 1 + self.check.transform.planes

    @property
    def channel_gains(self) -> int:
        channels = self.target.padded(self.check.convolution.in_channels)
        return self.check.pieces * channels * self.vector_gains

    @property
    def slice_factors(self) -> int:
        """The offset of the slice factors, after the channels' gains, the biases and the taps."""
        return self.channel_gains + int(round_up(prod(self.check.transform.taps) + 2, LANES))

    @property
    def packed_size(self) -> int:
        return self.slice_factors + self.check.slices * self.sums

    def operations(self, inputs: float, parts: int) -> float:
        """The operations to check a tile, if `parts` tasks measure `inputs` channels in total."""
        verdict = self.places * (prod(self.check.transform.taps) + self.check.cells)
        measuring = inputs * (self.pixels + 2 * self.check.transform.planes)
        return (parts * (self.partials + verdict) + measuring) / _SPEED_UP

    def pack(self, gains: Gains) -> list[Array]:
        table = np.concatenate([gains.loudness[None], gains.noise])
        table = zero_padded(table, self.target.padded(table.shape[-1]))
        others = np.append(gains.biases, gains.taps)
        factors = gains.slices.repeat([self.pixels, self.sums - self.pixels], 1)
        return [
            table.reshape(len(table), -1, self.target.lanes).swapaxes(0, 1),
            zero_padded(others, self.slice_factors - self.channel_gains),
            factors,
        ]

    @cached_property
    def places(self) -> int:
        """The number of positions that the outputs span when they use the inputs' row pitch."""
        (rows, columns), width = self.check.transform.outputs, self.check.transform.inputs[1]
        return int(round_up((rows - 1) * width + columns, self.target.lanes))

    def placed(self, values: Array) -> Array:
        """[n, rows, columns] of outputs as [n, `places`], with zero where there is no output."""
        flat = zero_padded(values, self.check.transform.inputs[1]).reshape(len(values), -1)
        return zero_padded(flat[:, : self.places], self.places)


@dataclass(frozen=True)
class TileMeter:
    code: Code
    layout: MeterLayout
    gains: Pointer
    partials: Pointer
    is_first: Flag | None = None  # whether this vector is the first to write its partial sums

    def clear(self) -> None:
        """Zero the partial sums, since `end_tile` also adds up some that are never written."""
        code = self.code
        for at in code.range(0, self.layout.partials, code.lanes):
            (self.partials + at).store(code.vector(0.0))

    def of_vector(self, piece: Index, channel: Index) -> "TileMeter":
        """This meter, ready to take one vector of channels of one piece."""
        layout = self.layout
        channels = layout.target.padded(layout.check.convolution.in_channels)
        first = piece * channels + channel
        return replace(
            self,
            gains=self.gains + first * layout.vector_gains,
            partials=self.partials + channel % LANES,
            is_first=self.code.integer(first) < min(LANES, channels),
        )

    def take_row(self, row: Index, values: Sequence[Vector]) -> None:
        code, gain = self.code, self.gains.load(self.code.lanes)
        first = self.partials + row * (len(values) * LANES)
        earlier = self._earlier(first, len(values))
        for at, value in zip(range(0, len(values) * LANES, LANES), values, strict=True):
            (first + at).store(
                code.fma(code.absolute(value), gain, (earlier + at).load(code.lanes))
            )

    def take_line(self, line: Index, values: Sequence[Vector]) -> None:
        code, check, cells = self.code, self.layout.check, self.layout.check.line_cells
        first = self.gains + (1 + line * len(values)) * code.lanes
        gains = [(first + index * code.lanes).load(code.lanes) for index in range(len(values))]
        place = self.partials + (self.layout.pixels + line * cells) * LANES
        source = self._earlier(place, cells)
        earlier = [(source + cell * LANES).load(code.lanes) for cell in range(cells)]
        for cell, noise in enumerate(check.line_noises(code, values, gains, earlier)):
            (place + cell * LANES).store(noise)

    def _earlier(self, place: Pointer, count: int) -> Pointer:
        """The address of the running sums, or of zeros at first, which is quicker than clearing."""
        assert self.is_first is not None
        earlier: Pointer = self.is_first.select(FLOAT.padding(self.code, count * LANES), place)
        return earlier

    def end_tile(self, sums: Pointer) -> None:
        code, parts = self.code, LANES // self.code.lanes
        for first in code.range(0, self.layout.sums, code.lanes):
            origin, places = self.partials + first * LANES, range(0, code.lanes * LANES, code.lanes)
            vectors = [(origin + at).load(code.lanes) for at in places]
            rows = [_halves_added(vectors[at : at + parts]) for at in range(0, len(vectors), parts)]
            (sums + first).store(_each_lane_sum(rows))

    def _joined(self, sums: Pointer, step: Index) -> Pointer:
        """The sums of a tile of a volume, from those of its slices, which lie `step` apart."""
        code, layout = self.code, self.layout
        if layout.check.slices == 1:
            return sums
        joined = code.stack(layout.sums + 2 * LANES)
        for first in code.range(0, layout.sums, code.lanes):
            total, factors = code.vector(0.0), self.gains + layout.slice_factors + first
            for index in range(layout.check.slices):
                own = (sums + index * step + first).load(code.lanes)
                total = code.fma(own, (factors + index * layout.sums).load(code.lanes), total)
            (joined + first).store(total)
        return joined

    def doubts(self, own: Pointer, step: Index, carry: list[Any]) -> Iterator[tuple[Index, Index]]:
        """Loop over the row and the column of each of a tile's outputs that is in doubt.

        `own` points to the first slice's sums, and slices are `step` apart. The code reads up to
        one vector past the sums, into lanes that belong to no output.
        """
        sums = self._joined(own, step)
        code, layout, width = self.code, self.layout, self.layout.check.transform.inputs[1]
        table, verdicts = layout.placed(layout.check.noise_shares), code.stack(code.lanes, I32)
        for first in code.range(0, layout.places, code.lanes, carry):
            shares = [(code.table(row) + first).load(code.lanes) for row in table]
            is_output = (code.table(table.max(0)) + first).load(code.lanes) > 0
            in_doubt = ~self._is_trusted(sums, first, shares) & is_output
            for _ in code.once_if(in_doubt.any(), carry):
                verdicts.store(in_doubt.select(code.vector(1, I32), 0))
                slices = (own + index * step for index in range(layout.check.slices))
                has_signal = reduce(or_, map(self._has_signal, slices))
                for lane in code.range(0, has_signal.select(code.lanes, 0), 1, carry):
                    for _ in code.once_if((verdicts + lane).read() > 0, carry):
                        yield (first + lane) // width, (first + lane) % width

    def _is_trusted(self, sums: Pointer, first: Index, shares: Sequence[Vector]) -> Flag:
        code, layout, transform = self.code, self.layout, self.layout.check.transform
        biases, cells = self.gains + layout.channel_gains, sums + layout.pixels

        def tap(row: Index, column: int) -> tuple[Vector, Vector]:
            loudness = sums + (first + row * transform.inputs[1] + column)
            factor = biases + (2 + row * transform.taps[1] + column)
            return loudness.load(code.lanes), factor.broadcast(code.lanes)

        is_trusted: Flag = layout.check.is_trusted(
            code,
            tap,
            [(cells + cell).broadcast(code.lanes) for cell in range(layout.check.cells)],
            shares,
            [(biases + index).broadcast(code.lanes) for index in range(2)],
            lambda count, floor: code.range(0, count, carry=floor),
        )
        return is_trusted

    def _has_signal(self, sums: Pointer) -> Flag:
        """Whether any of the tile's sums is not zero."""
        code, total = self.code, [self.code.vector(0.0)]
        for first in code.range(0, self.layout.sums, code.lanes, total):
            total[0] += (sums + first).load(code.lanes)
        return (~(total[0] <= 0)).any()


def _halves_added(vectors: list[Vector]) -> Vector:
    while (half := len(vectors) // 2) > 0:
        vectors = [low + high for low, high in zip(vectors[:half], vectors[half:], strict=True)]
    return vectors[0]


def _each_lane_sum(vectors: list[Vector]) -> Vector:
    """Lane n of the result is the sum of the n-th vector's lanes, with halves added first."""
    lanes = len(vectors)
    while (half := len(vectors) // 2) > 0:
        kept = [lane + lanes * bool(lane & half) for lane in range(lanes)]
        swapped = [pick ^ half for pick in kept]
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [a.shuffle(b, kept) + a.shuffle(b, swapped) for a, b in pairs]
    return vectors[0]

"""The native form of a paired product: scaling rows, multiplying them, and checking the results."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from math import inf
from operator import add, and_
from typing import Any

from convopt.arithmetic.primitives import Lanes
from convopt.codegen.values import Flag, Index, Pointer, Vector, least
from convopt.kernels.micro_kernel import Panel, paired_position
from convopt.kernels.pairing import (
    BIAS_SHARE,
    BOOST,
    FAINT,
    LANES,
    MOST_ROWS,
    SIGNS,
    TRIPLE,
    Pairing,
    loudness,
    unboosted,
)
from convopt.kernels.panels import Panels
from convopt.kernels.task import Task
from convopt.kernels.window import Span


def ledger_size(planes: int) -> int:
    return (Panels.widest + 2 * planes) * LANES


@dataclass(frozen=True)
class PairedRows:
    """A block of scaled rows for each plane, which has weights of its own.

    The ledger holds sums of squares: of one panel's results, and of each plane's scales, with the
    largest of those.
    """

    task: Task
    pairing: Pairing
    ledger: Pointer
    block: Pointer
    planes: int = 1
    plane_pitch: int = 0

    def start_block(self) -> None:
        code = self.task.code.with_lanes(LANES)
        for plane in code.range(0, self.planes):
            for entry in self._entries(plane):
                entry.store(code.vector(0.0))

    def scale(self, source: Pointer, index: Index, plane: Index = 0) -> None:
        """Make `source` the block's row of that index."""
        code, row = self.task.code.with_lanes(LANES), self._row(index, plane)
        with code.when((self._scale(source, row, is_faint=False) <= FAINT).any()):
            self._scale(source, row, is_faint=True)
        size, (total, largest) = self._size(row, LANES), self._entries(plane)
        total.store(code.fma(size, size, total.load(LANES)))
        largest.store(code.at_least(size * size, largest.load(LANES)))

    def _scale(self, source: Pointer, row: Pointer, is_faint: bool) -> Vector:
        code, pairing = self.task.code.with_lanes(LANES), self.pairing
        signs, whole = code.table(SIGNS).load(LANES), pairing.whole

        def load(at: Index, count: int = LANES) -> Vector:
            values: Vector = (source + at).load(LANES, code.first_lanes(count))
            return values * BOOST if is_faint else values

        def vectors(carry: list[Lanes] | None = None) -> Iterator[tuple[Index, list[Vector]]]:
            for at in code.range(0, whole, TRIPLE, carry):
                yield at, [load(at + index * LANES) for index in range(3)]
            if whole < pairing.depth:
                yield whole, [load(piece.start, len(piece)) for piece in pairing.tail]

        sums = [code.vector(0.0)] * 4
        size, inverse, cross = pairing.measure(
            code,
            (each for _, each in vectors(sums)),
            signs,
            lambda value, picks: value.shuffle(value, picks),
            sums,
        )
        factors = inverse, inverse * signs, inverse
        for at, values in vectors():
            for index, (value, factor) in enumerate(zip(values, factors, strict=True)):
                (row + at + index * LANES).store(value * factor)
        scale: Vector = unboosted(code, size) if is_faint else size
        (row + pairing.scaled_size).store(scale.shuffle(cross, [0, *[LANES] * (LANES - 1)]))
        return scale

    def products(
        self, panel: Panel, count: Index, bias: Pointer | None, plane: Index = 0
    ) -> Iterator[tuple[Index, list[Vector]]]:
        """Loop over the register tiles of one plane's rows: the first row, and the results."""
        code, pairing = self.task.code, self.pairing
        for first, height, multiply in panel.tiles(Span(0, count)):
            origin = self._row(first, plane)
            rows = [origin + row * pairing.pitch for row in range(height)]
            starts = panel.load(panel.weights + (panel.depth - 1) * panel.width)
            crosses = [(row + (pairing.scaled_size + 1)).broadcast(code.lanes) for row in rows]
            sums = [start + cross for cross in crosses for start in starts]
            multiply.in_pairs(sums, rows, LANES)

            scales, squares, results = _scales(panel), panel.load(self.ledger), []
            shifts = None if bias is None else panel.load(bias)
            for index, total in enumerate(sums):
                row, vector = divmod(index, panel.vectors)
                total = total * self._size(rows[row], code.lanes) * scales[vector]
                squares[vector] = code.fma(total, total, squares[vector])
                results.append(total + shifts[vector] if shifts else total)
            self._record(squares)
            yield first, results

    @contextmanager
    def checking(self, panel: Panel, count: Index, bias: Pointer | None) -> Iterator[None]:
        """Around the products of a whole panel. It applies the rule of `Pairing.is_accurate`."""
        code = self.task.code
        shifts = [code.vector(0.0)] * panel.vectors if bias is None else panel.load(bias)
        self._record([each * each * code.vector(count) * BIAS_SHARE**2 for each in shifts])
        yield
        bounds = [code.vector(0.0)] * panel.vectors
        rows = code.vector(least(count, MOST_ROWS))
        for plane in code.range(0, self.planes, carry=bounds):
            total, largest = (entry.load(code.lanes) for entry in self._entries(plane))
            noise = loudness(code, total, largest, rows) * self.pairing.least_share
            scales = _scales(panel.part(plane, self.planes))
            bounds[:] = [
                code.fma(each * noise, each, bound)
                for each, bound in zip(scales, bounds, strict=True)
            ]

        # Results are often small by chance, and then the first row's products settle it.
        state: list[Any] = [0, *panel.load(self.ledger)]

        def is_in_doubt() -> Flag:
            has_more: Flag = (state[0] < self.planes * count) & (self.task.alarm.read() < 1)
            return has_more & _falls_short(state[1:], bounds)

        for _ in code.repeat(state, is_in_doubt):
            taken, *found = state
            plane, index = taken // count, taken % count
            more = self._squared_products(panel.part(plane, self.planes), self._row(index, plane))
            state[:] = taken + 1, *map(add, found, more)
        with code.when(_falls_short(state[1:], bounds)):
            self.task.alarm.write(1)

    def _squared_products(self, panel: Panel, row: Pointer) -> list[Vector]:
        code, sums = self.task.code, [self.task.code.vector(0.0)] * panel.vectors
        for index in code.range(0, panel.depth - 2, carry=sums):
            x = (row + paired_position(index // 3, LANES) + index % 3 * LANES).broadcast(code.lanes)
            products = [x * w for w in panel.load(panel.weights + index * panel.width)]
            sums[:] = map(code.fma, products, products, sums[:])
        factors = [self._size(row, code.lanes) * scale for scale in _scales(panel)]
        return [total * factor * factor for total, factor in zip(sums, factors, strict=True)]

    def _row(self, index: Index, plane: Index) -> Pointer:
        row: Pointer = self.block + plane * self.plane_pitch + index * self.pairing.pitch
        return row

    def _size(self, row: Pointer, lanes: int) -> Vector:
        return (row + self.pairing.scaled_size).broadcast(lanes)

    def _entries(self, plane: Index) -> tuple[Pointer, Pointer]:
        total = self.ledger + (Panels.widest + 2 * plane) * LANES
        return total, total + LANES

    def _record(self, squares: Sequence[Vector]) -> None:
        for index, square in enumerate(squares):
            (self.ledger + index * square.lanes).store(square)


def _scales(panel: Panel) -> list[Vector]:
    return panel.load(panel.weights + (panel.depth - 2) * panel.width)


def _falls_short(found: Sequence[Vector], bounds: Sequence[Vector]) -> Flag:
    """In any lane. So does a NaN or an infinity."""
    pairs = zip(found, bounds, strict=True)
    return (~reduce(and_, ((each >= bound) & (each < inf) for each, bound in pairs))).any()

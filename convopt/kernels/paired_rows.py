"""The native form of a paired product: scaling rows, multiplying them, and watching the results.

If the results are far smaller than |x| |w|, their rounding errors are too large, and the alarm has
the run made again plainly.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from convopt.arithmetic.primitives import Lanes
from convopt.codegen.values import Index, Pointer, Vector
from convopt.kernels.micro_kernel import Panel
from convopt.kernels.pairing import LANES, SIGNS, SMALLEST_SCALE, TRIPLE, Pairing
from convopt.kernels.task import Task
from convopt.kernels.window import Span

# The ledger's vectors: the sums of squares of the results, and of what they would be if nothing
# cancelled; whether any product was not of zeros; and by plane, the squares of the rows' scales.
_FOUND, _EXPECTED, _LIVE, _LOUDNESS = range(4)


def ledger_size(planes: int) -> int:
    return (_LOUDNESS + planes) * LANES


@dataclass(frozen=True)
class PairedRows:
    """Rows come in blocks. Each belongs to a plane, which has weights of its own."""

    task: Task
    pairing: Pairing
    ledger: Pointer
    planes: int = 1

    @contextmanager
    def watching(self, largest_cancellation: float) -> Iterator[None]:
        code = self.task.code
        self._clear(Span(0, _LOUDNESS))
        yield
        found, expected, live = (self._entry(each).load(code.lanes) for each in range(_LOUDNESS))
        bound = expected * (self.pairing.depth / largest_cancellation**2)
        # Pruned weights and blank inputs give exact zeros: that is no cancellation.
        bound = (live > 0).any().select(bound, -1.0)
        with code.when(~(code.across(found - bound) > 0).any()):
            self.task.alarm.write(1)

    def start_block(self) -> None:
        self._clear(Span(_LOUDNESS, _LOUDNESS + self.planes))

    def scale(self, source: Pointer, row: Pointer, plane: Index = 0) -> None:
        code, pairing = self.task.code.with_lanes(LANES), self.pairing
        signs, whole = code.table(SIGNS).load(LANES), pairing.depth // TRIPLE * TRIPLE

        def vectors(carry: list[Lanes] | None = None) -> Iterator[tuple[Index, list[Vector]]]:
            for at in code.range(0, whole, TRIPLE, carry):
                yield at, [(source + at + index * LANES).load(LANES) for index in range(3)]
            if whole < pairing.depth:
                yield (
                    whole,
                    [
                        (source + piece.start).load(LANES, code.first_lanes(len(piece)))
                        for piece in pairing.tail
                    ],
                )

        sums = [code.vector(0.0)] * 4
        size, inverse, cross = pairing.measure(
            code,
            (each for _, each in vectors(sums)),
            signs,
            lambda value, picks: value.shuffle(value, picks),
            sums,
        )
        factors, measures = (inverse, inverse * signs, inverse), row + pairing.scaled_size
        for at, values in vectors():
            for index, (value, factor) in enumerate(zip(values, factors, strict=True)):
                (row + at + index * LANES).store(value * factor)
        measures.store(size.shuffle(cross, [0, *[LANES] * (LANES - 1)]))
        # Squares cannot tell zeros, whose products are exact, from values that are merely tiny.
        with code.when((size <= SMALLEST_SCALE).any()):
            largest = [code.vector(0.0)]
            for at in code.range(0, pairing.scaled_size, LANES, largest):
                largest[0] = code.at_least(code.absolute((row + at).load(LANES)), largest[0])
            with code.when(~(largest[0] > 0).any()):
                measures.store(code.vector(0.0))
        size = measures.broadcast(LANES)
        self._add(_LOUDNESS + plane, [size * size])

    def products(
        self, panel: Panel, block: Pointer, count: Index, bias: Pointer | None, plane: Index = 0
    ) -> Iterator[tuple[Index, list[Vector]]]:
        """Loop over the register tiles of `count` scaled rows: the first row, and the results."""
        code, measures = self.task.code, self.pairing.scaled_size
        by_channel = panel.weights + (panel.depth - 2) * panel.width
        for first, height, multiply in panel.tiles(Span(0, count)):
            origin = block + first * self.pairing.pitch
            rows = [origin + row * self.pairing.pitch for row in range(height)]
            starts = panel.load(by_channel + panel.width)
            crosses = [(row + (measures + 1)).broadcast(code.lanes) for row in rows]
            sums = [start + cross for cross in crosses for start in starts]
            multiply.in_pairs(sums, rows, LANES)

            scales = panel.load(by_channel)
            shifts: Sequence[Lanes] = [0.0] * panel.vectors if bias is None else panel.load(bias)
            squares, results = [code.vector(0.0)] * panel.vectors, []
            for index, total in enumerate(sums):
                row, vector = divmod(index, panel.vectors)
                total = total * (rows[row] + measures).broadcast(code.lanes)
                squares[vector] = code.fma(total, total, squares[vector])
                results.append(code.fma(total, scales[vector], shifts[vector]))
            pairs = zip(squares, scales, strict=True)
            self._add(_FOUND, [square * scale * scale for square, scale in pairs])
            yield first, results
        scales, loudness = panel.load(by_channel), self._entry(_LOUDNESS + plane).load(code.lanes)
        self._add(_LIVE, [(loudness > 0).select(scale, 0.0) for scale in scales])
        self._add(_EXPECTED, [scale * scale * loudness for scale in scales])

    def _entry(self, index: Index) -> Pointer:
        entry: Pointer = self.ledger + index * LANES
        return entry

    def _add(self, index: Index, values: Sequence[Vector]) -> None:
        entry = self._entry(index)
        entry.store(sum(values[1:], values[0]) + entry.load(values[0].lanes))

    def _clear(self, entries: Span) -> None:
        code = self.task.code.with_lanes(LANES)
        for index in code.range(*entries):
            self._entry(index).store(code.vector(0.0))

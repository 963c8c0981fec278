"""The time steps of an LSTM or a GRU, on the micro-kernel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.codegen.code import Code
from convopt.codegen.values import I32, Flag, Index, Pointer, Vector, ceil_div, least, round_up
from convopt.executors.native.array_code import ArrayLoop, LoopRow
from convopt.executors.native.loop_recorder import (
    LoopAxis,
    LoopRecorder,
    record_routine,
    require_floats,
)
from convopt.executors.native.step_code import report_fault
from convopt.kernels.micro_kernel import Panel
from convopt.kernels.summation import Summation
from convopt.kernels.task import FeatureMap as Matrix
from convopt.kernels.window import Span
from convopt.operators.recurrent import PANEL_COLUMNS, Cell, Recurrence
from convopt.operators.views import row_major

_LARGEST_BLOCK = 48  # sequences that advance together, so that their sums stay in the cache


@record_routine.register(Recurrence)
def _note(
    recurrence: Recurrence,
    loops: LoopRecorder,
    y: Array,
    states: Sequence[Array],
    projected: Array,
    lengths: Array | None,
    panels: Array,
    late_panels: Array | None,
    extras: Array | None,
) -> None:
    require_floats(y)
    if not y.size:
        return
    (directions, times, batch, units), cell = y.shape, recurrence.cell
    block = min(_LARGEST_BLOCK, ceil_div(batch, ceil_div(loops.threads, directions)))
    # A sequence's row holds its recurrent products, and then room for a GRU's state after reset.
    width = (cell.gates + cell.resets_first) * round_up(units, PANEL_COLUMNS)
    sums = row_major(loops, (directions, batch, width), y.dtype)
    if lengths is None:
        lengths = loops.constant(np.full(batch, times, np.int32))
    # Each array, with the numbers of its direction, time and batch axes, or None if it has none.
    arrays: dict[str, tuple[Array | None, int | None, int | None, int | None]] = {
        "y": (y, 0, 1, 2),
        "projected": (projected, 0, 1, 2),
        "sums": (sums, 0, None, 1),
        "hidden": (states[0], 0, None, 1),
        "cell": (states[1] if cell.is_lstm else None, 0, None, 1),
        "lengths": (lengths, None, None, 0),
        "reversed": (loops.constant(np.array(recurrence.reversed, np.int32)), 0, None, None),
        "panels": (panels, 0, None, None),
        "late_panels": (late_panels, 0, None, None),
        "extras": (extras, 0, None, None),
    }
    given = {name: array for name, (array, *_) in arrays.items() if array is not None}
    strides = [
        [0 if axis is None else array.strides[axis] // array.itemsize for axis in arrays[name][1:]]
        for name, array in given.items()
    ]
    rows = [
        LoopAxis(directions, tuple(side for side, _, _ in strides)),
        LoopAxis(ceil_div(batch, block), tuple(block * down for _, _, down in strides)),
    ]
    kinds = 0 if extras is None else extras.shape[1]
    loops.note(
        TimeSteps(len(given), False, cell, tuple(given), kinds, block == 1),
        [*given.values()],
        rows,
        [(later, down) for _, later, down in strides],
        [times, batch, block],
        projected.size * units // 8,
    )


@dataclass(frozen=True)
class TimeSteps(ArrayLoop):
    """Each loop row takes one direction of a block of sequences through all their time steps.

    `numbers` are the counts of time steps, of sequences, and of sequences in a block. `strides` are
    along time and along the batch.
    """

    cell: Cell
    names: tuple[str, ...]  # of the arrays
    extras: int  # how many vectors of `Arranged.extras` each direction has
    is_single: bool  # a block is one sequence

    def dtype(self, array: int) -> str:
        return "int32" if self.names[array] in ("lengths", "reversed") else "float32"

    def emit_row(self, code: Code, row: LoopRow) -> None:
        cell, units, (times, batch, block) = self.cell, self.cell.units, row.numbers
        count = 1 if self.is_single else least(block, batch - row.index * block)
        is_reversed = (row.starts[self.names.index("reversed")].load(1) > 0).any()
        self._check_lengths(code, row, count)
        for iteration in code.range(0, times):
            time = is_reversed.select(times - 1 - iteration, iteration)
            at = {
                name: Matrix(start + time * later, down)
                for name, start, (later, down) in zip(
                    self.names, row.starts, row.strides, strict=True
                )
            }
            sums, early = at["sums"], units * (cell.gates - cell.resets_first)
            self._multiply(code, sums, at["hidden"], at["panels"].origin, early, count, iteration)
            if cell.resets_first:
                late = Matrix(sums.at(0, early), sums.pitch)
                reset = Matrix(late.at(0, round_up(units, PANEL_COLUMNS)), sums.pitch)
                for sequence in code.range(0, count):
                    for unit, mask, values in self._units(code, at, sequence):
                        reset.at(sequence, unit).store(cell.reset(code, *values[:3]), mask)
                self._multiply(code, late, reset, at["late_panels"].origin, units, count, iteration)
            for sequence in code.range(0, count):
                self._advance(code, at, sequence, time)

    def _check_lengths(self, code: Code, row: LoopRow, count: Index) -> None:
        index = self.names.index("lengths")
        times = code.with_lanes(1).vector(row.numbers[0], I32)
        for sequence in code.range(0, count):
            length = (row.starts[index] + sequence * row.strides[index][1]).load(1)
            with code.when(((length < 0) | (length > times)).any()):
                report_fault(code)

    def _multiply(
        self,
        code: Code,
        out: Matrix,
        state: Matrix,
        panels: Pointer,
        columns: int,
        count: Index,
        iteration: Index,
    ) -> None:
        """out = state @ panels. Odd time steps go backwards, to start on the panels in cache."""
        depth, total = self.cell.units, ceil_div(columns, PANEL_COLUMNS)
        registers = code.target.registers
        widest = 8 if self.is_single else 4 if registers >= 32 else 2
        vectors = min(widest, PANEL_COLUMNS // code.lanes)
        tile_rows = 1 if self.is_single else min(6, (registers - 2 - vectors) // vectors)
        summation = chunked if (chunked := Summation.of(depth)).is_chunked else None
        is_odd = code.integer(iteration) % 2 > 0
        for place in code.range(0, total):
            first = is_odd.select(total - 1 - place, place) * PANEL_COLUMNS
            for part in code.range(0, PANEL_COLUMNS, vectors * code.lanes):
                weights, column = panels + first * depth + part, first + part
                panel = Panel(
                    code, weights, depth, vectors, tile_rows, column, None, summation, PANEL_COLUMNS
                )
                for top, height, multiply in panel.tiles(Span(0, count)):
                    sums = multiply.start([code.vector(0.0)] * (height * vectors))
                    multiply(sums, [state.at(top + down) for down in range(height)], 0, depth)
                    for index, value in enumerate(multiply.finish(sums)):
                        down, across = divmod(index, vectors)
                        out.at(top + down, column + across * code.lanes).store(value)

    def _advance(self, code: Code, at: dict[str, Matrix], sequence: Index, time: Index) -> None:
        """Do one time step. A sequence that has ended gives zeros, and keeps its states.

        The states of an empty sequence become zero.
        """
        length = at["lengths"].at(sequence).load(1)
        is_live = (length > code.with_lanes(1).vector(time, I32)).any()
        has_begun, zero = (length > 0).any(), code.vector(0.0)
        for unit, mask, (x, r, states, extras) in self._units(code, at, sequence):
            fresh = self.cell.next_states(code, x, r, states, extras)
            at["y"].at(sequence, unit).store(is_live.select(fresh[0], zero), mask)
            for name, new, old in zip(("hidden", "cell"), fresh, states, strict=False):
                kept = has_begun.select(old, zero)
                at[name].at(sequence, unit).store(is_live.select(new, kept), mask)

    def _units(
        self, code: Code, at: dict[str, Matrix], sequence: Index
    ) -> Iterator[tuple[Index, Flag | None, list[list[Vector]]]]:
        """Loop over a sequence's units, with the values that `Cell.next_states` takes."""
        gates = self.cell.gates

        def load(name: str, count: int) -> list[Vector]:
            places = (unit + index * self.cell.units for index in range(count))
            return [at[name].at(sequence, each).load(code.lanes, mask) for each in places]

        for unit, mask in code.vectors(0, self.cell.units):
            x, r = load("projected", gates), load("sums", gates)
            states = load("hidden", 1) + load("cell", self.cell.is_lstm)
            yield unit, mask, [x, r, states, load("extras", self.extras)]

"""NonMaxSuppression's loop. It is one task, since each class appends to the same output."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.codegen.code import Code
from convopt.codegen.values import Index, Pointer, Vector
from convopt.executors.native.array_code import ArrayLoop, LoopRow
from convopt.executors.native.loop_recorder import LoopRecorder, record_routine
from convopt.executors.native.ranks import HIGHEST, Heap, entry_of, key_of, place_of
from convopt.executors.native.step_code import report_fault
from convopt.operators import Unsupported
from convopt.operators.suppression import Box, Suppression


@record_routine.register(Suppression)
def _note(
    routine: Suppression,
    loops: LoopRecorder,
    out: Array,
    boxes: Array,
    scores: Array,
    *scalars: Array,
) -> None:
    if scores.shape[2] > HIGHEST:
        raise Unsupported
    plain, given = np.empty(0), [boxes, scores]
    for index, array in enumerate(given):
        if not array.flags.c_contiguous:  # as a constant may be
            given[index] = loops.temporary(plain, array.shape, array.dtype)
            loops.copy(given[index], array)
    heap = loops.temporary(plain, scores.shape[2:], np.int64)
    kept = loops.temporary(plain, (4, routine.most), np.float32)
    arrays = [out, heap, kept, *given, *scalars]
    loop = Suppress(len(arrays), False, replace(routine, most=0))
    sizes = np.array([*scores.shape, routine.most], np.int64)
    loops.note(loop, arrays, [], [(0, 0)] * len(arrays), [], 0, [sizes])


@dataclass(frozen=True)
class Suppress(ArrayLoop):
    """Takes a class's candidates from a heap, best first, and keeps each that overlaps none kept.

    The arrays are the result, the heap, each side of the kept boxes, and then the routine's inputs.
    `numbers[0]` is the offset of a table of the counts of images, classes, boxes, and boxes that
    may be kept.
    """

    routine: Suppression

    def dtype(self, array: int) -> str:
        return "int64" if array in (0, 1, 5) else "float32"

    def emit_row(self, code: Code, row: LoopRow) -> None:
        out, entries, kept, boxes, scores, real_length, limit, *floor = row.starts
        threshold = limit.load(1)
        with code.when(~((threshold >= 0) & (threshold <= 1)).any()):
            report_fault(code)
        images, classes, length, most = row.table(0, 4)
        heap, count = Heap(code, entries, 1), [code.integer(0)]
        for line in code.range(0, images * classes, carry=count):
            image, first = line // classes, count[0]
            state = [self._fill(code, heap, scores + line * length, real_length.read(), floor), 0]
            for _ in code.repeat(state, lambda: (state[0] > 0) & (state[1] < most)):  # noqa: B023
                left, taken = state
                place = place_of(-1 - heap.pop(left))
                numbers = boxes + (image * length + place) * 4
                box = self.routine.box(
                    code, [(numbers + n).broadcast(code.lanes) for n in range(4)]
                )
                sides = [kept + side * most for side in range(4)]
                is_clear = self._is_clear(code, box, sides, taken, limit.broadcast(code.lanes))
                with code.when(is_clear):
                    for side, value in zip(sides, box, strict=True):
                        (side + taken).store(value.shuffle(value, [0]))
                    for column, value in enumerate((image, line % classes, place)):
                        (out + (1 + first + taken) * 3 + column).write(value)
                state[:] = left - 1, is_clear.select(taken + 1, taken)
            count[0] = first + state[1]
        out.write(count[0])

    def _fill(
        self, code: Code, heap: Heap, scores: Pointer, length: Index, floor: list[Pointer]
    ) -> Index:
        """Fill the heap, and return its size. Entries are inverted to put the best on top."""

        def key(values: Vector, nan_wins: bool = False) -> Any:
            return key_of(values, largest=True, nan_wins=nan_wins)

        size = [code.integer(0)]
        for first, mask in code.whole_vectors_first(0, length, size):
            keys = key((scores + first).load(code.lanes, mask))
            counts = keys > key(floor[0].broadcast(code.lanes), True) if floor else keys >= keys
            for lane in code.each_lane(counts if mask is None else counts & mask, size):
                entry = entry_of(key((scores + first + lane).load(1)), first + lane)
                heap.at(size[0]).write(-1 - entry)
                size[0] += 1
        heap.arrange(size[0])
        return size[0]

    def _is_clear(
        self, code: Code, box: Box, sides: list[Pointer], kept: Index, limit: Vector
    ) -> Any:
        """Whether `box` overlaps no kept box too much. Masked lanes read as empty boxes."""
        seen = [code.integer(0)]
        for _ in code.repeat(seen, lambda: seen[0].within(kept)):
            mask = code.first_lanes(kept - seen[0])
            others = Box(*((side + seen[0]).load(code.lanes, mask) for side in sides))
            seen[0] = others.overlaps(code, box, limit).any().select(-1, seen[0] + code.lanes)
        return seen[0] >= 0

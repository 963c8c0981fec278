"""Gathering and scattering. An index is checked before anything is read or written at it."""

from dataclasses import dataclass
from functools import reduce
from operator import and_
from typing import Any

import numpy as np

from convopt.arithmetic.elementwise import FORMULAS
from convopt.arithmetic.primitives import Array
from convopt.codegen.code import Code
from convopt.codegen.values import I64, Flag, Index, Pointer, Vector
from convopt.executors.native.array_code import ArrayLoop, LoopRow
from convopt.executors.native.loop_recorder import (
    SUMMABLE,
    LoopAxis,
    LoopRecorder,
    bits_name,
    loop_axes,
    record_routine,
    type_name,
)
from convopt.executors.native.step_code import report_fault
from convopt.operators import Unsupported
from convopt.operators.indexing import Gather, Scatter


@record_routine.register(Gather)
def _note_gather(_: Gather, loops: LoopRecorder, out: Array, x: Array, indices: Array) -> None:
    _note(loops, None, out, x, indices)


@record_routine.register(Scatter)
def _note_scatter(
    scatter: Scatter, loops: LoopRecorder, x: Array, updates: Array, indices: Array
) -> None:
    if scatter.reduction != "none" and x.dtype not in SUMMABLE:
        raise Unsupported
    _note(loops, scatter.reduction, updates, x, indices)


def _note(
    loops: LoopRecorder, reduction: str | None, dense: Array, x: Array, indices: Array
) -> None:
    depth = indices.shape[-1]
    if not dense.size:
        return
    origin: Any = *[0] * depth, ...
    arrays = [dense, x[origin], indices[..., 0]]
    # If two updates have the same index the later wins, so the loop must go in logical order, not
    # in stride order.
    ordered = loop_axes(dense.shape, np.empty(dense.shape, np.uint8), *arrays)
    rows = [LoopAxis(size, strides[1:]) for size, strides in ordered]
    length, strides = rows.pop() if rows else (1, (0, 0, 0))
    is_slice = strides == (1, 1, 0)
    is_gathered = reduction is None and strides[::2] == (1, 1)
    dtype = bits_name(x) if reduction in (None, "none") else type_name(x)
    loops.note(
        Indexed(
            3, not (is_slice or is_gathered), is_slice, depth, reduction, dtype, type_name(indices)
        ),
        arrays,
        rows,
        [(0, strides[0]), (0, strides[1]), (indices.strides[-1] // indices.itemsize, strides[2])],
        [length],
        0 if reduction else dense.size,  # A scatter must run in order, on one thread.
        [
            np.array(
                [*x.shape[:depth], *(stride // x.itemsize for stride in x.strides[:depth])], "i8"
            )
        ],
    )


@dataclass(frozen=True)
class Indexed(ArrayLoop):
    """The loop of a gather or a scatter.

    The arrays are the gather's result or the scatter's updates, the indexed array, and the indices.
    `numbers` are the row's length, and the offset of a table of the indexed axes' sizes and then
    their strides. The indices' first stride leads from one coordinate to the next.
    """

    is_slice: bool  # a row is a run of the indexed array, with one index for all of it
    depth: int  # how many axes are indexed
    reduction: str | None  # None for a gather
    data_dtype: str
    index_dtype: str

    def dtype(self, array: int) -> str:
        return self.index_dtype if array == 2 else self.data_dtype

    def emit_row(self, code: Code, row: LoopRow) -> None:
        length, (dense, indexed, _) = row.numbers[0], row.starts
        axes = row.table(1, 2 * self.depth)
        if self.is_slice:
            offset, is_within = self._offsets(code.with_lanes(1), row, axes, 0, None)
            with code.when(is_within.any()):
                for place, mask in code.whole_vectors_first(0, length):
                    self._move(code, dense + place, indexed + offset.first() + place, mask)
            return
        for place, mask in code.whole_vectors_first(0, length):
            offsets, is_within = self._offsets(code, row, axes, place, mask)
            stride = row.strides[1][1]
            if self.is_scalar:
                with code.when(is_within.any()):
                    there = indexed + offsets.first() + place * stride
                    self._move(code, self._at(row, 0, place), there, None)
            else:  # A lane that is masked or out of bounds reads at offset 0, which is safe.
                offsets += code.lane_indices().convert(I64) * code.vector(stride, I64)
                values = (indexed + place * stride).gather(is_within.select(offsets, 0))
                (dense + place).store(values, mask)

    def _offsets(
        self, code: Code, row: LoopRow, axes: list[Index], place: Index, mask: Flag | None
    ) -> tuple[Vector, Flag]:
        """The offsets that a vector of indices selects, and a mask of those that are in bounds.

        An index that is out of bounds is reported as a fault.
        """
        offsets, checks = code.vector(0, I64), []
        for axis in range(self.depth):
            extent, stride = (code.vector(number, I64) for number in axes[axis :: self.depth])
            address = self._at(row, 2, place) + axis * row.strides[2][0]
            index = address.load(code.lanes, mask).convert(I64)
            index += (index < 0).select(extent, 0)
            checks.append(index.within(extent))
            offsets += index * stride
        is_within = reduce(and_, checks)
        with code.when((~is_within).any()):
            report_fault(code)
        return offsets, is_within if mask is None else is_within & mask

    def _move(self, code: Code, dense: Pointer, indexed: Pointer, mask: Flag | None) -> None:
        source, destination = (dense, indexed) if self.reduction else (indexed, dense)
        value = source.load(code.lanes, mask)
        if self.reduction and self.reduction != "none":
            combine = FORMULAS[self.reduction.title()].function
            value = combine(code, destination.load(code.lanes, mask), value)
        destination.store(value, mask)

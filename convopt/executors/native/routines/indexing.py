"""Gathering and scattering. An index is checked before anything is read or written at it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import and_

import numpy as np

from convopt.arithmetic.elementwise import FORMULAS
from convopt.arithmetic.primitives import Array
from convopt.codegen.code import Code
from convopt.codegen.values import Flag, Index, Pointer
from convopt.executors.native.array_code import ArrayLoop, Row
from convopt.executors.native.array_steps import (
    WORDS,
    LoopAxis,
    NativeArraySteps,
    bits_name,
    loop_axes,
    note_routine,
    type_name,
)
from convopt.executors.native.step_code import report_bad_index
from convopt.operators import Unsupported
from convopt.operators.indexing import Gather, Scatter

_SHORTEST_SLICE = 4  # elements; a shorter one is quicker to move with its index checked for each


@note_routine.register(Gather)
def _note_gather(_: Gather, steps: NativeArraySteps, out: Array, x: Array, indices: Array) -> None:
    _note(steps, None, out, x, indices)


@note_routine.register(Scatter)
def _note_scatter(
    scatter: Scatter, steps: NativeArraySteps, x: Array, updates: Array, indices: Array
) -> None:
    if scatter.reduction != "none" and x.dtype not in WORDS:
        raise Unsupported
    _note(steps, scatter.reduction, updates, x, indices)


def _note(
    steps: NativeArraySteps, reduction: str | None, dense: Array, x: Array, indices: Array
) -> None:
    depth = indices.shape[-1]
    if not dense.size:
        return
    arrays = [dense, x[*[0] * depth, ...], indices[..., 0]]
    # Of two updates to one place the later wins, so the order must not follow the strides.
    ordered = loop_axes(dense.shape, np.empty(dense.shape, np.uint8), *arrays)
    rows = [LoopAxis(size, strides[1:]) for size, strides in ordered]
    length, strides = rows.pop() if rows else (1, (0, 0, 0))
    is_slice = strides == (1, 1, 0) and length >= _SHORTEST_SLICE
    dtype = bits_name(x) if reduction in (None, "none") else type_name(x)
    steps.note(
        Indexed(3, not is_slice, depth, reduction, dtype, type_name(indices)),
        arrays,
        rows,
        [(0, strides[0]), (0, strides[1]), (indices.strides[-1] // indices.itemsize, strides[2])],
        [length],
        0 if reduction else dense.size,  # That order also keeps a scatter to one thread.
        [np.array([*x.shape[:depth], *(step // x.itemsize for step in x.strides[:depth])], "i8")],
    )


@dataclass(frozen=True)
class Indexed(ArrayLoop):
    """The arrays are a gather's result or a scatter's updates, the indexed one, and the indices.

    Own numbers: the row's length, and the offset of the indexed axes' sizes and then strides.
    The first own stride of the indices is from one coordinate to the next.
    """

    depth: int  # how many axes are indexed
    reduction: str | None  # None for a gather
    data_dtype: str
    index_dtype: str

    def dtype(self, array: int) -> str:
        return self.index_dtype if array == 2 else self.data_dtype

    def emit_row(self, code: Code, row: Row) -> None:
        length, numbers = row.numbers[0], row.table(1, 2 * self.depth)
        axes = list(zip(numbers[: self.depth], numbers[self.depth :], strict=True))
        for first in code.range(0, length if self.is_scalar else 1):
            for offset in self._if_within(code, self._at(row, 2, first), row.strides[2][0], axes):
                places = [(first, None)] if self.is_scalar else code.whole_vectors_first(0, length)
                for place, mask in places:
                    indexed = self._at(row, 1, place) + offset
                    self._move(code, self._at(row, 0, place), indexed, mask)

    def _if_within(
        self, code: Code, coordinates: Pointer, step: Index, axes: list[tuple[Index, Index]]
    ) -> Iterator[Index]:
        """The offset that the coordinates give, in code that runs only if they are in bounds."""
        offset, checks = 0, []
        for axis, (extent, stride) in enumerate(axes):
            index = (coordinates + axis * step).load(1).first()
            index += (index < 0).select(extent, 0)
            checks.append(index.within(extent))
            offset += index * stride
        is_within = reduce(and_, checks)
        with code.when(is_within):
            yield offset
        with code.when(~is_within):
            report_bad_index(code)

    def _move(self, code: Code, dense: Pointer, indexed: Pointer, mask: Flag | None) -> None:
        source, destination = (dense, indexed) if self.reduction else (indexed, dense)
        value = source.load(code.lanes, mask)
        if self.reduction and self.reduction != "none":
            combine = FORMULAS[self.reduction.title()].function
            value = combine(code, destination.load(code.lanes, mask), value)
        destination.store(value, mask)

"""The generated code of array loops. Every size and stride is an argument.

A loop iterates over "rows": the points of up to ROW_AXES outer axes, which the threads divide among
them. A subclass emits the code for one row, usually along the arrays' innermost axis. If there are
few rows, that axis may be cut into several tasks too.

The int64 arguments are, in order: the number of shares into which the rows are divided; the number
of cuts in each row; the sizes of the outer axes; the subclass's `LoopRow.numbers`; and for each
array, its context slot, its byte offset, its stride along each outer axis, and its two
`LoopRow.strides`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import count, islice
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from convopt.arithmetic.primitives import Lanes
from convopt.codegen import ir
from convopt.codegen.code import Code
from convopt.codegen.system import denormals_flushed
from convopt.codegen.values import (
    ADDRESS,
    F32,
    F64,
    I8,
    I32,
    I64,
    Flag,
    Index,
    Pointer,
    Vector,
    ceil_div,
    least,
    most,
    round_up,
)
from convopt.executors.native.step_code import CONSTANTS_SLOT, STEP_PARAMETERS
from convopt.kernels.encoding import Encoding
from convopt.kernels.passthrough import interleave
from convopt.kernels.window import Span
from convopt.operators.array_loops import RUN, identity_of
from convopt.targets import Target

ROW_AXES = 5
OWN_NUMBERS = 3
COLUMN_MULTIPLE = 64  # so that cuts fall between vectors, and between cache lines
_REDUCED_LANES = 16  # the same on every target, so that the order of summing is too


class LoopRow(NamedTuple):
    index: Index  # its position along the last outer axis
    starts: list[Pointer]  # where the row begins in each array
    strides: list[tuple[Index, Index]]  # two for each array, in elements; the subclass defines them
    numbers: list[Index]  # sizes and offsets that the subclass defines
    constants: Pointer
    columns: Span  # the part of the row that this task does, if the loop `has_columns`

    def table(self, number: int, length: int) -> list[Index]:
        """Read `length` int64s from the constants, at the byte offset `numbers[number]`."""
        first = (self.constants + self.numbers[number]).to(I64)
        return [(first + index).read() for index in range(length)]


@dataclass(frozen=True)
class ArrayLoop(ABC):
    arrays: int  # how many there are; the output, if any, is the first
    is_scalar: bool  # an array's innermost axis is strided, so the loop is not vectorised

    @property
    def has_columns(self) -> bool:
        """Whether rows can be cut. If so, `numbers[0]` is a row's length: see `LoopRow.columns`."""
        return False

    def dtype(self, array: int) -> str:
        return "float32"

    def element(self, array: int) -> ir.Type:
        return F64 if self.dtype(array) == "float64" else Encoding(self.dtype(array)).element

    def emit(self, symbol: str, target: Target, module: ir.Module) -> None:
        code = Code(
            module, symbol, STEP_PARAMETERS, replace(target, lanes=1) if self.is_scalar else target
        )
        # Comparisons keep denormals: flushing would change their answers, and gain no speed.
        with denormals_flushed(code, 0) if self.dtype(0) == "bool" else nullcontext():
            for row in self._rows(code):
                self.emit_row(code, row)
        code.finish()

    @abstractmethod
    def emit_row(self, code: Code, row: LoopRow) -> None: ...

    def _rows(self, code: Code) -> Iterator[LoopRow]:
        arguments, task, context, _ = code.parameters
        numbers = ((arguments.to(I64) + index).read() for index in count())
        shares, cuts, *outer_sizes, length = islice(numbers, 2 + ROW_AXES)
        own, cuts = list(islice(numbers, OWN_NUMBERS)), cuts if self.has_columns else 1
        share, width = task // cuts, round_up(ceil_div(own[0], cuts), COLUMN_MULTIPLE)
        columns = Span(*(least((task % cuts + end) * width, own[0]) for end in (0, 1)))
        origins, strides, constants = [], [], (context.to(ADDRESS) + CONSTANTS_SLOT).read()
        for array in range(self.arrays):
            slot, offset, *own_strides = islice(numbers, 4 + ROW_AXES)
            origins.append(((context.to(ADDRESS) + slot).read() + offset).to(self.element(array)))
            strides.append(own_strides)
        total = reduce(mul, outer_sizes, length)
        begin, end = share * total // shares, (share + 1) * total // shares
        for outer in code.range(begin // length, ceil_div(end, length)):
            starts, left = origins, outer
            for axis in reversed(range(ROW_AXES - 1)):
                place, left = left % outer_sizes[axis], left // outer_sizes[axis]
                starts = [
                    start + place * each[axis] for start, each in zip(starts, strides, strict=True)
                ]
            for index in code.range(
                most(begin - outer * length, 0), least(end - outer * length, length)
            ):
                here = [
                    start + index * each[ROW_AXES - 1]
                    for start, each in zip(starts, strides, strict=True)
                ]
                yield LoopRow(
                    index, here, [(each[-2], each[-1]) for each in strides], own, constants, columns
                )

    def _at(self, row: LoopRow, array: int, place: Index) -> Pointer:
        address: Pointer = row.starts[array] + (
            place * row.strides[array][1] if self.is_scalar else place
        )
        return address

    def _decoded(self, array: int, stored: Vector) -> Vector:
        """Narrower integers become int32."""
        is_signed = not self.dtype(array).startswith("u")
        return stored.convert(I32, is_signed) if self.element(array).width < 32 else stored


@dataclass(frozen=True)
class BoundFormula:
    """A function and its attributes. It must be module-level, so that a cache key can name it."""

    function: Callable[..., Lanes]
    attributes: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class ElementwiseLoop(ArrayLoop):
    """Applies a formula to each element. Without one, it copies elements of any size.

    `numbers[0]` is the row's length.
    """

    formula: BoundFormula | None
    arguments: tuple[str, ...]  # each is "along" (it varies along the row), "broadcast" or "absent"
    dtypes: tuple[str, ...]  # of each array

    has_columns = True

    def dtype(self, array: int) -> str:
        return self.dtypes[array]

    def emit_row(self, code: Code, row: LoopRow) -> None:
        for place, mask in code.whole_vectors_first(*row.columns):
            arrays = iter(range(1, self.arrays))
            values = [
                None if kind == "absent" else self._load(code, row, next(arrays), kind, place, mask)
                for kind in self.arguments
            ]
            result = (
                self.formula.function(code, *values, **dict(self.formula.attributes))
                if self.formula
                else values[0]
            )
            result = result.as_numbers(I8) if isinstance(result, Flag) else result
            self._at(row, 0, place).store(code.vector(result).convert(self.element(0)), mask)

    def _load(
        self, code: Code, row: LoopRow, array: int, kind: str, place: Index, mask: Any
    ) -> Vector:
        stored = (
            self._at(row, array, place).load(code.lanes, mask)
            if kind == "along"
            else row.starts[array].broadcast(code.lanes)
        )
        return self._decoded(array, stored) if self.formula else stored


@dataclass(frozen=True)
class Interleave(ArrayLoop):
    """A channel shuffle. `numbers[0]` is a group's length, and the stride is between groups."""

    groups: int

    def emit_row(self, code: Code, row: LoopRow) -> None:
        (out, source), length = row.starts, row.numbers[0]
        for place, mask in code.whole_vectors_first(0, length):
            vectors = [
                (source + group * row.strides[1][0] + place).load(code.lanes, mask)
                for group in range(self.groups)
            ]
            for index, vector in enumerate(interleave(vectors)):
                left = (
                    None
                    if mask is None
                    else code.first_lanes((length - place) * self.groups - index * code.lanes)
                )
                (out + place * self.groups + index * code.lanes).store(vector, left)


@dataclass(frozen=True)
class Reduce(ArrayLoop):
    """Reduces an axis in blocks, with a result for each. The last outer axis counts the blocks.

    `numbers` are the lengths of the row and of the reduced axis. The source's first stride is along
    the reduced axis.
    """

    reduction: str
    before: BoundFormula | None
    lanes_are_reduced: bool  # the reduced axis is the contiguous one, and the row has one result
    dtypes: tuple[str, str]  # of the result, which is also the type computed in, and of the source

    def dtype(self, array: int) -> str:
        return self.dtypes[array]

    @property
    def has_columns(self) -> bool:
        return not self.lanes_are_reduced

    @property
    def block(self) -> int:
        return RUN * (_REDUCED_LANES if self.lanes_are_reduced else 1)

    def emit_row(self, code: Code, row: LoopRow) -> None:
        extent = least(row.numbers[1] - row.index * self.block, self.block)
        if self.lanes_are_reduced:
            code = code.with_lanes(1 if self.is_scalar else _REDUCED_LANES)
            total = [self._identity(code)]
            for place, mask in code.whole_vectors_first(0, extent, total):
                total[0] = self._accumulate(code, total[0], row.starts[1] + place, mask)
            result = code.across(total[0], partial(self._combine, code))
            row.starts[0].store(result, code.first_lanes(1))
            return
        for place, mask in code.whole_vectors_first(*row.columns):
            total = [self._identity(code)]
            for index in code.range(0, extent, carry=total):
                address = self._at(row, 1, place) + index * row.strides[1][0]
                total[0] = self._accumulate(code, total[0], address, mask)
            self._at(row, 0, place).store(total[0], mask)

    def _identity(self, code: Code) -> Vector:
        return code.vector(identity_of(self.reduction, np.dtype(self.dtype(0))), self.element(0))

    def _accumulate(self, code: Code, total: Vector, address: Pointer, mask: Any) -> Any:
        value = address.load(code.lanes, mask).convert(self.element(0))
        value = self.before.function(code, value) if self.before else value
        value = value if mask is None else mask.select(value, self._identity(code))
        return self._combine(code, total, value)

    def _combine(self, code: Code, a: Vector, b: Vector) -> Any:
        if self.reduction in ("max", "min"):
            return code.maximum(a, b) if self.reduction == "max" else code.minimum(a, b)
        return a + b if self.reduction == "sum" else a * b


@dataclass(frozen=True)
class Mix(ArrayLoop):
    """The loop of `ArrayLoops.mix`. The mixed axis is the last outer axis.

    `numbers` are the row's length, and the offsets of the index and weight tables. The source's
    first stride is along the mixed axis.
    """

    taps: int
    source_dtype: str  # float32 if it is weighted, and otherwise an integer type, which is copied

    def dtype(self, array: int) -> str:
        return self.source_dtype

    def emit_row(self, code: Code, row: LoopRow) -> None:
        length, *tables = row.numbers
        indices, weights = (
            (row.constants + table).to(kind) + row.index * self.taps
            for table, kind in zip(tables, (I64, F32), strict=True)
        )
        offsets = [(indices + tap).read() * row.strides[1][0] for tap in range(self.taps)]
        weighted = self.taps if self.source_dtype == "float32" else 0
        factors = [(weights + tap).broadcast(code.lanes) for tap in range(weighted)]
        for place, mask in code.whole_vectors_first(0, length):
            total, *others = [
                (self._at(row, 1, place) + offset).load(code.lanes, mask) for offset in offsets
            ]
            total = total * factors[0] if factors else total
            for value, factor in zip(others, factors[1:], strict=True):
                total = code.fma(value, factor, total)
            self._at(row, 0, place).store(total, mask)

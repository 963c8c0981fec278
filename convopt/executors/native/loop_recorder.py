"""Recording an operator's array loops, for generated code to carry out in every run.

The operator is given real NumPy views of memory that is reserved but never touched. Only their
addresses and strides are recorded. An address is recorded as an offset from one of the call's
tensors, so a recording serves every call of the same form, wherever a plan puts its tensors.
"""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, singledispatch
from math import gcd, prod
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.codegen.values import ceil_div, round_up
from convopt.executors.executor import address_of
from convopt.executors.native import array_code
from convopt.executors.native.array_code import OWN_NUMBERS, ROW_AXES, ArrayLoop
from convopt.executors.native.step_code import CONSTANTS_SLOT
from convopt.executors.native.transposing import Transposition
from convopt.operators import Unsupported
from convopt.operators.array_loops import ArrayLoops, LaneFunction, Routine
from convopt.program.memory import ALIGNMENT
from convopt.targets import Target

TEMPORARY, _OWN_CONSTANT = -1, -2  # tensor indices for arrays that are no tensor of the call
_SMALLEST_THREADED_LOOP = 20_000  # elements; a smaller loop runs on one thread
_EVEN_ROWS = 8  # With this many rows for each thread, an uneven division hardly matters.
_SHORTEST_CUT = 4 * array_code.COLUMN_MULTIPLE
_FLOAT32 = np.dtype(np.float32)
WORDS = frozenset(map(np.dtype, ("float32", "int32", "int64")))
SUMMABLE = WORDS | {np.dtype("float64")}
_CONVERTIBLE = SUMMABLE | {*map(np.dtype, ("int16", "uint16", "int8", "uint8", "bool"))}


class RecordedLoop(NamedTuple):
    """One recorded call of a loop."""

    loop: ArrayLoop
    arguments: "array[int]"
    tasks: int
    # For each array, the position of its (slot, offset) in `arguments`, and the index of its
    # tensor.
    references: list[tuple[int, int]]
    tables: list[tuple[int, Array]]  # each constant, with the position of its offset in `arguments`


class LoopAxis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each array, in elements


class LoopRecorder(ArrayLoops):
    """Records loops. It raises Unsupported if none fits, and the operator then runs in NumPy."""

    def __init__(self, target: Target, threads: int) -> None:
        self.recorded: list[RecordedLoop] = []
        self.temporary_bytes, self.target, self.threads = 0, target, threads
        # Maps the id of an array that owns memory to a view of that memory, the index of the view's
        # tensor, and the view's byte offset in that tensor.
        self._locations: dict[int, tuple[Array, int, int]] = {}

    def register(self, tensor: Array, index: int) -> None:
        """Declare that `tensor` is the call's tensor number `index`."""
        self._locations[id(_owner(tensor))] = tensor, index, 0

    def temporary(self, like: Array, shape: Sequence[int], dtype: Any = None) -> Array:
        made = super().temporary(like, shape, dtype)
        self._locations[id(made)] = made, TEMPORARY, self.temporary_bytes
        self.temporary_bytes += round_up(made.nbytes, ALIGNMENT)
        return made

    def copy(self, out: Array, source: Array | float) -> None:
        if isinstance(source, float):
            source = self.constant(np.array(source, out.dtype))
        is_same_shape = source.shape == out.shape
        if is_same_shape and address_of(out) == address_of(source):
            pairs = zip(out.shape, out.strides, source.strides, strict=True)
            if all(size < 2 or own == other for size, own, other in pairs):
                return  # it was written in place
        axes = loop_axes(out.shape, out, source)
        if is_same_shape and len(axes) > 1 and axes[-1].size in (2, 4) and out.itemsize == 4:
            *rows, outer, inner = axes
            if inner.strides[0] == 1 and outer.strides == (inner.size, 1):
                loop = array_code.Interleave(2, False, inner.size)
                strides = [(0, 0), (inner.strides[1], 0)]
                self.note(loop, [out, source], rows, strides, [outer.size], out.size)
                return
        if out.itemsize == 4 and (doubled := _by_pairs(axes)):
            *rows, (length, spacings) = doubled
            wide = array_code.ElementwiseLoop(2, True, None, ("along",), ("int64",) * 2)
            self.note(
                wide, [out, source], rows, [(0, each) for each in spacings], [length], out.size
            )
            return
        if out.itemsize == 4 and (transposed := _transposed_axes(axes, self.target.lanes)):
            others, inner, outer = transposed
            lanes, strides = self.target.lanes, [(outer.strides[0], 0), (inner.strides[1], 0)]
            blocks = LoopAxis(ceil_div(outer.size, lanes), (outer.strides[0] * lanes, lanes))
            rows, sizes = [*others, blocks], [inner.size, outer.size]
            self.note(Transposition(2, False), [out, source], rows, strides, sizes, out.size)
            return
        self._note_map([out, source], axes, None, [source])

    def map(
        self, out: Array, formula: LaneFunction, *arguments: Array | float | None, **attributes: Any
    ) -> None:
        require_floats(out, *arguments)
        self.convert(out, formula, *arguments, **attributes)

    def convert(
        self, out: Array, formula: LaneFunction, *arguments: Array | float | None, **attributes: Any
    ) -> None:
        for each in (out, *arguments):
            if isinstance(each, np.ndarray) and each.dtype not in _CONVERTIBLE:
                raise Unsupported
        self._map(
            out, array_code.BoundFormula(formula, tuple(sorted(attributes.items()))), arguments
        )

    def reduce(
        self, reduction: str, x: Array, axes: tuple[int, ...], before: LaneFunction | None = None
    ) -> Array:
        return self._reduce(reduction, x, axes, before, type_name(x))

    def wide_sum(
        self, x: Array, axes: tuple[int, ...], before: LaneFunction | None = None
    ) -> Array:
        return self._reduce("sum", x, axes, before, "float64")

    def _reduce(
        self,
        reduction: str,
        x: Array,
        axes: tuple[int, ...],
        before: LaneFunction | None,
        dtype: str,
    ) -> Array:
        if not x.size or x.dtype not in WORDS:
            raise Unsupported
        runs = _runs(x, axes)
        while True:
            # Reduce one group of adjacent axes at a time, the largest first.
            extent, run = max(runs, key=itemgetter(0)) if runs else (1, [])
            x, before = self._reduce_blocks(reduction, x, extent, run, before, dtype), None
            if not (runs := _runs(x, axes)):
                return x

    def _reduce_blocks(
        self,
        reduction: str,
        x: Array,
        extent: int,
        run: Sequence[int],
        before: LaneFunction | None,
        dtype: str,
    ) -> Array:
        """Reduce the axes of `run` in blocks. The first of them gets one result per block."""
        stride = x.strides[run[-1]] // x.itemsize if run else 0
        formula = array_code.BoundFormula(before) if before else None
        loop = array_code.Reduce(2, False, reduction, formula, stride == 1, (dtype, type_name(x)))
        shape, blocks = list(x.shape), ceil_div(extent, loop.block)
        for axis in run:
            shape[axis] = 1
        blocked = [*shape[: run[0]], blocks, *shape[run[0] + 1 :]] if run else shape
        out = self.temporary(x, blocked, dtype)
        kept = loop_axes(shape, out, x)
        inner = LoopAxis(1, (1, 1)) if stride == 1 or not kept else kept.pop()
        spacing = out.strides[run[0]] // out.itemsize if run else 0
        self.note(
            loop if inner.strides == (1, 1) else replace(loop, is_scalar=True),
            [out, x],
            [*kept, LoopAxis(blocks, (spacing, loop.block * stride))],
            [(0, inner.strides[0]), (stride, inner.strides[1])],
            [inner.size, extent],
            x.size,
        )
        return out

    def mix(self, out: Array, x: Array, axis: int, indices: Array, weights: Array | None) -> None:
        if weights is not None:
            require_floats(x)
        others = loop_axes(
            [1 if each == axis else size for each, size in enumerate(out.shape)], out, x
        )
        along, across = (array.strides[axis] // array.itemsize for array in (out, x))
        inner = others.pop() if others and others[-1].strides[0] < along else LoopAxis(1, (0, 0))
        tables = [np.ascontiguousarray(table) for table in (indices, weights) if table is not None]
        dtype = bits_name(x) if weights is None else "float32"
        loop = array_code.Mix(2, inner.strides != (1, 1), indices.shape[1], dtype)
        rows = [*others, LoopAxis(out.shape[axis], (along, 0))]
        self.note(
            loop,
            [out, x],
            rows,
            [(0, inner.strides[0]), (across, inner.strides[1])],
            [inner.size],
            out.size,
            tables,
        )

    def run(self, routine: Routine, *arrays: Any) -> None:
        record_routine(routine, self, *arrays)

    def _map(
        self, out: Array, formula: array_code.BoundFormula, given: Sequence[Array | float | None]
    ) -> None:
        arrays = [out]
        for each in given:
            if isinstance(each, float):
                is_wide = isinstance(given[0], np.ndarray) and given[0].dtype == np.float64
                arrays.append(self.constant(np.array(each, np.float64 if is_wide else _FLOAT32)))
            elif each is not None:
                arrays.append(each)
        self._note_map(arrays, loop_axes(out.shape, *arrays), formula, given)

    def _note_map(
        self,
        arrays: Sequence[Array],
        axes: list[LoopAxis],
        formula: array_code.BoundFormula | None,
        given: Sequence[object],
    ) -> None:
        """`arrays` are the output and those of the `given` arguments that are not absent."""
        out = arrays[0]
        length, strides = axes.pop() if axes else (1, (1,) * len(arrays))
        is_scalar = strides[0] != 1 or not {0, 1}.issuperset(strides)
        moving = iter(strides[1:])
        kinds = ["absent" if x is None else "along" if next(moving) else "broadcast" for x in given]
        dtypes = [*map(type_name, arrays)] if formula else [bits_name(out)] * 2
        loop = array_code.ElementwiseLoop(
            len(arrays), is_scalar, formula, tuple(kinds), tuple(dtypes)
        )
        self.note(loop, arrays, axes, [(0, stride) for stride in strides], [length], out.size)

    def note(
        self,
        loop: ArrayLoop,
        arrays: Sequence[Array],
        rows: Sequence[LoopAxis],
        strides: Sequence[tuple[int, int]],
        numbers: Sequence[int],
        effort: int,
        own_tables: Sequence[Array] = (),
    ) -> None:
        """Record a call of `loop`, whose outer axes are `rows`.

        `effort`, in elements, decides whether threads share it. `own_tables` are constants, whose
        offsets are appended to `numbers`.
        """
        if not arrays[0].size:
            return
        if (unused := ROW_AXES - len(rows)) < 0:
            raise Unsupported
        # One column holds the sizes of the axes, and the others each array's strides along them.
        table = [(1,) + (0,) * len(arrays)] * unused + [(size, *each) for size, each in rows]
        sizes, *row_strides = zip(*table)  # noqa: B905
        shares = cuts = 1
        if effort >= _SMALLEST_THREADED_LOOP:
            shares, cuts = self._division(prod(sizes), numbers[0] if loop.has_columns else 0)
        arguments = [shares, cuts, *sizes, *numbers]
        references, tables = [], [*enumerate(own_tables, len(arguments))]
        arguments += [0] * (OWN_NUMBERS - len(numbers))
        for place, each in enumerate(arrays):
            # An unknown array is a copy that NumPy made where the operator expected a view.
            if (location := self._locations.get(id(_owner(each)))) is None:
                raise Unsupported
            tensor, index, origin = location
            if index == _OWN_CONSTANT:
                tables.append((len(arguments) + 1, each))
            else:
                references.append((len(arguments), index))
            offset = origin if each is tensor else origin + address_of(each) - address_of(tensor)
            arguments += CONSTANTS_SLOT, offset
            arguments += row_strides[place]
            arguments += strides[place]
        self.recorded.append(
            RecordedLoop(loop, array("q", arguments), shares * cuts, references, tables)
        )

    def _division(self, rows: int, length: int) -> tuple[int, int]:
        """How many shares to divide the rows into, and how many cuts to divide each row into.

        Rows are cut only if they are long, and too few to divide evenly among the threads.
        """
        shares = gcd(rows, self.threads)
        cuts = self.threads // shares
        if rows < _EVEN_ROWS * self.threads and length >= _SHORTEST_CUT * cuts:
            return shares, cuts
        return min(rows, self.threads), 1

    def constant(self, array: Array) -> Array:
        self.register(array, _OWN_CONSTANT)
        return array


@singledispatch
def record_routine(routine: Routine, loops: LoopRecorder, *arrays: Any) -> None:
    """Each module of routines/ registers the generated form of a routine here."""
    raise Unsupported


def _owner(array: Array) -> Array:
    while isinstance(base := array.base, np.ndarray):
        array = base
    return array


def type_name(x: Array) -> str:
    return _name(x.dtype)


def bits_name(x: Array) -> str:
    """The integer type that `x` is copied as, so that types of one size share their loops."""
    return f"int{8 * x.itemsize}"


@cache
def _name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy spells it out afresh each time, in Python.


def require_floats(*arguments: Array | float | None) -> None:
    for each in arguments:
        if isinstance(each, np.ndarray) and each.dtype != _FLOAT32:
            raise Unsupported


def last_strides(*arrays: Array) -> list[tuple[int, int]]:
    """The `LoopRow.strides` of a loop that runs along each array's last axis."""
    return [(each.strides[-1] // each.itemsize, 0) for each in arrays]


def loop_axes(shape: Sequence[int], *arrays: Array) -> list[LoopAxis]:
    """The axes for a loop over `shape`, from the first array's largest stride to its smallest.

    Axes of size one are dropped, and neighbours are merged where every array's strides allow.
    """
    views = [(each.shape, each.strides, each.itemsize) for each in arrays]
    axes = []
    for axis, size in enumerate(shape, -len(shape)):
        if size > 1:
            spacings = []
            for sizes, strides, itemsize in views:
                moves = len(sizes) >= -axis and sizes[axis] > 1
                spacings.append(strides[axis] // itemsize if moves else 0)
            axes.append((-spacings[0], axis, size, spacings))
    axes.sort()
    joined: list[LoopAxis] = []
    length, outer = 1, None
    for _, _, size, spacings in axes:
        if outer and outer != [stride * size for stride in spacings]:
            joined.append(LoopAxis(length, tuple(outer)))
            length = 1
        length, outer = length * size, spacings
    if outer:
        joined.append(LoopAxis(length, tuple(outer)))
    return joined


def _by_pairs(axes: list[LoopAxis]) -> list[LoopAxis]:
    """The axes for copying pairs as elements of twice the width, or [] if that is impossible."""
    if axes[-1:] != [(2, (1, 1))] or any(
        stride % 2 for _, strides in axes[:-1] for stride in strides
    ):
        return []
    return [LoopAxis(size, tuple(stride // 2 for stride in strides)) for size, strides in axes[:-1]]


def _transposed_axes(
    axes: list[LoopAxis], lanes: int
) -> tuple[list[LoopAxis], LoopAxis, LoopAxis] | None:
    """If a copy transposes: its other axes, the result's innermost axis, and the source's."""
    for outer in axes[:-1]:
        *others, inner = (axis for axis in axes if axis is not outer)
        fills_a_square = min(inner.size, outer.size) * 2 >= lanes
        if inner.strides[0] == outer.strides[1] == 1 and fills_a_square:
            return others, inner, outer
    return None


def _runs(x: Array, axes: Sequence[int]) -> list[tuple[int, list[int]]]:
    """The axes that are longer than one, in groups that lie in memory as a single axis would.

    Each entry is (number of elements, axes).
    """
    shape, strides = x.shape, x.strides
    runs: list[tuple[int, list[int]]] = []
    for axis in sorted(axes, key=strides.__getitem__, reverse=True):
        if (size := shape[axis]) > 1:
            joins = runs and strides[runs[-1][1][-1]] == strides[axis] * size
            extent, run = runs.pop() if joins else (1, [])
            runs.append((extent * size, [*run, axis]))
    return runs

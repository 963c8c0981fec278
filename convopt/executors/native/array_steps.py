"""Noting an operator's array steps down, for generated loops to carry out in every run.

The operator is shown real NumPy views of memory that is reserved but never touched. Their addresses
and strides are all that is kept.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convopt.arithmetic.epilogue import NO_EPILOGUE, Epilogue, Operand
from convopt.arithmetic.primitives import Array
from convopt.codegen.values import ceil_div, round_up
from convopt.executors.executor import address_of
from convopt.executors.native import array_code
from convopt.executors.native.array_code import MATMUL_BLOCK, OWN_NUMBERS, ROW_AXES, ArrayLoop
from convopt.executors.native.constants import Constants
from convopt.executors.native.step_code import CONSTANTS_SLOT, FIRST_REGION_SLOT
from convopt.kernels.summation import LONGEST_CHUNK
from convopt.operators import Unsupported
from convopt.operators.array_steps import ArraySteps, Formula
from convopt.program.memory import ALIGNMENT
from convopt.program.plan import ARENA
from convopt.targets import Target

_SMALLEST_SHARED_LOOP = 20_000  # elements
_CONVERTIBLE = ("float32", "float64", "int32", "int8", "uint8")


class Noted(NamedTuple):
    loop: ArrayLoop
    arguments: list[int]
    tasks: int


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each array, in elements


class NativeArraySteps(ArraySteps):
    """Raises Unsupported for what no loop can do, and the operator then runs in NumPy."""

    def __init__(
        self,
        regions: Sequence[Array],
        constants: Constants,
        free: int,
        target: Target,
        threads: int,
    ) -> None:
        """Temporaries go into the arena from the offset `free` on."""
        self.noted: list[Noted] = []
        self._constants = constants
        self.arena_bytes, self._target, self._threads = free, target, threads
        # By an owning array's id: the array, its slot, and what to add to an address in it.
        self._homes = {
            id(array): (array, FIRST_REGION_SLOT + index, -address_of(array))
            for index, array in enumerate(regions)
        }

    def know(self, constant: Array) -> None:
        self._homes[id(_owner(constant))] = constant, CONSTANTS_SLOT, 0

    def temporary(self, like: Array, shape: Sequence[int], dtype: Any = None) -> Array:
        array = super().temporary(like, shape, dtype)
        self._homes[id(array)] = (
            array,
            FIRST_REGION_SLOT + ARENA,
            self.arena_bytes - address_of(array),
        )
        self.arena_bytes += round_up(array.nbytes, ALIGNMENT)
        return array

    def copy(self, out: Array, source: Array | float) -> None:
        if isinstance(source, np.ndarray) and source.shape == out.shape:
            *rows, outer, inner = [_Axis(1, (0, 0))] * 2 + _axes(out.shape, out, source)
            if address_of(out) == address_of(source) and all(
                len({*axis.strides}) == 1 for axis in (*rows, outer, inner)
            ):
                return  # it was written in place
            if (
                inner.size in (2, 4)
                and inner.strides[0] == 1
                and outer.strides == (inner.size, 1)
                and out.itemsize == 4
            ):
                loop = array_code.Interleave(2, False, inner.size)
                strides = [(0, 0), (inner.strides[1], 0)]
                self._note(loop, [out, source], rows[2:], strides, [outer.size], out.size)
                return
        self._map(
            out,
            None,
            [self._constant(np.array(source, out.dtype)) if isinstance(source, float) else source],
        )

    def map(
        self, out: Array, formula: Formula, *arguments: Array | float | None, **attributes: Any
    ) -> None:
        _require_floats(out, *(array for array in arguments if isinstance(array, np.ndarray)))
        self._map(out, array_code.Formula(formula, tuple(sorted(attributes.items()))), arguments)

    def convert(self, out: Array, formula: Formula, *arguments: Array | float) -> None:
        if any(
            getattr(array, "dtype", "float32") not in _CONVERTIBLE for array in (out, *arguments)
        ):
            raise Unsupported
        self._map(out, array_code.Formula(formula), arguments)

    def reduce(
        self, reduction: str, x: Array, axes: tuple[int, ...], before: Formula | None = None
    ) -> Array:
        return self._reduce(reduction, x, axes, before, "float32")

    def wide_sum(self, x: Array, axes: tuple[int, ...], before: Formula | None = None) -> Array:
        return self._reduce("sum", x, axes, before, "float64")

    def _reduce(
        self, reduction: str, x: Array, axes: tuple[int, ...], before: Formula | None, dtype: str
    ) -> Array:
        _require_floats(x)
        if not x.size:
            raise Unsupported
        while True:
            # One run of axes that lie together at a time, the longest first.
            run = max(
                _runs(x, axes), key=lambda run: prod(x.shape[axis] for axis in run), default=[]
            )
            out = self._reduce_blocks(reduction, x, run, before, dtype)
            if not _runs(out, axes):
                return out
            x, before = out, None

    def _reduce_blocks(
        self, reduction: str, x: Array, run: Sequence[int], before: Formula | None, dtype: str
    ) -> Array:
        """The run's first axis keeps one result for each block."""
        extent = prod(x.shape[axis] for axis in run)
        stride = x.strides[run[-1]] // x.itemsize if run else 0
        formula = array_code.Formula(before) if before else None
        loop = array_code.Reduce(2, False, reduction, formula, stride == 1, (dtype, x.dtype.name))
        shape = [1 if axis in run else size for axis, size in enumerate(x.shape)]
        blocks, first = ceil_div(extent, loop.block), run[:1]
        out = self.temporary(
            x, [blocks if [axis] == first else n for axis, n in enumerate(shape)], dtype
        )
        kept = _axes(shape, out, x)
        inner = _Axis(1, (1, 1)) if stride == 1 or not kept else kept.pop()
        step = out.strides[run[0]] // out.itemsize if run else 0
        self._note(
            replace(loop, is_scalar=inner.strides != (1, 1)),
            [out, x],
            [*kept, _Axis(blocks, (step, loop.block * stride))],
            [(0, inner.strides[0]), (stride, inner.strides[1])],
            [inner.size, extent],
            x.size,
        )
        return out

    def mix(self, out: Array, x: Array, axis: int, indices: Array, weights: Array | None) -> None:
        _require_floats(x)
        others = _axes([1 if each == axis else size for each, size in enumerate(out.shape)], out, x)
        along, across = (array.strides[axis] // array.itemsize for array in (out, x))
        inner = others.pop() if others and others[-1].strides[0] < along else _Axis(1, (0, 0))
        tables = [
            self._constants.offset(np.ascontiguousarray(table))
            for table in (indices, weights)
            if table is not None
        ]
        loop = array_code.Mix(2, inner.strides != (1, 1), indices.shape[1], weights is not None)
        rows = [*others, _Axis(out.shape[axis], (along, 0))]
        self._note(
            loop,
            [out, x],
            rows,
            [(0, inner.strides[0]), (across, inner.strides[1])],
            [inner.size, *tables],
            out.size,
        )

    def matmul(
        self,
        out: Array,
        a: Array,
        b: Array,
        epilogue: Epilogue = NO_EPILOGUE,
        operands: Sequence[Array] = (),
    ) -> None:
        _require_floats(a, b, *operands)
        (m, k), n, lanes = a.shape[-2:], b.shape[-1], self._target.lanes
        if not (k and out.size) or (n > 1 and out.strides[-1] != out.itemsize):
            raise Unsupported
        arrays = [out, a, *(self._matrices(each) for each in (b, *operands))]
        strides = [
            (array.strides[-2] // 4 * (array.shape[-2] > 1), array.strides[-1] // 4)
            for array in arrays
        ]
        kinds = tuple(
            Operand(index, per_pixel=True, per_channel=operand.shape[-1] > 1)
            for index, operand in enumerate(arrays[3:])
        )
        vectors = min(ceil_div(n, lanes), 4 if self._target.registers >= 32 else 2)
        loop = array_code.MatMul(
            len(arrays), False, vectors, k > LONGEST_CHUNK, replace(epilogue, operands=kinds)
        )
        batches = _axes(out.shape[:-2], *(array[..., 0, 0] for array in arrays))
        rows = [*batches, _Axis(ceil_div(m, MATMUL_BLOCK), (0,) * len(arrays))]
        self._note(loop, arrays, rows, strides, [m, k, n], out.size * k // 8)

    def _matrices(self, x: Array) -> Array:
        """With at least two axes, and no gaps along the last. That may take a copy."""
        x = np.atleast_2d(x)
        if x.shape[-1] == 1 or x.strides[-1] == x.itemsize:
            return x
        self.copy(packed := self.temporary(np.empty(0, x.dtype), x.shape), x)
        return packed

    def _map(
        self, out: Array, formula: array_code.Formula | None, given: Sequence[Array | float | None]
    ) -> None:
        floats = np.float64 if getattr(given[0], "dtype", "") == "float64" else np.float32
        arguments = [
            self._constant(np.array(each, floats)) if isinstance(each, float) else each
            for each in given
        ]
        arrays = [out, *(array for array in arguments if array is not None)]
        *rows, inner = _axes(out.shape, *arrays) or [_Axis(1, (1,) * len(arrays))]
        is_scalar = inner.strides[0] != 1 or not {0, 1}.issuperset(inner.strides)
        strides = iter(inner.strides[1:])
        kinds = tuple(
            "absent" if array is None else "along" if next(strides) else "broadcast"
            for array in arguments
        )
        dtypes = tuple(
            array.dtype.name if formula else f"int{8 * out.itemsize}" for array in arrays
        )
        loop = array_code.Map(len(arrays), is_scalar, formula, kinds, dtypes)
        self._note(
            loop, arrays, rows, [(0, stride) for stride in inner.strides], [inner.size], out.size
        )

    def _note(
        self,
        loop: ArrayLoop,
        arrays: Sequence[Array],
        rows: Sequence[_Axis],
        strides: Sequence[tuple[int, int]],
        numbers: Sequence[int],
        effort: int,
    ) -> None:
        if not arrays[0].size:
            return
        if len(rows) > ROW_AXES:
            raise Unsupported
        rows = [*[_Axis(1, (0,) * len(arrays))] * (ROW_AXES - len(rows)), *rows]
        sizes = [axis.size for axis in rows]
        tasks = min(self._threads, prod(sizes)) if effort >= _SMALLEST_SHARED_LOOP else 1
        arguments = [tasks, *sizes, *numbers, *[0] * (OWN_NUMBERS - len(numbers))]
        for index, array in enumerate(arrays):
            # An array with no home is a copy that NumPy made, where the operator wanted a view.
            if (home := self._homes.get(id(_owner(array)))) is None:
                raise Unsupported
            _, slot, shift = home
            is_constant = slot == CONSTANTS_SLOT
            offset = self._constants.offset(array) if is_constant else address_of(array) + shift
            arguments += [slot, offset, *[axis.strides[index] for axis in rows], *strides[index]]
        self.noted.append(Noted(loop, arguments, tasks))

    def _constant(self, array: Array) -> Array:
        self.know(array)
        return array


def _owner(array: Array) -> Array:
    return _owner(array.base) if isinstance(array.base, np.ndarray) else array


def _require_floats(*arrays: Array) -> None:
    if any(array.dtype != np.float32 for array in arrays):
        raise Unsupported


def _axes(shape: Sequence[int], *arrays: Array) -> list[_Axis]:
    """Outermost first for the first array, without axes of one, and joined wherever all allow."""
    strides = [
        [0] * (len(shape) - array.ndim)
        + [
            stride // array.itemsize * (size > 1)
            for size, stride in zip(array.shape, array.strides, strict=True)
        ]
        for array in arrays
    ]
    axes = [
        _Axis(size, each)
        for size, each in zip(shape, zip(*strides, strict=True), strict=True)
        if size > 1
    ]
    joined: list[_Axis] = []
    for axis in sorted(axes, key=lambda axis: -axis.strides[0]):
        if joined and joined[-1].strides == tuple(stride * axis.size for stride in axis.strides):
            axis = _Axis(joined.pop().size * axis.size, axis.strides)
        joined.append(axis)
    return joined


def _runs(x: Array, axes: Sequence[int]) -> list[list[int]]:
    """The axes that are longer than one, in groups that lie in memory as a single axis would."""
    runs: list[list[int]] = []
    for axis in sorted(
        (axis for axis in axes if x.shape[axis] > 1), key=lambda axis: -x.strides[axis]
    ):
        if runs and x.strides[runs[-1][-1]] == x.strides[axis] * x.shape[axis]:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs

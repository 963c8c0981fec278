"""A product of two computed matrices, on the micro-kernel."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from convopt.arithmetic.epilogue import Epilogue, Operand
from convopt.arithmetic.primitives import Array
from convopt.codegen.code import Code
from convopt.codegen.values import ceil_div, least
from convopt.executors.native.array_code import ArrayLoop, LoopRow
from convopt.executors.native.loop_recorder import (
    LoopAxis,
    LoopRecorder,
    loop_axes,
    record_routine,
    require_floats,
)
from convopt.kernels.panels import panels_in_place
from convopt.kernels.summation import LONGEST_CHUNK, Summation
from convopt.kernels.task import FeatureMap as Matrix
from convopt.kernels.task import Sink
from convopt.kernels.window import Span
from convopt.operators import Unsupported
from convopt.operators.matrices import MatrixProduct
from convopt.operators.views import packed, row_major

MATMUL_BLOCK = 48  # rows of the result in one row of the loop
# For a larger k, a contiguous copy costs less than strided reads' cache misses.
_DEEPEST_STRIDED = 64


@record_routine.register(MatrixProduct)
def _note(
    product: MatrixProduct,
    loops: LoopRecorder,
    out: Array,
    a: Array,
    b: Array,
    *operands: Array,
) -> None:
    require_floats(a, b, *operands)
    (m, k), n, lanes = a.shape[-2:], b.shape[-1], loops.target.lanes
    if not (k and out.size):
        raise Unsupported
    if k > _DEEPEST_STRIDED:
        a, b = rows_of(loops, a), compact(loops, b) if m > MATMUL_BLOCK else b
    b, *others = (rows_of(loops, np.atleast_2d(each)) for each in (b, *operands))
    kinds = tuple(Operand(index, True, each.shape[-1] > 1) for index, each in enumerate(others))
    epilogue = replace(product.epilogue, operands=kinds)
    vectors = min(ceil_div(n, lanes), 4 if loops.target.registers >= 32 else 2)
    with in_rows(loops, out) as result:
        arrays = [result, a, b, *others]
        loop = MatMul(len(arrays), False, vectors, k > LONGEST_CHUNK, epilogue)
        batches = loop_axes(out.shape[:-2], *(array[..., 0, 0] for array in arrays))
        rows = [*batches, LoopAxis(ceil_div(m, MATMUL_BLOCK), (0,) * len(arrays))]
        loops.note(loop, arrays, rows, [*map(matrix_strides, arrays)], [m, k, n], out.size * k // 8)


def matrix_strides(x: Array) -> tuple[int, int]:
    """The strides between rows and between columns, in elements. A single row is broadcast."""
    return x.strides[-2] // x.itemsize * (x.shape[-2] > 1), x.strides[-1] // x.itemsize


def _has_rows(x: Array) -> bool:
    return bool(x.shape[-1] == 1 or x.strides[-1] == x.itemsize)


def rows_of(loops: LoopRecorder, x: Array) -> Array:
    """`x`, or a copy if its last axis is not contiguous."""
    return x if _has_rows(x) else _copied(loops, x)


def compact(loops: LoopRecorder, x: Array) -> Array:
    """`x`, or a copy if its matrices are not contiguous: distant rows collide in the cache."""
    return x if x[(0,) * (x.ndim - 2)].flags.c_contiguous else _copied(loops, x)


def _copied(loops: LoopRecorder, x: Array) -> Array:
    """A contiguous copy, except that broadcast axes other than the last stay broadcast."""
    distinct = x[*(slice(None if stride else 1) for stride in x.strides[:-1])]
    return np.broadcast_to(packed(loops, distinct), x.shape)


@contextmanager
def in_rows(loops: LoopRecorder, out: Array) -> Iterator[Array]:
    """Yield `out` if its last axis is contiguous, or else a temporary that is then copied to it."""
    result = out if _has_rows(out) else row_major(loops, out.shape)
    yield result
    loops.copy(out, result)


@dataclass(frozen=True)
class MatMul(ArrayLoop):
    """Each loop row is a block of the result's rows. `numbers` are m, k and n.

    The arrays are the result, both matrices, and the epilogue's operands, with `matrix_strides`.
    The matrices are read in place: neither is a constant that could be packed ahead.
    """

    vectors: int  # in a panel's width, and no more than n needs
    is_long: bool  # k exceeds LONGEST_CHUNK, so sums are done in chunks
    epilogue: Epilogue

    def emit_row(self, code: Code, row: LoopRow) -> None:
        (m, k, n), (_, a, b, *_) = row.numbers, row.starts
        _, (a_down, a_across), (b_down, _), *_ = row.strides
        output, _, _, *operands = map(Matrix, row.starts, (down for down, _ in row.strides))
        sink = Sink(code, output, self.epilogue, tuple(operands))
        block = Span(row.index * MATMUL_BLOCK, least((row.index + 1) * MATMUL_BLOCK, m))
        summation = Summation.of_any_length() if self.is_long else None
        for panel in panels_in_place(code, Matrix(b, b_down), k, n, self.vectors, summation):
            for top, height, multiply in panel.tiles(block):
                multiply.stride = a_across
                sums = multiply.start([code.vector(0.0)] * (height * self.vectors))
                multiply(sums, [a + (top + y) * a_down for y in range(height)], 0, k)
                sink.at(top, panel.channel).put_tile(multiply.finish(sums), height, panel.mask)

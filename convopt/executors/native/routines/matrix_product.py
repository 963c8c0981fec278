"""A product of two computed matrices, on the micro-kernel."""

from dataclasses import dataclass, replace

import numpy as np

from convopt.arithmetic.epilogue import Epilogue, Operand
from convopt.arithmetic.primitives import Array
from convopt.codegen.code import Code
from convopt.codegen.values import ceil_div, least
from convopt.executors.native.array_code import ArrayLoop, Row
from convopt.executors.native.array_steps import (
    LoopAxis,
    NativeArraySteps,
    loop_axes,
    note_routine,
    require_floats,
)
from convopt.kernels.panels import panels_in_place
from convopt.kernels.summation import LONGEST_CHUNK, Summation
from convopt.kernels.task import Map as Matrix
from convopt.kernels.task import Sink
from convopt.kernels.window import Span
from convopt.operators import Unsupported
from convopt.operators.matrices import MatrixProduct

MATMUL_BLOCK = 48  # rows of the result in one row of the loop


@note_routine.register(MatrixProduct)
def _note(
    product: MatrixProduct,
    steps: NativeArraySteps,
    out: Array,
    a: Array,
    b: Array,
    *operands: Array,
) -> None:
    require_floats(a, b, *operands)
    (m, k), n, lanes = a.shape[-2:], b.shape[-1], steps.target.lanes
    if not (k and out.size) or (n > 1 and out.strides[-1] != out.itemsize):
        raise Unsupported
    arrays = [out, a, *(_matrices(steps, each) for each in (b, *operands))]
    strides = [
        (array.strides[-2] // 4 * (array.shape[-2] > 1), array.strides[-1] // 4) for array in arrays
    ]
    kinds = tuple(
        Operand(index, per_pixel=True, per_channel=operand.shape[-1] > 1)
        for index, operand in enumerate(arrays[3:])
    )
    vectors = min(ceil_div(n, lanes), 4 if steps.target.registers >= 32 else 2)
    loop = MatMul(
        len(arrays), False, vectors, k > LONGEST_CHUNK, replace(product.epilogue, operands=kinds)
    )
    batches = loop_axes(out.shape[:-2], *(array[..., 0, 0] for array in arrays))
    rows = [*batches, LoopAxis(ceil_div(m, MATMUL_BLOCK), (0,) * len(arrays))]
    steps.note(loop, arrays, rows, strides, [m, k, n], out.size * k // 8)


def _matrices(steps: NativeArraySteps, x: Array) -> Array:
    """With at least two axes, and no gaps along the last. That may take a copy."""
    x = np.atleast_2d(x)
    if x.shape[-1] == 1 or x.strides[-1] == x.itemsize:
        return x
    steps.copy(packed := steps.temporary(np.empty(0, x.dtype), x.shape), x)
    return packed


@dataclass(frozen=True)
class MatMul(ArrayLoop):
    """A row is a block of a matrix's rows. Own numbers: m, k and n. Own strides: down and across.

    The arrays are the result, both matrices, and the epilogue's operands. The matrices are read in
    place, since neither is known ahead to be packed.
    """

    vectors: int  # of a panel; no more than n fills
    is_long: bool  # k is more than one chunk
    epilogue: Epilogue

    def emit_row(self, code: Code, row: Row) -> None:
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

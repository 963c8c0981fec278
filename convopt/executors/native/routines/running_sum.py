"""CumSum's loop."""

from dataclasses import dataclass

from convopt.arithmetic.primitives import Array
from convopt.codegen.code import Code
from convopt.codegen.values import least
from convopt.executors.native.array_code import ArrayLoop, LoopRow
from convopt.executors.native.loop_recorder import (
    SUMMABLE,
    LoopRecorder,
    last_strides,
    loop_axes,
    record_routine,
    type_name,
)
from convopt.operators import Unsupported
from convopt.operators.ordering import RunningSum

# Terms added in one sweep across the sums: few enough for their cache lines to stay cached.
_TERMS_IN_REGISTERS = 16


@record_routine.register(RunningSum)
def _note(_: RunningSum, loops: LoopRecorder, out: Array, x: Array) -> None:
    if x.dtype not in SUMMABLE:
        raise Unsupported
    if not x.size:
        return
    rows = loop_axes(x.shape[:-1], out[..., 0], x[..., 0])
    length = rows.pop().size if rows and rows[-1].strides == (1, 1) else 1
    loop = Accumulate(2, length == 1, type_name(x))
    loops.note(loop, [out, x], rows, last_strides(out, x), [length, x.shape[-1]], x.size)


@dataclass(frozen=True)
class Accumulate(ArrayLoop):
    """`numbers` are the counts of adjacent sums and of terms. The first stride is between terms."""

    sum_dtype: str

    def dtype(self, array: int) -> str:
        return self.sum_dtype

    def emit_row(self, code: Code, row: LoopRow) -> None:
        (length, terms, _), (out, x) = row.numbers, row.starts
        (out_stride, _), (stride, _) = row.strides
        length, chunk = (1, terms) if self.is_scalar else (length, _TERMS_IN_REGISTERS)
        code.copy(x, out, length, whole=False)
        for first in code.range(1, terms, chunk):
            end = least(first + chunk, terms)
            for place, mask in code.whole_vectors_first(0, length):
                total = [(out + (first - 1) * out_stride + place).load(code.lanes, mask)]
                for term in code.range(first, end, carry=total):
                    total[0] += (x + term * stride + place).load(code.lanes, mask)
                    (out + term * out_stride + place).store(total[0], mask)

"""CumSum's loop."""

from dataclasses import dataclass

from convopt.arithmetic.primitives import Array
from convopt.codegen.code import Code
from convopt.executors.native.array_code import ArrayLoop, Row
from convopt.executors.native.array_steps import (
    WORDS,
    NativeArraySteps,
    last_strides,
    loop_axes,
    note_routine,
    type_name,
)
from convopt.operators import Unsupported
from convopt.operators.ordering import RunningSum


@note_routine.register(RunningSum)
def _note(_: RunningSum, steps: NativeArraySteps, out: Array, x: Array) -> None:
    if x.dtype not in WORDS:
        raise Unsupported
    if not x.size:
        return
    rows = loop_axes(x.shape[:-1], out[..., 0], x[..., 0])
    length = rows.pop().size if rows and rows[-1].strides == (1, 1) else 1
    loop = Accumulate(2, length == 1, type_name(x))
    steps.note(loop, [out, x], rows, last_strides(out, x), [length, x.shape[-1]], x.size)


@dataclass(frozen=True)
class Accumulate(ArrayLoop):
    """Own numbers: the sums that lie side by side, and the terms. Own stride: to the next term."""

    sum_dtype: str

    def dtype(self, array: int) -> str:
        return self.sum_dtype

    def emit_row(self, code: Code, row: Row) -> None:
        (length, terms, _), (out, x) = row.numbers, row.starts
        (out_step, _), (step, _) = row.strides
        if self.is_scalar:
            total = [x.load(1)]
            out.store(total[0])
            for term in code.range(1, terms, carry=total):
                total[0] += (x + term * step).load(1)
                (out + term * out_step).store(total[0])
            return
        # A line at a time, so that memory is read in the order in which it lies.
        code.copy(x, out, length, whole=False)
        for term in code.range(1, terms):
            for place, mask in code.whole_vectors_first(0, length):
                before = (out + (term - 1) * out_step + place).load(code.lanes, mask)
                value = (x + term * step + place).load(code.lanes, mask)
                (out + term * out_step + place).store(before + value, mask)

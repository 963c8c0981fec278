"""Looking for a zero among the divisors of an integer division."""

from dataclasses import dataclass

from convopt.arithmetic.primitives import Array
from convopt.codegen.code import Code
from convopt.executors.native.array_code import ArrayLoop, LoopRow
from convopt.executors.native.loop_recorder import (
    LoopRecorder,
    bits_name,
    loop_axes,
    record_routine,
)
from convopt.executors.native.step_code import report_fault
from convopt.operators.pointwise import DivisorCheck


@record_routine.register(DivisorCheck)
def _note(_: DivisorCheck, loops: LoopRecorder, x: Array) -> None:
    rows = loop_axes(x.shape, x)
    length, (stride,) = rows.pop() if rows else (1, (1,))
    loops.note(FindZero(1, stride != 1, bits_name(x)), [x], rows, [(0, stride)], [length], x.size)


@dataclass(frozen=True)
class FindZero(ArrayLoop):
    """Writes nothing, but reports a fault on any zero. `numbers[0]` is the row's length."""

    bits: str

    def dtype(self, array: int) -> str:
        return self.bits

    def emit_row(self, code: Code, row: LoopRow) -> None:
        for place, mask in code.whole_vectors_first(0, row.numbers[0]):
            is_zero = ~(
                self._at(row, 0, place).load(code.lanes, mask) != code.vector(0, self.element(0))
            )
            with code.when((is_zero if mask is None else is_zero & mask).any()):
                report_fault(code)

"""Normalising a row: one pass for its statistics, and one for its values."""

from dataclasses import dataclass

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.codegen.code import Code
from convopt.codegen.values import F32, F64, Vector
from convopt.executors.native.array_code import ArrayLoop, LoopRow
from convopt.executors.native.loop_recorder import (
    LoopRecorder,
    loop_axes,
    record_routine,
    require_floats,
)
from convopt.operators.row_normalisation import RowNormalisation

_LANES = 8  # The sums have this many lanes on every target, so their order is the same on all.


@record_routine.register(RowNormalisation)
def _note(routine: RowNormalisation, loops: LoopRecorder, out: Array, *inputs: Array) -> None:
    require_floats(*inputs)
    rows = loop_axes(out.shape[:-1], *(each[..., 0] for each in (out, *inputs)))
    arrays = [out, *inputs, loops.constant(np.array(routine.epsilon, np.float32))]
    rows = [axis._replace(strides=(*axis.strides, 0)) for axis in rows]
    loop = NormaliseRow(len(arrays), False)
    loops.note(loop, arrays, rows, [(0, 0)] * len(arrays), out.shape[-1:], out.size)


@dataclass(frozen=True)
class NormaliseRow(ArrayLoop):
    """The arrays are the result, x, gain, offset and epsilon. `numbers[0]` is a row's length."""

    def emit_row(self, code: Code, row: LoopRow) -> None:
        (out, x, gain, offset, _), length = row.starts, row.numbers[0]
        mean, inverse = self._statistics(code, row)
        # The mean is split into two float32s, so that a large mean costs no precision.
        high = mean.convert(F32)
        parts = high, (mean - high.convert(F64)).convert(F32), inverse.convert(F32)
        high, low, inverse = (part.shuffle(part, [0] * code.lanes) for part in parts)
        for at, mask in code.whole_vectors_first(0, length):
            value, factor, shift = (
                (each + at).load(code.lanes, mask) for each in (x, gain, offset)
            )
            (out + at).store(code.fma((value - high - low) * inverse, factor, shift), mask)

    def _statistics(self, code: Code, row: LoopRow) -> tuple[Vector, Vector]:
        """The mean and 1 / deviation, each in one lane of float64.

        They come from sums of the distances from the row's first value. That lies within
        sqrt(length) deviations of the mean, so float64 loses little to cancellation.
        """
        (_, x, _, _, epsilon), length = row.starts, row.numbers[0]
        code, scalar = code.with_lanes(_LANES), code.with_lanes(1)
        first, sums = x.broadcast(_LANES).convert(F64), [code.vector(0.0, F64)] * 2
        for at, mask in code.whole_vectors_first(0, length, sums):
            distance = (x + at).load(_LANES, mask).convert(F64) - first
            distance = distance if mask is None else mask.select(distance, 0.0)
            sums[:] = sums[0] + distance, sums[1] + distance * distance
        count = scalar.vector(length, F64)
        shift, square = (total.shuffle(total, [0]) / count for total in map(code.across, sums))
        deviation = scalar.sqrt(square - shift * shift + epsilon.broadcast(1).convert(F64))
        return first.shuffle(first, [0]) + shift, 1.0 / deviation

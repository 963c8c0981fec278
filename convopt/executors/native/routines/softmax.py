"""Softmax in one loop, so that its three passes find their values in the cache."""

from dataclasses import dataclass
from math import inf

from convopt.arithmetic.primitives import Array
from convopt.codegen.code import Code
from convopt.executors.native.array_code import ArrayLoop, LoopRow
from convopt.executors.native.loop_recorder import (
    LoopAxis,
    LoopRecorder,
    last_strides,
    loop_axes,
    record_routine,
    require_floats,
)
from convopt.operators.reductions import RowSoftmax, StridedSoftmax


@record_routine.register(RowSoftmax)
def _note_rows(routine: RowSoftmax, loops: LoopRecorder, out: Array, x: Array) -> None:
    require_floats(x)
    rows = loop_axes(out.shape[:-1], out[..., 0], x[..., 0])
    loops.note(SoftmaxLoop(2, False), [out, x], rows, [(0, 0)] * 2, out.shape[-1:], out.size)


@record_routine.register(StridedSoftmax)
def _note_strided(routine: StridedSoftmax, loops: LoopRecorder, out: Array, x: Array) -> None:
    require_floats(x)
    *rows, inner = loop_axes((*out.shape[:-1], 1), out, x) or [LoopAxis(1, (1, 1))]
    loop = StridedSoftmaxLoop(2, inner.strides != (1, 1))
    pairs = zip(last_strides(out, x), inner.strides, strict=True)
    strides = [(along, across) for (along, _), across in pairs]
    loops.note(loop, [out, x], rows, strides, [inner.size, out.shape[-1]], out.size)


@dataclass(frozen=True)
class SoftmaxLoop(ArrayLoop):
    """`numbers[0]` is the row's length. The maximum may skip a NaN, but the sum propagates it."""

    def emit_row(self, code: Code, row: LoopRow) -> None:
        (out, x), length, code = row.starts, row.numbers[0], code.with_lanes(RowSoftmax.LANES)
        peaks, totals = [code.vector(-inf)], [code.vector(0.0)]
        for at, mask in code.whole_vectors_first(0, length, peaks):
            values = (x + at).load(code.lanes, mask)
            peaks[0] = code.at_least(
                peaks[0], values if mask is None else mask.select(values, -inf)
            )
        peak = code.across(peaks[0], code.at_least)
        for at, mask in code.whole_vectors_first(0, length, totals):
            (x + at + length).prefetch()  # This pass is the slowest, so it fetches the next row.
            (out + at + length).prefetch()
            weights = code.exp_of_negative((x + at).load(code.lanes, mask) - peak)
            (out + at).store(weights, mask)
            totals[0] += weights if mask is None else mask.select(weights, 0.0)
        inverse = 1.0 / code.across(totals[0])
        for at, mask in code.whole_vectors_first(0, length):
            (out + at).store((out + at).load(code.lanes, mask) * inverse, mask)


@dataclass(frozen=True)
class StridedSoftmaxLoop(ArrayLoop):
    """Each lane has a Softmax of its own. `numbers` are the lengths of the row and of the axis.

    Each array's first stride is along that axis.
    """

    has_columns = True

    def emit_row(self, code: Code, row: LoopRow) -> None:
        length, ((out_stride, _), (x_stride, _)) = row.numbers[1], row.strides
        for place, mask in code.whole_vectors_first(*row.columns):
            out, x = self._at(row, 0, place), self._at(row, 1, place)
            peaks, totals = [code.vector(-inf)], [code.vector(0.0)]
            for at in code.range(0, length, carry=peaks):
                peaks[0] = code.at_least(peaks[0], (x + at * x_stride).load(code.lanes, mask))
            for at in code.range(0, length, carry=totals):
                weights = code.exp_of_negative(
                    (x + at * x_stride).load(code.lanes, mask) - peaks[0]
                )
                (out + at * out_stride).store(weights, mask)
                totals[0] += weights
            inverse = 1.0 / totals[0]
            for at in code.range(0, length):
                result = out + at * out_stride
                result.store(result.load(code.lanes, mask) * inverse, mask)

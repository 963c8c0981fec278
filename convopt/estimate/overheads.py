"""The time of a schedule that its kernels' prices leave out: layout conversions and array loops.

The figures are cycles of one core, fitted to benchmarks/single_layers.py on AMD Zen 5.
"""

from collections.abc import Sequence
from math import prod

from convopt.codegen.values import ceil_div
from convopt.executors.native.array_code import ROW_AXES, ElementwiseLoop, Mix, Reduce
from convopt.executors.native.entries import record_call
from convopt.executors.native.loop_recorder import RecordedLoop
from convopt.kernels.kernel import LINE_FLOATS
from convopt.kernels.passthrough import Conversion
from convopt.operators import Fact
from convopt.program.layout import conversion_is_free
from convopt.program.schedule import Call, Schedule
from convopt.program.sizing import IS_KNOWN, IS_VIEW, Sizer
from convopt.targets import Target

_CONVERSION_PER_VECTOR = 5
_PER_VECTOR, _PER_SCALAR, _PER_ROW = 4.5, 2.1, 2  # in an array loop
_PER_STRIDED_SCALAR = 4.5  # at a stride of a cache line or more
_PER_MAXIMUM_VECTOR, _REDUCING_LANES = 8, 35


def overhead_cycles(schedule: Schedule, inputs: Sequence[Fact], target: Target) -> dict[str, float]:
    """The overhead in cycles, by layer name. A layout conversion's key is "LAYER:layout"."""
    sizings, facts = Sizer(schedule, target, threads=1).size(inputs)
    cycles: dict[str, float] = {}
    for step, sizing in zip(schedule.steps, sizings, strict=True):
        if not isinstance(step, Call):
            first = step.stages[0]
            shape = facts[first.source.name].shape
            is_free = len(step.stages) == 1 and conversion_is_free(shape)
            if isinstance(first.kernel, Conversion) and not is_free:
                cycles[f"{first.layer}:layout"] = (
                    _CONVERSION_PER_VECTOR * prod(shape) / target.lanes
                )
        elif sizing.role not in (IS_KNOWN, IS_VIEW):
            loops = record_call(step, sizing, facts, schedule, target, threads=1).recorded
            cycles[step.layer] = sum(_loop_cycles(each, target.lanes) for each in loops or ())
    return cycles


def _loop_cycles(recorded: RecordedLoop, lanes: int) -> float:
    """A routine's loops count for nothing here, since its layer's price includes them."""
    loop, (_, *sizes, length, extent) = recorded.loop, recorded.arguments[: 3 + ROW_AXES]
    if not isinstance(loop, ElementwiseLoop | Mix | Reduce):
        return 0
    count = length if loop.is_scalar else ceil_div(length, lanes)
    each, start = _PER_SCALAR if loop.is_scalar else _PER_VECTOR, _PER_ROW * (length > 1)
    if (
        isinstance(loop, ElementwiseLoop)
        and loop.is_scalar
        and abs(recorded.arguments[-1]) >= LINE_FLOATS
    ):
        each = _PER_STRIDED_SCALAR  # The last argument is a source's stride.
    elif isinstance(loop, Mix):
        count *= loop.taps
    elif isinstance(loop, Reduce):
        count *= extent / ceil_div(extent, loop.block)
        each = _PER_MAXIMUM_VECTOR if loop.reduction in ("max", "min") else each
        if loop.lanes_are_reduced:
            count, start = count / lanes, _REDUCING_LANES
    return float(prod(sizes) * (count * each + start))

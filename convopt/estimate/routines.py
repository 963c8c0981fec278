"""The work of a layer that has no kernel, as far as its routines state it."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convopt.algorithms import Convolution
from convopt.algorithms.direct import Gemm
from convopt.errors import ShapeError
from convopt.estimate.accelerators import work_on
from convopt.executors.native.loop_recorder import LoopRecorder
from convopt.graph.groups import Group
from convopt.graph.nodes import name_of, operation_of
from convopt.graph.shapes import Evaluation
from convopt.kernels.kernel import Kernel
from convopt.kernels.passthrough import Elementwise
from convopt.kernels.window import Frame
from convopt.kernels.work import Work
from convopt.lowering.patterns import pattern_of
from convopt.operators import Fact, Operation, Shape, Unsupported
from convopt.operators.array_loops import Effort, Routine
from convopt.operators.operation import SMALL
from convopt.targets import Target, host_target


class Invocation(NamedTuple):
    """Enough to run a layer by itself. Large values are left out."""

    operation: Operation
    inputs: tuple[Fact | None, ...]


@dataclass(frozen=True, kw_only=True)
class Routines(Elementwise):
    """A stand-in kernel that is never run. It carries the work of a layer's routines."""

    name = "routine"
    efforts: tuple[Effort, ...]
    values: int  # the size of the tensor that the stand-in is priced as a pass over
    invocation: Invocation = field(compare=False)

    def work(self, frame: Frame, rows: int, parts: int, target: Target) -> Work:
        work = Work()
        for effort in self.efforts:
            work += Work(adds=effort.operations, cache_bytes=effort.cache_bytes)
            for matrices, height, depth, columns in effort.products:
                if height * depth * columns:
                    gemm = Gemm(Convolution(depth, columns))
                    work += (
                        work_on(target, gemm, gemm.frame(height, 1, depth), height, 1) * matrices
                    )
        share: float = rows * frame.out_columns * frame.in_channels / self.values
        return work * share


_any_target = cache(host_target)  # Efforts do not depend on it, and counting cores is slow.


class _Tally(LoopRecorder):
    """Collects each routine's effort, without recording any loops to run."""

    def __init__(self) -> None:
        super().__init__(_any_target(), threads=1)
        self.efforts: list[Effort] = []

    def run(self, routine: Routine, *arrays: Any) -> None:
        if (effort := routine.effort(*arrays)) != Effort():
            self.efforts.append(effort)

    def note(self, *arguments: Any, **keywords: Any) -> None:
        pass


def stand_in(group: Group, evaluation: Evaluation, shape: Shape) -> Kernel:
    """A kernel by which to price a layer that has none, as a pass over a tensor of `shape`."""
    if not (efforts := _efforts(group, evaluation)) or not prod(shape):
        return Elementwise(None)
    operation, inputs = _invocation(group, evaluation)
    small = [x and (x if prod(x.shape) <= SMALL else Fact(x.shape, x.dtype)) for x in inputs]
    invocation = Invocation(operation, tuple(small))
    return Routines(None, efforts=efforts, values=prod(shape), invocation=invocation)


def routine_macs(group: Group, evaluation: Evaluation) -> int:
    return sum(each.macs for effort in _efforts(group, evaluation) for each in effort.products)


def _invocation(group: Group, evaluation: Evaluation) -> Invocation:
    pattern, head = pattern_of(group, evaluation), group.head
    operation, inputs = pattern[1:] if pattern else (operation_of(head), head.inputs)
    return Invocation(operation, tuple(evaluation.facts.get(name_of(each)) for each in inputs))


def _efforts(group: Group, evaluation: Evaluation) -> tuple[Effort, ...]:
    results = (evaluation.facts.get(name_of(value)) for value in group.nodes[-1].outputs)
    if group.head in evaluation.foreign or any(x and x.value is not None for x in results):
        return ()
    if (key := (group, Effort)) not in evaluation.memo:
        evaluation.memo[key] = _tallied(*_invocation(group, evaluation))
    efforts: tuple[Effort, ...] = evaluation.memo[key]
    return efforts


def _tallied(operation: Operation, inputs: tuple[Fact | None, ...]) -> tuple[Effort, ...]:
    """Collect an operator's efforts by tracing it on arrays whose memory is never touched."""
    tally = _Tally()
    with suppress(MemoryError, ShapeError, Unsupported):
        if operation.operator.is_composite:
            outputs = [*map(_blank, operation.evaluate(inputs))]
            operation.run_into(tally, outputs, [x and _blank(x) for x in inputs], ahead=True)
    return tuple(tally.efforts)


def _blank(fact: Fact) -> Any:
    """A placeholder array for `fact`. float16 becomes float32, in which it is computed."""
    if fact.value is not None and fact.dtype != np.float16:
        return fact.value
    make = np.empty if fact.dtype.kind == "f" else np.zeros  # Indices have to be in range.
    return make(fact.shape, np.float32 if fact.dtype == np.float16 else fact.dtype)

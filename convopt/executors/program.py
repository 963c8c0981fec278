"""Nodes made ready to run: convopt's parts and onnxruntime's, in turn."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import onnx_ir as ir

from convopt.errors import OptionError
from convopt.executors.executor import Executor
from convopt.executors.handover import HandedOverPart, OnnxRuntime
from convopt.executors.native.constants import SharedWeights
from convopt.executors.native.executor import NativeExecutor
from convopt.executors.numpy_executor import BitTrueExecutor, NumpyExecutor
from convopt.executors.own_part import OwnPart
from convopt.graph.decisions import CONVOPT
from convopt.graph.parts import parts_of
from convopt.graph.protos import to_proto
from convopt.graph.shapes import Evaluation
from convopt.program.schedule import Schedule
from convopt.targets import Target

EXECUTORS: dict[str, type[Executor]] = {
    "native": NativeExecutor,
    "numpy": NumpyExecutor,
    "bit-true": BitTrueExecutor,
}


@dataclass(frozen=True)
class Backend:
    name: str
    target: Target  # one that runs here
    threads: int
    strict: bool = False  # onnxruntime may not take over at a shape that convopt cannot plan
    _weights: SharedWeights = field(
        default_factory=WeakValueDictionary, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if self.name not in EXECUTORS:
            raise OptionError(f"unknown backend {self.name!r}: choose from {', '.join(EXECUTORS)}")

    def executor(self, schedule: Schedule) -> Executor:
        if self.name == "native":
            return NativeExecutor(schedule, self.target, self.threads, self._weights)
        return EXECUTORS[self.name](schedule, self.target, self.threads)


class Program:
    def __init__(
        self,
        model: ir.Model,
        evaluation: Evaluation,
        backend: Backend,
        nodes: Iterable[ir.Node],
        outputs: Iterable[ir.Value],
    ) -> None:
        self._model, self._evaluation, self._threads = model, evaluation, backend.threads
        self.parts: list[OwnPart | HandedOverPart] = []
        self._handovers: list[HandedOverPart] = []  # An own part has one too, as its last resort.
        for part in parts_of(nodes, outputs, evaluation):
            handed_over = HandedOverPart(model, part, evaluation, backend.threads)
            self._handovers.append(handed_over)
            if part.engine == CONVOPT:
                own = OwnPart(
                    part,
                    evaluation,
                    backend.executor,
                    last_resort=None if backend.strict else handed_over,
                )
                own.warm_up()
            self.parts.append(own if part.engine == CONVOPT else handed_over)

    def whole_in_onnxruntime(self) -> OnnxRuntime | None:
        """A session of the model as it is, if convopt runs none of it, to be called directly."""
        if not self.parts or any(isinstance(part, OwnPart) for part in self.parts):
            return None
        return OnnxRuntime(
            to_proto(self._model), self._threads, optimise=self._evaluation.may_optimise
        )

    @property
    def handed_over_seconds(self) -> float:
        return sum(part.seconds for part in self._handovers)

    def costliest_handover(self) -> tuple[ir.Node, ...]:
        return max(self._handovers, key=lambda part: part.seconds).nodes

    def run(self, values: dict[str, Any]) -> dict[str, Any]:
        """Add to `values`, which holds checked inputs, whatever the parts make."""
        for part in self.parts:
            values.update(
                zip(part.outputs, part.run([values[name] for name in part.inputs]), strict=True)
            )
        return values

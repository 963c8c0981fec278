"""A part of the graph that convopt runs itself: lowered once, planned once for each input shape."""

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

from convopt.arithmetic.primitives import Array
from convopt.errors import ConvoptError, ShapeError
from convopt.executors.executor import Executor, Runner
from convopt.executors.handover import HandedOverPart
from convopt.graph.nodes import name_of
from convopt.graph.parts import Part
from convopt.graph.shapes import Evaluation, evaluate
from convopt.lowering.schedules import lower
from convopt.operators import Fact
from convopt.program.schedule import Schedule, StaleSchedule
from convopt.support.forks import delays_forks
from convopt.targets.memory import out_of_memory

_MOST_PLANS = 256
_MOST_SCHEDULES = 4  # each may hold a copy of the packed weights


class OwnPart:
    def __init__(
        self,
        part: Part,
        evaluation: Evaluation,
        make_executor: Callable[[Schedule], Executor],
        *,
        last_resort: HandedOverPart | None = None,
    ) -> None:
        self.inputs, self.outputs = part.inputs, part.outputs
        self._part, self._evaluation, self._make_executor = part, evaluation, make_executor
        self._last_resort = last_resort
        self._samples = [evaluation.facts[name] for name in part.inputs]
        # A shape that was computed in an earlier part steers this one by its value.
        self._steering = [
            index for index, fact in enumerate(self._samples) if fact.value is not None
        ]
        self._executors: list[Executor] = []
        self._runners: dict[Hashable, Runner] = {}
        self._lock = threading.RLock()  # A signal's handler may run the session during a plan.

    @delays_forks
    def warm_up(self) -> None:
        """Generate code and pack weights now, so that the first run is as quick as any."""
        try:
            self._runner_for(self._samples)
        except MemoryError as error:
            raise out_of_memory(error) from None

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        return self.runner(arrays)(arrays)

    def runner(self, arrays: Sequence[Array]) -> Runner:
        key = (
            *[array.shape for array in arrays],
            *[arrays[index].tobytes() for index in self._steering],
        )
        return self._runners.get(key) or self._plan(key, arrays)

    @delays_forks
    def _plan(self, key: Hashable, arrays: Sequence[Array]) -> Runner:
        """Only what is finished is stored, so an interrupt leaves nothing half made."""
        facts = [
            Fact(
                array.shape,
                array.dtype,
                None if sample.value is None else array.copy(),
                sample.fixed,
            )
            for array, sample in zip(arrays, self._samples, strict=True)
        ]
        with self._lock:
            try:
                runner = self._runners.get(key) or self._runner_for(facts)
            except ShapeError as error:
                runner = self._handed_over(error)
            if len(self._runners) >= _MOST_PLANS:
                del self._runners[next(iter(self._runners))]
            self._runners[key] = runner
        return runner

    def _handed_over(self, error: ShapeError) -> Runner:
        """For odd shapes, such as one that empties a map. If onnxruntime fails, so do we."""
        if self._last_resort is None:
            raise error
        part = self._last_resort

        def run(arrays: Sequence[Array]) -> list[Array]:
            try:
                results = part.run(arrays)
            except ConvoptError:
                raise error from None
            warnings.warn(
                f"convopt handed layers to onnxruntime at this input shape: {error}", stacklevel=2
            )
            return results

        return run

    def _runner_for(self, inputs: Sequence[Fact]) -> Runner:
        for executor in self._executors:
            with suppress(StaleSchedule, ShapeError):
                return executor.runner(inputs)
        # An integer layer reads its weights through the nodes that dequantise them.
        read = [value for node in self._part.nodes for value in node.inputs if value is not None]
        read += [
            inner for value in read if (node := value.producer()) for inner in node.inputs if inner
        ]
        facts = {name_of(value): self._evaluation.facts.get(name_of(value)) for value in read}
        constants = {
            name: fact for name, fact in facts.items() if fact and fact.constant is not None
        }
        evaluation = evaluate(
            self._part.nodes, constants | dict(zip(self.inputs, inputs, strict=True))
        )
        executor = self._make_executor(
            lower(self._part.nodes, evaluation, self.inputs, self.outputs)
        )
        # The schedule of the costing shape stays first, so that no odd call changes later ones.
        self._executors.insert(1, executor)
        del self._executors[_MOST_SCHEDULES:]
        return executor.runner(inputs)

"""A part of the graph that convopt runs itself: lowered once, planned once for each input shape."""

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from itertools import count

from convopt.arithmetic.primitives import Array
from convopt.errors import ConvoptError, ShapeError
from convopt.executors.executor import Alarmed, Executor, Runner
from convopt.executors.handover import HandedOverPart
from convopt.graph.nodes import name_of
from convopt.graph.parts import Part
from convopt.graph.shapes import Evaluation, evaluate
from convopt.kernels.kernel import Alarm
from convopt.operators import Fact
from convopt.schedule.lowering import lower
from convopt.schedule.steps import Schedule, StaleSchedule

_MOST_PLANS = 256
_MOST_SCHEDULES = 4  # each holds a copy of the packed weights
# After so many alarms in a row, calls go straight to the safer schedule, but for an occasional one.
_MOST_ALARMS, _CALLS_A_RETRY = 3, 32


class OwnPart:
    def __init__(
        self,
        part: Part,
        evaluation: Evaluation,
        make_executor: Callable[[Schedule], Executor],
        *,
        shunned: Alarm | None = None,
        last_resort: HandedOverPart | None = None,
    ) -> None:
        self.inputs, self.outputs = part.inputs, part.outputs
        self._part, self._evaluation, self._make_executor = part, evaluation, make_executor
        self._shunned, self._last_resort = shunned or Alarm(0), last_resort
        self._samples = [evaluation.facts[name] for name in part.inputs]
        # A shape that was computed in an earlier part steers this one by its value.
        self._steering = [
            index for index, fact in enumerate(self._samples) if fact.value is not None
        ]
        self._executors: list[Executor] = []
        self._runners: dict[Hashable, Runner] = {}
        self._safer: dict[Alarm, OwnPart] = {}
        self._alarms_in_a_row, self._detoured_calls = 0, count(1)
        self._detour: OwnPart | None = None
        self._lock = threading.Lock()

    def warm_up(self) -> None:
        """Generate code and pack weights now, so that the first run is as quick as any."""
        self._runner_for(self._samples)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        return self.run_with(self.runner(arrays), arrays)

    def runner(self, arrays: Sequence[Array]) -> Runner:
        key = (
            *[array.shape for array in arrays],
            *[arrays[index].tobytes() for index in self._steering],
        )
        runner = self._runners.get(key)
        if runner is None:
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
                    runner = self._runner_for(facts)
                except ShapeError as error:
                    runner = self._handed_over(error)
                if len(self._runners) >= _MOST_PLANS:
                    del self._runners[next(iter(self._runners))]
                self._runners[key] = runner
        return runner

    def run_with(self, runner: Runner, arrays: Sequence[Array]) -> list[Array]:
        if (detour := self._detour) and next(self._detoured_calls) % _CALLS_A_RETRY:
            return detour.run(arrays)
        try:
            outputs = runner(arrays)
        except Alarmed as error:
            self._alarms_in_a_row += 1
            safer = self._without(error.alarm)
            self._detour = safer if self._alarms_in_a_row >= _MOST_ALARMS else None
            return safer.run(arrays)
        self._alarms_in_a_row, self._detour = 0, None
        return outputs

    def _without(self, alarm: Alarm) -> "OwnPart":
        shunned = self._shunned | alarm | Alarm.CANCELLED  # which a NaN would set off too
        if shunned not in self._safer:
            self._safer[shunned] = OwnPart(
                self._part,
                self._evaluation,
                self._make_executor,
                shunned=shunned,
                last_resort=self._last_resort,
            )
        return self._safer[shunned]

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
        schedule = lower(
            self._part.nodes, evaluation, self.inputs, self.outputs, shunned=self._shunned
        )
        self._executors = [self._make_executor(schedule), *self._executors[: _MOST_SCHEDULES - 1]]
        return self._executors[0].runner(inputs)

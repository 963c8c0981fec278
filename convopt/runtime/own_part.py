"""A part that convopt runs itself, planned once for each input shape."""

import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

from convopt.arithmetic.primitives import Array
from convopt.errors import ConvoptError, ShapeError
from convopt.executors.executor import Executor, Runner
from convopt.operators import Fact
from convopt.operators.operation import phantom
from convopt.program.program import OwnPart
from convopt.program.schedule import Schedule, StaleSchedule
from convopt.runtime.handed_over_part import LoadedHandover
from convopt.support.forks import delays_forks

_MOST_PLANS = 256
_MOST_SCHEDULES = 4  # each may hold a copy of the packed weights


class LoadedOwnPart:
    def __init__(
        self,
        part: OwnPart,
        make_executor: Callable[[Schedule], Executor],
        lower_again: Callable[[Sequence[Fact]], Schedule],
        last_resort: LoadedHandover | None,
    ) -> None:
        self.part, self.inputs, self.outputs = part, part.inputs, part.outputs
        self._make_executor, self._lower_again = make_executor, lower_again
        self._last_resort = last_resort
        # A shape from an earlier part, or an If's condition, steers this part by its value.
        self._steering = [
            index for index, fact in enumerate(part.samples) if fact.value is not None
        ]
        self.steering_inputs = [part.inputs[index] for index in self._steering]
        self.executors = [make_executor(part.schedule)]
        self._unopened = dict(part.other_branches)  # Most are never taken, so each waits to be.
        self._runners: dict[Hashable, Runner] = {}
        self._lock = threading.RLock()  # A signal's handler may run the session during a plan.

    def warm_up(self) -> None:
        """Plan for the samples now, which also generates the code of their array steps."""
        samples = self.part.samples
        arrays = [phantom(*fact[:2]) if fact.value is None else fact.value for fact in samples]
        self._runners[self._key(arrays)] = self._runner_for(samples)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        return self.runner(arrays)(arrays)

    def runner(self, arrays: Sequence[Array]) -> Runner:
        return self._runners.get(key := self._key(arrays)) or self._plan(key, arrays)

    def _key(self, arrays: Sequence[Array]) -> Hashable:
        return (
            *[array.shape for array in arrays],
            *[arrays[index].tobytes() for index in self._steering],
        )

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
            for array, sample in zip(arrays, self.part.samples, strict=True)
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
        for executor in self.executors:
            with suppress(StaleSchedule, ShapeError):
                return executor.runner(inputs)
        for index, schedule in [*self._unopened.items()]:
            if inputs[index].value != self.part.samples[index].value:
                self._add_executor(schedule)
                del self._unopened[index]
                return self._runner_for(inputs)
        return self._add_executor(self._lower_again(inputs)).runner(inputs)

    def _add_executor(self, schedule: Schedule) -> Executor:
        executor = self._make_executor(schedule)
        # The schedule of the costing shape stays first, so that no odd call changes later ones.
        self.executors.insert(1, executor)
        del self.executors[_MOST_SCHEDULES + len(self.part.other_branches) :]
        return executor

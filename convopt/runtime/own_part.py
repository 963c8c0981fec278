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
        fallback: LoadedHandover | None,
    ) -> None:
        self.part, self.inputs, self.outputs = part, part.inputs, part.outputs
        self._make_executor, self._lower_again = make_executor, lower_again
        self._fallback = fallback
        # These inputs affect the plan by their values, not just their shapes. Each is a shape that
        # an earlier part computed, or an If's condition.
        self._value_indices = [
            index for index, fact in enumerate(part.samples) if fact.value is not None
        ]
        self.value_inputs = [part.inputs[index] for index in self._value_indices]
        self.executors = [make_executor(part.schedule)]
        # Most branches are never taken, so each gets an executor only when it is.
        self._untaken_branches = dict(part.other_branches)
        self._runners: dict[Hashable, Runner] = {}
        # It is reentrant, since a signal handler may run the session during planning.
        self._lock = threading.RLock()

    def warm_up(self) -> None:
        """Plan for the samples now, which also generates the code of their array loops."""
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
            *[arrays[index].tobytes() for index in self._value_indices],
        )

    @delays_forks
    def _plan(self, key: Hashable, arrays: Sequence[Array]) -> Runner:
        """Plan for these inputs. Only a finished runner is stored, so an interrupt is harmless."""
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
        """A runner that uses onnxruntime, for a shape that convopt refuses, such as an empty map.

        If onnxruntime fails too, the runner raises `error`.
        """
        if self._fallback is None:
            raise error
        part = self._fallback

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
        for index, schedule in [*self._untaken_branches.items()]:
            if inputs[index].value != self.part.samples[index].value:
                self._add_executor(schedule)
                del self._untaken_branches[index]
                return self._runner_for(inputs)
        return self._add_executor(self._lower_again(inputs)).runner(inputs)

    def _add_executor(self, schedule: Schedule) -> Executor:
        executor = self._make_executor(schedule)
        # The original schedule stays first, so that one unusual shape does not affect later runs.
        self.executors.insert(1, executor)
        del self.executors[_MOST_SCHEDULES + len(self.part.other_branches) :]
        return executor

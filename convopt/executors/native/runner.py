"""Running one plan: its entries as tables, each of which is one native call."""

import ctypes
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, groupby
from math import prod
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.executors.executor import Memory, address_of, new_aligned_results, new_results
from convopt.executors.native.constants import Constants
from convopt.executors.native.entries import Entries, Entry
from convopt.executors.native.runtime_code import TIMESPEC
from convopt.executors.native.step_code import FIRST_REGION_SLOT
from convopt.executors.profiling import StepTime, recording, step_time
from convopt.program.plan import Place, Plan, total_bytes
from convopt.program.schedule import Call, Step, Tensor
from convopt.program.tiling import TiledChain, unsized

if TYPE_CHECKING:
    from convopt.executors.native.executor import NativeExecutor

_FEWEST_ALIGNED = 1 << 16  # values of a result


class _Table(NamedTuple):
    run: Callable[..., None]  # takes the context, the scratch and perhaps a clock
    steps: Sequence[Step]


class NativeRunner:
    def __init__(self, executor: "NativeExecutor", plan: Plan) -> None:
        self._executor, self._constants = executor, Constants()
        is_large = any(prod(fact.shape) >= _FEWEST_ALIGNED for fact in plan.results)
        self._new_results = partial(new_aligned_results if is_large else new_results, plan.results)
        entries = Entries(executor.packed, plan, executor.threads, self._constants)
        self._workspace_bytes, self._result_bytes = (
            entries.workspace_bytes,
            total_bytes(plan.results),
        )
        self._scratch_offset = entries.scratch_offset
        executor.load([entry.code for entry in entries.all if entry.code])
        self._segments: list[_Table | TiledChain | Call] = []
        for is_native, grouped in groupby(entries.all, lambda entry: entry.code is not None):
            run = list(grouped)
            self._segments += (
                [self._table(run, entries.scratch_stride)]
                if is_native
                else [entry.step for entry in run]
            )
        first_result = 1 + len(executor.schedule.inputs)
        self._context = ctypes.c_int64 * (FIRST_REGION_SLOT + first_result + len(plan.results))
        places = [plan.places.get(Tensor(name)) for name in executor.schedule.outputs]
        self._returns_results = places == [Place(first_result + n) for n in range(len(places))]
        # A plan is thousands of objects, and a session keeps a runner for each of many shapes.
        is_all_native = self._returns_results and all(entry.code for entry in entries.all)
        self._plan = None if is_all_native else plan

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        executor, results = self._executor, self._new_results()
        workspace = executor.take_workspace(self._workspace_bytes, self._result_bytes)
        memory, address = workspace
        context = self._context(0, address, *map(address_of, inputs), *map(address_of, results))
        scratch = address + self._scratch_offset
        try:
            for segment in self._segments:
                if not isinstance(segment, _Table):
                    executor.in_numpy.run(segment, self._memory(memory, *inputs, *results))
                elif (record := recording.get()) is None:
                    segment.run(context, scratch)
                else:
                    self._run_timed(segment, context, scratch, record)
            if self._returns_results:
                return results
            return self._memory(memory, *inputs, *results).outputs(executor.schedule)
        finally:
            executor.idle_workspaces.append(workspace)

    def _memory(self, *regions: Array) -> Memory:
        assert self._plan is not None
        return Memory(self._plan, regions)

    def _run_timed(
        self, table: _Table, context: object, scratch: int, record: list[StepTime]
    ) -> None:
        clock = np.zeros(len(table.steps) + 1, TIMESPEC)
        table.run(context, scratch, clock.ctypes.data)
        seconds = np.diff(clock["seconds"]) + 1e-9 * np.diff(clock["nanoseconds"])
        totals: dict[Step, float] = defaultdict(float)
        for step, part in zip(table.steps, seconds.tolist(), strict=True):
            totals[step] += part
        record += [step_time(step, total, natively=True) for step, total in totals.items()]

    def _table(self, entries: Sequence[Entry], scratch_stride: int) -> _Table:
        numbers = np.fromiter(chain.from_iterable(entry.arguments for entry in entries), np.int64)
        address, rows = self._constants.offset(numbers), []
        for entry in entries:
            assert entry.code is not None
            rows.append((self._executor.functions[entry.code], address, entry.tasks))
            address += 8 * len(entry.arguments)
        table = self._constants.offset(np.array(rows, np.int64))
        threads = self._executor.threads if any(entry.tasks > 1 for entry in entries) else 1
        run = self._executor.pool.bound(table, len(rows), scratch_stride, threads)
        return _Table(run, [unsized(entry.step) for entry in entries])

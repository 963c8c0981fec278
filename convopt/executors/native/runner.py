"""One plan as tables of steps, and running them."""

import ctypes
from collections.abc import Iterator, Sequence
from itertools import groupby
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.codegen.values import round_up
from convopt.errors import ShapeError
from convopt.executors.executor import Memory, NotFinite, new_results
from convopt.executors.native.array_steps import NativeArraySteps
from convopt.executors.native.runtime_code import TIMESPEC
from convopt.executors.native.step_code import (
    ALARM_SLOT,
    FIRST_REGION_SLOT,
    NULL_SLOT,
    Reference,
    step_arguments,
)
from convopt.executors.profiling import recording, step_time
from convopt.operators import Unsupported
from convopt.schedule.layout import with_rank
from convopt.schedule.plan import Place, Plan, TiledChain
from convopt.schedule.steps import Call, Stage, Tensor

if TYPE_CHECKING:
    from convopt.executors.native.executor import NativeExecutor

_PAGE = 4096


class _Entry(NamedTuple):
    step: TiledChain | Call  # a call may have several entries
    code: Any  # what to generate, or None where the step runs in NumPy
    arguments: Sequence[int] = ()
    tasks: int = 0


class _Table(NamedTuple):
    """Consecutive entries, which one native call runs."""

    address: int
    steps: Sequence[TiledChain | Call]


class NativeRunner:
    def __init__(self, executor: "NativeExecutor", plan: Plan) -> None:
        self._executor, self._plan = executor, plan
        self._kept: list[Array] = []  # memory that the tables point to
        self._scratch_stride, self._arena_bytes = 0, plan.arena_bytes
        entries = list(self._entries())
        executor.load([entry.code for entry in entries if entry.code is not None])
        self._segments: list[_Table | TiledChain | Call] = []
        for is_native, grouped in groupby(entries, lambda entry: entry.code is not None):
            run = list(grouped)
            self._segments += [self._table(run)] if is_native else [entry.step for entry in run]
        self._scratch_offset = round_up(self._arena_bytes, _PAGE)
        self._workspace_bytes = self._scratch_offset + self._scratch_stride * executor.threads

        first_result = 1 + len(executor.schedule.inputs)
        self._context = ctypes.c_int64 * (FIRST_REGION_SLOT + first_result + len(plan.results))
        places = [plan.places.get(Tensor(name)) for name in executor.schedule.outputs]
        self._returns_results = places == [
            Place(first_result + index) for index in range(len(places))
        ]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        executor, results = self._executor, new_results(self._plan)
        workspace = executor.take_workspace(self._workspace_bytes)
        addresses = [array.ctypes.data for array in (*inputs, *results)]
        context = self._context(0, 0, workspace.address, *addresses)
        memory = Memory(self._plan, (workspace.memory, *inputs, *results))
        try:
            for segment in self._segments:
                if isinstance(segment, _Table):
                    self._run_table(segment, context, workspace.address + self._scratch_offset)
                else:
                    executor.in_numpy.run(segment, memory)
        finally:
            executor.idle_workspaces.append(workspace)
        if context[ALARM_SLOT]:
            raise NotFinite
        return results if self._returns_results else memory.outputs(executor.schedule)

    def _run_table(self, table: _Table, context: object, scratch: int) -> None:
        executor, record = self._executor, recording.get()
        arguments = (
            table.address,
            len(table.steps),
            context,
            scratch,
            self._scratch_stride,
            executor.threads,
        )
        if record is None:
            executor.pool.run(*arguments)
            return
        clock = np.zeros(len(table.steps) + 1, TIMESPEC)
        executor.pool.run(*arguments, clock.ctypes.data)
        seconds = np.diff(clock["seconds"]) + 1e-9 * np.diff(clock["nanoseconds"])
        for _, run in groupby(
            zip(table.steps, seconds.tolist(), strict=True), lambda pair: id(pair[0])
        ):
            steps, parts = zip(*run, strict=True)
            record.append(step_time(steps[0], sum(parts), natively=True))

    def _entries(self) -> Iterator[_Entry]:
        executor, plan, regions = self._executor, self._plan, None
        for step in plan.steps:
            if isinstance(step, Call):
                if regions is None:
                    inputs = [plan.facts[tensor.name] for tensor in executor.schedule.inputs]
                    regions = [
                        np.empty(plan.arena_bytes, np.uint8),
                        *(np.empty(fact.shape, fact.dtype) for fact in (*inputs, *plan.results)),
                    ]
                yield from self._call_entries(step, regions)
            elif step.chain.has_native_form:
                numbers, scratch = step_arguments(
                    step, self._refer, executor.weights.__getitem__, executor.target
                )
                self._scratch_stride = max(self._scratch_stride, round_up(scratch, _PAGE))
                yield _Entry(step, step.chain, numbers, step.tiling.tasks)
            else:
                yield _Entry(step, None)

    def _call_entries(self, call: Call, regions: Sequence[Array]) -> list[_Entry]:
        steps = NativeArraySteps(
            regions, self._plan.arena_bytes, self._executor.target, self._executor.threads
        )
        memory = Memory(self._plan, regions)
        inputs = [memory.view(tensor) if tensor.name else None for tensor in call.inputs]
        for tensor, array in zip(call.inputs, inputs, strict=True):
            if array is not None and self._plan.facts[tensor.name].value is not None:
                steps.know(array)
        try:
            call.operation.run_into(steps, list(map(memory.view, call.outputs)), inputs, ahead=True)
        except (ShapeError, Unsupported):
            return [_Entry(call, None)]
        self._kept += steps.constants
        self._arena_bytes = max(self._arena_bytes, steps.arena_bytes)
        return [_Entry(call, *noted) for noted in steps.noted]

    def _table(self, entries: Sequence[_Entry]) -> _Table:
        address = self._keep(
            np.array([number for entry in entries for number in entry.arguments], np.int64)
        )
        rows = []
        for entry in entries:
            rows.append((self._executor.functions[entry.code], address, entry.tasks))
            address += 8 * len(entry.arguments)
        return _Table(self._keep(np.array(rows, np.int64)), [entry.step for entry in entries])

    def _keep(self, array: Array) -> int:
        self._kept.append(array)
        return int(array.ctypes.data)

    def _refer(self, stage: Stage, tensor: Tensor) -> Reference:
        fact = self._plan.facts[tensor.name]
        images, *image = stage.layout.map_shape(with_rank(fact.shape, stage.rank))
        stride = prod(image) if images > 1 else 0
        if fact.value is None:
            region, offset, pitch = self._plan.places[tensor]
            return Reference(
                FIRST_REGION_SLOT + region,
                offset,
                stride // image[-1] * pitch if pitch and stride else stride,
            )
        stored = self._executor.constants.get(tensor)
        if stored is None:
            stored = np.empty(tensor.layout.stored_shape(fact.shape), fact.dtype)
            tensor.layout.logical_view(stored, fact.shape)[...] = fact.value
            if tensor.name in self._executor.schedule.constants:
                self._executor.constants[tensor] = stored
        return Reference(NULL_SLOT, self._keep(stored), stride)

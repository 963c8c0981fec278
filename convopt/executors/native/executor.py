"""Loading a schedule's code and weights, and running its plans."""

import ctypes
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convopt.arithmetic.primitives import Array, ArrayMath
from convopt.codegen.machine_code import Library
from convopt.codegen.object_cache import object_code, symbol_for
from convopt.codegen.values import round_up
from convopt.executors.executor import (
    Executor,
    Memory,
    NotFinite,
    Runner,
    aligned_bytes,
    new_results,
)
from convopt.executors.native.runtime_code import TIMESPEC
from convopt.executors.native.step_code import (
    ALARM_SLOT,
    FIRST_REGION_SLOT,
    NULL_SLOT,
    Reference,
    emit_step,
    step_arguments,
)
from convopt.executors.native.thread_pool import thread_pool
from convopt.executors.numpy_executor import NumpySteps
from convopt.executors.profiling import recording, step_time
from convopt.operators import Fact
from convopt.schedule.layout import with_rank
from convopt.schedule.memory import ALIGNMENT
from convopt.schedule.plan import Place, Plan, TiledChain
from convopt.schedule.steps import Call, Chain, Schedule, Stage, Tensor
from convopt.targets import Target

_PAGE = 4096


class Workspace(NamedTuple):
    """One run's arena and scratch. It is kept for the next, whose pages are then mapped already."""

    memory: Array
    address: int


class NativeExecutor(Executor):
    def __init__(self, schedule: Schedule, target: Target, threads: int) -> None:
        super().__init__(schedule, target, threads)
        chains = [
            step for step in schedule.steps if isinstance(step, Chain) and step.has_native_form
        ]
        native = set(chains)
        self.in_numpy = NumpySteps(
            (step for step in schedule.steps if step not in native), ArrayMath()
        )
        symbols = {chain: symbol_for(chain.recipe, target) for chain in chains}
        generators = {
            symbol: partial(emit_step, chain.recipe, symbol, target)
            for chain, symbol in symbols.items()
        }
        self._library = Library(object_code(generators, target))
        self.functions = {chain: self._library.address(symbol) for chain, symbol in symbols.items()}
        self._packed, self.weights = _pack(
            [stage for chain in chains for stage in chain.stages], target
        )
        self.constants: dict[Tensor, Array] = {}
        self.pool = thread_pool()
        self.idle_workspaces: list[Workspace] = []

    def runner(self, plan: Plan) -> Runner:
        return NativeRunner(self, plan)

    def take_workspace(self, size: int) -> Workspace:
        try:
            workspace = self.idle_workspaces.pop()
            if len(workspace.memory) >= size:
                return workspace
        except IndexError:
            pass
        memory = aligned_bytes(size)
        return Workspace(memory, memory.ctypes.data)


class _Table(NamedTuple):
    """Consecutive chains, which one native call runs."""

    address: int
    steps: Sequence[TiledChain]


class NativeRunner:
    def __init__(self, executor: NativeExecutor, plan: Plan) -> None:
        self._executor, self._plan = executor, plan
        self._kept: list[Array] = []  # memory that the tables point to
        self._scratch_stride = 0
        self._segments: list[_Table | TiledChain | Call] = []
        for is_native, steps in groupby(
            plan.steps, lambda step: isinstance(step, TiledChain) and step.chain.has_native_form
        ):
            run: list[Any] = list(steps)
            self._segments += [self._table(run)] if is_native else run
        self._scratch_offset = round_up(plan.arena_bytes, _PAGE)
        self._workspace_bytes = self._scratch_offset + self._scratch_stride * executor.threads

        first_result = 1 + len(executor.schedule.inputs)
        self._context = ctypes.c_int64 * (FIRST_REGION_SLOT + first_result + len(plan.results))
        places = [plan.places.get(Tensor(name)) for name in executor.schedule.outputs]
        self._returns_results = places == [
            Place(first_result + index) for index in range(len(places))
        ]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        executor, plan = self._executor, self._plan
        results = new_results(plan)
        workspace = executor.take_workspace(self._workspace_bytes)
        context = self._context(
            0, 0, workspace.address, *[array.ctypes.data for array in (*inputs, *results)]
        )
        memory, scratch = (
            Memory(plan, (workspace.memory, *inputs, *results)),
            workspace.address + self._scratch_offset,
        )
        try:
            for segment in self._segments:
                if not isinstance(segment, _Table):
                    executor.in_numpy.run(segment, memory)
                else:
                    self._run_table(segment, context, scratch)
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
        record += map(step_time, table.steps, seconds.tolist())

    def _table(self, steps: Sequence[TiledChain]) -> _Table:
        executor, rows = self._executor, []
        for step in steps:
            numbers, scratch = step_arguments(
                step, self._refer, executor.weights.__getitem__, executor.target
            )
            self._scratch_stride = max(self._scratch_stride, round_up(scratch, _PAGE))
            arguments = self._keep(np.array(numbers, np.int64))
            rows.append((executor.functions[step.chain], arguments, step.tiling.tasks))
        return _Table(self._keep(np.array(rows, np.int64)), steps)

    def _keep(self, array: Array) -> int:
        self._kept.append(array)
        return int(array.ctypes.data)

    def _refer(self, stage: Stage, tensor: Tensor) -> Reference:
        fact = self._plan.facts[tensor.name]
        images, *image = stage.layout.map_shape(with_rank(fact.shape, stage.rank))
        stride = prod(image) if images > 1 else 0
        if fact.value is None:
            region, offset = self._plan.places[tensor]
            return Reference(FIRST_REGION_SLOT + region, offset, stride)
        stored = self._executor.constants.get(tensor)
        if stored is None:
            stored = _laid_out(fact, tensor)
            if tensor.name in self._executor.schedule.constants:
                self._executor.constants[tensor] = stored
        return Reference(NULL_SLOT, self._keep(stored), stride)


def _laid_out(fact: Fact, tensor: Tensor) -> Array:
    stored = np.empty(tensor.layout.stored_shape(fact.shape), fact.dtype)
    tensor.layout.logical_view(stored, fact.shape)[...] = fact.value
    return stored


def _pack(stages: Sequence[Stage], target: Target) -> tuple[Array, dict[Stage, int]]:
    """All weights in running order, so that fetching ahead runs on into the next layer's."""
    sizes = [round_up(stage.kernel.packed_bytes(target), ALIGNMENT) for stage in stages]
    packed, addresses, start = aligned_bytes(sum(sizes)), {}, 0
    for stage, size in zip(stages, sizes, strict=True):
        addresses[stage], offset = packed.ctypes.data + start, start
        for piece in stage.kernel.pack(stage.parameters, target) if stage.parameters else ():
            np.ndarray(piece.shape, piece.dtype, packed, offset)[...] = piece
            offset += piece.nbytes
        start += size
    return packed, addresses

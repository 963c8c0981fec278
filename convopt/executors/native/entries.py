"""A plan as a list of calls to generated functions, each with the numbers that it reads."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.codegen.object_cache import Generator, symbol_for
from convopt.codegen.values import round_up
from convopt.errors import ShapeError
from convopt.executors.executor import Memory
from convopt.executors.native.array_code import ArrayLoop
from convopt.executors.native.array_steps import NativeArraySteps
from convopt.executors.native.constants import Constants
from convopt.executors.native.step_code import (
    CONSTANTS_SLOT,
    FIRST_REGION_SLOT,
    Reference,
    emit_step,
    step_arguments,
)
from convopt.operators import Unsupported
from convopt.program.layout import with_rank
from convopt.program.plan import Plan
from convopt.program.rounds import Rounds
from convopt.program.schedule import Call, Chain, Schedule, Stage, Step, Tensor
from convopt.program.tiling import TiledChain, unsized
from convopt.targets import Target

_PAGE = 4096


class Entry(NamedTuple):
    step: TiledChain | Call  # which may have several entries
    code: Chain | ArrayLoop | None  # what to generate; None where the step runs in NumPy
    arguments: Sequence[int] = ()
    tasks: int = 0


def generator_of(code: Chain | ArrayLoop, target: Target) -> tuple[str, Generator]:
    """A function's symbol, which code that is alike shares, and what writes it into a module."""
    symbol = symbol_for(code.recipe if isinstance(code, Chain) else code, target)
    emit = partial(emit_step, code.recipe) if isinstance(code, Chain) else code.emit
    return symbol, partial(emit, symbol, target)


def native_chains(schedule: Schedule) -> list[Chain]:
    return [step for step in schedule.steps if isinstance(step, Chain) and step.has_native_form]


class PackedSchedule:
    """What all the plans of a schedule share."""

    def __init__(
        self, schedule: Schedule, target: Target, constants: Constants, threads: int = 1
    ) -> None:
        self.schedule, self.target, self.constants = schedule, target, constants
        stages = [stage for chain in native_chains(schedule) for stage in chain.stages]
        self.weights: Mapping[Stage, int] = constants.add_weights(stages, target, threads)
        self.operands: dict[Tensor, Array] = {}  # constant ones, in the layout that is read


class Entries:
    """A run's workspace is its arena, and then scratch for each thread."""

    def __init__(
        self, packed: PackedSchedule, plan: Plan, threads: int, constants: Constants
    ) -> None:
        self._packed, self._plan, self._threads, self._constants = packed, plan, threads, constants
        self.scratch_stride, self._arena_bytes = 0, plan.arena_bytes
        # Never touched: operators only take views of them.
        facts = *(plan.facts[tensor.name] for tensor in packed.schedule.inputs), *plan.results
        regions = [
            np.empty(plan.arena_bytes, np.uint8),
            *(np.empty(fact.shape, fact.dtype) for fact in facts),
        ]
        self.all: list[Entry] = []
        ending = {rounds.steps[-1]: rounds for rounds in plan.rounds}
        for index, step in enumerate(plan.steps):
            self.all += (
                self._of_call(step, regions) if isinstance(step, Call) else [self._of_chain(step)]
            )
            if rounds := ending.get(index):
                first = len(self.all) - len(rounds.steps)
                self.all[first:] = self._in_rounds(self.all[first:], rounds)
        self.scratch_offset = round_up(self._arena_bytes, _PAGE)
        self.workspace_bytes = self.scratch_offset + self.scratch_stride * threads

    def _in_rounds(self, entries: Sequence[Entry], rounds: Rounds) -> Iterator[Entry]:
        """From one entry for each of the steps, whose tasks go image by image."""
        alike = [self._is_alike_in_every_round(unsized(entry.step)) for entry in entries]
        for first in range(0, rounds.batch, rounds.images):
            images = min(rounds.images, rounds.batch - first)
            for (step, code, arguments, tasks), is_alike in zip(entries, alike, strict=True):
                if first and not is_alike and isinstance(step, TiledChain):
                    arguments = self._of_chain(step, first).arguments
                yield Entry(step, code, arguments, tasks // rounds.batch * images)

    def _is_alike_in_every_round(self, step: Step) -> bool:
        places = map(self._plan.places.get, (*step.inputs, *step.outputs))
        return all(place and place.by_rounds for place in places)

    def _of_chain(self, step: TiledChain, first_image: int = 0) -> Entry:
        if not step.chain.has_native_form:
            return Entry(step, None)
        numbers, scratch = step_arguments(
            step, partial(self._refer, first_image), self._packed.weights, self._packed.target
        )
        self.scratch_stride = max(self.scratch_stride, round_up(scratch, _PAGE))
        return Entry(step, step.chain, numbers, step.tiling.tasks)

    def _of_call(self, call: Call, regions: Sequence[Array]) -> list[Entry]:
        plan, memory = self._plan, Memory(self._plan, regions)
        tables = (call.inputs[index].name for index in call.operation.operator.tables)
        if any(plan.facts[name].value is None for name in tables):
            return [Entry(call, None)]
        steps = NativeArraySteps(
            regions, self._constants, plan.arena_bytes, self._packed.target, self._threads
        )
        inputs = [memory.view(tensor) if tensor.name else None for tensor in call.inputs]
        for tensor, array in zip(call.inputs, inputs, strict=True):
            if array is not None and plan.facts[tensor.name].value is not None:
                steps.know(array)
        try:
            call.operation.run_into(steps, list(map(memory.view, call.outputs)), inputs, ahead=True)
        except (ShapeError, Unsupported):
            return [Entry(call, None)]
        self._arena_bytes = max(self._arena_bytes, steps.arena_bytes)
        return [Entry(call, *noted) for noted in steps.noted]

    def _refer(self, first_image: int, stage: Stage, tensor: Tensor) -> Reference:
        fact = self._plan.facts[tensor.name]
        images, *image = stage.view.map_shape(with_rank(fact.shape, stage.rank))
        stride = prod(image) if images > 1 else 0
        if fact.value is None:
            region, offset, pitch, by_rounds = self._plan.places[tensor]
            stride = stride // image[-1] * pitch if pitch and stride else stride
            skipped = 0 if by_rounds else first_image * stride * fact.dtype.itemsize
            return Reference(FIRST_REGION_SLOT + region, offset + skipped, stride)
        stored = self._packed.operands.get(tensor)
        if stored is None:
            stored = np.empty(tensor.layout.stored_shape(fact.shape), fact.dtype)
            tensor.layout.logical_view(stored, fact.shape)[...] = fact.value
            if tensor.name in self._packed.schedule.constants:
                self._packed.operands[tensor] = stored
        skipped = first_image * stride * fact.dtype.itemsize
        return Reference(CONSTANTS_SLOT, self._constants.offset(stored) + skipped, stride)

"""A plan as a list of calls to generated functions, each with the numbers that it reads."""

from array import array
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.codegen.object_cache import Generator, symbol_for
from convopt.codegen.values import round_up
from convopt.errors import ShapeError
from convopt.executors.executor import view_in
from convopt.executors.native import routines  # noqa: F401
from convopt.executors.native.array_code import ArrayLoop
from convopt.executors.native.constants import Constants
from convopt.executors.native.loop_recorder import TEMPORARY, LoopRecorder, RecordedLoop
from convopt.executors.native.step_code import (
    CONSTANTS_SLOT,
    FIRST_REGION_SLOT,
    emit_step,
    referents,
    step_arguments,
)
from convopt.operators import Fact, Unsupported
from convopt.operators.operation import phantom
from convopt.program.layout import with_rank
from convopt.program.micro_batches import MicroBatches
from convopt.program.plan import ARENA, Plan
from convopt.program.schedule import Call, Chain, ChannelView, Schedule, Stage, Tensor
from convopt.program.sizing import Sizing
from convopt.program.tiling import TiledChain
from convopt.targets import Target

_PAGE = 4096


class Entry(NamedTuple):
    step: TiledChain | Call  # One step may have several entries.
    code: Chain | ArrayLoop | None  # what to generate; None where the step runs in NumPy
    arguments: "array[int]" = array("q")
    tasks: int = 0


def generator_of(code: Chain | ArrayLoop, target: Target) -> tuple[str, Generator]:
    """A function's symbol, which equal code shares, and the generator that emits it."""
    description = code.recipe if isinstance(code, Chain) else code
    symbol = _symbol(description, repr(description), target)
    emit = partial(emit_step, code.recipe) if isinstance(code, Chain) else code.emit
    return symbol, partial(emit, symbol, target)


@lru_cache(1024)
def _symbol(description: Hashable, spelling: str, target: Target) -> str:
    """A cached `symbol_for`, which is slow. `spelling` tells 0.0 from -0.0, which are equal."""
    return symbol_for(description, target)


def native_chains(schedule: Schedule) -> list[Chain]:
    return [step for step in schedule.steps if isinstance(step, Chain) and step.has_native_form]


class PackedSchedule:
    """A schedule with its packed weights and constant operands, which all its plans share."""

    def __init__(
        self, schedule: Schedule, target: Target, constants: Constants, threads: int = 1
    ) -> None:
        self.schedule, self.target, self.constants = schedule, target, constants
        stages = [stage for chain in native_chains(schedule) for stage in chain.stages]
        self.weights: Mapping[Stage, int] = constants.add_weights(stages, target, threads)
        self.operands: dict[Tensor, Array] = {}  # constant operands, in the layout that is read
        self.referents = {chain: referents(chain) for chain in native_chains(schedule)}


class _ChainArguments(NamedTuple):
    """A chain's arguments, with the slots and offsets of its references left blank."""

    numbers: "array[int]"
    positions: Sequence[int]  # of the references
    scratch_stride: int
    tasks: int


class CallArguments(NamedTuple):
    recorded: Sequence[RecordedLoop] | None  # None where the call runs in NumPy
    temporary_bytes: int = 0


class Entries:
    """The entries of one plan. A run's workspace is its arena, and then each thread's scratch.

    A step's arguments are computed once for each sizing. Each plan fills in the offsets.
    """

    def __init__(
        self, packed: PackedSchedule, plan: Plan, threads: int, constants: Constants
    ) -> None:
        self._packed, self._plan, self._threads, self._constants = packed, plan, threads, constants
        self.scratch_stride = self._temporary_bytes = 0
        self.all: list[Entry] = []
        ending = {batching.steps[-1]: batching for batching in plan.batchings}
        for index, (step, sizing) in enumerate(zip(plan.steps, plan.sizings, strict=True)):
            if isinstance(step, Call):
                self._add_call(step, sizing)
            else:
                self.all.append(self._of_chain(step, sizing))
            if batching := ending.get(index):
                first = len(self.all) - len(batching.steps)
                self.all[first:] = self._micro_batched(self.all[first:], batching)
        self.scratch_offset = round_up(plan.arena_bytes + self._temporary_bytes, _PAGE)
        self.workspace_bytes = self.scratch_offset + self.scratch_stride * threads

    def _micro_batched(self, entries: Sequence[Entry], batching: MicroBatches) -> Iterator[Entry]:
        """Repeat the entries for each micro-batch, each time with only its images."""
        advancing = list(
            map(
                self._advancing_offsets,
                entries,
                map(self._plan.sizings.__getitem__, batching.steps),
            )
        )
        for first in range(0, batching.batch, batching.images):
            images = min(batching.images, batching.batch - first)
            for (step, code, arguments, tasks), own in zip(entries, advancing, strict=True):
                arguments = arguments[:]
                for at, image_bytes in own:
                    arguments[at] += first * image_bytes
                yield Entry(step, code, arguments, tasks // batching.batch * images)

    def _advancing_offsets(self, entry: Entry, sizing: Sizing) -> list[tuple[int, int]]:
        """Each offset that advances with the micro-batches: its position and bytes per image."""
        assert isinstance(entry.code, Chain)
        advancing, referents = [], self._packed.referents[entry.code]
        for at, (_, tensor) in zip(sizing.arguments.positions, referents, strict=True):
            if tensor and not ((place := self._plan.places.get(tensor)) and place.is_micro_batched):
                itemsize = self._plan.facts[tensor.name].dtype.itemsize
                advancing.append((at + 1, entry.arguments[at + 2] * itemsize))
        return advancing

    def _of_chain(self, step: TiledChain, sizing: Sizing) -> Entry:
        if (referents := self._packed.referents.get(chain := step.chain)) is None:
            return Entry(step, None)
        if sizing.arguments is None:
            own, positions, scratch = step_arguments(step)
            if step.tiling.images > 1:
                for at, (stage, tensor) in zip(positions, referents, strict=True):
                    own[at + 2] = self._image_stride(stage, tensor) if tensor else 0
            sizing.arguments = _ChainArguments(
                array("q", own), positions, round_up(scratch, _PAGE), step.tiling.tasks
            )
        numbers, positions, scratch, tasks = sizing.arguments
        numbers, places, weights = numbers[:], self._plan.places, self._packed.weights
        for index, (stage, tensor) in enumerate(referents):
            at = positions[index]
            if tensor is None:
                numbers[at + 1] = weights[stage]
            elif place := places.get(tensor):
                numbers[at], numbers[at + 1] = FIRST_REGION_SLOT + place.region, place.offset
            else:
                numbers[at + 1] = self._operand_offset(tensor)
        if scratch > self.scratch_stride:
            self.scratch_stride = scratch
        return Entry(step, chain, numbers, tasks)

    def _image_stride(self, stage: Stage, tensor: Tensor) -> int:
        """The elements from one image to the next, or zero if one image is broadcast to all."""
        shape, place = self._plan.facts[tensor.name].shape, self._plan.places.get(tensor)
        images, rows, columns, channels = stage.view.map_shape(with_rank(shape, stage.rank))
        return rows * columns * ((place and place.pitch) or channels) if images > 1 else 0

    def _operand_offset(self, tensor: Tensor) -> int:
        """Store a value that is known ahead in the tensor's layout, and return its offset."""
        if (stored := self._packed.operands.get(tensor)) is None:
            fact = self._plan.facts[tensor.name]
            stored = np.empty(tensor.layout.stored_shape(fact.shape), fact.dtype)
            tensor.layout.logical_view(stored, fact.shape)[...] = fact.value
            if tensor.name in self._packed.schedule.constants:
                self._packed.operands[tensor] = stored
        return self._constants.offset(stored)

    def _add_call(self, call: Call, sizing: Sizing) -> None:
        packed = self._packed
        recorded, temporary_bytes = record_call(
            call, sizing, self._plan.facts, packed.schedule, packed.target, self._threads
        )
        if recorded is None:
            self.all.append(Entry(call, None))
            return
        self._temporary_bytes = max(self._temporary_bytes, temporary_bytes)
        plan, tensors = self._plan, call.inputs + call.outputs
        for loop, numbers, tasks, references, tables in recorded:
            numbers = numbers[:]
            for at, index in references:
                if index == TEMPORARY:
                    slot, offset = FIRST_REGION_SLOT + ARENA, plan.arena_bytes
                elif (value := plan.facts[tensors[index].name].value) is None:
                    region, offset, _, _ = plan.places[tensors[index]]
                    slot = FIRST_REGION_SLOT + region
                else:
                    slot, offset = CONSTANTS_SLOT, self._constants.offset(value)
                numbers[at] = slot
                numbers[at + 1] += offset
            for at, table in tables:
                numbers[at] = self._constants.offset(table)
            self.all.append(Entry(call, loop, numbers, tasks))


def record_call(
    call: Call,
    sizing: Sizing,
    facts: Mapping[str, Fact],
    schedule: Schedule,
    target: Target,
    threads: int,
) -> CallArguments:
    """The loops that implement a call. They are cached in its sizing, for equivalent calls."""
    if sizing.arguments is None:
        sizing.arguments = _recorded(call, sizing.facts, facts, schedule.views, target, threads)
    arguments: CallArguments = sizing.arguments
    return arguments


def _recorded(
    call: Call,
    results: Sequence[Fact],
    facts: Mapping[str, Fact],
    views: Mapping[Tensor, ChannelView],
    target: Target,
    threads: int,
) -> CallArguments:
    loops = LoopRecorder(target, threads)
    # This memory is never touched, since operators only take views of it.
    regions: dict[Tensor, Array] = {}
    arrays: list[Any] = []
    inputs = len(call.inputs)
    for index, tensor in enumerate(call.inputs + call.outputs):
        if not tensor.name:  # An omitted output still needs memory to be written to.
            unused = results[index - inputs] if index >= inputs else None
            arrays.append(unused and loops.temporary(phantom((), unused.dtype), unused.shape))
            continue
        if (fact := facts[tensor.name]).value is not None:
            # Arrays are told apart by their base array, so give each constant a base of its own.
            shown = np.asarray(fact.value.data)
        else:
            whole, first, _, pitch = views.get(tensor) or (tensor, 0, 0, None)
            if whole not in regions:
                regions[whole] = np.empty(facts[whole.name].nbytes, np.uint8)
            offset = first * fact.dtype.itemsize
            shown = view_in(regions[whole], offset, pitch, tensor.layout, fact)
        loops.register(shown, index)
        arrays.append(shown)
    try:
        call.operation.run_into(loops, arrays[inputs:], arrays[:inputs], ahead=True)
    except (ShapeError, Unsupported):
        return CallArguments(None)
    return CallArguments(loops.recorded, loops.temporary_bytes)

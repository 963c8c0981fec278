"""Sizing a schedule's steps for one set of input shapes.

A step's sizes follow from its own inputs' shapes and small values, so they are remembered by those.
Repeated blocks then share one result, and so do the many input sizes that a stride makes equal.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from convopt.errors import ShapeError
from convopt.kernels.passthrough import Conversion
from convopt.kernels.window import Frame
from convopt.operators import Fact, Unsupported
from convopt.operators.operation import SMALL
from convopt.program.layout import conversion_is_free, with_rank
from convopt.program.schedule import Call, Chain, Schedule, StaleSchedule, Step, Tensor
from convopt.program.tiling import Tiler, Tiling
from convopt.targets import Target

# What becomes of a step: it runs, its output is its input's memory, or its values are known ahead.
RUNS, IS_VIEW, IS_KNOWN = range(3)
_MOST_REMEMBERED = 2048  # sizings, besides those of two plans


@dataclass(eq=False, slots=True)
class Sizing:
    """What holds for every step of one kind whose inputs are alike."""

    role: int
    facts: list[Fact]  # of the values that the step makes
    keys: Sequence[Hashable]  # of those facts
    frames: tuple[Frame, ...] = ()
    tiling: Tiling | None = None
    arguments: Any = None  # where an executor keeps what it derives from these sizes alone


class _Kind(NamedTuple):
    sizings: dict[Hashable, Sizing]  # by the keys of a step's inputs
    tiler: Tiler | None


class Sizer:
    def __init__(self, schedule: Schedule, target: Target, threads: int) -> None:
        self._schedule, self._threads = schedule, threads
        self._keys: dict[str, Hashable] = {"": None}  # An input that is left out has no name.
        self._keys.update((name, _key(fact)) for name, fact in schedule.constants.items())
        self._kinds: dict[Hashable, _Kind] = {}
        self._steps: list[tuple[Step, _Kind, Callable[..., Hashable], list[str]]] = []
        for step in schedule.steps:
            new = _Kind({}, None)
            kind = self._kinds.setdefault(traits := _traits(step, schedule), new)
            if kind is new and isinstance(step, Chain):
                kind = self._kinds[traits] = _Kind({}, Tiler(step, target))
            inputs = itemgetter(*[tensor.name for tensor in step.inputs] or [""])
            self._steps.append((step, kind, inputs, _names_made(step)))
        self._remembered = 0
        self._most_remembered = 2 * len(self._steps) + min(_MOST_REMEMBERED, 64 * len(self._steps))

    def size(self, inputs: Sequence[Fact]) -> tuple[list[Sizing], dict[str, Fact]]:
        """A sizing for each step, and a fact for each value."""
        if self._remembered > self._most_remembered:
            self._remembered = 0
            for kind in self._kinds.values():
                kind.sizings.clear()
        facts, keys, sizings = dict(self._schedule.constants), self._keys.copy(), []
        for (name, _), fact in zip(self._schedule.inputs, inputs, strict=True):
            facts[name], keys[name] = fact, _key(fact)
        for step, (known, tiler), keys_of_inputs, names in self._steps:
            if (sizing := known.get(key := keys_of_inputs(keys))) is None:
                if isinstance(step, Chain):
                    assert tiler is not None
                    sizing = _size_chain(step, tiler, facts, self._threads)
                else:
                    sizing = _size_call(step, facts)
                if tiler or not _reads_large_values(step, sizing, facts):
                    known[key] = sizing
                    self._remembered += 1
            for index, name in enumerate(names):
                facts[name], keys[name] = sizing.facts[index], sizing.keys[index]
            sizings.append(sizing)
        return sizings, facts


def whole_of(tensor: Tensor, schedule: Schedule) -> Tensor:
    """The map within whose channels a tensor lies, or else the tensor itself."""
    return view.whole if (view := schedule.views.get(tensor)) else tensor


def _traits(step: Step, schedule: Schedule) -> Hashable:
    """What is equal for steps that differ only in their names and their weights."""
    if isinstance(step, Chain):
        return step.recipe, *[
            (stage.view, stage.rank, stage.strip_bytes, stage.result.name == stage.source.name)
            for stage in step.stages
        ]
    tensors, operation = (*step.inputs, *step.outputs), step.operation
    wholes = [whole_of(tensor, schedule) for tensor in tensors]
    places = [
        (tensor.layout, wholes.index(whole), schedule.views.get(tensor, ())[1:])
        for tensor, whole in zip(tensors, wholes, strict=True)
    ]
    attributes = [(name, _spelled(value)) for name, value in operation.attributes.items()]
    return operation.op_type, operation.opset, len(step.outputs), step.is_view, *attributes, *places


def _spelled(attribute: object) -> Hashable:
    if isinstance(attribute, np.ndarray):
        return attribute.shape, attribute.dtype, attribute.tobytes()
    return repr(attribute)  # Equality would not tell 0.0 from -0.0.


def _names_made(step: Step) -> list[str]:
    if isinstance(step, Call):
        return [tensor.name for tensor in step.outputs]
    # A conversion makes another layout of the same value.
    return [stage.result.name for stage in step.stages if stage.result.name != stage.source.name]


def _key(fact: Fact) -> Hashable:
    """Large values are left out, so that layers with different gains or tables are still alike."""
    if (value := fact.value) is None:
        return fact
    return fact.shape, fact.dtype, fact.fixed, value.strides, value.size > SMALL or value.tobytes()


def _reads_large_values(step: Step, sizing: Sizing, facts: Mapping[str, Fact]) -> bool:
    """Whether the sizing, or the step's arguments, may depend on what `_key` leaves out."""
    assert isinstance(step, Call)
    operator = step.operation.operator
    for index, (name, _) in enumerate(step.inputs):
        is_large = name and (value := facts[name].value) is not None and value.size > SMALL
        if is_large and (
            sizing.role == IS_KNOWN
            or index in (*operator.steering, *operator.tables, *operator.constants)
        ):
            return True
    return False


def _size_chain(chain: Chain, tiler: Tiler, facts: dict[str, Fact], threads: int) -> Sizing:
    frames, made = [], []
    for stage in chain.stages:
        try:
            images, frame, shape = stage.geometry(facts)
        except ShapeError as error:
            raise ShapeError(f"node {stage.layer!r}: {error}") from error
        frames.append(frame)
        if (name := stage.result.name) != stage.source.name:
            facts[name] = fact = Fact(shape, np.dtype(stage.epilogue.dtype))
            made.append(fact)
    role = RUNS
    if facts[name].value is not None:
        role = IS_KNOWN
    elif isinstance(stage.kernel, Conversion) and conversion_is_free(
        with_rank(shape, stage.layout.rank)
    ):
        role = IS_VIEW
    return Sizing(role, made, made, tuple(frames), tiler.tile(frames, images, threads))


def _size_call(call: Call, facts: Mapping[str, Fact]) -> Sizing:
    inputs = [facts[name] if name else None for name, _ in call.inputs]
    try:
        results = call.operation.evaluate(inputs)
    except Unsupported as error:
        raise StaleSchedule from error
    except ShapeError as error:
        raise ShapeError(f"node {call.layer!r} ({call.operation.op_type}): {error}") from error
    for (_, layout), fact in zip(call.inputs + call.outputs, inputs + results, strict=True):
        if fact and 0 < layout.rank != len(fact.shape):
            raise StaleSchedule
    role = IS_KNOWN if results[0].value is not None else IS_VIEW if call.is_view else RUNS
    return Sizing(role, results, list(map(_key, results)))

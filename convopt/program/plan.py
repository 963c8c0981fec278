"""A schedule at one set of input shapes: every size, every tiling, and where every tensor lies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from convopt.errors import ShapeError
from convopt.kernels.passthrough import Conversion
from convopt.operators import Fact, Unsupported
from convopt.program.layout import conversion_is_free, with_rank
from convopt.program.memory import Lifetime, assign_offsets
from convopt.program.rounds import Rounds, find_rounds, fit_to_rounds
from convopt.program.schedule import Call, Chain, Schedule, StaleSchedule, Tensor
from convopt.program.tiling import TiledChain, tile
from convopt.targets import Target
from convopt.targets.memory import check_total_memory

ARENA = 0


class Place(NamedTuple):
    """Region 0 is the arena; the run's inputs follow, and then the arrays that it returns."""

    region: int
    offset: int = 0
    pitch: int | None = None  # elements from pixel to pixel, if that is more than its channels
    by_rounds: bool = False  # it holds only the images of the round in hand


@dataclass(frozen=True)
class Plan:
    steps: tuple[TiledChain | Call, ...]  # without those that are views, or were known ahead
    facts: Mapping[str, Fact]
    places: Mapping[Tensor, Place]  # of each tensor whose value is not among the facts
    results: tuple[Fact, ...]  # the arrays that a run allocates afresh
    arena_bytes: int
    lifetimes: tuple[Lifetime, ...]  # of the arena's buffers
    rounds: tuple[Rounds, ...]

    @property
    def live_bytes(self) -> int:
        """The most that is alive at once, which no arena could be smaller than."""
        alive = (
            sum(each.size for each in self.lifetimes if each.first <= step <= each.last)
            for step in range(len(self.steps))
        )
        return max(alive, default=0)


def make_plan(
    schedule: Schedule,
    inputs: Sequence[Fact],
    target: Target,
    threads: int,
    *,
    in_rounds: bool = False,
) -> Plan:
    """With `in_rounds`, the executor has to follow the plan's `rounds`."""
    facts = dict(schedule.constants)
    facts.update((tensor.name, fact) for tensor, fact in zip(schedule.inputs, inputs, strict=True))
    steps: list[TiledChain | Call] = []
    roots: dict[Tensor, Tensor] = {}  # for a view, the tensor whose memory it shares
    lifetimes: dict[Tensor, Lifetime] = {}
    views = schedule.views
    for step in schedule.steps:
        planned: TiledChain | Call
        if isinstance(step, Chain):
            planned, is_view = _size_chain(step, facts, target, threads)
        else:
            planned, is_view = _size_call(step, facts), step.is_view
        if all(facts[tensor.name].value is not None for tensor in step.outputs):
            continue
        if is_view:
            roots[step.outputs[0]] = roots.get(step.inputs[0], step.inputs[0])
            continue
        for tensor in (*step.inputs, *step.outputs):
            # A run of channels lies within a whole map, which may itself be a view of another.
            owner = views[tensor].whole if tensor in views else tensor
            owner = roots.get(owner, owner)
            if owner in lifetimes or (tensor in step.outputs and owner not in schedule.inputs):
                lifetimes.setdefault(owner, Lifetime(0, len(steps), 0)).last = len(steps)
        steps.append(planned)

    for tensor, view in views.items():
        part, whole = facts[tensor.name], facts[view.whole.name]
        if (
            part.value is not None
            or whole.value is not None
            or (part.shape, whole.shape[1])
            != ((whole.shape[0], view.channels, *whole.shape[2:]), view.pitch)
        ):
            raise StaleSchedule
    for tensor, lifetime in lifetimes.items():
        lifetime.size = prod(facts[tensor.name].shape) * facts[tensor.name].dtype.itemsize

    places = {tensor: Place(1 + index) for index, tensor in enumerate(schedule.inputs)}
    results: list[Fact] = []
    for name in schedule.outputs:
        root = roots.get(Tensor(name), Tensor(name))
        if lifetimes.pop(root, None):
            places[root] = Place(1 + len(schedule.inputs) + len(results))
            results.append(facts[name])
    all_rounds = tuple(find_rounds(steps, facts, target, threads)) if in_rounds else ()
    by_rounds = fit_to_rounds(lifetimes, all_rounds)
    offsets, arena_bytes = assign_offsets(lifetimes)
    check_total_memory(arena_bytes + total_bytes(results))
    places |= {
        tensor: Place(ARENA, offset, None, tensor in by_rounds)
        for tensor, offset in offsets.items()
    }
    places |= {view: places[root] for view, root in roots.items()}
    for tensor, view in views.items():
        place, skipped = places[view.whole], view.first * facts[tensor.name].dtype.itemsize
        places[tensor] = place._replace(offset=place.offset + skipped, pitch=view.pitch)
    return Plan(
        tuple(steps),
        facts,
        places,
        tuple(results),
        arena_bytes,
        tuple(lifetimes.values()),
        all_rounds,
    )


def total_bytes(facts: Sequence[Fact]) -> int:
    return sum(prod(fact.shape) * fact.dtype.itemsize for fact in facts)


def _size_chain(
    chain: Chain, facts: dict[str, Fact], target: Target, threads: int
) -> tuple[TiledChain, bool]:
    """The tiled chain, and whether it is a conversion that would move nothing."""
    frames = []
    for stage in chain.stages:
        try:
            images, frame, shape = stage.geometry(facts)
        except ShapeError as error:
            raise ShapeError(f"node {stage.layer!r}: {error}") from error
        frames.append(frame)
        if stage.result.name != stage.source.name:
            facts[stage.result.name] = Fact(shape, np.dtype(stage.epilogue.dtype))
    tiling = tile(chain, frames, images, target, threads)
    is_view = isinstance(stage.kernel, Conversion) and conversion_is_free(
        with_rank(shape, stage.layout.value)
    )
    return TiledChain(chain, tuple(frames), tiling), is_view


def _size_call(call: Call, facts: dict[str, Fact]) -> Call:
    try:
        results = call.operation.evaluate([facts.get(tensor.name) for tensor in call.inputs])
    except Unsupported as error:
        raise StaleSchedule from error
    except ShapeError as error:
        raise ShapeError(f"node {call.layer!r} ({call.operation.op_type}): {error}") from error
    facts.update(zip((tensor.name for tensor in call.outputs), results, strict=True))
    if any(
        0 < tensor.layout.value != len(facts[tensor.name].shape)
        for tensor in (*call.inputs, *call.outputs)
        if tensor.name
    ):
        raise StaleSchedule
    return call

"""How much error at the model's outputs one layer's variant causes, all else being exact."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from convopt.arithmetic.comparison import compare
from convopt.budget.offers import Offer
from convopt.compiled import CompiledModel
from convopt.graph.decisions import Decision
from convopt.graph.groups import Group, groups_of, steps_of
from convopt.graph.nodes import name_of
from convopt.runtime.loaded import LoadedParts


class Sensitivity:
    """It keeps every tensor of the exact runs, so that a trial starts at its own layer."""

    def __init__(self, compiled: CompiledModel, feeds: Sequence[Mapping[str, Any]]) -> None:
        self._compiled, self._backend = compiled, compiled.backend("native", None)
        self._steps = steps_of(groups_of(compiled.model.graph))
        self._programs = list(map(self._program, self._steps))
        self._places = {
            group.name: (index, group) for index, step in enumerate(self._steps) for group in step
        }
        self._exact = [_run(self._programs, feed) for feed in feeds]

    def error(self, offer: Offer) -> float:
        index, group = self._places[offer.layer]
        with _taken(offer, group.decision):
            programs = [self._program(self._steps[index]), *self._programs[index + 1 :]]
            return max(self._departure(_run(programs, exact), exact) for exact in self._exact)

    def _departure(self, values: Mapping[str, Any], exact: Mapping[str, Any]) -> float:
        names = [name for name in map(name_of, self._compiled.model.graph.outputs) if name in exact]
        return compare([values[name] for name in names], [exact[name] for name in names]).relative

    def _program(self, step: Sequence[Group]) -> LoadedParts:
        nodes, compiled = [node for group in step for node in group.nodes], self._compiled
        results = [value for value in nodes[-1].outputs if value.name]
        return compiled.load_nodes(nodes, results, self._backend)


def _run(programs: Sequence[LoadedParts], given: Mapping[str, Any]) -> dict[str, Any]:
    values = dict(given)
    for program in programs:
        program.run(values)
    return values


@contextmanager
def _taken(offer: Offer, decision: Decision) -> Iterator[None]:
    before = decision.algorithm, decision.variant
    decision.algorithm, decision.variant = offer.algorithm, offer.variant
    try:
        yield
    finally:
        decision.algorithm, decision.variant = before

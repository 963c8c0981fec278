"""The trade between time and energy: the best schedules for seconds + weight * joules."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from convopt.compiled import CompiledModel
from convopt.compiler.options import AUTO, Options
from convopt.compiler.pipeline import decide
from convopt.compiler.plugins import COST_MODELS, plugin
from convopt.compiler.records import Candidate, Estimate, Layer
from convopt.support.progress import track
from convopt.targets import Target

_ENERGY_SHARES = (0, 0.1, 0.3, 0.5, 0.7, 0.9, 1)


class Point(NamedTuple):
    seconds: float
    joules: float

    @classmethod
    def of(cls, layers: Sequence[Layer]) -> "Point":
        return cls(
            sum(layer.estimated_seconds or 0 for layer in layers),
            sum(layer.estimated_joules for layer in layers),
        )


@dataclass(frozen=True)
class _Blend:
    estimator: Any
    per_second: float
    per_joule: float
    name: str = "blend"

    def cost(self, candidate: Candidate, target: Target) -> float:
        seconds, joules, _ = vars(self.estimate(candidate, target)).values()
        if joules is None:
            joules = plugin(COST_MODELS, "energy").estimate(candidate, target).joules
        return float(self.per_second * seconds + self.per_joule * joules)

    def estimate(self, candidate: Candidate, target: Target) -> Estimate:
        estimate: Estimate = self.estimator.estimate(candidate, target)
        return estimate


def pareto_front(compiled: CompiledModel, cost_model: Any = None) -> list[Point]:
    """Fastest first, by the estimates of `cost_model` if it makes any."""
    estimator = plugin(COST_MODELS, cost_model or "energy")
    if not hasattr(estimator, "estimate"):
        estimator = plugin(COST_MODELS, "energy")
    own, provenance = Point.of(compiled.layers), compiled.provenance
    model, points = compiled.model.clone(deep_copy=True), set()  # which shares the weights
    for share in track(_ENERGY_SHARES if all(own) else (), "Tracing the Pareto front"):
        blend = _Blend(estimator, (1 - share) / own.seconds, share / own.joules)
        options = Options(
            target=provenance.machine, threads=provenance.threads, cost_model=blend, algorithm=AUTO
        )
        points.add(
            Point.of(CompiledModel(model, *decide(model, options, provenance, {}, {})).layers)
        )
    front: list[Point] = []
    for point in sorted(points):
        if not front or point.joules < front[-1].joules:
            front.append(point)
    return front

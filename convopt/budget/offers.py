"""The lossy ways to run each layer, and what each would save."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from convopt.algorithms import Algorithm
from convopt.algorithms.catalogue import LISTED
from convopt.compiled import CompiledModel
from convopt.compiler.choices import refusal_on_target
from convopt.compiler.options import Options
from convopt.compiler.plugins import COST_MODELS, plugin
from convopt.compiler.pricing import Pricing
from convopt.compiler.safety import Safety
from convopt.estimate.accelerators import could_pay
from convopt.graph.decisions import CONVOPT
from convopt.graph.groups import groups_of
from convopt.lowering.stages import stage_for, with_algorithm

_LEAST_SAVING = 0.03  # A smaller share of a layer's cost is within the estimates' own error.


class Offer(NamedTuple):
    """One lossy way to run one layer, which the search may accept."""

    layer: str
    algorithm: str
    variant: str | None
    saving: float  # an estimate, as a share of the model's cost


def offers_for(compiled: CompiledModel, options: Options) -> Iterator[Offer]:
    """The lossy forms that would make a layer cheaper, unless its algorithm is forced."""
    graph, evaluation, provenance = compiled.model.graph, compiled.evaluation, compiled.provenance
    target, model = provenance.machine, plugin(COST_MODELS, options.cost_model or "latency")
    pricing = Pricing(graph, evaluation, target, provenance.threads, model)
    groups = [group for group in groups_of(graph) if group.decision.engine == CONVOPT]
    members = [(group, stage) for group in groups if (stage := stage_for(group, evaluation))]
    costs = [pricing.quote([member]).costs[0] for member in members]
    total = sum(abs(cost) for cost in costs if np.isfinite(cost))
    for (group, stage), cost in zip(members, costs, strict=True):
        if (
            not (isinstance(stage.kernel, Algorithm) and stage.parameters)
            or not np.isfinite(stage.parameters.weights).all()
            or group.decision.forced
        ):
            continue
        for kind in LISTED:
            if not (kind.is_lossy and could_pay(kind, target)) or (
                refusal_on_target(stage, kind.name, target)
                or kind.refusal(stage.kernel.convolution)
                or Safety(stage).refusal(kind(stage.kernel.convolution))
            ):
                continue
            quote = pricing.quote([(group, with_algorithm(stage, kind.name, kind.variant))])
            if quote.fits and (saving := cost - quote.costs[0]) > _LEAST_SAVING * abs(cost):
                yield Offer(group.name, kind.name, kind.variant, saving / (total or 1))

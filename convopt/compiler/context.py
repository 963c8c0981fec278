"""What a pass is given beside the graph."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import onnx_ir as ir

from convopt.compiler.plugins import COST_MODELS, plugin
from convopt.compiler.records import Candidate, CostModel, Estimate, layer_record
from convopt.errors import OptionError
from convopt.graph.groups import Group
from convopt.graph.shapes import Evaluation, evaluate_graph
from convopt.operators import Shape
from convopt.schedule.steps import Stage
from convopt.schedule.work_counts import count_work
from convopt.targets import Target

Member = tuple[Group, Stage]


@dataclass
class Context:
    model: ir.Model
    input_shapes: Mapping[str, Shape]
    target: Target
    threads: int
    cost_model: CostModel
    forced: Mapping[str, str]  # a glob of layer names, and the algorithm that they must use
    bans: Mapping[str, Mapping[str, str]]  # by layer, the algorithms that failed verification
    proposals: list[list[str]] = field(default_factory=list)  # layers that could pass rows on

    @cached_property
    def evaluation(self) -> Evaluation:
        """Shapes at the costing shape. A pass that edits the graph calls `graph_changed`."""
        return evaluate_graph(self.model.graph, self.input_shapes)

    def graph_changed(self) -> None:
        self.__dict__.pop("evaluation", None)

    def candidates(self, chain: Sequence[Member]) -> list[Candidate]:
        """Each member with the work that it would do as part of this chain."""
        stages = [stage for _, stage in chain]
        geometries = [stage.geometry(self.evaluation.facts) for stage in stages]
        frames = [frame for _, frame, _ in geometries]
        works = count_work(stages, frames, geometries[0][0], self.target, self.threads)
        return [
            Candidate(stage.kernel.name, layer_record(group, stage, self.evaluation), work)
            for (group, stage), work in zip(chain, works, strict=True)
        ]

    def cost(self, candidate: Candidate) -> float:
        where = (
            f"cost model {self.cost_model.name!r}, "
            f"on layer {candidate.layer.name!r} with {candidate.algorithm},"
        )
        try:
            cost = float(self.cost_model.cost(candidate, self.target))
        except Exception as error:
            raise OptionError(f"{where} raised {type(error).__name__}: {error}") from error
        if math.isnan(cost) or cost == -math.inf:
            raise OptionError(f"{where} returned {cost}")
        return cost

    def estimate(self, candidate: Candidate) -> Estimate:
        estimate: Estimate = self._estimator.estimate(candidate, self.target)
        return estimate

    @cached_property
    def _estimator(self) -> Any:
        return (
            self.cost_model
            if hasattr(self.cost_model, "estimate")
            else plugin(COST_MODELS, "latency")
        )

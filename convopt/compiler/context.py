"""What a pass is given beside the graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import onnx_ir as ir

from convopt.compiler.options import Options
from convopt.compiler.pricing import Pricing
from convopt.compiler.records import CostModel
from convopt.graph.shapes import Evaluation, evaluate_graph
from convopt.operators import Shape
from convopt.targets import Target

Bans = Mapping[str, Mapping[str, str]]  # by layer, the algorithms that it may not use and why


@dataclass
class Context:
    model: ir.Model
    options: Options
    input_shapes: Mapping[str, Shape]
    target: Target
    threads: int
    cost_model: CostModel
    bans: Bans
    proposals: list[list[str]] = field(default_factory=list)  # layers that could pass rows on

    @cached_property
    def evaluation(self) -> Evaluation:
        """Shapes at the costing shape. A pass that edits the graph calls `graph_changed`."""
        return evaluate_graph(self.model.graph, self.input_shapes)

    @cached_property
    def pricing(self) -> Pricing:
        return Pricing(
            self.model.graph, self.evaluation, self.target, self.threads, self.cost_model
        )

    def graph_changed(self) -> None:
        for stale in ("evaluation", "pricing"):
            vars(self).pop(stale, None)

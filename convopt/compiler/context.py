"""What a pass is given beside the graph."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from convopt.compiler.options import Options
from convopt.compiler.pricing import Pricing
from convopt.compiler.probe import probe, worth_probing
from convopt.compiler.records import CostModel
from convopt.errors import ShapeError
from convopt.graph.shapes import Evaluation, Samples, evaluate_graph
from convopt.operators import Shape
from convopt.targets import Target

Bans = Mapping[str, Mapping[str, str]]  # by layer, the algorithms that it may not use and why


class Admission(NamedTuple):
    """A lossy way to run a layer, which the error budget has room for."""

    algorithm: str
    variant: str | None
    error: float  # at the model's outputs, with every other layer exact


@dataclass
class Context:
    model: ir.Model
    options: Options
    input_shapes: Mapping[str, Shape]
    target: Target
    threads: int
    cost_model: CostModel
    bans: Bans
    admitted: Mapping[str, Admission]  # by layer
    forced: dict[str, str]  # by layer: the file's own overrides, until selection adds the options'
    proposals: list[list[str]] = field(default_factory=list)  # layers that could pass rows on
    samples: Samples = field(default_factory=dict)
    _probed: set[str] = field(default_factory=set)

    @cached_property
    def evaluation(self) -> Evaluation:
        """Shapes at the costing shape. A pass that edits the graph calls `graph_changed`."""
        graph = self.model.graph
        evaluation = evaluate_graph(graph, self.input_shapes, self.samples)
        if names := [name for name in worth_probing(graph, evaluation) if name not in self._probed]:
            self._probed.update(names)
            samples = {**self.samples, **probe(self.model, self.input_shapes, names)}
            with suppress(ShapeError):
                evaluation = evaluate_graph(graph, self.input_shapes, samples)
                self.samples = samples
        return evaluation

    @cached_property
    def pricing(self) -> Pricing:
        return Pricing(
            self.model.graph, self.evaluation, self.target, self.threads, self.cost_model
        )

    def graph_changed(self) -> None:
        for stale in ("evaluation", "pricing"):
            vars(self).pop(stale, None)

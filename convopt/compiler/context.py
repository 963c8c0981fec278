"""What a pass is given beside the graph."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from convopt.compiler.options import Options
from convopt.compiler.pricing import Pricing
from convopt.compiler.probe import announce_failures, probe, worth_probing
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
    _probe_failures: dict[str, str] = field(default_factory=dict)  # by tensor, the cause

    @cached_property
    def evaluation(self) -> Evaluation:
        """Shapes at the costing shape. A pass that edits the graph calls `graph_changed`."""
        graph = self.model.graph
        evaluation = evaluate_graph(graph, self.input_shapes, self.samples)
        if names := [name for name in worth_probing(graph, evaluation) if name not in self._probed]:
            self._probed.update(names)
            found, failures = probe(self.model, evaluation, self.input_shapes, names)
            self._probe_failures |= failures
            try:
                evaluation = evaluate_graph(graph, self.input_shapes, {**self.samples, **found})
                self.samples = {**self.samples, **found}
            except ShapeError as error:
                self._probe_failures |= dict.fromkeys(found, f"its shapes do not suit {error}")
        announce_failures(evaluation, self._probe_failures)
        return evaluation

    @cached_property
    def pricing(self) -> Pricing:
        return Pricing(
            self.model.graph, self.evaluation, self.target, self.threads, self.cost_model
        )

    def graph_changed(self) -> None:
        for stale in ("evaluation", "pricing"):
            vars(self).pop(stale, None)

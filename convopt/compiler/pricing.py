"""Counting the work of a way to run some layers, and asking cost models what it comes to."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import onnx_ir as ir

from convopt.algorithms import Algorithm
from convopt.compiler.plugins import COST_MODELS, plugin
from convopt.compiler.records import Candidate, CostModel, Estimate, Layer, layer_record
from convopt.errors import ConvoptError, OptionError
from convopt.estimate.work_counts import SizedChain
from convopt.graph.groups import Group
from convopt.graph.nodes import name_of
from convopt.graph.shapes import Evaluation
from convopt.kernels.window import Frame
from convopt.kernels.work import Work
from convopt.operators import Shape
from convopt.program.schedule import Chain, Stage
from convopt.targets import Target

Member = tuple[Group, Stage]


class Pricing:
    def __init__(
        self,
        graph: ir.Graph,
        evaluation: Evaluation,
        target: Target,
        threads: int,
        model: CostModel,
    ) -> None:
        self.target, self.threads, self.model = target, threads, model
        self._evaluation, self._inputs = evaluation, set(map(name_of, graph.inputs))
        self._model_bytes = sum(
            value.const_value.nbytes for value in graph.initializers.values() if value.const_value
        )
        self._energy = plugin(COST_MODELS, "energy")
        self._geometries: dict[str, tuple[int, Frame, Shape]] = {}
        self._works: dict[object, list[Work]] = {}
        self._layers: dict[tuple[str, str, str | None], Layer] = {}

    def candidates(self, members: Sequence[Member]) -> list[Candidate]:
        """Each member, with the work that it would do as part of this chain."""
        sized = self._sized(members)
        key = sized.chain.recipe, sized.frames, sized.images, members[-1][1].strip_bytes
        if key not in self._works:
            self._works[key] = sized.works
        return [
            Candidate(
                stage.kernel.name,
                self._layer(group, stage),
                work,
                stage.source.name in self._inputs,
                sized,
            )
            for (group, stage), work in zip(members, self._works[key], strict=True)
        ]

    def cost(self, candidate: Candidate) -> float:
        """A model with no `estimate` is asked about convolutions only."""
        if candidate.layer.convolution is None and not hasattr(self.model, "estimate"):
            return 0.0
        with self._blaming(candidate):
            cost = float(self.model.cost(candidate, self.target))
            if math.isnan(cost) or cost == -math.inf:
                raise OptionError(f"returned {cost}")
        return cost

    def breakdown(self, candidate: Candidate) -> dict[str, float]:
        """The parts of the cost, where the cost model tells them."""
        own = self._own_estimate(candidate)
        return {str(part): float(value) for part, value in own.breakdown.items()} if own else {}

    def estimate(self, candidate: Candidate) -> Estimate:
        """Seconds and joules: the cost model's own if it has them, and else the built-in ones."""
        own, usual = self._own_estimate(candidate), self.energy(candidate)
        if own is None:
            return usual
        return own if own.joules is not None else replace(own, joules=usual.joules)

    def energy(self, candidate: Candidate) -> Estimate:
        estimate: Estimate = self._energy.estimate(candidate, self.target)
        return estimate

    def _own_estimate(self, candidate: Candidate) -> Estimate | None:
        if not hasattr(self.model, "estimate"):
            return None
        with self._blaming(candidate):
            own = self.model.estimate(candidate, self.target)
            if (
                not all(map(math.isfinite, (own.seconds, own.joules or 0, *own.breakdown.values())))
                or min(own.seconds, own.joules or 0) < 0
            ):
                raise OptionError(f"returned {own}")
            return Estimate(
                float(own.seconds), None if own.joules is None else float(own.joules), own.breakdown
            )

    def _sized(self, members: Sequence[Member]) -> SizedChain:
        for group, stage in members:
            if group.name not in self._geometries:
                self._geometries[group.name] = stage.geometry(self._evaluation.facts)
        images, frames, _ = zip(
            *(self._geometries[group.name] for group, _ in members), strict=True
        )
        chain, facts = Chain(tuple(stage for _, stage in members)), self._evaluation.facts
        return SizedChain(
            chain, facts, images[0], frames, self.target, self.threads, self._model_bytes
        )

    def _layer(self, group: Group, stage: Stage) -> Layer:
        key = group.name, stage.kernel.name, getattr(stage.kernel, "variant", None)
        if key not in self._layers:
            layer, kernel = layer_record(group, stage, self._evaluation), stage.kernel
            self._layers[key] = (
                replace(layer, algorithm=kernel.name, variant=kernel.variant)
                if isinstance(kernel, Algorithm)
                else layer
            )
        return self._layers[key]

    @contextmanager
    def _blaming(self, candidate: Candidate) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            what = (
                str(error)
                if isinstance(error, ConvoptError)
                else f"raised {type(error).__name__}: {error}"
            )
            where = f"on layer {candidate.layer.name!r} with {candidate.algorithm}"
            raise OptionError(f"cost model {self.model.name!r}, {where}, {what}") from error

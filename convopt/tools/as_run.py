"""A compiled model's decisions, with the sizes and estimates of a real run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from convopt.algorithms import Algorithm
from convopt.algorithms.catalogue import KINDS
from convopt.compiled import CompiledModel
from convopt.compiler.plugins import COST_MODELS, plugin
from convopt.compiler.pricing import Pricing
from convopt.compiler.probe import Trial, seeded
from convopt.compiler.running_order import estimate_again
from convopt.errors import ConvoptError, OptionError
from convopt.graph.decisions import CONVOPT, ElementType, Provenance
from convopt.graph.groups import Group, groups_of, with_branches
from convopt.graph.shapes import Evaluation, Samples, evaluate_further, evaluate_graph
from convopt.lowering.stages import stage_for, with_algorithm
from convopt.operators.operation import is_plain
from convopt.runtime.session import Session


def as_run(
    compiled: CompiledModel, session: Session, feeds: Mapping[str, Any], cost_model: Any = None
) -> CompiledModel:
    """Return a copy for reports, with the same decisions but estimated at the shapes of `feeds`.

    A model is often compiled for guessed shapes, which real inputs need not resemble. If convopt
    cannot evaluate the real shapes, `compiled` itself is returned.
    """
    costed, threads = compiled.provenance, session.backend.threads
    shapes = {name: np.shape(feeds[name]) for name in costed.input_shapes if name in feeds}
    shapes = costed.input_shapes | shapes
    if (shapes, threads) == (costed.input_shapes, costed.threads) and not costed.samples:
        return compiled
    model = compiled.model.clone(deep_copy=True)  # The weights are not copied.
    try:
        evaluation = evaluate_graph(model.graph, shapes)
        if costed.samples:
            evaluation = _with_lengths(model, evaluation, session, feeds)
    except ConvoptError:
        return compiled
    estimator = cost_model_of(costed, cost_model) or plugin(COST_MODELS, "latency")
    pricing = Pricing(model.graph, evaluation, costed.machine, threads, estimator)
    groups = list(with_branches(groups_of(model.graph), evaluation))
    estimate_again(groups, evaluation, pricing)
    for group in groups:
        _price_candidates(group, evaluation, pricing)
        if shapes != costed.input_shapes and group.decision.candidates:
            group.decision.reason = f"at the shapes it was compiled for, {group.decision.reason}"
    ran = replace(
        costed,
        input_shapes=shapes,
        threads=threads,
        cost_model=estimator.name,
        has_real_sample=True,
    )
    return CompiledModel(model, evaluation, ran)


def cost_model_of(provenance: Provenance, given: Any) -> Any:
    """The `given` cost model, or else the one that the file names, or None if that is unknown."""
    if given:
        return plugin(COST_MODELS, given)
    try:  # A name from a file must never be taken for the path of code to run.
        name = provenance.cost_model
        return plugin(COST_MODELS, name) if name.isidentifier() else None
    except OptionError:
        return None


def _with_lengths(
    model: ir.Model, evaluation: Evaluation, session: Session, feeds: Mapping[str, Any]
) -> Evaluation:
    """Complete the shapes with the lengths that depend on the data.

    A run of the session shows the tensors that pass between parts. A `Trial` in onnxruntime shows
    those that stay inside a handed-over part.
    """
    values = session.loaded.run(session.program.signature.checked(feeds))
    seen: Samples = {
        name: (cast(ElementType, array.dtype.name), array.shape)
        for name, array in values.items()
        if isinstance(array, np.ndarray) and is_plain(array.dtype)
    }
    trial = Trial(model, feeds)
    with seeded(model.graph):
        return evaluate_further(
            model.graph, evaluation, seen, lambda *node: {**trial.sample(*node), **seen}
        )


def _price_candidates(group: Group, evaluation: Evaluation, pricing: Pricing) -> None:
    decision = group.decision
    stage = stage_for(group, evaluation) if decision.engine == CONVOPT else None
    if stage is None or not isinstance(stage.kernel, Algorithm):
        return
    alone = replace(stage, strip_bytes=None)
    for place, verdict in enumerate(decision.candidates):
        name, convolution = verdict.algorithm, stage.kernel.convolution
        variant = decision.variant if name == decision.algorithm else verdict.variant
        kind = KINDS.get((name, variant))  # A file may list an algorithm that does not exist.
        if verdict.cost is not None and kind and not kind.refusal(convolution):
            member = group, with_algorithm(alone, name, variant)
            decision.candidates[place] = pricing.quote([member]).verdict

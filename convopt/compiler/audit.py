"""Checking decisions that were read from a file, before they steer generated code."""

from itertools import pairwise

import onnx_ir as ir

from convopt.algorithms import Algorithm
from convopt.algorithms.catalogue import ALGORITHMS, KINDS
from convopt.compiler.safety import drop_retired_variant, make_safe
from convopt.errors import OptionError
from convopt.graph.branches import branches_of
from convopt.graph.decisions import (
    CONVOPT,
    ONNXRUNTIME,
    Provenance,
    damaged,
    decision_of,
    forget_decisions,
)
from convopt.graph.groups import Group, groups_of, steps_of
from convopt.graph.shapes import (
    Evaluation,
    evaluate_graph,
    runnable_branches,
    sample_shapes,
    tolerate_refusals,
)
from convopt.lowering.patterns import pattern_of
from convopt.lowering.stages import algorithm_refusal, link_refusal, stage_for
from convopt.program.schedule import Stage


def audit(graph: ir.Graph, provenance: Provenance) -> Evaluation:
    """Check a file's decisions, replace unsafe ones, and return the graph's evaluated shapes."""
    tolerate_refusals(graph)
    try:
        evaluation = evaluate_graph(
            graph, sample_shapes(graph, provenance.input_shapes), provenance.samples
        )
    except OptionError as error:
        raise damaged("the model", str(error)) from error
    for node in evaluation.refused:
        if decision_of(node).engine != ONNXRUNTIME:
            raise damaged(f"node {node.name!r}", evaluation.foreign[node].detail)
    _audit_steps(graph, evaluation)
    return evaluation


def _audit_steps(graph: ir.Graph, evaluation: Evaluation) -> None:
    for node in graph:
        _audit_branches(node, evaluation)
    steps = steps_of(groups_of(graph))
    in_order = (node for step in steps for group in step for node in group.nodes)
    for expected, node in zip(in_order, graph, strict=True):
        if node is not expected:
            raise damaged(f"node {node.name!r}", "the nodes of its step are not together")
    for step in steps:
        members = [(group, _audited_stage(group, evaluation)) for group in step]
        for (writer, first), (reader, second) in pairwise(members):
            problem = (
                link_refusal(writer, first, reader, second)
                if first and second
                else "one has no kernel"
            )
            if problem:
                raise damaged(
                    f"node {writer.name!r}",
                    f"it cannot share a step with {reader.name!r}: {problem}",
                )


def _audit_branches(node: ir.Node, evaluation: Evaluation) -> None:
    """Check the decisions in an If's branches, and drop those of a branch that cannot run."""
    runnable = dict(runnable_branches(node, evaluation))
    for branch in branches_of(node):
        if branch in runnable and any(decision_of(inner).engine for inner in branch):
            _audit_steps(branch, runnable[branch])
        else:
            forget_decisions(branch.all_nodes())


def _audited_stage(group: Group, evaluation: Evaluation) -> Stage | None:
    decision, where = group.decision, f"node {group.name!r}"
    drop_retired_variant(group)
    engines = (ONNXRUNTIME,) if group.head in evaluation.foreign else (CONVOPT, ONNXRUNTIME)
    for key, allowed in (
        ("engine", engines),
        ("layout", ("NHWC", "NCHW", None)),
        ("algorithm", (*ALGORITHMS, None)),
        ("variant", (*(variant for name, variant in KINDS if name == decision.algorithm), None)),
    ):
        if getattr(decision, key) not in allowed:
            raise damaged(where, f"its {key} cannot be {getattr(decision, key)!r}")
    if decision.step is None:
        raise damaged(where, "it has no step")
    stage = stage_for(group, evaluation) if decision.engine == CONVOPT else None
    if len(group.nodes) > 1 and stage is None and not pattern_of(group, evaluation):
        raise damaged(where, f"{[node.name for node in group.nodes]} cannot be one layer")
    if decision.algorithm is not None:
        problem = (
            algorithm_refusal(stage, decision.algorithm) if stage else "the layer has no kernel"
        )
        if stage and isinstance(stage.kernel, Algorithm):
            kind = KINDS[decision.algorithm, decision.variant]
            problem = problem or kind.refusal(stage.kernel.convolution)
        if problem:
            raise damaged(where, f"it cannot use {decision.algorithm}: {problem}")
    if stage:
        make_safe(group, stage)
    return stage

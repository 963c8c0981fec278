"""Handing over the runs of layers that onnxruntime would be quicker with, though convopt has them.

Each change of engine costs two calls from Python and converts the maps that cross it. A run of
layers is kept where its estimated gain covers that. All figures here are rough estimates.
"""

from collections.abc import Sequence
from itertools import groupby
from math import prod
from typing import NamedTuple

import onnx_ir as ir

from convopt.compiler.call_forms import CallForm
from convopt.compiler.context import Context
from convopt.compiler.records import Layer, layer_record
from convopt.graph.decisions import CONVOPT, Cause, Handover
from convopt.graph.groups import Group, groups_of, with_branches
from convopt.graph.nodes import name_of, values_read
from convopt.graph.shapes import Evaluation
from convopt.lowering.stages import stage_for
from convopt.operators.operation import is_plain

_HANDOVER_SECONDS = 40e-6
_NUMPY_CALL_SECONDS, _NUMPY_SECONDS_A_VALUE = 15e-6, 2e-9
_ONNXRUNTIME_NODE_SECONDS = 1e-6
_ONNXRUNTIME_PEAK_SHARE = 0.85
# What may be lost so that convolutions stay where they can be inspected: the larger of the two.
_TOLERATED_SHARE, _TOLERATED_SECONDS = 0.05, 100e-6


class _Run(NamedTuple):
    groups: list[Group]
    ours: float
    theirs: float
    has_convolution: bool


def unprofitable(graph: ir.Graph, context: Context) -> dict[ir.Node, Handover]:
    """The nodes to hand over, each with the reason."""
    sides = [
        (engine, list(groups))
        for engine, groups in groupby(groups_of(graph), lambda group: group.decision.engine)
    ]
    is_mixed = len(sides) > 1
    runs = [_estimate(groups, is_mixed, context) for engine, groups in sides if engine == CONVOPT]
    losing = sorted(
        (run for run in runs if run.ours > run.theirs), key=lambda run: run.ours - run.theirs
    )
    spare = (
        max(_TOLERATED_SECONDS, _TOLERATED_SHARE * sum(run.theirs for run in runs))
        + sum(max(0, run.theirs - run.ours) for run in runs) / 2
    )
    reasons: dict[ir.Node, Handover] = {}
    for run in losing:
        if (run.has_convolution or not is_mixed) and run.ours - run.theirs <= spare:
            spare -= run.ours - run.theirs
            continue
        reason = Handover(
            Cause.SLOWER,
            f"its run of layers would take an estimated {run.ours * 1e6:.0f} us in convopt, "
            f"and {run.theirs * 1e6:.0f} us there",
        )
        reasons.update((node, reason) for group in run.groups for node in group.nodes)
    return reasons


def in_the_way(graph: ir.Graph, evaluation: Evaluation) -> dict[ir.Node, Handover]:
    """Nodes between the maker and a reader of a tensor that cannot pass through NumPy."""
    reasons: dict[ir.Node, Handover] = {}
    nodes = list(graph)
    places = {node: place for place, node in enumerate(nodes)}
    for reader in evaluation.foreign:
        for value in values_read(reader):
            maker, kind = value.producer(), evaluation.types.get(name_of(value))
            dtype = (
                ir.DataType(kind.tensor_type.elem_type).numpy()
                if kind and kind.tensor_type.elem_type
                else None
            )
            if (
                maker is not None
                and dtype is not None
                and dtype.kind != "O"
                and not is_plain(dtype)
            ):
                between = (
                    node
                    for node in nodes[places[maker] : places[reader]]
                    if node not in evaluation.foreign
                )
                detail = f"a {dtype} tensor passes by it, which cannot leave onnxruntime"
                reasons |= dict.fromkeys(between, Handover(Cause.UNSUPPORTED, detail))
    return reasons


def _estimate(groups: Sequence[Group], is_mixed: bool, context: Context) -> _Run:
    evaluation, target = context.evaluation, context.target
    running = list(with_branches(groups, evaluation))
    layers = [layer_record(group, stage_for(group, evaluation), evaluation) for group in running]
    ours = theirs = 0.0
    for group, layer in zip(running, layers, strict=True):
        seconds = layer.estimated_seconds or 0
        direct = layer.macs / (_ONNXRUNTIME_PEAK_SHARE * target.multiply_rate * context.threads)
        if layer.convolution and layer.convolution.integers and target.has_dot:
            direct /= 4
        ours += seconds + _numpy_seconds(layer, context)
        theirs += max(1.1 * seconds, direct) + _ONNXRUNTIME_NODE_SECONDS * len(group.nodes)
    if is_mixed:
        nodes = {node for group in groups for node in group.nodes}
        crossing = {
            value for node in nodes for value in values_read(node) if value.producer() not in nodes
        }
        crossing |= {
            group.result for group in groups if not nodes.issuperset(group.result.consumers())
        }
        facts = [evaluation.facts.get(name_of(value)) for value in crossing]
        moved = sum(
            prod(fact.shape) * fact.dtype.itemsize for fact in facts if fact and fact.value is None
        )
        ours += _HANDOVER_SECONDS + 2 * moved / target.shared_bandwidth
    return _Run(list(groups), ours, theirs, any(layer.convolution for layer in layers))


def _numpy_seconds(layer: Layer, context: Context) -> float:
    if context.call_forms.get(layer.name) is not CallForm.NUMPY:
        return 0
    return _NUMPY_CALL_SECONDS + _NUMPY_SECONDS_A_VALUE * prod(layer.output_shape or ())

"""Handing to onnxruntime the runs of layers that convopt supports, but would be slower on.

Each change of engine costs two calls from Python and converts the maps that cross it. A run of
layers is kept where its estimated gain covers that. All figures here are rough estimates.

A model of a few layers may lose even with no change of engine, since its layout conversions weigh
much and it has little to fuse. It gets a more detailed estimate, and is kept only if it wins by
more than that estimate's uncertainty.
"""

from collections.abc import Sequence
from itertools import groupby
from math import prod, sqrt
from typing import NamedTuple

import onnx_ir as ir

from convopt.algorithms.catalogue import ALGORITHMS
from convopt.algorithms.tiled import Tiled
from convopt.compiler.call_forms import CallForm
from convopt.compiler.context import Context
from convopt.compiler.records import Layer, layer_record
from convopt.estimate.onnxruntime_costs import LayerShapes, cycle_seconds, onnxruntime_cycles
from convopt.estimate.overheads import overhead_cycles
from convopt.estimate.work_counts import EXCHANGED_BY_ROWS
from convopt.graph.decisions import CONVOPT, Cause, Handover
from convopt.graph.groups import Group, groups_of, with_branches
from convopt.graph.nodes import is_standard, name_of, operation_of, values_read
from convopt.graph.parts import parts_of
from convopt.graph.shapes import Evaluation, is_static
from convopt.lowering.stages import stage_for
from convopt.operators.operation import is_plain

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sign")
_DATA_MOVEMENT = (
    "Gather",
    "Identity",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)
_HANDOVER_SECONDS = 40e-6
# An operator that convopt runs in NumPy is mostly a single-threaded loop in onnxruntime too.
_NUMPY_CALL_SECONDS, _NUMPY_VALUE_SECONDS, _ONNXRUNTIME_VALUE_SECONDS = 8e-6, 0.6e-9, 0.3e-9
_ONNXRUNTIME_NODE_SECONDS = 1e-6
_ONNXRUNTIME_PEAK_SHARE = 0.85
# Convolutions stay in convopt, where they can be inspected, if that loses no more than the larger
# of this share of the time and these seconds.
_TOLERATED_SHARE, _TOLERATED_SECONDS = 0.05, 100e-6
# Each node after the first fused one costs onnxruntime a pass over the map, at this many cycles for
# each value.
_UNFUSED_CYCLES_PER_VALUE = 0.3
# A transform algorithm's estimate is multiplied by this, since its cost model was fitted to layers
# with many channels.
_TRANSFORM_PENALTY = 1.3
_FEW_LAYERS = 4
# This is the relative uncertainty of one layer's estimate. The errors of several partly cancel.
_UNCERTAINTY = 0.2
# This one applies if no layer is a dense convolution, so that memory decides the time.
_MEMORY_BOUND_UNCERTAINTY = 0.9
# A call costs this much in either engine. A model that takes less is not worth handing over.
_CALL_SECONDS = 4e-6


class _Run(NamedTuple):
    """Consecutive layers, with their estimated seconds in convopt and in onnxruntime."""

    groups: list[Group]
    ours: float
    theirs: float
    has_convolution: bool = False
    uncertainty: float = 0  # the seconds by which a detailed estimate of `ours` may be too low


def slower_than_onnxruntime(graph: ir.Graph, context: Context) -> dict[ir.Node, Handover]:
    """The nodes that onnxruntime is estimated to run faster, each with the reason."""
    sides = [
        (engine, list(groups))
        for engine, groups in groupby(groups_of(graph), lambda group: group.decision.engine)
    ]
    is_mixed = len(sides) > 1
    if not is_mixed and sides and (whole := _estimate_in_detail(sides[0][1], context)):
        is_kept = whole.ours + whole.uncertainty <= whole.theirs or whole.ours < _CALL_SECONDS
        return {} if is_kept else _handed_over(whole)
    if not is_mixed and CallForm.NUMPY not in context.call_forms.values():
        return {}  # Only a change of engine or a call to NumPy can make a rough estimate lose.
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
        else:
            reasons |= _handed_over(run)
    return reasons


def _handed_over(run: _Run) -> dict[ir.Node, Handover]:
    detail = (
        f"its run of layers would take an estimated {run.ours * 1e6:.0f} us in convopt, "
        f"and {run.theirs * 1e6:.0f} us in onnxruntime"
    )
    detail += ", which is too close to be sure of a gain" * (run.ours < run.theirs)
    return {node: Handover(Cause.SLOWER, detail) for group in run.groups for node in group.nodes}


def sign_tested_spectra(graph: ir.Graph) -> dict[ir.Node, Handover]:
    """The DFT and STFT nodes whose results are compared, as they are to compute a phase.

    A real signal's Nyquist bin has no imaginary part. convopt gives zero there, and onnxruntime its
    rounding error, whose sign turns the phase by 2 pi. A vocoder then sounds different.
    """

    def is_compared(transform: ir.Node) -> bool:
        waiting = [transform]
        while waiting:
            readers = [reader for value in waiting.pop().outputs for reader in value.consumers()]
            if any(is_standard(reader, *_COMPARISONS) for reader in readers):
                return True
            waiting += {reader for reader in readers if is_standard(reader, *_DATA_MOVEMENT)}
        return False

    detail = "the signs of its results are tested, and some depend on onnxruntime's own rounding"
    transforms = (node for node in graph if is_standard(node, "STFT", "DFT"))
    return dict.fromkeys(filter(is_compared, transforms), Handover(Cause.UNSUPPORTED, detail))


def enclosed_by_onnxruntime(graph: ir.Graph, evaluation: Evaluation) -> dict[ir.Node, Handover]:
    """The nodes between the producer and a reader of a tensor whose dtype NumPy lacks.

    Such a tensor cannot leave onnxruntime, so those nodes must run there too.
    """
    reasons: dict[ir.Node, Handover] = {}
    nodes = list(graph)
    places = {node: place for place, node in enumerate(nodes)}
    for reader in evaluation.foreign:
        for value in values_read(reader):
            maker, dtype = value.producer(), evaluation.dtype_of(value)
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
                detail = f"a {dtype} tensor that cannot leave onnxruntime is live while it runs"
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
        ours += seconds
        if context.call_forms.get(layer.name) is CallForm.NUMPY:
            values = prod(layer.output_shape or ())
            ours += _NUMPY_CALL_SECONDS + _NUMPY_VALUE_SECONDS * values
            theirs += _ONNXRUNTIME_VALUE_SECONDS * values
        # convopt's fusion is assumed to make it at least 10% faster on each layer.
        known = _seconds_in_onnxruntime(group, layer, context, reordered=1 / len(layers))
        theirs += max(1.1 * seconds, direct, known or 0) + _ONNXRUNTIME_NODE_SECONDS * len(
            group.nodes
        )
    if is_mixed:
        nodes = {node for group in groups for node in group.nodes}
        crossing = {
            value for node in nodes for value in values_read(node) if value.producer() not in nodes
        }
        crossing |= {
            group.result for group in groups if not nodes.issuperset(group.result.consumers())
        }
        facts = [evaluation.facts.get(name_of(value)) for value in crossing]
        moved = sum(fact.nbytes for fact in facts if fact and fact.value is None)
        ours += _HANDOVER_SECONDS + 2 * moved / target.shared_bandwidth / context.threads
    return _Run(list(groups), ours, theirs, any(layer.convolution for layer in layers))


def _estimate_in_detail(groups: Sequence[Group], context: Context) -> _Run | None:
    """A detailed estimate of a whole model.

    None if the model has many layers, its shapes are a guess, or a layer has no cost formula.
    """
    evaluation, graph, options = context.evaluation, context.model.graph, context.options
    stated = {*(options.input_shapes or ()), *(context.feed or ())}
    if (
        len(groups) > _FEW_LAYERS
        or evaluation.foreign
        or CallForm.NUMPY in context.call_forms.values()
        or context.cost_model.name != "latency"
        or options.max_error is not None
        or not all(is_static(value) or value.name in stated for value in graph.inputs)
    ):
        return None
    layers = [layer_record(group, stage_for(group, evaluation), evaluation) for group in groups]
    theirs = [
        _seconds_in_onnxruntime(group, layer, context, reordered=1 / len(groups))
        for group, layer in zip(groups, layers, strict=True)
    ]
    if None in theirs or len(parts := parts_of(graph, graph.outputs, evaluation)) != 1:
        return None
    schedule = context.lowered(parts[0]).schedule
    try:
        inputs = [evaluation.facts[name] for name in parts[0].inputs]
        cycles = overhead_cycles(schedule, inputs, context.target)
    except MemoryError:  # It is costed at a shape that only a larger machine could run.
        return None
    cycle = cycle_seconds(context.target) / context.threads
    ours = sum(cycles.values()) * cycle
    for layer in layers:
        seconds = layer.estimated_seconds or 0
        if layer.algorithm and issubclass(ALGORITHMS[layer.algorithm].algorithm, Tiled):
            seconds *= _TRANSFORM_PENALTY
        elif not layer.macs:  # `cycles` includes its loops, so they must not count twice.
            seconds = max(0, seconds - cycles.get(layer.name, 0) * cycle)
        ours += seconds
    is_dense = any(layer.convolution and layer.convolution.groups == 1 for layer in layers)
    uncertainty = (
        (_UNCERTAINTY if is_dense else _MEMORY_BOUND_UNCERTAINTY)
        * (ours + _CALL_SECONDS)
        / sqrt(len(groups))
    )
    return _Run(list(groups), ours, sum(filter(None, theirs)), uncertainty=uncertainty)


def _seconds_in_onnxruntime(
    group: Group, layer: Layer, context: Context, reordered: float
) -> float | None:
    """A layer's estimated time in onnxruntime, or None if there is no formula for it.

    `reordered` is the share of its maps that onnxruntime converts to or from NCHWc. onnxruntime's
    threads are assumed to move as much data between cores as convopt's do.
    """
    target, threads, head = context.target, context.threads, group.head
    facts = [context.evaluation.facts.get(name_of(value)) for value in (*head.inputs, None, None)]
    x, y = facts[0], context.evaluation.facts.get(name_of(head.outputs[0]))
    is_plain_float = x and x.dtype == "float32" and x.value is None and not group.prologue
    if not (x and y and is_plain_float and layer.estimated_seconds) or head.domain:
        return None
    if target.architecture != "x86_64":
        return None
    fused = _UNFUSED_CYCLES_PER_VALUE * prod(y.shape) * len(layer.fused[1:])
    if head.op_type in ("Gemm", "MatMul") and layer.convolution:  # Its method is much like ours.
        multiplying = 0.17 * layer.macs / target.lanes + fused
        return 0.85 * layer.estimated_seconds + multiplying * cycle_seconds(target) / threads
    sizes = LayerShapes(x.shape, y.shape, facts[1].shape if facts[1] else ())
    if (cycles := onnxruntime_cycles(operation_of(head), sizes, target, reordered)) is None:
        return None
    exchanged = EXCHANGED_BY_ROWS * layer.activation_bytes * (1 - 1 / threads)
    exchanging = exchanged / target.exchange_bandwidth
    return ((cycles + fused) * cycle_seconds(target) + exchanging) / threads

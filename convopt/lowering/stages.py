"""Turning one layer of the graph into a stage: its kernel, its parameters and its epilogue."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from convopt.algorithms import Algorithm
from convopt.algorithms.catalogue import ALGORITHMS, KINDS, plainest
from convopt.graph.groups import Group
from convopt.graph.nodes import is_standard, name_of
from convopt.graph.shapes import Evaluation
from convopt.kernels.kernel import Kernel
from convopt.kernels.passthrough import Elementwise
from convopt.lowering.camera import camera_layer
from convopt.lowering.epilogues import EpilogueWriter, derived_constant, is_elementwise
from convopt.lowering.integer_layers import IntegerLayer, integer_layer
from convopt.lowering.node_kernels import (
    Computation,
    finish_of,
    kernel_of,
    with_alpha,
)
from convopt.lowering.normalisations import normalisation_from, write_normalisation
from convopt.lowering.quantised_layers import (
    conversion_layer,
    integer_kernel,
    quantised_layer,
    scaled_product,
)
from convopt.lowering.views import Pattern
from convopt.operators import Fact, Operation, Shape
from convopt.operators.operation import MAP_RANKS
from convopt.operators.quantised import BYTES
from convopt.program.layout import Layout
from convopt.program.schedule import Stage, Tensor, view_of


def stage_for(group: Group, evaluation: Evaluation, *, channels_last: bool = False) -> Stage | None:
    """The group's stage, or None if its head has no kernel or its epilogue does not fit.

    An element-wise layer is in the layout decided for it, or with `channels_last` in NHWC.
    """
    if not group.head.inputs or any(node in evaluation.foreign for node in group.nodes):
        return None
    if len(group.head.outputs) > 1 or is_standard(group.head, "If"):
        return None
    decision, memo = group.decision, evaluation.memo
    undecided = group, channels_last or decision.layout == "NHWC"
    if undecided not in memo:
        memo[undecided] = _undecided_stage(*undecided, evaluation) if group.is_closed else None
        if memo[undecided] and isinstance(memo[undecided].kernel, Algorithm):
            memo[group, False] = memo[group, True] = memo[undecided]  # Its layout is fixed.
    stage: Stage | None = memo[undecided]
    if stage is None or (decision.strip_bytes is None and decision.algorithm is None):
        return stage
    key = stage, decision.strip_bytes, decision.algorithm, decision.variant
    if key not in memo:
        kernel = with_algorithm(stage, decision.algorithm, decision.variant).kernel
        # Equal kernels become one object, so that they share its cached properties.
        kernel = memo.setdefault(kernel, kernel)
        memo[key] = replace(stage, kernel=kernel, strip_bytes=decision.strip_bytes)
    decided: Stage = memo[key]
    return decided


def facts_for(stages: Iterable[Stage], evaluation: Evaluation) -> Mapping[str, Fact]:
    """The graph's facts, and those of the constants that these stages add."""
    own = [stage.constants for stage in stages if stage.constants]
    return ChainMap(*own, evaluation.facts) if own else evaluation.facts


def _undecided_stage(group: Group, channels_last: bool, evaluation: Evaluation) -> Stage | None:
    head, output = group.head, evaluation.of(group.head.outputs[0])
    if camera := camera_layer(group, evaluation):
        return _stage(group, camera, Layout.NHWC, evaluation)
    if group.nodes == (head,) and is_standard(head, "QuantizeLinear", "DequantizeLinear"):
        layout = _elementwise_layout(len(output.shape), channels_last)
        layer = conversion_layer(head, evaluation, layout)
        return _stage(group, layer, layout, evaluation) if layer else None
    if group.prologue or output.dtype.kind in "iu":
        return quantised_stage(group, evaluation, channels_last=channels_last)
    if output.dtype != np.float32 or output.value is not None:
        return None

    if normalisation := normalisation_from(head, evaluation):
        return _normalising_stage(group, normalisation, channels_last, evaluation)

    parameters, epilogue_nodes, finish = None, group.epilogue, None
    if is_elementwise(head):
        source = _full_size_input(head, evaluation)
        layout = _elementwise_layout(len(output.shape), channels_last)
        kernel: Kernel | None = _elementwise_kernel(output.shape, layout)
        start, epilogue_nodes = source, group.nodes
    else:
        source, start = head.inputs[0], head.outputs[0]
        kernel, parameters = kernel_of(head, evaluation)
        is_map = kernel is not None and not is_standard(head, "Gemm", "MatMul")
        finish = finish_of(head, evaluation) if is_map else None
        layout = Layout(_rank(source, evaluation)) if is_map else Layout.PLAIN
    if kernel is None or source is None or start is None or kernel.in_channels == 0:
        return None

    writer = EpilogueWriter(start, view_of(layout, parameters), evaluation)
    if parameters:
        parameters, scaling = with_alpha(head, parameters)
        writer.by_channel(head, name_of(start), scaling)
    # Until `finish` runs, the result has another shape, which no tensor operand would match.
    if not all(writer.add(node) for node in epilogue_nodes) or (finish and writer.operands):
        return None
    layer = Computation(
        kernel, source, writer.epilogue, writer.operands, parameters, writer.constants
    )
    return _stage(group, layer, layout, evaluation, finish)


def _normalising_stage(
    group: Group, normalisation: Pattern, channels_last: bool, evaluation: Evaluation
) -> Stage | None:
    source, own = normalisation.inputs[0], normalisation.group.nodes
    shape = evaluation.of(source).shape
    if source is None or group.nodes[: len(own)] != own or not shape[1]:
        return None
    layout = _elementwise_layout(len(shape), channels_last)
    writer = EpilogueWriter(source, layout, evaluation)
    statistics = write_normalisation(normalisation, writer, layout, evaluation)
    if not (statistics and all(map(writer.add, group.nodes[len(own) :]))):
        return None
    kernel = _elementwise_kernel(shape, layout)
    layer = Computation(kernel, source, writer.epilogue, writer.operands, None, writer.constants)
    return replace(_stage(group, layer, layout, evaluation), statistics=statistics)


def _elementwise_kernel(shape: Shape, layout: Layout) -> Elementwise:
    return Elementwise(None if layout is Layout.PLAIN else shape[1])


def quantised_stage(
    group: Group, evaluation: Evaluation, *, channels_last: bool = False
) -> Stage | None:
    """The stage of a layer whose input is integers, or None if it has no kernel."""
    if any(node in evaluation.foreign for node in group.nodes):
        return None
    output = evaluation.of(group.result)
    if product := integer_layer(group, evaluation):
        return _integer_stage(group, product, evaluation)
    if output.value is None and (scaled := scaled_product(group, evaluation)):
        return _stage(group, *scaled, evaluation, finish_of(group.head, evaluation))
    if output.dtype not in BYTES or output.value is not None:
        return None
    layout = _elementwise_layout(len(output.shape), channels_last)
    if not (layer := quantised_layer(group, evaluation, layout)) or layer.kernel.in_channels == 0:
        return None
    if isinstance(layer.kernel, Elementwise):
        return _stage(group, layer, layout, evaluation)
    layout = Layout(_rank(layer.source, evaluation))
    return _stage(group, layer, layout, evaluation, finish_of(group.head, evaluation))


def _stage(
    group: Group,
    layer: Computation,
    layout: Layout,
    evaluation: Evaluation,
    finish: Operation | None = None,
) -> Stage:
    result = evaluation.unused_name(group.head, "unfinished") if finish else name_of(group.result)
    return Stage(
        group.name,
        layer.kernel,
        layout,
        _rank(layer.source, evaluation),
        Tensor(name_of(layer.source), layout),
        Tensor(result, layout),
        layer.epilogue,
        tuple(Tensor(name, layout) for name in layer.operands),
        layer.parameters,
        finish=finish,
        constants=layer.constants,
    )


def _rank(value: ir.Value | None, evaluation: Evaluation) -> int:
    return len(evaluation.of(value).shape)


def _elementwise_layout(rank: int, channels_last: bool) -> Layout:
    return Layout(rank) if channels_last and rank in MAP_RANKS else Layout.PLAIN


def with_algorithm(stage: Stage, name: str | None, variant: str | None = None) -> Stage:
    if name is None or not isinstance(stage.kernel, Algorithm):
        return stage
    return replace(stage, kernel=KINDS[name, variant](stage.kernel.convolution))


def algorithm_refusal(stage: Stage, name: str) -> str | None:
    if not isinstance(stage.kernel, Algorithm):
        return "the layer is not a convolution"
    if stage.layout is Layout.PLAIN:
        return (
            None
            if name == plainest(stage.kernel.convolution).name
            else "the layer is a matrix product"
        )
    return ALGORITHMS[name].refusal(stage.kernel.convolution)


def link_refusal(writer: Group, first: Stage, reader: Group, second: Stage) -> str | None:
    """Why two stages cannot be chained (pass a feature map in strips), or None if they can."""
    result = writer.result
    if second.source.name != result.name or first.result != second.source:
        return "the next layer does not read its output in this layout"
    if result.is_graph_output():
        return "its output is an output of the model"
    if first.result in second.operands or any(
        use.node not in reader.nodes for use in result.uses()
    ):
        return "its output has a second reader"
    if first.layout is Layout.PLAIN or not (
        first.kernel.writes_strips and second.kernel.reads_strips and not second.statistics
    ):
        return "one of the two layers needs a whole feature map at once"
    return None


def _integer_stage(group: Group, product: IntegerLayer, evaluation: Evaluation) -> Stage:
    source, shape = product.x.value, product.weight_values.shape
    assert source is not None
    kernel, layout = integer_kernel(group.head, product, evaluation)
    constants = dict(
        derived_constant(group.head, role, array, len(shape), evaluation)
        for role, array in product.operands.items()
    )
    layer = Computation(
        kernel, source, product.epilogue, tuple(constants), product.parameters, constants
    )
    return _stage(group, layer, layout, evaluation, finish_of(group.head, evaluation))


def _full_size_input(node: ir.Node, evaluation: Evaluation) -> ir.Value | None:
    """An input that is as large as the output, and is not known ahead."""
    shape = evaluation.of(node.outputs[0]).shape
    inputs = (value for value in node.inputs if value is not None)
    return next(
        (
            value
            for value in inputs
            if evaluation.of(value).shape == shape and evaluation.of(value).value is None
        ),
        None,
    )

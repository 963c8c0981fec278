"""Turning one layer of the graph into a stage: its kernel, its parameters and its epilogue."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from convopt.algorithms import ALGORITHMS, VARIANTS, Algorithm, plainest
from convopt.graph.groups import Group
from convopt.graph.nodes import is_standard, name_of
from convopt.graph.shapes import Evaluation
from convopt.kernels.kernel import Kernel
from convopt.kernels.passthrough import Elementwise
from convopt.schedule.epilogues import EpilogueWriter, derived_constant, is_elementwise
from convopt.schedule.integer_layers import IntegerLayer, integer_layer
from convopt.schedule.layout import Layout
from convopt.schedule.node_kernels import convolution_of, finish_of, kernel_of
from convopt.schedule.steps import Stage, Tensor


def stage_for(group: Group, evaluation: Evaluation, *, channels_last: bool = False) -> Stage | None:
    """None if the layer's head has no kernel, or its epilogue does not fit these shapes.

    An element-wise layer is in the layout decided for it, or with `channels_last` in NHWC.
    """
    head = group.head
    if head in evaluation.foreign or not head.inputs or not group.is_closed:
        return None
    output = evaluation.of(head.outputs[0])
    if group.prologue or is_standard(head, "ConvInteger", "QLinearConv"):
        layer = integer_layer(group, evaluation)
        return _integer_stage(group, layer, evaluation) if layer else None
    if output.dtype != np.float32 or output.value is not None:
        return None

    rank, parameters, epilogue_nodes, finish = len(output.shape), None, group.epilogue, None
    if is_elementwise(head):
        source = _whole_input(head, evaluation)
        channels_last = channels_last or group.decision.layout == "NHWC"
        layout = Layout(rank) if channels_last and rank in (3, 4) else Layout.PLAIN
        kernel: Kernel | None = Elementwise(None if layout is Layout.PLAIN else output.shape[1])
        start, epilogue_nodes = source, group.nodes
    else:
        source, start = head.inputs[0], head.outputs[0]
        kernel, parameters = kernel_of(head, evaluation)
        is_map = kernel is not None and not is_standard(head, "Gemm", "MatMul")
        rank, finish = (
            len(evaluation.of(source).shape),
            finish_of(head, evaluation) if is_map else None,
        )
        layout = Layout(rank) if is_map else Layout.PLAIN
    if kernel is None or source is None or start is None or kernel.in_channels == 0:
        return None

    writer = EpilogueWriter(start, layout, evaluation)
    # Before it is finished, the result is of another shape, which no operand would fit.
    if not all(writer.add(node) for node in epilogue_nodes) or (finish and writer.operands):
        return None
    result = name_of(group.result) + "\0unfinished" * bool(finish)
    tensors = Tensor(name_of(source), layout), Tensor(result, layout)
    stage = Stage(
        group.name,
        kernel,
        layout,
        rank,
        *tensors,
        writer.epilogue,
        writer.operands,
        parameters,
        finish=finish,
    )
    return _as_decided(stage, group)


def _as_decided(stage: Stage, group: Group) -> Stage:
    return with_algorithm(
        replace(stage, strip_bytes=group.decision.strip_bytes),
        group.decision.algorithm,
        group.decision.variant,
    )


def with_algorithm(stage: Stage, name: str | None, variant: str | None = None) -> Stage:
    if name is None or not isinstance(stage.kernel, Algorithm):
        return stage
    kind = VARIANTS[variant] if variant else ALGORITHMS[name]
    return replace(stage, kernel=kind(stage.kernel.convolution))


def algorithm_refusal(stage: Stage, name: str) -> str | None:
    if not isinstance(stage.kernel, Algorithm):
        return "the layer is no convolution"
    if stage.layout is Layout.PLAIN:
        return (
            None
            if name == plainest(stage.kernel.convolution).name
            else "the layer is a matrix product"
        )
    return ALGORITHMS[name].refusal(stage.kernel.convolution)


def link_refusal(writer: Group, first: Stage, reader: Group, second: Stage) -> str | None:
    """Why the map from one stage to the next has to be stored whole, if it has to."""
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
        first.kernel.writes_strips and second.kernel.reads_strips
    ):
        return "one of the two layers needs whole maps"
    return None


def _integer_stage(group: Group, layer: IntegerLayer, evaluation: Evaluation) -> Stage:
    parameters, rank = layer.parameters, layer.weight_values.ndim
    convolution = convolution_of(group.head, layer.weight_values.shape)
    kernel = plainest(replace(convolution, integers=layer.integers(parameters.weights)))
    layout, operands = Layout(rank), []
    if layer.y is not None:
        operands.append(
            Tensor(
                derived_constant(group.head, "multipliers", layer.multipliers, rank, evaluation),
                layout,
            )
        )
    tensors = Tensor(name_of(layer.x.value), layout), Tensor(name_of(group.result), layout)
    stage = Stage(
        group.name, kernel, layout, rank, *tensors, layer.epilogue, tuple(operands), parameters
    )
    return _as_decided(stage, group)


def _whole_input(node: ir.Node, evaluation: Evaluation) -> ir.Value | None:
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

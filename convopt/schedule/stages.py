"""Turning one layer of the graph into a stage: its kernel, its parameters and its epilogue."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from convopt.algorithms import ALGORITHMS, Algorithm, Convolution, plainest
from convopt.graph.groups import Group
from convopt.graph.nodes import is_standard, name_of, operation_of
from convopt.graph.shapes import Evaluation
from convopt.kernels.kernel import Kernel, Parameters
from convopt.kernels.passthrough import Elementwise
from convopt.kernels.pooling import AveragePool, GlobalAveragePool, MaxPool
from convopt.operators import Fact, Shape
from convopt.operators.arithmetic import reduced_axes
from convopt.operators.windowed import window_of
from convopt.schedule.epilogues import EpilogueWriter, derived_constant, is_elementwise
from convopt.schedule.integer_layers import IntegerLayer, integer_layer
from convopt.schedule.layout import Layout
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

    rank, parameters, epilogue_nodes = len(output.shape), None, group.epilogue
    if is_elementwise(head):
        source = _whole_input(head, evaluation)
        channels_last = channels_last or group.decision.layout == "NHWC"
        layout = Layout(rank) if channels_last and rank in (3, 4) else Layout.PLAIN
        kernel: Kernel | None = Elementwise(None if layout is Layout.PLAIN else output.shape[1])
        start, epilogue_nodes = source, group.nodes
    else:
        source, start = head.inputs[0], head.outputs[0]
        kernel, parameters = _kernel_of(head, evaluation)
        is_map = kernel is not None and not is_standard(head, "Gemm", "MatMul")
        layout = Layout(rank) if is_map else Layout.PLAIN
    if kernel is None or source is None or start is None or kernel.in_channels == 0:
        return None

    writer = EpilogueWriter(start, layout, evaluation)
    if not all(writer.add(node) for node in epilogue_nodes):
        return None
    tensors = Tensor(name_of(source), layout), Tensor(name_of(group.result), layout)
    stage = Stage(
        group.name, kernel, layout, rank, *tensors, writer.epilogue, writer.operands, parameters
    )
    return _as_decided(stage, group)


def _as_decided(stage: Stage, group: Group) -> Stage:
    return with_algorithm(
        replace(stage, strip_bytes=group.decision.strip_bytes), group.decision.algorithm
    )


def with_algorithm(stage: Stage, name: str | None) -> Stage:
    if name is None or not isinstance(stage.kernel, Algorithm):
        return stage
    return replace(stage, kernel=ALGORITHMS[name](stage.kernel.convolution))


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


def averages_pixels(node: ir.Node, facts: Mapping[str, Fact]) -> bool:
    """Whether a node is a ReduceMean that does the work of GlobalAveragePool."""
    if not is_standard(node, "ReduceMean"):
        return False
    x, *axes = (facts[name_of(value)] for value in node.inputs if value is not None)
    rank = len(x.shape)
    if (
        rank not in (3, 4)
        or x.dtype != np.float32
        or not all(x.shape[1:])
        or not all(fact.fixed for fact in axes)
    ):
        return False
    reduced = reduced_axes(
        rank, **{"axes": axes[0].value if axes else None, **operation_of(node).attributes}
    )
    return reduced == tuple(range(2, rank))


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


def convolution_of(node: ir.Node, weight_shape: Shape) -> Convolution:
    attributes = {**operation_of(node).attributes, "kernel_shape": weight_shape[2:]}
    groups = attributes.get("group", 1)
    return Convolution(weight_shape[1] * groups, weight_shape[0], groups, window_of(**attributes))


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


def pool_of(node: ir.Node, channels: int) -> Kernel | None:
    attributes = operation_of(node).attributes
    match node.op_type:
        case "MaxPool":
            return MaxPool(channels, window_of(**attributes))
        case "AveragePool":
            return AveragePool(
                channels, window_of(**attributes), bool(attributes.get("count_include_pad"))
            )
        case "GlobalAveragePool":
            return GlobalAveragePool(channels)
    return None


def _kernel_of(node: ir.Node, evaluation: Evaluation) -> tuple[Kernel | None, Parameters | None]:
    shape = evaluation.of(node.inputs[0]).shape
    if averages_pixels(node, evaluation.facts) and operation_of(node).attributes.get("keepdims", 1):
        return GlobalAveragePool(shape[1]), None
    if not is_standard(node, "Conv", "Gemm", "MatMul"):
        return pool_of(node, shape[1]) if len(shape) > 2 else None, None
    parameters = _parameters_of(node, evaluation)
    if parameters is None:
        return None, None
    if node.op_type == "Conv":
        return plainest(convolution_of(node, evaluation.of(node.inputs[1]).shape)), parameters
    outputs, inputs, *_ = parameters.weights.shape
    return plainest(Convolution(inputs, outputs)), parameters


def _parameters_of(node: ir.Node, evaluation: Evaluation) -> Parameters | None:
    attributes, rank = operation_of(node).attributes, len(evaluation.of(node.inputs[0]).shape)
    given = [evaluation.constant(value) for value in node.inputs[1:] if value is not None]
    constants = [array for array in given if array is not None]
    if len(constants) < len(given):
        return None
    weights, *bias = constants
    if node.op_type != "Conv":
        by_column = all(
            array.size in (1, array.shape[-1:][0] if array.ndim else 1) for array in bias
        )
        if (
            weights.ndim != 2
            or not weights.size
            or rank > 3
            or attributes.get("transA")
            or not by_column
        ):
            return None
        weights = weights if attributes.get("transB") else weights.T
        if (alpha := attributes.get("alpha", 1.0)) != 1:
            weights = weights * alpha
        beta = attributes.get("beta", 1.0)
        bias = [np.broadcast_to(array.ravel() * beta, len(weights)) for array in bias if beta]
    weights = weights.reshape(*weights.shape, *[1] * (4 - weights.ndim))
    return Parameters(weights, bias[0] if bias else np.zeros(len(weights), np.float32))

"""Which kernel computes a node, and with what parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np
import onnx_ir as ir

from convopt.algorithms import Convolution
from convopt.algorithms.catalogue import plainest
from convopt.algorithms.separable import is_separable
from convopt.arithmetic.contract import are_all_small_integers
from convopt.arithmetic.epilogue import Epilogue
from convopt.arithmetic.primitives import Array
from convopt.graph.nodes import is_standard, name_of, operation_of
from convopt.graph.shapes import Evaluation
from convopt.kernels.kernel import Kernel, Parameters, by_lines
from convopt.kernels.pooling import AveragePool, GlobalAveragePool, LpPool, MaxPool, Pool
from convopt.lowering.upsampling import reads_doubled_pixels
from convopt.operators import Fact, Operation, Shape
from convopt.operators.operation import MAP_RANKS
from convopt.operators.reductions import reduced_axes
from convopt.operators.transposed import (
    INTERLEAVE,
    TransposedAxis,
    phase_weights,
    phase_window,
    transposed_axes_of,
)
from convopt.operators.windowed import window_of


@dataclass(frozen=True)
class Computation:
    """What a group of nodes computes, before its tensors have a layout."""

    kernel: Kernel
    source: ir.Value
    epilogue: Epilogue
    operands: tuple[str, ...] = ()
    parameters: Parameters | None = None
    constants: dict[str, Fact] = field(default_factory=dict)  # operands not in the graph


def pool_of(operation: Operation, shape: Shape) -> Pool | GlobalAveragePool | None:
    attributes = operation.attributes
    if operation.op_type == "GlobalAveragePool":
        return GlobalAveragePool(shape[1])
    if operation.op_type not in ("MaxPool", "AveragePool", "LpPool"):
        return None
    window = window_of(**attributes, is_pool=True)
    if operation.op_type == "MaxPool":
        return MaxPool(shape[1], window)
    if operation.op_type == "LpPool":
        return LpPool(shape[1], window, attributes.get("p", 2))
    return AveragePool(shape[1], window, bool(attributes.get("count_include_pad")))


def node_pool(
    node: ir.Node, evaluation: Evaluation, operation: Operation
) -> Pool | GlobalAveragePool | None:
    """The node's pooling kernel, if any. For a quantised node, `operation` is its float form."""
    shape = evaluation.of(node.inputs[0]).shape
    is_mean = averages_pixels(node, evaluation.facts)
    return GlobalAveragePool(shape[1]) if is_mean else pool_of(operation, shape)


def kernel_of(node: ir.Node, evaluation: Evaluation) -> tuple[Kernel | None, Parameters | None]:
    if is_standard(node, "ConvTranspose"):
        return plainest(phase_convolution(node, evaluation)), _phase_parameters(node, evaluation)
    if not is_standard(node, "Conv", "Gemm", "MatMul"):
        return node_pool(node, evaluation, operation_of(node)), None
    parameters = _parameters_of(node, evaluation)
    if parameters is None:
        return None, None
    if node.op_type == "Conv":
        convolution = convolution_of(node, evaluation.of(node.inputs[1]).shape)
        if is_separable(convolution, parameters.weights):
            convolution = replace(convolution, is_separable=True)
        if reads_doubled_pixels(node, convolution.window):
            convolution = replace(convolution, reads_doubled_pixels=True)
        return plainest(convolution), parameters
    outputs, inputs, *_ = parameters.weights.shape
    return plainest(Convolution(inputs, outputs)), parameters


def finish_of(node: ir.Node, evaluation: Evaluation) -> Operation | None:
    """The operation that must follow the node's kernel to give the node's result, if any."""
    attributes = operation_of(node).attributes
    if node.op_type == "ConvTranspose":
        return Operation(
            INTERLEAVE,
            1,
            {"groups": attributes.get("group", 1), "spreads": _transposed_axes(node, evaluation)},
        )
    return None if attributes.get("keepdims", 1) else Operation("Flatten", 1)


def _transposed_axes(node: ir.Node, evaluation: Evaluation) -> list[TransposedAxis]:
    return transposed_axes_of(
        **{**operation_of(node).attributes, "kernel_shape": evaluation.of(node.inputs[1]).shape[2:]}
    )


def phase_convolution(node: ir.Node, evaluation: Evaluation) -> Convolution:
    """The convolution that computes every phase of a ConvTranspose's output."""
    inputs, outputs, *_ = evaluation.of(node.inputs[1]).shape
    groups, axes = operation_of(node).attributes.get("group", 1), _transposed_axes(node, evaluation)
    phases = prod(each.axis.stride for each in axes)
    return Convolution(
        inputs,
        groups * phases * outputs,
        groups,
        phase_window(axes),
        phases=phases,
        has_gaps=any(each.has_gaps for each in axes),
    )


def in_phases(
    node: ir.Node, weights: Array, by_channel: Array, evaluation: Evaluation
) -> Parameters:
    """Rearrange a ConvTranspose's weights and per-channel values for `phase_convolution`."""
    groups = operation_of(node).attributes.get("group", 1)
    return Parameters(
        *phase_weights(weights, by_channel, groups, _transposed_axes(node, evaluation))
    )


def _phase_parameters(node: ir.Node, evaluation: Evaluation) -> Parameters:
    weights, bias = (evaluation.constant(value) for value in (*node.inputs, None)[1:3])
    assert weights is not None
    channels = evaluation.of(node.outputs[0]).shape[1]
    bias = np.zeros(channels, np.float32) if bias is None else bias
    return in_phases(node, weights, bias, evaluation)


def _parameters_of(node: ir.Node, evaluation: Evaluation) -> Parameters | None:
    attributes = operation_of(node).attributes
    given = [evaluation.constant(value) for value in node.inputs[1:] if value is not None]
    constants = [array for array in given if array is not None]
    if len(constants) < len(given):
        return None
    weights, *bias = constants
    if node.op_type != "Conv":
        by_column = all(
            array.size in (1, array.shape[-1:][0] if array.ndim else 1) for array in bias
        )
        if weights.ndim != 2 or not weights.size or attributes.get("transA") or not by_column:
            return None
        weights = weights if attributes.get("transB") else weights.T
        beta = attributes.get("beta", 1.0)
        bias = [np.broadcast_to(array.ravel() * beta, len(weights)) for array in bias if beta]
    return Parameters(by_lines(weights), bias[0] if bias else np.zeros(len(weights), np.float32))


def with_alpha(node: ir.Node, parameters: Parameters) -> tuple[Parameters, dict[str, Array]]:
    """A Gemm's parameters once its alpha is applied, and the operators that must follow, if any.

    Weights that are small integers stay unscaled, so that sums over integer inputs stay exact.
    """
    alpha, weights = operation_of(node).attributes.get("alpha", 1.0), parameters.weights
    if alpha == 1:
        return parameters, {}
    if not are_all_small_integers(weights):
        return Parameters(weights * alpha, parameters.bias), {}
    unbiased = Parameters(weights, np.zeros_like(parameters.bias))
    return unbiased, {"Mul": np.array([alpha]), "Add": parameters.bias}


def convolution_of(node: ir.Node, weight_shape: Shape) -> Convolution:
    attributes = {**operation_of(node).attributes, "kernel_shape": weight_shape[2:]}
    groups = attributes.get("group", 1)
    return Convolution(weight_shape[1] * groups, weight_shape[0], groups, window_of(**attributes))


def averages_pixels(node: ir.Node, facts: Mapping[str, Fact]) -> bool:
    """Whether a node is a ReduceMean that does the work of GlobalAveragePool."""
    if not is_standard(node, "ReduceMean"):
        return False
    x, *axes = (facts[name_of(value)] for value in node.inputs if value is not None)
    rank = len(x.shape)
    if (
        rank not in MAP_RANKS
        or x.dtype != np.float32
        or not all(x.shape[1:])
        or not all(fact.fixed for fact in axes)
    ):
        return False
    reduced = reduced_axes(
        rank, **{"axes": axes[0].value if axes else None, **operation_of(node).attributes}
    )
    return reduced == tuple(range(2, rank))

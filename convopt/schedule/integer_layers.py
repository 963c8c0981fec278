"""Reading ConvInteger, QLinearConv and DequantizeLinear-Conv-QuantizeLinear as one kind of layer.

    sums = bias + (x - x_zero) * (weights - weight_zero)                          exact, in int32
    y    = clamp(round(float32(sums) * float32(x_scale * weight_scale / y_scale)) + y_zero)

with ties rounded to even. Those are the bits that onnxruntime's QLinearConv gives.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from convopt.algorithms.algorithm import Integers
from convopt.arithmetic.epilogue import Epilogue, Instruction, Operand, Result
from convopt.arithmetic.primitives import Array
from convopt.graph.groups import Group
from convopt.graph.nodes import is_standard, name_of, operation_of
from convopt.graph.shapes import Evaluation
from convopt.kernels.encoding import Encoding
from convopt.kernels.kernel import Parameters
from convopt.operators.quantised import BYTES


class Quantised(NamedTuple):
    """A tensor, with the constants that give its integers their meaning."""

    value: ir.Value | None
    scale: Array
    zero: Array


@dataclass(frozen=True, eq=False)
class IntegerLayer:
    x: Quantised
    weights: Quantised
    weight_values: Array
    bias: Array | None = None
    y: Quantised | None = None  # without it, the result is the int32 sums
    limits: tuple[int, int] | None = None  # narrower than y's type, from a Relu or a Clip

    @property
    def parameters(self) -> Parameters:
        zeros = self.weights.zero.reshape(-1, *[1] * (self.weight_values.ndim - 1))
        weights = self.weight_values.astype(np.int32) - zeros
        bias = np.zeros(len(weights), np.int32) if self.bias is None else self.bias
        return Parameters(weights.reshape(*weights.shape, *[1] * (4 - weights.ndim)), bias)

    def integers(self, weights: Array) -> Integers:
        encoding = Encoding(self.x.zero.dtype.name, int(self.x.zero.item()))
        has_byte_weights = bool(weights.min() >= -128 and weights.max() <= 127)
        return Integers(
            encoding,
            has_byte_weights,
            int(self.bounds(weights).max()),
            float(weights.any((2, 3)).mean()),
        )

    def bounds(self, weights: Array) -> Array:
        """By channel. A sum is largest with each input at the end that its weight favours."""
        limits, zero = np.iinfo(self.x.zero.dtype), int(self.x.zero.item())
        rows = weights.reshape(len(weights), -1)
        up, down = np.maximum(rows, 0).sum(1, np.int64), np.maximum(-rows, 0).sum(1, np.int64)
        above, below = limits.max - zero, zero - limits.min
        return np.asarray(np.maximum(up * above + down * below, up * below + down * above))

    @property
    def multipliers(self) -> Array:
        assert self.y is not None
        return np.asarray(
            self.x.scale.ravel() * self.weights.scale.ravel() / self.y.scale.ravel(), np.float32
        )

    @property
    def epilogue(self) -> Epilogue:
        """Its one operand, if it has one, is the multipliers."""
        if self.y is None:
            return Epilogue(dtype="int32")
        limits = np.iinfo(self.y.zero.dtype)
        low, high = self.limits or (limits.min, limits.max)
        multipliers = Operand(0, per_pixel=False, per_channel=self.multipliers.size > 1)
        arguments = Result(0), multipliers, float(self.y.zero.item()), float(low), float(high)
        return Epilogue((Instruction("Requantize", arguments),), (multipliers,), limits.dtype.name)


def integer_layer(group: Group, evaluation: Evaluation) -> IntegerLayer | None:
    """None unless the group's nodes are exactly one of the three forms."""
    head = group.head
    if group.prologue:
        return _from_qdq(group, evaluation) if is_standard(head, "Conv") else None
    if group.epilogue or not is_standard(head, "ConvInteger", "QLinearConv"):
        return None
    x, others = head.inputs[0], [*head.inputs[1:], *[None] * 8][:8]
    if head.op_type == "ConvInteger":
        others = [None, others[1], others[0], None, others[2], None, None, None]
    x_scale, x_zero, weights, weight_scale, weight_zero, y_scale, y_zero, bias = others
    return IntegerLayer(
        _quantised([x, x_scale, x_zero], evaluation),
        _quantised([weights, weight_scale, weight_zero], evaluation),
        np.asarray(evaluation.constant(weights)),
        evaluation.constant(bias),
        _quantised([head.outputs[0], y_scale, y_zero], evaluation) if y_scale else None,
    )


def _quantised(values: Sequence[ir.Value | None], evaluation: Evaluation) -> Quantised:
    value, scale, zero = (*values, None)[:3]
    return Quantised(
        value,
        np.ones((), np.float32) if scale is None else np.asarray(evaluation.constant(scale)),
        np.zeros((), evaluation.of(value).dtype)
        if zero is None
        else np.asarray(evaluation.constant(zero)),
    )


def _from_qdq(group: Group, evaluation: Evaluation) -> IntegerLayer | None:
    *clamps, last = group.epilogue or (group.head,)
    sources = [value.producer() for value in group.head.inputs if value is not None]
    dequantisers = [
        node for node in sources if node is not None and is_standard(node, "DequantizeLinear")
    ]
    if (
        len(dequantisers) < len(sources)
        or dequantisers[0] not in group.prologue
        or not is_standard(last, "QuantizeLinear")
    ):
        return None
    constants = [value for node in (*dequantisers, *clamps, last) for value in node.inputs[1:]]
    constants += [node.inputs[0] for node in dequantisers[1:]]
    if any(node in evaluation.foreign for node in (*dequantisers, *group.nodes)) or any(
        evaluation.constant(value) is None for value in constants if value is not None
    ):
        return None

    x, weights, *bias = (_quantised(node.inputs, evaluation) for node in dequantisers)
    y = _quantised([last.outputs[0], *last.inputs[1:]], evaluation)
    weight_values = np.asarray(evaluation.constant(weights.value))
    axis = operation_of(dequantisers[1]).attributes.get("axis", 1) % weight_values.ndim
    if (
        any(tensor.zero.dtype not in BYTES for tensor in (x, weights, y))
        or max(x.scale.size, y.scale.size) > 1
        or (weights.scale.size > 1 and axis != 0)
        or not (y.scale > 0).all()
    ):
        return None
    layer = IntegerLayer(x, weights, weight_values, y=y)
    for tensor in bias:
        in_sum_units = np.allclose(
            tensor.scale.ravel(), x.scale.ravel() * weights.scale.ravel(), 1e-6, 0
        )
        if tensor.zero.dtype != np.int32 or tensor.zero.any() or not in_sum_units:
            return None
        layer = replace(layer, bias=evaluation.constant(tensor.value))

    # The graph's own sums are floats, which cannot wrap. A nearly dead channel has a huge bias.
    weights_less_zero, offsets = layer.parameters.weights, layer.parameters.bias
    if (np.abs(offsets, dtype=np.int64) + layer.bounds(weights_less_zero)).max() >= 2**31:
        return None

    # Quantising keeps order, so a clamp before it is a clamp after it.
    ends, value = np.array([-np.inf, np.inf], np.float32), group.head.outputs[0]
    for node in clamps:
        if not is_standard(node, "Relu", "Clip") or node.inputs[0] is not value:
            return None
        bounds = map(evaluation.constant, node.inputs[1:])
        (ends,), value = operation_of(node).run([ends, *bounds]), node.outputs[0]
    low, high = operation_of(last).run([ends.ravel(), y.scale, y.zero])[0].tolist()
    return replace(layer, limits=(low, high)) if name_of(last.inputs[0]) == value.name else None

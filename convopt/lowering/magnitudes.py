"""Upper bounds on the absolute values in tensors, which hold for every input of the model.

The bounds are loose. They serve only to tell a tensor that can reach 1e30 from one that cannot.
"""

from functools import cached_property
from math import inf, prod

import numpy as np
import onnx_ir as ir

from convopt.arithmetic.primitives import Array
from convopt.graph.nodes import PRODUCTS, REARRANGING, SQUASHING, constant_of, is_standard, name_of
from convopt.graph.shapes import Evaluation
from convopt.lowering.normalisations import layer_norm_from

NORMALISATIONS = ("GroupNormalization", "InstanceNormalization", "LayerNormalization")
_WITHIN_ONE = (*SQUASHING, "Cos", "Erf", "HardSigmoid", "Sin", "Softsign", "Tanh")
# No value that these give is larger than the largest of their first input.
_NEVER_GROWING = (
    *REARRANGING,
    *("Abs", "Cast", "Expand", "Gather", "Neg", "Relu", "Slice", "Split", "Tile"),
    *("AveragePool", "GlobalAveragePool", "MaxPool", "ReduceMax", "ReduceMean"),
)
# One of n values is under sqrt(n) deviations from their mean. This allows for 1e10 values.
_MOST_DEVIATIONS = 1e5
_MAGNITUDE = "convopt.magnitude"


class Magnitudes:
    def __init__(self, graph: ir.Graph, evaluation: Evaluation) -> None:
        self._graph, self._evaluation = graph, evaluation

    def known(self, value: ir.Value | None) -> Array | None:
        """A constant, or a value that follows from shapes, such as attention's scale."""
        fact = self._evaluation.facts.get(name_of(value))
        array = fact.value if fact else constant_of(value)
        return None if array is None or array.dtype.kind in "cOSU" else array

    def of(self, value: ir.Value | None) -> float:
        """The bound, which is infinite if none is known."""
        if value is None or self.known(value) is not None:
            return self._bound(value, {})
        return self._bound(value, self._computed)

    @cached_property
    def _computed(self) -> dict[ir.Value, float]:
        bounds: dict[ir.Value, float] = {}
        for node in self._graph.all_nodes():
            operands = [self._bound(x, bounds) for x in node.inputs]
            for output in node.outputs[: None if is_standard(node, "Split") else 1]:
                bounds.setdefault(output, self._result(node, operands))
            if (
                is_standard(node, "ReduceMean")
                and node not in self._evaluation.foreign
                and name_of(node.outputs[0]) in self._evaluation.facts
                and (norm := layer_norm_from(node, self._evaluation))
            ):
                affine = (self._bound(x, bounds) for x in norm.inputs[1:])
                bounds[norm.group.result] = _normalised(*affine)
        return bounds

    def _bound(self, value: ir.Value | None, computed: dict[ir.Value, float]) -> float:
        if value is None:
            return 0
        if (array := self.known(value)) is not None:
            # Reading all weights takes a while, so the result is kept for other input shapes.
            kept = {} if value.const_value is None else value.const_value.meta
            if _MAGNITUDE not in kept:
                kept[_MAGNITUDE] = _largest(array)
            return float(kept[_MAGNITUDE])
        dtype = self._evaluation.dtype_of(value)
        if dtype is not None and dtype.kind in "biu":
            return 256.0**dtype.itemsize
        return computed.get(value, inf)

    def _result(self, node: ir.Node, operands: list[float]) -> float:
        if is_standard(node, *_WITHIN_ONE):
            return 1
        if is_standard(node, *_NEVER_GROWING):
            return operands[0]
        if is_standard(node, "Add", "Sub", "Sum", "Concat", "Max", "Min", "Where"):
            return sum(operands)
        if is_standard(node, "Mul") and all(operands):
            return prod(operands)
        if is_standard(node, "Clip") and len(operands) == 3 and all(node.inputs):
            return max(operands[1:])
        if is_standard(node, *NORMALISATIONS):
            return _normalised(*operands[1:])
        if is_standard(node, "Div", *PRODUCTS):
            constant = self.known(node.inputs[1])
            if constant is None or not operands[1]:
                return inf
            if node.op_type == "Div":
                smallest = float(np.abs(constant).min())
                return operands[0] / smallest if smallest else inf
            alpha, beta = (abs(node.attributes.get_float(name, 1)) for name in ("alpha", "beta"))
            return alpha * operands[0] * operands[1] * constant.size + beta * sum(operands[2:])
        return inf


def _normalised(gain: float = 1, offset: float = 0) -> float:
    return _MOST_DEVIATIONS * gain + offset


@np.errstate(invalid="ignore")
def _largest(array: Array) -> float:
    """The largest absolute value, found without a copy of the array. A NaN counts as infinite."""
    largest = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    return largest if largest < inf else inf

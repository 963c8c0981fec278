"""Whether a model may run with denormals flushed to zero, which some CPUs need for their speed.

Flushing changes a value by under 1.2e-38. A function whose slope has no bound near zero, such as a
logarithm, a quotient or a ranking, can turn that into a large error or a NaN. So can a product with
a factor that may be huge. A model with either, or with an operator that convopt lacks, keeps its
denormals, unless a guard (a constant such as an added epsilon) keeps the operand away from zero.
"""

from collections.abc import Sequence
from itertools import permutations

import numpy as np
import onnx_ir as ir

from convopt.arithmetic.comparison import SMALLEST_NORMAL
from convopt.arithmetic.primitives import Array
from convopt.graph.nodes import PRODUCTS, is_standard
from convopt.graph.shapes import Evaluation
from convopt.lowering.magnitudes import Magnitudes
from convopt.operators import OPERATORS

_SMALLEST_GUARD = 1e-12  # the smallest epsilon in common use
_HUGE = 1e6  # A denormal stays under 1e-7 even after five such factors.
_STEEP = ("Ceil", "Floor", "Log", "Reciprocal", "ReduceLogSum", "ReduceProd", "Sign", "Sqrt")
_RANKINGS = ("ArgMax", "ArgMin", "TopK")
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_GAINS = ("alpha", "beta", "gamma", "scale")  # the attributes that operators multiply by
# For each operator that multiplies its inputs together, the positions of those inputs.
_FACTORS = {
    **dict.fromkeys((*PRODUCTS, "Mul", "PRelu"), slice(2)),
    **{f"{kind}Normalization": slice(2) for kind in ("Batch", "Group", "Instance", "Layer")},
    **dict.fromkeys(("Attention", "GRU", "LSTM", "STFT"), slice(3)),
    "Einsum": slice(None),
}


def needs_denormals(graph: ir.Graph, evaluation: Evaluation) -> bool:
    """Whether any node, in convopt or in onnxruntime, could magnify the loss of a denormal."""
    if needs_denormals not in evaluation.memo:
        slopes = _Slopes(graph, evaluation)
        operands = (x for node in graph.all_nodes() for x in slopes.steep_operands(node) if x)
        evaluation.memo[needs_denormals] = any(map(slopes.may_be_tiny, operands))
    return bool(evaluation.memo[needs_denormals])


class _Slopes:
    """Finds the operands for which a small change could become a large one."""

    def __init__(self, graph: ir.Graph, evaluation: Evaluation) -> None:
        self._evaluation, self._magnitudes = evaluation, Magnitudes(graph, evaluation)
        self._known = self._magnitudes.known

    def steep_operands(self, node: ir.Node) -> Sequence[ir.Value | None]:
        """The inputs for which the node's slope near zero has no bound, or a huge one."""
        inputs = node.inputs
        if not (node.op_type in OPERATORS and is_standard(node, node.op_type)):
            return inputs  # Its slope is unknown.
        if any(map(_is_extreme_gain, node.attributes.data.values())):
            return inputs
        if is_standard(node, "Pow"):
            if (exponent := self._known(inputs[1])) is None:
                return inputs
            return inputs[:1] if (exponent < 1).any() else ()
        if is_standard(node, *_COMPARISONS):
            return [x for x, other in permutations(inputs) if not self._is_far_from_zero(other)]
        if is_standard(node, "Div") and inputs[1] and self.may_be_tiny(inputs[1], 1 / _HUGE):
            return inputs
        if is_standard(node, "Mod", "NonMaxSuppression", "QuantizeLinear"):
            return inputs[1:2]
        is_steep = (
            is_standard(node, *_STEEP, *_RANKINGS)
            or (is_standard(node, "Cast") and node.attributes.get_int("to") == ir.DataType.BOOL)
            or (is_standard(node, "CastLike") and self._evaluation.dtype_of(inputs[1]) == "bool")
            or (
                is_standard(node, "MaxPool") and len(node.outputs) > 1
            )  # Its indices are a ranking.
            or node.attributes.get_float("epsilon", 1) < np.float32(_SMALLEST_GUARD)
            or (is_standard(node, "BatchNormalization") and self._has_huge_variance(node))
        )
        if is_steep:
            return inputs[:1]
        factors = filter(None, inputs[_FACTORS.get(node.op_type, slice(0))])
        return [x for x, other in permutations(factors, 2) if self._magnifies(node, x, other)]

    def may_be_tiny(self, value: ir.Value, limit: float = _SMALLEST_GUARD) -> bool:
        """Whether neither its type nor a constant of at least `limit` keeps it away from zero."""
        if (dtype := self._evaluation.dtype_of(value)) is not None and dtype.kind in "biu":
            return False
        if (known := self._known(value)) is not None:
            return _has_nonzero_under(known, limit)
        node = value.producer()
        if node and is_standard(node, "Sqrt") and node.inputs[0]:
            return self.may_be_tiny(node.inputs[0])  # The root of any guard is at least 1 / _HUGE.
        if node and is_standard(node, "Expand", "Cast") and node.inputs[0]:
            return self.may_be_tiny(node.inputs[0], limit)
        if node and is_standard(node, "Add", "Sub"):
            return not any(self._is_far_from_zero(each, limit) for each in node.inputs)
        if node and is_standard(node, "Max", "Clip"):
            floors = node.inputs[1:2] if node.op_type == "Clip" else node.inputs
            return not any(self._is_guard(each, limit) for each in floors)
        return True

    def _magnifies(self, node: ir.Node, x: ir.Value, other: ir.Value) -> bool:
        """Whether flushing could change the factor `x`, and the `other` factor may be huge."""
        if x is other and node.op_type == "Mul":
            return False  # A square multiplies a denormal only by itself.
        # A constant is tested first, since a test of a computed value reads the whole graph.
        if (constant := self._known(x)) is None:
            is_constant = self._known(other) is not None  # If huge, it is so in every run.
            return self._may_be_huge(other) and (is_constant or not self._is_coarse(x))
        if node.op_type in ("BatchNormalization", "Mul", "PRelu"):
            return _has_nonzero_under(constant, SMALLEST_NORMAL) and self._may_be_huge(other)
        return self._are_all_tiny(x) and self._may_be_huge(other)

    def _are_all_tiny(self, weights: ir.Value) -> bool:
        """Whether a denormal is more than a rounding error of a layer's largest weight.

        Other layers are flushed: trained ones often hold a few denormals, which slow them greatly.
        """
        return 0 < self._magnitudes.largest(weights) < float(SMALLEST_NORMAL) * 2**24

    def _has_huge_variance(self, norm: ir.Node) -> bool:
        """If so, the scale divided by the deviation may be a denormal."""
        return not self._magnitudes.largest(norm.inputs[4]) <= _HUGE**2

    def _may_be_huge(self, value: ir.Value) -> bool:
        return not self._magnitudes.largest(value) <= _HUGE  # It is NaN for zero times infinity.

    def _is_coarse(self, value: ir.Value) -> bool:
        """Whether its rounding error is far larger than what flushing can change."""
        return self._magnitudes.term(value) >= _SMALLEST_GUARD

    def _is_guard(self, value: ir.Value | None, limit: float) -> bool:
        array = self._known(value)
        return array is not None and bool((array >= np.float32(limit)).all())

    def _is_far_from_zero(self, value: ir.Value | None, limit: float = _SMALLEST_GUARD) -> bool:
        array = self._known(value)
        return array is not None and bool((np.abs(array) >= np.float32(limit)).all())


def _has_nonzero_under(array: Array, limit: float) -> bool:
    return bool(((array != 0) & (np.abs(array) < np.float32(limit))).any())


def _is_extreme_gain(attribute: ir.Attr) -> bool:
    is_gain = attribute.name in _GAINS and attribute.type == ir.AttributeType.FLOAT
    return is_gain and attribute.value != 0 and not _SMALLEST_GUARD < abs(attribute.value) <= _HUGE

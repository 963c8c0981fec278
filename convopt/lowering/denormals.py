"""Whether a model may run with denormals flushed to zero, which some CPUs need for their speed.

Flushing changes a value by under 1.2e-38. A function whose slope has no bound near zero, such as a
logarithm, a quotient or a ranking, can turn that into a large error or a NaN. So a model with one,
or with an operator that convopt lacks, keeps its denormals, unless a guard (a constant such as an
added epsilon) keeps the operand away from zero.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from convopt.graph.nodes import constant_of, is_standard, name_of
from convopt.graph.shapes import Evaluation
from convopt.operators import OPERATORS

# The square root of a denormal, under 1.1e-19, is about a rounding error of this.
_SMALLEST_GUARD = 1e-12
_STEEP = ("Ceil", "Floor", "Log", "Reciprocal", "ReduceLogSum", "Sign")
_RANKINGS = ("ArgMax", "ArgMin", "TopK")
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def needs_denormals(graph: ir.Graph, evaluation: Evaluation) -> bool:
    """Whether any node, in convopt or in onnxruntime, could magnify the loss of a denormal."""
    if needs_denormals not in evaluation.memo:
        operands = (x for node in graph.all_nodes() for x in _steep_operands(node, evaluation) if x)
        evaluation.memo[needs_denormals] = any(_may_be_denormal(x, evaluation) for x in operands)
    return bool(evaluation.memo[needs_denormals])


def _steep_operands(node: ir.Node, evaluation: Evaluation) -> Sequence[ir.Value | None]:
    """The inputs with respect to which the node's slope near zero has no bound, or a huge one."""
    inputs = node.inputs
    if not (node.op_type in OPERATORS and is_standard(node, node.op_type)):  # Its slope is unknown.
        return inputs
    if is_standard(node, "Pow"):
        exponent = _known(inputs[1], evaluation)
        return inputs[:1] if exponent is None or (exponent < 1).any() else ()
    if is_standard(node, *_COMPARISONS):
        pairs = inputs, inputs[::-1]
        return [x for x, other in pairs if not _is_far_from_zero(other, evaluation)]
    if is_standard(node, "Mul"):
        return [x for x, other in (inputs, inputs[::-1]) if _is_huge(other, evaluation)]
    if is_standard(node, "Div", "Mod", "NonMaxSuppression"):
        return inputs[1:2]
    is_steep = (
        is_standard(node, *_STEEP, *_RANKINGS)
        or (is_standard(node, "Cast") and node.attributes.get_int("to") == ir.DataType.BOOL)
        or (is_standard(node, "MaxPool") and len(node.outputs) > 1)  # Its indices are a ranking.
        or node.attributes.get_float("epsilon", 1) < np.float32(_SMALLEST_GUARD)
    )
    return inputs[:1] if is_steep else ()


def _may_be_denormal(value: ir.Value, evaluation: Evaluation) -> bool:
    if (dtype := evaluation.dtype_of(value)) is not None and dtype.kind in "biu":
        return False
    if (known := _known(value, evaluation)) is not None:
        return bool(((known != 0) & (np.abs(known) < np.float32(_SMALLEST_GUARD))).any())
    node = value.producer()
    if node and is_standard(node, "Sqrt", "Expand", "Cast") and node.inputs[0]:
        return _may_be_denormal(node.inputs[0], evaluation)
    if node and is_standard(node, "Add", "Sub"):
        return not any(_is_far_from_zero(each, evaluation) for each in node.inputs)
    if node and is_standard(node, "Max", "Clip"):
        floors = node.inputs[1:2] if node.op_type == "Clip" else node.inputs
        return not any(_is_guard(each, evaluation) for each in floors)
    return True


def _is_guard(value: ir.Value | None, evaluation: Evaluation) -> bool:
    array = _known(value, evaluation)
    return array is not None and bool((array >= np.float32(_SMALLEST_GUARD)).all())


def _is_far_from_zero(value: ir.Value | None, evaluation: Evaluation) -> bool:
    array = _known(value, evaluation)
    return array is not None and bool((np.abs(array) >= np.float32(_SMALLEST_GUARD)).all())


def _is_huge(value: ir.Value | None, evaluation: Evaluation) -> bool:
    array = _known(value, evaluation)
    return array is not None and bool((np.abs(array) > np.float32(1 / _SMALLEST_GUARD)).any())


def _known(value: ir.Value | None, evaluation: Evaluation) -> np.ndarray | None:
    """A constant, or a value that follows from shapes, such as attention's scale."""
    fact = evaluation.facts.get(name_of(value))
    array = fact.value if fact else constant_of(value)
    return None if array is None or array.dtype.kind in "OSU" else array

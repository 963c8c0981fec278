"""The orders of magnitude of tensors, as far as the model fixes them whatever its inputs are."""

from functools import cached_property
from math import inf
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from convopt.arithmetic.primitives import Array
from convopt.graph.nodes import PRODUCTS, REARRANGING, SQUASHING, constant_of, is_standard, name_of
from convopt.graph.shapes import Evaluation

# These move, average or rectify the values of their first input.
_KEEPING_SIZE = (
    *REARRANGING,
    *("Abs", "AveragePool", "Cast", "Expand", "Gather", "GlobalAveragePool", "Neg"),
    *("ReduceMean", "Relu", "Resize", "Slice", "Split", "Tile"),
)
_MOST_SEARCHED = 2**16  # A larger constant, such as an embedding table, is taken to hold a zero.
_LARGEST = "convopt.largest"


class Magnitude(NamedTuple):
    # Each value is computed from a term of at least this size, and so has that term's rounding
    # error. In x + 3, the term is 3, even where the sum is zero.
    term: float = 0
    largest: float = inf  # the largest absolute value


class Magnitudes:
    def __init__(self, graph: ir.Graph, evaluation: Evaluation) -> None:
        self._graph, self._evaluation = graph, evaluation

    def known(self, value: ir.Value | None) -> Array | None:
        """A constant, or a value that follows from shapes, such as attention's scale."""
        fact = self._evaluation.facts.get(name_of(value))
        array = fact.value if fact else constant_of(value)
        return None if array is None or array.dtype.kind in "cOSU" else array

    def largest(self, value: ir.Value | None) -> float:
        if value is None or (array := self.known(value)) is None:
            return self._of(value, self._computed).largest
        # Reading all the weights takes a while, so the result is kept for other input shapes.
        kept = {} if value.const_value is None else value.const_value.meta
        if _LARGEST not in kept:
            kept[_LARGEST] = _largest(array)
        return float(kept[_LARGEST])

    def term(self, value: ir.Value) -> float:
        return self._of(value, self._computed).term

    @cached_property
    def _computed(self) -> dict[ir.Value, Magnitude]:
        computed: dict[ir.Value, Magnitude] = {}
        for node in self._graph.all_nodes():
            computed |= dict.fromkeys(node.outputs, self._result(node, computed))
        return computed

    def _of(self, value: ir.Value | None, computed: dict[ir.Value, Magnitude]) -> Magnitude:
        if value is None:
            return Magnitude(0, 0)
        dtype = self._evaluation.dtype_of(value)
        if dtype is not None and dtype.kind in "biu":
            return Magnitude(1, 1)  # Integers that become factors are masks and counts.
        if (array := self.known(value)) is not None and array.size:
            smallest = float(np.abs(array).min()) if array.size <= _MOST_SEARCHED else 0
            return Magnitude(smallest, self.largest(value))
        return computed.get(value, Magnitude())

    def _result(self, node: ir.Node, computed: dict[ir.Value, Magnitude]) -> Magnitude:
        def operands(start: int = 0, stop: int | None = None) -> list[Magnitude]:
            return [self._of(x, computed) for x in node.inputs[start:stop]]

        if is_standard(node, *_KEEPING_SIZE):
            return operands(stop=1)[0]
        if is_standard(node, *SQUASHING):
            return Magnitude(1, 1)  # Their error is measured against 1, however small they are.
        if is_standard(node, "Softplus"):
            return Magnitude(1, inf)
        if is_standard(node, "HardSigmoid"):
            return Magnitude(abs(node.attributes.get_float("beta", 0.5)), 1)
        if is_standard(node, "Cos", "Erf", "Sin", "Softsign", "Tanh"):
            return Magnitude(min(1, operands()[0].term), 1)
        if is_standard(node, *PRODUCTS):
            bias = max((each.term for each in operands(2)), default=0)
            return Magnitude(bias * abs(node.attributes.get_float("beta", 1)))
        if is_standard(node, "Add", "Sub", "Sum"):
            terms, sizes = zip(*operands(), strict=True)
            return Magnitude(max(terms), sum(sizes))
        if is_standard(node, "Mul"):
            x, y = operands()
            return Magnitude(x.term * y.term, x.largest * y.largest)
        if is_standard(node, "Div") and self.known(node.inputs[1]) is not None:
            x, y = operands()
            return Magnitude(x.term / y.largest, x.largest / y.term) if y.term else Magnitude()
        if is_standard(node, "Clip"):
            x, *limits = operands()
            stated = [abs(each.as_float()) for each in node.attributes.values()]  # up to opset 10
            sizes = (*stated, *(each.largest for each in limits))
            has_both = len(stated) == 2 or (len(limits) == 2 and all(node.inputs))
            term = min([x.term, *(each.term for each in limits if each.largest)])
            return Magnitude(term, sum(sizes) + (0 if has_both else x.largest))
        return Magnitude()


@np.errstate(invalid="ignore")
def _largest(array: Array) -> float:
    """The largest absolute value, found without a copy of the array."""
    return max(float(array.max(initial=0)), -float(array.min(initial=0)))

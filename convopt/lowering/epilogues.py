"""Writing a layer's element-wise nodes as an epilogue."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from convopt.arithmetic.elementwise import FORMULAS
from convopt.arithmetic.epilogue import (
    Argument,
    Epilogue,
    Instruction,
    Operand,
    Requantisation,
    Result,
)
from convopt.arithmetic.primitives import Array
from convopt.graph.nodes import is_standard, name_of, operation_of
from convopt.graph.shapes import Evaluation
from convopt.lowering.quantisation import Quantised
from convopt.operators import Fact, Shape
from convopt.operators.normalisation import scale_and_shift
from convopt.program.layout import Layout, with_rank


def is_elementwise(node: ir.Node) -> bool:
    return node.domain == "" and (node.op_type in FORMULAS or node.op_type == "BatchNormalization")


class EpilogueWriter:
    """Builds an epilogue, node by node, that starts from the value `start`."""

    def __init__(self, start: ir.Value, layout: Layout, evaluation: Evaluation) -> None:
        self._layout, self._evaluation = layout, evaluation
        self._shape = evaluation.of(start).shape
        self._results = {name_of(start): Result(0)}
        self._instructions: list[Instruction] = []
        self._operands: dict[str, Operand] = {}
        self.constants: dict[str, Fact] = {}  # operands that are not tensors of the graph

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(tuple(self._instructions), tuple(self._operands.values()))

    @property
    def operands(self) -> tuple[str, ...]:
        return tuple(self._operands)

    def dequantise(self, x: Quantised, name: str | None = None) -> Result | None:
        """Append the dequantisation of `x`, or return None if no kernel can broadcast `x`.

        `name` is the graph's name for the dequantised tensor.
        """
        shape = self._evaluation.of(x.value).shape
        if name_of(x.value) not in self._results and not self._layout.variation(shape, self._shape):
            return None
        arguments = self._argument(name_of(x.value)), float(x.scale.item()), x.encoding.zero
        result = self.append("Dequantize", arguments)
        if name is not None:
            self._results[name] = result
        return result

    def quantised(self, y: Quantised) -> Epilogue:
        """Return the epilogue, extended to quantise its result with `y`'s scale and zero point."""
        scaling = Instruction("Div", (Result(len(self._instructions)), float(y.scale.item())))
        dtype, limits = y.encoding.dtype, np.iinfo(y.zero.dtype)
        rounding = Requantisation(y.encoding.zero, limits.min, limits.max)
        return Epilogue((*self._instructions, scaling), self.epilogue.operands, dtype, rounding)

    def add(self, node: ir.Node) -> bool:
        """Append a node, or return False. The writer must not be used again after False."""
        if self.refusal(node) or not self._append_node(node):
            return False
        self._results[name_of(node.outputs[0])] = Result(len(self._instructions))
        return True

    def refusal(self, node: ir.Node) -> str | None:
        """Why the node cannot be appended, if it cannot."""
        if not is_elementwise(node) or node in self._evaluation.foreign:
            return "convopt has no element-wise form of it"
        names = [name_of(value) for value in node.inputs if name_of(value)]
        facts = {name: self._evaluation.facts[name] for name in names}
        if self._evaluation.of(node.outputs[0]).shape != self._shape:
            return "it broadcasts the layer's output to a larger shape"
        if self._results.keys().isdisjoint(names):
            return "it does not read the layer's output"
        if is_standard(node, "BatchNormalization"):
            is_constant = all(facts[name].constant is not None for name in names[1:])
            return None if is_constant else "its statistics are not constant"
        for name, fact in facts.items():
            if fact.dtype != np.float32:
                return f"{name} is {fact.dtype}, and an epilogue works in float32"
            if self._variation(fact.shape) is None:
                return (
                    f"{name}, of shape {list(fact.shape)}, broadcasts along some axes of the map, "
                    "but a kernel can broadcast only along all of them or none"
                )
        return None

    def _append_node(self, node: ir.Node) -> bool:
        names, attributes = [*map(name_of, node.inputs)], operation_of(node).attributes
        if is_standard(node, "BatchNormalization"):
            statistics = [np.asarray(self._evaluation.constant(value)) for value in node.inputs[1:]]
            _, offset, mean, _ = statistics
            scale, _ = scale_and_shift(statistics, **attributes)
            # The mean is subtracted before scaling, so that a large mean loses no precision.
            return self.by_channel(node, names[0], {"Sub": mean, "Mul": scale, "Add": offset})
        self.append(node.op_type, map(self._argument, names), tuple(sorted(attributes.items())))
        return True

    def by_channel(self, node: ir.Node, name: str, constants: Mapping[str, Array]) -> bool:
        """Call `append_sequence` with per-channel constants, which are keyed by op type."""
        rank = len(self._shape)
        operands = {
            op_type: derived_constant(node, op_type, array, rank, self._evaluation)
            for op_type, array in constants.items()
        }
        return self.append_sequence(name, node.outputs[0], operands)

    def append_sequence(
        self, name: str, result: ir.Value, operands: Mapping[str, tuple[str, Fact]]
    ) -> bool:
        """Apply binary operators to the tensor `name` in order, each with its own operand."""
        value = self._argument(name)
        for op_type, (operand, fact) in operands.items():
            if self._layout.variation(fact.shape, self._shape) is None:
                return False
            self.constants[operand] = fact
            value = self.append(op_type, (value, self._argument(operand)))
            self._results[name_of(result)] = value
        return True

    def append(
        self,
        op_type: str,
        arguments: Iterable[Argument],
        attributes: tuple[tuple[str, float], ...] = (),
    ) -> Result:
        self._instructions.append(Instruction(op_type, tuple(arguments), attributes))
        return Result(len(self._instructions))

    def _argument(self, name: str) -> Argument:
        if not name or name in self._results:
            return self._results.get(name)
        fact = self.constants.get(name) or self._evaluation.facts[name]
        if fact.constant is not None and fact.constant.size == 1:
            return float(fact.constant.item())
        if name not in self._operands:
            variation = self._variation(fact.shape)
            assert variation is not None
            # A constant keeps its shape when the input grows, so a constant of one pixel is always
            # broadcast. A computed operand of one pixel may grow with the input.
            images, rows, columns, channels = self._layout.map_shape(
                with_rank(fact.shape, len(self._shape))
            )
            rows *= images if self._layout is Layout.ROWS else 1  # The batch adds rows.
            per_pixel = variation[0] and not (fact.fixed and rows * columns == 1)
            self._operands[name] = Operand(
                len(self._operands), per_pixel, variation[1] and channels != 1, fact.dtype.name
            )
        return self._operands[name]

    def _variation(self, operand: Shape) -> tuple[bool, bool] | None:
        return self._layout.variation(operand, self._shape)


class StridedEpilogueWriter(EpilogueWriter):
    """A writer for array loops, which read operands by strides and so allow any broadcasting."""

    def _variation(self, operand: Shape) -> tuple[bool, bool]:
        return True, True


def derived_constant(
    node: ir.Node, role: str, by_channel: Array, rank: int, evaluation: Evaluation
) -> tuple[str, Fact]:
    """Make a per-channel constant that is not in the graph, and return its new name and fact."""
    value = by_channel.astype(np.float32).reshape(-1, *[1] * (rank - 2))
    return evaluation.unused_name(node, role), Fact(value.shape, value.dtype, value, True)

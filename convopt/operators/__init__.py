"""ONNX operators as plain functions, with shape rules. Importing a module lists its operators."""

from convopt.operators import arithmetic, movement, quantised, windowed
from convopt.operators.operation import OPERATORS, Fact, Operation, Shape, Unsupported

__all__ = [
    "OPERATORS",
    "Fact",
    "Operation",
    "Shape",
    "Unsupported",
    "arithmetic",
    "movement",
    "quantised",
    "windowed",
]

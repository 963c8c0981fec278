"""ONNX operators as plain functions, with rules for their shapes. Importing a module lists its own."""

from convopt.operators import arithmetic, movement, windowed
from convopt.operators.operation import OPERATORS, Fact, Operation, Shape, Unsupported

__all__ = [
    "OPERATORS",
    "Fact",
    "Operation",
    "Shape",
    "Unsupported",
    "arithmetic",
    "movement",
    "windowed",
]

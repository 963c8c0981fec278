"""ONNX operators as plain functions, with shape rules. Importing a module lists its operators."""

from convopt.operators import (  # noqa: F401
    attention,
    einsum,
    matrices,
    movement,
    normalisation,
    pointwise,
    qlinear,
    quantised,
    rearranging,
    reductions,
    resampling,
    transposed,
    views,
    windowed,
)
from convopt.operators.operation import OPERATORS, Fact, Operation, Shape, Unsupported

__all__ = ["OPERATORS", "Fact", "Operation", "Shape", "Unsupported"]

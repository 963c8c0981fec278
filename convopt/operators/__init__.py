"""ONNX operators as plain functions, with shape rules. Importing a module lists its operators."""

from convopt.operators import (  # noqa: F401
    grid_sample,
    indexing,
    matrices,
    movement,
    normalisation,
    ordering,
    pointwise,
    qlinear,
    quantised,
    rearranging,
    reductions,
    resampling,
    suppression,
    transposed,
    windowed,
)
from convopt.operators.operation import OPERATORS, Fact, Operation, Shape, Unsupported

__all__ = ["OPERATORS", "Fact", "Operation", "Shape", "Unsupported"]

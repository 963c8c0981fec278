"""Operators that work element by element: the formulas, and the logic that steers shapes."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from convopt.arithmetic import activations  # noqa: F401
from convopt.arithmetic.elementwise import FORMULAS, Formula
from convopt.arithmetic.primitives import Array
from convopt.operators.array_steps import ArraySteps
from convopt.operators.operation import Unsupported, composite, operator, phantom


def _broadcast(*inputs: Array | None, dtype: Any = None, **attributes: Any) -> Array:
    arrays = [array for array in inputs if array is not None]
    shape = arrays[0].shape
    for array in arrays[1:]:
        if array.shape != shape:
            shape = np.broadcast(phantom(shape, bool), array).shape
    return phantom(shape, dtype or arrays[0].dtype)


def _list_formula(op_type: str, formula: Formula) -> None:
    def rule(x: Array, *others: Array | None, **attributes: Any) -> Array:
        if x.dtype != np.float32 and not formula.any_type:
            raise Unsupported(f"convopt's {op_type} takes only float32")
        if op_type != "Pow" and any(
            other is not None and other.dtype != x.dtype for other in others
        ):
            raise ValueError("its inputs are of different types")
        return _broadcast(x, *others)

    def form(steps: ArraySteps, out: Array, x: Array, *others: Any, **attributes: Any) -> None:
        if op_type == "Div" and x.dtype.kind in "iu":
            steps.map(out, _divide_towards_zero, x, *others)
        else:
            steps.map(out, formula.function, x, *others, **attributes)

    attributes = tuple(inspect.signature(formula.function).parameters)
    composite(op_type, rule, any_layout=True, attributes=attributes)(form)


def _divide_towards_zero(math: object, a: Array, b: Array) -> Array:
    return np.asarray((a - np.fmod(a, b)) // b)


for _op_type, _formula in FORMULAS.items():
    if _formula.is_operator:
        _list_formula(_op_type, _formula)


def _list_test(op_type: str, test: Callable[..., Array]) -> None:
    operator(op_type, rule=partial(_broadcast, dtype=bool))(lambda *inputs: test(*inputs))


for _op_type, _test in {
    "And": np.logical_and,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Not": np.logical_not,
    "Or": np.logical_or,
}.items():
    _list_test(_op_type, _test)


@operator("Where", rule=lambda condition, a, b: _broadcast(a, b, condition))
def where(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition, a, b)


@operator("Mod", rule=_broadcast)
def modulo(a: Array, b: Array, fmod: int = 0) -> Array:
    return np.asarray(np.fmod(a, b) if fmod else a % b)

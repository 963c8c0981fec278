"""Operators that work element by element: the formulas, comparisons and logic."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from math import inf, nan
from typing import Any

import numpy as np

from convopt.arithmetic import activations  # noqa: F401
from convopt.arithmetic.elementwise import FORMULAS, Formula, Function
from convopt.arithmetic.primitives import Array, Lanes, Math
from convopt.operators.array_loops import ArrayLoops, Routine
from convopt.operators.operation import Unsupported, composite, phantom

# The formulas that generated code can apply to integers as they stand.
_INTEGER_FORMULAS = ("Abs", "Add", "Clip", "Max", "Min", "Mul", "Neg", "Relu", "Sub", "Sum")
ZERO_DIVISOR = "an integer is divided by zero"


@dataclass(frozen=True)
class DivisorCheck(Routine):
    """Fails the run if any divisor is zero, as onnxruntime does."""

    def compute(self, divisors: Array) -> None:
        if not divisors.all():
            raise ZeroDivisionError(ZERO_DIVISOR)


def _broadcast(*inputs: Array | None) -> Array:
    arrays = [array for array in inputs if array is not None]
    shape = arrays[0].shape
    for array in arrays[1:]:
        if array.shape != shape:
            shape = np.broadcast(phantom(shape, bool), array).shape
    return phantom(shape, arrays[0].dtype)


def _of_one_type(x: Array, *others: Array | None, **attributes: Any) -> Array:
    if any(other is not None and other.dtype != x.dtype for other in others):
        raise ValueError("its inputs are of different types")
    return _broadcast(x, *others)


def _register_formula(op_type: str, formula: Formula) -> None:
    def rule(x: Array, *others: Array | None, **attributes: Any) -> Array:
        if x.dtype != np.float32 and not formula.any_type:
            raise Unsupported(f"convopt's {op_type} takes only float32")
        return _broadcast(x, *others) if op_type == "Pow" else _of_one_type(x, *others)

    def form(loops: ArrayLoops, out: Array, x: Array, *others: Any, **attributes: Any) -> None:
        if op_type == "Div" and x.dtype.kind in "iu":
            loops.run(DivisorCheck(), *others)
            loops.convert(out, _quotient, x, *others)
        elif op_type in _INTEGER_FORMULAS and x.dtype.kind in "iu" and not attributes:
            loops.convert(out, formula.function, x, *others)
        else:
            loops.map(out, formula.function, x, *others, **attributes)

    attributes = tuple(inspect.signature(formula.function).parameters)
    composite(op_type, rule, any_layout=True, attributes=attributes)(form)


def _quotient(math: Math, a: Lanes, b: Lanes) -> Lanes:
    return math.quotient(a, b)


for _op_type, _formula in FORMULAS.items():
    if _formula.is_operator:
        _register_formula(_op_type, _formula)


def _predicate_rule(x: Array, *others: Array, **attributes: int) -> Array:
    return phantom(_of_one_type(x, *others).shape, bool)


def _predicate(*op_types: str) -> Callable[[Function], Function]:
    """Register a formula that gives a bool. Generated code reads a bool as a number, 0 or 1."""

    def register(test: Function) -> Function:
        def form(loops: ArrayLoops, out: Array, *inputs: Array, **attributes: int) -> None:
            loops.convert(out, test, *inputs, **attributes)

        attributes = tuple(inspect.signature(test).parameters)
        for op_type in op_types:
            composite(op_type, _predicate_rule, any_layout=True, attributes=attributes)(form)
        return test

    return register


@_predicate("Equal")
def _equal(math: Math, a: Lanes, b: Lanes) -> Lanes:
    return ~(a != b)


@_predicate("Greater")
def _greater(math: Math, a: Lanes, b: Lanes) -> Lanes:
    return a > b


@_predicate("GreaterOrEqual")
def _greater_or_equal(math: Math, a: Lanes, b: Lanes) -> Lanes:
    return a >= b


@_predicate("Less")
def _less(math: Math, a: Lanes, b: Lanes) -> Lanes:
    return a < b


@_predicate("LessOrEqual")
def _less_or_equal(math: Math, a: Lanes, b: Lanes) -> Lanes:
    return a <= b


@_predicate("Not")
def _not(math: Math, x: Lanes) -> Lanes:
    return ~(x != 0)


@_predicate("And")
def _and(math: Math, a: Lanes, b: Lanes) -> Lanes:
    return (a != 0) & (b != 0)


@_predicate("Or")
def _or(math: Math, a: Lanes, b: Lanes) -> Lanes:
    return (a != 0) | (b != 0)


@_predicate("Xor")
def _xor(math: Math, a: Lanes, b: Lanes) -> Lanes:
    return a != b


@_predicate("IsNaN")
def _is_nan(math: Math, x: Lanes) -> Lanes:
    return x != x


@_predicate("IsInf")
def _is_infinite(math: Math, x: Lanes, detect_negative: int = 1, detect_positive: int = 1) -> Lanes:
    """To ignore one sign, x is compared with NaN, which is always false."""
    return (x <= (-inf if detect_negative else nan)) | (x >= (inf if detect_positive else nan))


def _choose(math: Math, condition: Lanes, a: Lanes, b: Lanes) -> Lanes:
    return math.where(condition != 0, a, b)


def _where_rule(condition: Array, a: Array, b: Array) -> Array:
    return _broadcast(_of_one_type(a, b), condition)


@composite("Where", _where_rule, any_layout=True, only_moves=True)
def where(loops: ArrayLoops, out: Array, condition: Array, a: Array, b: Array) -> None:
    loops.convert(out, _choose, condition, a, b)


def _remainder(math: Math, a: Lanes, b: Lanes, fmod: int) -> Lanes:
    """The integer remainder. It has the sign of `a` with `fmod`, and otherwise that of `b`."""
    rest = a - math.quotient(a, b) * b
    return rest if fmod else math.where((rest != 0) & ((rest ^ b) < 0), rest + b, rest)


@dataclass(frozen=True)
class _FloatRemainder(Routine):
    """This runs only in NumPy, since an exact remainder needs a loop over the exponent."""

    fmod: int

    def compute(self, out: Array, a: Array, b: Array) -> None:
        out[...] = np.fmod(a, b) if self.fmod else a % b


@composite("Mod", _of_one_type)
def modulo(loops: ArrayLoops, out: Array, a: Array, b: Array, fmod: int = 0) -> None:
    if a.dtype.kind == "f":
        loops.run(_FloatRemainder(fmod), out, a, b)
    else:
        loops.run(DivisorCheck(), b)
        loops.convert(out, _remainder, a, b, fmod=fmod)

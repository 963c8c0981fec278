"""ONNX's element-wise operators, each a plain function of its inputs and attributes.

Listing one here lets it run in an epilogue, as a step of its own, and in constant folding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add as plus

from convopt.arithmetic.primitives import Lanes, Math

Function = Callable[..., Lanes]


@dataclass(frozen=True)
class Formula:
    function: Function
    cost: int  # vector instructions, roughly
    is_operator: bool  # of ONNX, and not just an instruction of epilogues


FORMULAS: dict[str, Formula] = {}


def formula(
    op_type: str, cost: int = 1, is_operator: bool = True
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        FORMULAS[op_type] = Formula(function, cost, is_operator)
        return function

    return register


@formula("Add")
@formula("Sum")
def add(math: Math, *terms: Lanes) -> Lanes:
    return reduce(plus, terms)


@formula("Sub")
def subtract(math: Math, a: Lanes, b: Lanes) -> Lanes:
    return a - b


@formula("Mul")
def multiply(math: Math, a: Lanes, b: Lanes) -> Lanes:
    return a * b


@formula("Div", cost=4)
def divide(math: Math, a: Lanes, b: Lanes) -> Lanes:
    return a / b


@formula("Neg")
def negate(math: Math, x: Lanes) -> Lanes:
    return -x


@formula("Abs")
def absolute(math: Math, x: Lanes) -> Lanes:
    return math.absolute(x)


@formula("Sqrt", cost=6)
def square_root(math: Math, x: Lanes) -> Lanes:
    return math.sqrt(x)


@formula("Relu")
def relu(math: Math, x: Lanes) -> Lanes:
    return math.at_least(x, 0)


@formula("Clip", cost=2)
def clip(math: Math, x: Lanes, min: Lanes = None, max: Lanes = None) -> Lanes:
    if min is not None:
        x = math.at_least(x, min)
    return x if max is None else math.at_most(x, max)


@formula("PRelu", cost=2)
@formula("LeakyRelu", cost=2)
def leaky_relu(math: Math, x: Lanes, alpha: Lanes = 0.01) -> Lanes:
    return math.where(x < 0, x * alpha, x)


@formula("HardSigmoid", cost=3)
def hard_sigmoid(math: Math, x: Lanes, alpha: float = 0.2, beta: float = 0.5) -> Lanes:
    return clip(math, math.fma(x, alpha, beta), 0.0, 1.0)


@formula("HardSwish", cost=4)
def hard_swish(math: Math, x: Lanes) -> Lanes:
    return x * hard_sigmoid(math, x, 1 / 6, 0.5)


@formula("Sigmoid", cost=16)
def sigmoid(math: Math, x: Lanes) -> Lanes:
    return 1.0 / (math.exp(-x) + 1.0)


@formula("Swish", cost=18)
def swish(math: Math, x: Lanes, alpha: float = 1.0) -> Lanes:
    return x * sigmoid(math, x * alpha)


@formula("Requantize", cost=7, is_operator=False)
def requantize(
    math: Math, sums: Lanes, multiplier: Lanes, zero: float, low: float, high: float
) -> Lanes:
    return clip(math, math.round(math.to_float(sums) * multiplier) + zero, low, high)

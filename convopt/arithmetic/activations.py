"""The activation functions."""

from math import factorial, pi, sqrt

from convopt.arithmetic.elementwise import clip, formula
from convopt.arithmetic.primitives import Lanes, Math

# erfc(x) is (1 + x p(x)) ** -16, with p fitted for the least relative error in erf.
_ERF_POLYNOMIAL = (
    4.04223965e-06,
    1.87137975e-05,
    0.000332046417,
    9.16317222e-05,
    0.00930302031,
    0.0422740802,
    0.0705237165,
)
_ERF_REACH = 4.2  # erf rounds to 1 beyond this
# A Taylor series, for where exp loses digits near zero.
_EXPM1_SERIES = tuple(1 / factorial(n) for n in range(7, 0, -1))


@formula("Relu", any_type=True)
def relu(math: Math, x: Lanes) -> Lanes:
    return math.at_least(x, 0)


@formula("PRelu", cost=2, any_type=True)
@formula("LeakyRelu", cost=2, any_type=True)
def leaky_relu(math: Math, x: Lanes, alpha: Lanes = 0.01) -> Lanes:
    return math.where(x < 0, x * alpha, x)


@formula("ThresholdedRelu", cost=2, any_type=True)
def thresholded_relu(math: Math, x: Lanes, alpha: float = 1.0) -> Lanes:
    return math.where(x > alpha, x, 0.0)


@formula("HardSigmoid", cost=3, any_type=True)
def hard_sigmoid(math: Math, x: Lanes, alpha: float = 0.2, beta: float = 0.5) -> Lanes:
    return clip(math, math.fma(x, alpha, beta), 0.0, 1.0)


@formula("HardSwish", cost=4, any_type=True)
def hard_swish(math: Math, x: Lanes) -> Lanes:
    return x * hard_sigmoid(math, x, 1 / 6, 0.5)


@formula("Sigmoid", cost=14, any_type=True)
def sigmoid(math: Math, x: Lanes) -> Lanes:
    return 1.0 / math.one_plus_exp_of_minus(x)


@formula("Swish", cost=18, any_type=True)
def swish(math: Math, x: Lanes, alpha: float = 1.0) -> Lanes:
    return x * sigmoid(math, x * alpha)


@formula("Softsign", cost=6, any_type=True)
def softsign(math: Math, x: Lanes) -> Lanes:
    return x / (math.absolute(x) + 1.0)


def _expm1(math: Math, x: Lanes) -> Lanes:
    return math.where(
        math.absolute(x) < 0.35, x * math.polynomial(_EXPM1_SERIES, x), math.exp(x) - 1.0
    )


@formula("Elu", cost=24)
def elu(math: Math, x: Lanes, alpha: float = 1.0) -> Lanes:
    return math.where(x < 0, _expm1(math, x) * alpha, x)


@formula("Selu", cost=25)
def selu(
    math: Math, x: Lanes, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Lanes:
    return elu(math, x, alpha) * gamma


@formula("Celu", cost=28)
def celu(math: Math, x: Lanes, alpha: float = 1.0) -> Lanes:
    return math.at_least(x, 0.0) + math.at_most(_expm1(math, x / alpha) * alpha, 0.0)


@formula("Tanh", cost=28)
def tanh(math: Math, x: Lanes) -> Lanes:
    grown = _expm1(math, math.at_most(x + x, 40.0))
    return grown / (grown + 2.0)


@formula("Softplus", cost=28)
def softplus(math: Math, x: Lanes) -> Lanes:
    small = math.exp_of_negative(-math.absolute(x))
    logarithm = math.log_of_ratio(small / (small + 2.0), terms=7)
    # The ratio is half of `small`, which would cost a denormal one of its few bits.
    return math.at_least(x, 0.0) + math.where(small < 1e-30, small, logarithm)


@formula("Mish", cost=20, any_type=True)
def mish(math: Math, x: Lanes) -> Lanes:
    """tanh(log(1 + e)) is n / (n + 2), where n = e (e + 2)."""
    power = math.exp(math.at_most(x, 20.0))
    n = power * (power + 2.0)
    return x * (n / (n + 2.0))


@formula("Erf", cost=24)
def erf(math: Math, x: Lanes) -> Lanes:
    """Computes (1 + x p(x)) ** 16 - 1 without adding the 1, so that small x keep their digits."""
    size = math.at_most(math.absolute(x), _ERF_REACH)
    grown = size * math.polynomial(_ERF_POLYNOMIAL, size)
    for _ in range(4):
        grown = grown * (grown + 2.0)
    return math.where(x < 0, -grown, grown) / (grown + 1.0)


@formula("Gelu", cost=27)
def gelu(math: Math, x: Lanes, approximate: str = "none") -> Lanes:
    if approximate == "tanh":
        return x * sigmoid(math, math.fma(x * x, 0.044715, 1.0) * x * (2 * sqrt(2 / pi)))
    return x * math.fma(erf(math, x * sqrt(0.5)), 0.5, 0.5)

"""The few operations, beyond + - * / and comparisons, that shared arithmetic is built from."""

from abc import ABC, abstractmethod
from math import log
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Lanes: TypeAlias = Any  # a NumPy array, a generated vector, or a float that fills either

# Adding 1.5 * 2**23 rounds to a whole number, and leaves that number in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_LN2_HIGH = 0.693359375  # few bits, so that its multiples are exact
# A fit of exp(r) for |r| <= ln(2) / 2 to a relative error of 1e-7, highest power first.
_EXP_POLYNOMIAL = (0.008290315, 0.04189793, 0.16667636, 0.4999915, 0.9999997, 1.0)


class Math(ABC):
    @abstractmethod
    def fma(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        """a * b + c."""

    @abstractmethod
    def where(self, condition: Lanes, chosen: Lanes, otherwise: Lanes) -> Lanes: ...

    @abstractmethod
    def sqrt(self, x: Lanes) -> Lanes: ...

    @abstractmethod
    def absolute(self, x: Lanes) -> Lanes: ...

    @abstractmethod
    def as_exponent(self, x: Lanes) -> Lanes:
        """The float whose exponent field is the low bits of `x`."""

    @abstractmethod
    def to_float(self, x: Lanes) -> Lanes: ...

    @abstractmethod
    def round(self, x: Lanes) -> Lanes:
        """The nearest whole number, and of two the even one."""

    def at_least(self, x: Lanes, low: Lanes) -> Lanes:
        """Compared this way round, a NaN in `x` stays NaN, in one instruction."""
        return self.where(x < low, low, x)

    def at_most(self, x: Lanes, high: Lanes) -> Lanes:
        return self.where(x > high, high, x)

    def maximum(self, a: Lanes, b: Lanes) -> Lanes:
        """NaN if either is."""
        return self.where(b != b, b, self.at_least(a, b))

    def exp(self, x: Lanes) -> Lanes:
        """exp(x) as 2**n * exp(r). It is 0 below -87.7 and infinite above 88.4."""
        x = self.at_most(self.at_least(x, -88.0), 89.0)
        rounded = self.fma(x, 1 / log(2), _ROUNDER)
        n = rounded - _ROUNDER
        r = self.fma(n, _LN2_HIGH - log(2), self.fma(n, -_LN2_HIGH, x))
        total: Lanes = _EXP_POLYNOMIAL[0]
        for coefficient in _EXP_POLYNOMIAL[1:]:
            total = self.fma(total, r, coefficient)
        return total * self.as_exponent(rounded)


class ArrayMath(Math):
    """NumPy's own quick forms, which round a product before adding it."""

    def fma(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        return a * b + c

    def matmul(self, rows: Array, weights: Array, start: Lanes) -> Array:
        """start + rows @ weights: what the micro-kernel computes."""
        if rows.dtype.kind == "f":
            product: Array = rows @ weights
        else:  # float64 holds these sums exactly, and BLAS has no integers
            product = (rows.astype(np.float64) @ weights).astype(np.int64).astype(rows.dtype)
        product += start
        return product

    def total(self, rows: Array) -> Array:
        return np.asarray(rows.sum(0))

    def to_float(self, x: Lanes) -> Lanes:
        return x.astype(np.float32)

    def round(self, x: Lanes) -> Lanes:
        return np.rint(x)

    def where(self, condition: Lanes, chosen: Lanes, otherwise: Lanes) -> Lanes:
        return np.where(condition, chosen, otherwise)

    def sqrt(self, x: Lanes) -> Lanes:
        return np.sqrt(x)

    def absolute(self, x: Lanes) -> Lanes:
        return np.abs(x)

    def as_exponent(self, x: Lanes) -> Lanes:
        return (x.view(np.uint32) << 23).view(np.float32)

    def at_least(self, x: Lanes, low: Lanes) -> Lanes:
        return np.maximum(x, low)

    def at_most(self, x: Lanes, high: Lanes) -> Lanes:
        return np.minimum(x, high)

    def maximum(self, a: Lanes, b: Lanes) -> Lanes:
        return np.maximum(a, b)

    def exp(self, x: Lanes) -> Lanes:
        return np.exp(x)

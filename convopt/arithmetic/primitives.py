"""The few operations, beyond + - * / and comparisons, that shared arithmetic is built from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import factorial, inf, log, nan, pi, tan
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Lanes: TypeAlias = Any  # a NumPy array, a generated vector, or a float that fills either

# Adding 1.5 * 2**23 rounds to a whole number, and leaves that number in the low bits.
ROUNDER = 1.5 * 2**23
_ROUNDER = ROUNDER + 127  # With the exponent's bias added, those bits << 23 are the float 2**n.
_SQRT_HALF_BITS = 0x3F3504F3
_LN2_HIGH = 0.693359375  # few bits, so that its multiples are exact
# A fit of exp(r) for |r| <= ln(2) / 2 to a relative error of 1e-7, highest power first.
_EXP_POLYNOMIAL = (0.008290315, 0.04189793, 0.16667636, 0.4999915, 0.9999997, 1.0)
_EXP2_POLYNOMIAL = [each * log(2) ** (5 - index) for index, each in enumerate(_EXP_POLYNOMIAL)]
# The Taylor series of 2**r, which for |r| <= 1/2 has a relative error of 1e-11.
_EXP2_SERIES = [log(2) ** n / factorial(n) for n in reversed(range(10))]
_EXPONENT_REACH = 160.0  # 2**n is zero or infinite in float32 well before |n| is this large
_SIGN_BIT = -(2**31)
# pi / 2 in three parts. Up to `_NEAR_ANGLE`, the multiples of the first two are exact.
_HALF_PI_PARTS = (51470 / 2**15, 60752 / 2**30, pi / 2 - 51470 / 2**15 - 60752 / 2**30)
_NEAR_ANGLE = 200.0
# 1 / (2 pi) in parts of 28 bits, each of whose products with a float32 is exact in float64.
_TURN_DIGITS = 0xA2F9836, 0xE4E4415, 0x29FC275, 0x7D1F534, 0xDDC0DB6, 0x295993C, 0x439041F
_TURN_PARTS = [digits * 2.0 ** (-30 - 28 * place) for place, digits in enumerate(_TURN_DIGITS)]
# Fits in r * r of sin(r) / r and cos(r) for |r| <= pi / 4, and of (atan(r) - r) / r**3 for
# |r| <= tan(pi / 8).
_SIN_POLYNOMIAL = (-1.9515296e-4, 8.3321609e-3, -0.16666655, 1.0)
_COS_POLYNOMIAL = (2.4433157e-5, -1.3887316e-3, 4.1666646e-2, -0.5, 1.0)
_ATAN_POLYNOMIAL = (8.0537445e-2, -0.13877686, 0.19977711, -0.33332949)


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
    def floor(self, x: Lanes) -> Lanes: ...

    @abstractmethod
    def quotient(self, a: Lanes, b: Lanes) -> Lanes:
        """The integer quotient, rounded towards zero. It is zero where `b` is zero."""

    @abstractmethod
    def to_bits(self, x: Lanes) -> Lanes:
        """Reinterpret a float32 as an int32."""

    @abstractmethod
    def from_bits(self, x: Lanes) -> Lanes: ...

    @abstractmethod
    def to_float(self, x: Lanes) -> Lanes:
        """Convert to float32."""

    @abstractmethod
    def widen(self, x: Lanes) -> Lanes:
        """Convert to float64, which supports + - * / and `sqrt`, and does not mix with float32."""

    @abstractmethod
    def round(self, x: Lanes) -> Lanes:
        """Round to the nearest whole number, with ties to even."""

    @abstractmethod
    def to_integer(self, x: Lanes) -> Lanes:
        """`round`, as an int32, for an `x` within 2**22 of zero."""

    def spread(self, x: Lanes) -> Lanes:
        """Broadcast a Python float to lanes, for operations other than + - and *."""
        return x

    def where_rarely(
        self, condition: Lanes, chosen: Callable[[], Sequence[Lanes]], otherwise: Sequence[Lanes]
    ) -> list[Lanes]:
        """`where` on several values. Generated code skips `chosen` if no lane needs it."""
        return [self.where(condition, *pair) for pair in zip(chosen(), otherwise, strict=True)]

    def at_least(self, x: Lanes, low: Lanes) -> Lanes:
        """max(x, low) in one instruction. The comparison is this way round to keep a NaN in `x`."""
        return self.where(x < low, low, x)

    def at_most(self, x: Lanes, high: Lanes) -> Lanes:
        return self.where(x > high, high, x)

    def maximum(self, a: Lanes, b: Lanes) -> Lanes:
        """The larger value, or NaN if either is NaN."""
        return self.where(b != b, b, self.at_least(a, b))

    def minimum(self, a: Lanes, b: Lanes) -> Lanes:
        return self.where(b != b, b, self.at_most(a, b))

    def exp(self, x: Lanes) -> Lanes:
        """It is 0 below -87.7 and infinite above 88.4, a little short of float32's range."""
        fraction, rounded = self._split_exp(self.at_most(self.at_least(x, -88.0), 89.0))
        return fraction * self.from_bits(self.to_bits(rounded) << 23)

    def full_range_exp(self, x: Lanes) -> Lanes:
        fraction, rounded = self._split_exp(self.at_most(self.at_least(x, -105.0), 89.0))
        return self._times_power_of_two(fraction, rounded - _ROUNDER)

    def exp_of_negative(self, x: Lanes) -> Lanes:
        """exp(x) for x <= 0, as quick as `exp`. It reaches the denormals, which a Log may read."""
        # At this limit the power of two is exactly zero, so a masked score causes no underflow.
        fraction, rounded = self._split_exp(self.at_least(x, -110.0), shift=32)
        return fraction * self.from_bits(self.to_bits(rounded) << 23)

    def _split_exp(self, x: Lanes, shift: int = 0) -> tuple[Lanes, Lanes]:
        """exp(r) / 2**shift and n + shift + _ROUNDER, where exp(x) = 2**n * exp(r)."""
        rounded = self.fma(x, 1 / log(2), _ROUNDER + shift)
        n = rounded - (_ROUNDER + shift)
        r = self.fma(n, _LN2_HIGH - log(2), self.fma(n, -_LN2_HIGH, x))
        return self.polynomial([each / 2**shift for each in _EXP_POLYNOMIAL], r), rounded

    def _times_power_of_two(self, x: Lanes, n: Lanes) -> Lanes:
        """x * 2**n for a whole n. It takes two factors, since 2**n may not be a float32."""
        half = self.floor(n * 0.5)
        for part in (half, n - half):
            x = x * self.from_bits(self.to_bits(part + _ROUNDER) << 23)
        return x

    def one_plus_exp_of_minus(self, x: Lanes) -> Lanes:
        """A Sigmoid's denominator. Working in powers of two takes three operations fewer."""
        x = self.at_most(self.at_least(x, -89.0), 88.0)
        rounded = self.fma(x, -1 / log(2), _ROUNDER)
        r = self.fma(x, -1 / log(2), _ROUNDER - rounded)
        return self.fma(
            self.polynomial(_EXP2_POLYNOMIAL, r), self.from_bits(self.to_bits(rounded) << 23), 1.0
        )

    def log(self, x: Lanes) -> Lanes:
        n, m = self._split_log(x)
        return self.fma(n, log(2), self.log_of_ratio((m - 1.0) / (m + 1.0), terms=5))

    def _split_log(self, x: Lanes) -> tuple[Lanes, Lanes]:
        """n and m, where x = 2**n * m and m is within a factor of sqrt(2) of 1.

        Where the logarithm of x is infinite or NaN, so is n.
        """
        is_denormal = x < 2.0**-126
        bits = self.to_bits(self.where(is_denormal, x * 2.0**23, x))
        n = (bits - _SQRT_HALF_BITS) >> 23
        m, exponent = self.from_bits(bits - (n << 23)), self.to_float(n)
        exponent = self.where(is_denormal, exponent - 23.0, exponent)
        special = self.where(x >= 0, -inf, x * nan)
        return self.where(x > 0, self.where(x < inf, exponent, x), special), m

    def log_of_ratio(self, s: Lanes, terms: int, *, fused: bool = True) -> Lanes:
        """log((1 + s) / (1 - s)), for a small s."""
        series = [2 / (2 * n + 1) for n in reversed(range(terms))]
        return s * self.polynomial(series, s * s, fused=fused)

    def power(self, x: Lanes, y: Lanes) -> Lanes:
        """C's pow, with its special cases. A Python float `y` keeps all its digits."""
        size = self._positive_power(self.absolute(x), y)
        y = self.spread(y)
        half, is_fraction = y * 0.5, self.floor(y) != y
        is_negated = (self.to_bits(x) < 0) & ~is_fraction & (self.floor(half) != half)
        signed = self.where(is_negated, -size, size)
        real = self.where(is_fraction & (x < 0) & (x > -inf), nan, signed)
        return self.where(y != 0, real, 1.0)

    def _positive_power(self, x: Lanes, y: Lanes) -> Lanes:
        """2**(y log2(x)), in float64, so that a result that float32 can hold is exact."""
        n, m = map(self.widen, self._split_log(x))
        logarithm = self.log_of_ratio((m - 1.0) / (m + 1.0), terms=7, fused=False)
        exponent = (n + logarithm * (1 / log(2))) * self.widen(y)
        whole = self.round(self.to_float(exponent))
        fraction = self.polynomial(_EXP2_SERIES, exponent - self.widen(whole), fused=False)
        size = self._times_power_of_two(self.to_float(fraction), whole)
        size = self.where(whole > _EXPONENT_REACH, inf, size)
        return self.where(x != 1, self.where(whole < -_EXPONENT_REACH, 0.0, size), 1.0)

    def sin(self, x: Lanes) -> Lanes:
        """Like `cos` and `atan`, it is within 3 ulp for every float32."""
        return self._sin_in_quadrant(*self._split_angle(x))

    def cos(self, x: Lanes) -> Lanes:
        r, quadrant = self._split_angle(x)
        return self._sin_in_quadrant(r, quadrant + 1)

    def _sin_in_quadrant(self, r: Lanes, quadrant: Lanes) -> Lanes:
        squared = r * r
        sine, cosine = (self.polynomial(fit, squared) for fit in (_SIN_POLYNOMIAL, _COS_POLYNOMIAL))
        size = self.where((quadrant & 1) != 0, cosine, r * sine)
        return self.from_bits(self.to_bits(size) ^ ((quadrant << 30) & _SIGN_BIT))

    def _split_angle(self, x: Lanes) -> tuple[Lanes, Lanes]:
        """r, and an int32 that ends in the last two bits of n, where x = n pi / 2 + r."""
        r, rounded = x, self.fma(x, 2 / pi, ROUNDER)
        n = rounded - ROUNDER
        for part in _HALF_PI_PARTS:
            r = self.fma(n, -part, r)
        is_far = self.absolute(x) > _NEAR_ANGLE
        r, rounded = self.where_rarely(is_far, lambda: self._split_far_angle(x), (r, rounded))
        return r, self.to_bits(rounded)

    def _split_far_angle(self, x: Lanes) -> tuple[Lanes, Lanes]:
        """r and n + ROUNDER, by Payne and Hanek's reduction.

        Whole turns are dropped from each exact product. Whole quadrants are taken out of the sum
        after each term, so that a remainder near zero keeps its digits.
        """
        wide, rest, n = self.widen(x), self.widen(0.0), self.widen(ROUNDER)
        for part in _TURN_PARTS:
            turns = wide * part
            rest = rest + (turns - self.round(turns)) * 4.0
            quadrants = self.round(rest)
            rest, n = rest - quadrants, n + quadrants
        return self.to_float(rest * (pi / 2)), self.to_float(n)

    def atan(self, x: Lanes) -> Lanes:
        """The angle is measured from the nearest of 0, pi / 4 and pi / 2."""
        size = self.absolute(x)
        is_low, is_high = size < tan(pi / 8), size > tan(3 * pi / 8)
        rise = self.where(is_low, size, self.where(is_high, -1.0, size - 1.0))
        r = rise / self.where(is_low, 1.0, self.where(is_high, size, size + 1.0))
        eighths = self.where(is_low, 0.0, self.where(is_high, 2.0, self.spread(1.0)))
        angle = self.fma(r * r * r, self.polynomial(_ATAN_POLYNOMIAL, r * r), r)
        angle = self.fma(eighths, pi / 4, angle)
        return self.from_bits(self.to_bits(angle) ^ (self.to_bits(x) & _SIGN_BIT))

    def polynomial(self, coefficients: Sequence[float], x: Lanes, *, fused: bool = True) -> Lanes:
        """Highest power first. `fma` is for float32, so a float64 `x` must not be `fused`."""
        total: Lanes = coefficients[0]
        for coefficient in coefficients[1:]:
            total = self.fma(total, x, coefficient) if fused else total * x + coefficient
        return total


def _as_row(bound: Lanes, x: Lanes) -> Lanes:
    """NumPy's minimum and maximum are vectorised against an array, but not against a scalar."""
    if isinstance(bound, float) and isinstance(x, np.ndarray) and x.dtype == np.float32:
        return np.full(x.shape[-1:], bound, np.float32)
    return bound


class ArrayMath(Math):
    """Arithmetic with NumPy's fast functions. `fma` rounds the product before adding it."""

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
        return np.asarray(x, np.float32)

    def widen(self, x: Lanes) -> Lanes:
        return np.asarray(x, np.float64)

    def round(self, x: Lanes) -> Lanes:
        return np.rint(x)

    def to_integer(self, x: Lanes) -> Lanes:
        return np.rint(x).astype(np.int32)

    def where(self, condition: Lanes, chosen: Lanes, otherwise: Lanes) -> Lanes:
        return np.where(condition, chosen, otherwise)

    def sqrt(self, x: Lanes) -> Lanes:
        return np.sqrt(x)

    def absolute(self, x: Lanes) -> Lanes:
        return np.abs(x)

    def floor(self, x: Lanes) -> Lanes:
        return np.floor(x)

    def quotient(self, a: Lanes, b: Lanes) -> Lanes:
        return (a - np.fmod(a, b)) // b

    def to_bits(self, x: Lanes) -> Lanes:
        return x.view(np.int32)

    def from_bits(self, x: Lanes) -> Lanes:
        return x.view(np.float32)

    def at_least(self, x: Lanes, low: Lanes) -> Lanes:
        return np.maximum(x, _as_row(low, x))

    def at_most(self, x: Lanes, high: Lanes) -> Lanes:
        return np.minimum(x, _as_row(high, x))

    def maximum(self, a: Lanes, b: Lanes) -> Lanes:
        return np.maximum(a, b)

    def exp(self, x: Lanes) -> Lanes:
        return np.exp(x)

    full_range_exp = exp_of_negative = exp

    def one_plus_exp_of_minus(self, x: Lanes) -> Lanes:
        return np.exp(-x) + 1.0

    def log(self, x: Lanes) -> Lanes:
        return np.log(x)

    def sin(self, x: Lanes) -> Lanes:
        return np.sin(x)

    def cos(self, x: Lanes) -> Lanes:
        return np.cos(x)

    def atan(self, x: Lanes) -> Lanes:
        return np.arctan(x)

    def power(self, x: Lanes, y: Lanes) -> Lanes:
        if np.result_type(x, y).kind == "i":  # NumPy refuses negative exponents; ONNX truncates
            return np.power(x, np.abs(y)) * ((y >= 0) | (np.abs(x) == 1))
        # NumPy takes a square root for y = 0.5, which differs from C's pow at -0 and -inf.
        base = self.widen(x)
        base = np.where((y == 0.5) & ((base == 0) | (base == -inf)), np.abs(base), base)
        return np.power(base, y).astype(np.result_type(x, y))


class RowByRowMath(ArrayMath):
    """Multiplies each row alone, since BLAS rounds a row differently in different batch sizes."""

    def matmul(self, rows: Array, weights: Array, start: Lanes) -> Array:
        start = start[..., None, :] if np.ndim(start) else start
        return super().matmul(rows[..., None, :], weights[..., None, :, :], start)[..., 0, :]

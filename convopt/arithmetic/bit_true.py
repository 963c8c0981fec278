"""NumPy arithmetic that rounds exactly as the generated code does. It is slow."""

import numpy as np

from convopt.arithmetic.primitives import Array, ArrayMath, Lanes, Math


class BitTrueMath(ArrayMath):
    def fma(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        """a * b + c with one rounding. The float64 sum is rounded to odd, to avoid a second."""
        if np.result_type(a, b, c).kind != "f":
            return a * b + c
        a, b, c = (np.asarray(value, np.float32).astype(np.float64) for value in (a, b, c))
        product = a * b  # exact
        total = product + c
        seen = total - product
        lost = (product - (total - seen)) + (c - seen)  # exact too: Knuth's two-sum
        inexact = np.abs(lost) > 0
        truncated = total.view(np.int64) - (inexact & ((lost < 0) != (total < 0)))
        return (truncated | inexact).view(np.float64).astype(np.float32)

    def matmul(self, rows: Array, weights: Array, start: Lanes) -> Array:
        if rows.dtype.kind != "f":
            return super().matmul(rows, weights, start)
        for k in range(rows.shape[-1]):
            start = self.fma(rows[..., k : k + 1], weights[..., k : k + 1, :], start)
        return np.asarray(start)

    def total(self, rows: Array) -> Array:
        return np.asarray(np.add.accumulate(rows)[-1])

    def spread(self, x: Lanes) -> Lanes:
        return np.asarray(x, np.float32) if isinstance(x, float) else x

    at_least, at_most, maximum = Math.at_least, Math.at_most, Math.maximum
    exp, log, power = Math.exp, Math.log, Math.power
    sin, cos, atan = Math.sin, Math.cos, Math.atan
    exp_of_negative = Math.exp_of_negative
    full_range_exp, one_plus_exp_of_minus = Math.full_range_exp, Math.one_plus_exp_of_minus


def lane_sum(values: Array) -> Array:
    """The sum along the last axis, in the order in which generated code adds a vector's lanes."""
    while (half := values.shape[-1] // 2) > 0:
        values = values[..., :half] + values[..., half:]
    return values[..., 0]

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from convopt.arithmetic.bit_true import BitTrueMath
from convopt.arithmetic.fourier import Complex, PrimeField, fft, inverse_real_fft, real_fft
from convopt.arithmetic.primitives import ArrayMath
from convopt.arithmetic.toom_cook import toom_cook, transform

MATH = ArrayMath()
POINTS = [Fraction(text) for text in ("0", "1", "-1", "2", "-2", "1/2", "-1/2", "3/4", "-5/3")]


@settings(max_examples=60)
@given(st.integers(1, 6), st.integers(1, 5), st.permutations(POINTS) | st.just(POINTS))
def test_winograd_matrices_are_exact_for_any_points(outputs, taps, points):
    matrices = toom_cook(outputs, taps, tuple(points[: outputs + taps - 2]))
    random = np.random.default_rng(0)
    signal, weights = random.integers(-99, 99, outputs + taps - 1), random.integers(-99, 99, taps)
    forward, kernel, backward = map(
        np.array, (matrices.forward, matrices.kernel, matrices.backward)
    )
    exact = backward @ ((kernel @ weights.tolist()) * (forward @ signal.tolist()))
    assert exact.tolist() == np.correlate(signal, weights).tolist()
    for matrix in (matrices.forward, matrices.backward):
        np.testing.assert_allclose(
            transform(MATH, matrix, signal), np.array(matrix, float) @ signal, atol=1e-9
        )


@pytest.mark.parametrize("size", [1, 2, 4, 8, 64])
def test_fourier_transforms_match_numpy(size):
    real, imag = np.random.default_rng(0).standard_normal((2, size))
    spectrum = fft(MATH, list(map(Complex, real, imag)), -1)
    np.testing.assert_allclose([complex(*z) for z in spectrum], np.fft.fft(real + 1j * imag))
    half = real_fft(MATH, list(real))
    np.testing.assert_allclose([complex(*z) for z in half], np.fft.rfft(real))
    np.testing.assert_allclose(inverse_real_fft(MATH, half), real * size)


@pytest.mark.parametrize("prime", [65537, 114689, 147457, 786433])
def test_barrett_reduction_holds_up_to_its_limit(prime):
    field = PrimeField(prime)
    edges = [0, prime - 1, prime, (prime - 1) ** 2, field.largest_reducible]
    values = np.append(
        np.random.default_rng(0).integers(0, field.largest_reducible, 100_000), edges
    )
    np.testing.assert_array_equal(field.reduce(values), values % prime)


def nearest_float32(exact):
    guess = np.float32(exact)
    near = [np.nextafter(guess, -np.inf), guess, np.nextafter(guess, np.inf)]
    return min(
        near, key=lambda value: (abs(Fraction(float(value)) - exact), value.view(np.uint32) & 1)
    )


def test_fma_rounds_once():
    """Products just beside a tie are where rounding to float64 first goes wrong."""
    random = np.random.default_rng(0)
    gap = random.integers(1, 40, 500) * 2.0**-23
    a, b = np.float32((1 + gap) * random.choice([-1, 1], 500)), np.float32((1 - gap) * 2.0**-24)
    c = np.float32(random.uniform(1, 2, 500))
    exact = [Fraction(x) * Fraction(y) + Fraction(z) for x, y, z in np.stack([a, b, c], 1).tolist()]
    expected = np.array(list(map(nearest_float32, exact)))
    np.testing.assert_array_equal(BitTrueMath().fma(a, b, c), expected)
    assert (np.float32(a.astype(float) * b + c) != expected).any()


def test_exp_is_within_two_ulp():
    x = np.linspace(-87, 88, 100_001, dtype=np.float32)
    np.testing.assert_allclose(BitTrueMath().exp(x), np.exp(x.astype(float)), rtol=2.4e-7)

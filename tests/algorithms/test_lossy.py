"""Each lossy variant computes what its name says."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.convolution import Case, cases, sizes
from support.graphs import WIDTHS
from support.guards import guarded
from support.lossy import compiled_as, normal

import convopt
from convopt.algorithms.catalogue import LISTED
from convopt.algorithms.lossy.fixed_fft import q15_fft
from convopt.algorithms.lossy.low_rank import SparseFactors
from convopt.arithmetic.comparison import compare


@pytest.mark.thorough
@pytest.mark.parametrize("algorithm", ["gemm", "im2col", "winograd_f2", "winograd_f4"])
@given(data=st.data(), sizes=sizes, target=st.sampled_from(WIDTHS))
def test_bf16_has_the_same_bits_with_or_without_the_instruction(algorithm, data, sizes, target):
    case = data.draw(cases(algorithm).filter(lambda case: case.inputs * case.outputs > 1))
    weights, x = normal(*case.weight_shape), normal(*case.input_shape(*sizes[0]))
    compiled = compiled_as(algorithm, "bf16", case, weights, x.shape, target)
    with guarded() as guards:
        (native,) = compiled.session().run(None, {"x": guards.copy(x)})
    np.testing.assert_array_equal(native, compiled.session("bit-true").run(None, {"x": x})[0])
    if "winograd" not in algorithm:
        narrow = (array.astype(ml_dtypes.bfloat16).astype(np.float32) for array in (x, weights))
        assert compare(native, case.convolve(*narrow)).relative < 1e-5


# The least and the most error on noise. A layer that was computed in float32 would have under 1e-5.
ERRORS = {
    ("gemm", "bf16"): (1e-3, 5e-3),
    ("im2col", "bf16"): (1e-3, 5e-3),
    ("winograd_f2", "bf16"): (2e-3, 1e-2),
    ("winograd_f4", "bf16"): (5e-3, 5e-2),
    ("gemm", "float16"): (4e-4, 3e-3),
    ("im2col", "float16"): (5e-4, 3e-3),
    ("winograd_f2", "float16"): (5e-4, 5e-3),
    ("winograd_f4", "float16"): (2e-3, 2e-2),
    ("winograd_f2", "fp16"): (2e-4, 2e-3),
    ("winograd_f2", "int12"): (3e-4, 5e-3),
    ("winograd_f2", "int8"): (5e-3, 5e-2),
    ("winograd_f4", "fp16"): (5e-4, 1e-2),
    ("winograd_f4", "int12"): (1e-3, 2e-2),
    ("winograd_f4", "int8"): (2e-2, 3e-1),
    ("fft", "q15"): (1e-4, 1e-2),
    ("fft", "mixed_16_8"): (3e-3, 3e-2),
}
FACTORED = ("low_rank_half", "low_rank_quarter", "sparse_factors")


def test_every_lossy_variant_is_tested():
    listed = {(kind.name, kind.variant) for kind in LISTED if kind.is_lossy and kind.variant}
    assert listed == {*ERRORS, *(("gemm", variant) for variant in FACTORED)}


@pytest.mark.parametrize(("algorithm", "variant"), ERRORS)
@pytest.mark.parametrize("rank", [1, 2])
def test_the_error_is_that_of_its_precision(algorithm, variant, rank):
    taps = {"gemm": 1, "fft": 7}.get(algorithm, 3)
    groups = 1 if variant == "float16" else 2
    case = Case(
        groups, 48 // groups, 20, (taps,) * rank, (1,) * rank, (1,) * rank, (taps // 2,) * 2 * rank
    )
    weights, x = normal(*case.weight_shape), normal(2, 48, *(41, 19)[:rank])
    compiled = convopt.load(compiled_as(algorithm, variant, case, weights, x.shape).to_onnx())
    least, most = ERRORS[algorithm, variant]
    for backend in ("native", "numpy"):
        (y,) = compiled.session(backend).run(None, {"x": x})
        assert least / (3 - rank) < compare(y, case.convolve(x, weights)).relative < most


@pytest.mark.parametrize("target", WIDTHS)
@pytest.mark.parametrize(("variant", "rank"), [("low_rank_half", 32), ("low_rank_quarter", 16)])
def test_low_rank_keeps_the_largest_singular_values(variant, rank, target):
    case, x = Case(1, 150, 131, (1, 1), (1, 1), (1, 1), (0,) * 4), normal(2, 150, 13, 21)
    left, right = np.linalg.qr(normal(131, 60))[0], np.linalg.qr(normal(150, 60))[0]
    terms = left * np.linspace(2, 1, 60, dtype=np.float32)
    weights, kept = ((terms[:, :count] @ right.T[:count])[..., None, None] for count in (60, rank))
    compiled = compiled_as("gemm", variant, case, weights, x.shape, target)
    with guarded():
        outputs = [
            compiled.session(name, 2).run(None, {"x": x})[0] for name in ("native", "bit-true")
        ]
    np.testing.assert_array_equal(*outputs)
    assert compare(outputs[0], case.convolve(x, kept)).relative < 1e-4


def test_sparse_factors_keep_two_of_every_four():
    case, x = Case(1, 64, 64, (1, 1), (1, 1), (1, 1), (0,) * 4), normal(1, 64, 5, 5)
    weights = normal(*case.weight_shape)
    first, second = SparseFactors().factors(weights[..., 0, 0].astype(np.float64))
    for factor in (first, second):
        assert (np.count_nonzero(factor.reshape(-1, 4), axis=1) == 2).all()
    (y,) = (
        compiled_as("gemm", "sparse_factors", case, weights, x.shape).session().run(None, {"x": x})
    )
    assert compare(y, case.convolve(x, (second @ first)[..., None, None])).relative < 1e-5
    assert np.linalg.norm(second @ first - weights[..., 0, 0]) < 0.8 * np.linalg.norm(weights)


def test_the_q15_fft_gives_the_bits_of_integer_hardware():
    """An in-place FFT on Python's integers, with a rounding shift after each product and stage."""

    def shift(value, bits):
        return (value + (1 << bits - 1) - 1 + (value >> bits & 1)) >> bits

    samples = np.random.default_rng(0).integers(-(2**14) + 1, 2**14, 16).tolist()
    z = [(samples[int(f"{index:04b}"[::-1], 2)], 0) for index in range(16)]
    for half in (1, 2, 4, 8):
        for top in (index for index in range(16) if not index & half):
            angle = -np.pi * (top % half) / half
            c, s = round(np.cos(angle) * 2**15), round(np.sin(angle) * 2**15)
            (ar, ai), (br, bi) = z[top], z[top + half]
            br, bi = shift(br * c - bi * s, 15), shift(br * s + bi * c, 15)
            z[top], z[top + half] = (
                (shift(ar + sign * br, 1), shift(ai + sign * bi, 1)) for sign in (1, -1)
            )
    assert max(abs(part) for number in z for part in number) < 2**15
    actual = q15_fft(np.array([samples], np.float32), -1, (0, 1))
    np.testing.assert_array_equal(actual, [[16 * complex(*number) for number in z]])
    assert compare(np.abs(actual), np.abs(np.fft.fft([samples]))).relative < 1e-3


def test_bf16_keeps_nan_and_infinity_where_they_belong():
    case, x = Case(1, 20, 20, (3, 3), (1, 1), (1, 1), (1,) * 4), normal(1, 20, 12, 12)
    x[0, 0, 2, 2], x[0, 1, 9, 9] = np.uint32(0x7FFFFFFF).view(np.float32), np.inf
    weights = normal(*case.weight_shape)
    with np.errstate(invalid="ignore"):
        expected = case.convolve(x, weights)
    for algorithm in ("im2col", "winograd_f4"):
        for target in (WIDTHS[0], replace(WIDTHS[0], lanes=4)):
            (y,) = (
                compiled_as(algorithm, "bf16", case, weights, x.shape, target)
                .session()
                .run(None, {"x": x})
            )
            assert compare(y, expected).relative < ERRORS[algorithm, "bf16"][1]

"""Element-wise results that float32 can hold are exact, since a Cast or a Floor may follow."""

import math

import numpy as np
import pytest
from support.graphs import ALL_BACKENDS, WIDTHS, Graph, outputs_of, run_reference

import convopt

backends = pytest.mark.parametrize("backend", ALL_BACKENDS)
SPECIAL = np.float32([0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 2.5, -2.5, 1e30, -1e30])
SPECIAL = np.append(SPECIAL, np.float32([np.inf, -np.inf, np.nan]))


def pairs(bases, exponents):
    return [np.float32(each).ravel() for each in np.meshgrid(bases, exponents)]


def power_model(count):
    graph = Graph()
    graph.Pow(graph.input(count), graph.input(count, name="y"))
    return graph.model()


def rounded_power(x, y):
    """Without denormal results, which native code flushes."""
    with np.errstate(all="ignore"):
        exact = x.astype(float) ** y.astype(float)
        return exact, ~(np.abs(exact) < np.finfo(np.float32).tiny)


@backends
def test_whole_powers_survive_a_cast(backend):
    graph = Graph()
    graph.Cast(graph.Pow(graph.input(5), np.float32([2, 7, 24, 3, 0.5])), to=6)
    (y,) = outputs_of(graph.model(), backend, x=np.float32([7, 10, 2, -5, 49]))
    assert y.tolist() == [49, 10**7, 2**24, -125, 7]


@backends
def test_powers_are_rounded_from_float64(backend):
    random = np.random.default_rng(0)
    grid = pairs(np.arange(-20, 101), np.arange(-130, 130, 0.5))
    anywhere = 2 ** random.uniform(-126, 128, 9999), random.uniform(-1.1, 1.1, 9999)
    near_one = random.uniform(0.999, 1.001, 9999), random.uniform(-1e5, 1e5, 9999)
    x, y = np.float32(np.hstack([grid, anywhere, near_one]))
    exact, is_normal = rounded_power(x, y)
    (result,) = outputs_of(power_model(len(x)), backend, x=x, y=y)
    with np.errstate(over="ignore"):
        expected = np.float32(exact)
    is_held = is_normal & ((expected == exact) | ~np.isfinite(expected))
    np.testing.assert_array_equal(result[is_held], expected[is_held])
    rest = is_normal & ~is_held
    assert (np.abs(result[rest] - exact[rest]) / np.spacing(np.abs(expected[rest]))).max() < 0.51


def assert_same_with_signs(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1.2e-7)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[is_number]), np.signbit(expected[is_number]))


@backends
def test_special_cases_of_pow_are_those_of_c(backend):
    """onnxruntime calls C's pow where the exponent is a tensor."""
    x, y = pairs(SPECIAL, SPECIAL)
    model = power_model(len(x))
    (expected,) = run_reference(model, {"x": x, "y": y})
    assert_same_with_signs(outputs_of(model, backend, x=x, y=y)[0], expected)

    graph, expected = Graph(), expected.reshape(len(SPECIAL), -1)
    x = graph.input(len(SPECIAL))
    constant_exponents = [graph.Pow(x, float(each)) for each in SPECIAL]
    constant_bases = [graph.Pow(float(each), x) for each in SPECIAL]
    results = outputs_of(graph.model(*constant_exponents, *constant_bases), backend, x=SPECIAL)
    assert_same_with_signs(np.array(results), np.vstack([expected, expected.T]))


@pytest.mark.parametrize("target", WIDTHS, ids=lambda target: f"{target.lanes} lanes")
def test_pow_and_exp_are_bit_true(target):
    graph, random = Graph(), np.random.default_rng(0)
    x = graph.input(1, 21, 9, 9)
    model = graph.model(graph.Pow(x, 2.2), graph.Pow(x, graph.normal(21, 1, 1)), graph.Exp(x))
    compiled = convopt.compile(model, target=target, strict=True)
    feeds = {"x": np.float32(random.uniform(0.01, 88, (1, 21, 9, 9)))}
    native, bit_true = (compiled.session(each).run(None, feeds) for each in ("native", "bit-true"))
    np.testing.assert_array_equal(native, bit_true)


@backends
def test_exp_is_as_accurate_at_the_ends_of_its_range(backend):
    graph, x = Graph(), np.linspace(-87.3, 88.72, 100_001, dtype=np.float32)
    graph.Exp(graph.input(len(x)))
    (y,) = outputs_of(graph.model(), backend, x=x)
    np.testing.assert_allclose(y, np.exp(x.astype(float)), rtol=2.4e-7)


@backends
def test_functions_are_exact_at_their_landmarks(backend):
    landmarks = {
        "Exp": {0: 1, -200: 0, 89: math.inf, -math.inf: 0},
        "Log": {1: 0, 0: -math.inf},
        "Sigmoid": {0: 0.5, 20: 1, -math.inf: 0},
        "Tanh": {0: 0, 10: 1, -10: -1, math.inf: 1},
        "Erf": {0: 0, 5: 1, -5: -1},
        "HardSigmoid": {-2.5: 0, 0: 0.5, 2.5: 1},
        "HardSwish": {-3: 0, 3: 3},
        "Sqrt": {49: 7, 4095**2: 4095},
    }
    for op_type, values in landmarks.items():
        graph = Graph()
        getattr(graph, op_type)(graph.input(len(values)))
        (y,) = outputs_of(graph.model(), backend, x=np.float32(list(values)))
        assert y.tolist() == list(values.values()), op_type


@backends
@pytest.mark.parametrize(("p", "window"), [(2, [2, 2]), (3, [2, 4]), (4, [4, 4])])
def test_lp_pool_of_a_perfect_power(p, window, backend):
    graph, values = Graph(), np.arange(1, 32, dtype=np.float32).reshape(1, -1, 1, 1)
    graph.LpPool(graph.input(1, 31, *window), kernel_shape=window, p=p)
    (y,) = outputs_of(graph.model(), backend, x=np.tile(values, window))
    np.testing.assert_array_equal(y, 2 * values)


@backends
def test_a_box_filter_and_a_division_give_whole_means(backend):
    graph, values = Graph(), np.arange(256, dtype=np.float32).reshape(-1, 1, 1, 1)
    total = graph.Conv(graph.input(256, 1, 3, 3), np.ones((1, 1, 3, 3), np.float32))
    graph.Floor(graph.Div(total, 9.0))
    (y,) = outputs_of(graph.model(), backend, x=np.tile(values, (3, 3)))
    np.testing.assert_array_equal(y, values)

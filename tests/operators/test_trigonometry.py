"""Sin, Cos and Atan against float64, for angles of any size."""

import numpy as np
import pytest
from support.graphs import ALL_BACKENDS, WIDTHS, Graph, check, outputs_of, structure

import convopt
from convopt.targets import find_target, runs_here

TRUTHS = {"Sin": np.sin, "Cos": np.cos, "Atan": np.arctan}
WITHOUT_FMA = [*filter(runs_here, [find_target("x86-64-v2")])]


def angles():
    """Every exponent, and the numbers whose remainders by pi / 2 cancel most."""
    random = np.random.default_rng(0)
    anywhere = random.integers(1 << 23, 255 << 23, 30_000, np.int32).view(np.float32)
    nearest = [16367173 * 2.0**72, 10741887 * 2.0**11, 252.898208618164, 3.4028234e38]
    multiples = np.arange(1, 3000) * (np.pi / 2)
    sizes = np.float32([*anywhere, *nearest, *multiples, *random.uniform(0, 250, 30_001)])
    return np.concatenate([sizes, random.permutation(-sizes)])


def model_of(count):
    graph = Graph()
    x = graph.input(count)
    return graph.model(*(getattr(graph, op_type)(x) for op_type in TRUTHS))


@pytest.mark.parametrize("target", WIDTHS[:3] + WITHOUT_FMA, ids=lambda target: target.name)
def test_the_error_is_within_three_ulp(target):
    x = angles()
    compiled = convopt.compile(model_of(len(x)), target=target, strict=True)
    results = compiled.session().run(None, {"x": x})
    for y, function in zip(results, TRUTHS.values(), strict=True):
        truth = function(x.astype(float))
        assert (np.abs(y - truth) / np.spacing(np.float32(np.abs(truth)))).max() <= 3
    assert np.abs(results[:2]).max() == 1
    if target.has_fma:
        np.testing.assert_array_equal(results, compiled.session("bit-true").run(None, {"x": x}))


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_special_values(backend):
    x = np.float32([0, -0.0, np.inf, -np.inf, np.nan])
    sine, cosine, angle = outputs_of(model_of(len(x)), backend, x=x)
    np.testing.assert_array_equal(sine, [0, 0, np.nan, np.nan, np.nan])
    np.testing.assert_array_equal(cosine, [1, 1, np.nan, np.nan, np.nan])
    np.testing.assert_array_equal(angle, np.float32([0, 0, np.pi / 2, -np.pi / 2, np.nan]))
    assert np.signbit([sine[:2], angle[:2]]).tolist() == [[False, True]] * 2


def test_a_snake_activation_is_an_epilogue():
    graph = Graph()
    x = graph.Conv(graph.input(1, 8, 50), graph.normal(21, 8, 3))
    alpha = np.geomspace(0.1, 200, 21, dtype=np.float32).reshape(1, -1, 1)
    graph.Add(x, graph.Mul(1 / alpha, graph.Pow(graph.Sin(graph.Mul(alpha, x)), 2.0)))
    assert structure(check(graph.model(), strict=True)) == ["Conv+Mul+Sin+Pow+Mul+Add"]

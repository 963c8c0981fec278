"""Denormals are kept wherever flushing them could make a large error."""

import numpy as np
import pytest
from support.graphs import ALL_BACKENDS, Graph

import convopt
from convopt.runtime.own_part import LoadedOwnPart

TINY = np.float32(1e-44)
CASES = {
    "log": (lambda g, x: g.Log(x), np.log),
    "log of a product": (lambda g, x: g.Log(g.Mul(x, 0.5)), lambda x: np.log(x * np.float32(0.5))),
    "denormal epsilon": (lambda g, x: g.Log(g.Add(x, TINY)), lambda x: np.log(x + TINY)),
    "quotient": (lambda g, x: g.Div(x, g.Max(x, TINY)), lambda x: x / np.maximum(x, TINY)),
    "sum": (
        lambda g, x: g.ReduceLogSum(x, axes=[0]),
        lambda x: np.log(x.astype(float).sum(0, keepdims=True)),
    ),
    "small guard after a root": (
        lambda g, x: g.Reciprocal(g.Add(g.Sqrt(x), 1e-30)),
        lambda x: 1 / (np.sqrt(x.astype(float)) + 1e-30),
    ),
    "ceiling": (lambda g, x: g.Ceil(x), np.ceil),
    "sign of a product": (
        lambda g, x: g.Cast(g.Greater(g.Mul(x, 2.0), 0.0), to=1),
        lambda x: np.ones_like(x),
    ),
    "ranking": (
        lambda g, x: g.Cast(g.ArgMax(g.Add(x, x), axis=1), to=1),
        lambda x: x.argmax(1)[None],
    ),
    "truth": (lambda g, x: g.Cast(g.Cast(g.Add(x, x), to=9), to=1), np.ones_like),
    "truth, by example": (
        lambda g, x: g.Cast(g.CastLike(g.Add(x, x), np.array(True)), to=1),
        np.ones_like,
    ),
    "exponent": (lambda g, x: g.Pow(g.Sub(x, x), g.Add(x, x)), np.zeros_like),
    "two computed operands": (lambda g, x: g.Cast(g.Greater(g.Add(x, x), x), to=1), np.ones_like),
    "tiny threshold": (
        lambda g, x: g.Cast(g.Greater(g.Add(x, x), np.float32(1e-40)), to=1),
        lambda x: x + x > np.float32(1e-40),
    ),
    "huge factor": (lambda g, x: g.Mul(x, 1e38), lambda x: x * np.float32(1e38)),
    "an operator that convopt lacks": (
        lambda g, x: g.Hardmax(g.Conv(x, np.eye(16, dtype="f")[..., None, None]), axis=1),
        lambda x: x.argmax(1)[None] == np.arange(16).reshape(1, -1, 1, 1),
    ),
    "roots": (lambda g, x: g.Sqrt(g.Sqrt(g.Sqrt(x))), lambda x: x.astype(float) ** 0.125),
    "small divisor": (
        lambda g, x: g.Div(x, g.Add(g.Mul(x, x), 2.0**-39)),
        lambda x: x.astype(float) * 2.0**39,
    ),
    "root": (lambda g, x: g.Pow(x, 0.01), lambda x: x.astype(float) ** np.float32(0.01)),
}


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_steep_functions_of_denormals_are_right(case, threads):
    graph, (build, reference) = Graph(), CASES[case]
    build(graph, graph.input(1, 16, 128, 128))
    x = np.float32(10 ** np.random.default_rng(0).uniform(-44, -36, (1, 16, 128, 128)))
    # Either option keeps so small a model from being handed over.
    options = {"algorithm": "gemm"} if "lacks" in case else {"strict": True}
    session = convopt.InferenceSession(graph.model(), threads=threads, **options)
    for _ in range(20):  # The workers take part once they are awake.
        np.testing.assert_allclose(session.run(None, {"x": x})[0], reference(x), rtol=1e-6)


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize("case", ["Softplus", "rows", "columns", "channels"])
def test_the_log_of_a_denormal_probability_is_finite(case, backend):
    graph, axis = Graph(), {"rows": 3, "columns": 2}.get(case, 1)
    x = np.float32(np.random.default_rng(0).uniform(-97, -85, (1, 20, 20, 20)))
    np.moveaxis(x, axis, 0)[:2] = np.float32([0, -np.inf]).reshape(2, 1, 1, 1)
    scores = graph.input(*x.shape)
    if case == "channels":
        scores = graph.MaxPool(scores, kernel_shape=[1, 1])  # Its result has its channels last.
    graph.Log(graph.Softplus(scores) if case == "Softplus" else graph.Softmax(scores, axis=axis))
    (y,) = convopt.compile(graph.model(), strict=True).session(backend).run(None, {"x": x})
    expected = np.where(x == 0, np.log(np.log(2)), x) if case == "Softplus" else x
    np.testing.assert_allclose(y, expected, atol=2e-3)  # exp(-97) has only nine bits.


def pointwise(g, x, gain):
    return g.Conv(x, np.eye(16, dtype="f")[..., None, None] * np.float32(gain))


# Each gives the product of a tiny input and a huge one, or of one of them and a constant.
PRODUCTS = {
    "two inputs": (lambda g, x, y: g.Mul(x, y), lambda x, y: x * y),
    "two layers": (
        lambda g, x, y: g.Mul(pointwise(g, y, 0.5), g.Relu(pointwise(g, x, 2))),
        lambda x, y: x * y,
    ),
    "a bounded factor": (lambda g, x, y: g.Mul(g.Clip(x, 0.0, 1.0), y), lambda x, y: x * y),
    "a factor that grows in steps": (
        lambda g, x, y: g.Mul(x, g.Mul(g.Mul(g.Clip(y, 0.0, 2.0**36), 2.0**36), 2.0**36)),
        lambda x, y: x * 2.0**108,
    ),
    "two matrices": (lambda g, x, y: g.MatMul(x, y), np.matmul),
    "Einsum": (lambda g, x, y: g.Einsum(x, y, equation="abij,abjk->abik"), np.matmul),
    "ReduceProd": (
        lambda g, x, y: g.ReduceProd(g.Concat(x, y, axis=0), axes=[0]),
        lambda x, y: x * y,
    ),
    "huge filter": (lambda g, x, y: pointwise(g, x, 2.0**120), lambda x, y: x * 2.0**120),
    "huge matrix": (
        lambda g, x, y: g.MatMul(x, np.eye(8, dtype="f") * np.float32(2.0**120)),
        lambda x, y: x * 2.0**120,
    ),
    "huge slope": (
        lambda g, x, y: g.LeakyRelu(g.Neg(x), alpha=2.0**120),
        lambda x, y: -x * 2.0**120,
    ),
    "huge slopes": (lambda g, x, y: g.PRelu(g.Neg(x), 2.0**120), lambda x, y: -x * 2.0**120),
    "large factors": (
        lambda g, x, y: g.Mul(g.Relu(g.Mul(g.Relu(pointwise(g, x, 2.0**30)), 2.0**30)), 2.0**30),
        lambda x, y: x * 2.0**90,
    ),
    "a gate that is scaled down": (
        lambda g, x, y: g.Mul(g.Div(g.Sigmoid(x), 2.0**127), y),
        lambda x, y: y * 2.0**-128,
    ),
    "a probability and a huge constant": (
        lambda g, x, y: g.Mul(g.Softplus(g.Sub(x, 127 * np.log(np.float32(2)))), 2.0**127),
        lambda x, y: np.ones_like(x) * np.exp(-float(127 * np.log(np.float32(2)))) * 2.0**127,
    ),
    "huge variance": (
        lambda g, x, y: g.BatchNormalization(y, *np.float32([[2**-80, 0, 0, 2**100]] * 16).T),
        lambda x, y: y * 2.0**-130,
    ),
    "one denormal scale": (
        lambda g, x, y: g.BatchNormalization(
            y, *np.float32([[2**-130, 0, 0, 1]] + [[1, 0, 0, 1]] * 15).T, epsilon=2.0**-30
        ),
        lambda x, y: y * np.array([2.0**-130] + [1] * 15)[:, None, None],
    ),
    "denormal slope": (
        lambda g, x, y: g.LeakyRelu(g.Neg(y), alpha=2.0**-130),
        lambda x, y: -y * 2.0**-130,
    ),
    "denormal filter": (lambda g, x, y: pointwise(g, y, 2.0**-130), lambda x, y: y * 2.0**-130),
    "denormal constant": (lambda g, x, y: g.Mul(y, 2.0**-130), lambda x, y: y * 2.0**-130),
}


@pytest.mark.parametrize("case", PRODUCTS)
def test_a_denormal_times_a_huge_factor_is_right(case):
    graph, (build, reference) = Graph(), PRODUCTS[case]
    build(graph, graph.input(1, 16, 8, 8), graph.input(1, 16, 8, 8, name="y"))
    x, y = np.random.default_rng(0).uniform(1, 10, (2, 1, 16, 8, 8))
    x, y = np.float32(x * 1e-40), np.float32(y * 1e37)
    session = convopt.InferenceSession(graph.model(), strict=True)
    (result,) = session.run(None, {"x": x, "y": y})
    np.testing.assert_allclose(result, reference(x.astype(float), y.astype(float)), rtol=1e-6)


def flushes(graph):
    (part,) = convopt.compile(graph.model(), strict=True).session().loaded.parts
    return part.part.schedule.flushes_denormals


def hard_sigmoid(g, x):
    return g.Div(g.Clip(g.Add(x, 3.0), 0.0, 6.0), 6.0)


def attention(g, x):
    q, k, v = (g.Add(g.MatMul(x, g.normal(8, 8)), g.normal(8)) for _ in range(3))
    return g.MatMul(g.Softmax(g.MatMul(g.Mul(q, 0.3), g.Transpose(k, perm=[0, 1, 3, 2]))), v)


USUAL_PRODUCTS = {
    "SiLU": lambda g, x: g.Mul(x, g.Sigmoid(x)),
    "hard swish": lambda g, x: g.Mul(x, hard_sigmoid(g, x)),
    "Mish": lambda g, x: g.Mul(x, g.Tanh(g.Softplus(x))),
    "GELU": lambda g, x: g.Mul(x, g.Mul(0.5, g.Add(g.Erf(x), 1.0))),
    "squeeze and excite": lambda g, x: g.Mul(
        x, hard_sigmoid(g, g.conv(g.GlobalAveragePool(x), 8, 8, 1))
    ),
    "two gates": lambda g, x: g.Mul(x, g.Mul(g.Sigmoid(x), g.HardSigmoid(x))),
    "mask": lambda g, x: g.Mul(x, g.Cast(g.input(8, 8, name="mask", dtype=np.int64), to=1)),
    "attention": attention,
}


@pytest.mark.parametrize("case", USUAL_PRODUCTS)
def test_usual_products_after_denormal_weights_are_flushed(case):
    graph = Graph()
    weights = graph.normal(8, 8, 1, 1)
    weights[3] *= np.float32(1e-40)
    USUAL_PRODUCTS[case](graph, graph.Conv(graph.input(1, 8, 8, 8), weights))
    assert flushes(graph)


def test_a_denormal_that_was_bfloat16_is_kept():
    graph = Graph()
    narrow = graph.Cast(graph.input(1, 4, 8, 8), to=16)
    graph.conv(graph.Log(graph.Cast(narrow, to=1)), 4, 4)
    compiled = convopt.compile(graph.model(), algorithm="direct")
    parts = [part for part in compiled.session().loaded.parts if isinstance(part, LoadedOwnPart)]
    assert parts and not any(part.part.schedule.flushes_denormals for part in parts)


def test_a_guarded_operand_lets_denormals_be_flushed():
    graph = Graph()
    x = graph.input(1, 4, 8, 8)
    graph.Div(graph.Log(graph.Max(x, 1e-10)), graph.Sqrt(graph.Add(graph.Mul(x, x), 1e-5)))
    graph.Mul(graph.Sub(1.0, x), -1e38)  # This is how attention's masks are made.
    assert flushes(graph)

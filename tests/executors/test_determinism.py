"""Once decisions are made, an image's bits depend on that image alone."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support.contract import hurtful
from support.graphs import BACKENDS, WIDTHS, Graph

import convopt

SHAPE = (1, 3, 46, 38)
WANTED = {
    "stem": ("decomposed", None),
    "f4": ("winograd_f4", None),
    "wide": ("gemm", "paired"),
    "f2": ("winograd_f2", None),
    "down": ("im2col", "paired"),
    "up": ("decomposed", None),
    "large": ("fft", None),
    "head": ("gemm", "paired"),
}


class ByName:
    name, is_time = "by name", True

    def cost(self, candidate, target):
        return 100.0 ** (
            (candidate.algorithm, candidate.layer.variant) != WANTED[candidate.layer.name]
        )


def compiled_for(target):
    graph = Graph()
    x = graph.input("n", *SHAPE[1:])
    x = graph.Relu(graph.conv(x, 3, 24, 7, bias=False, strides=[2, 2], name="stem"))
    x = graph.Relu(
        graph.conv(graph.conv(x, 24, 40, bias=False, name="f4"), 40, 160, 1, name="wide")
    )
    x = graph.conv(graph.conv(x, 160, 144, name="f2"), 144, 96, strides=[2, 2], name="down")
    x = graph.ConvTranspose(x, graph.normal(96, 8, 3, 3), strides=[2, 2], name="up")
    pixels = graph.conv(x, 8, 64, 5, name="large")
    scores = graph.Gemm(
        graph.Flatten(graph.GlobalAveragePool(pixels)), graph.normal(64, 50), name="head"
    )
    model, target = graph.model(pixels, scores), replace(target, variants=("paired",))
    compiled = convopt.compile(model, {"x": SHAPE}, target, cost_model=ByName())
    assert {
        layer.name: (layer.algorithm, layer.variant) for layer in compiled.layers if layer.algorithm
    } == WANTED
    return compiled


@pytest.fixture(scope="module")
def compiled():
    return compiled_for(WIDTHS[0])


@pytest.fixture(scope="module")
def images():
    names = "hiss beside noise", "one NaN", "sentinel -9999", "offset", "silence beside noise"
    return [hurtful(name, np.random.default_rng(0), SHAPE) for name in names]


def assert_same(outputs, expected):
    for ours, theirs in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("backend", BACKENDS)
def test_not_on_threads_the_batch_earlier_calls_or_other_callers(compiled, images, backend):
    alone = [compiled.session(backend, 1).run(None, {"x": x}) for x in images]
    for threads in (2, 5) if backend == "native" else [1]:
        session = compiled.session(backend, threads)
        batch = session.run(None, {"x": np.concatenate(images)})
        assert_same(batch, map(np.concatenate, zip(*alone, strict=True)))
        with ThreadPoolExecutor(3) as pool:
            runs = pool.map(session.run, [None] * 3 * len(images), [{"x": x} for x in images] * 3)
        for outputs, expected in zip(runs, alone * 3, strict=True):
            assert_same(outputs, expected)


def test_not_on_the_vector_width(compiled, images):
    feeds = {"x": np.concatenate(images)}
    for target in WIDTHS[1:3]:
        assert_same(
            compiled_for(target).session().run(None, feeds), compiled.session().run(None, feeds)
        )


@pytest.mark.parametrize("backend", BACKENDS)
def test_not_on_a_batch_that_is_an_inner_axis(backend):
    graph = Graph()
    by_time = graph.Transpose(graph.input("n", 7, 300), perm=[1, 0, 2])
    graph.Transpose(graph.MatMul(by_time, graph.normal(300, 50)), perm=[1, 0, 2])
    session = convopt.compile(graph.model(), {"x": (1, 7, 300)}).session(backend)
    x = graph.normal(2, 7, 300)
    assert_same([session.run(None, {"x": x})[0][:1]], session.run(None, {"x": x[:1]}))

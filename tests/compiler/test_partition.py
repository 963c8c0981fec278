"""Which engine the estimates give a whole model to."""

import numpy as np
import pytest
from support.graphs import Graph, check

import convopt
from convopt.targets import host_target

pytestmark = pytest.mark.skipif(
    host_target().architecture != "x86_64", reason="onnxruntime's costs are known only on x86"
)


@pytest.fixture
def small_models_stay():
    """This replaces the fixture that keeps them."""


def engines(model, **options):
    return {layer.engine for layer in convopt.compile(model, **{"threads": 1, **options}).layers}


def shrinking(images, side=32):
    """In NCHW, its first pass goes a value at a time, and over rows that the second never reads."""
    graph, scales = Graph(), np.float32([1, 1, 0.25, 0.25])
    graph.Resize(graph.input(images, 64, side, side), "", scales, mode="linear")
    return graph.model()


def test_a_lone_layer_that_would_lose_is_handed_over():
    (layer,) = check(shrinking(16), threads=1).layers
    assert layer.handover.cause == "slower"
    assert engines(shrinking(16), strict=True) == {"convopt"}


def test_neither_a_guessed_shape_nor_a_short_call_is_a_reason():
    assert engines(shrinking("n")) == engines(shrinking(1, side=8)) == {"convopt"}
    assert engines(shrinking("n"), input_shapes={"x": (16, 64, 32, 32)}) == {"onnxruntime"}


@pytest.mark.parametrize(("channels", "engine"), [(1, "onnxruntime"), (32, "convopt")])
def test_a_lone_layer_on_a_volume_is_estimated_too(channels, engine):
    graph = Graph()
    x = graph.input(1, channels, 40, 40, 40)
    if channels == 1:
        graph.MaxPool(x, kernel_shape=[3] * 3)
    else:
        graph.Conv(x, graph.normal(channels, channels, 3, 3, 3))
    assert engines(graph.model()) == {engine}


@pytest.mark.parametrize("threads", [1, 2])
def test_lone_layers_that_win_are_kept(threads):
    dense, narrow = Graph(), Graph()
    dense.conv(dense.input(1, 64, 56, 56), 64, 64)
    narrow.Conv(narrow.input(1, 1, 48000), narrow.normal(1, 1, 63))
    for graph in (dense, narrow):
        assert engines(graph.model(), threads=threads) == {"convopt"}


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_more_threads_do_not_lose_a_model_with_a_few_slow_steps(threads):
    graph = Graph()
    x = graph.input(1, 64, 56, 56)
    for _ in range(4):
        x = graph.Mod(graph.conv(x, 64, 64), 3.0, fmod=1)
    assert engines(graph.model(), threads=threads) == {"convopt"}

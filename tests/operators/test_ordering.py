"""CumSum, ArgMax, ArgMin and TopK, on data that is full of ties."""

from itertools import product

import numpy as np
import pytest
from support.natively import FedGraph, check_natively


def tied(graph, dtype, *shape):
    if dtype is np.float32:
        odd = [-0.0, 1e-40, 2e-40, -1e-40, np.inf, -np.inf, np.nan, -np.nan]
        values, shares = [*range(-9, 1), *odd], [0.092] * 10 + [0.01] * 8
        return graph.random.choice(np.float32(values), shape, p=shares)
    limits = np.iinfo(dtype)
    return graph.random.choice(np.array([limits.min, 1, 2, 3, limits.max], dtype), shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_cumulative_sums_are_those_of_onnxruntime(dtype):
    graph = FedGraph()
    x = graph.fed((graph.normal(2, 1, 300, 37) * 1e4).astype(dtype))
    sources = [x, graph.channels_last(graph.fed(graph.normal(2, 19, 3, 5)))]
    outputs = [
        graph.CumSum(source, axis, exclusive=exclusive, reverse=reverse)
        for source, axis, exclusive, reverse in product(sources, (1, 2, -1), (0, 1), (0, 1))
    ]
    check_natively(graph, [*outputs, graph.CumSum(graph.fed(np.zeros((2, 0), dtype)), 1)])


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
@pytest.mark.parametrize(("op_type", "last"), [("ArgMax", 0), ("ArgMin", 1), ("ArgMax", 1)])
def test_arg_extremes(op_type, last, dtype):
    graph = FedGraph()
    shapes = (2, 21, 1100), (9, 1, 3), (40, 16), (5, 7)
    outputs = [
        getattr(graph, op_type)(x, axis=axis, keepdims=axis % 2, select_last_index=last)
        for x in [graph.fed(tied(graph, dtype, *shape)) for shape in shapes]
        for axis in (0, 1, -1)
    ]
    check_natively(graph, outputs)


@pytest.mark.parametrize("classes", [2, 21])
def test_a_segmenter_chooses_its_classes_channels_last(classes):
    graph = FedGraph()
    x = graph.channels_last(graph.fed(graph.normal(2, classes, 37, 41).round()))
    compiled = check_natively(graph, [graph.ArgMax(x, axis=1)])
    assert compiled.layers[-1].layout == "NHWC"


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k(largest, dtype):
    graph = FedGraph()
    x = graph.fed(tied(graph, dtype, 3, 37, 203))
    sizes = (0, 3), (1, 0), (1, 1), (1, 8), (2, 1), (2, 2), (2, 50), (-1, 203)
    pairs = [graph.TopK(x, [k], axis=axis, largest=largest, outputs=2) for axis, k in sizes]
    check_natively(graph, [name for pair in pairs for name in pair])

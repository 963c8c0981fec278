"""The Gather and Scatter families, with indices that are data."""

import numpy as np
import pytest
from onnx.numpy_helper import from_array
from support.graphs import BACKENDS
from support.guards import guarded
from support.natively import FedGraph, assert_same, check_natively

import convopt
from convopt.errors import InputError

SHAPE = (3, 7, 21)


def indices(graph, extents, *shape, dtype=np.int64):
    """With repeats, and from both ends."""
    return graph.fed(graph.random.integers(np.negative(extents), extents, shape).astype(dtype))


@pytest.mark.parametrize(
    ("dtype", "index_dtype"), [(np.float32, np.int64), (np.int64, np.int32), (bool, np.int64)]
)
def test_gathers(dtype, index_dtype):
    graph = FedGraph()
    x = graph.fed(graph.random.integers(-2, 99, SHAPE).clip(0).astype(dtype))

    def at(extents, *shape):
        return indices(graph, extents, *shape, dtype=index_dtype)

    outputs = [
        graph.Gather(x, at(SHAPE[axis], *shape), axis=axis)
        for axis in (0, 1, -1)
        for shape in ((), (1,), (2, 5), (0,))
    ]
    outputs += [
        graph.GatherElements(x, at(SHAPE[axis], *shape), axis=axis)
        for axis, shape in ((0, (5, 7, 21)), (1, (2, 1, 9)), (-1, (3, 1, 40)), (1, (1, 4, 1)))
    ]
    outputs += [
        graph.GatherND(x, indices(graph, SHAPE[batch:][: shape[-1]], *shape), batch_dims=batch)
        for batch, shape in ((0, (1,)), (0, (4, 2)), (0, (2, 3, 3)), (1, (3, 5, 1)), (2, (3, 7, 1)))
    ]
    check_natively(graph, outputs)


def test_a_large_embedding():
    graph = FedGraph()
    check_natively(graph, [graph.Gather(graph.normal(50, 129), indices(graph, 50, 2, 301))])


@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [("none", "u1"), ("add", "f4"), ("mul", "i8"), ("max", "f4"), ("add", "f8"), ("min", "f8")],
)
def test_scatters_apply_repeated_indices_in_order(reduction, dtype):
    graph = FedGraph()

    def values(*shape):
        return (np.abs(graph.normal(*shape)) * 9).astype(dtype)

    x = graph.fed(values(*SHAPE))
    outputs = [
        graph.ScatterElements(
            x, indices(graph, SHAPE[axis], *shape), values(*shape), axis=axis, reduction=reduction
        )
        for axis, shape in ((0, (9, 7, 21)), (1, (2, 30, 9)), (-1, (3, 1, 40)), (0, (0, 7, 21)))
    ]
    outputs += [
        graph.ScatterND(
            x,
            indices(graph, SHAPE[:depth], 9, 8, depth),
            graph.fed(values(9, 8, *SHAPE[depth:])),
            reduction=reduction,
        )
        for depth in (1, 2, 3)
    ]
    check_natively(graph, outputs)


USES = {
    "Gather": lambda graph, x, at: graph.Gather(x, at, name="use"),
    "GatherElements": lambda graph, x, at: graph.GatherElements(x, at, name="use"),
    "GatherND": lambda graph, x, at: graph.GatherND(x, at, name="use"),
    "ScatterElements": lambda g, x, at: g.ScatterElements(x, at, g.normal(3000, 1), name="use"),
    "ScatterND": lambda graph, x, at: graph.ScatterND(x, at, graph.normal(3000, 9), name="use"),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("op_type", USES)
def test_an_index_out_of_bounds_is_an_error_of_that_run_alone(op_type, backend):
    graph = FedGraph()
    x = graph.Mod(graph.input("rows", 9), 9.0, fmod=1)  # a step in NumPy
    y = USES[op_type](graph, x, graph.input(3000, 1, name="at", dtype=np.int64))
    graph.Gather(y, np.array([0, -1]), name="later")
    compiled = convopt.compile(graph.model(), {"x": (5, 9)}, strict=True)
    named = rf"'use' \({op_type}\): " if backend == "native" else ""
    with guarded() as guards:
        session = compiled.session(backend, threads=2)
        feeds = {"x": guards.copy(graph.normal(5, 9)), "at": np.full((3000, 1), -5)}
        expected = session.run(None, feeds)
        for index, rows in ((5, 5), (-6, 5), (2**32, 5), (2**63 - 1, 5), (-(2**63), 5), (0, 0)):
            at = np.zeros((3000, 1), np.int64)
            at[2900] = index
            message = f"{named if rows else ''}an index is out of bounds"
            with pytest.raises(InputError, match=message):
                session.run(None, {"x": feeds["x"][:rows], "at": at})
        assert_same(session.run(None, feeds), expected)


def test_fills_and_ranges_that_follow_a_shape_need_no_numpy():
    graph = FedGraph()
    graph.feeds["x"] = graph.normal(70)
    shape = graph.Shape(graph.input("length"))
    places = graph.Range(graph.Squeeze(shape), np.int64(0), np.int64(-1))
    fill = graph.ConstantOfShape(shape, value=from_array(np.int64([-1])))
    check_natively(graph, [graph.Gather("x", graph.Add(places, fill))])

"""Checking that a model runs as generated code alone, and gives onnxruntime's very values."""

import numpy as np

import convopt
from convopt.executors.profiling import profile
from support.graphs import WIDTHS, Graph, check, run_reference
from support.guards import guarded


class FedGraph(Graph):
    """`graph.fed(array)` adds an input, and keeps the array in `feeds`."""

    def __init__(self, opset=20):
        super().__init__(opset)
        self.feeds = {}

    def fed(self, array):
        array, name = np.asarray(array), f"x{len(self.feeds)}"
        self.feeds[name] = np.array(array, order="C")
        return self.input(*array.shape, name=name, dtype=array.dtype)

    def channels_last(self, x):
        """The same map, from a layer that leaves it in that layout."""
        return self.MaxPool(x, kernel_shape=[1, 1])


def assert_same(actual, expected, atol=0):
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), index
        if atol:
            np.testing.assert_allclose(ours, theirs, 0, atol, err_msg=f"output {index}")
        else:
            np.testing.assert_array_equal(ours, theirs, f"output {index}")


def check_natively(graph, outputs, expected=None, atol=0):
    """At every width, between guard pages, at one and two threads, and in NumPy."""
    model = graph.model(*outputs)
    if expected is None:
        expected = run_reference(model, graph.feeds)
        check(model, graph.feeds, strict=True)
    with guarded() as guards:
        feeds = {name: guards.copy(array) for name, array in graph.feeds.items()}
        for target, threads in zip(WIDTHS[:3], (2, 1, 2), strict=False):
            compiled = convopt.compile(model, target=target, strict=True)
            session = compiled.session(threads=threads)
            assert_same(results := session.run(None, feeds), expected, atol)
        steps = profile(lambda: session.run(None, feeds), 1)
    assert not [step for step in steps if "NumPy" in step.what]
    assert_same(compiled.session("numpy").run(None, graph.feeds), results)
    return compiled

"""Verifying a few steps at a time, and the limit on guessed shapes."""

import tracemalloc

import numpy as np
import pytest
from support.graphs import MOBILENET, Graph

import convopt
from convopt.feeds import completed_feeds
from convopt.verification import runs


def test_memory_does_not_grow_with_the_number_of_layers(monkeypatch):
    monkeypatch.setattr(runs, "_SEGMENT_BYTES", 1 << 20)

    def peak_bytes(layers):
        graph = Graph()
        x = graph.input(1, 16, 128, 128)
        for _ in range(layers):
            x = graph.Transpose(x, perm=[0, 1, 3, 2])
            x = graph.Softmax(x)
        compiled = convopt.compile(graph.model(), disable=["cancel_transposes"])
        tracemalloc.start()
        try:
            assert convopt.verify(compiled).passed
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(16) < 1.5 * peak_bytes(2)


def around_a_sequence():
    graph = Graph()
    x = graph.conv(graph.input(1, 8, 9, 9), 8, 8, 1)
    channels = graph.SplitToSequence(x, axis=1)
    graph.Add(graph.conv(graph.foreign(x), 8, 8, 1), graph.SequenceAt(channels, np.array(1)))
    return graph.model()


@pytest.mark.thorough
@pytest.mark.parametrize("model", [MOBILENET, around_a_sequence()], ids=["mobilenet", "sequence"])
def test_steps_are_judged_alike_wherever_the_runs_stop(model, monkeypatch):
    def figures():
        report = convopt.verify(model)
        assert report.passed
        return [(row.passed, row.alone, row.accumulated, row.pixel_error) for row in report.rows]

    at_once = figures()
    monkeypatch.setattr(runs, "_SEGMENT_STEPS", 1)
    assert figures() == at_once


def test_a_dynamic_input_of_many_axes_is_guessed_small():
    graph = Graph()
    graph.Relu(graph.input(*"abcdefghi"))
    (shape,) = convopt.compile(graph.model()).provenance.input_shapes.values()
    assert np.prod(shape) < 1 << 22


def test_noise_is_refused_where_a_guessed_shape_makes_a_huge_tensor():
    graph = Graph()
    pixels = graph.Reshape(graph.input("n", 1, "h", "w"), np.array([-1, 1]))
    graph.MatMul(pixels, graph.Transpose(pixels))
    with pytest.raises(convopt.ConvoptError, match=r"guessed.*'x'.*9\.4 GiB.*--input-shape"):
        convopt.verify(graph.model())
    assert completed_feeds(convopt.compile(graph.model(), {"x": (1, 1, 224, 224)}), None)

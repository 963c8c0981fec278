"""Steps that are alike share their sizes and arguments, within a plan and from plan to plan."""

import gc
from unittest.mock import patch

import numpy as np
import pytest
from support.graphs import Graph, assert_close, check, noise, run_reference

import convopt
from convopt.program import sizing

WIDE = 80  # Constants of so many elements are not compared.


def check_lengths(graph, *outputs):
    """The last length is an earlier one with another batch, so some steps have met it."""
    model = graph.model(*outputs)
    shapes = (1, 5, WIDE), (1, 9, WIDE), (2, 5, WIDE)
    check(model, *(noise(model, x=shape) for shape in shapes), strict=True)


def test_alike_calls_read_their_own_constants():
    graph = Graph()
    x = graph.input("n", "length", WIDE)
    for _ in range(3):
        x = graph.LayerNormalization(x, graph.normal(WIDE), graph.normal(WIDE))
    check_lengths(graph)


def test_alike_calls_follow_their_own_large_tables():
    graph = Graph()
    x = graph.input("n", "length", WIDE)
    for _ in range(3):
        x = graph.Gather(x, graph.random.permutation(WIDE), axis=2)
    check_lengths(graph)


def test_values_that_are_known_ahead_come_from_their_own_large_constants():
    graph = Graph()
    x = graph.input("n", "length", WIDE)
    length = graph.Gather(graph.Shape(x), np.array(1))
    for _ in range(3):
        x = graph.Add(x, graph.Gather(graph.normal(WIDE), length))
    check_lengths(graph)


def test_calls_that_differ_in_an_attribute_or_a_small_value_are_not_alike():
    graph = Graph()
    x = graph.input("n", "length", WIDE)
    results = [graph.Softmax(x, axis=axis) for axis in (1, 2)]
    results += [graph.Slice(x, [first], [first + 3], [2]) for first in (0, 7)]
    check_lengths(graph, *results)


def test_a_call_that_reads_one_tensor_twice_is_not_like_one_that_reads_two():
    graph = Graph()
    x = graph.input("n", "length", WIDE)
    y = graph.Softmax(x)
    check_lengths(graph, graph.Concat(x, x, axis=1), graph.Concat(x, y, axis=1))


def test_outputs_that_are_left_out_may_differ_in_shape():
    graph = Graph()
    x, results = graph.input("n", "length", WIDE), []
    for _ in range(2):
        x, _, inverse = graph.LayerNormalization(x, graph.normal(WIDE), outputs=3)
        graph.nodes[-1].output[1] = ""
        x, results = graph.Concat(x, x, axis=1), [*results, inverse]
    check_lengths(graph, x, *results)


@pytest.mark.parametrize("without_mean", [0, 1])
def test_a_call_that_leaves_an_output_out_is_not_like_one_that_gives_it(without_mean):
    graph = Graph()
    x, results = graph.input("n", "length", WIDE), []
    for index in range(2):
        graph.LayerNormalization(x, graph.normal(WIDE), outputs=3)
        if index == without_mean:
            graph.nodes[-1].output[1] = ""
        results += filter(None, graph.nodes[-1].output)
    check_lengths(graph, *results)


def test_a_large_constant_takes_the_shape_of_an_input():
    graph = Graph()
    x = graph.input("rows", "columns")
    graph.Add(x, graph.Reshape(graph.normal(120), graph.Shape(x)))
    model = graph.model()
    feeds = [noise(model, x=shape) for shape in ((10, 12), (6, 20))]
    check(model, *feeds, input_shapes={"x": (10, 12)}, strict=True)


def line_of_layers(count):
    graph = Graph()
    x = graph.conv(graph.input(1, 8, "h", "w"), 8, 8, strides=[4, 4])
    for _ in range(count):
        x = graph.Softmax(graph.conv(x, 8, 8), axis=1)
    return graph.model()


def sizings_made(session, model, height, width):
    feeds = noise(model, x=(1, 8, height, width))
    with patch.object(sizing, "Sizing", wraps=sizing.Sizing) as made:
        assert_close(session.run(None, feeds), run_reference(model, feeds))
    return made.call_count


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_only_steps_that_meet_new_shapes_are_sized(backend):
    counts = []
    for model in map(line_of_layers, (3, 12)):
        session = convopt.InferenceSession(model, backend=backend, algorithm="direct")
        # The first layer's stride makes one size of these two.
        counts.append([sizings_made(session, model, *size) for size in ((21, 30), (22, 31))])
    assert counts[0] == counts[1]
    assert counts[0][0] > counts[0][1] > 0


def test_what_is_remembered_does_not_grow_without_end():
    graph = Graph()
    graph.Softmax(graph.input("length"))
    session = convopt.InferenceSession(graph.model())

    def count_sizings():
        return sum(type(each) is sizing.Sizing for each in gc.get_objects())

    before = count_sizings()
    for length in range(1, 1000):
        (y,) = session.run(None, {"x": np.zeros(length, np.float32)})
        np.testing.assert_allclose(y, 1 / length, rtol=1e-6)
    assert count_sizings() - before < 300


@pytest.mark.parametrize("is_convolved", [False, True])
def test_a_batch_that_broadcasts_the_first_input_needs_no_new_schedule(is_convolved):
    graph = Graph()
    grid, x = graph.input(1, 20, 6, 7, name="grid"), graph.input("n", 20, 6, 7)
    y = graph.Sub(grid, x)
    graph.conv(y, 20, 20, group=20) if is_convolved else y
    model = graph.model()
    feeds = [noise(model, x=(batch, 20, 6, 7)) for batch in (1, 3, 700)]
    session = check(model, *feeds, strict=True).session()
    for feed in feeds:
        session.run(None, feed)
    assert [len(part.executors) for part in session.loaded.parts] == [1]

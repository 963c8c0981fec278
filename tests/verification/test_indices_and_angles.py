"""Right models in which a rounding has large effects later on."""

import numpy as np
from support.graphs import Graph

import convopt


def test_a_sine_after_a_transpose_is_judged_on_the_references_angles():
    graph = Graph()
    x = graph.Transpose(graph.input(1, 9, 9, 16), perm=[0, 3, 1, 2])
    angles = graph.Resize(graph.Mul(graph.conv(x, 16, 16), 1e4), "", np.float32([1, 1, 2, 2]))
    graph.Relu(graph.Sin(graph.Transpose(angles, perm=[0, 2, 3, 1]), name="wave"))
    report = convopt.verify(graph.model(), algorithm="winograd_f4")
    assert report.passed
    assert [row.passed for row in report.rows if "wave" in row.layers] == [True]


def test_near_ties_may_select_another_number_of_values():
    graph = Graph()
    x, weights = graph.input(1, 16, 24, 24), graph.normal(4, 16, 3, 3)
    flipped = graph.Gather(x, np.arange(16)[::-1], axis=1)
    larger = graph.Greater(graph.Conv(x, weights), graph.Conv(flipped, weights[:, ::-1]))
    graph.Transpose(graph.NonZero(larger))
    report = convopt.verify(graph.model(), algorithm="winograd_f4")
    assert not [row.layers for row in report.rows if row.passed is False]

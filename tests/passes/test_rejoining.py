"""A map that is split and put back together lies within the Concat's result."""

import pytest
from support.graphs import Graph, check, noise

from convopt.executors.profiling import profile


@pytest.mark.parametrize(
    ("pieces", "is_copied"),
    [("abc", False), ("cab", False), ("abab", True), ("bac", True), ("acb", True), ("ac", True)],
)
def test_only_pieces_that_keep_their_order_are_left_in_place(pieces, is_copied):
    graph = Graph()
    x = graph.conv(graph.input(2, 32, 9, 7), 32, 20)
    a, b = graph.Split(x, [10, 10], axis=1, outputs=2)
    maps = {"a": a, "b": b, "c": graph.Add(graph.conv(b, 10, 10), b)}
    graph.conv(graph.Concat(*map(maps.get, pieces), axis=1), 10 * len(pieces), 8, 1)
    model = graph.model()
    session = check(model, strict=True).session()
    steps = profile(lambda: session.run(None, noise(model)), 1)
    assert ("Concat" in {step.what for step in steps}) == is_copied

"""Copies that turn a matrix, at sizes around a tile's and a band's."""

from itertools import product

import numpy as np
from support.natively import FedGraph, check_natively


def test_every_remainder_of_a_tile():
    graph = FedGraph()
    sizes = product((3, 16, 17, 150), (5, 8, 31, 65))
    matrices = [graph.fed(graph.normal(2, *shape)) for shape in sizes]
    outputs = [graph.Transpose(x, perm=[0, 2, 1]) for x in matrices]
    counts = graph.fed(np.arange(7 * 9 * 11 * 40, dtype=np.int32).reshape(7, 9, 11, 40))
    check_natively(graph, [*outputs, graph.Transpose(counts)])

"""A product of many short matrices with one set of weights runs as one tall matrix."""

import numpy as np
import pytest
from support.graphs import Graph, check, noise

from convopt.program.plan import make_plan
from convopt.targets import host_target


@pytest.mark.parametrize(
    ("rows", "operand", "images"),
    [
        (1, (7, 1, 20), 1),
        (3, (7, 3, 1), 1),
        (3, (20,), 1),
        (3, (3, 20), 7),
        (3, (7, 1, 20), 7),
        (40, (20,), 7),
    ],
)
def test_matrices_are_stacked_where_their_operands_allow(rows, operand, images):
    graph = Graph()
    product = graph.MatMul(graph.input(7, rows, 9), graph.normal(9, 20))
    graph.Mul(product, graph.input(*operand, name="gain"))
    session = check(model := graph.model()).session(threads=1)
    (part,) = session.program.parts
    (step,) = make_plan(part.schedule, part.samples, host_target(), 1).steps
    assert step.tiling.images == images
    feed = noise(model)
    np.testing.assert_equal(
        session.run(None, feed), session.compiled.session(threads=2).run(None, feed)
    )

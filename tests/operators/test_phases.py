"""Interleaving a ConvTranspose's phases, wherever its padding cuts a pixel's run of them."""

import pytest
from support.graphs import BACKENDS, Graph, assert_close, noise, run_reference
from support.guards import guarded

import convopt


@pytest.mark.parametrize(("groups", "outputs"), [(1, 1), (1, 3), (2, 1), (2, 3)])
@pytest.mark.parametrize(
    ("strides", "pads"),
    [
        ((8,), (3, 10)),
        ((2, 2), (1, 1, 1, 1)),
        ((2, 2), (0, 0, 0, 1)),
        ((3, 4), (2, 5, 0, 1)),
        ((2, 2, 2), (1, 0, 1, 0, 1, 1)),
    ],
    ids=str,
)
def test_each_phase_goes_to_its_place(strides, pads, groups, outputs):
    graph, rank = Graph(), len(strides)
    weights = graph.normal(4, outputs, *(2 * stride for stride in strides))
    x = graph.input("n", 4, *"dhw"[:rank])
    graph.ConvTranspose(x, weights, group=groups, strides=strides, pads=pads)
    model, shapes = graph.model(), [(2, 4, *(3, 4, 9)[-rank:]), (1, 4, *[1] * rank)]
    compiled = convopt.compile(model, {"x": shapes[0]}, strict=True)
    with guarded():
        for session in map(compiled.session, BACKENDS):
            for feed in (noise(model, x=shape) for shape in shapes):
                assert_close(session.run(None, feed), run_reference(model, feed))

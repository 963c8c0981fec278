"""GridSample in both layouts."""

from itertools import product

import numpy as np
import pytest
from support.natively import FedGraph, check_natively

PADDINGS = ("zeros", "border", "reflection")


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(("mode", "align"), [("linear", 0), ("linear", 1), ("nearest", 0)])
def test_against_onnxruntime(mode, align, padding):
    graph, outputs = FedGraph(), []
    for shape, pixels in ((2, 19, 6, 8), (17, 19)), ((1, 3, 2, 5), (1, 1)):
        x = graph.fed(graph.normal(*shape))
        # Eighths fall on pixels, on their edges, and on ties between them.
        grid = graph.normal(len(graph.feeds[x]), *pixels, 2, scale=1.5)
        grid = graph.fed(np.where(graph.normal(*grid.shape) > 0, grid, (grid * 8).round() / 8))
        options = {"mode": mode, "padding_mode": padding, "align_corners": align}
        outputs.append(graph.GridSample(x, grid, **options))
        within = graph.GridSample(graph.channels_last(x), grid, **options)
        outputs.append(graph.channels_last(within))
    compiled = check_natively(graph, outputs, atol=1e-5)
    assert "NHWC" in {layer.layout for layer in compiled.layers if layer.op == "GridSample"}


def test_a_constant_map_is_sampled_into_either_layout():
    graph = FedGraph()
    x, grid = graph.normal(1, 5, 4, 5), graph.fed(graph.normal(1, 30, 9, 2))
    outputs = [graph.GridSample(x, grid), graph.channels_last(graph.GridSample(x, grid))]
    check_natively(graph, outputs, atol=1e-5)


def test_wild_positions_stay_within_the_map():
    """onnxruntime moves them to the map's corner. A position that is far away is just outside."""
    graph, nan = FedGraph(), np.nan
    x = graph.fed(np.float32([1, 2, 3, 4]).reshape(1, 1, 1, 4))
    grid = graph.fed(np.float32([[[[at, 0] for at in (nan, np.inf, -np.inf, 3e38, -1e9)]]]))
    cases = {
        ("linear", "zeros"): [nan, 0, 0, 0, 0],
        ("linear", "border"): [nan, 4, 1, 4, 1],
        ("linear", "reflection"): [nan, 1, 1, 1, 1],
        ("nearest", "zeros"): [0, 0, 0, 0, 0],
    }
    outputs = [graph.GridSample(x, grid, mode=mode, padding_mode=each) for mode, each in cases]
    check_natively(graph, outputs, [np.float32([[[each]]]) for each in cases.values()])


def test_a_nan_at_the_edge_does_not_reach_samples_outside():
    graph = FedGraph()
    x = graph.fed(np.full((1, 2, 2, 2), np.nan, np.float32))
    grid = graph.fed(np.float32([[list(product((-3, 0, 3), repeat=2))]]))
    expected = np.zeros((1, 2, 1, 9), np.float32)
    expected[..., 4] = np.nan
    check_natively(graph, [graph.GridSample(x, grid)], [expected])

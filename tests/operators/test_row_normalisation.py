"""LayerNormalization along rows, against float64."""

import numpy as np
import pytest
from support.graphs import ALL_BACKENDS, WIDTHS, Graph, noise

import convopt


@pytest.mark.parametrize("target", WIDTHS[:3], ids=lambda target: str(target.lanes))
def test_each_row_is_right_on_its_own_scale(target):
    graph = Graph()
    parameters = [graph.input("n", name=name) for name in ("gain", "offset")]
    graph.LayerNormalization(graph.input(8, "n"), *parameters, epsilon=2.0**-40)
    model = graph.model()
    compiled = convopt.compile(model, {"x": (8, 5)}, target=target, strict=True)
    sessions = [compiled.session(backend, threads=2) for backend in ALL_BACKENDS]
    for n in (1, 7, 16, 41, 5000):
        feeds = noise(model, x=(8, n), gain=(n,), offset=(n,))
        x = feeds["x"]
        x[0], x[1], x[2], x[3] = x[0] + 1e6, x[1] * 1e30, x[2] * 1e-6, 1e20
        x[4, 0], x[5, -1], x[6, 0] = 1e9, np.inf, np.nan
        with np.errstate(all="ignore"):
            centred = x - x.mean(1, np.float64, keepdims=True)
            unit = centred / np.sqrt(centred.var(1, keepdims=True) + 2.0**-40)
        for session in sessions:
            (result,) = session.run(None, feeds)
            np.testing.assert_allclose(result, unit * feeds["gain"] + feeds["offset"], 1e-6, 1e-6)

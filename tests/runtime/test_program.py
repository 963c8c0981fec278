"""Reports and sessions read one program, so what is reported is what runs."""

import numpy as np
import pytest
from click.testing import CliRunner
from support.graphs import RESNET, Graph, noise
from support.random_graphs import RandomGraph

import convopt
from convopt.cli.main import main
from convopt.executors.profiling import profile


def assert_reported_as_run(compiled, feed):
    session = compiled.session()
    steps = profile(lambda: session.run(None, feed), runs=1)
    in_numpy = {name: "NumPy" in step.what for step in steps for name in step.layers}
    for layer in compiled.layers:
        if layer.reason.startswith("runs as"):
            assert in_numpy[layer.name] == ("NumPy" in layer.reason), layer.name
        elif layer.reason.startswith(("a view", "worked out", "its parts")):
            assert layer.name not in in_numpy
    return in_numpy


@pytest.mark.parametrize(
    ("dtype", "is_in_numpy"), [(np.int64, False), (np.uint64, True), (np.uint8, False)]
)
def test_a_cast_at_run_time(dtype, is_in_numpy):
    graph = Graph()
    graph.conv(graph.Cast(graph.input(1, 8, 9, 9, dtype=dtype), to=1, name="cast"), 8, 8)
    compiled = convopt.compile(model := graph.model(), strict=True)
    assert assert_reported_as_run(compiled, noise(model))["cast"] == is_in_numpy


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(seed):
    drawn = RandomGraph(seed)
    compiled = convopt.compile(drawn.model, input_shapes={"x": drawn.shapes[0]})
    assert_reported_as_run(compiled, noise(drawn.model, x=drawn.shapes[0]))


def test_it_prints():
    result = CliRunner().invoke(main, ["inspect", str(RESNET), "--dump-after", "lower"])
    assert result.output.startswith("program (image: tensor(float)['batch', 3, 96, 96])\n")
    for layer in convopt.compile(RESNET).layers:
        assert f"[{layer.name}] " in result.output
        assert not layer.algorithm or f"= {layer.algorithm}" in result.output

"""convopt quantise: what it writes is standard, keeps its budget, and runs in integers."""

import json
from dataclasses import asdict
from functools import cache

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support.detectors import detector, feeds_for, score_error
from support.graphs import Graph, noise, run_reference
from support.quantised import quantise as quantise_every_layer

import convopt
from convopt.cli.main import main
from convopt.reports.quantisation import quantisation_json, quantisation_text


def error_of(quantised, model, feed):
    """In onnxruntime, so that nothing here rests on convopt's own kernels."""
    (ours,), (exact,) = (run_reference(each, feed) for each in (quantised, model))
    return np.abs(ours - exact).max() / np.abs(exact).max()


def in_integers(model):
    layers = convopt.compile(model).layers
    return {layer.name for layer in layers if layer.convolution and layer.convolution.integers}


@cache
def touchy_network():
    """The layer "touchy" takes the small difference of two large channels."""
    graph = Graph()
    x = graph.Relu(graph.conv(graph.input("n", 8, 10, 10), 8, 16, name="first"))
    pairs = np.repeat(graph.normal(16, 16, 1, 1), 2, 0)
    x = graph.Conv(x, pairs + graph.normal(32, 16, 1, 1, scale=0.01), name="pairs")
    differences = np.kron(np.eye(16), [[25, -25]]).astype(np.float32)[..., None, None]
    x = graph.Conv(x, differences, name="touchy")
    graph.conv(graph.Relu(x), 16, 8, name="last")
    return graph.model()


def test_it_keeps_only_the_harmful_layers_in_float():
    model = touchy_network()
    result = convopt.quantise(model, feeds_for(model, 32), 0.4)
    assert {layer.name for layer in result.layers[:2]} == {"pairs", "touchy"}
    assert [layer.is_quantised for layer in result.layers] == [False, False, True, True]
    assert in_integers(result.model) == {"first", "last"}
    onnx.checker.check_model(result.model, full_check=True)
    assert {node.domain for node in result.model.graph.node} == {""}
    assert b"convopt." not in result.model.SerializeToString()
    assert list(result.model.graph.input) == list(model.graph.input)
    assert result.budget.held_back == 16
    unseen = noise(model, 99, x=(3, 8, 10, 10))
    assert (
        error_of(result.model, model, unseen)
        < 0.4
        < error_of(quantise_every_layer(model), model, unseen)
    )


def test_it_reports_what_quantising_every_layer_would_cost():
    model = touchy_network()
    feeds = feeds_for(model, 32)
    some, every = (convopt.quantise(model, feeds, budget) for budget in (0.4, 100))
    assert every.fully_quantised is None
    full = some.fully_quantised
    assert (full.median_error, full.worst_error, full.bound) == pytest.approx(
        (every.median_error, every.budget.measured_error, every.budget.bound)
    )
    timings = some.timings(0.01)
    assert f"{full}. To quantise more" in " ".join(quantisation_text(some, timings).split())
    assert "All int8" not in quantisation_text(every, timings)
    assert json.loads(quantisation_json(some, timings))["fully_quantised"] == asdict(full)


def test_two_inputs_with_dynamic_sizes(tmp_path):
    graph = Graph()
    left, right = (graph.conv(graph.input(1, 8, "h", "w", name=x), 8, 8) for x in "ab")
    graph.conv(graph.Add(left, right), 8, 8)
    model = graph.model()

    def feed(seed, *size):
        return noise(model, seed, a=(1, 8, *size), b=(1, 8, *size))

    result = convopt.quantise(model, [feed(seed, 8 + seed % 3, 12) for seed in range(16)], 0.2)
    assert all(layer.is_quantised for layer in result.layers)
    assert error_of(result.model, model, feed(99, 21, 5)) < 0.2
    np.savez(tmp_path / "x.npz", a=np.zeros((5, 8, 4, 4)), b=np.zeros((4, 8, 4, 4)))
    with pytest.raises(convopt.ConvoptError, match="has 5 for 'a', 4 for 'b'"):
        convopt.quantise(model, tmp_path / "x.npz", 0.2)


def test_a_detectors_scores_survive_and_verify_shows_when_they_do_not():
    model, feed = detector(), noise(detector(), 99)
    result, ruined = convopt.quantise(model, feeds_for(model, 32), 0.3), quantise_every_layer(model)
    exact = run_reference(model, feed)
    assert in_integers(result.model) == {"stem", "boxes", "scores"}
    assert [output.name for output in result.model.graph.output] == [model.graph.output[0].name]
    for each, is_ruined in ((result.model, False), (ruined, True)):
        error = score_error(convopt.InferenceSession(each).run(None, feed), exact)
        report = convopt.verify(each, feed, model)
        assert (error > 0.3) == is_ruined == any("ruined" in note for note in report.notes)
        assert report.passed
        assert report.output_losses[0].error == pytest.approx(error, 1e-3)


@pytest.mark.parametrize(("groups", "opset"), [(16, 17), (4, 11)])
def test_quiet_channels_keep_their_levels(groups, opset):
    """The tensor between the layers is an output too, under a name that a quantiser makes."""
    graph, sizes = Graph(opset), np.float32([1, 1 / 30, 1 / 30, 1 / 20] * 4)
    weights = graph.normal(16, 8, 1, 1) * sizes[:, None, None, None]
    between = graph.Conv(graph.input(1, 8, 16, 16), weights)
    weights = graph.normal(16, 16 // groups, 3, 3)
    weights /= sizes.reshape(groups, -1).repeat(16 // groups, 0)[..., None, None]
    last = graph.Conv(between, weights, group=groups)
    graph.nodes[0].output[0] = graph.nodes[1].input[0] = "x_scale"
    model = graph.model(last, "x_scale")
    result, feed = convopt.quantise(model, feeds_for(model, 24), 1), noise(model, 0)
    assert len(in_integers(result.model)) == 2
    for ours, exact in zip(*(run_reference(x, feed) for x in (result.model, model)), strict=True):
        assert np.std(ours - exact) < 0.06 * np.std(exact)
    losses = convopt.verify(result.model, feed, model).layer_losses
    assert [0 < loss.alone < 0.06 for loss in losses] == [True, True]


def test_rounded_weights_do_not_shift_the_mean():
    """All but one weight lie 0.4 of a step above a level, and the inputs are positive."""
    graph, weights = Graph(), np.full((4, 64, 1, 1), 0.4, np.float32)
    weights[:, 0] = 127
    graph.Conv(graph.Abs(graph.input(1, 64, 16, 16)), weights)
    model = graph.model()
    result, feed = convopt.quantise(model, feeds_for(model, 16), 2), noise(model)
    (ours,), (exact,) = (run_reference(each, feed) for each in (result.model, model))
    assert abs(np.mean(ours - exact)) < 1  # Uncorrected, it is 63 x 0.4 x 0.8.


@pytest.mark.thorough
def test_the_command(tmp_path, monkeypatch):
    def invoke(*arguments, exit_code=0):
        result = CliRunner().invoke(
            main, [*arguments, "--calibration", "x.npy", "--max-error", "1"]
        )
        assert result.exit_code == exit_code, result.output
        return result.output

    monkeypatch.chdir(tmp_path)
    graph = Graph()
    graph.conv(graph.input(1, 8, 8, 8), 8, 8, name="\x1b[2J")
    onnx.save(model := graph.model(), "m.onnx")
    np.save("x.npy", np.concatenate([feed["x"] for feed in feeds_for(model, 16)]))
    text = invoke("quantize", "m.onnx")
    assert "1 of 1 are in 8 bits" in text
    assert "\x1b" not in text
    assert error_of(onnx.load("m.int8.onnx"), model, noise(model)) < 0.03
    record = json.loads(invoke("quantise", "m.onnx", "-o", "other.onnx", "--json"))
    assert record["speed_up"] == record["float32"]["median"] / record["int8"]["median"]
    assert "is quantised already" in invoke("quantise", "other.onnx", exit_code=2)
    assert "one of the inputs" in invoke("quantise", "m.onnx", "-o", "./m.onnx", exit_code=2)
    assert onnx.load("m.onnx") == model


def test_no_input_file_is_overwritten(tmp_path):
    graph = Graph()
    graph.conv(graph.input(1, 16, 4, 4), 16, 16)
    model, files = graph.model(), [tmp_path / name for name in ("m.onnx", "weights", "x.npy")]
    np.save(files[2], np.concatenate([feed["x"] for feed in feeds_for(model, 16)]))
    onnx.save(graph.model(), files[0], save_as_external_data=True, location="weights")
    before, result = [x.read_bytes() for x in files], convopt.quantise(files[0], files[2], 1)
    for file in files:
        with pytest.raises(convopt.ConvoptError, match="one of the inputs"):
            result.save(file)
    assert [x.read_bytes() for x in files] == before
    result.save(tmp_path / "out.onnx")
    assert error_of(onnx.load(tmp_path / "out.onnx"), model, noise(model)) < 0.03


def test_a_bad_calibration_input_is_named():
    model = touchy_network()
    feeds = feeds_for(model, 8)
    feeds[6]["x"].flat[0] = np.nan
    with pytest.raises(convopt.ConvoptError, match="input 6: input 'x' holds a NaN"):
        convopt.quantise(model, feeds, 1)
    feeds[5] = {"x": feeds[5]["x"][:, :3]}
    with pytest.raises(convopt.ConvoptError, match="input 5: input 'x' must have the shape"):
        convopt.quantise(model, feeds, 1)


@pytest.mark.parametrize(
    ("op", "count", "max_error", "message"),
    [
        ("Relu", 8, 0.1, "has no convolution"),
        ("Conv", 2, 0.1, "at least 3 independent"),
        ("Conv", 8, 1e-3, "within 0.001: allow more error.*every layer in 8 bits gave"),
        ("Conv", 8, -1, "must be a number"),
    ],
)
def test_refusals(op, count, max_error, message):
    graph = Graph()
    getattr(graph, op)(graph.input(1, 8, 8, 8), *[graph.normal(8, 8, 1, 1)] * (op == "Conv"))
    with pytest.raises(convopt.ConvoptError, match=message):
        convopt.quantise(graph.model(), feeds_for(graph.model(), count), max_error)

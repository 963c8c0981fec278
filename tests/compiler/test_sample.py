"""Costing a model whose lengths depend on the data: on a real input, or on a guess."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support.graphs import Graph, assert_close, run_reference

import convopt
from convopt.cli.main import main
from convopt.reports.decisions import summary


def speech_model():
    """Each symbol within `lengths` gives a frame. `voice` picks one of two rows."""
    graph = Graph()
    x = graph.input(1, 32, "symbols")
    lengths = graph.input(1, name="lengths", dtype=np.int64)
    voice = graph.input(1, name="voice", dtype=np.int64)
    x = graph.Add(x, graph.Gather(graph.normal(2, 32, 1), voice))
    places = graph.Range(np.int64(0), graph.Gather(graph.Shape(x), np.int64(2)), np.int64(1))
    mask = graph.Less(places, graph.Reshape(lengths, [-1]))
    kept = graph.Compress(
        graph.foreign(x),
        graph.And(mask, graph.Greater(graph.ReduceMax(x, axes=[0, 1], keepdims=0), -9.0)),
        axis=2,
    )
    graph.Conv(kept, graph.normal(256, 32, 9), pads=[4, 4])
    return graph.model()


FEED = {"x": np.ones((1, 32, 700), np.float32), "lengths": np.array([600]), "voice": np.array([0])}


def frames(compiled):
    return compiled.layers[-1].input_shape[2]


def test_without_a_sample_a_length_is_its_sequences_and_the_report_calls_it_a_guess():
    compiled = convopt.compile(speech_model())
    assert frames(compiled) == 224
    assert "are a guess" in summary(compiled)


def test_a_sample_gives_shapes_and_lengths_and_the_file_keeps_them():
    compiled = convopt.compile(speech_model(), sample=FEED)
    file = compiled.to_onnx()
    for each in (compiled, convopt.load(file), convopt.compile(file, threads=1)):
        assert (each.provenance.input_shapes["x"], frames(each)) == ((1, 32, 700), 600)
        assert "guess" not in summary(each)
    other = convopt.compile(file, input_shapes={"x": (1, 32, 300)})
    assert frames(other) == 300 and "are a guess" in summary(other)
    assert frames(convopt.compile(file, sample=FEED | {"lengths": np.array([500])})) == 500


def test_a_session_takes_a_sample_and_runs_at_other_lengths():
    model, feed = speech_model(), FEED | {"lengths": np.array([9])}
    session = convopt.InferenceSession(model, sample=FEED)
    assert frames(session.compiled) == 600
    assert_close(session.run(None, feed), run_reference(model, feed))


def test_a_sample_may_hold_an_input_that_is_fixed():
    assert frames(convopt.compile(speech_model(), sample=FEED, fix_input={"lengths": 400})) == 400


def test_a_sample_follows_the_interface_to_nhwc():
    graph = Graph()
    x = graph.input(1, 32, 4, "width")
    mask = graph.Greater(graph.ReduceMax(x, axes=[0, 1, 2], keepdims=0), 0.0)
    graph.conv(graph.Compress(x, mask, axis=3), 32, 256)
    x = np.zeros((1, 32, 4, 90), np.float32)
    x[..., :70] = 1
    compiled = convopt.compile(graph.model(), sample={"x": x}, io_layout="nhwc")
    assert [layer.input_shape for layer in compiled.layers if layer.op == "Conv"] == [
        (1, 32, 4, 70)
    ]


@pytest.mark.parametrize("by_name", [True, False])
def test_a_command_reads_it_from_a_file(by_name, tmp_path):
    onnx.save(speech_model(), model := tmp_path / "speech.onnx")
    sample = tmp_path / "sentence.npz"
    np.savez(sample, **FEED) if by_name else np.savez(sample, *FEED.values())
    result = CliRunner().invoke(main, ["inspect", str(model), "--sample", str(sample)])
    assert "1x256x600" in result.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample": {"x": FEED["x"]}}, "sample does not suit it: input 'lengths' is missing"),
        ({"sample": FEED | {"voice": np.zeros(1)}}, "'voice' must be int64"),
        ({"sample": [FEED]}, "must be a feed or a file, not a list"),
        ({"sample": "absent.npz"}, "cannot read absent.npz"),
        ({"sample": FEED, "input_shapes": {"x": (1, 32, 5)}}, r"has \[1, 32, 700\] in the sample"),
    ],
)
def test_a_bad_sample_is_refused(options, message):
    with pytest.raises(convopt.ConvoptError, match=message):
        convopt.compile(speech_model(), **options)

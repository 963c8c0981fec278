"""Kinds of model that are hard to judge: each passes when right, and fails when it is not."""

import numpy as np
import onnx
import pytest
from support.graphs import Graph, noise, with_wrong_weight

import convopt
from convopt.runtime.own_part import LoadedOwnPart
from convopt.runtime.session import Session


def fake_quantised(graph, change):
    """As PyTorch exports a residual block: the first DequantizeLinear has two readers."""

    def rounded(x):
        steps = graph.Clip(graph.QuantizeLinear(x, 0.05, np.uint8(60)), "", np.uint8(127))
        return graph.DequantizeLinear(steps, 0.05, np.uint8(60))

    x = rounded(graph.input(1, 8, 9, 9))
    rounded(graph.Add(graph.Conv(x, graph.normal(8, 8, 1, 1, scale=0.3) * change), x))


def float16_alone(graph, change, x=None):
    x = graph.Cast(x or graph.input(1, 8, 9, 9), to=onnx.TensorProto.FLOAT16)
    y = graph.Conv(x, np.float16(graph.normal(8, 8, 3, 3) * change))
    graph.Cast(y, to=onnx.TensorProto.FLOAT)


def float16_after_a_layer(graph, change):
    float16_alone(graph, change, graph.conv(graph.input(1, 8, 9, 9), 8, 8, 1))


def live_dropout(graph, change, x=None):
    x = graph.foreign(graph.Mul(x or graph.input(1, 8, 9, 9), change))
    graph.foreign(graph.Dropout(x, 0.5, np.array(True)))


def live_dropout_after_a_layer(graph, change):
    live_dropout(graph, change, graph.conv(graph.input(1, 8, 9, 9), 8, 8, 1))


def mean_of_a_normalised_map(graph, change):
    x = graph.conv(graph.input(1, 8, 15, 15), 8, 8, 1)
    offset = np.full(8, change - 1, np.float32)
    mean = graph.GlobalAveragePool(graph.InstanceNormalization(x, graph.normal(8), offset))
    graph.conv(mean, 8, 4, 1, bias=False)


def sum_of_a_normalised_row(graph, change):
    x = graph.LayerNormalization(graph.input(1, 64), np.ones(64, np.float32))
    graph.ReduceSum(graph.Add(x, change - 1))


def normalised_constant_map(graph, change):
    x = graph.Add(graph.Mul(graph.input(1, 8, 15, 15), change - 1), graph.normal(8, 1, 1))
    graph.InstanceNormalization(x, np.ones(8, np.float32), np.zeros(8, np.float32))


def last_state(op_type, gates):
    def build(graph, change):
        weights = graph.normal(1, gates * 6, 8) * change, graph.normal(1, gates * 6, 6)
        x = graph.Relu(graph.input(5, 2, 8))
        _, state = getattr(graph, op_type)(x, *weights, hidden_size=6, outputs=2)
        graph.nodes[-1].output[0] = ""
        graph.MatMul(state, graph.normal(6, 3))

    build.__name__ = op_type
    return build


KINDS = [
    fake_quantised,
    float16_alone,
    float16_after_a_layer,
    live_dropout,
    live_dropout_after_a_layer,
    mean_of_a_normalised_map,
    sum_of_a_normalised_row,
    normalised_constant_map,
    last_state("LSTM", 4),
    last_state("GRU", 3),
]


def model_of(build, change=1.0):
    build(graph := Graph(), change)
    return graph.model()


@pytest.mark.parametrize("build", KINDS, ids=lambda build: build.__name__)
def test_it_passes_when_right_and_a_step_fails_when_not(build):
    assert convopt.verify(model_of(build)).passed
    report = convopt.verify(model_of(build, 1.02), against=model_of(build))
    assert any(row.passed is False for row in report.rows)


@pytest.mark.parametrize(
    "build", [float16_after_a_layer, live_dropout_after_a_layer], ids=lambda build: build.__name__
)
def test_a_wrong_output_fails_although_every_step_is_right(build, monkeypatch):
    run = Session.run
    monkeypatch.setattr(Session, "run", lambda *arguments: [y * 1.02 for y in run(*arguments)])
    assert convopt.verify(model_of(build)).outputs[0].passed is False


def test_cancelling_terms_excuse_no_fault_in_the_session(monkeypatch):
    run = Session.run
    monkeypatch.setattr(Session, "run", lambda *arguments: [y + 1e-2 for y in run(*arguments)])
    assert not convopt.verify(model_of(sum_of_a_normalised_row)).passed


def test_a_wrong_mean_fails_although_its_true_value_is_zero():
    def model(last):
        graph = Graph()
        x = graph.LayerNormalization(graph.input(4, 64), np.ones(64, np.float32))
        graph.MatMul(x, np.float32([[1]] * 63 + [[last]]), name="mean")
        return graph.model()

    assert convopt.verify(model(1)).passed
    assert convopt.verify(model(1.001), against=model(1)).first_failure == "mean"


def through_bfloat16():
    graph = Graph()
    x = graph.Cast(graph.conv(graph.input(1, 16, 20, 20), 16, 32), to=onnx.TensorProto.BFLOAT16)
    graph.conv(graph.Cast(x, to=onnx.TensorProto.FLOAT), 32, 8, name="last")
    return graph.model(), None


def a_nan_that_onnxruntimes_pool_drops():
    graph = Graph()
    x = graph.MaxPool(graph.conv(graph.input(1, 16, 20, 20), 16, 16), kernel_shape=[2, 2])
    graph.conv(x, 16, 8, 1, name="last")
    feeds = noise(graph.model())
    feeds["x"][0, 2, 7, 9] = np.nan
    return graph.model(), feeds


def a_variance_that_overflows():
    graph, ones = Graph(), np.ones(4, np.float32)
    x = graph.InstanceNormalization(graph.input(1, 4, 20, 20), ones, ones)
    graph.conv(x, 4, 8, name="last")
    return graph.model(), {"x": noise(graph.model())["x"] * 1e30}


@pytest.mark.parametrize(
    "make",
    [
        through_bfloat16,
        a_nan_that_onnxruntimes_pool_drops,
        a_variance_that_overflows,
    ],
)
def test_where_the_reference_is_of_little_use_the_steps_still_are(make):
    model, feeds = make()
    assert convopt.verify(model, feeds).passed
    wrong = with_wrong_weight(make()[0], "last")
    assert convopt.verify(wrong, feeds, against=model).first_failure == "last"


def test_results_that_are_all_denormal_are_not_judged():
    graph = Graph()
    graph.conv(graph.input(1, 16, 9, 9), 16, 8, bias=False)
    report = convopt.verify(graph.model(), {"x": noise(graph.model())["x"] * np.float32(1e-40)})
    assert report.passed
    assert "denormal" in report.outputs[0].note


STEEP_ENDINGS = {
    "log magnitude": lambda graph, x: graph.Log(graph.Add(graph.Abs(x), 1e-6)),
    "inverse depth": lambda graph, x: graph.Div(1.0, graph.Add(graph.Relu(x), 1e-4)),
    "large phase": lambda graph, x: graph.Sin(
        graph.Mul(graph.conv(graph.Where(graph.Greater(x, 9.0), 9.0, x), 16, 16), 1e3)
    ),
    "8-bit image": lambda graph, x: graph.Cast(
        graph.Round(graph.Clip(graph.Mul(x, 50.0), 0.0, 255.0)), to=onnx.TensorProto.UINT8
    ),
}
# Each of these outputs is judged by a value before it, or by the steps alone.
HIDING_ENDINGS = {
    "saturated": lambda graph, x: graph.Sigmoid(graph.Add(x, -15.0)),
    "classes": lambda graph, x: graph.ArgMax(x, axis=1),
    "mask": lambda graph, x: graph.Where(graph.Greater(x, 0.0), x, graph.Mul(x, 0.1)),
    "quantised": lambda graph, x: graph.DequantizeLinear(
        graph.QuantizeLinear(x, 0.05, np.uint8(128)), 0.05, np.uint8(128)
    ),
}


def ending_in(ending):
    graph = Graph()
    ending(graph, graph.conv(graph.input(1, 16, 96, 96), 16, 16, name="last"))
    return graph.model()


@pytest.mark.parametrize("ending", STEEP_ENDINGS.values(), ids=STEEP_ENDINGS)
def test_magnified_rounding_passes_and_a_wrong_weight_does_not(ending):
    model = ending_in(ending)
    report = convopt.verify(model, algorithm="winograd_f4")
    assert report.passed
    assert report.rows[0].alone.relative > 1e-4 or report.outputs[0].comparison.relative > 1e-4
    assert not convopt.verify(with_wrong_weight(model, "last"), against=ending_in(ending)).passed


@pytest.mark.parametrize("name", STEEP_ENDINGS | HIDING_ENDINGS)
def test_the_sessions_own_output_is_always_looked_at(name, monkeypatch):
    model, run = ending_in((STEEP_ENDINGS | HIDING_ENDINGS)[name]), Session.run
    compiled = convopt.compile(model, algorithm="direct")
    assert convopt.verify(compiled).passed
    monkeypatch.setattr(Session, "run", lambda *arguments: [np.roll(*run(*arguments), 1)])
    assert not convopt.verify(compiled).passed


def test_a_wide_softmax_over_the_wrong_axes_fails():
    def heatmaps(axis):
        graph = Graph(opset=11)
        graph.Softmax(graph.conv(graph.Mul(graph.input(1, 3, 256, 256), 0.2), 3, 4), axis=axis)
        return graph.model()

    assert convopt.verify(heatmaps(2)).passed
    assert not convopt.verify(heatmaps(1), against=heatmaps(2)).passed


def vocoder(has_branch_cut=True):
    """As in a speech model: a pitch adds up to a large phase, whose waves give an angle."""
    graph = Graph()
    pitch = graph.Softmax(graph.conv(graph.input(1, 16, 4, 200), 16, 16, name="before"), axis=1)
    phase = graph.CumSum(graph.foreign(pitch), 3)
    waves = graph.conv(graph.Sin(graph.Mul(phase, 3e5)), 16, 16, 1)
    real, imaginary = graph.Split(waves, [8, 8], axis=1, outputs=2)
    angle = graph.Atan(graph.Div(imaginary, real))
    if has_branch_cut:
        angle = graph.Where(graph.Less(real, 0.0), graph.Add(angle, 3.14), angle)
    graph.conv(angle, 8, 8, name="after")
    return graph.model()


ALL_LAYERS_KEPT = {"algorithm": "direct"}  # A forced layer is never handed over to save time.


@pytest.mark.parametrize("has_branch_cut", [False, True])
def test_rounding_that_several_steps_magnify_leaves_the_output_unjudged(has_branch_cut):
    report = convopt.verify(vocoder(has_branch_cut), **ALL_LAYERS_KEPT)
    assert report.passed
    assert report.outputs[0].comparison.relative > 0.1
    assert report.outputs[0].passed is None


@pytest.mark.parametrize("layer", ["before", "after"])
def test_a_wrong_weight_on_either_side_of_magnified_rounding_fails(layer):
    wrong = with_wrong_weight(vocoder(), layer)
    assert convopt.verify(wrong, against=vocoder(), **ALL_LAYERS_KEPT).first_failure == layer


@pytest.mark.parametrize("has_branch_cut", [False, True])
def test_magnified_rounding_hides_no_fault_of_a_whole_part(has_branch_cut, monkeypatch):
    """Like a wrong memory plan, this fault vanishes when the tensors between steps are kept."""
    model, run = vocoder(has_branch_cut), LoadedOwnPart.run
    (pitch,) = model.graph.node[1].output

    def run_wrongly(part, arrays):
        is_whole = (part.inputs, part.outputs) == (("x",), (pitch,))
        return [y * np.float32(1.02) if is_whole else y for y in run(part, arrays)]

    monkeypatch.setattr(LoadedOwnPart, "run", run_wrongly)
    report = convopt.verify(model, **ALL_LAYERS_KEPT)
    (output,) = report.outputs
    assert "does not give what its steps give" in output.note
    assert report.first_failure == output.name

from dataclasses import astuple

import numpy as np
import onnx
import pytest
from support.graphs import BACKENDS, MOBILENET, RESNET, Graph, noise, with_wrong_weight

import convopt
from convopt.arithmetic.comparison import compare, tolerance_for


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("path", [MOBILENET, RESNET], ids=lambda path: path.stem)
def test_a_right_model_passes_with_every_step_checked(path, backend):
    report = convopt.verify(path, backend=backend)
    assert (report.passed, report.first_failure, report.notes) == (True, None, ())
    assert len(report.rows) == len({layer.step for layer in convopt.compile(path).layers})
    for row in report.rows:
        assert row.passed
        assert max(row.alone.relative, row.accumulated.relative) < 1e-5
        if any(row.algorithms):
            assert 0 < row.error_to_float64 < 1e-5
            assert 0 < row.reference_error_to_float64 < 1e-5


@pytest.mark.thorough
@pytest.mark.parametrize(
    "layer", ["stem", "block2.expand", "block2.depthwise", "block2.project", "logits"]
)
def test_a_planted_weight_is_traced_to_its_layer_even_inside_a_fused_step(layer):
    file = with_wrong_weight(convopt.compile(MOBILENET).to_onnx(), layer)
    report = convopt.verify(file, against=MOBILENET)
    assert (report.passed, report.first_failure) == (False, layer)
    assert sum(row.passed is False for row in report.rows) == 1

    alone = convopt.verify(file)
    assert alone.passed
    assert "Only the kernels" in alone.notes[0]


def test_steps_that_onnxruntime_ran_are_not_agreement():
    graph = Graph()
    graph.foreign(graph.conv(graph.input(1, 4, 5, 5), 4, 4))
    report = convopt.verify(graph.model())
    assert [(row.engine, row.passed) for row in report.rows] == [
        ("convopt", True),
        ("onnxruntime", None),
    ]


def test_a_fault_in_a_step_that_onnxruntime_ran_is_still_named():
    def model():
        graph = Graph()
        x = graph.conv(graph.input(1, 4, 5, 5), 4, 4)
        graph.conv(
            graph.LRN(
                graph.Einsum(x, graph.normal(5), equation="nchw,w->nchw", name="foreign"), size=3
            ),
            4,
            4,
        )
        return graph.model()

    assert (
        convopt.verify(with_wrong_weight(model(), "foreign"), against=model()).first_failure
        == "foreign"
    )


def test_float64_decides_where_onnxruntime_is_the_inexact_one():
    graph = Graph()
    x = graph.Conv(
        graph.input(1, 8, 9, 9), graph.normal(4, 8, 1, 1, scale=0.1), np.full(4, -15, np.float32)
    )
    graph.Mul(graph.Sigmoid(x), 255.0)
    report = convopt.verify(graph.model())
    (row,) = report.rows
    assert report.passed
    assert row.error_to_float64 < 1e-5 < 1e-4 < row.reference_error_to_float64


def test_an_output_that_is_all_nan_is_no_agreement():
    graph = Graph()
    graph.conv(graph.Sqrt(graph.conv(graph.input(1, 8, 5, 5), 8, 8)), 8, 8)
    with pytest.raises(convopt.ConvoptError, match="never finite"):
        convopt.verify(graph.model())


def saturated_detector():
    graph = Graph()
    x = graph.conv(graph.input(1, 8, 12, 12), 8, 8)
    graph.Sigmoid(
        graph.Conv(x, graph.normal(1, 8, 1, 1, scale=0.1), np.float32([-15]), name="head")
    )
    return graph.model()


def test_a_saturated_sigmoid_raises_no_false_alarm_and_hides_no_fault():
    report = convopt.verify(saturated_detector())
    assert report.passed
    assert "saturated" in report.outputs[0].note
    wrong = with_wrong_weight(saturated_detector(), "head")
    assert convopt.verify(wrong, against=saturated_detector()).first_failure == "head"


def test_both_sides_get_the_same_random_draws():
    graph = Graph()
    x = graph.conv(graph.input(1, 4, 5, 5), 4, 4)
    graph.conv(graph.Add(x, graph.RandomNormalLike(x)), 4, 4)
    assert convopt.verify(graph.model()).passed


def test_token_ids_are_asked_for():
    graph = Graph()
    graph.Gather(graph.normal(5, 3), graph.input(4, name="ids", dtype=np.int64))
    with pytest.raises(convopt.ConvoptError, match=r"'ids'.*--input"):
        convopt.verify(graph.model())
    assert convopt.verify(graph.model(), {"ids": np.array([0, 4, 2, 2])}).passed


@pytest.mark.thorough
def test_a_quantised_model_is_measured_against_its_float_source(tmp_path):
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([noise(onnx.load(MOBILENET))])

        def get_next(self):
            return next(self.batches, None)

    convopt.compile(MOBILENET).save(tmp_path / "float.onnx")
    quantization.quantize_static(
        tmp_path / "float.onnx", tmp_path / "int8.onnx", Calibration(), per_channel=True
    )
    compiled = convopt.compile(tmp_path / "int8.onnx")
    assert all(layer.convolution.integers for layer in compiled.layers if layer.op == "Conv")
    report = convopt.verify(tmp_path / "int8.onnx")
    assert report.passed
    assert report.outputs[0].spread > 0 or report.outputs[0].comparison.relative == 0
    report = convopt.verify(tmp_path / "int8.onnx", against=tmp_path / "float.onnx")
    assert report.passed
    assert "stem" in [loss.layer for loss in report.layer_losses if loss.alone]


def test_compile_falls_back_from_an_algorithm_that_breaks_the_tolerance():
    """The weights ignore a large pattern exactly, but a transform rounds it into the result."""
    graph = Graph()
    weights = np.zeros((8, 8, 3, 3), np.float32)
    weights[..., 2, 2] = graph.normal(8, 8)
    graph.Conv(graph.input(1, 8, 8, 8), weights, name="touchy")
    model = graph.model()
    feeds = noise(model)
    feeds["x"][..., 1, :] *= 1e4
    assert not convopt.verify(model, feeds, algorithm="winograd_f6").passed
    compiled = convopt.compile(model, algorithm="winograd_f6", verify=feeds)
    assert compiled.verification.passed
    assert compiled.layers[0].algorithm != "winograd_f6"
    assert "fell back from winograd_f6" in convopt.load(compiled.to_onnx()).layers[0].reason


def test_comparison_counts_ulps_across_zero_and_sees_nan():
    tiny = np.float32(1e-45)
    comparison = compare(
        np.float32([1, np.nextafter(np.float32(2), 3), -tiny, np.nan]),
        np.float32([1, 2, tiny, np.nan]),
    )
    assert (comparison.identical, comparison.median_ulp, comparison.max_ulp) == (0.5, 0.5, 2)
    assert comparison.relative == 2.0**-23
    assert compare(np.float32([np.nan, 1]), np.float32([0, 1])).relative == np.inf


def near_ties(choose="ArgMax", shift=0.0):
    """Pairs of channels that are equal but for rounding, since they sum in opposite orders."""
    graph = Graph()
    x, weights = graph.input(1, 16, 24, 24), graph.normal(4, 16, 3, 3)
    weights[0, 0] += shift
    flipped = graph.Gather(x, np.arange(16)[::-1], axis=1)
    halves = graph.Conv(x, weights, name="first"), graph.Conv(flipped, weights[:, ::-1])
    mask = getattr(graph, choose)(graph.Concat(*halves, axis=1), axis=1, name="choose")
    return graph.model(mask, graph.Gather(graph.normal(8), mask))


def test_near_ties_raise_no_false_alarm_and_hide_no_fault():
    report = convopt.verify(near_ties(), algorithm="winograd_f4")
    assert report.passed
    assert all("before its ArgMax" in output.note for output in report.outputs)
    for wrong, layer in (near_ties("ArgMin"), "choose"), (near_ties(shift=0.01), "first"):
        report = convopt.verify(wrong, against=near_ties(), algorithm="winograd_f4")
        assert [output.passed for output in report.outputs] == [False, False]
        assert report.first_failure == layer


@pytest.mark.parametrize("spread", [0, 1e-3, 1, np.inf])
def test_no_spread_lets_just_any_result_pass(spread):
    assert tolerance_for(spread, np.zeros(1, np.float32)) <= 0.1
    assert tolerance_for(spread, np.zeros(1, np.int64)) == 0


def test_a_large_comparison_misses_nothing():
    reference = np.random.default_rng(0).standard_normal(300_000, np.float32)
    ours = np.nextafter(reference, np.float32(np.inf))
    ours[-1], reference[-1], ours[:30_000] = 9, 10, reference[:30_000]
    comparison = compare(ours, reference)
    assert astuple(comparison) == (0.1, 1, 2**20, 1, 0.1)


def test_a_mask_does_not_pass_off_other_indices_as_near_ties():
    def model(seed):
        graph, mask = Graph(seed=seed), np.float32([-1e9] * 12 + [0] * 8)
        graph.ArgMax(
            graph.Add(graph.MatMul(graph.input(50, 16), graph.normal(16, 20)), mask), axis=1
        )
        return graph.model()

    assert convopt.verify(model(0)).passed
    assert not convopt.verify(model(1), against=model(0)).passed

"""Faults that large values would hide, and right steps that small values must not fail."""

import json
import re
from functools import partial
from math import inf

import numpy as np
import pytest
from support.graphs import BACKENDS, Graph, Indifferent, noise, run_reference, structure

import convopt
from convopt.algorithms.catalogue import ALGORITHMS
from convopt.algorithms.direct import Direct
from convopt.arithmetic.comparison import scaled_error
from convopt.graph.importer import import_model
from convopt.reports.data import verification_json
from convopt.reports.verification import verification_text
from convopt.runtime.session import Session
from convopt.verification.products import ExactProduct


def with_loud_start(model):
    """The first rows of a map, or of a matrix, are a million times as loud as the rest."""
    feeds = noise(model)
    np.moveaxis(feeds["x"], 0 if feeds["x"].ndim == 2 else 2, 0)[:2] *= 1e6
    return feeds


def plant_leak(monkeypatch, kind):
    """Every value feels the largest, by about as much as it does in a transform."""
    compute = kind.compute

    def leaky(self, *arguments):
        result = compute(self, *arguments)
        return result + 1e-6 * np.abs(result).max() if type(self) is kind else result

    monkeypatch.setattr(kind, "compute", leaky)


PRODUCTS = {
    "Conv": lambda graph: graph.conv(graph.input(1, 8, 12, 12), 8, 8, name="layer"),
    "ConvTranspose": lambda graph: graph.ConvTranspose(
        graph.input(1, 8, 9, 9), graph.normal(8, 4, 4, 4), strides=[2, 2], name="layer"
    ),
    "Gemm": lambda graph: graph.Gemm(
        graph.input(6, 16), graph.normal(8, 16), graph.normal(8), transB=1, alpha=-2.0, name="layer"
    ),
    "MatMul": lambda graph: graph.MatMul(graph.input(6, 16), graph.normal(16, 8), name="layer"),
}


@pytest.mark.parametrize("op", PRODUCTS)
def test_a_loud_region_hides_no_leak_into_a_quiet_one(op, monkeypatch):
    graph = Graph()
    graph.Relu(PRODUCTS[op](graph))
    model = graph.model()
    algorithm = "direct" if "Conv" in op else "gemm"
    compiled = convopt.compile(model, algorithm=algorithm if "Conv" in op else None)
    for backend in BACKENDS:
        (row,) = convopt.verify(compiled, with_loud_start(model), backend=backend).rows
        assert row.passed
        assert 0 < row.pixel_error < 1e-6

    plant_leak(monkeypatch, ALGORITHMS[algorithm].algorithm)
    report = convopt.verify(compiled, with_loud_start(model), backend="numpy")
    (row,) = report.rows
    assert row.alone.relative < 1e-5
    assert (report.passed, report.first_failure) == (False, "layer")
    assert json.loads(verification_json(report))["rows"][0]["pixel_error"] == row.pixel_error > 1e-2
    header, cells = (line.split() for line in verification_text(report).splitlines()[:2])
    assert header[-1] == "pixel"
    assert float(cells[-2]) == pytest.approx(row.pixel_error, rel=0.5)


@pytest.mark.parametrize("op", PRODUCTS)
def test_a_leak_that_noise_would_hide_is_found_when_no_input_is_given(op, monkeypatch):
    PRODUCTS[op](graph := Graph())
    compiled = convopt.compile(graph.model(), algorithm="direct" if "Conv" in op else None)
    assert convopt.verify(compiled, backend="numpy").passed
    plant_leak(monkeypatch, ALGORITHMS["direct" if "Conv" in op else "gemm"].algorithm)
    assert convopt.verify(compiled, noise(graph.model()), backend="numpy").passed
    report = convopt.verify(compiled, backend="numpy")
    assert report.first_failure == "layer"
    assert "silent and loud" in report.rows[0].note


def chain(shift=0.0):
    graph = Graph()
    x = graph.input(2, 8, 16, 16)
    y = graph.HardSwish(graph.batch_norm(graph.conv(x, 8, 16, 1, name="expand"), 16))
    weights, bias = graph.normal(16, 1, 3, 3), graph.normal(16) + np.float32(shift)
    y = graph.Relu(graph.Conv(y, weights, bias, group=16, pads=[1] * 4, name="depthwise"))
    graph.Add(graph.conv(y, 16, 8, 1, name="project"), x)
    return graph.model()


def test_a_wrong_bias_shows_in_the_quiet_part_of_a_chain():
    feeds = with_loud_start(chain())
    right, wrong = (convopt.compile(chain(shift), cost_model=Indifferent) for shift in (0, 0.5))
    assert structure(right)[0].count("Conv") == 3
    assert convopt.verify(right, feeds, chain()).passed
    report = convopt.verify(wrong, feeds, chain())
    assert report.outputs[0].passed
    assert (report.passed, report.first_failure) == (False, "depthwise")


def test_a_fault_in_a_late_image_of_a_large_batch_is_found():
    def model(slope):
        graph = Graph()
        graph.LeakyRelu(graph.input(9, 16, 64, 64), alpha=slope)
        return graph.model()

    x = np.abs(noise(model(0.1))["x"])
    x[-1, -1, -1, -1] = -1e-4
    assert not convopt.verify(model(0.2), {"x": x}, model(0.1)).passed


OTHERS = {
    "Add": lambda graph, x, change: graph.Add(x, 1 + change),
    "Mul": lambda graph, x, change: graph.Mul(graph.Add(x, change), graph.Sigmoid(x)),
    "Pad": lambda graph, x, change: graph.Pad(x, np.array([0, 0, 1, 1] * 2), change),
    "Pool": lambda graph, x, change: graph.AveragePool(
        graph.Pad(x, np.array([0] * 6 + [1, 0]), change), kernel_shape=[2, 2]
    ),
}


@pytest.mark.parametrize("op", OTHERS)
def test_large_values_hide_no_fault_in_a_step_that_is_no_product(op):
    def model(change):
        graph = Graph()
        OTHERS[op](graph, graph.input(1, 4, 12, 12), change)
        return graph.model()

    feeds = with_loud_start(model(0.0))
    assert convopt.verify(model(0.0), feeds).passed
    report = convopt.verify(model(0.1), feeds, model(0.0))
    assert max(row.alone.relative for row in report.rows if row.alone) < 1e-5
    assert not report.passed


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_loud_channel_hides_no_fault_in_a_resize(mode):
    def model(positions):
        graph = Graph()
        scales, x = np.float32([1, 1, 1.7, 2]), graph.input(1, 4, 12, 12)
        graph.Resize(x, "", scales, mode=mode, coordinate_transformation_mode=positions)
        return graph.model()

    right = model("half_pixel")
    assert convopt.verify(right, with_loud_start(right)).rows[0].passed
    feeds = noise(right)
    feeds["x"][:, 0] = 1e6
    (row,) = convopt.verify(model("asymmetric"), feeds, right).rows
    assert row.alone.relative < 1e-5
    assert row.passed is False


@pytest.mark.parametrize("value", [np.nan, inf, -9999, 1e37, 1e-40])
@pytest.mark.parametrize("op", ["Conv", "MatMul"])
def test_a_sentinel_beside_silence_fails_no_plain_sum(op, value):
    graph = Graph()
    graph.Tanh(PRODUCTS[op](graph))
    feeds = noise(graph.model())
    feeds["x"][..., :5, :] = 0
    feeds["x"][..., 0, 0] = value
    options = {"algorithm": "direct"} if op == "Conv" else {}
    assert convopt.verify(graph.model(), feeds, **options).rows[0].passed


def test_a_pixels_scale_is_its_largest_sum_of_sizes():
    graph = Graph()
    weights, bias = graph.normal(6, 2, 3, 2), graph.normal(6)
    shape = {"group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}
    graph.Conv(graph.input(2, 4, 9, 8), weights, bias, **shape)
    sizes = Graph()
    sizes.Conv(sizes.Abs(sizes.input(2, 4, 9, 8)), np.abs(weights), np.abs(bias), **shape)
    feeds = noise(graph.model())
    exact = ExactProduct(import_model(graph.model()).graph[0], [feeds["x"], weights, bias])
    np.testing.assert_allclose(exact.truth, run_reference(graph.model(), feeds)[0], atol=1e-5)
    expected = run_reference(sizes.model(), feeds)[0].max(1, keepdims=True)
    np.testing.assert_allclose(exact.scale, expected, rtol=1e-5)


def test_a_nan_is_an_error_only_where_the_truth_is_finite():
    truth = np.array([np.nan, 1.0])
    assert scaled_error(np.float32([np.nan, 1.5]), [truth], 2.0) == 0.25
    assert scaled_error(np.float32([np.nan, np.nan]), [truth], 2.0) == inf


def detector(bias):
    graph = Graph()
    x = graph.Reshape(graph.input(1, 8, 6, 6), np.array([1, 8, 36]))
    boxes = graph.Mul(graph.Sigmoid(graph.Conv(x, graph.normal(4, 8, 1))), 640.0)
    logits = graph.Conv(x, graph.normal(3, 8, 1, scale=0.3), np.full(3, bias, np.float32))
    graph.Transpose(graph.Concat(boxes, graph.Sigmoid(logits), axis=1), perm=[0, 2, 1])
    return graph.model()


@pytest.mark.parametrize("bias", [0, -15], ids=["usual", "saturated"])
def test_a_detectors_boxes_do_not_hide_its_scores(bias, monkeypatch):
    assert convopt.verify(detector(bias)).passed
    (output,) = convopt.verify(detector(bias + 0.01), against=detector(bias)).outputs
    assert output.passed is False

    run = Session.run

    def with_wrong_scores(*arguments):
        (y,) = run(*arguments)
        y[0, -1, -1] += 0.01
        return [y]

    monkeypatch.setattr(Session, "run", with_wrong_scores)
    report = convopt.verify(detector(bias))
    assert all(row.passed for row in report.rows)
    assert not report.passed
    assert "of its part" in report.outputs[0].note


def test_a_concat_that_swaps_two_small_parts_fails():
    def model(order):
        graph = Graph()
        x = graph.input(1, 4, 5)
        parts = [graph.Mul(x, 1e6), graph.Relu(x), graph.Abs(x)]
        graph.Concat(*(parts[index] for index in order), axis=1, name="join")
        return graph.model()

    assert convopt.verify(model([0, 2, 1]), against=model([0, 1, 2])).first_failure == "join"


def test_compile_falls_back_from_a_layer_whose_quiet_pixels_are_wrong(monkeypatch):
    graph = Graph()
    graph.conv(graph.input(1, 8, 12, 12), 8, 8, name="layer")
    feeds = with_loud_start(graph.model())
    plant_leak(monkeypatch, ALGORITHMS["winograd_f2"].algorithm)
    in_numpy = partial(convopt.verify, backend="numpy")
    monkeypatch.setattr("convopt.verification.fallback.verify", in_numpy)
    compiled = convopt.compile(graph.model(), algorithm="winograd_f2", verify=feeds)
    assert compiled.verification.passed
    assert compiled.layers[0].algorithm == Direct.name
    error = re.search(r"its error of (\S+)", compiled.layers[0].reason)[1]
    assert float(error) > 1e-2

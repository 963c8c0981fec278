"""Quantised networks, as onnxruntime's quantiser writes them, stay in 8 bits and stay right."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from support.graphs import (
    BACKENDS,
    MOBILENET,
    WIDTHS,
    Graph,
    Indifferent,
    noise,
    run_reference,
    structure,
)
from support.guards import guarded
from support.quantised import any_bytes, float_network, quantise, quantised_network

import convopt
from convopt.algorithms.matrix_algorithm import MatrixAlgorithm
from convopt.kernels.lookup import Table

SETTINGS = [
    ("qdq", "uint8", True, True),
    ("qdq", "int8", False, True),
    ("qdq", "int8", True, False),
    ("operator", "uint8", True, True),
    ("operator", "int8", False, True),
    ("operator", "uint8", True, False),
]


def float_results(compiled):
    """The operators whose results are stored as floats."""
    facts, nodes = compiled.evaluation.facts, {node.name: node for node in compiled.model.graph}
    last = {
        node.metadata_props.get("convopt.epilogue_of", name): node for name, node in nodes.items()
    }
    results = {layer.name: facts[last[layer.name].outputs[0].name] for layer in compiled.layers}
    return [nodes[name].op_type for name, fact in results.items() if fact.dtype == np.float32]


@pytest.mark.thorough
@pytest.mark.parametrize("settings", SETTINGS)
def test_only_the_output_is_float_and_every_step_verifies(settings):
    model = quantised_network(*settings)
    compiled = convopt.compile(model, strict=True)
    assert float_results(compiled) == ["DequantizeLinear"]
    assert all(layer.convolution.integers for layer in compiled.layers if layer.convolution)
    report = convopt.verify(model)
    assert [row.passed for row in report.rows] == [True] * len(report.rows)


@pytest.mark.thorough
@pytest.mark.parametrize("settings", SETTINGS[::2])
def test_every_form_gives_the_same_bits(settings):
    model = quantised_network(*settings)
    feeds = noise(model, x=(3, 3, 37, 30))
    expected = convopt.compile(model, disable=["fuse_vertical"]).session("numpy").run(None, feeds)
    assert len(np.unique(expected)) > 8
    with guarded():
        for target in WIDTHS[:1] if settings != SETTINGS[0] else WIDTHS:
            session = convopt.compile(model, target=target).session(threads=2)
            np.testing.assert_array_equal(session.run(None, feeds), expected)
    for fused in (False, True):
        file = convopt.compile(model).to_onnx(fused)
        onnx.checker.check_model(file)
        np.testing.assert_array_equal(run_reference(file, feeds), run_reference(model, feeds))
        np.testing.assert_array_equal(convopt.load(file).session().run(None, feeds), expected)


@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[3]])
def test_onnxruntime_finds_the_same_integer_operators_in_the_annotated_file(settings, tmp_path):
    def optimised(model):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
        outputs = onnxruntime.InferenceSession(model.SerializeToString(), options).run(
            None, noise(model)
        )
        nodes = onnx.load(options.optimized_model_filepath).graph.node
        return Counter(node.op_type for node in nodes), outputs[0].tolist()

    source = quantised_network(*settings)
    assert optimised(convopt.compile(source).to_onnx()) == optimised(source)
    assert optimised(source)[0]["QLinearConv"] == 8


@pytest.mark.parametrize("target", WIDTHS)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_hard_swish_keeps_its_inner_rounding(dtype, target):
    graph, zero = Graph(), dtype(7)
    x = graph.DequantizeLinear(graph.input(1, 75, 3, 5, dtype=dtype), 0.031, zero)
    gate = graph.QuantizeLinear(graph.HardSigmoid(x, alpha=1 / 6), 0.11, zero)
    graph.QuantizeLinear(graph.Mul(x, graph.DequantizeLinear(gate, 0.11, zero)), 0.023, zero)
    model, feeds = graph.model(), {"x": np.arange(1125).astype(dtype).reshape(1, 75, 3, 5)}
    compiled = convopt.compile(model, target=target)
    assert [layer.reason for layer in compiled.layers] == ["runs on the table kernel"]
    with guarded():
        for backend in BACKENDS:
            actual = compiled.session(backend).run(None, feeds)
            np.testing.assert_array_equal(actual, run_reference(model, feeds))


@pytest.mark.parametrize("other", [(2, 5, 4, 5), (1, 5, 1, 1), (2, 1, 4, 5), (4, 1), ()])
@pytest.mark.parametrize("op_type", ["Add", "Mul"])
def test_arithmetic_gives_the_bits_of_its_graph_in_either_form(op_type, other):
    models = []
    for is_operator in (False, True):
        graph = Graph()
        a = graph.input(2, 5, 4, 5, dtype=np.int8), 0.05, np.int8(3)
        b = graph.input(*other, name="b", dtype=np.int8), 0.02, np.int8(-20)
        if is_operator:
            getattr(graph, f"QLinear{op_type}")(*b, *a, 0.07, np.int8(-1), domain="com.microsoft")
        else:
            real = getattr(graph, op_type)(graph.DequantizeLinear(*b), graph.DequantizeLinear(*a))
            graph.QuantizeLinear(real, 0.07, np.int8(-1))
        models.append(graph.model())
    models[1].graph.output[0].type.CopyFrom(models[0].graph.output[0].type)
    feeds = {
        "x": any_bytes(graph.random, np.int8, 2, 5, 4, 5),
        "b": any_bytes(graph.random, np.int8, *other),
    }
    for model in models:
        for backend in BACKENDS:
            actual = convopt.InferenceSession(model, backend=backend, strict=True).run(None, feeds)
            np.testing.assert_array_equal(actual, run_reference(models[0], feeds))


def test_depthwise_and_pointwise_layers_share_a_step():
    compiled = convopt.compile(quantise(onnx.load(MOBILENET)), cost_model=Indifferent())
    assert any(step.count("Conv") > 1 for step in structure(compiled))
    assert {layer.layout for layer in compiled.layers if layer.op == "Conv"} == {"NHWC"}


@pytest.mark.parametrize(("kernel", "layer"), [(MatrixAlgorithm, "Conv"), (Table, "HardSigmoid")])
def test_verify_finds_a_planted_fault(kernel, layer, monkeypatch):
    """An error of one in each sum is far under a quantum, yet shows against QLinearConv."""
    pack = kernel.pack

    def faulty(self, parameters, target):
        first, *others = pack(self, parameters, target)
        return [first + (first < first.max()), *others]

    monkeypatch.setattr(kernel, "pack", faulty)
    model = quantised_network(*SETTINGS[0])
    report, layers = convopt.verify(model), convopt.compile(model).layers
    assert not report.passed
    assert next(each.op for each in layers if each.name == report.first_failure) == layer


def test_verify_says_how_often_a_step_is_one_quantum_off():
    graph, scale = Graph(), np.float32(0.1)
    x = graph.DequantizeLinear(graph.input(1, 64, 40, 40, dtype=np.uint8), scale, np.uint8(128))
    weights = graph.DequantizeLinear(graph.random.integers(-2, 3, (8, 64, 1, 1), np.int8), scale)
    graph.QuantizeLinear(
        graph.Conv(x, weights), scale, np.uint8(128)
    )  # a tenth of the sums are ties
    report = convopt.verify(graph.model())
    assert report.passed
    assert f"{1 - report.rows[0].alone.identical:.2%} are one quantum" in report.rows[0].note


def test_dynamic_quantisation(tmp_path):
    onnx.save(float_network(), tmp_path / "float.onnx")
    quantization.quantize_dynamic(
        tmp_path / "float.onnx",
        tmp_path / "dynamic.onnx",
        weight_type=quantization.QuantType.QUInt8,
    )
    model = onnx.load(tmp_path / "dynamic.onnx")
    assert {"ConvInteger", "MatMulInteger"} <= {node.op_type for node in model.graph.node}
    actual = convopt.InferenceSession(model).run(None, noise(model))
    expected = run_reference(model, noise(model))
    np.testing.assert_allclose(actual, expected, atol=0.01 * np.abs(expected).max())
    assert convopt.verify(model).passed


def test_a_layer_may_read_what_is_made_after_its_first_node():
    graph, zero = Graph(), np.uint8(128)
    x = graph.input(1, 4, 5, 5, dtype=np.uint8)
    early = graph.Tanh(graph.DequantizeLinear(x, 0.02, zero))
    late = graph.DequantizeLinear(graph.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4), 0.01, zero)
    graph.QuantizeLinear(graph.Sub(early, late), 0.03, zero)
    compiled = convopt.compile(graph.model())
    assert len(compiled.layers) == 2
    assert convopt.verify(convopt.load(compiled.to_onnx()), against=graph.model()).passed


def test_onnxruntimes_own_quantising_is_judged_by_steps_too():
    graph = Graph()
    x = graph.conv(graph.input(1, 8, 9, 9), 8, 8)
    steps = graph.QuantizeLinear(x, 0.1, np.uint8(128), domain="com.microsoft")
    graph.DequantizeLinear(steps, 0.1, np.uint8(128), domain="com.microsoft")
    model = graph.model()
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    assert convopt.verify(model).outputs[0].passed is None


def test_a_product_over_many_axes_stays_in_8_bits():
    graph = Graph()
    graph.MatMul(graph.input(2, 5, 7, 24), graph.normal(24, 40))
    model = quantise(graph.model())
    (layer,) = (layer for layer in convopt.compile(model).layers if layer.op == "MatMul")
    assert layer.convolution.integers
    assert all(convopt.verify(model, backend=backend).passed for backend in BACKENDS)

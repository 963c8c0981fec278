"""16-bit activations, onnxruntime's own quantising nodes, and what PyTorch's QAT exports."""

import numpy as np
import onnx
import pytest
from support.graphs import ALL_BACKENDS, WIDTHS, Graph, noise, run_reference
from support.quantised import quantised_network

import convopt

MICROSOFT = {"domain": "com.microsoft"}


def rounded(graph, x, scale, zero, **attributes):
    steps = graph.QuantizeLinear(x, scale, zero, **attributes)
    return graph.DequantizeLinear(steps, scale, zero, **attributes)


def model_with_output(graph, dtype=onnx.TensorProto.FLOAT):
    model = graph.model()
    model.graph.output[0].type.tensor_type.elem_type = dtype
    return model


def assert_within_a_quantum(model, quantum, **options):
    """Every executor is near onnxruntime, and nearly all of its values are the same."""
    compiled, feed = convopt.compile(model, strict=True, **options), noise(model)
    assert not any("NumPy" in layer.reason for layer in compiled.layers)
    (expected,) = run_reference(model, feed)
    assert len(np.unique(expected)) > 20
    reopened = convopt.load(compiled.to_onnx(fused=True))
    for backend in ALL_BACKENDS:
        errors = np.abs(reopened.session(backend, 2).run(None, feed)[0] - expected)
        assert errors.max() < 1.01 * quantum and (errors > 0).mean() < 0.02
    assert convopt.verify(compiled, against=model).passed
    return compiled


@pytest.mark.parametrize("target", WIDTHS[:3], ids=lambda target: f"{target.lanes} lanes")
@pytest.mark.parametrize(
    ("zero", "opset", "domain"), [(np.uint16(40000), 21, {}), (np.int16(-7), 17, MICROSOFT)]
)
def test_16_bit_activations(zero, opset, domain, target):
    graph = Graph(opset)
    x = rounded(graph, graph.input(1, 5, 9, 11), 2.0**-14, zero, **domain)  # Some saturate.
    x = rounded(graph, graph.MaxPool(x, kernel_shape=[2, 2]), 2.0**-13, zero, **domain)
    rounded(graph, graph.conv(x, 5, 19), 2.0**-10, zero, **domain)
    compiled = assert_within_a_quantum(model_with_output(graph), 2.0**-10, target=target)
    assert {layer.layout for layer in compiled.layers[2:-2]} == {"NHWC"}


def test_onnxruntimes_own_nodes_make_the_same_layers():
    model, twin = quantised_network(), onnx.ModelProto()
    twin.CopyFrom(model)
    for node in twin.graph.node:
        if node.op_type.endswith("uantizeLinear"):
            node.domain = "com.microsoft"
    twin.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    ours, theirs = (convopt.compile(each, strict=True) for each in (twin, model))
    assert [each.convolution for each in ours.layers] == [
        each.convolution for each in theirs.layers
    ]
    feed = noise(model)
    np.testing.assert_equal(ours.session().run(None, feed), theirs.session().run(None, feed))
    np.testing.assert_equal(run_reference(ours.to_onnx(), feed), run_reference(twin, feed))
    assert convopt.verify(twin).passed


def test_such_a_node_without_a_scale_is_refused():
    graph = Graph()
    graph.QuantizeLinear(graph.input(4), **MICROSOFT)
    with pytest.raises(convopt.ConvoptError, match="a tensor, a scale and a zero point"):
        convopt.compile(model_with_output(graph, onnx.TensorProto.UINT8), strict=True)


def trained_layer(kind):
    graph, shape = Graph(), (19, 19) if kind == "linear" else (19, 19, 3, 3)
    x = graph.input(*(7, 19) if kind == "linear" else (2, 19, 9, 11))
    x = graph.Cast(graph.QuantizeLinear(x, 0.03, np.uint8(120)), to=onnx.TensorProto.UINT8)
    x = graph.DequantizeLinear(x, 0.03, np.uint8(120))
    scales = graph.random.uniform(0.002, 0.004, 19).astype(np.float32)
    weights = rounded(graph, graph.normal(*shape, scale=0.1), scales, np.zeros(19, np.int8), axis=0)
    if kind == "linear":
        y = graph.Gemm(x, weights, graph.normal(19), transB=1, name="layer")
    else:
        y = graph.Conv(x, weights, graph.normal(19), pads=[1] * 4, name="layer")
    if kind == "unfolded":
        y = graph.Relu(graph.batch_norm(graph.Div(y, graph.normal(19, 1, 1) + 4), 19))
    if kind == "residual":
        y = graph.HardSwish(graph.Add(y, x))
    rounded(graph, y, 0.04, np.uint8(90))
    return graph.model()


@pytest.mark.parametrize("target", WIDTHS[:3], ids=lambda target: f"{target.lanes} lanes")
@pytest.mark.parametrize("kind", ["biased", "unfolded", "residual", "linear"])
def test_a_fake_quantised_layer_sums_in_integers(kind, target):
    compiled = assert_within_a_quantum(trained_layer(kind), 0.04, target=target)
    layers = [layer for layer in compiled.layers if layer.estimated_seconds]
    assert [layer.name for layer in layers[1:-1]] == ["layer"] and layers[1].convolution.integers


def test_verify_finds_a_wrong_bias_in_one():
    wrong = trained_layer("biased")
    bias = next(node.input[2] for node in wrong.graph.node if node.name == "layer")
    tensor = next(each for each in wrong.graph.initializer if each.name == bias)
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) + 0.02, bias))
    assert convopt.verify(wrong, against=trained_layer("biased")).first_failure == "layer"

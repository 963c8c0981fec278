"""Pooling, conversions, matrix products and element-wise steps, at every vector width."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.graphs import (
    BACKENDS,
    WIDTHS,
    Graph,
    assert_close,
    check,
    noise,
    run_reference,
    structure,
)
from support.guards import guarded

import convopt

widths = pytest.mark.parametrize("target", WIDTHS, ids=lambda target: f"{target.lanes} lanes")


def check_guarded(model, target, *shapes):
    compiled = convopt.compile(model, target=target, strict=True)
    assert {layer.engine for layer in compiled.layers} == {"convopt"}
    with guarded() as guards:
        sessions = [compiled.session(backend) for backend in BACKENDS]
        for shape in shapes or [None]:
            feeds = noise(model, x=shape) if shape else noise(model)
            feeds = {name: guards.copy(array) for name, array in feeds.items()}
            for session in sessions:
                assert_close(session.run(None, feeds), run_reference(model, feeds))
    return compiled


@settings(max_examples=30)
@given(
    data=st.data(), op=st.sampled_from(["MaxPool", "AveragePool"]), target=st.sampled_from(WIDTHS)
)
def test_pools(data, op, target):
    rank = data.draw(st.sampled_from([2, 2, 1]))
    channels = data.draw(st.sampled_from([3, 16, 21, 1]))
    kernel = [data.draw(st.integers(1, 4)) for _ in range(rank)]
    attributes = {
        "kernel_shape": kernel,
        "strides": [data.draw(st.integers(1, 3)) for _ in range(rank)],
        "pads": [data.draw(st.integers(0, taps - 1)) for taps in kernel * 2],
        "ceil_mode": data.draw(st.integers(0, 1)),
    }
    if op == "AveragePool":
        attributes["count_include_pad"] = data.draw(st.integers(0, 1))
    graph = Graph(opset=22)
    getattr(graph, op)(graph.input("n", channels, *"hw"[:rank]), **attributes)
    check_guarded(
        graph.model(), target, *[(2, channels, size, size + 3)[: 2 + rank] for size in (4, 9, 20)]
    )


def test_ceil_mode_padding_is_not_counted():
    graph = Graph()
    graph.AveragePool(
        graph.input(1, 1, 5), kernel_shape=[2], strides=[2], ceil_mode=1, count_include_pad=1
    )
    for backend in BACKENDS:
        session = convopt.compile(graph.model()).session(backend)
        assert session.run(None, {"x": [[[1, 2, 3, 4, 5]]]})[0].tolist() == [[[1.5, 3.5, 5]]]


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("group", [1, 6])
def test_automatic_padding_follows_the_size_at_run_time(auto_pad, group):
    graph = Graph()
    x = graph.conv(graph.input(1, 6, "h", "w"), 6, 6, 4, group, auto_pad=auto_pad, strides=[2, 3])
    graph.MaxPool(x, kernel_shape=[2, 2], strides=[2, 1], auto_pad=auto_pad)
    check_guarded(graph.model(), WIDTHS[0], *[(1, 6, size, size) for size in (9, 10, 11, 30)])


@widths
@pytest.mark.parametrize("channels", [2, 3, 5, 8, 16, 37])
def test_layout_conversions(channels, target):
    graph = Graph()
    graph.MaxPool(graph.input("n", channels, "h", "w"), kernel_shape=[1, 2])
    check_guarded(
        graph.model(), target, (1, channels, 1, 3), (2, channels, 5, 7), (1, channels, 70, 65)
    )


@widths
@pytest.mark.parametrize("form", ["GlobalAveragePool", "kept", "dropped"])
def test_global_average(form, target):
    graph = Graph()
    x = graph.input("n", 150, "h", "w")
    graph.GlobalAveragePool(x) if form == "GlobalAveragePool" else graph.ReduceMean(
        x, axes=[-1, 2], keepdims=form == "kept"
    )
    compiled = check_guarded(graph.model(), target, (1, 150, 1, 1), (3, 150, 19, 20))
    assert "global_average_pool" in compiled.layers[0].reason


@widths
@pytest.mark.parametrize("bias", [None, (), (37,), (1, 37)])
def test_gemm(bias, target):
    graph = Graph()
    others = [] if bias is None else [graph.normal(*bias)]
    graph.Relu(
        graph.Gemm(
            graph.input("n", 20), graph.normal(37, 20), *others, transB=1, alpha=0.5, beta=2.0
        )
    )
    compiled = check_guarded(graph.model(), target, (1, 20), (13, 20))
    assert [layer.algorithm for layer in compiled.layers] == ["gemm"]


@pytest.mark.parametrize("shape", [(20,), (5, 20), (2, 5, 20), (2, 3, 5, 20)])
def test_matmul_with_a_bias(shape):
    graph = Graph()
    graph.Add(graph.MatMul(graph.input(*shape), graph.normal(20, 9)), graph.normal(9))
    check(graph.model())


@pytest.mark.thorough
@widths
@pytest.mark.parametrize(
    "other", [(2, 5, 3, 5), (5, 1, 1), (2, 1, 3, 5), (2, 5, 1, 1), (5,), (3, 1), ()]
)
def test_broadcasting_in_both_layouts(other, target):
    graph = Graph()
    x, y = graph.input(2, 5, 3, 5), graph.input(*other, name="y")
    outputs = graph.Sub(y, x), graph.Div(graph.conv(x, 5, 5), graph.Add(graph.Abs(y), 1.0))
    check_guarded(graph.model(*outputs), target)


@pytest.mark.parametrize(
    "activation", ["Relu", "Clip", "LeakyRelu", "HardSigmoid", "HardSwish", "Sigmoid"]
)
def test_a_fused_activation_keeps_nan(activation):
    graph = Graph()
    x = graph.conv(graph.input(1, 4, 2, 2), 4, 4, size=1)
    getattr(graph, activation)(x, *[0.0, 6.0] * (activation == "Clip"))
    compiled, x = convopt.compile(graph.model()), np.ones((1, 4, 2, 2), np.float32)
    x[0, 1, 0, 0] = np.nan
    assert structure(compiled) == [f"Conv+{activation}"]
    for backend in BACKENDS:
        (y,) = compiled.session(backend).run(None, {"x": x})
        assert np.isnan(y).sum() == np.isnan(y[0, :, 0, 0]).sum() == 4


@pytest.mark.thorough
@widths
@pytest.mark.parametrize("shape", [(1, 70, 37, 59), (2, 5, 19, 431)], ids=["deep", "wide"])
def test_large_maps_are_walked_in_blocks(shape, target):
    graph = Graph()
    x = graph.conv(graph.input(*shape), shape[1], shape[1], group=shape[1])
    graph.MaxPool(x, kernel_shape=[1, 2])
    check_guarded(graph.model(), target)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_pools_that_share_columns(op):
    graph, attributes = Graph(opset=22), {"strides": [1, 2], "dilations": [2, 1]}
    getattr(graph, op)(
        graph.input(1, 21, 17, 40), kernel_shape=[5, 7], pads=[2, 3] * 2, **attributes
    )
    model = graph.model()
    for target in WIDTHS:
        compiled = check_guarded(model, target)
        native, bit_true = (
            compiled.session(each).run(None, noise(model)) for each in ("native", "bit-true")
        )
        np.testing.assert_array_equal(native, bit_true)

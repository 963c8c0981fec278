import numpy as np
import onnx
import pytest
from support.graphs import Graph, check, noise, structure

import convopt


def op_types(compiled):
    return [node.op_type for node in compiled.to_onnx().graph.node]


@pytest.mark.parametrize("bias", [True, False])
def test_batch_norm_folds_with_the_convolutions_own_bias(bias):
    graph = Graph()
    graph.batch_norm(graph.conv(graph.input(2, 4, 4, 4), 4, 4, bias=bias), 4, epsilon=0.1)
    compiled = check(graph.model())
    assert op_types(compiled) == ["Conv"]
    assert compiled.layers[0].fused == ("BatchNormalization",)


@pytest.mark.parametrize("transposed", [0, 1])
def test_batch_norm_folds_into_gemm(transposed):
    graph = Graph()
    x = graph.Gemm(
        graph.input(3, 5),
        graph.normal(5, 5),
        graph.normal(5),
        transB=transposed,
        alpha=0.5,
        beta=3.0,
    )
    graph.batch_norm(x, 5)
    assert op_types(check(graph.model())) == ["Gemm"]


def test_batch_norm_folds_into_a_grouped_transposed_convolution():
    graph = Graph()
    graph.batch_norm(
        graph.ConvTranspose(graph.input(1, 4, 5, 5), graph.normal(4, 3, 2, 2), group=2), 6
    )
    assert op_types(check(graph.model())) == ["ConvTranspose"]


def test_scales_and_shifts_fold_in_their_own_order():
    graph = Graph()
    x = graph.Sub(graph.normal(4, 1, 1), graph.conv(graph.input(1, 4, 4, 4), 4, 4))
    graph.Sub(
        graph.Div(graph.Add(2.0, graph.Mul(x, graph.normal(1, 4, 1, 1))), 3.0),
        graph.normal(4, 1, 1),
    )
    assert op_types(check(graph.model())) == ["Conv"]


@pytest.mark.parametrize("shape", [(4,), (4, 1), (1, 4, 4, 4), (1, 1, 4, 1, 1), (2, 4, 1, 1)])
def test_a_constant_that_is_not_by_channel_is_no_bias(shape):
    graph = Graph()
    graph.Add(graph.conv(graph.input(1, 4, 4, 4), 4, 4), graph.normal(*shape))
    assert op_types(check(graph.model())) == ["Conv", "Add"]


@pytest.mark.parametrize(("last", "is_folded"), [(0.25, False), (0.1, True)])
def test_nothing_folds_into_small_integers(last, is_folded):
    graph = Graph()
    weights = np.float32(graph.random.integers(-9, 9, (4, 4, 3, 3)) / 16)
    weights.flat[-1] = last
    graph.Div(graph.Conv(graph.input(1, 4, 5, 5), weights), 9.0)
    compiled = check(graph.model())
    assert op_types(compiled) == (["Conv"] if is_folded else ["Conv", "Div"])
    assert ("small integers" in " ".join(compiled.layers[0].notes)) != is_folded


def test_shared_weights_fold_into_copies():
    graph = Graph()
    x, weights = graph.input(1, 4, 5, 5), graph.constant(graph.normal(4, 4, 3, 3))
    outputs = [graph.batch_norm(graph.Conv(x, weights, name="twin"), 4) for _ in range(2)]
    model = graph.model(*outputs, graph.Conv(x, weights))
    model.graph.node[2].name = ""
    assert op_types(check(model)) == ["Conv"] * 3


@pytest.mark.parametrize("reader", ["output", "node", "subgraph"])
def test_a_value_with_a_second_reader_keeps_its_name_and_value(reader):
    graph = Graph()
    x = graph.conv(graph.input(1, 4, 5, 5), 4, 4)
    y = graph.Relu(graph.batch_norm(x, 4))
    if reader == "node":
        x = graph.Softmax(x)
    elif reader == "subgraph":
        result = onnx.helper.make_tensor_value_info("inner", onnx.TensorProto.FLOAT, None)
        branch = onnx.helper.make_graph(
            [onnx.helper.make_node("Neg", [x], ["inner"])], "branch", [], [result]
        )
        x = graph.If(np.True_, then_branch=branch, else_branch=branch)
    compiled = check(graph.model(x, y))
    assert "second reader" in " ".join(note for layer in compiled.layers for note in layer.notes)


def test_nothing_folds_across_an_activation_or_into_padding():
    graph = Graph()
    x = graph.Add(graph.input(1, 4, 4, 4), graph.normal(4, 1, 1))
    graph.batch_norm(graph.Relu(graph.conv(x, 4, 4)), 4)
    assert op_types(check(graph.model())) == ["Add", "Conv", "Relu", "BatchNormalization"]


def test_batch_norm_in_training_mode_is_left_and_explained():
    graph = Graph()
    y, *_ = graph.batch_norm(
        graph.conv(graph.input(2, 4, 4, 4), 4, 4), 4, training_mode=1, outputs=3
    )
    layer = check(graph.model(y)).layers[-1]
    assert (layer.op, layer.engine) == ("BatchNormalization", "onnxruntime")
    assert "training mode" in layer.notes[0]


def test_a_fold_that_would_overflow_is_refused():
    graph = Graph()
    x = graph.Conv(graph.input(1, 1, 2, 2), np.full((1, 1, 1, 1), 1e20, np.float32))
    graph.Mul(x, 1e20)
    assert op_types(convopt.compile(graph.model())) == ["Conv", "Mul"]


def channel_shuffle(*shape):
    graph = Graph()
    x = graph.conv(graph.Identity(graph.input(*shape)), 6, 6)
    sizes = graph.Shape(x)
    batch, pixels = graph.Slice(sizes, [0], [1]), graph.Slice(sizes, [2], [4])
    x = graph.Reshape(x, graph.Concat(batch, np.array([2, 3]), pixels, axis=0))
    x = graph.Reshape(graph.Transpose(x, perm=[0, 2, 1, 3, 4]), sizes)
    graph.Identity(graph.Dropout(graph.conv(x, 6, 4)))
    return graph.model()


def test_static_shape_arithmetic_folds_away():
    assert structure(check(channel_shuffle(1, 6, 5, 5))) == [
        "Conv",
        "Reshape+Transpose+Reshape",
        "Conv",
    ]


def test_dynamic_shape_arithmetic_is_not_frozen_at_the_costing_shape():
    model = channel_shuffle("n", 6, "h", "w")
    compiled = check(
        model,
        noise(model, x=(2, 6, 7, 3)),
        noise(model, x=(1, 6, 1, 1)),
        input_shapes={"x": (1, 6, 5, 5)},
    )
    assert compiled.to_onnx().graph.input == model.graph.input
    assert {layer.engine for layer in compiled.layers} == {"convopt"}


def test_random_operators_are_never_folded():
    graph = Graph()
    graph.Sub(*(graph.RandomNormalLike(np.zeros(8, np.float32)) for _ in range(2)))
    assert op_types(convopt.compile(graph.model())) == [
        "RandomNormalLike",
        "RandomNormalLike",
        "Sub",
    ]

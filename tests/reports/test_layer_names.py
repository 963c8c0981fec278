"""What a layer is called, its precision, and why a fusion was refused."""

import numpy as np
import pytest
from support.graphs import Graph

import convopt
from convopt.algorithms import Convolution
from convopt.algorithms.catalogue import LISTED


def gelu_by_tanh(g, x):
    inner = g.Mul(g.Add(x, g.Mul(g.Pow(x, 3.0), 0.044715)), 0.7978846)
    return g.Mul(g.Mul(x, 0.5), g.Add(g.Tanh(inner), 1.0))


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (lambda g, x: g.Mul(x, g.Sigmoid(x)), "SiLU"),
        (lambda g, x: g.Mul(g.HardSigmoid(x, alpha=1 / 6), x), "HardSwish"),
        (lambda g, x: g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0), "HardSwish"),
        (lambda g, x: g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5), "GELU"),
        (gelu_by_tanh, "GELU"),
        (lambda g, x: g.Add(g.Mul(x, g.Sigmoid(x)), "x"), "SiLU+Add"),
        # These have the nodes of an activation, but not its values.
        (lambda g, x: g.Mul("x", g.Sigmoid(x)), "Sigmoid+Mul"),
        (lambda g, x: g.Mul(x, g.HardSigmoid(x, alpha=0.2)), "HardSigmoid+Mul"),
    ],
)
def test_an_activation_is_called_by_its_name(activation, name):
    graph = Graph()
    activation(graph, graph.conv(graph.input(1, 4, 5, 5), 4, 4))
    (layer,) = convopt.compile(graph.model()).layers
    assert layer.operation == f"Conv 3x3+{name}"


def test_folded_and_fused_nodes_keep_their_names_in_a_file():
    graph = Graph()
    x = graph.Pad(graph.input(1, 4, 5, 5), np.array([0, 0, 1, 1] * 2), name="pad")
    graph.Relu(graph.batch_norm(graph.conv(x, 4, 4), 4, name="norm"), name="relu")
    (layer,) = convopt.load(convopt.compile(graph.model()).to_onnx(fused=True)).layers
    assert layer.fused_nodes == ("pad", "norm", "relu")


def test_only_a_product_that_rounds_its_operands_has_another_precision():
    convolution = Convolution(16, 16)
    precisions = {kind.variant: kind.product.precision(convolution) for kind in LISTED}
    assert {precisions[variant] for variant in (None, "paired", "sparse")} == {"float32"}
    assert (precisions["bf16"], precisions["int12"]) == ("bf16", "int12")


def test_a_layer_with_no_product_has_the_precision_of_its_values():
    graph = Graph()
    x = graph.input("n", 4, 5, 5)
    outputs = (
        graph.ArgMax(x),
        graph.Shape(x),
        graph.Transpose(graph.input(2, 3, name="b", dtype="u1")),
    )
    layers = convopt.compile(graph.model(*outputs), strict=True).layers
    assert {layer.op: layer.precision for layer in layers} == {
        "ArgMax": "float32",
        "Shape": "int64",
        "Transpose": "int8",
    }


def notes_of(model, name):
    return " ".join(next(x.notes for x in convopt.compile(model).layers if x.name == name))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda g, y: [g.Relu(y, name="it"), y], "is an output of the model"),
        (lambda g, y: [g.Relu(y, name="it"), g.Flatten(y, name="flat")], "second reader, flat"),
        (lambda g, y: [g.Add(y, g.input(1, 1, 5, 1, name="z"), name="it")], "along some axes"),
        (lambda g, y: [g.Add(y, g.input(2, 4, 5, 5, name="z"), name="it")], "a larger shape"),
        (lambda g, y: [g.Relu(g.Softmax(y), name="it")], "Softmax has no kernel"),
    ],
)
def test_a_refused_epilogue_says_why(build, cause):
    graph = Graph()
    outputs = build(graph, graph.conv(graph.input(1, 4, 5, 5), 4, 4))
    assert cause in notes_of(graph.model(*outputs), "it")


@pytest.mark.parametrize(
    ("axis", "shows_weights", "cause"),
    [
        (-1, True, "is an output of the model"),
        (1, False, "not over the last axis"),
        (-1, False, ""),
    ],
)
def test_refused_attention_says_why(axis, shows_weights, cause):
    graph = Graph()
    q, k, v = (graph.input(2, 8, 8, name=name) for name in "qkv")
    weights = graph.Softmax(graph.Mul(graph.MatMul(q, k, name="it"), 0.5), axis=axis)
    notes = notes_of(graph.model(graph.MatMul(weights, v), *[weights] * shows_weights), "it")
    assert cause in notes
    assert ("not recognised as attention" in notes) == bool(cause)


def test_a_refused_layer_normalisation_says_why():
    graph = Graph()
    x = graph.input(2, 8, 8)
    centred = graph.Sub(x, graph.ReduceMean(x, axes=[1], name="it"))
    variance = graph.ReduceMean(graph.Pow(centred, 2.0), axes=[1])
    graph.Div(centred, graph.Sqrt(graph.Add(variance, 1e-5)))
    assert "LayerNormalization: it needs a mean and a variance over the last axes" in notes_of(
        graph.model(), "it"
    )

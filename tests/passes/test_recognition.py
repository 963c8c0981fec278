"""What exporters write out at length."""

import numpy as np
import onnx
import pytest
from support.graphs import Graph, check, noise, structure

import convopt
from convopt.executors.profiling import profile

WRITTEN_OUT = {
    "GELU": lambda g, x: g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5),
    "GELU by tanh": lambda g, x: g.Mul(
        g.Mul(0.5, x), g.Add(1.0, g.Tanh(g.Mul(0.79788, g.Add(x, g.Mul(0.044715, g.Pow(x, 3.0))))))
    ),
    "Mish": lambda g, x: g.Mul(x, g.Tanh(g.Softplus(x))),
    "scaled HardSwish": lambda g, x: g.Add(
        g.Mul(g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0), 1.1), 0.2
    ),
}


@pytest.mark.parametrize("name", WRITTEN_OUT)
def test_an_activation_is_one_epilogue_at_an_opset_that_lacks_it(name):
    graph = Graph(opset=11)
    x = graph.Add(
        graph.Mul(graph.conv(graph.input(1, 8, 9, 8), 8, 8, group=8), 0.7), graph.normal(8, 1, 1)
    )
    graph.conv(WRITTEN_OUT[name](graph, x), 8, 8, 1)
    first, second = check(graph.model()).layers
    assert first.step == second.step


@pytest.mark.parametrize("affine", [0, 1, 2])
@pytest.mark.parametrize("leaks", [False, True])
def test_layer_norm(affine, leaks):
    graph = Graph(opset=12)
    x = graph.input("n", "t", 24)
    centred = graph.Sub(x, graph.ReduceMean(x, axes=[-1]))
    y = graph.Div(
        centred, graph.Sqrt(graph.Add(graph.ReduceMean(graph.Pow(centred, 2.0), axes=[2]), 1e-3))
    )
    for op in (graph.Mul, graph.Add)[:affine]:
        y = op(y, graph.normal(24))
    model = graph.model(y, *[centred] * leaks)
    layers = check(model, noise(model, x=(2, 5, 24)), noise(model, x=(1, 24, 24))).layers
    assert (len(layers) == 1 and layers[0].reason == "recognised as LayerNormalization") != leaks


def conversions(compiled, model):
    session = compiled.session()
    return [
        step.what
        for step in profile(lambda: session.run(None, noise(model)), 1)
        if "to_n" in step.what or "Transpose" in step.what
    ]


def test_a_tensorflow_exports_transposes_cancel():
    graph = Graph()
    x = graph.input(1, 8, 8, 8)
    for _ in range(3):
        y = graph.Transpose(
            graph.conv(graph.Transpose(x, perm=[0, 3, 1, 2]), 8, 8, bias=False), perm=[0, 2, 3, 1]
        )
        y = graph.Add(graph.Mul(y, graph.normal(8)), graph.normal(8))
        x = graph.Mul(y, graph.Sigmoid(y))
    model = graph.model(graph.Softmax(x))
    compiled = check(model)
    assert structure(compiled) == [
        "Transpose",
        *["Conv+Mul+Add+Sigmoid+Mul"] * 3,
        "Transpose",
        "Softmax",
    ]
    assert not conversions(compiled, model)
    assert convopt.compile(model, io_layout="nhwc").to_onnx().graph.node[1].op_type == "Conv"


def test_io_layout_nhwc():
    graph = Graph()
    x = graph.conv(graph.input("n", 3, "h", 5), 3, 5)
    model = graph.model(x, graph.Flatten(graph.GlobalAveragePool(x)))
    feeds = noise(model, x=(2, 3, 7, 5))
    expected = convopt.InferenceSession(model).run(None, feeds)
    compiled = convopt.compile(convopt.compile(model, io_layout="nhwc").to_onnx(), io_layout="nhwc")
    session = compiled.session()
    assert session.get_inputs()[0].shape == ["n", "h", 5, 3]
    image, vector = session.run(None, {"x": feeds["x"].transpose(0, 2, 3, 1)})
    np.testing.assert_allclose(image, expected[0].transpose(0, 2, 3, 1), atol=1e-5)
    np.testing.assert_allclose(vector, expected[1], atol=1e-5)
    assert not conversions(compiled, compiled.to_onnx())
    assert convopt.verify(compiled, against=model).passed


@pytest.mark.parametrize(
    ("pads", "options", "merges"),
    [
        ([0, 0, 1, 2, 0, 0, 0, 3], {}, True),
        ([0, 0, 1, 1] * 2, {"mode": "reflect"}, False),
        ([0, 0, 1, 1] * 2, {"value": 1.0}, False),
        ([0, 0, -1, 1] * 2, {}, False),
        ([0, 1, 0, 0, 0, -1, 0, 0], {}, False),
    ],
)
def test_only_zeros_around_the_pixels_merge_into_a_conv(pads, options, merges):
    graph = Graph(opset=10)
    graph.conv(graph.Pad(graph.input(1, 4, 6, 6), pads=pads, **options), 4, 4)
    assert structure(check(graph.model())) == (["Conv+Pad"] if merges else ["Pad", "Conv"])


def test_weights_computed_by_an_operator_that_convopt_lacks():
    graph = Graph()
    graph.Conv(graph.input(1, 4, 6, 6), graph.foreign(graph.normal(4, 4, 3, 3)))
    assert structure(check(graph.model(), strict=True)) == ["Conv"]


def test_a_large_fill_is_usable_but_not_written_out():
    graph = Graph()
    graph.Conv(
        graph.input(1, 300, 3, 3),
        graph.ConstantOfShape(
            [300, 300, 3, 3], value=onnx.numpy_helper.from_array(np.float32([0.5]))
        ),
    )
    assert check(graph.model(), strict=True).to_onnx().ByteSize() < 10_000


@pytest.mark.parametrize("size", [(9, 70), ("h", "w")], ids=["static", "dynamic"])
@pytest.mark.parametrize(("groups", "affine"), [(1, "by channel"), (6, "by channel"), (4, "own")])
def test_pytorchs_group_norm_is_one_layer_in_nhwc(size, groups, affine):
    graph = Graph()
    x = graph.conv(graph.input(2, 3, *size), 3, 24)
    own = np.float32([[1] * groups, [0] * groups]) if affine != "own" else graph.normal(2, groups)
    y = graph.InstanceNormalization(graph.Reshape(x, [0, groups, -1]), *own, epsilon=0.01)
    y = graph.Reshape(y, graph.Shape(x))
    y = graph.Add(graph.Mul(y, graph.normal(24, 1, 1)), graph.normal(24, 1, 1))
    graph.conv(y, 24, 8)
    model = graph.model()
    shapes = [(2, 3, 9, 70), *[(2, 3, 5, 4)] * isinstance(size[0], str)]
    compiled = check(model, *[noise(model, x=shape) for shape in shapes], strict=True)
    (layer,) = (layer for layer in compiled.layers if "GroupNormalization" in layer.reason)
    assert (layer.layout, "Mul" in layer.fused) == ("NHWC", True)


def test_a_reshape_that_only_fits_one_size_makes_no_group_norm():
    graph = Graph()
    y = graph.Reshape(graph.input(1, 8, "h", "w"), [0, 2, -1])
    graph.Reshape(graph.InstanceNormalization(y, *graph.normal(2, 2)), [1, 8, 6, 4])
    model = graph.model()
    check(model, noise(model, x=(1, 8, 4, 6)), input_shapes={"x": (1, 8, 6, 4)})

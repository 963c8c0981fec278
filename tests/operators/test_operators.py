"""Operators on maps in both layouts, against onnxruntime."""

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
from convopt.arithmetic.elementwise import FORMULAS
from convopt.executors.profiling import profile

# A width equal to the channel count hides a slip of layout from shape checks.
SHAPE = (2, 20, 6, 20)
OPERATORS = {
    "Concat": lambda g, x: g.Concat(x, g.Relu(x), g.normal(2, 3, 6, 20), axis=1),
    "Split": lambda g, x: g.Sub(*g.Split(x, axis=3, num_outputs=2, outputs=2)),
    "Slice": lambda g, x: g.Slice(x, [17, -99], [2, -200], [1, 2], [-3, -1]),
    "Transpose": lambda g, x: g.Transpose(x, perm=[0, 3, 2, 1]),
    "Flatten": lambda g, x: g.Flatten(x, axis=2),
    "Gather of one": lambda g, x: g.Gather(x, -2, axis=1),
    "Gather of several": lambda g, x: g.Gather(x, [[5, -1, 0], [2, 2, -6]], axis=2),
    "Tile": lambda g, x: g.Tile(x, [1, 2, 1, 3]),
    "Pad": lambda g, x: g.Pad(x, [0, 1, -1, 2, 0, 0, 3, -4], 1.5),
    "reflecting Pad": lambda g, x: g.Pad(x, [0, 0, 2, 1, 0, 0, 3, 4], mode="reflect"),
    "zero Pad, MaxPool": lambda g, x: g.MaxPool(g.Pad(x, [0, 0, 1, 1] * 2), kernel_shape=[2, 2]),
    "DepthToSpace": lambda g, x: g.DepthToSpace(x, blocksize=2, mode="CRD"),
    "SpaceToDepth": lambda g, x: g.SpaceToDepth(x, blocksize=2),
    "LpPool": lambda g, x: g.LpPool(x, kernel_shape=[2, 3], p=3),
    "GlobalMaxPool": lambda g, x: g.GlobalMaxPool(x),
    "ReduceSum": lambda g, x: g.ReduceSum(x, [0, 3], keepdims=0),
    "ReduceL2": lambda g, x: g.ReduceL2(x, [1]),
    "ReduceMin": lambda g, x: g.ReduceMin(x),
    "Softmax": lambda g, x: g.Softmax(x, axis=1),
    "LogSoftmax": lambda g, x: g.LogSoftmax(x, axis=2),
    "MatMul": lambda g, x: g.MatMul(x, g.Transpose(x, perm=[0, 1, 3, 2])),
    "InstanceNormalization": lambda g, x: g.InstanceNormalization(x, *g.normal(2, 20)),
    "GroupNormalization": lambda g, x: g.GroupNormalization(x, *g.normal(2, 20), num_groups=4),
    "LayerNormalization": lambda g, x: g.LayerNormalization(x, *g.normal(2, 6, 20), axis=2),
    "broadcasting": lambda g, x: g.Mul(g.ReduceMax(x, [2]), g.ReduceMax(x, [3])),
    "cubic Resize": lambda g, x: g.Resize(x, "", "", [2, 20, 9, 7], mode="cubic"),
}


@pytest.mark.parametrize("after_conv", [False, True], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize("name", OPERATORS)
def test_operators_run_natively(name, after_conv):
    graph = Graph(opset=21)
    x = graph.input(*SHAPE)
    y = OPERATORS[name](graph, graph.conv(x, 20, 20, 1) if after_conv else x)
    model = graph.model(y)
    check(model, strict=True)
    with guarded() as guards:
        feeds = {"x": guards.copy(noise(model)["x"])}
        for target in WIDTHS:
            session = convopt.compile(model, target=target).session()
            assert_close(session.run(None, feeds), run_reference(model, feeds))
        assert not [
            step for step in profile(lambda: session.run(None, feeds), 1) if "NumPy" in step.what
        ]


def test_large_operators_are_shared_among_threads():
    graph = Graph(opset=21)
    x = graph.input(2, 20, 130, 300)
    names = [
        "Transpose",
        "reflecting Pad",
        "ReduceSum",
        "ReduceMin",
        "Softmax",
        "MatMul",
        "GroupNormalization",
    ]
    model = graph.model(*[OPERATORS[name](graph, x) for name in names])
    assert_close(
        convopt.InferenceSession(model, threads=3).run(None, noise(model)),
        run_reference(model, noise(model)),
        1e-4,
    )


@pytest.mark.parametrize(
    "coordinates",
    ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"],
)
@pytest.mark.parametrize(
    "mode", ["linear", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
)
def test_resize_uses_the_given_scale(mode, coordinates):
    graph, how = Graph(opset=19), {"mode": mode} if mode == "linear" else {"nearest_mode": mode}
    x = graph.conv(graph.input(1, 5, 7, 5), 5, 5, 1)
    graph.conv(
        graph.Resize(
            x, "", np.float32([1, 1, 0.6, 2.5]), coordinate_transformation_mode=coordinates, **how
        ),
        5,
        5,
        1,
    )
    assert {layer.layout for layer in check(graph.model(), strict=True).layers} == {"NHWC"}


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("opset", [7, 9, 10])
def test_each_opset_keeps_its_own_meaning(opset, mode):
    graph, scales = Graph(opset=opset), [1.0, 1.0, 2.5, 2.0 if opset < 10 else 0.6]
    x = graph.conv(graph.input(1, 5, 7, 5), 5, 5, 1)
    x = (
        graph.Upsample(x, scales=scales, mode=mode)
        if opset == 7
        else (graph.Upsample if opset == 9 else graph.Resize)(x, np.float32(scales), mode=mode)
    )
    graph.Softmax(graph.Pad(x, pads=[0, 0, 1, 0] * 2, value=2.0))
    check(graph.model(), strict=True)


@settings(max_examples=25)
@given(data=st.data())
def test_conv_transpose(data):
    rank, group = data.draw(st.sampled_from([2, 2, 1])), data.draw(st.sampled_from([1, 2, 6]))
    kernel, strides, dilations = (
        [data.draw(st.integers(1, most)) for _ in range(rank)] for most in (5, 3, 2)
    )
    pads = {"pads": [data.draw(st.integers(0, taps // 2)) for taps in kernel * 2]}
    if min(np.subtract(kernel, strides)) >= 0:
        pads = data.draw(
            st.sampled_from([pads, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}])
        )
    extra = [data.draw(st.integers(0, stride - 1)) * ("pads" in pads) for stride in strides]
    graph = Graph()
    x = graph.input("n", 6, *"hw"[:rank])
    y = graph.ConvTranspose(
        x,
        graph.normal(6, 3, *kernel),
        graph.normal(3 * group),
        group=group,
        strides=strides,
        dilations=dilations,
        output_padding=extra,
        **pads,
    )
    graph.Relu(y)
    model = graph.model()
    compiled = check(
        model, *[noise(model, x=(2, 6, size, 5)[: 2 + rank]) for size in (2, 9)], strict=True
    )
    assert structure(compiled) == ["ConvTranspose+Relu"]


@pytest.mark.parametrize(
    "op_type", ["Exp", "Log", "Tanh", "Erf", "Softplus", "Mish", "Gelu", "Elu", "Sigmoid"]
)
def test_transcendental_functions_over_the_whole_range(op_type):
    from math import erf

    truths = {
        "Exp": np.exp,
        "Log": np.log,
        "Tanh": np.tanh,
        "Erf": np.vectorize(erf),
        "Softplus": lambda x: np.logaddexp(x, 0),
        "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
        "Gelu": lambda x: x / 2 * (1 + np.vectorize(erf)(x / 2**0.5)),
        "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
        "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    }
    sizes = np.geomspace(1e-20, 1e20, 4001, dtype=np.float32)
    x = np.concatenate(
        [
            sizes,
            -sizes,
            np.linspace(-8, 8, 40001, dtype=np.float32),
            np.float32([0, 88.7, np.inf, np.nan]),
        ]
    )
    graph = Graph(opset=20)
    getattr(graph, op_type)(graph.input(len(x)))
    with np.errstate(all="ignore"):
        expected = truths[op_type](x.astype(float)).astype(np.float32)
    assert op_type in FORMULAS
    for backend in BACKENDS:
        (y,) = convopt.InferenceSession(graph.model(), backend=backend).run(None, {"x": x})
        np.testing.assert_allclose(
            y, expected, rtol=2e-6, atol=5e-7 if op_type == "Gelu" else 1e-36
        )


@pytest.mark.parametrize("exponent", [2.0, 0.5, -1.0, 2.5, 7.0, 0.0])
def test_powers(exponent):
    graph = Graph()
    graph.Pow(graph.input(50), exponent)
    check(graph.model(), {"x": np.linspace(-3, 3.125, 50, dtype=np.float32)})


@pytest.mark.parametrize("exponent", [-3, -2, 0, 3])
def test_integer_powers(exponent):
    graph = Graph()
    graph.Pow(graph.input(5, dtype=np.int32), np.int32(exponent))
    check(graph.model(), {"x": np.int32([-2, -1, 1, 2, 7])})


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("taps", "attributes"),
    [
        ((3, 3), {"strides": [2, 2], "pads": [1, 0, 1, 1], "output_padding": [1, 0]}),
        ((2, 3), {"dilations": [2, 1], "group": 2}),
        ((2,), {"strides": [3]}),
    ],
)
def test_conv_transpose_keeps_a_nan_within_its_window(taps, attributes, poison):
    graph, groups = Graph(), attributes.get("group", 1)
    x = graph.input(2, 6, *(7, 5)[: len(taps)])
    graph.LeakyRelu(
        graph.ConvTranspose(x, graph.normal(6, 5, *taps), graph.normal(5 * groups), **attributes)
    )
    model = graph.model()
    feeds = noise(model)
    feeds["x"][1, 2, 3] = poison
    check(model, feeds, noise(model), strict=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_index_beyond_a_dynamic_axis_is_refused(backend):
    graph = Graph()
    graph.Gather(graph.input(1, 3, "h", 4), [0, 7], axis=2)
    model = graph.model()
    session = convopt.InferenceSession(model, backend=backend)
    with pytest.raises(convopt.ConvoptError, match="out of bounds"):
        session.run(None, noise(model, x=(1, 3, 7, 4)))

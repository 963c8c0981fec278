"""Layers on volumes, against convolution in float64 and against onnxruntime."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper
from support.contract import (
    DENSE_WEIGHTS,
    HURTFUL,
    check_layer,
    compile_preferring,
    hurtful,
    one_layer,
    weights_of,
)
from support.convolution import Case, cases
from support.graphs import ALL_BACKENDS, BACKENDS, WIDTHS, Graph, check, noise
from support.guards import guarded
from support.quantised import quantise

import convopt
from convopt.operators.transposed import tap_by_tap

TARGETS = [replace(target, variants=("paired",)) for target in WIDTHS[:3]]
KINDS = [
    *((name, None) for name in ("gemm", "direct", "im2col", "winograd_f2", "winograd_f4")),
    *((name, None) for name in ("decomposed", "fft", "depthwise", "grouped")),
    ("im2col", "paired"),
]


@st.composite
def volume_cases(draw, algorithm):
    """A layer of two axes, with a third put in front."""
    case = draw(cases(algorithm, ranks=[2]))
    taps, stride, dilation, front, back = draw(
        st.sampled_from(
            [(1, 1, 1, 0, 0), (1, 2, 1, 0, 0)]
            if algorithm == "gemm"
            else [(3, 1, 1, 1, 1), (1, 2, 1, 1, 0), (2, 1, 3, 0, 4), (3, 1, 1, 0, 0)]
            + [(3, 2, 2, 1, 2)] * (algorithm in ("direct", "im2col", "depthwise", "grouped"))
        )
    )
    return replace(
        case,
        kernel=(taps, *case.kernel),
        strides=(stride, *case.strides),
        dilations=(dilation, *case.dilations),
        pads=(front, *case.pads[:2], back, *case.pads[2:]),
    )


@pytest.mark.thorough
@pytest.mark.parametrize(("algorithm", "variant"), KINDS)
@given(data=st.data(), target=st.sampled_from(TARGETS), seed=st.integers(0, 1000))
def test_any_layer_keeps_the_contract_at_any_size(algorithm, variant, data, target, seed):
    case, random = data.draw(volume_cases(algorithm)), np.random.default_rng(seed)
    case = replace(case, inputs=case.inputs % 41 + 24 * bool(variant), outputs=case.outputs % 41)
    is_by_channel = case.inputs == case.outputs == 1 and algorithm not in ("depthwise", "direct")
    case = replace(case, groups=1) if variant or is_by_channel else case
    weights = weights_of(random.choice(list(DENSE_WEIGHTS)), random, case.weight_shape)
    bias = np.float32(random.standard_normal(len(weights)) * random.choice([0, 1e-3]))
    shapes = [case.input_shape(batch, random.integers(0, 9, 3)) for batch in (1, 2, 1)]
    model, options = one_layer(case, weights, bias), {"target": target}
    if variant:
        compiled = compile_preferring(model, shapes[0], algorithm, variant, **options)
    else:
        compiled = convopt.compile(model, {"x": shapes[0]}, algorithm=algorithm, **options)
    with guarded() as guards:
        sessions = {name: compiled.session(name, 3) for name in ("native", "numpy")}
        for shape, name in zip(shapes, random.permutation(list(HURTFUL)), strict=False):
            x = guards.copy(hurtful(name, random, shape))
            check_layer(sessions, case.convolve, x, weights, bias)


@pytest.mark.thorough
@pytest.mark.parametrize("slice_gains", [(1, 1, 1), (0.01, 1, 0.2), (1, 1e-6, 1)])
def test_winograd_on_data_meant_to_hurt(slice_gains):
    random, case = np.random.default_rng(0), Case(1, 20, 17, (3,) * 3, (1,) * 3, (1,) * 3, (1,) * 6)
    weights = weights_of("normal", random, case.weight_shape)
    weights *= np.float32(slice_gains)[:, None, None]
    shape = case.input_shape(1, (4, 6, 9))
    compiled = convopt.compile(one_layer(case, weights), {"x": shape}, algorithm="winograd_f4")
    sessions = {name: compiled.session(name, 2) for name in ALL_BACKENDS}
    for name in HURTFUL:
        check_layer(sessions, case.convolve, hurtful(name, random, shape), weights)
    for loud in range(shape[2]):
        x = random.standard_normal(shape, np.float32)
        x[0, :, loud, 3, 4] = 1e5
        check_layer(sessions, case.convolve, x, weights)


@pytest.mark.parametrize("algorithm", ["decomposed", "fft"])
def test_a_row_that_the_stride_leaves_unread_changes_no_bit(algorithm):
    random, case = np.random.default_rng(0), Case(1, 5, 7, (2, 5, 3), (1, 2, 1), (1,) * 3, (0,) * 6)
    weights = weights_of("normal", random, case.weight_shape)
    x = random.standard_normal((1, 5, 3, 8, 6), np.float32)
    compiled = convopt.compile(one_layer(case, weights), {"x": x.shape}, algorithm=algorithm)
    sessions = {name: compiled.session(name) for name in ALL_BACKENDS}
    check_layer(sessions, case.convolve, x, weights)


def test_a_slice_that_some_phase_lacks_leaves_a_floor_and_is_still_heard():
    graph = Graph()
    x = graph.input(1, 32, 9, 9, 9)
    graph.ConvTranspose(x, graph.normal(32, 16, 5, 5, 5), strides=[2] * 3)
    weights = numpy_helper.to_array(graph.weights[0])
    transformed, plain = (
        convopt.compile(graph.model(), algorithm=name) for name in ("winograd_f4", "direct")
    )
    sessions = {name: transformed.session(name) for name in BACKENDS}
    feed = noise(graph.model())
    (sums,) = plain.session().run(None, feed)
    for session in sessions.values():
        assert np.mean(session.run(None, feed)[0] == sums) < 0.6  # Repairs give these bits.

    def spread(x, weights):
        return tap_by_tap(np.float64(x), np.float64(weights), strides=[2] * 3)

    faint = feed["x"] * np.float32(1e-25) * (np.arange(9) == 4)[:, None, None]
    check_layer(sessions, spread, faint, weights)


@pytest.mark.parametrize(("op_type", "outputs"), [("Conv", 1), ("ConvTranspose", 32)])
def test_no_transform_is_chosen_where_most_pixels_would_be_repaired(op_type, outputs):
    graph = Graph()
    x = graph.input(1, 64, 16, 16, 16)
    if op_type == "Conv":
        volume_layer(graph, x, 64, outputs)
    else:
        graph.ConvTranspose(x, graph.normal(64, outputs, 3, 3, 3), strides=[2] * 3)
    (layer,) = convopt.compile(graph.model(), strict=True, threads=1).layers
    assert layer.algorithm in ("direct", "im2col")


@pytest.mark.parametrize("size", [(131, 4, 5), (61, 9, 8), (2, 41, 37), (1, 1, 1)])
def test_winograd_over_many_blocks_gives_the_same_bits_on_any_threads(size):
    random, case = np.random.default_rng(0), Case(1, 8, 8, (3,) * 3, (1,) * 3, (1,) * 3, (1,) * 6)
    weights, x = (
        weights_of("normal", random, case.weight_shape),
        hurtful("heavy tails", random, (1, 8, *size)),
    )
    compiled = convopt.compile(one_layer(case, weights), {"x": x.shape}, algorithm="winograd_f4")
    with guarded() as guards:
        sessions = [compiled.session(threads=threads) for threads in (1, 2, 5)]
        check_layer({"native": sessions[0]}, case.convolve, guards.copy(x), weights)
        assert len({session.run(None, {"x": x})[0].tobytes() for session in sessions}) == 1


def volume_layer(graph, x, inputs, outputs, kernel=(3, 3, 3), group=1, **attributes):
    weights = graph.normal(outputs, inputs // group, *kernel, scale=0.1)
    if "auto_pad" not in attributes:
        attributes.setdefault("pads", [size // 2 for size in kernel] * 2)
    return graph.Conv(x, weights, graph.normal(outputs), group=group, **attributes)


def check_natively(graph, *sizes):
    model = graph.model()
    shapes = [
        (batch, model.graph.input[0].type.tensor_type.shape.dim[1].dim_value, *size)
        for batch, size in enumerate(sizes, 1)
    ]
    feeds = [noise(model, x=shape) for shape in shapes]
    compiled = check(model, *feeds, input_shapes={"x": shapes[0]}, strict=True)
    assert convopt.verify(compiled, against=model).passed
    return compiled


def test_a_u_net():
    graph = Graph()

    def block(x, inputs, outputs, **attributes):
        x = volume_layer(graph, x, inputs, outputs, **attributes)
        return graph.LeakyRelu(graph.InstanceNormalization(x, *graph.normal(2, outputs)))

    skip = block(block(graph.input("n", 1, *"dhw"), 1, 16), 16, 16)
    low = block(skip, 16, 24, strides=[2, 2, 2])
    up = graph.ConvTranspose(low, graph.normal(24, 16, 2, 2, 2, scale=0.2), strides=[2, 2, 2])
    joined = block(graph.Concat(up, skip, axis=1), 32, 16)
    graph.Softmax(volume_layer(graph, joined, 16, 3, (1, 1, 1)), axis=1)
    compiled = check_natively(graph, (8, 12, 10), (4, 6, 18))
    assert {layer.layout for layer in compiled.layers if layer.op == "Conv"} == {"NHWC"}


def test_a_residual_video_block():
    graph = Graph()
    x = graph.Pad(graph.input("n", 5, *"dhw"), np.array([0, 0, 1, 0, 2, 0, 0, 0, 1, 1]))
    x = graph.Relu(graph.batch_norm(volume_layer(graph, x, 5, 18, (1, 3, 3)), 18))
    y = volume_layer(graph, x, 18, 18, (3, 1, 1), auto_pad="SAME_UPPER")
    gate = graph.Sigmoid(volume_layer(graph, graph.GlobalAveragePool(y), 18, 18, (1, 1, 1)))
    y = graph.Relu(graph.Add(graph.Mul(y, gate), x))
    y = graph.Resize(y, "", np.float32([1, 1, 2, 1.5, 2]), mode="linear")
    graph.ReduceMean(volume_layer(graph, y, 18, 4, (1, 1, 1)), axes=[2, 3, 4], keepdims=0)
    compiled = check_natively(graph, (3, 7, 6), (1, 2, 9))
    assert compiled.layers[0].fused == ("Pad", "BatchNormalization", "Relu")


@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ((2, 2, 2), {"strides": [2, 2, 2]}),
        ((3, 3, 3), {"strides": [2, 2, 2], "pads": [1] * 6, "output_padding": [1, 0, 1]}),
        ((1, 4, 2), {"strides": [1, 2, 3], "dilations": [1, 1, 2], "pads": [0, 1, 0, 0, 2, 1]}),
    ],
)
def test_a_transposed_convolution(kernel, attributes):
    graph = Graph()
    x = graph.input("n", 6, *"dhw")
    graph.Relu(graph.ConvTranspose(x, graph.normal(6, 5, *kernel), graph.normal(5), **attributes))
    check_natively(graph, (3, 4, 5), (1, 6, 2))


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize(
    "attributes",
    [
        {"kernel_shape": [2, 2, 2], "strides": [2, 2, 2]},
        {"kernel_shape": [3, 3, 3], "strides": [1, 2, 2], "pads": [1, 0, 1, 1, 1, 0]},
        {"kernel_shape": [2, 3, 4], "strides": [2, 2, 3], "auto_pad": "SAME_UPPER"},
    ],
)
def test_a_pool(op_type, attributes):
    graph = Graph()
    graph.Tanh(getattr(graph, op_type)(graph.input("n", 19, *"dhw"), **attributes))
    check_natively(graph, (5, 6, 18), (3, 9, 5))


def test_a_large_depthwise_window_is_summed_in_chunks():
    random, case = np.random.default_rng(0), Case(19, 1, 1, (7,) * 3, (1,) * 3, (1,) * 3, (3,) * 6)
    weights = weights_of("normal", random, case.weight_shape)
    x = hurtful("offset", random, (1, 19, 9, 8, 10))
    compiled = convopt.compile(one_layer(case, weights), {"x": x.shape}, algorithm="depthwise")
    check_layer({name: compiled.session(name) for name in ALL_BACKENDS}, case.convolve, x, weights)


def test_an_average_does_not_count_what_ceil_mode_adds():
    graph, settings = Graph(opset=19), {"ceil_mode": 1, "count_include_pad": 1}
    x = graph.input("n", 3, *"dhw")
    graph.AveragePool(x, kernel_shape=[3] * 3, strides=[3] * 3, dilations=[2] * 3, **settings)
    check_natively(graph, (9, 10, 12))


def test_transposes_around_channels_last_layers_cancel():
    graph = Graph()
    x = graph.Transpose(graph.input("n", 6, *"dhw"), perm=[0, 2, 3, 4, 1])
    for _ in range(2):
        x = volume_layer(graph, graph.Transpose(x, perm=[0, 4, 1, 2, 3]), 6, 6)
        x = graph.Relu(graph.Add(graph.Transpose(x, perm=[0, 2, 3, 4, 1]), graph.normal(6)))
    compiled = check_natively(graph, (3, 4, 5), (1, 2, 7))
    assert [layer.op for layer in compiled.layers][:2] == ["Conv", "Conv"]


@pytest.mark.thorough
@pytest.mark.parametrize("form", ["qdq", "operator"])
@pytest.mark.parametrize("algorithm", [None, "im2col", "winograd_f2", "ntt"])
def test_a_quantised_network_is_exact(form, algorithm):
    graph = Graph()
    x = graph.Relu(volume_layer(graph, graph.input(1, 3, 5, 9, 8), 3, 20))
    x = graph.MaxPool(volume_layer(graph, x, 20, 20, group=20), kernel_shape=[2, 1, 2])
    x = graph.Add(x, volume_layer(graph, x, 20, 20))
    graph.GlobalAveragePool(volume_layer(graph, x, 20, 7, (1, 1, 1), strides=[2, 1, 2]))
    model = quantise(graph.model(), form)
    compiled = convopt.compile(model, algorithm=algorithm, strict=True)
    assert all(layer.convolution.integers for layer in compiled.layers if layer.convolution)
    assert convopt.verify(compiled, against=model).passed
    results = [compiled.session(name).run(None, noise(model)) for name in ALL_BACKENDS]
    np.testing.assert_array_equal(results[1:], results[:-1])

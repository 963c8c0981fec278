"""Integer layers are exact: against convolution in int64, and onnxruntime's integer operators."""

from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.convolution import Case, cases, sizes
from support.graphs import BACKENDS, RESNET, WIDTHS, Graph, noise, run_reference, structure
from support.guards import guarded
from support.quantised import any_bytes

import convopt

EXACT = ["direct", "gemm", "depthwise", "grouped", "im2col", "winograd_f2", "winograd_f4", "ntt"]
byte_types = st.sampled_from([np.uint8, np.int8])


def conv_integer(case, x_zero, weights, weight_zero):
    graph = Graph()
    x = graph.input("n", case.groups * case.inputs, *"hw"[: len(case.kernel)], dtype=x_zero.dtype)
    graph.ConvInteger(x, weights, x_zero, weight_zero, **case.attributes)
    return graph.model()


def true_sums(case, x, x_zero, weights, weight_zero):
    zeros = np.reshape(weight_zero, (-1, *[1] * (weights.ndim - 1)))
    return case.convolve(x.astype(np.int64) - x_zero, weights.astype(np.int64) - zeros)


@pytest.mark.parametrize("algorithm", EXACT)
@given(
    data=st.data(),
    sizes=sizes,
    types=st.tuples(byte_types, byte_types),
    target=st.sampled_from(WIDTHS),
)
def test_conv_integer_matches_int64(algorithm, data, sizes, types, target):
    case, random = data.draw(cases(algorithm)), np.random.default_rng(data.draw(st.integers(0, 99)))
    x_zero, weights = any_bytes(random, types[0]), any_bytes(random, types[1], *case.weight_shape)
    weight_zero = any_bytes(random, types[1], *[len(weights)] * data.draw(st.booleans()))
    if data.draw(st.booleans()):  # symmetric weights, which a dot-product instruction can take
        weight_zero = np.full_like(weight_zero, 128 * (types[1] is np.uint8))
    model = conv_integer(case, x_zero, weights, weight_zero)
    compiled = convopt.compile(
        model, {"x": case.input_shape(*sizes[0])}, target, algorithm=algorithm
    )
    with guarded() as guards:
        sessions = [compiled.session(backend) for backend in BACKENDS]
        for size in sizes[:2]:
            x = guards.copy(any_bytes(random, types[0], *case.input_shape(*size)))
            for session in sessions:
                (y,) = session.run(None, {"x": x})
                assert y.dtype == np.int32
                np.testing.assert_array_equal(y, true_sums(case, x, x_zero, weights, weight_zero))


@pytest.mark.parametrize(
    ("channels", "size", "algorithm"),
    [(512, 3, name) for name in ("direct", "winograd_f2", "ntt")]
    + [(96, 7, "direct"), (96, 7, "ntt")],
)
@pytest.mark.parametrize(
    ("x_zero", "weight_zero"),
    [(np.uint8(0), np.int8(127)), (np.int8(127), np.uint8(0)), (np.int8(-128), np.int8(0))],
)
def test_operands_at_their_extremes(channels, size, algorithm, x_zero, weight_zero):
    case = Case(1, channels, 4, (size, size), (1, 1), (1, 1), (1,) * 4)
    random = np.random.default_rng(0)

    def extremes(dtype, *shape):
        """All lowest, all highest, and then both at random."""
        ends = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
        values = random.choice(ends, shape)
        values[0], values[1] = ends
        return values

    x = extremes(x_zero.dtype, 3, channels, 9, 9)
    weights = extremes(weight_zero.dtype, *case.weight_shape)
    expected = true_sums(case, x, x_zero, weights, weight_zero)
    assert (
        np.abs(expected).max()
        == 255
        * (255 if weight_zero or weight_zero.dtype == np.uint8 else 128)
        * channels
        * size
        * size
    )
    compiled = convopt.compile(
        conv_integer(case, x_zero, weights, weight_zero), {"x": x.shape}, algorithm=algorithm
    )
    for backend in BACKENDS:
        np.testing.assert_array_equal(compiled.session(backend).run(None, {"x": x})[0], expected)


@pytest.mark.parametrize(
    ("weight", "moduli"),
    [(14, (65537,)), (15, (786433,)), (171, (786433,)), (172, (65537, 114689))],
)
def test_ntt_takes_the_smallest_moduli_that_hold_the_layer(weight, moduli):
    case = Case(1, 1, 1, (3, 3), (1, 1), (1, 1), (0,) * 4)
    weights = np.full((1, 1, 3, 3), weight, np.uint8)
    compiled = convopt.compile(
        conv_integer(case, np.uint8(255), weights, np.uint8(0)), algorithm="ntt"
    )
    assert compiled.layers[0].moduli == moduli
    assert prod(moduli) > 2 * 9 * 255 * weight
    (y,) = compiled.session().run(None, {"x": np.zeros((1, 1, 4, 4), np.uint8)})
    assert (y == -9 * 255 * weight).all()


def test_ntt_skips_kernels_that_are_all_zero():
    case, random = Case(2, 6, 5, (3, 3), (1, 1), (1, 1), (1,) * 4), np.random.default_rng(0)
    weights = any_bytes(random, np.int8, *case.weight_shape)
    x = any_bytes(random, np.uint8, 1, 12, 9, 9)
    live = random.random((10, 6, 1, 1)) < 0.5
    live[3] = False
    multiplies = []

    class Recording:
        name = "recording"

        def cost(self, candidate, target):
            if candidate.algorithm == "ntt":
                multiplies.append(candidate.work.multiplies / len(candidate.layer.moduli))
            return candidate.algorithm != "ntt"

    for kept in (weights, weights * live):
        compiled = convopt.compile(
            conv_integer(case, np.uint8(3), kept, np.int8(0)),
            {"x": x.shape},
            cost_model=Recording(),
        )
        (y,) = compiled.session("numpy").run(None, {"x": x})
        np.testing.assert_array_equal(y, true_sums(case, x, 3, kept, 0))
    assert multiplies[-1] == pytest.approx(multiplies[0] * live.mean())


def test_winograd_is_ruled_out_where_its_sums_could_overflow():
    case = Case(1, 1000, 1, (3, 3), (1, 1), (1, 1), (1,) * 4)
    model = conv_integer(case, np.uint8(0), np.full(case.weight_shape, 255, np.uint8), np.uint8(0))
    with pytest.raises(convopt.ConvoptError, match="overflow"):
        convopt.compile(model, {"x": (1, 1000, 4, 4)}, algorithm="winograd_f2")


def test_ntt_is_ruled_out_on_float_layers():
    with pytest.raises(convopt.ConvoptError, match="needs an integer layer"):
        convopt.compile(RESNET, algorithm="ntt")


def quantised_pair(form, clamp=None):
    """Depthwise then pointwise, on the same numbers in either form."""
    graph, random = Graph(), np.random.default_rng(1)
    x, scale, zero = graph.input(2, 24, 11, 13, dtype=np.uint8), np.float32(0.02), np.uint8(120)
    for shape, group, y_scale in (((24, 1, 3, 3), 24, 0.05), ((20, 24, 1, 1), 1, 0.2)):
        weights, zeros = any_bytes(random, np.uint8, *shape), np.full(shape[0], 128, np.uint8)
        scales = random.uniform(0.004, 0.01, shape[0]).astype(np.float32)
        bias = random.integers(-999, 999, shape[0], np.int32)
        y = (np.float32(y_scale), np.uint8(100))
        attributes = {"group": group, "pads": [shape[2] // 2] * 4}
        if form == "operator":
            x = graph.QLinearConv(x, scale, zero, weights, scales, zeros, *y, bias, **attributes)
        else:
            inputs = (
                graph.DequantizeLinear(x, scale, zero),
                graph.DequantizeLinear(weights, scales, zeros, axis=0),
            )
            sums = graph.Conv(
                *inputs, graph.DequantizeLinear(bias, scale * scales, axis=0), **attributes
            )
            x = graph.QuantizeLinear(graph.Clip(sums, *clamp) if clamp else sums, *y)
        scale, zero = y
    return graph.model()


@pytest.mark.parametrize("form", ["operator", "qdq"])
@pytest.mark.parametrize("algorithm", [name for name in EXACT if name != "grouped"])
def test_requantising_gives_the_bits_of_qlinear_conv(form, algorithm):
    model = quantised_pair(form)
    feeds = noise(model)
    (expected,) = run_reference(quantised_pair("operator"), feeds)
    assert len(np.unique(expected)) > 100
    compiled = convopt.compile(model, algorithm=algorithm)
    assert len(compiled.layers) == 2
    assert [node.op_type for node in compiled.to_onnx().graph.node] == [
        node.op_type for node in model.graph.node
    ]
    for backend, fused in zip(BACKENDS, (False, True), strict=True):
        (actual,) = convopt.load(compiled.to_onnx(fused)).session(backend).run(None, feeds)
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("form", ["operator", "qdq"])
def test_verify_holds_integer_steps_to_the_bit(form):
    report = convopt.verify(quantised_pair(form, clamp=(0.0, 6.0)))
    assert report.passed
    assert all(row.passed and row.tolerance == 0 for row in report.rows)


@pytest.mark.parametrize("algorithm", ["direct", "winograd_f2"])
@pytest.mark.parametrize("channels", [1, 2, 17])
def test_narrow_results_are_stored_within_their_buffer(algorithm, channels):
    graph, scale, zero = Graph(), np.float32(0.01), np.uint8(128)
    weights = any_bytes(graph.random, np.uint8, channels, 3, 3, 3)
    graph.QLinearConv(
        graph.input(1, 3, 8, 10, dtype=np.uint8), scale, zero, weights, scale, zero, 4 * scale, zero
    )
    model = graph.model()
    with guarded():
        actual = convopt.compile(model, algorithm=algorithm).session().run(None, noise(model))
    np.testing.assert_array_equal(actual, run_reference(model, noise(model)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_sums_beyond_32_bits_do_not_wrap_where_the_graph_has_floats(backend):
    graph, scale = Graph(), np.float32(1e-4)
    x = graph.DequantizeLinear(graph.input(1, 8, 4, 4, dtype=np.uint8), scale)
    weights = np.array([127, -127, 5], np.int8).repeat(8).reshape(3, 8, 1, 1)
    bias = graph.DequantizeLinear(np.array([2**31 - 99, 99 - 2**31, -9], np.int32), scale * scale)
    graph.QuantizeLinear(
        graph.Conv(x, graph.DequantizeLinear(weights, scale), bias), 0.2, np.uint8(128)
    )
    model = graph.model()
    compiled = convopt.compile(model)
    assert compiled.layers[0].convolution.integers
    np.testing.assert_array_equal(
        compiled.session(backend).run(None, noise(model)), run_reference(model, noise(model))
    )
    assert convopt.verify(model).passed


@pytest.mark.parametrize("target", WIDTHS)
def test_winograd_f4_is_exact_up_to_its_bound(target):
    """The sums reach 2**25 nearly, and 576 times that has wrapped many times over."""
    case, zero = Case(1, 115, 3, (3, 3), (1, 1), (1, 1), (1,) * 4), np.uint8(0)
    random = np.random.default_rng(0)
    weights = random.choice(np.int8([-127, 127]), case.weight_shape)
    x = random.choice(np.uint8([0, 255]), (2, 115, 9, 9))
    weights[0], weights[1], x[0] = 127, -127, 255
    model = conv_integer(case, zero, weights, np.int8(0))
    compiled = convopt.compile(model, {"x": x.shape}, target, algorithm="winograd_f4")
    expected = true_sums(case, x, zero, weights, 0)
    assert expected.max() > 0.99 * 2**25
    for backend in BACKENDS:
        np.testing.assert_array_equal(compiled.session(backend).run(None, {"x": x})[0], expected)


def test_a_dequantised_value_with_two_readers():
    graph, scale, zero = Graph(), np.float32(0.1), np.int8(-3)
    x = graph.DequantizeLinear(graph.input(1, 8, 6, 6, dtype=np.int8), scale, zero)
    weights = graph.DequantizeLinear(
        any_bytes(graph.random, np.int8, 8, 8, 1, 1), np.float32(2**-8)
    )
    y = graph.DequantizeLinear(
        graph.QuantizeLinear(graph.Conv(x, weights), scale, zero), scale, zero
    )
    graph.Add(x, y)
    model = graph.model()
    compiled, feeds = convopt.compile(model), noise(model)
    assert "Conv+DequantizeLinear+DequantizeLinear+QuantizeLinear" in structure(compiled)
    (actual,), (expected,) = compiled.session().run(None, feeds), run_reference(model, feeds)
    assert np.abs(actual - expected).max() < 1.01 * scale
    assert (actual == expected).mean() > 0.98

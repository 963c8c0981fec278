"""Means, variances and long sums lose no digits to an offset, a scale or a length."""

import numpy as np
import pytest
from support.graphs import (
    ALL_BACKENDS,
    WIDTHS,
    Graph,
    Indifferent,
    check,
    noise,
    outputs_of,
    structure,
)
from support.guards import guarded

import convopt

backends = pytest.mark.parametrize("backend", ALL_BACKENDS)
SHAPE = (2, 6, 70, 67)  # a channel is more than one block of a reduction
ONES, OFFSET = np.ones(6, np.float32), 0.25


def written_out_layer_norm(graph, x, epsilon):
    centred = graph.Sub(x, graph.ReduceMean(x, [-1]))
    variance = graph.ReduceMean(graph.Pow(centred, 2.0), [-1])
    return graph.Add(graph.Div(centred, graph.Sqrt(graph.Add(variance, epsilon))), OFFSET)


def written_out_group_norm(graph, x, epsilon):
    groups = graph.Reshape(x, [0, 2, -1])
    normal = graph.InstanceNormalization(groups, ONES[:2], ONES[:2] * OFFSET, epsilon=epsilon)
    return graph.Reshape(normal, list(SHAPE))


# Each has the number of consecutive values that it normalises together.
NORMS = {
    "instance": (
        70 * 67,
        lambda g, x, e: g.InstanceNormalization(x, ONES, ONES * OFFSET, epsilon=e),
    ),
    "group": (
        3 * 70 * 67,
        lambda g, x, e: g.GroupNormalization(x, ONES, ONES * OFFSET, num_groups=2, epsilon=e),
    ),
    "layer": (67, lambda g, x, e: g.LayerNormalization(x, 1.0, OFFSET, epsilon=e)),
    "written-out layer": (67, written_out_layer_norm),
    "written-out group": (3 * 70 * 67, written_out_group_norm),
}


def map_input(graph, layout):
    x = graph.input(*SHAPE)
    return graph.MaxPool(x, kernel_shape=[1, 1]) if layout == "NHWC" else x


@backends
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("name", NORMS)
def test_normalisations_match_float64(name, layout, backend):
    (size, write), noise = NORMS[name], np.random.default_rng(0).standard_normal(SHAPE)
    cases = {1e-5: [200.3 + noise / 1000, noise - 1e6, noise * 1e30], 0.0: [noise * 1e-30]}
    for epsilon, inputs in cases.items():
        graph = Graph(opset=21)
        write(graph, map_input(graph, layout), epsilon)
        session = convopt.compile(graph.model(), strict=True).session(backend)
        for x in map(np.float32, inputs):
            rows = x.astype(float).reshape(-1, size)
            deviation = np.sqrt(rows.var(1, keepdims=True) + epsilon)
            expected = (rows - rows.mean(1, keepdims=True)) / deviation + OFFSET
            (y,) = session.run(None, {"x": x})
            np.testing.assert_allclose(y.reshape(-1, size), expected, rtol=3e-7, atol=1e-7)
        for level in (200.3, -1e7 / 3, 3e38) if epsilon else ():
            (y,) = session.run(None, {"x": np.full(SHAPE, level, np.float32)})
            np.testing.assert_array_equal(y, np.float32(OFFSET))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (15, 5), (34, 34), (64, 2)])
def test_a_group_has_its_own_statistics_at_any_size(channels, groups, layout):
    graph, random = Graph(opset=21), np.random.default_rng(0)
    x, (gain, offset) = graph.input("n", channels, "h", "w"), graph.normal(2, channels)
    x = graph.MaxPool(x, kernel_shape=[1, 1]) if layout == "NHWC" else x
    graph.Relu(graph.GroupNormalization(x, gain, offset, num_groups=groups))
    compiled = [convopt.compile(graph.model(), target=each, strict=True) for each in WIDTHS[:3]]
    assert compiled[0].layers[-1].fused == ("Relu",)
    with guarded() as guards:
        sessions = [each.session(threads=1 + index) for index, each in enumerate(compiled)]
        for size in (1, 1), (1, 7), (16, 16), (1, 257), (65, 64):
            x = np.float32(random.standard_normal((2, channels, *size)) + 50 * gain[:, None, None])
            x[0, 0, 0, 0], x[1, -1, -1, -1] = 1e4, np.nan  # The first is what sums start from.
            rows = x.astype(float).reshape(2, groups, -1)
            rows = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
            terms = rows.reshape(x.shape) * gain[:, None, None], offset[:, None, None]
            first, *others = (each.run(None, {"x": guards.copy(x)})[0] for each in sessions)
            np.testing.assert_allclose(first, np.maximum(sum(terms), 0), rtol=3e-7, atol=5e-7)
            np.testing.assert_array_equal(others, [first] * len(others))


def test_the_next_layer_takes_a_normalisation_strip_by_strip():
    graph = Graph()
    x = graph.InstanceNormalization(
        graph.conv(graph.input("n", 3, "h", "w"), 3, 20), *graph.normal(2, 20)
    )
    graph.conv(graph.Mul(x, graph.Sigmoid(x)), 20, 4)
    feeds = [noise(graph.model(), x=shape) for shape in ((1, 3, 90, 70), (3, 3, 2, 5))]
    compiled = check(graph.model(), *feeds, cost_model=Indifferent(), strict=True)
    assert structure(compiled) == ["Conv", "InstanceNormalization+Sigmoid+Mul > Conv"]


@backends
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("axes", [None, (2, 3), (0, 2, 3), (1,), (2,), (3,), (0, 1, 2, 3)], ids=str)
def test_means_are_rounded_from_float64(axes, layout, backend):
    graph = Graph(opset=21)
    x = map_input(graph, layout)
    graph.ReduceMean(x, list(axes)) if axes else graph.GlobalAveragePool(x)
    session = convopt.compile(graph.model(), strict=True).session(backend)
    noise = np.random.default_rng(0).standard_normal(SHAPE)
    for x in map(np.float32, (200.3 + 0 * noise, 3e38 + 0 * noise, 200.3 + noise)):
        expected = np.float32(x.mean(axes or (2, 3), float, keepdims=True))
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], expected)


@backends
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_norm_is_right_where_its_squares_are_beyond_float32(scale, backend):
    graph, x = Graph(), np.float32([[[3 * scale, 4 * scale]]])
    model = graph.model(graph.ReduceL2(graph.input(1, 1, 2)), graph.GlobalLpPool("x"))
    np.testing.assert_allclose(outputs_of(model, backend, x=x), 5 * scale, rtol=1.2e-7)


@pytest.mark.parametrize(("m", "k", "n"), [(7, 257, 70), (7, 20_000, 19), (1, 1_000_000, 1)])
def test_a_long_product_of_computed_matrices(m, k, n):
    """Equal terms are the worst case, since their rounding errors do not cancel."""
    graph, random = Graph(), np.random.default_rng(0)
    graph.MatMul(graph.input(m, k), graph.input(k, n, name="y"))
    compiled = [convopt.compile(graph.model(), target=each, strict=True) for each in WIDTHS]
    sessions = [*(each.session() for each in compiled), compiled[0].session("numpy")]
    for depth in (1, k):
        x = np.float32(random.uniform(0.1, 1, (m, depth)) * np.ones(k))
        y = np.float32(random.uniform(0.1, 1, (depth, n)) * np.ones((k, 1)))
        for session in sessions:
            (product,) = session.run(None, {"x": x, "y": y})
            np.testing.assert_allclose(product, x.astype(float) @ y, rtol=2e-5)


def test_a_fused_batch_normalization_gives_its_offset_at_its_mean():
    graph, mean = Graph(), np.float32([200.3, -7001.7, 0.1])
    statistics = (
        np.float32([1.7, 3, -2]),
        np.float32([0, 0.25, 1]),
        mean,
        np.full(3, 1e-3, np.float32),
    )
    graph.Neg(graph.BatchNormalization(graph.input(1, 3, 4, 5), *statistics))
    x = np.broadcast_to(mean[:, None, None], (1, 3, 4, 5))
    for backend in ("native", "numpy"):
        (y,) = convopt.compile(graph.model()).session(backend).run(None, {"x": x})
        np.testing.assert_array_equal(y[0, :, 0, 0], -statistics[1])


@pytest.mark.parametrize("target", WIDTHS[:3], ids=lambda target: target.lanes)
def test_softmax_of_rows_of_any_length_keeps_each_row_to_itself(target):
    graph, random = Graph(), np.random.default_rng(0)
    graph.Softmax(graph.input(7, "length"))
    compiled = convopt.compile(graph.model(), target=target, strict=True)
    with guarded() as guards:
        session = compiled.session(threads=2)
        for length in 15, 16, 17, 31, 100, 4096, 4097:
            x = np.float32(random.standard_normal((7, length)) * 5 - 200)
            x[0, -1], x[1, 0], x[2, 3], x[3], x[4, 1:] = np.nan, np.nan, np.inf, -np.inf, -np.inf
            with np.errstate(invalid="ignore"):
                weights = np.exp(x.astype(float) - x.max(1, keepdims=True))
            (y,) = session.run(None, {"x": guards.copy(x)})
            np.testing.assert_allclose(y, weights / weights.sum(1, keepdims=True), rtol=2e-6)


@pytest.mark.parametrize("target", WIDTHS[:3], ids=lambda target: target.lanes)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_softmax_along_a_strided_axis_keeps_each_line_to_itself(target, axis):
    graph, random = Graph(), np.random.default_rng(0)
    graph.Softmax(graph.input("n", "c", "h", "w"), axis=axis)
    compiled = convopt.compile(graph.model(), target=target, strict=True)
    with guarded() as guards:
        session = compiled.session(threads=2)
        for shape in (2, 2, 3, 17), (1, 24, 25, 1), (3, 1, 2, 5), (1, 2, 1, 10_007), (2, 25, 1, 1):
            x = np.float32(random.standard_normal(shape) * 5 - 200)
            x.flat[random.permutation(x.size)[:4]] = np.nan, np.inf, -np.inf, 3e38
            with np.errstate(invalid="ignore"):
                weights = np.exp(x.astype(float) - x.max(axis, keepdims=True))
            (y,) = session.run(None, {"x": guards.copy(x)})
            np.testing.assert_allclose(y, weights / weights.sum(axis, keepdims=True), rtol=2e-6)

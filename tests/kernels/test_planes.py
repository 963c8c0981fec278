"""Pixels in the lanes, pools in two passes, and tiles that run down a 1-D map."""

from functools import partial

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.contract import HURTFUL, check_layer, hurtful, one_layer
from support.convolution import Case
from support.graphs import ALL_BACKENDS, WIDTHS, Graph, assert_close, noise, run_reference
from support.guards import guarded

import convopt

widths = pytest.mark.parametrize("target", WIDTHS[:3], ids=lambda target: f"{target.lanes} lanes")
# Shapes of the input, taps, strides and pads. The larger maps take several patches each way.
POOLS = [
    ((2, 1, 70, 600), (3, 3), (1, 1), (1, 1, 1, 1)),
    ((1, 1, 40, 37), (31, 31), (1, 1), (15, 15, 15, 15)),
    ((1, 3, 33, 150), (4, 7), (3, 2), (0, 3, 2, 1)),
    ((1, 4, 9, 70), (5, 1), (1, 1), (2, 0, 2, 0)),
    ((2, 1, 3001), (11,), (1,), (5, 2)),
    ((1, 2, 3, 500), (2, 125), (1, 3), (0, 70, 0, 9)),
    ((1, 2, 3001), (21,), (19,), (3, 20)),
    ((1, 19, 30, 41), (25, 27), (1, 2), (3, 13, 12, 0)),
    ((1, 6, 4, 50), (1, 15), (1, 1), (0, 7, 0, 7)),
    ((1, 21, 700), (100,), (1,), (49, 50)),
    ((1, 16, 700), (33,), (3,), (0, 7)),
    ((1, 1, 900), (400,), (2,), (0, 7)),
]


def run_everywhere(model, x, target, **options):
    """The native result, which has the same bits at two threads and in bit-true mode."""
    compiled = convopt.compile(model, {"x": x.shape}, target=target, strict=True, **options)
    (expected,) = compiled.session("bit-true").run(None, {"x": x})
    with guarded() as guards:
        for threads in (1, 2):
            (y,) = compiled.session("native", threads).run(None, {"x": guards.copy(x)})
            np.testing.assert_array_equal(y, expected)
    return expected


def pooled(x, taps, strides, pads, fill, reduction):
    axes = tuple(range(-len(taps), 0))
    margins = [(0, 0), (0, 0), *zip(pads[: len(taps)], pads[len(taps) :], strict=True)]
    windows = sliding_window_view(np.pad(x, margins, constant_values=fill), taps, axes)
    return reduction(windows[:, :, *(slice(None, None, stride) for stride in strides)], axes)


@pytest.mark.thorough
@widths
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
@pytest.mark.parametrize(("shape", "taps", "strides", "pads"), POOLS, ids=str)
def test_pools_keep_each_odd_value_to_its_windows(op, shape, taps, strides, pads, target):
    graph = Graph()
    getattr(graph, op)(graph.input(*shape), kernel_shape=taps, strides=strides, pads=pads)
    x = graph.normal(*shape) - 3  # Most maxima are negative.
    x.flat[[0, x.size // 3, x.size // 2, -1]] = -np.nan, -np.inf, np.inf, np.nan
    y, each = run_everywhere(graph.model(), x, target), partial(pooled, taps=taps, strides=strides)
    if op == "MaxPool":
        np.testing.assert_array_equal(y, each(x, pads=pads, fill=-np.inf, reduction=np.max))
        return
    with np.errstate(invalid="ignore"):
        sums, counts = (
            each(a, pads=pads, fill=0, reduction=np.sum) for a in (x.astype(float), np.ones(shape))
        )
    np.testing.assert_allclose(y, sums / counts, rtol=2e-5, atol=2e-6)


@pytest.mark.thorough
@widths
@pytest.mark.parametrize(
    ("algorithm", "case", "extra"),
    [
        ("planar", Case(1, 1, 1, (255,), (1,), (1,), (127, 127)), (2500,)),
        ("planar", Case(1, 2, 3, (40,), (17,), (2,), (9, 0)), (9000,)),
        ("planar", Case(3, 1, 1, (5, 5), (1, 2), (2, 1), (2, 2, 2, 2)), (70, 1100)),
        ("planar", Case(1, 37, 2, (3, 3), (1, 1), (1, 1), (1, 1, 1, 1)), (20, 150)),
        ("planar", Case(1, 3, 8, (1, 1), (1, 1), (1, 1), (0, 0, 0, 0)), (30, 50)),
        ("depthwise", Case(19, 1, 1, (31,), (2,), (3,), (45, 11)), (900,)),
        ("depthwise", Case(5, 1, 1, (400,), (1,), (1,), (3, 0)), (30,)),
        ("grouped", Case(9, 2, 4, (5,), (3,), (1,), (2, 2)), (900,)),
    ],
    ids=str,
)
def test_long_maps(algorithm, case, extra, target):
    graph, shape = Graph(), case.input_shape(1, extra)
    weights, x = graph.normal(*case.weight_shape), graph.normal(*shape)
    graph.Conv(graph.input(*shape), weights, **case.attributes)
    y = run_everywhere(graph.model(), x, target, algorithm=algorithm)
    assert_close([y], [case.convolve(x, weights)])


@widths
@pytest.mark.parametrize("channels", [1, 3])
def test_epilogues_chains_and_channel_views(channels, target):
    graph = Graph()
    x = graph.input(2, channels, 21, 45)
    wide = graph.conv(x, channels, 16, name="wide")
    y = graph.PRelu(graph.conv(wide, 16, channels, name="planar1"), graph.normal(channels, 1, 1))
    y = graph.Mul(graph.conv(y, channels, channels, name="planar2"), graph.normal(21, 45))
    y = graph.Add(graph.conv(y, channels, channels, name="planar3"), x)
    z = graph.MaxPool(y, kernel_shape=[3, 3], pads=[1] * 4)
    joined = graph.Concat(wide, y, z, axis=1)
    graph.conv(joined, 16 + 2 * channels, 16)
    model = graph.model()
    feed = noise(model)
    y = run_everywhere(model, feed["x"], target, algorithm={"planar?": "planar"})
    assert_close([y], run_reference(model, feed))


@widths
def test_a_transposed_convolutions_gaps_let_no_nan_through(target):
    graph = Graph()
    graph.ConvTranspose(graph.input(1, 5, 9, 40), graph.normal(5, 1, 3, 3), strides=[2, 2])
    x = graph.normal(1, 5, 9, 40)
    x[0, 2, 4, 17] = np.nan
    y = run_everywhere(graph.model(), x, target, algorithm="planar")
    assert np.isnan(y).sum() == 9
    assert_close([y], run_reference(graph.model(), {"x": x}))


BINOMIAL = np.float32([1, 6, 15, 20, 15, 6, 1]) / 64
GAUSSIAN = np.exp(-(np.linspace(-2, 2, 7) ** 2))
FILTERS = {
    "box": (np.full((7, 7), 1 / 49), True),
    "binomial": (np.outer(BINOMIAL, BINOMIAL), True),
    "derivative": (np.outer([-1, -4, -5, 0, 5, 4, 1], BINOMIAL), True),
    "gaussian": (np.outer(GAUSSIAN, GAUSSIAN), False),
    "nearly a box": (1 + np.eye(7) * 2.0**-23, False),
}


@widths
@pytest.mark.parametrize("name", FILTERS)
def test_two_passes_only_where_a_filter_is_exactly_separable(name, target):
    taps, is_separable = FILTERS[name]
    case, random = Case(2, 1, 1, (7, 7), (1, 2), (2, 1), (3, 2, 0, 3)), np.random.default_rng(0)
    weights, shape = np.float32([[taps], [-2 * taps.T]]), (1, 2, 30, 150)
    model = one_layer(case, weights)
    compiled = convopt.compile(model, {"x": shape}, target=target, algorithm="planar")
    assert compiled.layers[0].convolution.is_separable == is_separable
    sessions = {backend: compiled.session(backend, 2) for backend in ALL_BACKENDS}
    for kind in HURTFUL:
        check_layer(sessions, case.convolve, hurtful(kind, random, shape), weights)
    impulse = np.zeros(shape, np.float32)
    impulse[0, :, 15, 70:72] = [[1, 0], [0, 2.0**126]]
    (y,) = sessions["native"].run(None, {"x": impulse})
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(y, case.convolve(impulse, weights).astype(np.float32))

"""Designed filters are summed plainly, so what is exact or not negative in a plain sum stays so."""

from dataclasses import replace

import numpy as np
import pytest
from support.contract import Preferring, one_layer, weights_of
from support.convolution import Case
from support.graphs import WIDTHS, Graph

import convopt

PAIRING = replace(WIDTHS[0], variants=("paired",))
RANDOM = np.random.default_rng(0)


def outputs_of(graph, x, *wanted):
    """By the default cost model, and by ones that want each of these algorithms."""
    for cost_model in ("latency", *(Preferring(*each) for each in wanted)):
        compiled = convopt.compile(
            graph.model(), cost_model=cost_model, target=PAIRING, strict=True
        )
        for backend in ("native", "numpy"):
            yield compiled.session(backend).run(None, {"x": np.float32(x)})[0]


def test_a_log_mel_front_end():
    bins, edges = np.arange(201)[:, None], np.geomspace(2, 200, 82)
    rising, falling = (
        (bins - edges[:-2]) / np.diff(edges)[:-1],
        (edges[2:] - bins) / np.diff(edges)[1:],
    )
    bank = np.float32(np.maximum(0, np.minimum(rising, falling)))
    time = np.arange(400) / 16000
    frames = np.sin(2 * np.pi * RANDOM.uniform(200, 4000, (300, 1)) * time)
    frames += 1e-4 * RANDOM.standard_normal(frames.shape)
    power = np.float32(np.abs(np.fft.rfft(frames * np.hanning(400))) ** 2)[None]
    graph = Graph()
    graph.Log(graph.Add(graph.MatMul(graph.input(1, 300, 201), bank), 1e-6))
    for y in outputs_of(graph, power, ("gemm", "paired")):
        np.testing.assert_allclose(y, np.log(power.astype(np.float64) @ bank + 1e-6), atol=1e-5)


@pytest.mark.parametrize(("channels", "size"), [(16, 3), (1, 15)])
def test_counts_of_a_mask_are_whole(channels, size):
    case = Case(1, channels, channels, (size, size), (1, 1), (1, 1), (size // 2,) * 4)
    mask, ones = RANDOM.random((1, channels, 64, 64)) < 0.01, np.ones(case.weight_shape, np.float32)
    graph = Graph()
    graph.Cast(graph.Conv(graph.input(*mask.shape), ones, **case.attributes), to=6)
    for y in outputs_of(graph, mask, ("winograd_f4",), ("fft",), ("im2col", "paired")):
        np.testing.assert_array_equal(y, case.convolve(np.float32(mask), ones))


def test_a_local_rms_beside_black_borders():
    case, image = Case(1, 3, 3, (11, 11), (1, 1), (1, 1), (5,) * 4), np.zeros((1, 3, 64, 64))
    image[..., 20:44, :] = RANDOM.integers(0, 256, (3, 24, 64))
    graph, mean = Graph(), np.full(case.weight_shape, 1 / 363, np.float32)
    x = graph.input(*image.shape)
    graph.Sqrt(graph.Conv(graph.Mul(x, x), mean, **case.attributes))
    for y in outputs_of(graph, image, ("fft",), ("decomposed",)):
        np.testing.assert_allclose(y, np.sqrt(case.convolve(image**2, mean)), rtol=1e-5)


def test_inputs_with_no_weight_are_not_felt():
    weights, x = weights_of("normal", RANDOM, (4096, 96)), RANDOM.standard_normal((1, 64, 4096))
    weights[::2], loud = 0, x * np.resize([1e6, 1], 4096)
    graph = Graph()
    graph.MatMul(graph.input(*x.shape), weights)
    both = (outputs_of(graph, each, ("gemm", "paired")) for each in (x, loud))
    for y, beside_loud in zip(*both, strict=True):
        np.testing.assert_array_equal(y, beside_loud)


def test_gemms_alpha_follows_an_exact_sum():
    graph, x = Graph(), RANDOM.integers(0, 9, (50, 41)) + np.zeros(41)
    ones, bias = np.ones((41, 3), np.float32), np.float32([0, 1, 2])
    graph.Neg(graph.Gemm(graph.input(50, 41), ones, bias, alpha=0.1, beta=2.0))
    for y in outputs_of(graph, x):
        np.testing.assert_array_equal(-y, np.float32(x @ ones) * np.float32(0.1) + 2 * bias)


def reasons_against(weights, bias=None, groups=1):
    case = Case(groups, weights.shape[1], len(weights) // groups, (3, 3), (1, 1), (1, 1), (1,) * 4)
    model, shape = one_layer(case, weights, bias), (1, groups * case.inputs, 20, 20)
    (layer,) = convopt.compile(model, {"x": shape}, cost_model=Preferring("winograd_f4")).layers
    (forced,) = convopt.compile(model, {"x": shape}, algorithm="winograd_f4").layers
    assert forced.algorithm == "winograd_f4"
    (verdict,) = (each for each in layer.candidates if each.algorithm == "winograd_f4")
    assert (layer.algorithm == "winograd_f4") == (verdict.ruled_out is None)
    return verdict.ruled_out or ""


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("one-signed", "one sign"), ("integer", "small integers"), ("banded", "are zero")],
)
@pytest.mark.parametrize("scale", [1, -(2.0**-30)])
def test_one_designed_channel_is_enough_and_the_reason_says_so(kind, reason, scale):
    weights = weights_of("normal", RANDOM, (16, 16, 3, 3))
    assert reasons_against(weights) == ""
    weights[5] = weights_of(kind, RANDOM, weights.shape)[5] * scale
    assert "designed filter" in reasons_against(weights)
    assert reason in reasons_against(weights)


def test_a_filter_that_repeats_over_the_inputs_is_designed():
    weights = weights_of("normal", RANDOM, (16, 16, 3, 3))
    weights[5] = weights[5, 0] * RANDOM.choice([-1, 1], (16, 1, 1))
    assert "repeats its filters" in reasons_against(weights)


def test_a_causal_mask_is_designed():
    weights = weights_of("normal", RANDOM, (16, 16, 3, 3))
    weights.reshape(16, 16, 9)[..., 5:] = 0
    assert "masked" in reasons_against(weights)


def test_a_filter_bank_in_16_bit_fixed_point_is_exact():
    case, time = Case(1, 1, 8, (255,), (1,), (1,), (0, 0)), np.arange(-127, 128)
    cutoffs = np.linspace(0.3, 0.6, 8)[:, None, None]
    bank = np.float32(np.round(32768 * cutoffs * np.sinc(cutoffs * time) * np.hamming(255)))
    graph, x = Graph(), np.float32(RANDOM.integers(-128, 128, (1, 1, 2000)))
    graph.Conv(graph.input(*x.shape), bank)
    for y in outputs_of(graph, x, ("fft",), ("decomposed",), ("im2col", "paired")):
        np.testing.assert_array_equal(y, case.convolve(x, bank))


def test_the_dead_channels_of_a_trained_layer_are_not_designed():
    weights = weights_of("normal", RANDOM, (16, 16, 3, 3))
    weights[3], weights[5] = 0, np.abs(weights[5]) * 1e-8
    assert reasons_against(weights, np.full(16, -1.6, np.float32)) == ""


def test_a_depthwise_layer_takes_a_transform_only_if_forced():
    assert "depthwise" in reasons_against(weights_of("normal", RANDOM, (8, 1, 3, 3)), groups=8)

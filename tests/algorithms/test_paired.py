"""The paired variants, which run on any CPU though only some gain by them."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support.contract import Preferring, check_layer, hurtful, one_layer, weights_of
from support.convolution import Case, cases, sizes
from support.graphs import WIDTHS, Graph, assert_close
from support.guards import guarded

import convopt
from convopt.algorithms.catalogue import KINDS
from convopt.algorithms.paired import Paired

NAMES = [name for name, variant in KINDS if variant == "paired"]
SESSIONS = ("bit-true", 1), ("native", 1), ("native", 3), ("numpy", 1)


@pytest.fixture(autouse=True)
def whatever_the_weights(monkeypatch):
    """The bound must hold even where the default would find that pairing does not pay."""
    monkeypatch.setattr(Paired, "pays_with", lambda *_: True)
    monkeypatch.setattr("convopt.compiler.safety.design_of", lambda *_: None)


def paired(algorithm, case, weights, target=WIDTHS[0], bias=None):
    compiled = convopt.compile(
        one_layer(case, weights, bias),
        {"x": case.input_shape(1, (9, 9))},
        target=replace(target, variants=("paired",)),
        cost_model=Preferring(algorithm, "paired"),
    )
    (layer,) = convopt.load(compiled.to_onnx()).layers
    assert (layer.algorithm, layer.variant) == (algorithm, "paired")
    return compiled, lambda x: case.convolve(x, weights)


def usual_case(algorithm):
    taps = 1 if algorithm == "gemm" else 3
    return Case(1, 48, 32, (taps, taps), (1, 1), (1, 1), (taps // 2,) * 4)


def assert_each_channel_is_close(algorithm, case, weights, x):
    compiled, truth = paired(algorithm, case, weights)
    (y,), (bit_true,) = (
        compiled.session(each).run(None, {"x": x}) for each in ("native", "bit-true")
    )
    np.testing.assert_array_equal(y, bit_true)
    assert_close(list(y[0]), list(truth(x)[0]), 2e-6)


@pytest.mark.parametrize("algorithm", NAMES)
@given(
    data=st.data(),
    inputs=st.integers(24, 100),
    outputs=st.sampled_from([5, 16, 48, 70, 112, 256]),
    target=st.sampled_from(WIDTHS),
    sizes=sizes,
)
def test_matches_float64_and_the_bit_true_mode(algorithm, data, inputs, outputs, target, sizes):
    """Images and output channels differ in size by many orders of magnitude."""
    case = replace(data.draw(cases(algorithm)), groups=1, inputs=inputs, outputs=outputs)
    assume(np.prod(case.weight_shape) < 120_000 and (algorithm == "gemm" or max(case.kernel) > 1))
    random, axes = np.random.default_rng(0), [1] * len(case.kernel)
    scales = 10 ** random.uniform(-3, 3, (outputs, *axes))
    weights = np.float32(random.standard_normal(case.weight_shape) * scales[:, None])
    compiled, truth = paired(algorithm, case, weights, target)
    with guarded() as guards:
        sessions = [compiled.session(*choice) for choice in SESSIONS]
        for size in sizes[:2]:
            shape = case.input_shape(size[0], [2 + extra // 2 for extra in size[1]])
            loudness = 10 ** random.uniform(-4, 4, (shape[0], 1, *axes))
            x = guards.copy(np.float32(np.abs(random.standard_normal(shape)) * loudness))
            results = [session.run(None, {"x": x})[0] for session in sessions]
            for result in results:
                evened = scales * loudness
                assert_close(
                    [result / evened], [truth(x) / evened], 5e-6 if algorithm == "gemm" else 2e-5
                )
            bit_true, alone, shared, plain = (result.tobytes() for result in results)
            assert bit_true == alone == shared != plain


@pytest.mark.parametrize("backend", ["native", "bit-true"])
def test_a_quiet_pixel_is_as_accurate_as_a_loud_one(backend):
    random, case = np.random.default_rng(0), usual_case("gemm")
    compiled, truth = paired("gemm", case, random.standard_normal(case.weight_shape, np.float32))
    loudness = 10 ** random.uniform(-4, 4, (9, 9))
    x = np.float32(np.abs(random.standard_normal((1, 48, 9, 9))) * loudness)
    (y,) = compiled.session(backend).run(None, {"x": x})
    assert_close([y / loudness], [truth(x) / loudness], 5e-6)


@pytest.mark.parametrize("algorithm", NAMES)
@pytest.mark.parametrize("trouble", ["ignored by all", "huge", "inf", "nan"])
def test_loud_inputs(algorithm, trouble):
    random, case = np.random.default_rng(0), usual_case(algorithm)
    weights = random.standard_normal(case.weight_shape, np.float32)
    x = random.standard_normal((1, 48, 9, 9), np.float32)
    if trouble in ("inf", "nan"):
        x[0, 3, 4, 4] = float(trouble)
    elif trouble == "huge":
        x *= 1e28
    else:
        weights[:, 3], x[0, 3, 4, 4] = 0, 1e6
    assert_each_channel_is_close(algorithm, case, weights, x)


@pytest.mark.parametrize("algorithm", NAMES)
@pytest.mark.parametrize("loudness", [1e3, 2e3, 4e3, 8e3, 16e3])
def test_quiet_pixels_do_not_cover_for_a_loud_one(algorithm, loudness):
    random, case = np.random.default_rng(0), replace(usual_case(algorithm), inputs=256)
    weights = random.standard_normal(case.weight_shape, np.float32)
    x = np.maximum(random.standard_normal((1, 256, 28, 28), np.float32), 0)
    weights[:, 5], x[0, 5, 7, 7] = weights[:, 5] / loudness, loudness
    compiled, truth = paired(algorithm, case, weights)
    assert_close(compiled.session(threads=1).run(None, {"x": x}), [truth(x)], 1e-4)


@pytest.mark.parametrize("backend", ["native", "bit-true"])
def test_a_bias_does_not_cover_for_lost_digits(backend):
    random, case = np.random.default_rng(0), usual_case("gemm")
    weights = random.standard_normal(case.weight_shape, np.float32) / 7
    x = random.standard_normal((1, 48, 9, 9), np.float32)
    weights[:, 5], x[0, 5] = weights[:, 5] / 1e4, x[0, 5] * 1e4
    compiled, truth = paired("gemm", case, weights, bias=np.full(32, 50, np.float32))
    assert_close([compiled.session(backend).run(None, {"x": x})[0] - 50], [truth(x)], 2e-5)


@pytest.mark.parametrize("algorithm", NAMES)
def test_a_lone_pixel_on_a_blank(algorithm):
    random, case = np.random.default_rng(0), usual_case(algorithm)
    x = np.zeros((1, 48, 40, 40), np.float32)
    x[0, :, 20, 20] = random.standard_normal(48)
    compiled, truth = paired(algorithm, case, random.standard_normal(case.weight_shape, np.float32))
    for backend in ("native", "bit-true"):
        assert_close(compiled.session(backend).run(None, {"x": x}), [truth(x)])


@pytest.mark.parametrize("algorithm", NAMES)
@pytest.mark.parametrize("oddity", [1e-13, 1e-18, 1e-28, "faint weights"])
def test_faint_values(algorithm, oddity):
    random, case = np.random.default_rng(0), usual_case(algorithm)
    weights = random.standard_normal(case.weight_shape, np.float32)
    x = random.standard_normal((1, 48, 9, 9), np.float32)
    if oddity == "faint weights":
        weights[::2] *= 1e-25
    else:
        x *= oddity
    assert_each_channel_is_close(algorithm, case, weights, x)


@pytest.mark.parametrize("algorithm", NAMES)
@pytest.mark.parametrize(("weight", "pixel"), [(0, 1), (1, 0)], ids=["pruned", "blank"])
def test_zeros_give_zeros(algorithm, weight, pixel):
    random, case = np.random.default_rng(0), usual_case(algorithm)
    weights = weight * random.standard_normal(case.weight_shape, np.float32)
    x = pixel * random.standard_normal((1, 48, 9, 9), np.float32)
    compiled, _ = paired(algorithm, case, weights)
    for backend in ("native", "bit-true"):
        assert not compiled.session(backend).run(None, {"x": x})[0].any()


@pytest.mark.parametrize("algorithm", NAMES)
def test_results_that_cancel_in_any_product(algorithm):
    """Filters that sum to zero, over a flat image."""
    case, x = usual_case(algorithm), np.ones((1, 48, 9, 9), np.float32)
    weights = np.random.default_rng(0).standard_normal(case.weight_shape, np.float32)
    compiled, _ = paired(algorithm, case, weights - weights.mean(1, keepdims=True))
    assert np.abs(compiled.session().run(None, {"x": x})[0]).max() < 1e-5 * np.sqrt(weights[0].size)


def test_forcing_gemm_gives_the_plain_form():
    graph = Graph()
    graph.conv(graph.input(1, 256, 14, 14), 256, 256, 1)
    options = {
        "target": replace(convopt.targets.find_target("x86-64-v4"), variants=("paired",)),
        "threads": 1,
    }
    assert convopt.compile(graph.model(), **options).layers[0].variant == "paired"
    assert convopt.compile(graph.model(), algorithm="gemm", **options).layers[0].variant is None


def sessions_of(compiled):
    return {name: compiled.session(name) for name in ("native", "bit-true")}


@pytest.mark.parametrize("inputs", [24, 100, 1536])
def test_all_the_loudness_in_one_pair(inputs):
    """At every level, from rows that are paired to those that must be summed plainly."""
    random, case = np.random.default_rng(0), Case(1, inputs, 20, (1,), (1,), (1,), (0, 0))
    weights = weights_of("normal", random, case.weight_shape)
    x = random.standard_normal((1, inputs, 200), np.float32)
    x[:, [0, min(16, inputs // 3)]] *= np.geomspace(1, 1e6, 200, dtype=np.float32)
    check_layer(sessions_of(paired("gemm", case, weights)[0]), case.convolve, x, weights)


@pytest.mark.parametrize("inputs", [100, 3000])
def test_quiet_products_that_rounding_would_all_drop(inputs):
    random, case = np.random.default_rng(0), Case(1, inputs, 4, (1,), (1,), (1,), (0, 0))
    weights = weights_of("normal", random, case.weight_shape)
    x = np.sign(weights[:1]) * np.geomspace(1e-11, 1e-4, 200, dtype=np.float32)
    x[:, 0] = 1
    check_layer(sessions_of(paired("gemm", case, weights)[0]), case.convolve, x, weights)


@pytest.mark.parametrize("oddity", ["one sign", "equal", "denormal", "one owner", "infinite"])
def test_weights_meant_to_hurt(oddity):
    random, case = np.random.default_rng(0), Case(1, 200, 20, (1,), (1,), (1,), (0, 0))
    weights = weights_of("normal", random, case.weight_shape)
    if oddity == "denormal":
        weights[:, ::7] *= 1e-39
    elif oddity == "one owner":  # A faint channel is the only one to weigh some inputs.
        weights[0] *= 1e-6
        weights[1:, ::3] = 0
    elif oddity == "infinite":
        weights[3, 5] = np.inf
    else:
        weights = np.abs(weights) if oddity == "one sign" else np.full_like(weights, 0.3)
    session = paired("gemm", case, weights)[0].session()
    for name in ("one-hot", "two-hot", "heavy tails", "offset", "first channel loud"):
        x = hurtful(name, random, (1, 200, 500))
        check_layer({"native": session}, case.convolve, x, weights)


def test_weights_that_leave_the_bound_no_room_are_not_paired(monkeypatch):
    monkeypatch.undo()
    random, case = np.random.default_rng(0), Case(1, 96, 300, (1,), (1,), (1,), (0, 0))
    weights = weights_of("normal", random, case.weight_shape)
    options = {
        "target": replace(WIDTHS[0], variants=("paired",)),
        "cost_model": Preferring("gemm", "paired"),
    }
    (layer,) = convopt.compile(one_layer(case, weights), **options).layers
    assert layer.variant == "paired"
    weights[:, :48] *= 1e-4
    weights[0, :48] = random.choice([-0.0123, 0.0123], (48, 1))
    (layer,) = convopt.compile(one_layer(case, weights), **options).layers
    assert layer.variant is None
    assert "not paired" in layer.notes[0]

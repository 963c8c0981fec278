"""The paired variants, which run on any CPU though only some gain by them."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.convolution import Case, cases, sizes
from support.graphs import WIDTHS, Graph, assert_close
from support.guards import guarded

import convopt
from convopt.algorithms.paired import PAIRED
from convopt.executors.executor import Alarmed

NAMES = [kind.name for kind in PAIRED]
SESSIONS = ("bit-true", 1), ("native", 1), ("native", 3), ("numpy", 1)


@dataclass
class Pairing:
    algorithm: str
    name, is_time = "pairing", True

    def cost(self, candidate, target):
        return (
            1.0
            if (candidate.algorithm, candidate.layer.variant) == (self.algorithm, "paired")
            else 2.0
        )


def paired(algorithm, case, weights, target=WIDTHS[0], bias=""):
    graph = Graph()
    x = graph.input("n", case.inputs, *"hw"[: len(case.kernel)])
    graph.Conv(x, weights, bias, **case.attributes)
    compiled = convopt.compile(
        graph.model(),
        {"x": case.input_shape(1, (9, 9))},
        target=replace(target, variants=("paired",)),
        cost_model=Pairing(algorithm),
    )
    (layer,) = convopt.load(compiled.to_onnx()).layers
    assert (layer.algorithm, layer.variant) == (algorithm, "paired")
    return compiled, lambda x: case.convolve(x, weights)


def usual_case(algorithm):
    taps = {"gemm": 1, "decomposed": 5}.get(algorithm, 3)
    return Case(1, 48, 32, (taps, taps), (1, 1), (1, 1), (taps // 2,) * 4)


def assert_each_channel_is_close(algorithm, case, weights, x):
    compiled, truth = paired(algorithm, case, weights)
    (y,), (bit_true,) = (
        compiled.session(each).run(None, {"x": x}) for each in ("native", "bit-true")
    )
    np.testing.assert_array_equal(y, bit_true)
    tolerance = 1e-5 if algorithm == "winograd_f4" else 2e-6
    assert_close(list(y[0]), list(truth(x)[0]), tolerance)


@pytest.fixture
def no_second_run(monkeypatch):
    monkeypatch.setattr("convopt.executors.native.runner.Alarmed", AssertionError)
    monkeypatch.setattr("convopt.executors.numpy_executor.Alarmed", AssertionError)


@pytest.mark.parametrize("algorithm", NAMES)
@settings(max_examples=8)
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


@pytest.mark.parametrize("algorithm", ["gemm", "im2col", "winograd_f4"])
@pytest.mark.parametrize("trouble", ["ignored by all", "ignored by one", "huge", "inf", "nan"])
def test_what_pairing_would_get_wrong_is_run_plainly(algorithm, trouble):
    random, case = np.random.default_rng(0), usual_case(algorithm)
    weights = random.standard_normal(case.weight_shape, np.float32)
    x = random.standard_normal((1, 48, 9, 9), np.float32)
    if trouble in ("inf", "nan"):
        x[0, 3, 4, 4] = float(trouble)
    elif trouble == "huge":
        x *= 1e28
    else:
        weights[slice(None) if "all" in trouble else 21, 3], x[0, 3, 4, 4] = 0, 1e6
    assert_each_channel_is_close(algorithm, case, weights, x)


@pytest.mark.parametrize("algorithm", ["gemm", "im2col", "winograd_f4"])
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


@pytest.mark.parametrize("algorithm", ["gemm", "im2col", "winograd_f4"])
def test_a_lone_pixel_on_a_blank_needs_no_second_run(no_second_run, algorithm):
    random, case = np.random.default_rng(0), usual_case(algorithm)
    x = np.zeros((1, 48, 40, 40), np.float32)
    x[0, :, 20, 20] = random.standard_normal(48)
    compiled, truth = paired(algorithm, case, random.standard_normal(case.weight_shape, np.float32))
    for backend in ("native", "bit-true"):
        assert_close(compiled.session(backend).run(None, {"x": x}), [truth(x)])


@pytest.mark.parametrize("algorithm", ["gemm", "im2col", "winograd_f4"])
@pytest.mark.parametrize("oddity", [1e-13, 1e-18, 1e-28, "faint weights"])
def test_what_pairing_gets_right_is_run_once(no_second_run, algorithm, oddity):
    random, case = np.random.default_rng(0), usual_case(algorithm)
    weights = random.standard_normal(case.weight_shape, np.float32)
    x = random.standard_normal((1, 48, 9, 9), np.float32)
    if oddity == "faint weights":
        weights[::2] *= 1e-25
    else:
        x *= oddity
    assert_each_channel_is_close(algorithm, case, weights, x)


@pytest.mark.parametrize("algorithm", ["gemm", "im2col", "winograd_f4"])
@pytest.mark.parametrize(("weight", "pixel"), [(0, 1), (1, 0)], ids=["pruned", "blank"])
def test_zeros_give_zeros_without_a_second_run(no_second_run, algorithm, weight, pixel):
    random, case = np.random.default_rng(0), usual_case(algorithm)
    weights = weight * random.standard_normal(case.weight_shape, np.float32)
    x = pixel * random.standard_normal((1, 48, 9, 9), np.float32)
    compiled, _ = paired(algorithm, case, weights)
    for backend in ("native", "bit-true"):
        assert not compiled.session(backend).run(None, {"x": x})[0].any()


@pytest.mark.parametrize("algorithm", ["gemm", "im2col", "winograd_f4"])
def test_results_that_cancel_in_any_product_need_no_second_run(no_second_run, algorithm):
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


def test_a_model_that_always_alarms_is_seldom_run_twice(monkeypatch):
    random, case, alarms = np.random.default_rng(0), usual_case("gemm"), []
    weights = random.standard_normal(case.weight_shape, np.float32)
    quiet = random.standard_normal((1, 48, 9, 9), np.float32)
    loud = quiet.copy()
    weights[:, 3], loud[0, 3] = 0, 1e6
    compiled, truth = paired("gemm", case, weights)
    session = compiled.session()
    monkeypatch.setattr(
        "convopt.executors.native.runner.Alarmed",
        lambda alarm: alarms.append(alarm) or Alarmed(alarm),
    )

    def run(x, times):
        outputs = [session.run(None, {"x": x})[0] for _ in range(times)]
        assert_close(outputs, [truth(x)] * times, 2e-6)
        return outputs

    (paired_bits,) = run(quiet, 1)
    run(loud, 100)
    assert len(alarms) == 6
    first, *_, last = run(quiet, 32)
    assert not np.array_equal(first, paired_bits)
    np.testing.assert_array_equal(last, paired_bits)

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


def paired(algorithm, case, weights, target=WIDTHS[0]):
    graph = Graph()
    x = graph.input("n", case.inputs, *"hw"[: len(case.kernel)])
    graph.Conv(x, weights, **case.attributes)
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


@pytest.fixture
def no_second_run(monkeypatch):
    monkeypatch.setattr("convopt.executors.native.runner.Alarmed", AssertionError)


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
@pytest.mark.parametrize(
    "trouble", ["a loud channel that is ignored", "tiny", "huge", "inf", "nan"]
)
def test_what_pairing_would_get_wrong_is_run_plainly(algorithm, trouble):
    random, case = np.random.default_rng(0), usual_case(algorithm)
    weights = random.standard_normal(case.weight_shape, np.float32)
    x = random.standard_normal((1, 48, 9, 9), np.float32)
    if trouble in ("inf", "nan"):
        x[0, 3, 4, 4] = float(trouble)
    elif trouble in ("tiny", "huge"):
        x *= {"tiny": 1e-28, "huge": 1e28}[trouble]
    else:
        weights[:, 3], x[0, 3, 4, 4] = 0, 1e6
    compiled, truth = paired(algorithm, case, weights)
    tolerance = 1e-5 if algorithm == "winograd_f4" else 2e-6
    assert_close(compiled.session().run(None, {"x": x}), [truth(x)], tolerance)


@pytest.mark.parametrize("algorithm", ["gemm", "im2col", "winograd_f4"])
@pytest.mark.parametrize(("weight", "pixel"), [(0, 1), (1, 0)], ids=["pruned", "blank"])
def test_zeros_give_zeros_without_a_second_run(no_second_run, algorithm, weight, pixel):
    random, case = np.random.default_rng(0), usual_case(algorithm)
    weights = weight * random.standard_normal(case.weight_shape, np.float32)
    x = pixel * random.standard_normal((1, 48, 9, 9), np.float32)
    compiled, _ = paired(algorithm, case, weights)
    for backend in ("native", "bit-true"):
        assert not compiled.session(backend).run(None, {"x": x})[0].any()


def test_forcing_gemm_gives_the_plain_form():
    graph = Graph()
    graph.conv(graph.input(1, 256, 14, 14), 256, 256, 1)
    options = {
        "target": replace(convopt.targets.find_target("x86-64-v4"), variants=("paired",)),
        "threads": 1,
    }
    assert convopt.compile(graph.model(), **options).layers[0].variant == "paired"
    assert convopt.compile(graph.model(), algorithm="gemm", **options).layers[0].variant is None

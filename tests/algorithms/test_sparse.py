"""The sparse variants: the plain product's bits at any density, and when they are chosen."""

from dataclasses import replace

import numpy as np
import pytest
from support.contract import Preferring, check_layer, one_layer
from support.convolution import Case
from support.graphs import WIDTHS, Graph, check, run_reference
from support.guards import guarded

import convopt
from convopt.kernels.sparse_rows import SparseBlocking
from convopt.targets import find_target

TARGETS = [replace(target, variants=("sparse",)) for target in WIDTHS[:3]]


def layer(inputs, outputs, kernel=(1, 1), stride=1, dilation=1):
    rank, pads = len(kernel), tuple(taps // 2 * dilation for taps in kernel)
    return Case(1, inputs, outputs, kernel, (stride,) * rank, (dilation,) * rank, pads * 2)


def compiled_as(variant, case, weights, bias=None, **options):
    algorithm = "gemm" if max(case.kernel) == 1 else "direct"
    compiled = convopt.compile(
        one_layer(case, weights, bias),
        {"x": case.input_shape(1, (6, 6, 6))},
        cost_model=Preferring(algorithm, variant),
        **options,
    )
    return convopt.load(compiled.to_onnx())


def thinned(random, shape, density):
    return random.standard_normal(shape, np.float32) * (random.random(shape) < density)


CASES = {
    "one segment": layer(32, 64),
    "ragged channels": layer(77, 203),
    "one narrow panel": layer(19, 5),
    "ragged chunks": layer(728, 100, stride=2),
    "taps in one chunk": layer(16, 136, (3, 3)),
    "taps in several chunks": layer(52, 96, (3, 3), stride=2),
    "chunks within a tap": layer(300, 40, (3,), dilation=2),
    "a volume": layer(20, 70, (3, 1, 3)),
}


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: f"{target.lanes} lanes")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_has_the_bits_of_the_plain_product(case, target, monkeypatch):
    random = np.random.default_rng(0)
    weights = random.standard_normal(case.weight_shape, np.float32)
    bias = random.standard_normal(case.outputs, np.float32)
    # Narrow layers would otherwise never take the sparse loop.
    monkeypatch.setattr(SparseBlocking, "break_even", 0.6)
    sparse, plain = (compiled_as(v, case, weights, bias, target=target) for v in ("sparse", None))
    assert sparse.layers[0].variant == "sparse"
    extras = (0, 0, 0), (3, 4, 2), (400, 0, 0) if len(case.kernel) == 1 else (17, 26, 1)
    with guarded() as guards:
        sessions = [sparse.session(threads=1), sparse.session(threads=3)]
        reference = plain.session(threads=1)
        for shape in (case.input_shape(1, extra) for extra in extras):
            # In the last, some blocks take one loop and some the other.
            rising = np.linspace(0, 1.3, shape[2]).reshape(-1, *[1] * (len(shape) - 3))
            for density in (0, 0.05, 0.5, 1, rising):
                x = thinned(random, shape, density)
                x.flat[random.integers(x.size, size=2)] = np.nan, np.inf
                (expected,) = reference.run(None, {"x": x})
                for session in sessions:
                    (y,) = session.run(None, {"x": guards.copy(x)})
                    np.testing.assert_array_equal(y, expected)
        check_layer({"native": sessions[0]}, case.convolve, x, weights, bias)


def test_the_sign_of_a_zero_does_not_tell_which_loop_ran():
    case = layer(128, 64)
    weights, bias = np.ones(case.weight_shape, np.float32), np.full(64, -0.0, np.float32)
    weights[::2] = -1
    compiled = compiled_as("sparse", case, weights, bias, target=TARGETS[-1])
    for others in (0, 1):
        x = np.full((1, 128, 9, 9), others, np.float32)
        x[..., 0, 0] = 0
        for backend in ("native", "bit-true"):
            (y,) = compiled.session(backend, 1).run(None, {"x": x})
            assert y[..., 0, 0].tobytes() == bytes(4 * 64)


@pytest.mark.parametrize(("density", "is_skipped"), [(0.1, True), (1, False)])
def test_a_block_chooses_its_loop_by_its_zeros(density, is_skipped, monkeypatch):
    """An infinite weight shows whether its zero input was multiplied."""
    case, random = layer(64, 64), np.random.default_rng(0)
    weights = random.standard_normal(case.weight_shape, np.float32)
    weights[:, 7] = np.inf
    monkeypatch.setattr("convopt.compiler.safety.Safety.refusal", lambda *_: None)
    x = thinned(random, (1, 64, 9, 9), density)
    x[:, 7] = 0
    (y,) = compiled_as("sparse", case, weights, target=TARGETS[0]).session().run(None, {"x": x})
    assert np.isfinite(y).all() if is_skipped else np.isnan(y).all()


@pytest.mark.parametrize("weight", [np.inf, np.nan])
def test_is_refused_if_a_weight_is_not_finite(weight):
    case = layer(64, 64)
    weights = np.random.default_rng(0).standard_normal(case.weight_shape, np.float32)
    weights[3, 7] = weight
    compiled = compiled_as("sparse", case, weights, target=TARGETS[0])
    assert compiled.layers[0].variant is None
    assert any("not finite" in note for note in compiled.layers[0].notes)
    (y,) = compiled.session().run(None, {"x": np.zeros((1, 64, 3, 3), np.float32)})
    assert np.isnan(y[:, 3]).all()


def test_blocks_shrink_to_a_scratch_limit():
    case, random = layer(64, 64, (3, 3)), np.random.default_rng(0)
    weights = random.standard_normal(case.weight_shape, np.float32)
    compiled = compiled_as("sparse", case, weights, target=TARGETS[0], sram_limit=12_000)
    assert compiled.layers[0].variant == "sparse"
    assert 0 < compiled.layers[0].scratch_bytes <= 12_000
    with guarded() as guards:
        x = guards.copy(thinned(random, (2, 64, 9, 9), 0.1))
        check_layer({"native": compiled.session()}, case.convolve, x, weights)


def bottleneck(shift):
    """The model, and the name of the rectified map that its last layer reads."""
    graph = Graph()
    x = graph.input(1, 64, 14, 14)
    wide = graph.Conv(x, graph.normal(256, 64, 1, 1, scale=1 / 8), np.full(256, shift, np.float32))
    rectified = graph.Relu(
        graph.conv(wide, 256, 256, group=256, bias=False) if shift == 0 else wide
    )
    graph.Relu(graph.Add(graph.conv(rectified, 256, 64, 1, name="last"), x))
    return graph, rectified


@pytest.mark.parametrize(
    ("shift", "density", "variant"), [(-1, 0.16, "sparse"), (0, 0.5, ...), (1.5, 0.93, None)]
)
def test_noise_predicts_the_density_and_that_decides(shift, density, variant):
    compiled = check(bottleneck(shift)[0].model(), target=TARGETS[-1], threads=1, strict=True)
    last = convopt.load(compiled.to_onnx()).layers[-1]
    assert last.density == pytest.approx(density, abs=0.04)
    assert variant in (..., last.variant)


def test_a_sample_gives_the_density():
    graph, rectified = bottleneck(1.5)
    sample = {"x": 9 * thinned(graph.random, (1, 64, 14, 14), 0.3)}
    (values,) = run_reference(graph.model(rectified), sample)
    first, last = convopt.compile(graph.model(), sample=sample, strict=True).layers
    for record, array in ((first, sample["x"]), (last, values)):
        assert record.density == pytest.approx(np.mean(array != 0), abs=0.006)


@pytest.mark.parametrize("gates_zeros", [False, True])
def test_zero_inputs_save_energy_where_they_are_gated(gates_zeros):
    target = replace(find_target("winograd-unit"), gates_zeros=gates_zeros)
    thin, full = (
        convopt.compile(bottleneck(shift)[0].model(), target=target).layers[-1] for shift in (-1, 9)
    )
    share = thin.energy["multiply_pj"] / full.energy["multiply_pj"]
    assert share == pytest.approx(thin.density if gates_zeros else 1, rel=1e-3)


@pytest.mark.parametrize("inputs", [3, 64])
def test_is_not_chosen_for_a_dense_input(inputs):
    graph = Graph()
    graph.Relu(graph.conv(graph.input(1, inputs, 32, 256), inputs, 64))
    (only,) = convopt.compile(graph.model(), target="x86-64-v3", threads=1, strict=True).layers
    assert (only.density, only.variant) == (1, None)

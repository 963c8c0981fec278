"""The float16 variant: its bits, here and on Arm, and its range."""

from dataclasses import replace

import numpy as np
import pytest
from export.test_export import A55
from hypothesis import given
from hypothesis import strategies as st
from support.contract import HURTFUL, TOLERANCE, hurtful, weights_of, worst_share
from support.convolution import Case, cases, sizes
from support.graphs import ALL_BACKENDS, WIDTHS, Graph, noise, run_reference
from support.guards import guarded
from support.lossy import compiled_as, normal

import convopt
from convopt.algorithms import Convolution
from convopt.algorithms.catalogue import KINDS
from convopt.arithmetic.comparison import compare
from convopt.budget.offers import offers_for
from convopt.compiler.context import Admission
from convopt.compiler.options import Options
from convopt.compiling import compile_once
from convopt.graph.one_layer import one_layer
from convopt.kernels.window import Axis, Window
from convopt.targets import find_target, runs_here
from convopt.targets.target import EmulatingTarget

ALGORITHMS = ["gemm", "im2col", "winograd_f2", "winograd_f4"]
NO_FMA = find_target("x86-64-v2")
TARGETS = [*WIDTHS, *filter(runs_here, [NO_FMA])]
# The largest error, over the pixel's own scale, that the documentation allows.
BOUNDS = {"gemm": 0.034, "im2col": 0.034, "winograd_f2": 0.16, "winograd_f4": 0.16}
FLUSHING_CALLER = """
__attribute__((constructor)) static void flush(void) { __builtin_aarch64_set_fpcr(1 << 19); }
"""


def square(inputs, outputs, taps=1):
    return Case(1, inputs, outputs, (taps, taps), (1, 1), (1, 1), (taps // 2,) * 4)


def gemm(weights, rows, target="host"):
    """The layer, and its input with a pixel for each row."""
    weights = np.float32(weights)[..., None, None]
    x = np.ascontiguousarray(np.float32(rows).T[None, :, None])
    case = square(weights.shape[1], len(weights))
    return compiled_as("gemm", "float16", case, weights, x.shape, target), x


def assert_arm_agrees(compiled, x, folder):
    """The check program compares with what this machine computed."""
    compiled.export(folder, feeds={"x": x})
    (folder / "caller.c").write_text(FLUSHING_CALLER)
    result = A55.run(folder, "net_check.c", "caller.c", "net.o", arguments=[".", "1"])
    assert "1 thread(s): right, status 0, error 0," in result.stdout


@pytest.mark.thorough
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@given(data=st.data(), sizes=sizes, target=st.sampled_from(TARGETS))
def test_the_emulation_has_the_bits_of_numpy(algorithm, data, sizes, target):
    case = data.draw(cases(algorithm))
    case = replace(case, groups=1, outputs=max(2, case.outputs))
    random, shape = np.random.default_rng(0), case.input_shape(1, np.mod(sizes[0][1], 10))
    weights = weights_of("uneven", random, case.weight_shape)
    x = np.float32(random.standard_normal(shape) * random.lognormal(0, 4, shape))  # so, denormals
    compiled = compiled_as(algorithm, "float16", case, weights, shape, target)
    with guarded() as guards:
        (native,) = compiled.session(threads=2).run(None, {"x": guards.copy(x)})
    (expected,) = compiled.session("bit-true").run(None, {"x": x})
    if target.has_fma or "winograd" not in algorithm:
        np.testing.assert_array_equal(native, expected)
    assert compare(native, case.convolve(x, weights)).relative < 0.02


def test_threads_repair_only_their_own_channels():
    """With one tile, threads can only divide the channels. Its quiet pixels are repaired."""
    case, x = square(32, 96, 3), normal(1, 32, 4, 4)
    x[..., 0, 0] = 1e6
    compiled = compiled_as("winograd_f4", "float16", case, normal(*case.weight_shape), x.shape)
    alone, shared = (compiled.session(threads=n).run(None, {"x": x}) for n in (1, 2))
    np.testing.assert_array_equal(shared, alone)


# 3 x 683 and 3 x 685 lie halfway between two float16 values. The first product tips each away from
# the even one, though it is a denormal, and too small to change the sum in float32.
TIES = [[1, 0, 3]], [[2.0**-16, 0, 683], [0, 0, 683], [-(2.0**-16), 0, 685], [0, 0, 685]]


@pytest.mark.parametrize("target", TARGETS)
def test_a_multiply_add_rounds_once_and_keeps_denormals(target):
    compiled, x = gemm(*TIES, target)
    for backend in ALL_BACKENDS:
        (y,) = compiled.session(backend).run(None, {"x": x})
        assert y.ravel().tolist() == [2050, 2048, 2054, 2056]


def test_arm_keeps_denormals_though_its_caller_flushes_them(tmp_path):
    assert_arm_agrees(*gemm(*TIES, A55.target), tmp_path)


@pytest.mark.skipif(not runs_here(NO_FMA), reason="needs an x86 CPU")
def test_an_export_from_a_cpu_without_fma_stores_the_bits_of_arm(tmp_path, monkeypatch):
    monkeypatch.setattr("convopt.export.folder.host_target", lambda: NO_FMA)
    case, x = square(8, 8, 3), normal(1, 8, 8, 8)
    weights = normal(*case.weight_shape)
    compiled = compiled_as("winograd_f4", "float16", case, weights, x.shape, A55.target)
    assert_arm_agrees(compiled, x, tmp_path)


@pytest.mark.skipif(not runs_here(NO_FMA), reason="needs an x86 CPU")
def test_an_emulated_fma_rounds_once(monkeypatch):
    """The product lies halfway between two float32 values, and float64 loses what tips it."""
    weights = np.float32([[2.0**-70, 4097], [2.0**-70, 4099], [2.0**-70, -4097]])[..., None, None]
    x = np.float32([[1, -1, 0, np.inf], [4097] * 4])[None, :, None]
    monkeypatch.setattr("convopt.compiled.host_target", lambda: EmulatingTarget(**vars(NO_FMA)))
    compiled = compiled_as("gemm", None, square(2, 3), weights, x.shape, A55.target)
    (native,), (expected,) = (
        compiled.session(b).run(None, {"x": x}) for b in ("native", "bit-true")
    )
    assert native[0, 0, 0].tolist() == [4097**2 + 1, 4097**2 - 1, 4097**2 - 1, np.inf]
    np.testing.assert_array_equal(native, expected)


@pytest.mark.thorough
def test_arm_gives_the_bits_of_this_machine(tmp_path):
    graph, random = Graph(), np.random.default_rng(0)
    x = graph.input(1, 3, 9, 7)
    layers = {"im2col": (3, 19, 3), "winograd_f4": (19, 141, 3), "gemm": (141, 24, 1)}
    for name, shape in (layers | {"winograd_f2": (24, 10, 3)}).items():
        x = graph.LeakyRelu(graph.conv(x, *shape, name=name), alpha=1e-6)  # so, denormals
    admitted = {name: Admission(name, "float16", 0.0) for name in ALGORITHMS}
    compiled = compile_once(graph.model(), Options(target=A55.target), True, {}, admitted)
    assert [layer.variant for layer in compiled.layers if layer.convolution] == ["float16"] * 4
    x = np.float32(random.standard_normal((1, 3, 9, 7)) * 1e6)
    x[0, 0, 0, 0] = np.nan
    assert_arm_agrees(compiled, x, tmp_path)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("kind", ["uneven", "one-signed"])
def test_each_pixel_is_within_the_bound_of_its_own_scale(algorithm, kind):
    """NaN and infinity must also be where float32 has them, and a silent window must give zero."""
    case, shape = square(37, 21, 1 if algorithm == "gemm" else 3), (1, 37, 13, 14)
    random = np.random.default_rng(0)
    weights = weights_of(kind, random, case.weight_shape)
    session = compiled_as(algorithm, "float16", case, weights, shape).session()
    for name in HURTFUL:
        (y,) = session.run(None, {"x": (x := hurtful(name, random, shape))})
        assert worst_share(y, case.convolve, x, weights) * TOLERANCE <= BOUNDS[algorithm], name


@pytest.mark.parametrize("depth", [128, 1000, 8500])
def test_the_largest_products_do_not_overflow(depth):
    largest = 2 - 2.0**-20
    compiled, x = gemm(np.full((2, depth), largest), np.full((1, depth), largest * 2.0**100))
    for backend in ALL_BACKENDS:
        (y,) = compiled.session(backend).run(None, {"x": x})
        assert y.ravel().tolist() == [depth * 2.0**102] * 2


def test_the_sizes_of_inputs_rows_and_channels_do_not_matter():
    weights, rows = normal(20, 40), normal(9, 40)
    inputs, pixels, channels = (2.0 ** np.rint(normal(n) * 10) for n in (40, 9, 20))
    compiled, x = gemm(
        np.c_[weights * channels[:, None] / inputs, np.zeros(20)],
        np.c_[rows * pixels[:, None] * inputs, np.full(9, 3e38)],  # It has only zero weights.
    )
    (y,) = compiled.session().run(None, {"x": x})
    assert compare(y[0, :, 0] / np.outer(channels, pixels), weights @ rows.T).relative < 3e-3


def test_a_faint_weight_passes_on_an_infinity():
    compiled, x = gemm([[1, -1e-12], [1, 1]], [[1, np.inf]])
    for backend in ALL_BACKENDS:
        assert compiled.session(backend).run(None, {"x": x})[0].ravel().tolist() == [
            -np.inf,
            np.inf,
        ]


def test_it_refuses_rows_that_it_could_not_scale_as_one():
    assert "one group" in KINDS["gemm", "float16"].refusal(Convolution(8, 8, 2))
    volume = Convolution(8, 8, 1, Window(Axis(3), Axis(3), Axis(3)))
    assert "one slice" in KINDS["winograd_f4", "float16"].refusal(volume)
    assert not KINDS["im2col", "float16"].refusal(volume)


@pytest.mark.parametrize(("inputs", "outputs", "pays"), [(192, 32, False), (384, 64, True)])
def test_an_in_order_core_is_not_offered_a_layer_that_scaling_would_slow(inputs, outputs, pays):
    """By llvm-mca's Cortex-A55, these run at 0.92 and 1.25 times the speed of float32."""
    options = {"target": "cortex-a55", "threads": 1}
    compiled = convopt.compile(one_layer(inputs, outputs, 28, 1), **options)
    offers = offers_for(compiled, Options(**options))
    assert any(offer.variant == "float16" for offer in offers) == pays


def test_a_budget_takes_it_only_where_the_target_has_it():
    graph = Graph()
    x = graph.conv(graph.input(1, 96, 8, 8), 96, 128, 1, name="wide")
    graph.conv(x, 128, 4, 1, name="narrow")  # Scaling its rows would cost more than it saves.
    model = graph.model()
    feeds = [noise(model, seed) for seed in range(12)]
    a72, a76 = (
        convopt.compile(model, target=target, threads=1, max_error=0.02, calibration=feeds)
        for target in ("cortex-a72", "cortex-a76")
    )
    assert not any(layer.variant for layer in a72.layers)
    assert {layer.name: layer.variant for layer in a76.layers if layer.variant} == {
        "wide": "float16"
    }
    outputs = convopt.load(a76.to_onnx()).session().run(None, feeds[0])
    assert 1e-4 < compare(outputs, run_reference(model, feeds[0])).relative < 0.02

"""Every algorithm, in every executor, against convolution in float64."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.convolution import Case, cases, sizes
from support.graphs import BACKENDS, WIDTHS, Graph, assert_close
from support.guards import guarded

import convopt
from convopt.algorithms.catalogue import ALGORITHMS
from convopt.targets import host_target

FLOAT_ALGORITHMS = [name for name in ALGORITHMS if name not in ("ntt", "padded")]
TRANSFORMS = ["winograd_f2", "winograd_f4", "winograd_f6", "decomposed", "fft"]


def layer(case, algorithm, shape, **options):
    """A model whose batch and map are dynamic, and a function that gives its true output."""
    graph = Graph()
    x = graph.input("n", shape[1], *"hw"[: len(case.kernel)])
    weights, bias = graph.normal(*case.weight_shape), graph.normal(case.weight_shape[0])
    graph.Conv(x, weights, bias, **case.attributes)
    compiled = convopt.compile(graph.model(), {"x": shape}, algorithm=algorithm, **options)
    assert compiled.layers[0].algorithm == algorithm
    return compiled, lambda x: case.convolve(x, weights) + bias.reshape(-1, *[1] * len(case.kernel))


@pytest.mark.parametrize("algorithm", FLOAT_ALGORITHMS)
@given(
    data=st.data(), sizes=sizes, target=st.sampled_from(WIDTHS), threads=st.sampled_from([1, 2, 3])
)
def test_matches_float64(algorithm, data, sizes, target, threads):
    case, random = data.draw(cases(algorithm)), np.random.default_rng(0)
    compiled, truth = layer(case, algorithm, case.input_shape(*sizes[0]), target=target)
    with guarded() as guards:
        sessions = [compiled.session(backend, threads) for backend in BACKENDS]
        for size in sizes:
            x = guards.copy(random.standard_normal(case.input_shape(*size), np.float32))
            for session in sessions:
                tolerance = 1e-4 if algorithm == "winograd_f6" else 2e-5
                assert_close(session.run(None, {"x": x}), [truth(x)], tolerance)


@pytest.mark.thorough
@pytest.mark.parametrize("algorithm", FLOAT_ALGORITHMS)
@given(data=st.data(), sizes=sizes, target=st.sampled_from(WIDTHS))
def test_bit_true_numpy_gives_the_native_bits_at_any_width(algorithm, data, sizes, target):
    case = data.draw(cases(algorithm))
    shape = case.input_shape(1, sizes[0][1])
    compiled, _ = layer(case, algorithm, shape, target=target)
    feeds = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
    (expected,) = compiled.session("bit-true").run(None, feeds)
    for threads in (1, 3):
        (actual,) = compiled.session("native", threads).run(None, feeds)
        assert actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("algorithm", TRANSFORMS)
def test_a_value_that_is_not_finite_stays_within_its_windows(algorithm, value, backend):
    size = 5 if algorithm == "decomposed" else 3
    case = Case(1, 8, 8, (size, size), (1, 1), (1, 1), (size // 2,) * 4)
    compiled, truth = layer(case, algorithm, (1, 8, 20, 20))
    x = np.random.default_rng(0).standard_normal((1, 8, 20, 20), np.float32)
    x[0, 2, 9, 6] = value
    (y,) = compiled.session(backend).run(None, {"x": x})
    assert (~np.isfinite(y)).sum() == 8 * size * size
    assert_close([y], [truth(x)])


@pytest.mark.parametrize(
    "case",
    [
        Case(1, 4, 4, (15, 15), (1, 1), (1, 1), (7,) * 4),
        Case(20, 1, 1, (31, 31), (1, 1), (1, 1), (15,) * 4),
        Case(1, 3, 5, (150,), (1,), (1,), (0, 9)),
    ],
    ids=["15x15", "31x31 depthwise", "longer than a tile"],
)
def test_fft_with_large_windows(case):
    shape = case.input_shape(1, (45, 38))
    compiled, truth = layer(case, "fft", shape)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    for backend in BACKENDS:
        assert_close(compiled.session(backend).run(None, {"x": x}), [truth(x)])


def test_each_algorithm_rounds_in_its_own_way():
    """Equal bits would mean that a name had fallen back to another's computation."""
    case, shape = Case(1, 16, 16, (3, 3), (1, 1), (1, 1), (1,) * 4), (1, 16, 12, 12)
    feeds = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
    names = ["direct", "winograd_f2", "winograd_f4", "winograd_f6", "fft"]
    for backend in BACKENDS:
        sessions = [layer(case, name, shape)[0].session(backend) for name in names]
        assert len({session.run(None, feeds)[0].tobytes() for session in sessions}) == len(names)


@pytest.mark.parametrize("algorithm", ["direct", "winograd_f4", "fft"])
@pytest.mark.parametrize("dilation", [6, 18])
def test_a_dilation_near_the_maps_size(algorithm, dilation):
    case, shape = Case(1, 24, 20, (3, 3), (1, 1), (dilation,) * 2, (dilation,) * 4), (2, 24, 17, 29)
    compiled, truth = layer(case, algorithm, shape)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    for backend in BACKENDS:
        assert_close(compiled.session(backend, 3).run(None, {"x": x}), [truth(x)])


@pytest.mark.parametrize(("stride", "dilation"), [(2, 4), (4, 2), (2, 3), (6, 4)])
def test_fft_on_an_axis_that_is_strided_and_dilated(stride, dilation):
    case = Case(1, 3, 5, (31, 2), (stride,) * 2, (dilation,) * 2, (60, 1, 7, 0))
    shape = case.input_shape(1, (300, 17))
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    compiled, truth = layer(case, "fft", shape)
    (plain,) = layer(case, "direct", shape)[0].session().run(None, {"x": x})
    for backend in BACKENDS:
        with guarded() as guards:
            (y,) = compiled.session(backend, 3).run(None, {"x": guards.copy(x)})
        assert_close([y], [truth(x)])
        assert np.mean(y == plain) < 0.5  # A pixel that is repaired has the plain sum's bits.


def weighted_stage(case, algorithm, shape):
    (part,) = layer(case, algorithm, shape)[0].session().loaded.parts
    return next(stage for stage in part.executors[0].packed.weights if stage.parameters)


@pytest.mark.parametrize(("algorithm", "stride"), [("decomposed", 1), ("fft", 1), ("fft", 2)])
def test_dilation_does_not_enlarge_the_transformed_weights(algorithm, stride):
    def packed_bytes(dilation):
        case = Case(1, 16, 16, (7,), (stride,), (dilation,), (0, 0))
        return weighted_stage(case, algorithm, (1, 16, 200)).kernel.packed_bytes(host_target())

    assert packed_bytes(5) == packed_bytes(1) > 0


@pytest.mark.parametrize("algorithm", ["direct", "winograd_f4", "decomposed", "fft"])
def test_packing_takes_no_large_array_from_the_c_allocator(algorithm):
    """The allocator would keep that memory, once for each thread that packs."""
    taps, channels = (7, 512) if algorithm == "decomposed" else (3, 768)
    case = Case(1, channels, channels, (taps,), (1,), (1,), (0, 0))
    stage = weighted_stage(case, algorithm, (1, channels, 16))
    tracemalloc.start()
    try:
        stage.kernel.pack(stage.parameters, host_target())
        assert tracemalloc.get_traced_memory()[1] < stage.parameters.weights.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("target", WIDTHS[:3])
@pytest.mark.parametrize(("kernel", "inputs"), [((3, 3), 16), ((3, 3), 83), ((7, 2), 40)])
def test_skipping_planes_of_zero_weights_changes_no_bit(kernel, inputs, target):
    case, shape = Case(1, inputs, 20, kernel, (2, 2), (1, 1), (1,) * 4), (1, inputs, 19, 22)
    compiled, truth = layer(case, "decomposed", shape, target=target)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    (y,) = compiled.session().run(None, {"x": x})
    assert_close([y], [truth(x)])
    assert y.tobytes() == compiled.session("bit-true").run(None, {"x": x})[0].tobytes()

"""Each pixel is right on its own scale, for every algorithm that the default can choose."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from support.contract import (
    DENSE_WEIGHTS,
    DESIGNED_WEIGHTS,
    HURTFUL,
    check_layer,
    compile_preferring,
    hurtful,
    one_layer,
    weights_of,
    worst_share,
)
from support.convolution import Case, cases
from support.graphs import WIDTHS, Graph
from support.guards import guarded

import convopt
from convopt.algorithms.catalogue import LISTED

FOR_INTEGERS = ("ntt", "padded", "sparse_bytes", "widened")
DEFAULTS = [
    (kind.name, kind.variant)
    for kind in LISTED
    if not kind.is_lossy and {kind.name, kind.variant}.isdisjoint(FOR_INTEGERS)
]
TARGETS = [replace(target, variants=("paired", "sparse")) for target in WIDTHS[:3]]
every_default = pytest.mark.parametrize(("algorithm", "variant"), DEFAULTS)


def square(inputs, outputs, size, stride=1, groups=1):
    return Case(groups, inputs, outputs, (size, size), (stride, stride), (1, 1), (size // 2,) * 4)


def usual_case(algorithm, inputs=40, outputs=20):
    return {
        "gemm": square(inputs + 23, outputs, 1),
        "depthwise": square(1, 1, 19, groups=outputs),
        "grouped": square(4, 4, 9, groups=1 + inputs // 8),
        "planar": square(inputs, 1 + outputs % 7, 3),
        "im2col": square(inputs + 2, outputs, 3, 2),
        "decomposed": square(inputs, outputs, 7, 2),
        "fft": square(inputs, outputs, 5),
    }.get(algorithm, square(inputs, outputs, 3))


def chosen(compiled):
    return compiled.layers[0].algorithm, compiled.layers[0].variant


def fast_sessions(compiled, threads=1):
    return {name: compiled.session(name, threads) for name in ("native", "numpy")}


@every_default
@pytest.mark.parametrize("kind", [*DENSE_WEIGHTS, *DESIGNED_WEIGHTS])
def test_on_data_meant_to_hurt(algorithm, variant, kind):
    random, case = np.random.default_rng(0), usual_case(algorithm)
    weights = weights_of(kind, random, case.weight_shape)
    bias = np.float32(random.standard_normal(len(weights)) * 1e-3) if kind == "uneven" else None
    shape = case.input_shape(1, (10, 13))
    model = one_layer(case, weights, bias)
    compiled = compile_preferring(model, shape, algorithm, variant, target=TARGETS[0])
    assert chosen(compiled) == (algorithm, variant) or kind in DESIGNED_WEIGHTS
    sessions = fast_sessions(compiled)
    if kind == "normal":
        sessions["bit-true"] = compiled.session("bit-true")
    for name in HURTFUL:
        check_layer(sessions, case.convolve, hurtful(name, random, shape), weights, bias)


@pytest.mark.thorough
@every_default
@given(data=st.data(), target=st.sampled_from(TARGETS), seed=st.integers(0, 1000))
def test_on_any_layer(algorithm, variant, data, target, seed):
    case, random = data.draw(cases(algorithm)), np.random.default_rng(seed)
    if variant or case.inputs == case.outputs == 1:
        case = replace(case, groups=1, inputs=case.inputs + 24 * bool(variant))
    assume(np.prod(case.weight_shape) < 100_000)
    weights = weights_of(random.choice(list(DENSE_WEIGHTS)), random, case.weight_shape)
    bias = np.float32(random.standard_normal(len(weights)) * random.choice([0, 1e-3]))
    shape = case.input_shape(2, random.integers(0, 20, 2))
    model = one_layer(case, weights, bias)
    compiled = compile_preferring(model, shape, algorithm, variant, target=target)
    with guarded() as guards:
        sessions = fast_sessions(compiled, threads=3)
        for name in random.choice(list(HURTFUL), 5, replace=False):
            x = guards.copy(hurtful(name, random, shape))
            check_layer(sessions, case.convolve, x, weights, bias)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("algorithm", "variant"),
    [pair for pair in DEFAULTS if pair[0] not in ("depthwise", "grouped")],
)
@pytest.mark.parametrize(
    ("inputs", "outputs", "target"),
    [(1, 17, 0), (15, 16, 1), (16, 65, 0), (17, 15, 2), (81, 33, 1), (129, 2, 0)],
)
def test_a_sentinel_at_every_place_of_a_tile(algorithm, variant, inputs, outputs, target):
    """Channels fall below, at and above a vector and a chunk, and maps leave every remainder."""
    random, case = np.random.default_rng(0), usual_case(algorithm, inputs, outputs)
    weights = weights_of("normal", random, case.weight_shape)
    options = {"target": TARGETS[target % len(TARGETS)]}
    shape = (1, case.inputs, 9, 9)
    compiled = compile_preferring(one_layer(case, weights), shape, algorithm, variant, **options)
    assert chosen(compiled) == (algorithm, variant)
    with guarded() as guards:
        sessions = {"native": compiled.session(threads=2)}
        for rows, columns in ((1, 2), (3, 8), (4, 5), (6, 7), (9, 4)):
            x = random.random((rows * columns, case.inputs, rows, columns), np.float32)
            for image, place in enumerate(np.ndindex(rows, columns)):
                x[image, image % case.inputs, *place] = (1e7, np.nan, -9999)[image % 3]
            check_layer(sessions, case.convolve, guards.copy(x), weights)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("algorithm", "size", "tile", "inputs"),
    [
        ("winograd_f2", 3, 4, 64),
        ("winograd_f4", 3, 6, 1),
        ("winograd_f4", 3, 6, 80),
        ("decomposed", 2, 5, 64),
        ("decomposed", 4, 7, 24),
        ("fft", 5, 8, 2),
    ],
)
@pytest.mark.parametrize("are_alike", [False, True], ids=["normal", "alike channels"])
def test_at_every_contrast_on_inputs_matched_to_the_weights(
    algorithm, size, tile, inputs, are_alike
):
    """Each image is a tile with one quiet window. The worst just escapes repair."""
    random, count = np.random.default_rng(0), 1500
    case = Case(1, inputs, 4, (size, size), (1, 1), (1, 1), (0,) * 4)
    weights = weights_of("normal", random, case.weight_shape)
    if are_alike:
        weights = np.sign(weights[:1, :, :1, :1]) * (np.abs(weights) + 4)
    compiled = convopt.compile(
        one_layer(case, weights), {"x": (1, inputs, 9, 9)}, algorithm=algorithm
    )
    loud = np.sign(weights[0, :, :1, :1]) * random.standard_normal((count, 1, tile, tile)) ** 3
    x = loud * random.uniform(1, 1.001, (count, inputs, tile, tile))
    for image, (top, left) in zip(
        x, random.integers(tile - size + 1, size=(count, 2)), strict=True
    ):
        window = image[:, top : top + size, left : left + size]
        window[...] = random.uniform(0.5, 1, window.shape) * 10 ** random.uniform(-4, 0)
    check_layer({"native": compiled.session()}, case.convolve, np.float32(x), weights)


@pytest.mark.parametrize(
    ("algorithm", "taps", "stride"), [("decomposed", 29, 1), ("decomposed", 39, 8), ("fft", 79, 16)]
)
def test_silence_just_past_a_filter_that_is_cut_into_pieces(algorithm, taps, stride):
    """The last piece is padded with zeros, so it meets inputs that are outside the window."""
    random, case = np.random.default_rng(0), Case(1, 16, 32, (taps,), (stride,), (1,), (0, 0))
    weights, bias = weights_of("normal", random, case.weight_shape), np.float32(random.random(32))
    x = np.float32(random.standard_normal((1, 16, 4000)) * (random.random(4000) < 1 / taps))
    compiled = compile_preferring(one_layer(case, weights, bias), x.shape, algorithm)
    assert chosen(compiled) == (algorithm, None)
    check_layer(fast_sessions(compiled), case.convolve, x, weights, bias)


@pytest.mark.parametrize("algorithm", ["winograd_f2", "winograd_f4", "decomposed", "fft"])
@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_a_transform_repairs_only_what_it_must(algorithm, backend):
    """Outputs far from a sentinel keep their bits, and few anywhere have a plain sum's."""
    random, case = np.random.default_rng(0), usual_case(algorithm)
    model = one_layer(case, weights_of("normal", random, case.weight_shape))
    clean = np.maximum(random.standard_normal((1, case.inputs, 48, 48), np.float32), 0)
    spoiled = clean.copy()
    spoiled[..., 1, 1] = 1e6
    fast, plain = (
        convopt.compile(model, {"x": clean.shape}, algorithm=name).session(backend)
        for name in (algorithm, "direct")
    )
    (y,), (repaired,), (sums,) = (
        session.run(None, {"x": x})
        for session, x in ((fast, clean), (fast, spoiled), (plain, clean))
    )
    assert not (y == sums).all(1).any()
    np.testing.assert_array_equal(y[..., 8:, :], repaired[..., 8:, :])


@pytest.mark.parametrize(
    ("algorithm", "case"),
    [
        ("gemm", square(70_000, 3, 1)),
        ("direct", square(400, 3, 3)),
        ("im2col", square(3, 3, 31)),
        ("direct", square(3, 3, 31)),
        ("depthwise", Case(3, 1, 1, (20_000,), (1,), (1,), (0, 0))),
        ("grouped", square(4, 2, 9, groups=2)),
        ("planar", Case(1, 1, 1, (8000,), (1,), (1,), (0, 0))),
    ],
    ids=str,
)
def test_a_long_sum_whose_roundings_all_go_one_way(algorithm, case):
    weights = np.ones(case.weight_shape, np.float32)
    case = replace(case, pads=(0,) * len(case.pads))
    x = np.full(case.input_shape(1, (0, 0)), 0.99 * 2.0**-24, np.float32)
    x[0, :: case.inputs, *[0] * len(case.kernel)] = 1
    compiled = convopt.compile(one_layer(case, weights), {"x": x.shape}, algorithm=algorithm)
    sessions = fast_sessions(compiled)
    if weights.size < 20_000:
        sessions["bit-true"] = compiled.session("bit-true")

    def whole_window(x, weights):
        products = x.astype(np.float64).reshape(case.groups, 1, -1) * weights.reshape(
            case.groups, case.outputs, -1
        )
        return products.sum(-1).reshape(1, -1, *[1] * len(case.kernel))

    for values in (x, np.full_like(x, 200.3)):
        check_layer(sessions, whole_window, values, weights)


def test_a_long_average_pool():
    graph = Graph()
    graph.AveragePool(graph.input(1, 3, 50_000), kernel_shape=[50_000])
    for session in fast_sessions(convopt.compile(graph.model(), strict=True)).values():
        (y,) = session.run(None, {"x": np.full((1, 3, 50_000), 200.3, np.float32)})
        np.testing.assert_allclose(y, 200.3, rtol=2e-5)


def transposed(stride, dilation, groups, x, weights):
    """From the definition: each tap spreads the whole map."""
    (rows, columns), taps = x.shape[2:], weights.shape[2:]
    size = [
        (n - 1) * stride + (k - 1) * dilation + 1
        for n, k in zip((rows, columns), taps, strict=True)
    ]
    y = np.zeros((len(x), groups, weights.shape[1], *size))
    x = x.astype(np.float64).reshape(len(x), groups, -1, rows, columns)
    weights = weights.reshape(groups, -1, *weights.shape[1:])
    for down, across in np.ndindex(taps):
        reached = y[..., down * dilation :: stride, across * dilation :: stride]
        reached[..., :rows, :columns] += np.einsum(
            "ngiyx,gio->ngoyx", x, weights[..., down, across]
        )
    return y.reshape(len(y), -1, *size)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("algorithm", "variant", "size", "stride", "dilation", "groups"),
    [
        ("gemm", "paired", 2, 2, 1, 1),
        ("gemm", None, 1, 2, 1, 1),
        ("direct", None, 3, 2, 1, 1),
        ("im2col", None, 3, 2, 1, 1),
        ("im2col", "paired", 4, 2, 1, 1),
        ("decomposed", None, 3, 2, 1, 1),
        ("decomposed", None, 4, 2, 1, 2),
        ("winograd_f4", None, 5, 2, 1, 1),
        ("fft", None, 3, 1, 2, 1),
        ("grouped", None, 3, 2, 1, 36),
        ("depthwise", None, 3, 1, 2, 36),
    ],
)
def test_each_pixel_of_a_conv_transpose(algorithm, variant, size, stride, dilation, groups):
    """Its phases are computed together, but are pixels with windows and scales of their own."""
    random, graph, shape = np.random.default_rng(0), Graph(), (1, 36, 7, 9)
    weights = weights_of("normal", random, (36, 1 if groups == 36 else 42, size, size))
    weights[..., ::2, ::2] *= 0.6 if variant else 0.2
    bias = np.float32(random.standard_normal(groups * weights.shape[1]) * 1e-4)
    attributes = {"strides": [stride] * 2, "dilations": [dilation] * 2, "group": groups}
    graph.ConvTranspose(graph.input(*shape), weights, bias, **attributes)
    compiled = compile_preferring(graph.model(), shape, algorithm, variant, target=TARGETS[0])
    assert chosen(compiled) == (algorithm, variant)
    sessions = fast_sessions(compiled) | {"bit-true": compiled.session("bit-true")}
    for name in HURTFUL:
        linear = partial(transposed, stride, dilation, groups)
        check_layer(sessions, linear, hurtful(name, random, shape), weights, bias)


def test_the_measure_finds_a_quiet_pixel_that_is_wrong():
    random, case = np.random.default_rng(0), square(4, 4, 3)
    weights = weights_of("normal", random, case.weight_shape)
    x = hurtful("hiss beside noise", random, (1, 4, 9, 9))
    y = np.float32(case.convolve(x, weights))
    assert worst_share(y, case.convolve, x, weights) < 0.01
    assert worst_share(y + 1e-6 * np.abs(y).max(), case.convolve, x, weights) > 1

"""Attention, as exporters write it and as ONNX's operator, and the views around products."""

from itertools import product

import numpy as np
import onnx.reference
import pytest
from support.graphs import ALL_BACKENDS, WIDTHS, Graph, assert_close, check, noise, structure
from support.guards import guarded as guard_pages

import convopt
from convopt.estimate import stopwatch
from convopt.executors.profiling import profile

LOWEST = float(np.finfo(np.float32).min)


def heads(graph, x, count, size, order=(0, 2, 1, 3)):
    return graph.Transpose(graph.Reshape(x, [0, 0, count, size]), perm=order)


def merged(graph, x):
    return graph.Reshape(graph.Transpose(x, perm=(0, 2, 1, 3)), [0, 0, -1])


def without_nans(graph, weights):
    return graph.Where(graph.IsNaN(weights), 0.0, weights)


def separate(graph, score=lambda scores: scores, weigh=lambda weights: weights):
    q, k, v = (graph.input("b", "n" if name == "q" else "m", 24, name=name) for name in "qkv")
    scores = graph.MatMul(heads(graph, q, 3, 8), heads(graph, k, 3, 8, (0, 2, 3, 1)))
    weights = weigh(graph.Softmax(score(scores), axis=-1))
    merged(graph, graph.MatMul(weights, heads(graph, v, 3, 8)))


def scaled_after(graph):
    separate(graph, lambda scores: graph.Div(scores, 2.8), lambda x: graph.Cast(x, to=1))


def with_padding_mask(graph):
    mask = graph.input("b", "m", name="padding")
    separate(graph, lambda scores: graph.Add(graph.Unsqueeze(mask, [1, 2]), scores))


def with_where(graph):
    mask = graph.input("b", 1, "n", "m", name="mask", dtype=bool)
    separate(graph, lambda scores: graph.Where(mask, scores, LOWEST))


def guarded(graph):
    mask = graph.input("b", 1, "n", "m", name="mask", dtype=bool)
    separate(graph, lambda x: graph.Where(mask, -np.inf, x), lambda x: without_nans(graph, x))


def joint(graph):
    packed = graph.Reshape(graph.input("b", "n", 72, name="qkv"), [0, 0, 3, 3, 8])
    parts = graph.Split(graph.Transpose(packed, perm=(2, 0, 3, 1, 4)), [1, 1, 1], outputs=3)
    q, k, v = (graph.Squeeze(part, [0]) for part in parts)
    k = graph.Transpose(k, perm=(0, 1, 3, 2))
    scores = graph.MatMul(graph.Mul(0.6, q), graph.Div(k, 1.7))
    merged(graph, graph.MatMul(graph.Softmax(scores), v))


def gathered(graph):
    packed = graph.Reshape(graph.input("b", "n", 72, name="qkv"), [0, 0, 3, 24])
    q, k, v = (graph.Gather(packed, index, axis=2) for index in (0, -2, 2))
    graph.MatMul(graph.Softmax(graph.MatMul(q, graph.Transpose(k, perm=(0, 2, 1)))), v)


def channels_first(graph):
    packed = graph.Reshape(graph.input("b", 72, "n", name="planes"), [0, 2, 36, -1])
    q, k, v = graph.Split(packed, [8, 8, 20], axis=2, outputs=3)
    scores = graph.MatMul(graph.Transpose(graph.Mul(q, 0.3), perm=(0, 1, 3, 2)), k)
    graph.MatMul(v, graph.Transpose(graph.Softmax(scores), perm=(0, 1, 3, 2)))


def feed(model, b, n, m):
    sizes = {"b": b, "n": n, "m": m}
    shapes = {
        value.name: [sizes.get(d.dim_param, d.dim_value) for d in value.type.tensor_type.shape.dim]
        for value in model.graph.input
    }
    feeds = noise(model, **shapes)
    if "mask" in feeds:
        feeds["mask"] = np.random.default_rng(1).random(shapes["mask"]) < 0.5
        feeds["mask"][0, 0, :2] = np.array([[True], [False]])[:n]
    return feeds


def built(form, opset=17):
    form(graph := Graph(opset))
    return graph.model()


def shapes_of(feeds):
    return {name: array.shape for name, array in feeds.items()}


def kernels(compiled, feeds):
    session = compiled.session()
    return [step.what for step in profile(lambda: session.run(None, feeds), 1)]


def node_by_node(model, feeds):
    with np.errstate(all="ignore"):
        return onnx.reference.ReferenceEvaluator(model).run(None, feeds)


@pytest.mark.parametrize(
    "form", [scaled_after, with_padding_mask, with_where, guarded, joint, gathered, channels_first]
)
def test_each_form_is_one_step_at_any_shape(form):
    model = built(form)
    feeds = [feed(model, *sizes) for sizes in ((2, 19, 101), (1, 1, 3))]
    compiled = check(model, *feeds, input_shapes=shapes_of(feeds[0]), strict=True)
    (layer,) = compiled.layers
    assert layer.reason == "recognised as attention"
    assert kernels(compiled, feeds[0]) == ["attention"]
    assert convopt.verify(compiled, feeds[0], model).passed


def test_verify_sees_small_rows_that_are_wrong():
    model = built(scaled_after)
    feeds, wrong = (
        feed(model, 2, 5, 7),
        built(lambda g: separate(g, lambda x: g.Div(x, 2.9), lambda x: g.Cast(x, to=1))),
    )
    feeds["q"][0], feeds["v"][1] = 0, feeds["v"][1] * 1e-6
    assert not convopt.verify(convopt.compile(wrong, strict=True), feeds, model).passed


def test_windows_regroup_the_scores_for_their_mask():
    graph = Graph()
    q, k, v = (graph.input(6, 2, 9, 4, name=name) for name in "qkv")
    scores = graph.MatMul(q, graph.Transpose(k, perm=(0, 1, 3, 2)))
    scores = graph.Reshape(graph.Add(scores, graph.normal(2, 9, 9)), [-1, 3, 2, 9, 9])
    scores = graph.Reshape(graph.Add(scores, graph.normal(3, 1, 9, 9)), [-1, 2, 9, 9])
    graph.MatMul(graph.Softmax(scores), v)
    model = graph.model()
    assert kernels(check(model, strict=True), noise(model)) == ["attention"]


@pytest.mark.parametrize("target", WIDTHS[:3], ids=lambda target: str(target.lanes))
@pytest.mark.parametrize("is_guarded", [False, True])
def test_masked_rows_nan_and_infinity_give_what_the_nodes_give(target, is_guarded):
    graph = Graph()
    bias = graph.input("b", 1, "n", "m", name="bias")
    weigh = (lambda x: without_nans(graph, x)) if is_guarded else (lambda x: x)
    separate(graph, lambda scores: graph.Add(scores, bias), weigh)
    feeds = feed(model := graph.model(), 2, 70, 200)
    rows = feeds["bias"][0, 0]
    rows[0], rows[1], rows[2, :150], rows[3, 50:] = -np.inf, LOWEST, -np.inf, -np.inf
    rows[4, 199], rows[5, 0], rows[6, 100], rows[7, 190] = np.nan, np.inf, np.inf, 1e30
    feeds["q"][0, 69, 0], feeds["k"][1, 7, 9] = np.nan, np.inf
    feeds["v"][0, 120, 20], feeds["v"][1, 3, 2] = np.nan, -np.inf
    compiled = convopt.compile(model, shapes_of(feeds), target=target, strict=True)
    for backend in ALL_BACKENDS:
        assert_close(compiled.session(backend).run(None, feeds), node_by_node(model, feeds))
    session = compiled.session()
    for row in (*range(8), 69):  # A lone query takes another way.
        lone = feeds | {"q": feeds["q"][:, [row]], "bias": feeds["bias"][:, :, [row]]}
        assert_close(session.run(None, lone), node_by_node(model, lone))


@pytest.mark.parametrize("target", WIDTHS[:3], ids=lambda target: str(target.lanes))
def test_every_remainder_with_any_threads_and_any_batch(target):
    graph = Graph()
    q, k = graph.input("b", "n", "d", name="q"), graph.input("b", "d", "m", name="k")
    v = graph.input("b", "m", "w", name="v")
    graph.MatMul(graph.Softmax(graph.MatMul(graph.Mul(q, 0.1), k)), v)
    model, shapes = graph.model(), {"q": (2, 9, 9), "k": (2, 9, 9), "v": (2, 9, 9)}
    compiled = convopt.compile(model, shapes, target=target, strict=True)
    one, two = (compiled.session(threads=threads) for threads in (1, 2))
    sizes = [(1, 1, 1, 1), (17, 96, 15, 7), (63, 97, 17, 33), (121, 191, 300, 16), (500, 5, 3, 2)]
    for n, m, d, w in [*sizes, (0, 4, 4, 4), (4, 4, 0, 4), (4, 4, 4, 0)]:
        feeds = noise(model, q=(3, n, d), k=(3, d, m), v=(3, m, w))
        (result,) = one.run(None, feeds)
        assert_close([result], node_by_node(model, feeds))
        np.testing.assert_equal(two.run(None, feeds), [result])
        np.testing.assert_equal(two.run(None, {x: feeds[x][2:] for x in feeds}), [result[2:]])


def test_what_something_else_reads_is_stored():
    graph = Graph()
    q, k, v = (graph.input(2, 5, 8, name=name) for name in "qkv")
    q, k = graph.Mul(q, 0.5), graph.Transpose(graph.Mul(k, 0.3), perm=(0, 2, 1))
    first = graph.MatMul(graph.Softmax(graph.MatMul(q, k)), q)
    weights = graph.Softmax(graph.MatMul(v, graph.Transpose(v, perm=(0, 2, 1))))
    down = graph.Softmax(graph.MatMul(first, graph.Reshape(v, [2, 8, 5])), axis=1)
    model = graph.model(weights, graph.MatMul(weights, v), graph.MatMul(down, v))
    steps = structure(check(model, strict=True))
    assert {"Mul", "MatMul+Mul+Transpose+Softmax+MatMul"} < {*steps}
    assert steps.count("Softmax") == 2


def test_a_mask_that_comes_to_broadcast_the_scores_is_taken_apart():
    graph = Graph()
    q, k, v = (graph.input(1, 4, 4, name=name) for name in "qkv")
    graph.MatMul(graph.Softmax(graph.Add(graph.MatMul(q, k), graph.input("b", 4, 4))), v)
    model = graph.model()
    assert len(check(model, noise(model), noise(model, x=(3, 4, 4)), strict=True).layers) == 1


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (3, 1, 0, 2)])
def test_a_product_reads_and_writes_through_views(order):
    graph = Graph()
    a, b = graph.input(2, 21, 18, name="a"), graph.input(2, 35, 18, name="b")
    result = graph.MatMul(heads(graph, a, 3, 6), heads(graph, b, 3, 6, (0, 2, 3, 1)))
    graph.Reshape(graph.Transpose(graph.Relu(result), perm=order), [10, -1])
    compiled = check(model := graph.model(), strict=True)
    (layer,) = compiled.layers
    assert layer.macs == 2 * 3 * 21 * 35 * 6
    assert convopt.verify(compiled, against=model).passed


def test_a_map_unfolds_into_patches_and_back_with_one_copy_each():
    graph = Graph()
    x = graph.Reshape(graph.conv(graph.input(2, 4, 6, 8), 4, 8), [-1, 2, 4, 2])
    x = graph.Reshape(graph.Transpose(x, perm=(0, 2, 1, 3)), [2, 8, 12, 4])
    x = graph.Reshape(graph.Transpose(x, perm=(0, 3, 2, 1)), [8, 12, 8])
    x = graph.Reshape(graph.MatMul(x, graph.normal(8, 8)), [2, 4, 12, 8])
    x = graph.Reshape(graph.Transpose(x, perm=(0, 3, 2, 1)), [-1, 4, 2, 2])
    graph.conv(graph.Reshape(graph.Transpose(x, perm=(0, 2, 1, 3)), [2, 8, 6, 8]), 8, 4)
    compiled = check(graph.model(), strict=True)
    between = kernels(compiled, noise(graph.model()))[1:-2]
    assert between == ["Transposes", "gemm", "Transposes"]


@pytest.mark.parametrize("target", WIDTHS[:3], ids=lambda target: str(target.lanes))
def test_a_transpose_moves_every_bit(target):
    graph = Graph()
    graph.Transpose(graph.input("a", 2, "b", dtype=np.int32), perm=(2, 1, 0))
    session = convopt.compile(graph.model(), target=target, strict=True).session(threads=2)
    for rows, columns in product((8, 17, 160), (9, 16, 95)):
        x = np.random.default_rng(0).integers(-(2**31), 2**31, (rows, 2, columns), np.int32)
        np.testing.assert_equal(session.run(None, {"x": x}), [x.T])


@pytest.mark.parametrize("attributes", [{}, {"is_causal": 1}, {"left_window_size": 20}])
def test_the_operator_on_many_keys_with_shared_heads(attributes):
    graph = Graph(25)
    q, k = graph.input(2, 4, 140, 8, name="q"), graph.input(2, 2, 110, 8, name="k")
    mask = graph.input(2, 1, 140, 100, name="mask", dtype=bool)
    graph.Attention(q, k, graph.input(2, 2, 110, 5, name="v"), mask, softcap=3.0, **attributes)
    feeds = feed(model := graph.model(), 2, 140, 110)
    feeds["q"][0, 0, 1:3] = np.nan  # The first of these rows is wholly masked.
    compiled = convopt.compile(model, strict=True)
    assert compiled.layers[0].reason == "runs as generated loops"
    for backend in ALL_BACKENDS:
        assert_close(compiled.session(backend).run(None, feeds), node_by_node(model, feeds))


def test_the_operator_on_one_query_after_a_cache():
    graph = Graph(23)
    q, k, v = (graph.input(2, n, 1, 8, name=x) for x, n in zip("qkv", (4, 2, 2), strict=True))
    mask = graph.input(2, 4, 1, 41, name="mask", dtype=bool)
    past = [graph.input(2, 2, 40, 8, name=name) for name in ("keys", "values")]
    graph.Attention(q, k, v, mask, *past, outputs=3)
    feeds = feed(model := graph.model(), 2, 1, 41)
    feeds["mask"][1, 2] = False
    compiled = convopt.compile(model, strict=True)
    assert compiled.layers[0].reason == "runs as generated loops"
    assert_close(compiled.session().run(None, feeds), node_by_node(model, feeds))


@pytest.mark.parametrize("cost_model", ["latency", "measured"])
def test_a_routine_is_priced_as_itself(cost_model, monkeypatch):
    timed = []
    real = stopwatch._time_call
    monkeypatch.setattr(stopwatch, "_time_call", lambda *given: timed.append(real(*given)) or 1.0)
    model = built(scaled_after)
    shapes = shapes_of(feed(model, 1, 512, 384))
    (layer,) = convopt.compile(model, shapes, cost_model=cost_model, threads=1, strict=True).layers
    assert layer.macs == 2 * 512 * 384 * 24
    assert layer.estimated_seconds > layer.macs / WIDTHS[0].multiply_rate
    assert len(timed) == (cost_model == "measured")


@pytest.mark.parametrize("target", WIDTHS[:3], ids=lambda target: str(target.lanes))
@pytest.mark.parametrize("form", [guarded, channels_first])
def test_it_keeps_within_its_buffers(form, target):
    model = built(form)
    with guard_pages() as guards:
        shapes = shapes_of(feed(model, 1, 9, 9))
        session = convopt.compile(model, shapes, target=target, strict=True).session(threads=2)
        for sizes in ((1, 3, 2), (2, 41, 97), (1, 401, 13)):
            feeds = {name: guards.copy(x) for name, x in feed(model, *sizes).items()}
            assert_close(session.run(None, feeds), node_by_node(model, feeds))


def test_values_near_the_largest_float_do_not_overflow_as_keys_add_up():
    separate(graph := Graph())
    feed = noise(graph.model(), q=(1, 5, 24), k=(1, 300, 24), v=(1, 300, 24))
    feed["v"] = np.float32(2e38 + 1e37 * feed["v"])
    check(graph.model(), feed, strict=True)

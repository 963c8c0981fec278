"""Ifs whose conditions only a run can tell."""

import os
from copy import deepcopy

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.graphs import ALL_BACKENDS, Graph, assert_close, check, noise, run_reference, structure
from support.quantised import quantised_network
from support.random_graphs import RandomGraph

import convopt
from convopt.executors.profiling import recording
from convopt.runtime.bundle import Bundle
from convopt.support.serialisation import deserialise, serialise

pytestmark = pytest.mark.filterwarnings("error")  # Falling back on onnxruntime warns.


def parsed(text, **shapes):
    """Each keyword is the shape of a random weight of the outermost graph."""
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + text)
    for seed, (name, shape) in enumerate(shapes.items()):
        weights = np.abs(Graph(seed=seed).normal(*shape)) if name == "var" else None
        weights = Graph(seed=seed).normal(*shape, scale=0.3) if weights is None else weights
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    return model


def image(*shape):
    return Graph().normal(*shape)


# Both branches share names and a weight, which one of them folds.
BY_RATE = parsed(
    """g (float[n, 16, h, 12] x, int64 rate) => (float[n, c, h, 12] y, float[n, 16, h, 12] z)
    <int64 high = {16000}> {
        is_high = Equal(rate, high)
        first = Conv<pads = [1, 1, 1, 1]>(x, w)
        y, z = If(is_high) <
            then_branch = a () => (float[n, 16, h, 12] out, float[n, 16, h, 12] same) {
                [wide] t = Conv<pads = [1, 1, 1, 1]>(first, w)
                u = BatchNormalization(t, gain, shift, shift, var)
                v = Add(u, x)
                out = Relu(v)
                same = Identity(x)
            },
            else_branch = b () => (float[n, 3, h, 12] out, float[n, 16, h, 12] t) {
                [other] t = Conv<pads = [1, 1, 1, 1]>(first, w)
                [narrow] out = Conv(t, few)
            }
        >
    }""",
    w=(16, 16, 3, 3), few=(3, 16, 1, 1), gain=(16,), shift=(16,), var=(16,),
)  # fmt: skip
RATES = [
    {"x": image(batch, 16, rows, 12), "rate": np.array(rate)}
    for batch, rows, rate in [(1, 12, 16000), (1, 12, 8000), (2, 5, 8000), (2, 5, 16000)]
]


def by_rate(**options):
    return convopt.compile(BY_RATE, {"x": (1, 16, 12, 12)}, **options)


def layers_run(session, feed):
    token = recording.set(record := [])
    session.run(None, feed)
    recording.reset(token)
    return {name for step in record for name in step.layers}


def test_each_branch_is_compiled_and_written():
    compiled = check(BY_RATE, *RATES, input_shapes={"x": (1, 16, 12, 12)}, strict=True)
    assert "Conv+BatchNormalization+Add+Relu" in structure(compiled)
    assert convopt.load(compiled.to_onnx()).layers == compiled.layers
    for fused in (False, True):
        onnx.checker.check_model(compiled.to_onnx(fused))
    again = convopt.compile(compiled.to_onnx(), cost_model="energy", strict=True)
    for feed in RATES[:2]:
        assert_close(again.session("bit-true").run(None, feed), run_reference(BY_RATE, feed))
        assert convopt.verify(compiled, feed, BY_RATE).passed


def test_only_the_branch_that_is_taken_runs():
    session = by_rate().session()
    for feed, names in zip(RATES, ({"wide"}, {"other", "narrow"}), strict=False):
        assert layers_run(session, feed) & {"wide", "other", "narrow"} == names


def test_a_repeated_rate_is_not_compared_again_but_a_changed_one_is_seen():
    session, feed = by_rate().session(), {**RATES[0], "rate": np.array(16000)}
    assert layers_run(session, feed) > layers_run(session, feed)
    for rate in (16000, 8000, 8000, 1, 16000):
        feed["rate"][...] = rate
        assert_close(session.run(None, feed), run_reference(BY_RATE, feed))


def test_a_cached_program_has_both_branches():
    bundle = deserialise(*serialise(Bundle.of(by_rate().session())))
    session = bundle.session(2, lambda: pytest.fail("it needed the graph"))
    for feed in RATES:
        assert_close(session.run(None, feed), run_reference(BY_RATE, feed))


def test_decisions_in_a_branch_are_audited():
    proto = by_rate().to_onnx()
    (node,) = (node for node in proto.graph.node if node.op_type == "If")
    narrow = helper.get_node_attr_value(node, "else_branch").node[-1]
    next(e for e in narrow.metadata_props if e.key == "convopt.algorithm").value = "depthwise"
    with pytest.raises(convopt.ConvoptError, match="damaged at node 'narrow'"):
        convopt.load(proto)


def test_an_algorithm_can_be_forced_within_a_branch():
    compiled = by_rate(algorithm={"wide": "im2col"})
    for each in (compiled, convopt.compile(compiled.to_onnx(), cost_model="energy")):
        assert [(x.name, x.algorithm) for x in each.layers if x.forced] == [("wide", "im2col")]
    assert {layer.algorithm for layer in by_rate(algorithm="im2col").layers} == {"im2col", None}
    with pytest.raises(convopt.ConvoptError, match="no convolution matches 'wider'"):
        by_rate(algorithm={"wide": "im2col", "wider": "direct"})


def test_verification_finds_a_wrong_weight_in_the_branch_that_is_taken():
    source = deepcopy(BY_RATE)
    few = next(tensor for tensor in source.graph.initializer if tensor.name == "few")
    few.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(few) * np.float32(1.01), "few"))
    assert convopt.verify(by_rate(), RATES[0], source).passed
    rows = convopt.verify(by_rate(), RATES[1], source).rows
    assert [row.failed_layer for row in rows if row.passed is False] == ["narrow"]


def test_export_asks_for_the_value(tmp_path):
    with pytest.raises(convopt.ConvoptError, match="--fix-input"):
        by_rate().export(tmp_path)


def test_conditions_on_shapes_need_no_second_part():
    """PyTorch writes `squeeze(dim)` so. The Squeeze would fail where it is not taken."""
    model = parsed(
        """g (float[n, 4, t] x) => (float[] y)
        <int64 one = {1}, int64 last = {2}, int64[1] axes = {2}> {
            c = Conv(x, w)
            shape = Shape(c)
            size = Gather(shape, last)
            is_long = Greater(size, one)
            s = If(is_long) <
                then_branch = a () => (float[n, 6, u] out) { out = Identity(c) },
                else_branch = b () => (float[n, 6] out) { out = Squeeze(c, axes) }
            >
            y = Sigmoid(s)
        }""",
        w=(6, 4, 3),
    )
    feeds = [{"x": image(*shape)} for shape in ((1, 4, 3), (2, 4, 7), (3, 4, 3))]
    for feed in feeds[:2]:
        compiled = check(model, *feeds, input_shapes={"x": feed["x"].shape}, strict=True)
        assert len(compiled.session().program.parts) == 1


def test_a_branch_that_other_shapes_take_must_be_runnable_too():
    """Otherwise those shapes would take every layer around the If to onnxruntime."""
    model = parsed(
        """g (float[1, 4, t] x, int64[k] size) => (float[] y) <int64 last = {2}, int64 five = {5}> {
            c = Conv(x, w)
            shape = Shape(x)
            length = Gather(shape, last)
            is_long = Greater(length, five)
            y = If(is_long) <
                then_branch = a () => (float[] out) { out = Relu(c) },
                else_branch = b () => (float[] out) { out = Reshape(c, size) }
            >
        }""",
        w=(6, 4, 3),
    )
    feeds = [{"x": image(1, 4, length), "size": np.array([-1])} for length in (9, 4)]
    check(model, *feeds, input_shapes={"x": (1, 4, 9), "size": (1,)}, algorithm="direct")


def test_a_guard_against_an_empty_tensor_keeps_its_model_native():
    model = parsed(
        """g (float[n] x) => (int64[1] y) <int64[1] zero = {0}> {
            shape = Shape(x)
            has_any = Greater(shape, zero)
            y = If(has_any) <
                then_branch = a () => (int64[1] out) { out = ArgMax(x) },
                else_branch = b () => (int64[1] out) { out = Neg(shape) }
            >
        }"""
    )
    check(model, {"x": image(5)}, {"x": image(0)}, input_shapes={"x": (5,)}, strict=True)


NESTED = """g (float[2, 3] x, int64 mode, bool flag) => (float[] y) {
    r = Relu(x)
    total = ReduceSum<keepdims = 0>(x)
    zero = Constant<value = float {0}>()
    is_positive = Greater(total, zero)
    chosen = If(is_positive) <
        then_branch = a () => (float[] out) {
            out = If(flag) <
                then_branch = c () => (float[] t) { t = MatMul(r, w) },
                else_branch = d () => (float[] t) { t = Constant<value = float[1] {7}>() }
            >
        },
        else_branch = b () => (float[] out) <int64 two = {2}> {
            n = Neg(x)
            CONDITION
            out = If(inner) <
                then_branch = e () => (float[] t) { t = Add(n, r) },
                else_branch = f () => (float[] t) { t = LAST(n) }
            >
        }
    >
    y = Mul(chosen, total)
}"""
OF_A_MODE = "same = Equal(mode, two) inner = Not(same)"
OF_THE_DATA = "top = ReduceMax<keepdims = 0>(n) inner = Greater(top, zero)"
CHOICES = [
    {"x": sign * np.abs(image(2, 3)), "mode": np.array(mode), "flag": np.array(flag)}
    for sign, mode, flag in [(1, 0, True), (-1, 2, True), (1, 2, False), (-1, 0, False)] * 2
]


def nested(condition, last):
    return parsed(NESTED.replace("CONDITION", condition).replace("LAST", last), w=(3, 5))


def test_nested_ifs_on_the_data_a_flag_and_a_mode():
    compiled = check(model := nested(OF_A_MODE, "Tanh"), *CHOICES, strict=True)
    for backend in ALL_BACKENDS:
        assert convopt.verify(compiled, CHOICES[1], model, backend=backend).passed


@pytest.mark.parametrize(
    ("condition", "last", "reason"),
    [(OF_THE_DATA, "Tanh", "within another If"), (OF_A_MODE, "EyeLike", "needs EyeLike")],
)
def test_what_cannot_be_planned_ahead_is_handed_over(condition, last, reason):
    layers = check(nested(condition, last), *CHOICES).layers
    (layer,) = (layer for layer in layers if layer.op == "If")
    assert reason in layer.handover.detail


def test_the_shapes_may_suit_only_the_second_branch():
    model = parsed(
        """g (float[1, n] x, bool[1] flag) => (float[1, 2] y) {
            y = If(flag) <
                then_branch = a () => (float[1, 2] out) { out = MatMul(x, long) },
                else_branch = b () => (float[1, 2] out) { out = MatMul(x, short) }
            >
        }""",
        long=(8, 2),
        short=(4, 2),
    )
    feeds = [{"x": image(1, size), "flag": np.array([size == 8])} for size in (4, 8, 4)]
    session = check(model, *feeds, input_shapes={"x": (1, 4)}, strict=True).session()
    assert convopt.verify(session.compiled, feeds[1], model).passed
    session.run(None, feeds[0])
    with pytest.raises(convopt.ConvoptError, match="cannot multiply"):
        session.run(None, {**feeds[0], "flag": np.array([True])})


def test_the_shapes_may_suit_only_what_follows_the_second_branch():
    model = parsed(
        """g (float[1, n] x, bool is_half) => (float[1, 2] y) {
            whole = If(is_half) <
                then_branch = a () => (float[] out) { out = Concat<axis = 1>(x, x) },
                else_branch = b () => (float[] out) { out = Relu(x) }
            >
            y = MatMul(whole, w)
        }""",
        w=(8, 2),
    )
    feeds = [{"x": image(1, size), "is_half": np.array(size == 4)} for size in (8, 4)]
    compiled = check(model, *feeds, input_shapes={"x": (1, 8)}, strict=True)
    assert all(convopt.verify(compiled, feed, model).passed for feed in feeds)


def with_an_if(model, seed):
    """A random run of its nodes moves into both branches of an If on a new input."""
    graph, nodes = (model := deepcopy(model)).graph, list(model.graph.node)
    first, end = np.sort(np.random.default_rng(seed).choice(len(nodes) + 1, 2, replace=False))
    later = {name for node in nodes[end:] for name in node.input} | {x.name for x in graph.output}
    made = [name for node in nodes[first:end] for name in node.output]
    results = [name for name in made if name in later] or made[-1:]
    inner = deepcopy(nodes[first:end])
    for names in (each for node in inner for each in (node.input, node.output)):
        names[:] = [f"inner_{name}" if name in made else name for name in names]
    outputs = [onnx.ValueInfoProto(name=f"inner_{name}") for name in results]
    branch = helper.make_graph(inner, "branch", [], outputs)
    node = helper.make_node("If", ["flag"], results, then_branch=branch, else_branch=branch)
    del graph.node[:], graph.value_info[:]
    graph.node.extend([*nodes[:first], node, *nodes[end:]])
    graph.input.append(helper.make_tensor_value_info("flag", onnx.TensorProto.BOOL, []))
    return model


@pytest.mark.thorough
@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("seed", range(int(os.environ.get("CONVOPT_TEST_GRAPHS", "8"))))
def test_random_graphs_cut_by_an_if(seed):
    drawn = RandomGraph(seed)
    feeds = [
        noise(drawn.model, x=shape) | {"flag": np.array(flag)}
        for shape in drawn.shapes
        for flag in (False, True)
    ]
    model = with_an_if(drawn.model, seed)
    compiled = check(model, *feeds, tolerance=1e-4, input_shapes={"x": drawn.shapes[0]})
    assert convopt.verify(compiled, feeds[-2], model).passed


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(3))
def test_a_quantised_network_cut_by_an_if(seed):
    source = quantised_network("qdq", "uint8", True, True, batch=1)
    model, feed = with_an_if(source, seed), noise(source) | {"flag": np.array(False)}
    compiled = convopt.load(convopt.compile(model).to_onnx())
    assert convopt.verify(compiled, feed, model).passed

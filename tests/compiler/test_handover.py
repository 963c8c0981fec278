"""What goes to onnxruntime, and what a user can do about it."""

import re
import weakref
from functools import reduce

import numpy as np
import onnx
import pytest
from onnx import helper
from support.graphs import FOREIGN, Graph, assert_close, check, noise, run_reference

import convopt
from convopt.graph.handover import OnnxRuntime


def engines(compiled):
    return "".join(layer.engine[0] for layer in compiled.layers)


def test_independent_foreign_nodes_share_one_sub_model():
    graph = Graph()
    x = graph.input(1, 32, 40, 40)
    graph.conv(graph.Sum(*(graph.foreign(graph.conv(x, 32, 32)) for _ in range(3))), 32, 32)
    assert engines(check(graph.model())) == "cccooocc"


def test_a_model_that_would_keep_changing_engine_is_handed_over():
    graph = Graph()
    x = graph.input(1, 4, 6, 6)
    for _ in range(30):
        x = graph.foreign(graph.conv(x, 4, 4, 1))
    compiled = check(graph.model())
    assert engines(compiled).count("c") <= 2
    assert "would take an estimated" in compiled.layers[30].reason
    assert engines(convopt.compile(graph.model(), algorithm="gemm")) == "co" * 30


def test_strict_refuses_to_hand_over():
    graph = Graph()
    graph.foreign(graph.conv(graph.input(1, 4, 6, 6), 4, 4), name="wave")
    with pytest.raises(
        convopt.ConvoptError, match=rf"'wave' \({FOREIGN}\): convopt has no {FOREIGN}"
    ):
        convopt.compile(graph.model(), strict=True)


def test_planning_resumes_after_a_shape_that_depends_on_the_data():
    graph = Graph()
    x = graph.input(1, 32, "length")
    kept = graph.Compress(
        x, graph.Greater(graph.ReduceMax(x, axes=[0, 1], keepdims=0), 0.9), axis=2
    )
    graph.Relu(graph.Conv(kept, graph.normal(256, 32, 9), pads=[4, 4]))
    model = graph.model()
    compiled = check(model, *[noise(model, seed, x=(1, 32, 30)) for seed in range(4)])
    assert [(layer.op, layer.engine) for layer in compiled.layers][-2:] == [
        ("Compress", "onnxruntime"),
        ("Conv", "convopt"),
    ]


def after_compress(prepare):
    """A convolution of `prepare(graph, kept)`, where the data decide how much is kept."""
    graph = Graph()
    x = graph.input(1, 32, "length")
    kept = graph.Compress(
        x, graph.Greater(graph.ReduceMax(x, axes=[0, 1], keepdims=0), 0.0), axis=2
    )
    graph.Conv(prepare(graph, kept), graph.normal(256, 32, 9), pads=[4, 4])
    return graph.model()


def test_the_trial_run_keeps_only_what_is_still_to_be_read(monkeypatch):
    results, alive, run = [], [], OnnxRuntime.run

    def watched(*arguments):
        alive.append(sum(result() is not None for result in results))
        arrays = run(*arguments)
        results.extend(map(weakref.ref, arrays))
        alive.append(sum(result() is not None for result in results))
        return arrays

    def prepare(graph, x):
        x = reduce(lambda x, _: graph.Sigmoid(x), range(30), x)
        return graph.Compress(x, [True] * 3, axis=2)

    monkeypatch.setattr(OnnxRuntime, "run", watched)
    monkeypatch.setattr("convopt.compiler.probe._BATCH_BYTES", 0)
    assert convopt.compile(after_compress(prepare)).layers[-1].input_shape == (1, 32, 3)
    assert len(results) > 30 and max(alive) <= 3


def test_the_trial_run_leaves_out_what_no_size_depends_on(monkeypatch):
    made, run = [], OnnxRuntime.run
    monkeypatch.setattr(
        OnnxRuntime, "run", lambda self, names, feed: made.extend(names) or run(self, names, feed)
    )
    model = after_compress(lambda graph, x: graph.foreign(graph.Sigmoid(x)))
    assert convopt.compile(model).layers[-1].input_shape == (1, 32, 224)
    assert made == [node.output[0] for node in model.graph.node if node.op_type == "Compress"]


@pytest.mark.parametrize("batch_bytes", [0, 1000])
def test_the_trial_run_passes_sequences_and_types_that_numpy_lacks(batch_bytes, monkeypatch):
    monkeypatch.setattr("convopt.compiler.probe._BATCH_BYTES", batch_bytes)

    def prepare(graph, x):
        x = graph.Cast(graph.Cast(x, to=onnx.TensorProto.BFLOAT16), to=onnx.TensorProto.FLOAT)
        return graph.SequenceAt(graph.SequenceConstruct(x, x), 1)

    assert convopt.compile(after_compress(prepare)).layers[-1].engine == "convopt"


def test_a_trial_run_that_fails_says_why():
    def prepare(graph, x):
        x = graph.Gather(x, [99] * 32, axis=1, name="misfit")
        return graph.Relu(graph.Compress(x, [True] * 3, axis=2))

    reason = convopt.compile(after_compress(prepare)).layers[-1].reason
    assert re.search("a trial run to find shapes failed: .*'misfit'.* out of .*bounds", reason)


def test_a_trial_run_that_runs_out_of_memory_says_so(monkeypatch):
    def run(*_):
        raise MemoryError

    monkeypatch.setattr(OnnxRuntime, "run", run)
    model = after_compress(lambda graph, x: graph.Relu(x))
    assert "memory ran out" in convopt.compile(model).layers[-1].reason


def switching_model():
    graph = Graph()
    x, rate = graph.input(1, 4, 6, 6), graph.input(name="sr", dtype=np.int64)

    def branch(seed):
        inner = Graph(seed=seed)
        inner.nodes = [helper.make_node("Identity", [x], ["same"])] * 5
        inner.weights = graph.weights[:]
        y = inner.Relu(inner.conv("same", 4, 4))
        result = helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, None)
        return helper.make_graph(
            inner.nodes[4:], "branch", [], [result], inner.weights[len(graph.weights) :]
        )

    graph.If(graph.Equal(rate, 16000), then_branch=branch(1), else_branch=branch(2))
    return graph.model()


@pytest.mark.parametrize("rate", [8000, 16000])
def test_fixing_an_input_removes_an_if(rate):
    model = switching_model()
    feeds = {**noise(model), "sr": np.array(rate)}
    assert "If" in {layer.op for layer in check(model, feeds).layers}
    compiled = convopt.compile(model, fix_input={"sr": rate}, strict=True)
    assert "If" not in {layer.op for layer in compiled.layers}
    onnx.checker.check_model(compiled.to_onnx(), full_check=True)
    assert_close(compiled.session().run(None, {"x": feeds["x"]}), run_reference(model, feeds))
    assert convopt.verify(compiled, against=model).passed


@pytest.mark.parametrize(
    ("values", "message"),
    [({"rate": 1}, "no input 'rate'"), ({"sr": 0.5}, "is int64"), ({"sr": [1, 2]}, "does not fit")],
)
def test_a_value_that_cannot_be_fixed(values, message):
    with pytest.raises(convopt.ConvoptError, match=message):
        convopt.compile(switching_model(), fix_input=values)


def test_overridable_weights_can_be_kept():
    graph = Graph()
    graph.Mul(graph.conv(graph.input(1, 4, 6, 6), 4, 4), graph.normal(4, 1, 1))
    model = graph.model()
    feeds = noise(model)
    model.graph.input.append(helper.make_tensor_value_info("w2", onnx.TensorProto.FLOAT, (4, 1, 1)))
    compiled = check(model, feeds, {**feeds, "w2": graph.normal(4, 1, 1)}, keep_overridable=True)
    assert [entry.name for entry in compiled.session().get_inputs()] == ["x"]
    assert convopt.compile(model).provenance.frozen_inputs == 1


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_other_float_types_are_kept(dtype):
    graph = Graph()
    x = graph.Gemm(
        graph.input(3, 8, dtype=dtype),
        graph.normal(8, 8).astype(dtype),
        graph.normal(8).astype(dtype),
    )
    statistics = (
        np.abs(graph.normal(4, 8)).astype(np.float32 if dtype == np.float16 else dtype) + 0.5
    )
    graph.Relu(graph.BatchNormalization(x, *statistics))
    compiled = check(graph.model(), tolerance=2e-3 if dtype == np.float16 else 1e-12)
    product = next(layer for layer in compiled.layers if layer.op == "Gemm")
    assert product.fused[0] == "BatchNormalization"
    assert convopt.verify(graph.model()).passed


def test_a_sequence_passes_around_convopts_steps():
    graph = Graph()
    x = graph.input(1, 32, 40, 40)
    sequence = graph.SequenceConstruct(x, graph.foreign(x))
    graph.SequenceInsert(sequence, graph.conv(graph.foreign(x), 32, 32))
    model = graph.model()
    compiled = convopt.compile(model)
    assert engines(compiled) == "oooco"
    assert_close(
        compiled.session().run(None, noise(model))[0], run_reference(model, noise(model))[0]
    )


@pytest.mark.parametrize("spelling", ["width", "?", -1, None])
def test_a_dynamic_size_however_it_is_spelled(spelling):
    graph = Graph()
    graph.conv(graph.input(1, 5, spelling, spelling), 5, 4)
    model = graph.model()
    model.graph.output[0].type.tensor_type.ClearField("shape")
    assert_close(
        convopt.InferenceSession(model).run(None, noise(model, x=(1, 5, 3, 9))),
        run_reference(model, noise(model, x=(1, 5, 3, 9))),
    )


def test_a_session_waits_for_a_feed_where_no_guess_works():
    graph = Graph()
    graph.Add(graph.conv(graph.input(1, 3, "h", "w"), 3, 4), graph.normal(5, 7))
    model = graph.model()
    session, feeds = convopt.InferenceSession(model), noise(model, x=(1, 3, 5, 7))
    assert session.get_inputs()[0].shape == [1, 3, "h", "w"]
    assert_close(session.run(None, feeds), run_reference(model, feeds))


@pytest.mark.parametrize("narrow", [onnx.TensorProto.FLOAT8E4M3FN, onnx.TensorProto.BFLOAT16])
def test_types_that_numpy_lacks_never_leave_onnxruntime(narrow):
    graph = Graph(opset=19)
    x = graph.input(1, 32, 40, 40)
    weights = graph.Cast(graph.Cast(graph.normal(32, 32, 3, 3), to=narrow), to=1)
    early = graph.Cast(x, to=narrow)
    late = graph.Cast(graph.conv(graph.Cast(early, to=1), 32, 32), to=narrow)
    joined = graph.Cast(graph.CastLike(early, late), to=1)
    compiled = check(graph.model(graph.Conv(x, weights), joined))
    assert any("cannot leave onnxruntime" in layer.reason for layer in compiled.layers)


def test_maps_sparse_weights_and_a_sequence_as_the_only_input():
    graph = Graph()
    graph.ZipMap(
        graph.MatMul(graph.SequenceAt("rows", np.int64(0)), "sparse"), classlabels_int64s=[3, 5]
    )
    graph.nodes[-1].domain = "ai.onnx.ml"
    row = helper.make_tensor_type_proto(1, None)
    scores = helper.make_sequence_type_proto(
        helper.make_map_type_proto(onnx.TensorProto.INT64, helper.make_tensor_type_proto(1, []))
    )
    sparse = helper.make_sparse_tensor(
        helper.make_tensor("sparse", 1, [2], [2, 4]),
        helper.make_tensor("at", 7, [2], [0, 5]),
        [3, 2],
    )
    inputs = [helper.make_value_info("rows", helper.make_sequence_type_proto(row))]
    outputs = [helper.make_value_info(graph.nodes[-1].output[0], scores)]
    body = helper.make_graph(
        graph.nodes, "odd", inputs, outputs, graph.weights, sparse_initializer=[sparse]
    )
    model = helper.make_model(
        body,
        ir_version=8,
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)],
    )
    file = convopt.compile(model).to_onnx()
    assert file.graph.output == model.graph.output
    assert convopt.load(file).session().run(None, {"rows": [np.float32([[1, 2, 3]])]}) == [
        [{3: 2, 5: 12}]
    ]


def test_onnxruntime_takes_over_at_a_shape_that_convopt_cannot_plan():
    graph = Graph()
    graph.MaxPool(
        graph.conv(graph.input(1, 4, "h", "w"), 4, 4), kernel_shape=[3, 3], strides=[2, 2]
    )
    model = graph.model()
    check(model, noise(model, x=(1, 4, 2, 2)), strict=True)
    empty = noise(model, x=(1, 4, 1, 9))
    with pytest.warns(UserWarning, match="handed layers to onnxruntime"):
        assert convopt.InferenceSession(model).run(None, empty)[0].shape == (1, 4, 0, 4)
    with pytest.raises(convopt.ConvoptError, match="does not fit"):
        convopt.InferenceSession(model, strict=True).run(None, empty)


def test_operators_that_the_checker_rejects_but_onnxruntime_runs():
    old, deprecated = Graph(opset=12), Graph(opset=18)
    old.LayerNormalization(old.input(2, 6), old.normal(6), old.normal(6))
    deprecated.GroupNormalization(
        deprecated.input(1, 6, 3, 3), *deprecated.normal(2, 2), num_groups=2
    )
    for graph in (old, deprecated):
        check(graph.model(), strict=True)

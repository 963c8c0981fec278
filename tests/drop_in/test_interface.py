"""Each program here runs on onnxruntime and on convopt, and must not be able to tell them apart."""

import ctypes
import pickle
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from support.graphs import RESNET, Graph, assert_close, noise

import convopt
from convopt.runtime.own_part import LoadedOwnPart
from convopt.runtime.session import Session

IMAGE = np.random.default_rng(0).standard_normal((1, 3, 96, 96), np.float32)


def both(source, *arguments, **keywords):
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return [
        each.InferenceSession(source, *arguments, **keywords) for each in (convopt, onnxruntime)
    ]


@pytest.fixture(scope="module")
def sessions():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 2  # onnxruntime's run_async needs a second thread.
    return both(str(RESNET), options)


def described(session):
    lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    return [[(arg.name, arg.type, arg.shape) for arg in args] for args in lists]


@pytest.mark.parametrize("declared", [None, ["batch", "boxes", "anchors"], [None] * 3])
@pytest.mark.parametrize("batch", [1, "batch"])
def test_the_sizes_of_outputs_are_inferred(declared, batch):
    graph = Graph()
    x = graph.conv(graph.input(batch, 16, 8, 8), 16, 24)
    shape = graph.Concat(graph.Shape(x, end=2), [-1], axis=0)
    model = graph.model(graph.Sigmoid(graph.Reshape(x, shape)))
    model.graph.output[0].type.CopyFrom(helper.make_tensor_type_proto(1, declared))
    ours, theirs = map(described, both(model))
    assert ours == theirs
    assert batch != 1 or ours[1][0][2] == [1, 24, 64]


def test_maps_and_sequences():
    node = helper.make_node("ZipMap", ["x"], ["y"], domain="ai.onnx.ml", classlabels_int64s=[3, 4])
    scores = helper.make_map_type_proto(
        onnx.TensorProto.INT64, helper.make_tensor_type_proto(1, [])
    )
    graph = helper.make_graph(
        [node],
        "classifier",
        [helper.make_tensor_value_info("x", 1, [None, 2])],
        [helper.make_value_info("y", helper.make_sequence_type_proto(scores))],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 1)]
    ours, theirs = both(helper.make_model(graph, ir_version=8, opset_imports=opsets))
    assert described(ours) == described(theirs)
    feed = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([[1, 2]]))}
    assert ours.run(None, feed) == [[{3: 1, 4: 2}]]
    assert ours.run_with_ort_values(None, feed)[0].data_type() == "seq(map(int64,tensor(float)))"


@pytest.mark.parametrize("version", [None, 7])
def test_metadata_has_nothing_added(version):
    model = onnx.load(RESNET)
    helper.set_model_props(model, {"names": "{0: 'cat'}"})
    if version:
        model.model_version = version
    ours, theirs = (session.get_modelmeta() for session in both(model))
    assert vars(ours) == {name: getattr(theirs, name) for name in vars(ours)}


def test_an_input_with_a_default_may_be_fed():
    graph = Graph()
    x = graph.conv(graph.input(1, 16, 8, 8), 16, 16)
    graph.Mul(x, graph.input(1, name="gain"))
    graph.weights.append(numpy_helper.from_array(np.float32([2]), "gain"))
    graph.input(16, 16, 3, 3, name="w0")
    ours, theirs = both(graph.model())
    assert described(ours) == described(theirs)
    image = {"x": graph.normal(1, 16, 8, 8)}
    extras = {}, {"gain": np.float32([-3])}, {"w0": graph.normal(16, 16, 3, 3)}, {}
    extras += ({"gain": None}, {"of another model": None})
    for session in (ours, pickle.loads(pickle.dumps(ours))):
        for extra in extras:
            assert_close(session.run(None, image | extra), theirs.run(None, image | extra))
    assert [layer.engine for layer in ours.compiled.layers] == ["convopt"]


def test_io_binding(sessions):
    def program(session):
        image, logits = IMAGE.copy(), np.zeros((1, 10), np.float32)
        binding, seen = session.io_binding(), []
        binding.bind_cpu_input("image", image)
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
        seen += [*binding.copy_outputs_to_cpu(), binding.get_outputs()[0].numpy().copy()]

        binding.clear_binding_inputs()
        binding.clear_binding_outputs()
        binding.bind_input("image", "cpu", 0, np.float32, image.shape, image.ctypes.data)
        binding.bind_output("logits", "cpu", 0, onnx.TensorProto.FLOAT, (1, 10), logits.ctypes.data)
        for _ in range(2):
            image *= -2
            binding.synchronize_inputs()
            session.run_with_iobinding(binding, onnxruntime.RunOptions())
            binding.synchronize_outputs()
            seen += [logits.copy(), *binding.copy_outputs_to_cpu()]

        source = onnxruntime.OrtValue.ortvalue_from_numpy(image)
        result = onnxruntime.OrtValue.ortvalue_from_shape_and_type((1, 10), np.float32)
        binding.bind_ortvalue_input("image", source)
        binding.bind_ortvalue_output("logits", result)
        source.update_inplace(IMAGE * 3)
        session.run_with_iobinding(binding)
        return [*seen, result.numpy().copy()]

    assert_close(*map(program, sessions))


def test_a_binding_made_by_onnxruntimes_own_class_runs_there(caplog):
    session = convopt.InferenceSession(RESNET)
    binding = onnxruntime.IOBinding(session)
    binding.bind_cpu_input("image", IMAGE)
    binding.bind_output("logits")
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu(), session.run(None, {"image": IMAGE}))
    assert len(caplog.messages) == 1


def test_ort_values(sessions):
    feed = {"image": onnxruntime.OrtValue.ortvalue_from_numpy(IMAGE)}
    ours, theirs = (session.run_with_ort_values(["logits"], feed) for session in sessions)
    assert type(ours[0]) is type(theirs[0])
    assert_close([ours[0].numpy()], [theirs[0].numpy()])


def bound_values(session, feed):
    binding = session.io_binding()
    for name, value in feed.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output(session.get_outputs()[0].name)
    session.run_with_iobinding(binding)
    return binding


@pytest.mark.parametrize(
    "run",
    [
        lambda session, feed: session.run_with_ort_values(None, feed),
        lambda session, feed: bound_values(session, feed).get_outputs(),
        lambda session, feed: bound_values(session, feed).get_outputs_as_ortvaluevector(),
    ],
    ids=["values", "binding", "vector"],
)
def test_an_array_outlives_the_ort_value_that_it_came_from(sessions, run):
    def program(session):
        feeds = [{"image": onnxruntime.OrtValue.ortvalue_from_numpy(IMAGE * n)} for n in range(4)]
        return [np.from_dlpack(values[0]) for values in (run(session, feed) for feed in feeds)]

    assert_close(*map(program, sessions))


def test_a_binding_writes_again_into_the_output_that_it_made(sessions):
    def program(session):
        binding = bound_values(session, {"image": onnxruntime.OrtValue.ortvalue_from_numpy(IMAGE)})
        (kept,) = binding.get_outputs()
        binding.bind_cpu_input("image", -IMAGE)
        session.run_with_iobinding(binding)
        return [kept.numpy().copy()]

    assert_close(*map(program, sessions))


def test_ort_values_of_a_type_that_numpy_lacks():
    text = """<ir_version: 9, opset_import: ["": 19]>
        narrow (float[2] x) => (bfloat16[2] y) { y = Cast<to = 16>(x) }"""
    session = convopt.InferenceSession(onnx.parser.parse_model(text))
    feed = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([1, -2]))}
    for (value,) in (
        session.run_with_ort_values(None, feed),
        bound_values(session, feed).get_outputs(),
    ):
        assert value.data_type() == "tensor(bfloat16)"
        assert list((ctypes.c_uint16 * 2).from_address(value.data_ptr())) == [0x3F80, 0xC000]


def test_run_async(sessions):
    def program(session):
        calls = queue.Queue()
        for image in (IMAGE, IMAGE[..., 1:].copy()):
            session.run_async(None, {"image": image}, lambda *call: calls.put(call), "mine")
            yield calls.get(timeout=60)
        with pytest.raises(ValueError, match="missing"):
            session.run_async(None, {}, print, None)

    for ours, theirs in zip(*map(program, sessions), strict=True):
        assert_close(ours[0], theirs[0])
        assert (ours[1], bool(ours[2])) == (theirs[1], bool(theirs[2]))


@pytest.mark.parametrize("source", [RESNET, RESNET.read_bytes()], ids=["path", "bytes"])
def test_keywords_and_private_attributes(source, caplog):
    keywords = {"enable_fallback": False, "read_config_from_model": 0, "device": "cpu"}
    ours, theirs = both(source, providers=[("CPUExecutionProvider", {})], **keywords)
    for name in ("_providers", "_provider_options", "_model_path", "_model_bytes"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert not hasattr(ours, "no_such_thing")
    assert caplog.messages == ["convopt: like onnxruntime, it ignores the unknown keyword 'device'"]
    assert {
        name for name in dir(type(theirs)) if name[0] != "_" and not hasattr(ours, name)
    } == set()


class ReopensItsPath(convopt.InferenceSession):
    def __init__(self, path):
        super().__init__(path)
        self.path = path

    def __getstate__(self):
        return {"path": self.path}

    def __setstate__(self, state):
        self.__init__(state["path"])
        self.was_reopened = True


class HasItsOwnNames(convopt.InferenceSession):
    def __init__(self, path):
        super().__init__(path, onnxruntime.SessionOptions())
        self.backend = self.compiled = self._model = self._options = self._engine = "mine"


def test_subclasses_and_their_pickles(sessions):
    expected = sessions[1].run(None, {"image": IMAGE})
    first, second = (
        pickle.loads(pickle.dumps(kind(RESNET))) for kind in (ReopensItsPath, HasItsOwnNames)
    )
    assert (type(first), first.was_reopened) == (ReopensItsPath, True)
    assert (type(second), second.backend) == (HasItsOwnNames, "mine")
    for session in (first, second):
        assert_close(session.run(None, {"image": IMAGE}), expected)


def assert_fail_alike(program, ours, theirs):
    with pytest.raises(Exception) as expected:
        program(theirs)
    with pytest.raises(expected.type) as caught:
        program(ours)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, convopt.ConvoptError)
        assert isinstance(error, expected.type)
        assert str(error) == str(caught.value)


def bound(session, logits):
    binding = session.io_binding()
    binding.bind_cpu_input("image", IMAGE)
    if logits is not None:
        binding.bind_output("logits", "cpu", 0, logits.dtype, logits.shape, logits.ctypes.data)
    session.run_with_iobinding(binding)


@pytest.mark.parametrize(
    "program",
    [
        lambda session: session.run(None, {}),
        lambda session: session.run(None, {"picture": IMAGE}),
        lambda session: session.run(None, {"image": IMAGE, "more": IMAGE}),
        lambda session: session.run(["scores"], {"image": IMAGE}),
        lambda session: session.run(None, {"image": IMAGE[0]}),
        lambda session: session.run(None, {"image": IMAGE.astype(float)}),
        lambda session: bound(session, None),
        lambda session: bound(session, np.zeros((1, 9), np.float32)),
        lambda session: bound(session, np.zeros((1, 10), np.float16)),
    ],
)
def test_a_failed_run_is_caught_by_the_same_clause(sessions, program):
    assert_fail_alike(program, *sessions)


@pytest.mark.parametrize("shape", [(1, 3, 2, 9), (1, 4, 9, 9), (1, 3, 9, 8)])
def test_a_shape_that_a_layer_refuses_is_caught_by_the_same_clause(shape):
    graph = Graph()
    graph.Reshape(graph.conv(graph.input(1, "c", "h", "w"), 3, 4, pads=[0] * 4), [-1, 49])
    feed = {"x": np.zeros(shape, np.float32)}
    assert_fail_alike(lambda session: session.run(None, feed), *both(graph.model()))


@pytest.mark.parametrize("with_options", [False, True])
@pytest.mark.parametrize(
    "fault", ["absent", "truncated", "text", "empty", "pointer", "operator", "attribute", "data"]
)
def test_a_bad_file_is_caught_by_the_same_clause(tmp_path, fault, with_options):
    path, model = tmp_path / "model.onnx", onnx.load(RESNET)
    contents = {
        "truncated": RESNET.read_bytes()[:5000],
        "text": b"<html>Not found</html>",
        "empty": b"",
        "pointer": b"version https://git-lfs.github.com/spec/v1\n",
    }
    if fault in contents:
        path.write_bytes(contents[fault])
    elif fault != "absent":
        if fault == "operator":
            model.graph.node[0].op_type = "Convolution"
        if fault == "attribute":
            model.graph.node[0].attribute.append(helper.make_attribute("colour", 1))
        onnx.save(model, path, save_as_external_data=fault == "data", location="data")
        (tmp_path / "data").unlink(missing_ok=True)
    options = onnxruntime.SessionOptions() if with_options else None
    assert_fail_alike(lambda side: side.InferenceSession(path, options), convopt, onnxruntime)


@pytest.mark.parametrize("share", [0.4, 0.6])
def test_one_line_is_logged_if_most_of_the_time_is_handed_over(share, caplog, monkeypatch):
    graph = Graph()
    graph.LRN(graph.conv(graph.input(1, 32, 40, 40), 32, 32), size=3, name="norm")
    session, clock = convopt.InferenceSession(model := graph.model()), [0.0]

    def taking(seconds, run):
        def timed(*arguments):
            clock[0] += seconds
            return run(*arguments)

        return timed

    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    for kind, seconds in ((onnxruntime.InferenceSession, share), (LoadedOwnPart, 1 - share)):
        monkeypatch.setattr(kind, "run", taking(seconds, kind.run))
    for _ in range(3):
        session.run(None, noise(model))
    assert len(caplog.messages) == (share > 0.5)
    for message in caplog.messages:
        assert "takes 60% of its time. The cause at 'norm': convopt has no LRN" in message


def test_runs_in_many_threads_do_not_inflate_the_share(caplog, monkeypatch):
    graph = Graph()
    graph.LRN(graph.conv(graph.input(1, 32, 40, 40), 32, 32), size=3)
    session, barrier = convopt.InferenceSession(model := graph.model()), threading.Barrier(16)

    def follow(kind, wait):
        run = kind.run
        monkeypatch.setattr(kind, "run", lambda *arguments: (run(*arguments), wait())[0])

    follow(LoadedOwnPart, lambda: time.sleep(1))
    follow(onnxruntime.InferenceSession, lambda: time.sleep(0.2))
    follow(Session, lambda: barrier.wait(60))
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(session.run, [None] * 16, [noise(model)] * 16))
    assert not caplog.messages


def test_one_line_is_logged_if_all_is_handed_over(caplog):
    graph = Graph()
    graph.LRN(graph.Mul(graph.input(1, 4, 5, 5), graph.input(1, name="gain")), size=3)
    graph.weights.append(numpy_helper.from_array(np.float32([2]), "gain"))
    session = convopt.InferenceSession(graph.model())
    for extra in ({}, {"gain": np.float32([3])}):
        session.run(None, {"x": graph.normal(1, 4, 5, 5)} | extra)
    (message,) = caplog.messages
    assert "onnxruntime runs all of it" in message

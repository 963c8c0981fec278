import multiprocessing
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from support.graphs import (
    BACKENDS,
    MOBILENET,
    RESNET,
    SAMPLES,
    Graph,
    assert_close,
    check,
    noise,
    run_reference,
)

import convopt
from convopt.codegen import object_cache

IMAGE = np.random.default_rng(0).standard_normal((1, 3, 96, 96), np.float32)


@pytest.fixture(scope="module")
def session():
    return convopt.InferenceSession(RESNET, threads=2)


def test_it_stands_in_for_onnxruntime():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    arguments = str(MOBILENET), options, ["CPUExecutionProvider"]
    ours, theirs = convopt.InferenceSession(*arguments), onnxruntime.InferenceSession(*arguments)
    for method in ("get_inputs", "get_outputs"):
        described = [
            [(arg.name, arg.type, arg.shape) for arg in getattr(side, method)()]
            for side in (ours, theirs)
        ]
        assert described[0] == described[1]
    assert ours.get_providers() == theirs.get_providers()
    assert ours.get_modelmeta().graph_name == theirs.get_modelmeta().graph_name
    assert ours.backend.threads == 3
    assert_close(*(side.run(["logits"], {"image": IMAGE}) for side in (ours, theirs)))


def test_a_usual_program_needs_only_its_import_changed():
    def program(ort):
        ort.set_default_logger_severity(3)
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.execution_mode, options.intra_op_num_threads = ort.ExecutionMode.ORT_SEQUENTIAL, 1
        providers = [name for name in ort.get_available_providers() if ort.get_device() in name]
        session = ort.InferenceSession(RESNET, options, providers, disabled_optimizers=["None"])
        session.set_providers(providers)
        session.disable_fallback()
        feed = {"image": ort.OrtValue.ortvalue_from_numpy(IMAGE)}
        threads = session.get_session_options().intra_op_num_threads
        return session.run(None, feed, ort.RunOptions()), threads, session.get_provider_options()

    ours, theirs = map(program, (convopt, onnxruntime))
    assert_close(ours[0], theirs[0])
    assert ours[1:] == theirs[1:]


def test_mistaken_arguments_are_named(session):
    for call, message in (
        (lambda: convopt.compile(RESNET, input_shape={}), "no option 'input_shape'"),
        (lambda: convopt.InferenceSession(RESNET, ["CPUExecutionProvider"]), "not a list"),
        (lambda: convopt.compile(RESNET, algorithm={"typo": "auto"}), "none matches 'typo'"),
        (lambda: session.run("logits", {"image": IMAGE}), "go in a list"),
    ):
        with pytest.raises(convopt.ConvoptError, match=message):
            call()


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"picture": IMAGE}, "no input 'picture'; the model's inputs are 'image'"),
        ({}, "'image' is missing"),
        ({"image": IMAGE.astype(float)}, "must be float32, not float64"),
        ({"image": IMAGE[0]}, r"shape \['batch', 3, 96, 96\], not \[3, 96, 96\]"),
        ({"image": IMAGE[..., 1:]}, "must have the shape"),
        ({"image": [[1], [2, 3]]}, "not an array"),
        ([IMAGE], "must map input names"),
    ],
)
def test_a_wrong_feed_gets_one_clear_message(session, feeds, message):
    with pytest.raises(convopt.ConvoptError, match=message):
        session.run(None, feeds)


def test_a_dynamic_shape_that_cannot_work_names_the_layer():
    graph = Graph()
    graph.conv(graph.input(1, "c", "h", "w"), 3, 4, pads=[0] * 4, name="first")
    session = convopt.InferenceSession(graph.model())
    for shape in ((1, 3, 2, 9), (1, 4, 9, 9)):
        with pytest.raises(convopt.ConvoptError, match="'first'"):
            session.run(None, {"x": np.zeros(shape, np.float32)})


def test_any_memory_layout_in_and_fresh_memory_out(session):
    (first,) = session.run(None, {"image": IMAGE})
    kept, scattered = first.copy(), np.asfortranarray(IMAGE)
    scattered.flags.writeable = False
    session.run(None, {"image": -IMAGE})
    np.testing.assert_array_equal(first, kept)
    np.testing.assert_array_equal(session.run(None, {"image": scattered})[0], kept)


@pytest.mark.parametrize("backend", BACKENDS)
def test_outputs_that_are_views_constants_or_inputs_share_no_memory(backend):
    graph = Graph()
    x = graph.input(2, 3)
    y = graph.Relu(x)
    model = graph.model(y, graph.Reshape(y, [6]), graph.Identity(x), graph.Neg(graph.normal(2)), x)
    feeds = noise(model)
    arrays = convopt.InferenceSession(model, backend=backend).run(None, feeds)
    assert_close(arrays, run_reference(model, feeds))
    arrays.append(feeds["x"])
    assert not any(np.shares_memory(a, b) for index, a in enumerate(arrays) for b in arrays[:index])


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_empty_batch(backend):
    assert convopt.InferenceSession(RESNET, backend=backend).run(None, {"image": IMAGE[:0]})[
        0
    ].shape == (0, 10)


def test_a_new_shape_generates_no_code(monkeypatch):
    graph = Graph()
    graph.GlobalAveragePool(graph.conv(graph.conv(graph.input("n", 3, "h", "w"), 3, 32), 32, 32))
    model = graph.model()
    session = convopt.InferenceSession(model)
    monkeypatch.setattr("convopt.executors.native.executor.object_code", None)
    for shape in ((2, 3, 17, 40), (1, 3, 1, 1), (1, 3, 300, 5)):
        feeds = noise(model, x=shape)
        assert_close(session.run(None, feeds), run_reference(model, feeds))


def test_many_threads_share_a_session(session):
    images = [np.repeat(IMAGE * index, 1 + index % 3, 0) for index in range(6)] * 20
    expected = [session.run(None, {"image": image})[0] for image in images[:6]] * 20
    with ThreadPoolExecutor(4) as pool:
        for (actual,), wanted in zip(
            pool.map(lambda image: session.run(None, {"image": image}), images),
            expected,
            strict=True,
        ):
            np.testing.assert_array_equal(actual, wanted)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_a_session_works_after_a_fork(session):
    (expected,) = session.run(None, {"image": IMAGE})
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(
            session.run(None, {"image": IMAGE})[0], expected
        )
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_idle_workers_sleep(session):
    session.run(None, {"image": IMAGE})
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.1


def test_the_callers_denormals_are_left_alone(session):
    session.run(None, {"image": IMAGE})
    assert (np.float32(1e-38) / np.float32(100)).view(np.uint32) > 0


def test_the_object_cache_is_used_checked_and_optional(tmp_path, monkeypatch):
    graph = Graph()
    graph.conv(graph.input(1, 4, 5, 5), 4, 4)
    model, generated = graph.model(), []
    check(model)
    compile_module = object_cache.compile_module
    monkeypatch.setattr(
        object_cache, "compile_module", lambda *args: generated.append(1) or compile_module(*args)
    )

    def objects_generated(folder):
        monkeypatch.setenv("CONVOPT_CACHE_DIR", str(folder))
        generated.clear()
        check(model)
        return len(generated)

    count = objects_generated(tmp_path)
    assert count > 0
    assert objects_generated(tmp_path) == 0
    for path in (tmp_path / "objects").iterdir():
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data)
    assert objects_generated(tmp_path) == count
    (tmp_path / "file").touch()
    assert objects_generated(tmp_path / "file/unusable") == count


def test_operators_that_convopt_lacks_go_to_onnxruntime():
    graph = Graph()
    x = graph.conv(graph.input(1, 32, 40, 40), 32, 32)
    graph.conv(graph.Add(graph.LRN(x, size=3), graph.foreign(graph.foreign(x))), 32, 32)
    layers = check(graph.model()).layers
    assert [layer.engine for layer in layers] == [
        "convopt",
        *["onnxruntime"] * 3,
        "convopt",
        "convopt",
    ]
    assert layers[1].reason == "handed to onnxruntime: convopt has no LRN"


def test_neither_executor_imports_onnxruntime():
    script = f"""
import sys, numpy, convopt
for backend in {BACKENDS}:
    session = convopt.InferenceSession({str(MOBILENET)!r}, backend=backend)
    session.run(None, {{"image": numpy.zeros((1, 3, 96, 96), "f")}})
sys.exit("onnxruntime" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_deployment_example():
    printed = subprocess.run(
        [sys.executable, SAMPLES / "deploy.py"], check=True, capture_output=True, text=True
    ).stdout
    images = np.random.default_rng(0).standard_normal((4, 3, 96, 96), np.float32)
    assert (
        printed
        == f"classes: {run_reference(onnx.load(MOBILENET), {'image': images})[0].argmax(1)}\n"
    )


def test_a_shape_that_empties_a_map_is_handed_over():
    graph = Graph()
    x = graph.conv(graph.input(1, 32, "h", "w"), 32, 32)
    graph.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2])
    model = graph.model()
    session = convopt.InferenceSession(model, algorithm="winograd_f4")
    with pytest.warns(UserWarning, match="handed layers to onnxruntime"):
        (y,) = session.run(None, noise(model, x=(1, 32, 1, 9)))
    assert y.shape == (1, 32, 0, 4)


def test_an_empty_operand_that_broadcasts():
    graph = Graph()
    graph.Add(graph.input(1, 2, "n", 4), graph.input(1, 1, "n", 4, name="z"))
    model = graph.model()
    check(model, noise(model, x=(1, 2, 0, 4), z=(1, 1, 0, 4)), strict=True)


def test_a_pickled_session_keeps_its_methods(session):
    twin = pickle.loads(pickle.dumps(session))
    assert twin.get_provider_options() == session.get_provider_options()
    assert_close(*(each.run(None, {"image": IMAGE}) for each in (twin, session)), 0)

"""A source is read once, and external data is found where onnxruntime finds it."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from click.testing import CliRunner
from onnx import helper, numpy_helper
from support.graphs import Graph, assert_close, noise, run_reference

import convopt
from convopt.api import open_to_export
from convopt.cli.main import main
from convopt.graph import importer, snapshot
from convopt.targets import find_target, host_target
from convopt.targets.files import as_toml


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def layer(seed=0, waits=False):
    """With `waits`, no guessed shape fits it."""
    graph = Graph(seed=seed)
    x = graph.input(1, 64, *(("h", "w") if waits else (3, 3)))
    graph.Add(graph.batch_norm(graph.conv(x, 64, 64, 1), 64), graph.normal(3, 3))
    return graph.model()


FEEDS = noise(layer())
EXPECTED = run_reference(layer(), FEEDS)


def save(model, path="model.onnx", external=False):
    Path(path).with_name("weights").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="weights")


OPEN_WHILE_TRUNCATED = """
import os, numpy, convopt
from convopt import compiling
decide = compiling.decide
compiling.decide = lambda *arguments: (os.truncate("model.onnx", 0), decide(*arguments))[1]
session = convopt.InferenceSession("model.onnx", backend="numpy")
numpy.save("y.npy", session.run(None, dict(numpy.load("x.npz")))[0])
"""


def test_a_file_may_be_truncated_while_it_is_compiled():
    save(layer())
    np.savez("x.npz", **FEEDS)
    subprocess.run([sys.executable, "-c", OPEN_WHILE_TRUNCATED], check=True)
    assert_close([np.load("y.npy")], EXPECTED)


@pytest.mark.parametrize("changed", ["model.onnx", "weights"])
def test_files_that_change_between_two_tensors_are_not_mixed(changed, monkeypatch):
    model = layer()
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    read = snapshot.Snapshot.external_data

    def read_and_change(*arguments):
        data = read(*arguments)
        os.utime(changed, (1, 1))
        return data

    monkeypatch.setattr(snapshot.Snapshot, "external_data", read_and_change)
    with pytest.raises(convopt.ConvoptError, match="changed while being read"):
        convopt.compile("model.onnx")


def test_a_model_that_changes_during_the_read_is_refused(monkeypatch):
    save(layer())
    fstat = os.fstat
    monkeypatch.setattr(os, "fstat", lambda file: (fstat(file), os.truncate("model.onnx", 99))[0])
    with pytest.raises(convopt.ConvoptError, match=r"model\.onnx: was changed while"):
        snapshot.snapshot_of("model.onnx")


def command(line):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    "use",
    [
        lambda path: convopt.compile(path, verify=True),
        lambda path: convopt.compile(
            path,
            max_error=0.5,
            cost_model="energy",
            calibration=[FEEDS, noise(layer(), 1)],
            target="mine.toml",
        ),
        lambda path: convopt.verify(path),
        lambda path: open_to_export(path, threads=1),
        lambda path: command(f"verify {path}"),
        lambda path: command(f"bench {path} --seconds 0.01"),
        lambda path: command(f"compile {path} --verify --input x.npz"),
    ],
    ids=["fallback", "budget", "verify", "export", "cli-verify", "cli-bench", "cli-compile"],
)
def test_nothing_reads_a_model_twice(use, monkeypatch):
    save(layer(), external=True)
    np.savez("x.npz", **FEEDS)
    Path("mine.toml").write_text(as_toml(find_target("edge-tpu")))
    name_nodes, imports = importer.name_nodes, []

    def remove_the_files(graph):
        imports.append(name_nodes(graph))
        for name in ["model.onnx", "weights"] + ["mine.toml"] * (len(imports) > 1):
            Path(name).unlink(missing_ok=True)

    monkeypatch.setattr(importer, "name_nodes", remove_the_files)
    use("model.onnx")
    assert len(imports) > 1


@pytest.mark.parametrize("kind", ["file", "external", "proto"])
def test_a_waiting_session_and_its_pickle_keep_the_weights_that_it_was_opened_with(kind):
    model, other = layer(waits=True), layer(seed=1, waits=True)
    save(model, external=kind == "external")
    session = convopt.InferenceSession(model if kind == "proto" else "model.onnx")
    assert not hasattr(session, "compiled")
    model.CopyFrom(other)
    save(other, external=kind == "external")
    for each in (pickle.loads(pickle.dumps(session)), session):
        assert_close(each.run(None, FEEDS), EXPECTED)


@pytest.mark.parametrize("from_file", [False, True])
def test_a_waiting_session_keeps_its_options(from_file):
    feeds = [FEEDS, noise(layer(), 1)]
    np.save("inputs.npy", np.concatenate([feed["x"] for feed in feeds]))
    Path("mine.toml").write_text(as_toml(host_target()))
    session = convopt.InferenceSession(
        layer(waits=True),
        target="mine.toml",
        max_error=0,
        calibration="inputs.npy" if from_file else iter(feeds),
    )
    for name in ("inputs.npy", "mine.toml"):
        Path(name).unlink()
    assert_close(session.run(None, FEEDS), EXPECTED)
    assert session.compiled.provenance.budget.inputs == 2


def test_a_waiting_session_does_not_ask_for_a_fixed_input():
    graph = Graph()
    graph.Mul(graph.Add(graph.input(1, "n"), graph.normal(3)), graph.input(name="gain"))
    feeds = noise(graph.model(), x=(1, 3))
    session = convopt.InferenceSession(graph.model(), fix_input={"gain": feeds["gain"]})
    assert_close(session.run(None, {"x": feeds["x"]}), run_reference(graph.model(), feeds))


def test_a_waiting_session_takes_nhwc_if_asked():
    graph = Graph()
    graph.Gemm(graph.Flatten(graph.conv(graph.input(1, 3, "h", "w"), 3, 4)), graph.normal(988, 5))
    feeds = noise(graph.model(), x=(1, 3, 13, 19))
    session = convopt.InferenceSession(graph.model(), io_layout="nhwc")
    assert not hasattr(session, "compiled")
    outputs = session.run(None, {"x": feeds["x"].transpose(0, 2, 3, 1)})
    assert_close(outputs, run_reference(graph.model(), feeds))


def with_a_function():
    body = [
        helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(np.ones(300, "f"))),
        helper.make_node("Add", ["a", "c"], ["b"]),
    ]
    graph = Graph()
    result = graph.Shift(graph.input(300), domain="mine")
    graph.Identity(np.array(["label"], object))
    graph.nodes[0].domain, graph.nodes[0].op_type = "", "Relu"
    model = graph.model(result, graph.nodes[1].output[0])
    model.graph.node[0].domain, model.graph.node[0].op_type = "mine", "Shift"
    model.functions.append(
        helper.make_function("mine", "Shift", ["a"], ["b"], body, model.opset_import)
    )
    model.opset_import.add(domain="mine", version=1)
    return model


def test_a_compiled_model_shares_nothing_with_its_proto():
    model = with_a_function()
    compiled = convopt.compile(model, disable="simplify")
    before = compiled.to_onnx()
    model.graph.initializer[0].string_data[0] = b"other"
    model.functions[0].node[0].attribute[0].t.raw_data = bytes(1200)
    assert compiled.to_onnx() == before


def test_external_data_of_a_function_and_of_four_bits():
    model = with_a_function()
    nibbles = helper.make_tensor("nibbles", onnx.TensorProto.INT4, [3], b"\x21\x0f", raw=True)
    model.graph.initializer.append(nibbles)
    model.graph.output.add(name="nibbles")
    expected = convopt.compile(model).to_onnx()
    Path("inner").mkdir()
    onnx.save(
        model, "inner/m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True
    )
    assert convopt.compile("inner/m.onnx").to_onnx() == expected


def link(name, target):
    Path(name).rename(target)
    Path(name).symlink_to(Path("..", target))


def relocate(location):
    model = onnx.load("snapshot/model.onnx", load_external_data=False)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    Path("snapshot/model.onnx").write_bytes(model.SerializeToString())


LAYOUTS = {
    "cache": (None, lambda: (link(MODEL, "blobs/a"), link(WEIGHTS, "blobs/b"))),
    "linked model": (None, lambda: link(MODEL, "blobs/a")),
    "hard link": (None, lambda: os.link(WEIGHTS, "blobs/b")),
    "out and back": (None, lambda: relocate("../snapshot/weights")),
    "linked data": ("is outside", lambda: link(WEIGHTS, "blobs/b")),
    "two stores": ("is outside", lambda: (link(MODEL, "blobs/a"), link(WEIGHTS, "b"))),
    "parent": ("is outside", lambda: (Path(WEIGHTS).rename("b"), relocate("../b"))),
    "absolute": ("is not a path relative", lambda: relocate(str(Path(WEIGHTS).resolve()))),
    "folder": ("is not a file", lambda: relocate(".")),
    "truncated": ("is truncated", lambda: os.truncate(WEIGHTS, 100)),
}
MODEL, WEIGHTS = "snapshot/model.onnx", "snapshot/weights"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_external_data_may_lie_where_onnxruntime_lets_it(layout):
    for name in ("snapshot", "blobs"):
        Path(name).mkdir()
    save(layer(), MODEL, external=True)
    refusal, arrange = LAYOUTS[layout]
    arrange()
    if refusal is None:
        for engine in (onnxruntime, convopt):
            assert_close(engine.InferenceSession(MODEL).run(None, FEEDS), EXPECTED)
        return
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        onnxruntime.InferenceSession(MODEL)
    with pytest.raises(convopt.ConvoptError, match=f"its weights are in .*, which {refusal}"):
        convopt.InferenceSession(MODEL)

"""Whatever session options and run options do to onnxruntime's results, they do to convopt's."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from support.graphs import Graph, assert_close, noise, run_reference

import convopt


def ort_value(array):
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def layer(*shape):
    """Its weights are `w0`, and its bias is `w1`."""
    graph = Graph()
    graph.Relu(graph.conv(graph.input(*(shape or (1, 32, 9, 9))), 32, 32, size=1))
    return graph.model()


def with_external_data(model, folder):
    path = folder / "model.onnx"
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(copy, path, save_as_external_data=True, location="data", size_threshold=0)
    return path


def assert_changed_alike(source, options, model):
    feed = noise(model)
    expected = onnxruntime.InferenceSession(source, options).run(None, feed)
    assert not np.allclose(expected[0], run_reference(model, feed)[0])
    assert_close(convopt.InferenceSession(source, options).run(None, feed), expected)


def test_ordinary_options_leave_the_model_with_convopt(tmp_path, caplog):
    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena, options.log_severity_level = False, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_initializer("of another model", unused := ort_value(np.ones(1, "f")))
    options.add_free_dimension_override_by_name("of another model", 3)
    for source in (layer(), with_external_data(layer(), tmp_path)):
        session = convopt.InferenceSession(source, options)
        assert [each.engine for each in session.compiled.layers] == ["convopt"]
    assert not caplog.records
    del unused


def test_more_threads_than_convopt_can_use():
    model, options = layer(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 384
    session = convopt.InferenceSession(model, options)
    assert_close(session.run(None, noise(model)), run_reference(model, noise(model)))


@pytest.mark.parametrize("place", ["initializer", "constant", "subgraph"])
def test_a_shared_initializer(place, caplog):
    graph = Graph()
    x, shift = graph.input(1, 4), numpy_helper.from_array(graph.normal(4), "shift")
    if place == "subgraph":
        output = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
        nodes = [helper.make_node("Add", [x, "shift"], ["y"])]
        branch = helper.make_graph(nodes, "branch", [], [output], [shift])
        graph.If(graph.input(1, name="c", dtype=bool), then_branch=branch, else_branch=branch)
    else:
        if place == "constant":
            graph.nodes.append(helper.make_node("Constant", [], ["shift"], value=shift))
        else:
            graph.weights.append(shift)
        graph.Add(x, "shift")
    model, options = graph.model(), onnxruntime.SessionOptions()
    options.add_initializer("shift", kept := ort_value(graph.normal(4)))
    assert_changed_alike(model.SerializeToString(), options, model)
    assert caplog.messages == [
        "convopt: the model: its session options supply its weights. So onnxruntime runs all of it."
    ]
    del kept


@pytest.mark.parametrize("is_on_disk", [True, False])
@pytest.mark.parametrize("way", ["tensors", "files"])
def test_external_initializers(tmp_path, way, is_on_disk):
    model, options = layer(), onnxruntime.SessionOptions()
    path = with_external_data(model, tmp_path)
    if way == "tensors":
        kept = [ort_value(-numpy_helper.to_array(each)) for each in model.graph.initializer]
        options.add_external_initializers(["w0", "w1"], kept)
    else:
        kept = (-np.fromfile(tmp_path / "data", np.float32)).tobytes()
        options.add_external_initializers_from_files_in_memory(["data"], [kept], [len(kept)])
    if not is_on_disk:
        (tmp_path / "data").unlink()
    assert_changed_alike(path, options, model)


def test_the_folder_of_external_data_for_bytes(tmp_path):
    model, options = layer(), onnxruntime.SessionOptions()
    path = with_external_data(model, tmp_path)
    key = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(key, str(tmp_path))
    session = convopt.InferenceSession(path.read_bytes(), options)
    assert_close(session.run(None, noise(model)), run_reference(model, noise(model)))


def test_free_dimensions_are_fixed_and_convopt_still_runs_the_model(tmp_path):
    model, options = layer("batch", 32, "side", "other"), onnxruntime.SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    options.add_free_dimension_override_by_denotation("DATA_BATCH", 2)
    options.add_free_dimension_override_by_name("side", 7)
    path = with_external_data(model, tmp_path)
    ours, theirs = (side.InferenceSession(path, options) for side in (convopt, onnxruntime))
    assert ours.get_inputs()[0].shape == theirs.get_inputs()[0].shape == [2, 32, 7, "other"]
    assert ours.get_outputs()[0].shape == theirs.get_outputs()[0].shape
    assert ours.compiled.layers[0].engine == "convopt"
    feed = noise(model, x=(2, 32, 7, 5))
    assert_close(ours.run(None, feed), theirs.run(None, feed))
    with pytest.raises(convopt.ConvoptError, match="must have the shape"):
        ours.run(None, noise(model, x=(1, 32, 7, 5)))


def test_an_unknown_operator_is_left_to_the_programs_own_options():
    """They may hold a library that has it. These do not, so the failure is onnxruntime's."""
    model = layer()
    model.graph.node[1].domain, model.graph.node[1].op_type = "example", "Custom"
    model.opset_import.append(helper.make_opsetid("example", 1))
    with pytest.raises(convopt.ConvoptError, match=r"example:Custom.* is not a registered"):
        convopt.InferenceSession(model, onnxruntime.SessionOptions())


def test_a_custom_operator_library():
    extensions = pytest.importorskip("onnxruntime_extensions")
    graph = Graph()
    x = graph.conv(graph.input(1, 32, 9, 9), 32, 32)
    model = graph.model()
    (convolved,) = run_reference(model, noise(model))
    model.graph.node.append(helper.make_node("NegPos", [x], ["y", "z"], domain="ai.onnx.contrib"))
    model.graph.output[0].name = "y"
    model.opset_import.append(helper.make_opsetid("ai.onnx.contrib", 1))
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(extensions.get_library_path())
    actual = convopt.InferenceSession(model, options).run(None, noise(model))
    assert_close(actual, [np.minimum(convolved, 0)])


@pytest.mark.parametrize("name", ["optimised.onnx", "optimised.ort", "model.onnx"])
def test_the_optimised_model_is_written(tmp_path, name):
    model, options = layer(), onnxruntime.SessionOptions()
    onnx.save(model, tmp_path / "model.onnx")
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / name), 3
    session = convopt.InferenceSession(tmp_path / "model.onnx", options)
    assert session.compiled.layers[0].engine == "convopt"
    assert options.optimized_model_filepath == str(tmp_path / name)
    assert (tmp_path / name).read_bytes() != model.SerializeToString()
    for each in (session, onnxruntime.InferenceSession(tmp_path / name)):
        assert_close(each.run(None, noise(model)), run_reference(model, noise(model)))


def test_a_profile_is_onnxruntimes(tmp_path):
    model, options = layer(), onnxruntime.SessionOptions()
    assert convopt.InferenceSession(model, options).end_profiling() == ""
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = convopt.InferenceSession(model, options)
    session.run(None, noise(model))
    path = Path(session.end_profiling())
    assert "Conv" in {event["args"].get("op_name") for event in json.loads(path.read_text())}
    assert list(tmp_path.iterdir()) == [path]


def test_an_adapter(tmp_path, caplog):
    """As in LoRA, its parameters replace the empty defaults of two inputs."""
    graph = Graph()
    x = graph.input(3, 64)
    for name, shape in (("a", (64, 0)), ("b", (0, 64))):
        graph.input(*[size or "rank" for size in shape], name=name)
        graph.weights.append(numpy_helper.from_array(np.zeros(shape, np.float32), name))
    graph.Add(graph.MatMul(x, graph.normal(64, 64)), graph.MatMul(graph.MatMul(x, "a"), "b"))
    model, feed = graph.model(), {"x": graph.normal(3, 64)}
    parameters = {"a": graph.normal(64, 2), "b": graph.normal(2, 64)}
    file = onnxruntime.AdapterFormat()
    file.set_parameters({name: ort_value(array) for name, array in parameters.items()})
    file.export_adapter(path := str(tmp_path / "lora.onnx_adapter"))
    (adapter := onnxruntime.LoraAdapter()).Load(path)
    session, options = convopt.InferenceSession(model), onnxruntime.RunOptions()
    assert_close(session.run(None, feed, options), run_reference(model, feed))
    assert "adapter" not in caplog.text
    options.add_active_adapter(adapter)
    assert_close(session.run(None, feed, options), run_reference(model, feed | parameters))
    assert_close(session.run(None, feed), run_reference(model, feed))


def test_a_run_that_is_told_to_terminate():
    model, options = layer(), onnxruntime.RunOptions()
    options.terminate = True
    with pytest.raises(convopt.ConvoptError, match="terminate"):
        convopt.InferenceSession(model).run(None, noise(model), options)

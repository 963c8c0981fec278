"""Weights that are read in place are protobuf's, and do not stay in the file."""

import gc
import sys

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from support.graphs import Graph, assert_close, noise, run_reference

import convopt
from convopt.graph.raw_weights import parse


def large_weights():
    """Folded, shared with a layer that is not, reshaped, of another type, and an output."""
    graph = Graph()
    x, shared = graph.input(1, 64, 4, 4), graph.constant(graph.normal(64, 64, 1, 1))
    x = graph.Conv(graph.batch_norm(graph.Conv(x, shared), 64), shared)
    x = graph.Conv(x, graph.Reshape(graph.normal(4096), np.array([64, 64, 1, 1])))
    x = graph.Conv(x, graph.Cast(graph.normal(64, 64, 1, 1).astype(np.float64), to=1))
    return graph.model(x, graph.Identity(graph.normal(5000)))


def parsed_whole(data):
    proto, left_out = parse(memoryview(data))
    for tensor in reversed(proto.graph.initializer):
        if tensor.name in left_out:
            tensor.raw_data = bytes(left_out.pop(tensor.name))
    return proto


def test_it_reads_and_refuses_what_protobuf_does():
    data, random = large_weights().SerializeToString(), np.random.default_rng(0)
    left_out = parse(memoryview(data))[1]
    assert len(left_out) == 3
    starts = [data.index(raw) for raw in left_out.values()]
    places = [*range(12), *(start - back for start in starts for back in range(1, 24))]
    damaged = [data[:place] + random.bytes(1) + data[place + 1 :] for place in places * 8]
    refused = 0
    for file in (data, data + data, *damaged, *(data[:place] for place in places)):
        try:
            expected = onnx.ModelProto.FromString(file)
        except DecodeError:
            refused += 1
            with pytest.raises(DecodeError):
                parsed_whole(file)
        else:
            arrays = parse(memoryview(file))[1]
            last = {tensor.name: tensor for tensor in expected.graph.initializer}
            assert all(last[name].raw_data == raw for name, raw in arrays.items())
            if len(last) == len(expected.graph.initializer):
                assert parsed_whole(file) == expected
    assert 0 < refused < len(damaged)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("options", [{}, {"disable": ["simplify", "fold_scale_shift"]}])
def test_the_file_may_be_overwritten_afterwards(is_compiled, options, tmp_path, monkeypatch):
    model, path, contents = large_weights(), tmp_path / "model.onnx", []
    onnx.save(convopt.compile(model).to_onnx() if is_compiled else model, path)

    def spy(data):
        contents.append(data.obj)
        return parse(data)

    monkeypatch.setattr("convopt.graph.importer.parse", spy)
    compiled = convopt.compile(path, **options)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    feeds = noise(model)
    assert_close(compiled.session().run(None, feeds), run_reference(model, feeds))
    assert_close(run_reference(compiled.to_onnx(), feeds), run_reference(model, feeds))
    gc.collect()
    contents.append(bytes(100))  # Only the list refers to this.
    counts = list(map(sys.getrefcount, contents))
    assert counts == [counts[-1]] * 2


def test_weights_of_the_wrong_size_are_refused():
    model = large_weights()
    model.graph.initializer[0].raw_data += bytes(4)
    with pytest.raises(convopt.ConvoptError, match="not a valid ONNX model"):
        convopt.compile(model.SerializeToString())


def test_weights_of_several_megabytes_are_folded_and_kept():
    graph = Graph()
    x = graph.batch_norm(graph.conv(graph.input(1, 1100, 2, 2), 1100, 1000, 1), 1000)
    graph.conv(x, 1000, 1100, 1)
    model = graph.model()
    session = convopt.InferenceSession(model.SerializeToString())
    assert_close(session.run(None, noise(model)), run_reference(model, noise(model)))

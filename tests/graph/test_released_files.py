"""Files that earlier releases compiled still open, with their decisions."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from support.graphs import BACKENDS, Graph, assert_close, noise, run_reference

import convopt

FILES = sorted((Path(__file__).parent / "released").glob("*.onnx"))


def recorded_steps(model):
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    entries = ((node.name, entry) for node in nodes for entry in node.metadata_props)
    return {name: int(entry.value) for name, entry in entries if entry.key == "convopt.step"}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_it_opens_whole_and_runs(path):
    compiled, model = convopt.load(path), onnx.load(path)
    assert {layer.name: layer.step for layer in compiled.layers} == recorded_steps(model)
    for backend in BACKENDS:
        assert convopt.verify(compiled, backend=backend).passed
    if "float" in path.stem:
        assert_close(compiled.session().run(None, noise(model)), run_reference(model, noise(model)))


def test_unsafe_decisions_are_replaced_unless_they_were_forced():
    compiled = convopt.load(Path(__file__).parent / "released/format4_float_unsafe.onnx")
    for layers in (compiled.layers, convopt.load(compiled.to_onnx(fused=True)).layers):
        found = {
            layer.name: (
                layer.algorithm,
                layer.variant,
                sum("replaced" in note for note in layer.notes),
            )
            for layer in layers
        }
        assert found == {
            "dilation": ("direct", None, 1),
            "forced": ("winograd_f4", None, 0),
            "paired_tiles": ("winograd_f2", None, 1),
            "band": ("gemm", None, 1),
            "paired": ("gemm", "paired", 0),
            "blur": ("direct", None, 1),
            "wide": ("depthwise", None, 1),
            "grouped": ("grouped", None, 0),
            "up": ("decomposed", None, 0),
        }
    mask = np.float32(np.random.default_rng(0).random((1, 24, 12, 12)) < 0.01)
    counts = compiled.session().run(None, {"x": mask})[0]
    np.testing.assert_array_equal(counts, run_reference(compiled.to_onnx(), {"x": mask})[0])


def test_decisions_stand_at_an_opset_that_is_now_handed_over():
    model = onnx.load(Path(__file__).parent / "released/format4_float_opset6.onnx")
    compiled = convopt.load(model)
    assert [layer.algorithm for layer in compiled.layers] == ["winograd_f2"]
    model.opset_import[0].version = 7  # These operators mean the same there.
    assert_close(compiled.session().run(None, noise(model)), run_reference(model, noise(model)))


def forced(compiled):
    return {layer.name: layer.algorithm for layer in compiled.layers if layer.forced}


def test_a_layer_that_an_old_format_forces_stays_forced():
    old = convopt.load(Path(__file__).parent / "released/format4_float_unsafe.onnx")
    new = convopt.compile(old.to_onnx(), threads=1).to_onnx()
    assert {entry.key: entry.value for entry in new.metadata_props}["convopt.format"] == "5"
    for entry in (entry for node in new.graph.node for entry in node.metadata_props):
        if entry.key == "convopt.reason":
            entry.value = "forced by the algorithm option"  # Now these words mean nothing.
    for compiled in (old, convopt.load(new), convopt.compile(new, threads=2)):
        assert forced(compiled) == {"forced": "winograd_f4"}


def test_an_old_formats_reasons_for_handing_over_get_their_causes():
    graph = Graph()
    x = graph.input(1, 4, 6, 6)
    for _ in range(9):
        x = graph.foreign(graph.conv(x, 4, 4, 1))
    graph.LpPool(x, kernel_shape=[2, 2], p=9)
    compiled = convopt.compile(graph.model())
    file = compiled.to_onnx()
    next(entry for entry in file.metadata_props if entry.key == "convopt.format").value = "4"
    for node in file.graph.node:
        for entry in [entry for entry in node.metadata_props if entry.key == "convopt.handover"]:
            node.metadata_props.remove(entry)
    handovers = [layer.handover for layer in convopt.load(file).layers]
    assert handovers == [layer.handover for layer in compiled.layers]
    assert {each.cause for each in handovers if each} == {"no_operator", "slower", "unsupported"}

"""The classic architectures that ship, without weights, in the onnx package."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import convopt

LIGHT = sorted((Path(onnx.__file__).parent / "backend/test/data/light").glob("*.onnx"))
LARGE = ("alexnet", "vgg19", "zfnet512", "densenet121", "resnet50", "inception_v2")


def with_seeded_weights(model):
    """Each weight is a ConstantOfShape there."""
    graph, random = model.graph, np.random.default_rng(0)
    shapes = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = shapes[node.input[0]]
        if (shape > 1).sum() > 1:
            weights = random.standard_normal(shape, np.float32) * np.float32(
                np.sqrt(1 / (np.prod(shape) / shape[shape > 1][0]))
            )
        else:
            weights = random.uniform(0.5, 1, shape).astype(np.float32)
        graph.initializer.append(onnx.numpy_helper.from_array(weights, node.output[0]))
        graph.node.remove(node)
    model.ir_version = 4
    return model


@pytest.mark.thorough
@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=[pytest.mark.slow] * path.stem.endswith(LARGE)) for path in LIGHT],
    ids=lambda path: path.stem,
)
def test_verifies_with_every_convolution_in_convopt(path):
    model = with_seeded_weights(onnx.load(path))
    compiled = convopt.compile(model)
    assert {layer.engine for layer in compiled.layers if layer.op == "Conv"} == {"convopt"}
    report = convopt.verify(compiled, against=model)
    assert report.passed, report.first_failure

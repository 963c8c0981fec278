"""A model of one convolution with seeded weights, to time or to price."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def one_layer(
    inputs: int,
    outputs: int,
    size: int,
    window: int,
    stride: int = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
) -> onnx.ModelProto:
    shape = (outputs, inputs // groups, window, window)
    weights = (
        np.random.default_rng(0).standard_normal(shape, np.float32)
        / float(np.prod(shape[1:])) ** 0.5
    )
    conv = helper.make_node(
        "Conv",
        ["x", "weights"],
        ["sums" if activation else "y"],
        "conv",
        group=groups,
        strides=[stride] * 2,
        pads=[window // 2] * 4,
    )
    graph = helper.make_graph(
        [conv, helper.make_node(activation, ["sums"], ["y"])] if activation else [conv],
        "one layer",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, (1, inputs, size, size))],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(weights, "weights")],
    )
    return helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])

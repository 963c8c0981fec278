"""The reference side: a model run by onnxruntime, with its inner tensors made visible."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from convopt.executors.handover import OnnxRuntime
from convopt.graph.nodes import is_standard, name_of, operation_of
from convopt.schedule.integer_layers import IntegerLayer

_RANDOM = (
    "Bernoulli",
    "Dropout",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


class Reference:
    def __init__(self, model: ir.Model, feeds: Mapping[str, Any], wanted: Iterable[str]) -> None:
        self.model = model
        self.tensors = {name_of(value): value for node in model.graph for value in node.outputs}
        outputs = [name_of(value) for value in model.graph.outputs]
        inner = [
            name for name in dict.fromkeys(wanted) if name in self.tensors and name not in outputs
        ]
        proto = ir.serde.serialize_model(model)
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
        data = proto.SerializeToString()
        self.values, self.optimised = (
            dict(
                zip(
                    outputs + inner,
                    OnnxRuntime(data, optimise=optimise, spin=False).run(None, feeds),
                    strict=True,
                )
            )
            for optimise in (False, True)
        )


def seed_random_nodes(graph: ir.Graph) -> None:
    """A node then draws the same numbers in whichever model it is run."""
    for node in graph.all_nodes():
        if is_random(node) and "seed" not in node.attributes:
            seed = zlib.crc32(name_of(node.outputs[0]).encode()) % 1_000_000
            node.attributes["seed"] = (
                ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32
            )("seed", seed)


def is_random(node: ir.Node) -> bool:
    return is_standard(node, *_RANDOM) and (node.op_type != "Dropout" or len(node.inputs) > 2)


def run_as_qlinear_conv(conv: ir.Node, layer: IntegerLayer, x: Any) -> Any:
    """onnxruntime's own integer operator, on a layer that its graph computes in float."""
    assert layer.y is not None

    def unsigned(array: Any, like: Any) -> Any:
        """Without VNNI, its signed products saturate. Unsigned ones are exact on every CPU."""
        return (np.asarray(array, np.int32) - np.iinfo(like.dtype).min).astype(np.uint8)

    x_zero, weight_zero, y_zero = layer.x.zero, layer.weights.zero, layer.y.zero
    inputs = [unsigned(x, x_zero), layer.x.scale, unsigned(x_zero, x_zero)]
    inputs += [unsigned(layer.weight_values, weight_zero), layer.weights.scale]
    inputs += [np.broadcast_to(unsigned(weight_zero, weight_zero), layer.weights.scale.shape)]
    inputs += [layer.y.scale, unsigned(y_zero, y_zero), layer.parameters.bias]
    constants = [
        onnx.numpy_helper.from_array(np.asarray(array), f"in{index}")
        for index, array in enumerate(inputs)
    ]
    node = onnx.helper.make_node(
        "QLinearConv", [tensor.name for tensor in constants], ["y"], **operation_of(conv).attributes
    )
    graph = onnx.helper.make_graph([node], "layer", [], [onnx.ValueInfoProto(name="y")], constants)
    model = onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", 13)]
    )
    (y,) = OnnxRuntime(model.SerializeToString(), optimise=False, spin=False).run(None, {})
    limits = np.iinfo(y_zero.dtype)
    return np.clip(
        y.astype(np.int32) + limits.min, *layer.limits or (limits.min, limits.max)
    ).astype(y_zero.dtype)

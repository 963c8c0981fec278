"""Sample shapes for tensors whose size depends on the data, from one run in onnxruntime.

They serve only to cost and decide the layers that follow. A session plans with the real shapes.
"""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir

from convopt.errors import ConvoptError
from convopt.executors.handover import OnnxRuntime
from convopt.graph.nodes import is_standard, name_of, seed_random_nodes
from convopt.graph.protos import to_proto
from convopt.graph.shapes import Evaluation, Samples
from convopt.operators import Shape


def worth_probing(graph: ir.Graph, evaluation: Evaluation) -> list[str]:
    """The tensors of unknown shape, if any convolution is among what they leave to onnxruntime."""
    unknown = [
        value
        for node in evaluation.foreign
        for value in node.outputs
        if value.name and value.name not in evaluation.facts
    ]
    feeds_a_layer = any(
        is_standard(node, "Conv", "ConvTranspose") and node.graph is graph
        for value in unknown
        for node in value.consumers()
    )
    return list(map(name_of, unknown)) if feeds_a_layer else []


def probe(model: ir.Model, input_shapes: Mapping[str, Shape], names: list[str]) -> Samples:
    """Nothing, if the model rejects the guessed inputs: ones, which suit ids and lengths too."""
    copy, random, feeds = model.clone(), np.random.default_rng(0), {}
    seed_random_nodes(copy.graph)
    for value in copy.graph.inputs:
        if value.name in input_shapes and value.dtype is not None and not value.is_initializer():
            shape, dtype = input_shapes[name_of(value)], value.dtype.numpy()
            feeds[name_of(value)] = (
                random.random(shape) if dtype.kind == "f" and len(shape) > 1 else np.ones(shape)
            ).astype(dtype)
    proto = to_proto(copy)
    outputs = {output.name for output in proto.graph.output}
    proto.graph.output.extend(
        onnx.ValueInfoProto(name=name) for name in names if name not in outputs
    )
    with suppress(ConvoptError):
        arrays = zip(
            names, OnnxRuntime(proto, optimise=False, spin=False).run(names, feeds), strict=True
        )
        return {
            name: (array.dtype.name, array.shape)
            for name, array in arrays
            if isinstance(array, np.ndarray) and array.dtype.kind in "biuf"
        }
    return {}

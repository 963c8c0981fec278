"""A model without its large weights, about which onnxruntime can answer questions cheaply."""

from contextlib import suppress
from math import prod

import onnx

from convopt.errors import ModelError
from convopt.graph.handover import OnnxRuntime
from convopt.graph.opsets import plain_domain
from convopt.graph.protos import scopes_of
from convopt.program.signature import NodeArg

_LARGEST_KEPT = 1024  # elements; shapes are computed from far smaller tensors


def outline_of(model: onnx.ModelProto) -> onnx.ModelProto:
    """Each weight that is large, or lies in another file, becomes an input."""
    graph, outline = model.graph, onnx.ModelProto(ir_version=model.ir_version)
    outline.opset_import.extend(model.opset_import)
    outline.functions.extend(model.functions)
    for field in ("input", "output", "value_info", "sparse_initializer"):
        getattr(outline.graph, field).extend(getattr(graph, field))
    inputs = {info.name for info in graph.input}

    def is_kept(name: str, tensor: onnx.TensorProto) -> bool:
        if prod(tensor.dims) <= _LARGEST_KEPT and tensor.data_location != tensor.EXTERNAL:
            return True
        if name not in inputs:
            info = onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
            outline.graph.input.append(info)
        return False

    outline.graph.initializer.extend(each for each in graph.initializer if is_kept(each.name, each))
    outline.graph.node.extend(
        node
        for node in graph.node
        if not (node.op_type == "Constant" and node.output and node.attribute)
        or is_kept(node.output[0], node.attribute[0].t)
    )
    return outline


def inferred_outputs(outline: onnx.ModelProto) -> list[NodeArg] | None:
    """The outputs with the sizes that onnxruntime works out, if it can load the outline."""
    with suppress(ModelError):
        session = OnnxRuntime(outline, threads=1).session
        return [NodeArg(arg.name, arg.type, arg.shape) for arg in session.get_outputs()]
    return None


def has_custom_operators(model: onnx.ModelProto) -> bool:
    """Whether it needs an operator that neither ONNX nor onnxruntime defines."""
    functions = {(function.domain, function.name) for function in model.functions}
    used = {(node.domain, node.op_type) for scope in scopes_of(model) for node in scope.node}
    if all(onnx.defs.has(name, plain_domain(domain)) for domain, name in used - functions):
        return False
    return inferred_outputs(outline_of(model)) is None

"""A model's inputs, outputs and metadata, as onnxruntime describes them."""

from typing import Any

import onnx
import onnx_ir as ir

from convopt.graph.decisions import PREFIX
from convopt.graph.interface import required_inputs
from convopt.graph.nodes import name_of
from convopt.graph.protos import declared_type
from convopt.graph.shapes import declared_shape
from convopt.program.signature import ModelMetadata, NodeArg, Signature

_NO_VERSION = 2**63 - 1  # as onnxruntime reports it


def signature_of(model: ir.Model) -> Signature:
    graph = model.graph
    inputs = {name_of(value): value for value in graph.inputs}
    defaults: dict[str, Any] = {
        name: value.const_value.numpy() if value.const_value else None
        for name, value in inputs.items()
        if value.const_value or isinstance(value.type, ir.OptionalType)
    }
    return Signature(
        inputs=tuple(map(describe, required_inputs(graph))),
        overridable=tuple(describe(value) for value in graph.inputs if value.is_initializer()),
        outputs=tuple(map(describe, graph.outputs)),
        metadata=_metadata_of(model),
        forms={
            name: (
                value.type.dtype.numpy() if isinstance(value.type, ir.TensorType) else None,
                declared_shape(value),
            )
            for name, value in inputs.items()
        },
        defaults=defaults,
        weights=frozenset(graph.initializers.keys() - inputs.keys()),
    )


def describe(value: ir.Value) -> NodeArg:
    shape = None if isinstance(value.type, ir.SequenceType) else declared_shape(value)
    return NodeArg(name_of(value), _type_name(declared_type(value)), shape or [])


def _metadata_of(model: ir.Model) -> ModelMetadata:
    texts = (
        model.producer_name,
        model.graph.name,
        model.domain,
        model.doc_string,
        model.graph.doc_string,
    )
    producer, graph, domain, description, graph_description = (text or "" for text in texts)
    properties = {
        key: text for key, text in model.metadata_props.items() if not key.startswith(PREFIX)
    }
    return ModelMetadata(
        producer,
        graph,
        domain,
        description,
        graph_description,
        _NO_VERSION if model.model_version is None else model.model_version,
        properties,
    )


def _type_name(kind: onnx.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(kind.optional_type.elem_type)})"
        case "map_type":
            key = _element_name(kind.map_type.key_type)
            return f"map({key},{_type_name(kind.map_type.value_type)})"
        case "tensor_type":
            return f"tensor({_element_name(kind.tensor_type.elem_type)})"
    return ""


def _element_name(number: int) -> str:
    return onnx.TensorProto.DataType.Name(number).lower()

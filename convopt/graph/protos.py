"""Between ONNX protos and the graph IR, including maps and sparse weights."""

import base64
from math import prod

import numpy as np
import onnx
import onnx_ir as ir

from convopt.errors import ModelError

_MAP_TYPE = "convopt.map_type"
_LARGEST_DENSE = 1 << 30  # elements


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    graph = proto.graph
    if graph.sparse_initializer or any(
        _has_map(info.type) for info in (*graph.input, *graph.output, *graph.value_info)
    ):
        original, proto = proto, onnx.ModelProto()
        proto.CopyFrom(original)
        _simplify_types(proto.graph)
    model = ir.serde.deserialize_model(proto)
    # An input that is an output too has been given that one's type, which may be left out.
    for info, value in zip(proto.graph.input, model.graph.inputs, strict=True):
        ir.serde.deserialize_value_info_proto(info, value)
    return model


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.serde.serialize_model(model)
    for info in (*proto.graph.input, *proto.graph.output, *proto.graph.value_info):
        _restore_map(info)
    return proto


def declared_type(value: ir.Value) -> onnx.TypeProto:
    _restore_map(info := ir.serde.serialize_value(value))
    return info.type


def _has_map(kind: onnx.TypeProto) -> bool:
    which = kind.WhichOneof("value")
    return which == "map_type" or (
        which in ("sequence_type", "optional_type")
        and _has_map(getattr(kind, str(which)).elem_type)
    )


def _simplify_types(graph: onnx.GraphProto) -> None:
    for info in (*graph.input, *graph.output, *graph.value_info):
        if _has_map(info.type):
            info.metadata_props.add(
                key=_MAP_TYPE, value=base64.b64encode(info.type.SerializeToString()).decode()
            )
            info.ClearField("type")
    for sparse in graph.sparse_initializer:
        if prod(sparse.dims) > _LARGEST_DENSE:
            raise ModelError(
                f"its sparse weight {sparse.values.name!r} has over {_LARGEST_DENSE} elements"
            )
        values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
        dense = np.zeros(sparse.dims, values.dtype)
        dense.flat[
            np.ravel_multi_index(tuple(indices.T), dense.shape) if indices.ndim > 1 else indices
        ] = values
        graph.initializer.append(onnx.numpy_helper.from_array(dense, sparse.values.name))
    graph.ClearField("sparse_initializer")


def _restore_map(info: onnx.ValueInfoProto) -> None:
    for entry in [entry for entry in info.metadata_props if entry.key == _MAP_TYPE]:
        info.type.ParseFromString(base64.b64decode(entry.value))
        info.metadata_props.remove(entry)

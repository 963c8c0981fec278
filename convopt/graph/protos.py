"""Between ONNX protos and the graph IR, including maps and sparse weights."""

import base64
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from math import prod

import numpy as np
import onnx
import onnx_ir as ir

from convopt.arithmetic.primitives import Array
from convopt.errors import ModelError
from convopt.graph.opsets import opsets_of, plain_domain

_MAP_TYPE = "convopt.map_type"
_LARGEST_DENSE = 1 << 30  # elements

Decode = Callable[[onnx.TensorProto], Array]


def from_proto(proto: onnx.ModelProto, decode: Decode) -> ir.Model:
    graph = proto.graph
    if any(_sparse_holders(proto)) or any(
        _has_map(info.type) for info in (*graph.input, *graph.output, *graph.value_info)
    ):
        proto = deepcopy(proto)
        _hide_maps(proto.graph)
        _make_dense(proto, decode)
    model = ir.serde.deserialize_model(proto)
    _set_opsets(model.opset_imports, proto.opset_import)
    for each in proto.functions:
        if (key := (each.domain, each.name, each.overload)) in model.functions:
            _set_opsets(model.functions[key].opset_imports, each.opset_import)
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


def scopes_of(model: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    """Its graph, its functions, and the subgraphs of those at any depth."""
    scopes: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    while scopes:
        yield (scope := scopes.pop())
        for node in scope.node:
            for attribute in node.attribute:
                if attribute.type in (attribute.GRAPH, attribute.GRAPHS):
                    scopes += [attribute.g, *attribute.graphs]


def _has_map(kind: onnx.TypeProto) -> bool:
    which = kind.WhichOneof("value")
    return which == "map_type" or (
        which in ("sequence_type", "optional_type")
        and _has_map(getattr(kind, str(which)).elem_type)
    )


def _hide_maps(graph: onnx.GraphProto) -> None:
    for info in (*graph.input, *graph.output, *graph.value_info):
        if _has_map(info.type):
            info.metadata_props.add(
                key=_MAP_TYPE, value=base64.b64encode(info.type.SerializeToString()).decode()
            )
            info.ClearField("type")


def _set_opsets(opsets: dict[str, int], imports: Iterable[onnx.OperatorSetIdProto]) -> None:
    opsets.clear()
    opsets.update(opsets_of(imports))


def _sparse_holders(model: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.AttributeProto]:
    """Graphs with sparse initializers and the sparse values of Constants, at any depth."""
    for scope in scopes_of(model):
        if isinstance(scope, onnx.GraphProto) and scope.sparse_initializer:
            yield scope
        for node in filter(_is_constant, scope.node):
            yield from (each for each in node.attribute if each.HasField("sparse_tensor"))


def _is_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and not plain_domain(node.domain)


def _make_dense(model: onnx.ModelProto, decode: Decode) -> None:
    for holder in list(_sparse_holders(model)):
        if isinstance(holder, onnx.GraphProto):
            holder.initializer.extend(_dense(each, decode) for each in holder.sparse_initializer)
            holder.ClearField("sparse_initializer")
        else:
            dense = _dense(holder.sparse_tensor, decode)
            holder.CopyFrom(onnx.helper.make_attribute("value", dense))


def _dense(sparse: onnx.SparseTensorProto, decode: Decode) -> onnx.TensorProto:
    if prod(sparse.dims) > _LARGEST_DENSE:
        raise ModelError(
            f"its sparse weight {sparse.values.name!r} has over {_LARGEST_DENSE} elements"
        )
    values = decode(sparse.values)
    dense = np.zeros(sparse.dims, values.dtype)
    if values.size:  # With no values, the indices may be left out.
        indices = decode(sparse.indices)
        places = tuple(indices.T) if indices.ndim > 1 else np.unravel_index(indices, dense.shape)
        dense[places] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _restore_map(info: onnx.ValueInfoProto) -> None:
    for entry in [entry for entry in info.metadata_props if entry.key == _MAP_TYPE]:
        info.type.ParseFromString(base64.b64decode(entry.value))
        info.metadata_props.remove(entry)

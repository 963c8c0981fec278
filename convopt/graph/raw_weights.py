"""Large float32 weights, used where they lie among the file's bytes.

Protobuf would copy each twice, and folding makes most of them anew anyway. So the parser is given
all but their `raw_data`, and the graph borrows that until it has been rewritten.
"""

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from convopt.graph.proto_text import valid_text
from convopt.kernels.allocation import empty_weights

_BORROWED_FROM = "convopt.borrowed_from"
_SMALLEST_BORROWED = 1 << 14  # bytes
_MOST_FIELDS = 50_000  # of one message; protobuf is far quicker with the rest
_VARINT, _DELIMITED = 0, 2  # protobuf's wire types


def parse(data: memoryview) -> tuple[onnx.ModelProto, dict[str, memoryview]]:
    """The model without its large weights' `raw_data`, and that data by the weight's name."""
    proto, left_out = onnx.ModelProto(), {}
    for graph in _parse_around(proto, data, proto.GRAPH_FIELD_NUMBER):
        for entry in _parse_around(proto.graph, graph, proto.graph.INITIALIZER_FIELD_NUMBER):
            tensor, raw = proto.graph.initializer.add(), []
            if len(entry) >= _SMALLEST_BORROWED:
                raw = list(_parse_around(tensor, entry, tensor.RAW_DATA_FIELD_NUMBER))
            has_other_data = tensor.data_location or tensor.HasField("raw_data")
            if raw and tensor.data_type == tensor.FLOAT and not has_other_data:
                left_out[tensor.name] = raw[-1]
            else:
                tensor.ParseFromString(bytes(entry))
                left_out.pop(tensor.name, None)
    return proto, left_out


def borrow_weights(model: ir.Model, left_out: dict[str, memoryview]) -> None:
    for name, raw in left_out.items():
        if (
            value := model.graph.initializers.get(valid_text(name))
        ) and value.const_value is not None:
            array = np.frombuffer(raw, "<f4").reshape(value.const_value.shape.numpy())
            value.const_value = ir.Tensor(array, name=value.name)
            model.meta[_BORROWED_FROM] = raw.obj


def own_weights(model: ir.Model) -> None:
    """Copy what is still borrowed, so that the rest of the file's bytes can be freed."""
    if (source := model.meta.pop(_BORROWED_FROM, None)) is not None:
        file = np.frombuffer(source, np.uint8)
        for value in model.graph.initializers.values():
            tensor = value.const_value
            if isinstance(tensor, ir.Tensor) and np.may_share_memory(tensor.numpy(), file):
                borrowed = tensor.numpy()
                np.copyto(copy := empty_weights(borrowed.shape, borrowed.dtype), borrowed)
                value.const_value = ir.Tensor(copy, name=tensor.name)


def _parse_around(message: Message, data: memoryview, number: int) -> Iterator[memoryview]:
    """Merge `data` into `message`, but yield the contents of each field with this number."""
    merged = position = 0
    for _ in range(_MOST_FIELDS):
        key, start = _varint(data, position)
        value, end = _varint(data, start)
        size = value if key & 7 == _DELIMITED else 0
        if key & 7 not in (_VARINT, _DELIMITED) or end + size > len(data):
            break  # Protobuf reads the rest, or refuses it.
        if key == number << 3 | _DELIMITED:
            message.MergeFromString(bytes(data[merged:position]))
            yield data[end : end + size]
            merged = end + size
        position = end + size
    message.MergeFromString(bytes(data[merged:]))


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    """The value at `position`, and where it ends. A damaged one ends beyond `data`."""
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    return 0, len(data) + 1

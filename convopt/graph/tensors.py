"""Decoding a model's tensors, so that none refers to a proto or to a file."""

import os

import numpy as np
import onnx
import onnx_ir as ir

from convopt.arithmetic.primitives import Array
from convopt.errors import ModelError
from convopt.graph.snapshot import Snapshot


class Decoder:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.met_external_data = False

    def decode_all(self, model: ir.Model) -> None:
        roots = (model.graph, *(function.graph for function in model.functions.values()))
        scopes = [scope for root in roots for scope in (root, *root.subgraphs())]
        for value in (value for scope in scopes for value in scope.initializers.values()):
            assert value.const_value is not None
            value.const_value = self._decoded(value.const_value)
        nodes = (node for scope in scopes for node in scope)
        owners: list[ir.Function | ir.Node] = [*model.functions.values(), *nodes]
        for owner in owners:
            for name, attribute in list(owner.attributes.items()):
                if attribute.value is None:  # It refers to an attribute of its function.
                    continue
                if attribute.type == ir.AttributeType.TENSOR:
                    owner.attributes[name] = ir.AttrTensor(name, self._decoded(attribute.value))
                elif attribute.type == ir.AttributeType.TENSORS:
                    tensors = list(map(self._decoded, attribute.value))
                    owner.attributes[name] = ir.AttrTensors(name, tensors)

    def array(self, proto: onnx.TensorProto) -> Array:
        return self._decoded(ir.serde.deserialize_tensor(proto)).numpy()

    def _decoded(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, ir.StringTensor):
            shape = ir.Shape(tensor.shape.numpy())
            return ir.StringTensor(list(tensor.string_data()), shape=shape, name=tensor.name)
        try:
            array = (
                self._external(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor.numpy()
            )
        except ValueError as error:
            raise ValueError(f"its weight {tensor.name!r} is damaged: {error}") from None
        return ir.Tensor(array, tensor.dtype, name=tensor.name)

    def _external(self, tensor: ir.ExternalTensor) -> Array:
        self.met_external_data = True
        if tensor.length and tensor.length != tensor.nbytes:
            raise ModelError(
                f"its weight {tensor.name!r} takes {tensor.nbytes} bytes, "
                f"but its external data is said to have {tensor.length}"
            )
        location, shape = os.fspath(tensor.location), tensor.shape.numpy()
        data = self._snapshot.external_data(location, tensor.offset or 0, tensor.nbytes)
        if tensor.dtype.bitwidth < 8:  # onnx-ir unpacks these.
            return self.array(onnx.TensorProto(dims=shape, data_type=tensor.dtype, raw_data=data))
        return np.frombuffer(data, tensor.dtype.numpy()).reshape(shape)

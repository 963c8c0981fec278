"""A model's inputs and outputs as onnxruntime describes them, and checking a feed against them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from convopt.errors import InputError
from convopt.graph.decisions import PREFIX
from convopt.graph.nodes import name_of
from convopt.graph.protos import declared_type
from convopt.graph.shapes import declared_shape, fits
from convopt.targets.memory import check_free_memory

_NO_VERSION = 2**63 - 1  # as onnxruntime reports it


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def describe(value: ir.Value) -> NodeArg:
    return NodeArg(name_of(value), _type_name(declared_type(value)), declared_shape(value) or [])


def metadata_of(model: ir.Model) -> ModelMetadata:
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


class FeedChecker:
    def __init__(self, graph: ir.Graph) -> None:
        self._inputs = {
            name_of(value): (
                value.type.dtype.numpy() if isinstance(value.type, ir.TensorType) else None,
                declared_shape(value),
            )
            for value in graph.inputs
        }
        self._constants = graph.initializers.keys() - self._inputs.keys()
        self._defaults: dict[str, Any] = {
            name_of(value): None
            for value in graph.inputs
            if isinstance(value.type, ir.OptionalType)
        }
        self._defaults |= {
            name_of(value): value.const_value.numpy() for value in graph.inputs if value.const_value
        }

    def checked(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The feed as contiguous arrays. Nothing reaches generated code but through here."""
        if not isinstance(feeds, Mapping):
            raise InputError(
                f"the feed must map input names to arrays, not be a {type(feeds).__name__}"
            )
        arrays = {**self._defaults, **feeds}
        if arrays.keys() != self._inputs.keys():
            raise InputError(self._wrong_names(arrays))
        for name, (dtype, shape) in self._inputs.items():
            if dtype is None or dtype.kind == "O":
                continue  # sequences and strings go only to onnxruntime, which checks them
            array = arrays[name]
            if type(array) is not np.ndarray or not (
                array.flags.c_contiguous and array.flags.aligned
            ):
                array = arrays[name] = _as_array(name, array, dtype)
            if array.dtype != dtype:
                raise InputError(f"input {name!r} must be {dtype}, not {array.dtype}")
            # onnxruntime takes one number of any rank for a scalar, and computes at that rank.
            if not fits(array.shape, shape) and not (shape == [] and array.size == 1):
                raise InputError(
                    f"input {name!r} must have the shape {shape}, not {list(array.shape)}"
                )
        return arrays

    def _wrong_names(self, feeds: Mapping[str, Any]) -> str:
        inputs = f"the model's inputs are {', '.join(map(repr, self._inputs))}"
        for name in feeds:
            if name in self._constants:
                return (
                    f"{name!r} is a weight or a fixed input, "
                    f"compiled in as a constant (see --keep-overridable); {inputs}"
                )
            if name not in self._inputs:
                return f"there is no input {name!r}; {inputs}"
        missing = next(name for name in self._inputs if name not in feeds)
        return f"input {missing!r} is missing; {inputs}"


def _as_array(name: str, value: Any, dtype: np.dtype[Any]) -> Any:
    """Like onnxruntime, give nested lists the input's type, but never convert an array's."""
    if isinstance(value, np.ndarray):
        check_free_memory(value.nbytes)  # a broadcast or a mapped file can be of any size
    try:
        is_list = isinstance(value, list | tuple)
        return np.array(value, dtype if is_list else None, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"input {name!r} is not an array of {dtype}: {error}") from error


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

"""Finding out what onnxruntime's SessionOptions and RunOptions would do to a model.

Most of what they are given cannot be read back. So onnxruntime is made to apply them to a tiny
decoy, which has the model's names but none of its layers, and the outcome shows what they hold.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from convopt.errors import ConvoptError
from convopt.graph.handover import OnnxRuntime
from convopt.graph.protos import scopes_of
from convopt.runtime.real_session import RealSession
from convopt.support.forks import delays_forks
from convopt.support.providers import CPU

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_MARK = np.full((1,) * 7, 40503, np.uint16)  # No weight of a real model looks like this.


class Effects(NamedTuple):
    handover_reason: str | None = None
    input_shapes: dict[str, list[Any]] = {}  # noqa: RUF012 (It is never changed.)


def effects_of(options: Any, model: onnx.ModelProto) -> Effects:
    """`input_shapes` are those that free-dimension overrides have narrowed."""
    if options.enable_profiling:
        return Effects("its session options ask for onnxruntime's profile")
    if has_external_data(model):
        with suppress(RuntimeError):  # The entry is not set.
            if options.get_session_config_entry(_DATA_FOLDER):
                return Effects("its session options name a folder for its weights")
        if _supplies_files(options):
            return Effects("its session options supply its weights")
    weights = {*_weight_names(model)}
    inputs = [info for info in model.graph.input if info.name not in weights and _is_dynamic(info)]
    decoy = _decoy([onnx.numpy_helper.from_array(_MARK, name) for name in weights], inputs)
    try:
        session = RealSession(decoy.SerializeToString(), options, [CPU], enable_fallback=0)
        args = session.session.get_inputs()
        feed = {
            arg.name: np.empty([size if isinstance(size, int) else 0 for size in arg.shape], "f")
            for arg in args
        }
        found = session.run(None, feed)
    except ConvoptError:
        return Effects("its session options supply weights or operators, or rule out the CPU")
    if not all(np.array_equal(array, _MARK) for array in found):
        return Effects("its session options supply its weights")
    return Effects(
        input_shapes={
            arg.name: arg.shape
            for arg, info in zip(args, inputs, strict=True)
            if [isinstance(size, int) for size in arg.shape] != _are_fixed(info)
        }
    )


def has_adapter(run_options: Any) -> bool:
    """An adapter's parameters are further inputs, which the decoy refuses."""
    try:
        _empty_session(os.getpid()).run(None, {}, run_options)
    except ConvoptError:
        return True
    return False


def has_external_data(model: onnx.ModelProto) -> bool:
    for scope in scopes_of(model):
        attributes = [attribute.t for node in scope.node for attribute in node.attribute]
        tensors = [*getattr(scope, "initializer", ()), *attributes]
        if any(tensor.data_location == tensor.EXTERNAL for tensor in tensors):
            return True
    return False


def _supplies_files(options: Any) -> bool:
    """Options that hold files in memory refuse a model with a file that is not among them."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = str(Path(folder, "decoy.onnx"))
        onnx.save(_decoy(), path, save_as_external_data=True, size_threshold=0)
        try:
            RealSession(path, options, [CPU], enable_fallback=0)
        except ConvoptError:
            return True
    return False


@cache
@delays_forks
def _empty_session(process: int) -> OnnxRuntime:
    return OnnxRuntime(_decoy(), threads=1)


def _decoy(
    weights: Sequence[onnx.TensorProto] = (), inputs: Sequence[onnx.ValueInfoProto] = ()
) -> onnx.ModelProto:
    """Its outputs are its weights.

    It has a standard node, but imports no version of the standard operators. onnxruntime then
    assumes the newest version, which it cannot run if a custom library replaces one of them.
    """
    weights = weights or [onnx.numpy_helper.from_array(_MARK, "convopt.mark")]
    outputs = [helper.make_tensor_value_info(each.name, each.data_type, None) for each in weights]
    node = helper.make_node("Size", [weights[0].name], ["convopt.unused"])
    graph = helper.make_graph([node], "decoy", inputs, outputs, weights)
    for info in graph.input:
        info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    opsets = [helper.make_opsetid("ai.onnx.ml", 1)]
    return helper.make_model(graph, ir_version=8, opset_imports=opsets)


def _weight_names(model: onnx.ModelProto) -> Iterator[str]:
    """onnxruntime makes a weight of each Constant's output too."""
    for scope in scopes_of(model):
        if isinstance(scope, onnx.GraphProto):
            yield from (tensor.name for tensor in scope.initializer)
            yield from (tensor.values.name for tensor in scope.sparse_initializer)
            for node in scope.node:
                yield from filter(None, node.output if node.op_type == "Constant" else ())


def _is_dynamic(info: onnx.ValueInfoProto) -> bool:
    return not all(_are_fixed(info))


def _are_fixed(info: onnx.ValueInfoProto) -> list[bool]:
    sizes = info.type.tensor_type.shape.dim
    return [size.HasField("dim_value") and size.dim_value >= 0 for size in sizes]

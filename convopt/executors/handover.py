"""Running in onnxruntime: the parts that convopt hands over, and the reference for comparisons."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from convopt.errors import ConvoptError, InputError, ModelError
from convopt.executors.profiling import StepTime, timed
from convopt.graph.nodes import name_of
from convopt.graph.parts import Part, cut_out
from convopt.graph.shapes import Evaluation


class OnnxRuntime:
    """A session whose failures are convopt's errors."""

    def __init__(
        self,
        model: bytes | str,
        threads: int | None = None,
        *,
        optimise: bool = True,
        spin: bool = True,
    ) -> None:
        import onnxruntime

        options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = (
            levels.ORT_ENABLE_ALL if optimise else levels.ORT_DISABLE_ALL
        )
        options.intra_op_num_threads = threads or 0
        options.log_severity_level = 4  # its errors are raised as well as logged
        options.add_session_config_entry("session.force_spinning_stop", "0" if spin else "1")
        with _reported_as(ModelError, "onnxruntime cannot load it"):
            self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def run(self, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        with _reported_as(InputError, "onnxruntime cannot run it"):
            return list(self._session.run(names, feeds))


class HandedOverPart:
    """Its session is made on the first run, when the types of its inputs are known for certain."""

    def __init__(self, model: ir.Model, part: Part, evaluation: Evaluation, threads: int) -> None:
        self.inputs, self.outputs = part.inputs, part.outputs
        self._model, self._part, self._evaluation, self._threads = model, part, evaluation, threads
        self._layers = tuple(map(name_of, part.nodes))
        self._session: OnnxRuntime | None = None

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        if self._session is None:
            declared = {value.name: value.type for value in self._model.graph.inputs}
            types = list(map(_type_of, arrays, map(declared.get, self.inputs)))
            proto = cut_out(self._model, self._part, self._evaluation, types)
            # Its threads must not spin on while convopt's are at work.
            self._session = OnnxRuntime(proto.SerializeToString(), self._threads, spin=False)
        with timed(partial(StepTime, self._layers, "onnxruntime")):
            return self._session.run(None, dict(zip(self.inputs, arrays, strict=True)))


def _type_of(value: Any, declared: ir.TypeProtocol | None) -> onnx.TypeProto:
    if declared is not None:
        return ir.serde.serialize_type(declared)
    if isinstance(value, list):
        return onnx.helper.make_sequence_type_proto(
            _type_of(value[0] if value else np.float32(), None)
        )
    return onnx.helper.make_tensor_type_proto(
        onnx.helper.np_dtype_to_tensor_dtype(value.dtype), None
    )


@contextmanager
def _reported_as(kind: type[ConvoptError], summary: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its exceptions share no base class of their own
        raise kind(f"{summary}: {' '.join(str(error).split())}") from error

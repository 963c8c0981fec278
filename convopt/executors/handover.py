"""Running in onnxruntime: the parts that convopt hands over, and the reference for comparisons."""

import ctypes
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from convopt.arithmetic.primitives import Array
from convopt.errors import ConvoptError, InputError, ModelError
from convopt.executors.profiling import StepTime, recording
from convopt.graph.decisions import ONNXRUNTIME
from convopt.graph.nodes import name_of
from convopt.graph.parts import Part, cut_out
from convopt.graph.protos import declared_type
from convopt.graph.shapes import Evaluation
from convopt.graph.writer import is_too_large_to_inline, write_model
from convopt.support.forks import delays_forks
from convopt.support.providers import CPU


@delays_forks
def real_session_class() -> Any:
    """`onnxruntime.InferenceSession` itself may be convopt's by now."""
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    return InferenceSession


class RealSession:
    """A session of onnxruntime's that survives a fork, and whose failures are convopt's errors."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._make = partial(real_session_class(), *arguments, **keywords)
        self._session: Any = None
        self._open()

    @property
    def session(self) -> Any:
        return self._session or self._open()

    @delays_forks
    def _open(self) -> Any:
        try:
            session = self._make()
        except Exception as error:  # Its exceptions share no base class.
            raise _reported(ModelError, "load", error) from error
        _open_sessions.add(self)
        self._session = session
        return session

    def run(
        self, names: Sequence[str] | None, feeds: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        arrays = {
            name: np.asarray(value) if isinstance(value, np.generic) else value
            for name, value in feeds.items()
        }
        session = self._session or self._open()
        try:
            outputs: list[Any] = session.run(names, arrays, run_options)
        except Exception as error:
            raise _reported(InputError, "run", error) from error
        return outputs


def _reported(kind: type[ConvoptError], action: str, cause: Exception) -> ConvoptError:
    error = kind(f"onnxruntime cannot {action} it: {' '.join(str(cause).split())}")
    error.raised_by_onnxruntime = type(cause)
    return error


class OnnxRuntime(RealSession):
    """Such a session on the CPU, with options of convopt's choosing."""

    @delays_forks
    def __init__(
        self,
        model: onnx.ModelProto | Path,
        threads: int | None = None,
        *,
        optimise: bool = True,
        spin: bool = True,
        arena: bool = True,
    ) -> None:
        """Results keep the whole of an `arena` alive, even when the session has gone."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        levels = onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = (
            levels.ORT_ENABLE_ALL if optimise else levels.ORT_DISABLE_ALL
        )
        options.intra_op_num_threads = threads or 0
        options.enable_cpu_mem_arena = arena
        options.log_severity_level = 4  # its errors are raised as well as logged
        options.add_session_config_entry("session.force_spinning_stop", "0" if spin else "1")
        if isinstance(model, onnx.ModelProto) and is_too_large_to_inline(model):
            # The session may map its weights from here.
            folder = tempfile.mkdtemp()
            weakref.finalize(self, _remove_folder, folder, os.getpid())
            write_model(model, path := Path(folder, "model.onnx"))
            model = path
        source = str(model) if isinstance(model, Path) else model.SerializeToString()
        # Its fallback would print to stdout, and then try the same provider again.
        super().__init__(source, options, [CPU], enable_fallback=False)


_open_sessions: weakref.WeakSet[RealSession] = weakref.WeakSet()


def _abandon_sessions() -> None:
    """A forked child opens its own. Running or freeing these would wait for threads it lacks."""
    for owner in _open_sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner._session))
        owner._session = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_sessions)


def _remove_folder(folder: str, owner: int) -> None:
    """A forked child must leave its parent's folder alone."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


class HandedOverPart:
    """Its session is made on the first run, when the types of its inputs are known for certain."""

    def __init__(
        self,
        model: ir.Model,
        part: Part,
        evaluation: Evaluation,
        threads: int | None,
        *,
        arena: bool = True,
    ) -> None:
        self.inputs, self.outputs, self._arena = part.inputs, part.outputs, arena
        self._model, self._part, self._evaluation, self._threads = model, part, evaluation, threads
        self._describe = partial(StepTime, tuple(map(name_of, part.nodes)), ONNXRUNTIME)
        self._session: OnnxRuntime | None = None
        self.nodes, self.seconds = part.nodes, 0.0  # the time of all its runs so far

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        session = self._session or self._open(arrays)
        feeds = {
            name: array
            for name, array in zip(self.inputs, arrays, strict=True)
            if array is not None
        }
        start = time.perf_counter()
        outputs = session.run(self.outputs, feeds)
        self.seconds += (seconds := time.perf_counter() - start)
        if (record := recording.get()) is not None:
            record.append(self._describe(seconds))
        return outputs

    @delays_forks
    def _open(self, arrays: Sequence[Any]) -> OnnxRuntime:
        declared = {value.name: value for value in self._model.graph.inputs}
        types = [
            declared_type(declared[name])
            if name in declared
            else type_of(array, self._evaluation.types.get(name))
            for name, array in zip(self.inputs, arrays, strict=True)
        ]
        self._session = OnnxRuntime(
            cut_out(self._model, self._part, self._evaluation, types),
            self._threads,
            # convopt's own parts come here at odd shapes, on which optimised pools can crash.
            optimise=self._part.engine == ONNXRUNTIME and self._evaluation.may_optimise,
            spin=False,  # while convopt's threads are at work
            arena=self._arena,
        )
        return self._session


def run_on_constants(model: ir.Model, node: ir.Node) -> list[Array]:
    """The outputs of a node whose inputs are all initializers; none if they cannot be had."""
    part = Part(ONNXRUNTIME, (node,), (), tuple(map(name_of, node.outputs)))
    try:
        session = OnnxRuntime(cut_out(model, part, Evaluation({}), []), 1, optimise=False)
        arrays = session.run(None, {})
    except ConvoptError:
        return []
    are_plain = all(
        isinstance(array, np.ndarray) and array.dtype.kind in "biuf" for array in arrays
    )
    return arrays if are_plain else []


def type_of(value: Any, inferred: onnx.TypeProto | None) -> onnx.TypeProto:
    """With no shape: what was inferred holds only at the shapes that the model was costed at."""
    kind = inferred.WhichOneof("value") if inferred else None
    if kind == "optional_type":
        return onnx.helper.make_optional_type_proto(
            type_of(value, inferred and inferred.optional_type.elem_type)
        )
    if kind == "sequence_type" or isinstance(value, list):
        return onnx.helper.make_sequence_type_proto(
            type_of((value or [np.float32()])[0], inferred and inferred.sequence_type.elem_type)
        )
    if inferred and kind == "tensor_type":
        return onnx.helper.make_tensor_type_proto(inferred.tensor_type.elem_type, None)
    return onnx.helper.make_tensor_type_proto(
        onnx.helper.np_dtype_to_tensor_dtype(value.dtype), None
    )

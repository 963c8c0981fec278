"""The engine of a session that convopt has compiled."""

import time
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import onnx
import onnx_ir as ir

from convopt.api import open_to_run
from convopt.compiled import CompiledModel
from convopt.compiler.preparation import nchw_images
from convopt.drop_in.options import has_adapter
from convopt.drop_in.outline import inferred_outputs
from convopt.errors import InputError, NeedsShapeError
from convopt.executors.handover import OnnxRuntime
from convopt.executors.signature import NodeArg
from convopt.forks import delays_forks
from convopt.graph.importer import borrow_model, import_model
from convopt.graph.interface import fix_inputs, freeze_overridable, make_nhwc
from convopt.graph.protos import to_proto
from convopt.graph.shapes import Evaluation, is_static
from convopt.graph.snapshot import Snapshot
from convopt.log import log
from convopt.session import Session
from convopt.text import printable

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NUMPY_TYPES = {f"tensor({name})" for name in ("bool", "float16", "float", "double", *_INTEGERS)}


@dataclass(frozen=True)
class Request:
    """How to open a model, and what its session must say of it that compiling would lose."""

    name: str
    backend: str
    threads: int | None
    options: dict[str, Any]
    defaults: tuple[NodeArg, ...] = ()  # the inputs that have one, which compiling makes constant
    outline: onnx.ModelProto | None = None  # if the sizes of its outputs are left to be inferred
    compiled: CompiledModel | None = None
    source: Snapshot | None = None  # if it may have to be compiled later

    def compiled_from(self, source: Snapshot) -> "Request":
        """Unchanged client code gives no shapes. If no guess works, the first feed will."""
        try:
            compiled = open_to_run(source, self.threads, **self.options)
        except NeedsShapeError:
            compiled = None
        if compiled and not self.defaults:
            return replace(self, compiled=compiled, source=None, options={})
        source.detach()
        # Passes and cost models are the caller's own objects, which it may want to look at later.
        options = {
            key: value if key in ("passes", "cost_model") else deepcopy(value)
            for key, value in self.options.items()
        }
        return replace(self, compiled=compiled, source=source, options=options)


class OwnEngine(Session):
    is_own = True

    @delays_forks
    def __init__(self, request: Request, has_logged: bool = False) -> None:
        self._has_logged, self._seconds = has_logged, 0.0
        self._starts: list[float] = []  # of the runs that are under way
        self._outputs: list[NodeArg] | None = None
        self._overridable: OwnEngine | None = None
        self._real: OnnxRuntime | None = None
        self._open(request)

    def _open(self, request: Request) -> None:
        compiled = request.compiled
        self._describe(compiled.model if compiled else _with_interface(request))
        if compiled:
            self._prepare(compiled, request.backend, request.threads)
        self._request = request
        if compiled and self._handed_over_whole:
            self._log_once(f"onnxruntime runs all of it. {self._why_handed_over()}")

    # Running

    def run_with_options(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], run_options: Any
    ) -> list[Any]:
        if run_options.terminate:
            raise InputError("the run options ask it to terminate")
        if not has_adapter(run_options):
            return self.run(names, feed)
        outputs = self._in_onnxruntime().run(names, feed, run_options)
        self._log_once("onnxruntime makes the runs that have an adapter")
        return outputs

    def _run_checked(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]
    ) -> list[Any]:
        request = self._request
        source = request.source
        if isinstance(input_feed, Mapping):  # onnxruntime takes None to mean "not fed".
            input_feed = {name: value for name, value in input_feed.items() if value is not None}
        if source and any(default.name in input_feed for default in request.defaults):
            return self._with_overridable(source).run(output_names, input_feed)
        if source and not request.compiled:
            self._compile_for(input_feed, source)
        if self._has_logged:
            return super()._run_checked(output_names, input_feed)
        self._starts.append(start := time.perf_counter())
        try:
            outputs = super()._run_checked(output_names, input_feed)
        finally:
            self._seconds += time.perf_counter() - start
            self._starts.remove(start)
        self._log_if_mostly_handed_over()
        return outputs

    def _log_if_mostly_handed_over(self) -> None:
        """onnxruntime's time includes other threads' unfinished runs, so the total must too."""
        handed_over, now = self._program.handed_over_seconds, time.perf_counter()
        total = sum(now - start for start in self._starts.copy()) + self._seconds
        if (share := handed_over / total) > 0.5:
            self._log_once(f"onnxruntime takes {share:.0%} of its time. {self._why_handed_over()}")

    def _compile_for(self, feed: Mapping[str, Any], source: Snapshot) -> None:
        request = self._request
        static = {value.name for value in self._model.graph.inputs if is_static(value)}
        shapes = {
            name: array.shape
            for name, array in self._checker.checked(feed).items()
            if hasattr(array, "shape") and name not in static
        }
        options = request.options | {"input_shapes": shapes}
        compiled = open_to_run(source, request.threads, **options)
        self._open(replace(request, compiled=compiled, source=source if request.defaults else None))

    def _with_overridable(self, source: Snapshot) -> "OwnEngine":
        """Most programs never feed a default, so this second engine is made only when one does."""
        if self._overridable is None:
            options = self._request.options | {"keep_overridable": True}
            request = replace(self._request, options=options, defaults=())
            self._overridable = OwnEngine(request.compiled_from(source), self._has_logged)
        return self._overridable

    def real_session(self) -> Any:
        self._log_once("the program uses a feature that only onnxruntime has, which runs it there")
        return self._in_onnxruntime().session

    @delays_forks
    def _in_onnxruntime(self) -> OnnxRuntime:
        if self._real is None:
            source = self._request.source if self._request.defaults else None
            model = import_model(source) if source else self._model
            self._real = OnnxRuntime(to_proto(model), self._request.threads)
        return self._real

    def _why_handed_over(self) -> str:
        node = self._program.costliest_handover()[0]
        reason = self.compiled.evaluation.foreign.get(node, "its input has an unusual shape")
        return f"The cause at {node.name!r}: {reason}. `convopt inspect` lists the rest."

    def _log_once(self, message: str) -> None:
        if not self._has_logged:
            self._has_logged = True
            log.warning(printable(f"convopt: {self._request.name}: {message}"))

    # Describing

    @property
    def takes_arrays(self) -> bool:
        """Whether all its inputs and outputs are tensors of NumPy's own types of number."""
        return all(arg.type in _NUMPY_TYPES for arg in (*self.get_inputs(), *self.get_outputs()))

    def get_outputs(self) -> list[NodeArg]:
        if self._outputs is None:
            outline = self._request.outline
            self._outputs = (outline and inferred_outputs(outline)) or super().get_outputs()
        return deepcopy(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return deepcopy([*self._request.defaults]) or super().get_overridable_initializers()

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnEngine, (self._request,)


def _with_interface(request: Request) -> ir.Model:
    """The source, with the inputs and outputs that it will have once it is compiled."""
    assert request.source is not None
    model, options = borrow_model(request.source), request.options
    fix_inputs(model.graph, options.get("fix_input") or {})
    if not options.get("keep_overridable"):
        freeze_overridable(model.graph)
    if options.get("io_layout") == "nhwc":
        make_nhwc(model.graph, nchw_images(model.graph, Evaluation({})))
    return model

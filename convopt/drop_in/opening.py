"""Choosing who runs a model, from the arguments that a program meant for onnxruntime."""

import os
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import fields, replace
from functools import cache, partial
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

from convopt.compiled import CompiledModel
from convopt.compiler.options import Options
from convopt.compiling import with_files_read
from convopt.drop_in.options import effects_of, has_external_data
from convopt.drop_in.outline import has_custom_operators, outline_of
from convopt.drop_in.own_engine import OwnEngine, Request
from convopt.drop_in.real_engine import RealEngine
from convopt.errors import ModelError, OptionError, UnreadableError, naming
from convopt.graph.importer import read_proto
from convopt.graph.signatures import describe
from convopt.graph.snapshot import ModelSource, Snapshot, snapshot_of, source_name
from convopt.support.log import log
from convopt.support.providers import CPU, accelerators_among
from convopt.support.text import printable
from convopt.targets.host import MOST_THREADS

Engine: TypeAlias = OwnEngine | RealEngine

_ONNXRUNTIME_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
_COMPILE_KEYWORDS = {field.name for field in fields(Options)} - {"threads"} | {"verify"}
# onnxruntime cannot keep to these options, so a model that has one is never left to it.
_CONVOPT_ONLY_OPTIONS = ("strict", "verify", "fix_input", "io_layout")


class _OnlyForOnnxRuntime(UnreadableError):
    """The model is sound, but convopt would not give the results that its options ask for."""


def open_engine(
    source: ModelSource | CompiledModel,
    options: Any,
    accelerators: tuple[Any, Any] | None,
    keywords: Mapping[str, Any],
) -> Engine:
    """`accelerators` are the providers and their options, if onnxruntime is to try them first."""
    real_keywords = {key: keywords[key] for key in keywords.keys() & _ONNXRUNTIME_KEYWORDS}
    request = _request(source_name(source), options, keywords)
    if accelerators and isinstance(source, str | os.PathLike | bytes):
        # A provider that is installed may still fail to start, and leave the model on the CPU.
        with naming(request.name):
            engine = RealEngine(source, options, *accelerators, **real_keywords)
        if accelerators_among(engine.get_providers()):
            return engine
        del engine
    opened = _compiled_or_handed_over(source, options, real_keywords, request)
    # Only now that the file's bytes have been freed are the weights packed.
    return OwnEngine(opened) if isinstance(opened, Request) else opened


def _compiled_or_handed_over(
    source: ModelSource | CompiledModel,
    options: Any,
    real_keywords: Mapping[str, Any],
    request: Request,
) -> Request | RealEngine:
    snapshot = snapshot_of(source.to_onnx() if isinstance(source, CompiledModel) else source)
    in_onnxruntime = cache(
        partial(_in_onnxruntime, snapshot, options, request.threads, real_keywords)
    )
    try:
        with naming(request.name):
            narrowed = _with_options(snapshot, _write_optimised_model(options, in_onnxruntime))
            request = _with_description(request, read_proto(narrowed)[0])
        in_onnxruntime.cache_clear()
        if isinstance(source, CompiledModel) and narrowed is snapshot and not request.options:
            return replace(request, compiled=source, defaults=())
        return request.opened(narrowed)
    except ModelError as error:
        # Session options may supply what convopt found missing.
        may_open = isinstance(error, UnreadableError) or options is not None
        if not may_open or any(map(request.options.get, _CONVOPT_ONLY_OPTIONS)):
            raise
        try:
            with naming(request.name):
                engine = in_onnxruntime()
        except ModelError as failure:
            if isinstance(error, _OnlyForOnnxRuntime):
                raise failure from failure.__cause__
            raise error from failure
        reason = str(error).removeprefix(f"{request.name}: ")
        log.warning(printable(f"convopt: {request.name}: onnxruntime runs all of it: {reason}"))
        return engine


def _request(name: str, options: Any, keywords: Mapping[str, Any]) -> Request:
    if options is not None and not hasattr(options, "intra_op_num_threads"):
        raise OptionError(f"sess_options must be a SessionOptions, not a {type(options).__name__}")
    for key in keywords.keys() - _ONNXRUNTIME_KEYWORDS - _COMPILE_KEYWORDS - {"backend", "threads"}:
        log.warning(printable(f"convopt: like onnxruntime, it ignores the unknown keyword {key!r}"))
    threads = keywords.get("threads")
    if threads is None and options is not None:
        threads = min(max(0, options.intra_op_num_threads), MOST_THREADS)
    given = {key: keywords[key] for key in keywords.keys() & _COMPILE_KEYWORDS}
    # Files are read and iterators drained now, since the options may be used again later.
    with naming(name):
        checked = Options.of(**{key: given[key] for key in given.keys() - {"verify"}})
        settled = vars(with_files_read(checked))
    given = {key: settled.get(key, value) for key, value in given.items()}
    return Request(name, keywords.get("backend", "native"), threads, given)


def _write_optimised_model(options: Any, in_onnxruntime: Callable[[], RealEngine]) -> Any:
    """Have onnxruntime write the optimised model, if asked to, and return options that do not."""
    if options is not None and options.optimized_model_filepath:
        options = in_onnxruntime().session.get_session_options()  # This is a copy.
        options.optimized_model_filepath = ""
    return options


def _with_options(snapshot: Snapshot, options: Any) -> Snapshot:
    """The model with the sizes that the options fix. Options with any other effect raise."""
    if options is None:
        return snapshot
    model, _ = read_proto(snapshot)
    reason, input_shapes = effects_of(options, model)
    if reason:
        raise _OnlyForOnnxRuntime(reason)
    return _narrowed(snapshot, input_shapes) if input_shapes else snapshot


def _with_description(request: Request, model: onnx.ModelProto) -> Request:
    """Add what the session must report of the source: its defaults, and its outputs' sizes."""
    if has_custom_operators(model):
        raise _OnlyForOnnxRuntime("it has operators from a custom library")
    given, graph = request.options, model.graph
    # Before IR version 4, every weight had to be listed as an input, and none could be fed.
    are_folded = model.ir_version >= 4 and not given.get("keep_overridable")
    weights = {tensor.name for tensor in graph.initializer} - {*(given.get("fix_input") or ())}
    defaults = [_described(info) for info in graph.input if are_folded and info.name in weights]
    shapes = [info.type.tensor_type.shape.dim for info in graph.output]
    are_stated = all(sizes and all(size.dim_value > 0 for size in sizes) for sizes in shapes)
    is_changed = given.get("fix_input") or given.get("io_layout")
    outline = None if are_stated or is_changed else outline_of(model)
    return replace(request, defaults=tuple(defaults), outline=outline)


def _described(info: onnx.ValueInfoProto) -> Any:
    return describe(ir.serde.deserialize_value_info_proto(info, None))


def _narrowed(snapshot: Snapshot, input_shapes: Mapping[str, list[Any]]) -> Snapshot:
    narrowed = copy(snapshot)
    narrowed.content = model = onnx.ModelProto.FromString(_bytes_of(snapshot))
    for info in model.graph.input:
        sizes = info.type.tensor_type.shape.dim
        for size, wanted in zip(sizes, input_shapes.get(info.name, ()), strict=False):
            if isinstance(wanted, int):
                size.dim_value = wanted
    return narrowed


def _in_onnxruntime(
    snapshot: Snapshot, options: Any, threads: int | None, keywords: Mapping[str, Any]
) -> RealEngine:
    import onnxruntime

    if options is None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
    # Bytes are the safer, since a forked child opens them again. But weights are found by path.
    needs_path = snapshot.path and _names_other_files(snapshot)
    source = str(snapshot.path) if needs_path else _bytes_of(snapshot)
    return RealEngine(source, options, [CPU], **keywords)


def _bytes_of(snapshot: Snapshot) -> bytes:
    content = snapshot.content
    return content if isinstance(content, bytes) else content.SerializeToString()


def _names_other_files(snapshot: Snapshot) -> bool:
    try:
        return has_external_data(read_proto(snapshot)[0])
    except ModelError:
        return False

"""What a program that was written for onnxruntime expects to find."""

import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import onnx

from convopt.api import open_to_run, with_files_read
from convopt.compiled import CompiledModel
from convopt.compiler.options import Options
from convopt.compiler.preparation import nchw_images
from convopt.errors import NeedsShapeError, OptionError, UnreadableError, naming
from convopt.forks import delays_forks
from convopt.graph.importer import borrow_model
from convopt.graph.interface import fix_inputs, freeze_overridable, make_nhwc
from convopt.graph.shapes import Evaluation, is_static
from convopt.graph.snapshot import ModelSource, Snapshot, snapshot_of
from convopt.session import PROVIDER, Session

# Options that only a model that convopt has read can keep to.
_NEEDING_A_GRAPH = ("strict", "verify", "fix_input", "io_layout")
_DELEGATED = ("run", "get_inputs", "get_outputs", "get_overridable_initializers", "get_modelmeta")


def get_available_providers() -> list[str]:
    return [PROVIDER]


def get_device() -> str:
    return "CPU"


class InferenceSession(Session):
    """Stands in for onnxruntime's, on a plain or a compiled model. Providers are ignored."""

    @delays_forks
    def __init__(
        self,
        path_or_bytes: ModelSource | CompiledModel,
        sess_options: Any = None,
        providers: object = None,
        provider_options: object = None,
        *,
        backend: str = "native",
        threads: int | None = None,
        disabled_optimizers: object = None,
        **compile_options: Any,
    ) -> None:
        if sess_options is not None and not hasattr(sess_options, "intra_op_num_threads"):
            kind = type(sess_options).__name__
            raise OptionError(f"sess_options must be a SessionOptions, not a {kind}")
        if threads is None and sess_options is not None:
            threads = max(0, sess_options.intra_op_num_threads)
        source, self._options = path_or_bytes, sess_options
        self._waiting: tuple[Snapshot, str, int | None, dict[str, Any]] | None = None
        self._is_delegated = False
        if isinstance(source, CompiledModel):
            if not compile_options:
                super().__init__(source, backend, threads)
                return
            source = source.to_onnx()
        source = snapshot_of(source)
        with naming(source.name):
            options = _settled(compile_options)
        try:
            compiled = open_to_run(source, threads, **options)
        except NeedsShapeError:
            # Unchanged client code gives no shapes, but its first feed will.
            self._wait(source, backend, threads, options)
        except UnreadableError as error:
            if any(map(options.get, _NEEDING_A_GRAPH)) or not self._delegate(source, threads):
                raise
            warnings.warn(
                f"onnxruntime runs a model that convopt cannot read: {error}", stacklevel=2
            )
        else:
            del source  # The file's bytes make room for the packed weights.
            super().__init__(compiled, backend, threads)

    def _wait(
        self, source: Snapshot, backend: str, threads: int | None, options: dict[str, Any]
    ) -> None:
        source.detach()
        # Passes and cost models are the caller's own objects, which it may want to look at later.
        copies = {
            key: deepcopy(value)
            for key, value in options.items()
            if key not in ("passes", "cost_model")
        }
        self._waiting = source, backend, threads, options | copies
        model = borrow_model(source)
        fix_inputs(model.graph, options.get("fix_input") or {})
        if not options.get("keep_overridable"):
            freeze_overridable(model.graph)
        if options.get("io_layout") == "nhwc":
            make_nhwc(model.graph, nchw_images(model.graph, Evaluation({})))
        self._describe(model)

    def _delegate(self, source: Snapshot, threads: int | None) -> bool:
        """Put an onnxruntime session's methods in place of this one's, if it can open the model."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        options.log_severity_level = 4  # Its errors are raised as well as logged.
        model = source.path or source.content  # It finds external data by the path.
        try:
            session = onnxruntime.InferenceSession(
                model.SerializeToString() if isinstance(model, onnx.ModelProto) else model,
                options,
                [PROVIDER],
            )
        except Exception:  # Its exceptions share no base class.
            return False
        vars(self).update({name: getattr(session, name) for name in _DELEGATED})
        self._is_delegated = True
        return True

    def _run_checked(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]
    ) -> list[Any]:
        if (waiting := self._waiting) is not None:
            source, backend, threads, options = waiting
            static = {value.name for value in self._model.graph.inputs if is_static(value)}
            shapes = {
                name: array.shape
                for name, array in self._checker.checked(input_feed).items()
                if hasattr(array, "shape") and name not in static
            }
            compiled = open_to_run(source, threads, **{**options, "input_shapes": shapes})
            self._prepare(compiled, backend, threads)
            self._describe(compiled.model)  # This lets go of the file's bytes.
            self._waiting = None
        return super()._run_checked(output_names, input_feed)

    @delays_forks
    def get_session_options(self) -> Any:
        import onnxruntime

        return self._options or onnxruntime.SessionOptions()

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: object = None, provider_options: object = None) -> None:
        """There is only the CPU."""

    def disable_fallback(self) -> None:
        """There is no other provider to fall back on."""

    enable_fallback = disable_fallback

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_delegated:
            raise TypeError("onnxruntime opened this model, and its sessions cannot be pickled")
        state: Any = self._waiting or (self.compiled, self.backend.name, self._threads, {})
        source, backend, threads, options = state
        return partial(InferenceSession, backend=backend, threads=threads, **options), (source,)


def _settled(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options with their files read and their iterators drained, to be used more than once."""
    settled = vars(
        with_files_read(Options.of(**{key: options[key] for key in options.keys() - {"verify"}}))
    )
    return {key: settled.get(key, value) for key, value in options.items()}

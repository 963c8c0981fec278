"""What a program that was written for onnxruntime expects to find."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from convopt.api import open_to_run
from convopt.compiled import CompiledModel
from convopt.errors import NeedsShapeError, OptionError
from convopt.forks import delays_forks
from convopt.graph.importer import ModelSource, import_model
from convopt.graph.interface import freeze_overridable
from convopt.session import PROVIDER, Session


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
        source, self._waiting, self._options = path_or_bytes, None, sess_options
        if isinstance(source, CompiledModel):
            if not compile_options:
                super().__init__(source, backend, threads)
                return
            source = source.to_onnx()
        try:
            super().__init__(open_to_run(source, threads, **compile_options), backend, threads)
        except NeedsShapeError:
            # Unchanged client code gives no shapes, but its first feed will.
            self._waiting = source, backend, threads, compile_options
            model = import_model(source)
            freeze_overridable(model.graph)
            self._describe(model)

    def _run_checked(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]
    ) -> list[Any]:
        if (waiting := self._waiting) is not None:
            source, backend, threads, options = waiting
            shapes = {
                name: array.shape
                for name, array in self._checker.checked(input_feed).items()
                if hasattr(array, "shape")
            }
            self._prepare(
                open_to_run(source, threads, **{**options, "input_shapes": shapes}),
                backend,
                threads,
            )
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
        state: Any = self._waiting or (self.compiled, self.backend.name, self._threads, {})
        source, backend, threads, options = state
        return partial(InferenceSession, backend=backend, threads=threads, **options), (source,)

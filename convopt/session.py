"""A session: a compiled model, ready to run."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from convopt.errors import InputError, ShapeError
from convopt.executors.executor import Runner
from convopt.executors.own_part import OwnPart
from convopt.executors.program import Program
from convopt.executors.signature import FeedChecker, ModelMetadata, NodeArg, describe, metadata_of
from convopt.graph.interface import required_inputs
from convopt.graph.nodes import name_of
from convopt.support.forks import delays_forks
from convopt.support.providers import CPU
from convopt.targets.memory import out_of_memory

if TYPE_CHECKING:
    from convopt.compiled import CompiledModel


class Session:
    """Its methods are those of onnxruntime's InferenceSession. Threads may share one."""

    _last: tuple[object, Runner] | None  # a feed's form, and what ran it
    _output_names: list[str]

    def __init__(self, compiled: "CompiledModel", backend: str, threads: int | None) -> None:
        self._describe(compiled.model)
        self._prepare(compiled, backend, threads)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        try:
            # A feed that is just like the last one needs no checking and no planning.
            wants_all = not output_names or output_names == self._output_names
            if (last := self._last) and wants_all and type(input_feed) is dict:
                form, runner = last
                if _form_of(input_feed) == form:
                    return runner([*input_feed.values()])
            return self._run_checked(output_names, input_feed)
        except ShapeError as error:
            shapes = ", ".join(f"{name!r} is {list(np.shape(x))}" for name, x in input_feed.items())
            raise InputError(f"the model cannot run when {shapes}: {error}") from error
        except MemoryError as error:
            raise out_of_memory(error) from None

    def _run_checked(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]
    ) -> list[Any]:
        if isinstance(output_names, str):
            raise InputError(f"output names go in a list: [{output_names!r}]")
        for name in output_names or ():
            if name not in self._output_names:
                outputs = ", ".join(map(repr, self._output_names))
                raise InputError(f"there is no output {name!r}; the model's outputs are {outputs}")
        if self._handed_over_whole is not None:
            try:
                return self._handed_over_whole.run(output_names or self._output_names, input_feed)
            except InputError:
                self._checker.checked(input_feed)  # whose message is the clearer, if it has one
                raise
        values = self._checker.checked(input_feed)
        self._program.run(values)
        self._remember(input_feed, values)
        for name in self._copied:
            values[name] = _fresh(
                values[name] if name in values else self.compiled.evaluation.facts[name].value
            )
        return [values[name] for name in output_names or self._output_names]

    def get_inputs(self) -> list[NodeArg]:
        return list(map(describe, required_inputs(self._model.graph)))

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [describe(value) for value in self._model.graph.inputs if value.is_initializer()]

    def get_outputs(self) -> list[NodeArg]:
        return list(map(describe, self._model.graph.outputs))

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_modelmeta(self) -> ModelMetadata:
        return metadata_of(self._model)

    def __reduce__(self) -> tuple[Any, ...]:
        """Code and packed weights are made again by the process that unpickles it, for its CPU."""
        return Session, (self.compiled, self.backend.name, self._threads)

    def _remember(self, feed: Mapping[str, Any], checked: Mapping[str, Any]) -> None:
        """If the run was one part of convopt's, from the feed as it is to every output."""
        if len(parts := self._program.parts) != 1 or not isinstance(part := parts[0], OwnPart):
            return
        is_whole = part.inputs == tuple(feed) and part.outputs == tuple(self._output_names)
        if is_whole and all(checked[name] is array for name, array in feed.items()):
            self._last = _form_of(feed), part.runner([*feed.values()])

    def _describe(self, model: ir.Model) -> None:
        self._last = None
        self._model, self._checker = model, FeedChecker(model.graph)
        self._output_names = [name_of(value) for value in model.graph.outputs]

    @delays_forks
    def _prepare(self, compiled: "CompiledModel", backend: str, threads: int | None) -> None:
        graph = compiled.model.graph
        self.compiled = compiled
        self.backend = compiled.backend(backend, threads)
        self._threads = threads
        self._program = Program(
            compiled.model, compiled.evaluation, self.backend, graph, graph.outputs
        )
        self._handed_over_whole = self._program.whole_in_onnxruntime()
        # An output that no part makes is a constant or an input, and is returned as a copy.
        made = {name for part in self._program.parts for name in part.outputs}
        self._copied = [name for name in self._output_names if name not in made]


def _form_of(feed: Mapping[str, Any]) -> list[object]:
    return [
        (name, x.dtype, x.shape, x.strides) if type(x) is np.ndarray else None
        for name, x in feed.items()
    ]


def _fresh(value: Any) -> Any:
    """ONNX keeps strings as bytes, and onnxruntime returns them as text."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind in "OS":
        return np.frompyfunc(lambda text: text.decode() if isinstance(text, bytes) else text, 1, 1)(
            value
        )
    return value.copy()

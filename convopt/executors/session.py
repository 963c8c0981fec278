"""A session: a compiled graph, ready to run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from convopt.errors import InputError, ShapeError
from convopt.executors.program import Backend, Program
from convopt.executors.signature import FeedChecker, ModelMetadata, NodeArg, describe, metadata_of
from convopt.graph.nodes import name_of
from convopt.graph.shapes import Evaluation


class Session:
    """Its methods are those of onnxruntime's InferenceSession. Threads may share one."""

    def __init__(self, model: ir.Model, evaluation: Evaluation, backend: Backend) -> None:
        self.backend = backend
        self._model, self._checker = model, FeedChecker(model.graph)
        self._output_names = [name_of(value) for value in model.graph.outputs]
        self._program = Program(model, evaluation, backend, model.graph, model.graph.outputs)
        # An output that no part makes is a constant or an input, and is returned as a copy.
        made = {name for part in self._program.parts for name in part.outputs}
        self._copied = [name for name in self._output_names if name not in made]
        self._constants = {
            name: evaluation.facts[name].value for name in self._copied if name in evaluation.facts
        }

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        for name in output_names or ():
            if name not in self._output_names:
                outputs = ", ".join(map(repr, self._output_names))
                raise InputError(f"there is no output {name!r}; the model's outputs are {outputs}")
        values = self._checker.checked(input_feed)
        try:
            self._program.run(values)
        except ShapeError as error:
            shapes = ", ".join(
                f"{name!r} is {list(np.shape(array))}" for name, array in input_feed.items()
            )
            raise InputError(f"the model cannot run when {shapes}: {error}") from error
        for name in self._copied:
            values[name] = np.array(values[name] if name in values else self._constants[name])
        return [values[name] for name in output_names or self._output_names]

    def get_inputs(self) -> list[NodeArg]:
        return list(map(describe, self._model.graph.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(describe, self._model.graph.outputs))

    def get_providers(self) -> list[str]:
        return ["CPUExecutionProvider"]

    def get_modelmeta(self) -> ModelMetadata:
        return metadata_of(self._model)

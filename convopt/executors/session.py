"""A session: a compiled graph, ready to run."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from convopt.errors import InputError, OptionError, ShapeError
from convopt.executors.executor import Executor
from convopt.executors.handover import HandedOverPart
from convopt.executors.native.executor import NativeExecutor
from convopt.executors.native.thread_pool import MOST_THREADS
from convopt.executors.numpy_executor import NumpyExecutor
from convopt.executors.own_part import OwnPart
from convopt.executors.signature import FeedChecker, ModelMetadata, NodeArg, describe, metadata_of
from convopt.graph.decisions import CONVOPT
from convopt.graph.nodes import name_of
from convopt.graph.parts import parts_of
from convopt.graph.shapes import Evaluation
from convopt.targets import Target, runs_here

BACKENDS: dict[str, type[Executor]] = {"native": NativeExecutor, "numpy": NumpyExecutor}


def checked_threads(threads: Any, target: Target) -> int:
    """None, or onnxruntime's 0, means the target's cores."""
    if threads is None or threads == 0:
        return min(target.cores, MOST_THREADS)
    if not isinstance(threads, int | np.integer) or not 1 <= threads <= MOST_THREADS:
        raise OptionError(
            f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}"
        )
    return int(threads)


class Session:
    """Its methods are those of onnxruntime's InferenceSession. Threads may share one."""

    def __init__(
        self, model: ir.Model, evaluation: Evaluation, backend: str, target: Target, threads: int
    ) -> None:
        if backend not in BACKENDS:
            raise OptionError(f"unknown backend {backend!r}: choose {' or '.join(BACKENDS)}")
        assert runs_here(target)
        self.backend, self.threads = backend, threads
        self._model, self._checker = model, FeedChecker(model.graph)
        self._output_names = [name_of(value) for value in model.graph.outputs]
        make_executor = partial(BACKENDS[backend], target=target, threads=threads)
        self._parts: list[OwnPart | HandedOverPart] = []
        for part in parts_of(model.graph, evaluation):
            if part.engine == CONVOPT:
                self._parts.append(own := OwnPart(part, evaluation, make_executor))
                own.warm_up()
            else:
                self._parts.append(HandedOverPart(model, part, evaluation, threads))
        # An output that no part makes is a constant or an input, and is returned as a copy.
        made = {name for part in self._parts for name in part.outputs}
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
            for part in self._parts:
                values.update(
                    zip(part.outputs, part.run([values[name] for name in part.inputs]), strict=True)
                )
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

"""compile, load and InferenceSession."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import onnx_ir as ir

from convopt.algorithms import ALGORITHMS
from convopt.compiled import CompiledModel
from convopt.compiler.audit import audit
from convopt.compiler.context import Context
from convopt.compiler.pipeline import run_passes
from convopt.compiler.plugins import COST_MODELS, plugin
from convopt.compiler.records import CostModel
from convopt.errors import ModelError, OptionError, ShapeError, naming
from convopt.executors.program import checked_threads
from convopt.executors.session import Session
from convopt.graph.decisions import (
    Provenance,
    damaged,
    forget_decisions,
    read_annotations,
    was_edited,
    write_annotations,
)
from convopt.graph.importer import ModelSource, import_model, source_name
from convopt.graph.nodes import name_of
from convopt.graph.shapes import evaluate_graph, is_static, sample_shapes
from convopt.targets import Target, find_target


def compile(
    model: ModelSource,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    target: str | os.PathLike[str] | Target | None = None,
    threads: int | None = None,
    cost_model: str | CostModel | None = None,
    algorithm: str | Mapping[str, str] | None = None,
    disable: Iterable[str] = (),
    *,
    passes: Iterable[Any] = (),
    verify: bool | Mapping[str, Any] = False,
) -> CompiledModel:
    """Compile a model for `target` ("host") by `cost_model` ("latency").

    A compiled model is decided again if any option is given. With none, its decisions stand.
    With `verify` (True, or a feed), layers that are too inexact fall back to safer algorithms.
    """
    options = _Options(input_shapes, target, cost_model, algorithm, disable, passes)
    compile_with = partial(_open, model, options, threads, threads is not None)
    if not verify:
        return compile_with({})
    from convopt.verification.fallback import compile_verified

    return compile_verified(compile_with, model, None if verify is True else verify)


def load(model: ModelSource) -> CompiledModel:
    """Read a compiled model's decisions back, in either form. Nothing is decided again."""
    with naming(source_name(model)):
        imported = import_model(model)
        provenance = read_annotations(imported)
        if provenance is None:
            raise ModelError("has not been compiled: use convopt.compile")
        if was_edited(imported.graph):
            raise ModelError("was changed after it was compiled: compile it again")
        return _as_decided(imported, provenance)


class InferenceSession(Session):
    """Stands in for onnxruntime's, on a plain or a compiled model. Providers are ignored."""

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: Any = None,
        providers: object = None,
        provider_options: object = None,
        *,
        backend: str = "native",
        threads: int | None = None,
        **compile_options: Any,
    ) -> None:
        if threads is None and sess_options is not None:
            threads = max(0, sess_options.intra_op_num_threads)
        compiled = _open(path_or_bytes, _Options(**compile_options), threads, False, {})
        super().__init__(compiled.model, compiled.evaluation, compiled.backend(backend, threads))


class _Options(NamedTuple):
    input_shapes: Mapping[str, Sequence[int]] | None = None
    target: str | os.PathLike[str] | Target | None = None
    cost_model: str | CostModel | None = None
    algorithm: str | Mapping[str, str] | None = None
    disable: Iterable[str] = ()
    passes: Iterable[Any] = ()


def _open(
    source: ModelSource,
    options: _Options,
    threads: int | None,
    decide_again: bool,
    bans: Mapping[str, Mapping[str, str]],
) -> CompiledModel:
    with naming(source_name(source)):
        model = import_model(source)
        earlier = None if was_edited(model.graph) else read_annotations(model)
        if earlier is not None and not (decide_again or bans or any(options)):
            return _as_decided(model, earlier)
        forget_decisions(model.graph)
        given = {**(earlier.input_shapes if earlier else {}), **(options.input_shapes or {})}
        target = find_target(options.target or "host")
        context = Context(
            model,
            sample_shapes(model.graph, given),
            target,
            checked_threads(threads, target),
            plugin(COST_MODELS, options.cost_model or "latency"),
            _forced(options.algorithm),
            bans,
        )
        source_nodes = earlier.source_nodes if earlier else len(model.graph)
        with _asking_for_shapes(context, given):
            run_passes(context, _listed(options.passes), _listed(options.disable))
        shapes = dict(context.input_shapes)
        provenance = Provenance(
            target.name, context.threads, context.cost_model.name, shapes, source_nodes
        )
        write_annotations(model, provenance)
        return CompiledModel(model, context.evaluation, provenance, target)


def _as_decided(model: ir.Model, provenance: Provenance) -> CompiledModel:
    try:
        evaluation = evaluate_graph(
            model.graph, sample_shapes(model.graph, provenance.input_shapes)
        )
    except OptionError as error:
        raise damaged("the model", str(error)) from error
    audit(model.graph, evaluation)
    return CompiledModel(model, evaluation, provenance)


def _listed(choices: Any) -> list[Any]:
    return [choices] if isinstance(choices, str) else list(choices or ())


def _forced(algorithm: str | Mapping[str, str] | None) -> dict[str, str]:
    forced = {"*": algorithm} if isinstance(algorithm, str) else dict(algorithm or {})
    for name in forced.values():
        if name not in ALGORITHMS:
            raise OptionError(f"unknown algorithm {name!r}: choose from {', '.join(ALGORITHMS)}")
    return forced


@contextmanager
def _asking_for_shapes(context: Context, given: Mapping[str, Sequence[int]]) -> Iterator[None]:
    try:
        yield
    except ShapeError as error:
        guessed = [
            f"{value.name!r} as {list(context.input_shapes[name_of(value)])}"
            for value in context.model.graph.inputs
            if value.name in context.input_shapes
            and value.name not in given
            and not is_static(value)
        ]
        advice = (
            f" (convopt guessed {', '.join(guessed)}: give a shape that works with --input-shape)"
        )
        raise ModelError(f"{error}{advice if guessed else ''}") from error

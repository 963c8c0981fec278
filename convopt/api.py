"""compile and load."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from convopt.compiled import CompiledModel
from convopt.compiler.audit import audit
from convopt.compiler.context import Admission, Bans
from convopt.compiler.options import Options
from convopt.compiler.pipeline import decide
from convopt.compiler.records import CostModel
from convopt.errors import ModelError, OptionError, naming
from convopt.forks import delays_forks
from convopt.graph.decisions import read_annotations, was_edited
from convopt.graph.importer import borrow_model, import_model
from convopt.graph.raw_weights import own_weights
from convopt.graph.snapshot import ModelSource, snapshot_of, source_name
from convopt.targets import Target, find_target


def compile(
    model: ModelSource,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    target: str | os.PathLike[str] | Target | None = None,
    threads: int | None = None,
    cost_model: str | CostModel | None = None,
    algorithm: str | Mapping[str, str] | None = None,
    disable: Iterable[str] = (),
    max_error: float | None = None,
    calibration: Iterable[Mapping[str, Any]] | str | os.PathLike[str] | None = None,
    *,
    verify: bool | Mapping[str, Any] = False,
    **more: Any,
) -> CompiledModel:
    """Compile a model for `target` ("host") by `cost_model` ("latency").

    A compiled model is decided again if any option is given. With none, its decisions stand.
    With `verify` (True, or a feed), layers that are too inexact fall back to safer algorithms.
    With `max_error`, lossy variants are admitted, as far as the `calibration` feeds allow.
    `more` are the other fields of `Options`.
    """
    options = Options.of(
        input_shapes=input_shapes,
        target=target,
        threads=threads,
        cost_model=cost_model,
        algorithm=algorithm,
        disable=disable,
        max_error=max_error,
        calibration=calibration,
        **more,
    )
    return _open(model, options, options.any_given, verify)


@delays_forks
def load(model: ModelSource) -> CompiledModel:
    """Read a compiled model's decisions back, in either form. Nothing is decided again."""
    with naming(source_name(model)):
        imported = import_model(model)
        provenance = read_annotations(imported)
        if provenance is None:
            raise ModelError("has not been compiled: use convopt.compile")
        if was_edited(imported.graph):
            raise ModelError("was changed after it was compiled: compile it again")
        return CompiledModel(imported, audit(imported.graph, provenance), provenance)


def open_to_run(
    source: ModelSource,
    threads: int | None = None,
    verify: bool | Mapping[str, Any] = False,
    **compile_options: Any,
) -> CompiledModel:
    """Like `compile`, but a thread count alone leaves a compiled file's decisions standing."""
    options = Options.of(**compile_options)
    return _open(source, replace(options, threads=threads), options.any_given, verify)


@delays_forks
def open_to_export(source: ModelSource, **compile_options: Any) -> CompiledModel:
    """Like `compile`, but deciding a compiled file again does not lose its target or its budget."""
    options, source = Options.of(**compile_options), snapshot_of(source)
    with naming(source_name(source)):
        if options.any_given and (earlier := read_annotations(borrow_model(source))):
            if earlier.budget and options.max_error is None:
                raise OptionError(
                    "would lose its error budget if decided again: "
                    "give --max-error and --calibration with the other options"
                )
            options = replace(options, target=options.target or earlier.machine)
    return _open(source, options, options.any_given, verify=False)


@delays_forks
def with_files_read(options: Options) -> Options:
    """The same options, holding what is in the target's and the calibration's files."""
    if options.target:
        options = replace(options, target=find_target(options.target))
    if isinstance(options.calibration, str | os.PathLike):
        from convopt.budget.inputs import CalibrationFile

        options = replace(options, calibration=CalibrationFile(options.calibration))
    return options


@delays_forks
def _open(
    source: ModelSource, options: Options, decide_again: bool, verify: bool | Mapping[str, Any]
) -> CompiledModel:
    # Verifying and keeping to a budget compile several times, from files that are read once.
    source = snapshot_of(source)
    with naming(source.name):
        options = with_files_read(options)
    compile_with = partial(_compile_within_budget, source, options, decide_again)
    if verify is False or verify is None:
        return compile_with({})
    from convopt.verification.fallback import compile_verified

    return compile_verified(compile_with, source, None if verify is True else verify)


def _compile_within_budget(
    source: ModelSource, options: Options, decide_again: bool, bans: Bans
) -> CompiledModel:
    if options.max_error is None:
        return compile_once(source, options, decide_again, bans, {})
    from convopt.budget.search import compile_within_budget

    with naming(source_name(source)):
        return compile_within_budget(
            lambda model, settings, admitted: compile_once(model, settings, True, bans, admitted),
            source,
            options,
        )


def compile_once(
    source: ModelSource,
    options: Options,
    decide_again: bool,
    bans: Bans,
    admitted: Mapping[str, Admission],
) -> CompiledModel:
    with naming(source_name(source)):
        model = borrow_model(source)
        earlier = None if was_edited(model.graph) else read_annotations(model)
        if earlier is not None and not (decide_again or bans):
            own_weights(model)
            return CompiledModel(model, audit(model.graph, earlier), earlier)
        evaluation, provenance = decide(model, options, earlier, bans, admitted)
        return CompiledModel(model, evaluation, provenance, is_fresh=True)

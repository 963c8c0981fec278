"""`compile`, and opening a model for a session or for export."""

import gc
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from convopt.codegen.object_cache import start_generating
from convopt.compiled import CompiledModel
from convopt.compiler.options import Options
from convopt.compiler.records import CostModel
from convopt.compiling import compiler_for, options_to_run
from convopt.errors import ConvoptError, OptionError, naming
from convopt.executors.native.entries import generator_of, native_chains
from convopt.graph.annotations import read_annotations
from convopt.graph.decisions import Provenance
from convopt.graph.importer import borrow_model
from convopt.graph.snapshot import ModelSource, snapshot_of, source_name
from convopt.lowering.programs import Lowering
from convopt.program.program import OwnPart
from convopt.program_cache import CacheKey, store_program
from convopt.support.forks import delays_forks
from convopt.targets import Target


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
    """Compile a model for `target` (default "host"), using `cost_model` (default "latency").

    An already compiled model is compiled again if any option is given, and otherwise keeps its
    decisions. With `verify` (True, or a feed), layers that are too inexact fall back to safer
    algorithms. With `max_error`, lossy variants are used as far as their error on the `calibration`
    feeds allows. `more` holds the other fields of `Options`.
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


def open_to_run(
    source: ModelSource,
    threads: int | None = None,
    verify: bool | Mapping[str, Any] = False,
    **compile_options: Any,
) -> CompiledModel:
    """Like `compile`, but a compiled file keeps its decisions if only `threads` is given."""
    return _open(source, *options_to_run(threads, compile_options), verify)


@delays_forks
def open_to_export(source: ModelSource, **compile_options: Any) -> CompiledModel:
    """Like `compile`, but a compiled file keeps its target, and must not lose its error budget."""
    options, source = Options.of(**compile_options), snapshot_of(source)
    if earlier := earlier_compilation(source, options):
        options = replace(options, target=options.target or earlier.machine)
    return _open(source, options, options.any_given, verify=False)


def earlier_compilation(source: ModelSource, options: Options) -> Provenance | None:
    """The provenance that recompiling would replace, if any. Raise if a budget would be lost."""
    with naming(source_name(source)):
        earlier = read_annotations(borrow_model(source)) if options.any_given else None
        if earlier and earlier.budget and options.max_error is None:
            raise OptionError(
                "would lose its error budget if compiled again: "
                "give --max-error and --calibration with the other options"
            )
    return earlier


def cache_path_of(source: ModelSource, compiled: CompiledModel) -> Path | None:
    """Where a session with no options looks for the program of `compiled`, made from `source`."""
    key = CacheKey.of(snapshot := snapshot_of(source), None, {})
    return key.place(snapshot, not compiled.was_compiled_here) if key else None


def start_generating_code(compiled: CompiledModel) -> None:
    """Start generating, in background threads, the code that `fill_cache` will need."""
    backend = compiled.backend("native", None)
    for part in Lowering(compiled.model, compiled.evaluation).parts():
        if isinstance(part, OwnPart):
            chains = native_chains(part.schedule)
            generators = dict(generator_of(chain, backend.target) for chain in chains)
            start_generating(generators, backend.target, {}, backend.threads)


def fill_cache(file: Path, alias: Path | None) -> None:
    """Cache a compiled file's program and code, so that its first session opens quickly."""
    gc.collect()  # The saved graph has reference cycles, and holds a copy of the weights.
    compiled = open_to_run(snapshot := snapshot_of(file))
    path = cache_path_of(snapshot, compiled)
    del snapshot
    if path:
        with suppress(ConvoptError):  # Opening a session later reports the same error.
            store_program(compiled.session(), path, *filter(None, [alias]))


@delays_forks
def _open(
    source: ModelSource, options: Options, decide_again: bool, verify: bool | Mapping[str, Any]
) -> CompiledModel:
    source = snapshot_of(source)
    compile_with = compiler_for(source, options, decide_again)
    if verify is False or verify is None:
        return compile_with({})
    from convopt.verification.fallback import compile_verified

    return compile_verified(compile_with, source, None if verify is True else verify)

"""Compiling with the lossy variants that an error budget admits."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from convopt.budget.inputs import calibration_for
from convopt.budget.metric import ErrorMetric
from convopt.budget.offers import Offer, offers_for
from convopt.budget.search import Search, Upgrade
from convopt.budget.sensitivity import Sensitivity
from convopt.compiled import CompiledModel
from convopt.compiler.context import Admission
from convopt.compiler.options import Options
from convopt.errors import OptionError
from convopt.graph.annotations import write_annotations
from convopt.graph.groups import Group
from convopt.graph.nodes import is_quantised
from convopt.graph.snapshot import ModelSource
from convopt.support.progress import track

Compile = Callable[[ModelSource, Options, Mapping[str, Admission]], CompiledModel]
_LOADED_AT_ONCE = 8  # Each offer holds its layer's packed weights.


def compile_within_budget(
    compile_with: Compile, source: ModelSource, options: Options
) -> CompiledModel:
    """Try each offer alone, search for those that fit together, and compile with them."""
    assert options.max_error is not None
    exact = compile_with(source, options, {})
    if is_quantised(exact.model.graph):
        raise OptionError("is quantised already: --max-error is for float models")
    inputs, metric = calibration_for(exact.model, options.calibration), ErrorMetric(exact)
    recompile, baseline = partial(compile_with, source, options), exact
    if metric.inner_names:  # The trials then run a copy that has those tensors as outputs.
        settled = replace(options, fix_input=None, sample=None)
        recompile = partial(compile_with, metric.exposed(), settled)
        baseline = recompile({})
    search = Search(baseline, metric, inputs, options.max_error)
    sensitivity = Sensitivity(baseline, metric, inputs.trials)
    errors = _errors(sensitivity, list(offers_for(baseline, options)))
    del sensitivity
    taken, _, budget = search.run(errors, lambda upgrades: recompile(_admitted(upgrades)))

    compiled = compile_with(source, options, _admitted(taken)) if taken else exact
    compiled.provenance = replace(compiled.provenance, budget=budget)
    write_annotations(compiled.model, compiled.provenance)
    return compiled


def _errors(sensitivity: Sensitivity, offers: Sequence[Offer]) -> dict[Offer, float]:
    """Each offer's error alone. Offers are loaded in batches, so that every core generates code."""
    errors = {}
    for first in track(range(0, len(offers), _LOADED_AT_ONCE), "Trying variants"):
        batch = []
        for offer in offers[first : first + _LOADED_AT_ONCE]:
            with _applied(offer, step := sensitivity.step_of(offer.layer)):
                batch.append((offer, step, sensitivity.program(step)))
        for offer, step, program in batch:
            with _applied(offer, step):  # A new shape may lower it again.
                errors[offer] = sensitivity.error(offer.layer, program.run)
    return errors


@contextmanager
def _applied(offer: Offer, step: Sequence[Group]) -> Iterator[None]:
    """Give a layer the offer's algorithm and variant for the duration of the block."""
    decision = next(group.decision for group in step if group.name == offer.layer)
    before = decision.algorithm, decision.variant
    decision.algorithm, decision.variant = offer.algorithm, offer.variant
    try:
        yield
    finally:
        decision.algorithm, decision.variant = before


def _admitted(upgrades: Sequence[Upgrade]) -> dict[str, Admission]:
    return {
        upgrade.offer.layer: Admission(
            upgrade.offer.algorithm, upgrade.offer.variant, upgrade.error
        )
        for upgrade in upgrades
    }

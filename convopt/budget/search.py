"""Keeping to an error budget.

Layers' errors are taken to be independent, so their squares add. Moves are made in the order of
saving over added square error. That is only a guide: the whole model is then run, on inputs that
chose nothing too, and moves are undone until its real error is well within the budget.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, groupby
from math import inf, isfinite, sqrt
from typing import Any, NamedTuple

import numpy as np
import onnx

from convopt.arithmetic.comparison import DEFAULT_TOLERANCE, compare, says_nothing
from convopt.budget.inputs import calibration_feeds
from convopt.budget.offers import Offer, offers_for
from convopt.budget.sensitivity import Sensitivity
from convopt.compiled import CompiledModel
from convopt.compiler.context import Admission
from convopt.compiler.options import Options
from convopt.errors import InputError, OptionError
from convopt.graph.annotations import write_annotations
from convopt.graph.decisions import Budget
from convopt.graph.handover import OnnxRuntime
from convopt.graph.nodes import is_quantised, name_of, squashed
from convopt.graph.snapshot import ModelSource
from convopt.support.progress import track

MARGIN = 0.6  # the share of the budget that calibration inputs may use; fresh ones need the rest
_MOST_TRIAL_INPUTS = 3  # each variant of each layer is run on them
_CURVE_POINTS = 60


class Move(NamedTuple):
    """A layer takes an offer, in place of any that it has. The figures are what that adds."""

    offer: Offer
    error: float  # of the offer alone
    saving: float
    square_error: float


Compile = Callable[[ModelSource, Options, Mapping[str, Admission]], CompiledModel]


def compile_within_budget(
    compile_with: Compile, source: ModelSource, options: Options
) -> CompiledModel:
    assert options.max_error is not None
    exact = compile_with(source, options, {})
    if is_quantised(exact.model.graph):
        raise OptionError("is quantised already: --max-error is for float models")
    feeds = calibration_feeds(exact, options.calibration)
    trials = feeds[: min(_MOST_TRIAL_INPUTS, len(feeds) // 2)]
    watched = _with_logits(exact)
    again = partial(
        compile_with,
        watched or source,
        replace(options, fix_input=None, sample=None) if watched else options,
    )
    baseline = again({}) if watched else exact
    error_of = _judge(baseline, feeds)
    if (least := error_of(baseline)) > max(options.max_error, DEFAULT_TOLERANCE):
        raise OptionError(
            f"cannot keep to that budget: with no lossy layer, it is {least:.2g} from onnxruntime"
        )
    moves = _moves(baseline, options, trials)
    taken, measured = _retreat(
        moves, MARGIN * options.max_error, lambda some: error_of(again(_admitted(some)))
    )

    compiled = compile_with(source, options, _admitted(taken)) if taken else exact
    budget = Budget(
        max_error=float(options.max_error),
        measured_error=measured if taken else least,
        inputs=len(feeds),
        held_back=len(feeds) - len(trials),
        saving=sum(move.saving for move in taken),
        curve=_curve(moves),
    )
    compiled.provenance = replace(compiled.provenance, budget=budget)
    write_annotations(compiled.model, compiled.provenance)
    return compiled


def _with_logits(exact: CompiledModel) -> onnx.ModelProto | None:
    """A final Sigmoid or Softmax that is sure hides any error, so its input is an output too."""
    graph = exact.model.graph
    logits = (node.inputs[0] for node in map(squashed, graph.outputs) if node)
    names = {
        name_of(value)
        for value in logits
        if value and value.producer() and not value.is_graph_output()
    }
    if not names:
        return None
    model = exact.to_onnx()
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(names))
    return model


def _moves(
    exact: CompiledModel, options: Options, trials: Sequence[Mapping[str, Any]]
) -> list[Move]:
    sensitivity, offers = Sensitivity(exact, trials), list(offers_for(exact, options))
    return _in_order(
        {offer: sensitivity.error(offer) for offer in track(offers, "Trying variants")}
    )


def _retreat(
    moves: Sequence[Move], allowed: float, error_of: Callable[[list[Move]], float]
) -> tuple[list[Move], float]:
    """The moves to make, and their real error."""
    limit = allowed
    while taken := _what_fits(moves, limit):
        try:
            measured = error_of(taken)
        except OptionError:  # they do not fit another constraint, such as a power budget
            measured = inf
        if measured <= allowed:
            return taken, measured
        if not (predicted := sqrt(sum(move.square_error for move in taken))):
            break
        limit = predicted * max(0.25, 0.9 * allowed / measured)
    return [], 0.0


def _admitted(moves: Sequence[Move]) -> dict[str, Admission]:
    return {
        move.offer.layer: Admission(move.offer.algorithm, move.offer.variant, move.error)
        for move in moves
    }


def _judge(
    exact: CompiledModel, feeds: Sequence[Mapping[str, Any]]
) -> Callable[[CompiledModel], float]:
    """A model's worst error on the feeds, against unoptimised onnxruntime."""
    reference = OnnxRuntime(exact.to_onnx(), optimise=False, spin=False)
    expected = [reference.run(None, feed) for feed in feeds]
    for number, outputs in enumerate(expected):
        if any(map(says_nothing, outputs)):
            raise InputError(f"on calibration input {number}, an output is never finite")

    def error_of(compiled: CompiledModel) -> float:
        session = compiled.session()
        return compare([session.run(None, feed) for feed in feeds], expected).relative

    return error_of


def _in_order(errors: Mapping[Offer, float]) -> list[Move]:
    """Each layer's moves follow the upper hull of saving against square error."""
    moves = []
    for _, own in groupby(errors, lambda offer: offer.layer):
        offers, saving, square = [offer for offer in own if isfinite(errors[offer])], 0.0, 0.0
        while better := [
            Move(offer, errors[offer], offer.saving - saving, max(0, errors[offer] ** 2 - square))
            for offer in offers
            if offer.saving > saving
        ]:
            moves.append(best := max(better, key=_worth))
            saving, square = best.offer.saving, best.error**2
    return sorted(moves, key=_worth, reverse=True)


def _curve(moves: Sequence[Move]) -> list[tuple[float, float]]:
    """The predicted error and the saving, after some of the moves."""
    errors = np.sqrt(np.cumsum([move.square_error for move in moves])).tolist()
    points = list(zip(errors, accumulate(move.saving for move in moves), strict=True))
    every = 1 + len(points) // _CURVE_POINTS
    return points[:-1:every] + points[-1:]


def _worth(move: Move) -> tuple[float, float]:
    return move.saving / move.square_error if move.square_error else inf, move.saving


def _what_fits(moves: Sequence[Move], limit: float) -> list[Move]:
    """One move that is too large need not stop the smaller ones of other layers."""
    taken, left, stopped = [], limit**2, set()
    for move in moves:
        if move.square_error <= left and move.offer.layer not in stopped:
            taken.append(move)
            left -= move.square_error
        else:
            stopped.add(move.offer.layer)
    return taken

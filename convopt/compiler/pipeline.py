"""Deciding how to run a model: the passes, in the order that they run."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Protocol

import onnx_ir as ir

from convopt.algorithms.catalogue import LISTED
from convopt.compiler.branches import decide_branches, number_branch_steps
from convopt.compiler.context import Admission, Bans, Context
from convopt.compiler.dump import Dump
from convopt.compiler.options import Options
from convopt.compiler.partition import (
    enclosed_by_onnxruntime,
    sign_tested_spectra,
    slower_than_onnxruntime,
)
from convopt.compiler.plugins import COST_MODELS, PASSES, plugin
from convopt.compiler.preparation import prepare, shape_failure
from convopt.compiler.refusals import hand_over_refusals
from convopt.compiler.running_order import finalise_steps
from convopt.errors import OptionError, ShapeError
from convopt.graph.annotations import write_annotations
from convopt.graph.decisions import Provenance, decision_of, forced_in, forget_decisions
from convopt.graph.nodes import name_nodes
from convopt.graph.opsets import opset_refusal
from convopt.graph.raw_weights import own_weights
from convopt.graph.shapes import Evaluation
from convopt.lowering.programs import Lowering
from convopt.targets import checked_threads, find_target, runs_here

_LOWER = "lower"  # Lowering is not a pass, but --dump-after accepts this name too.
_REWRITES = (
    "simplify",
    "cancel_transposes",
    "merge_padding",
    "fold_scale_shift",
    "fold_upsampling",
)
PIPELINE = (
    *_REWRITES,
    "fuse_quantised",
    "fuse_patterns",
    "fuse_epilogues",
    "fuse_vertical",
    "assign_layouts",
    "select_algorithms",
)


class Pass(Protocol):
    """A user's pass also has `after`: the name of the pass that it follows."""

    name: str

    def run(self, graph: ir.Graph, context: Context) -> None: ...


def decide(
    model: ir.Model,
    options: Options,
    earlier: Provenance | None,
    bans: Bans,
    admitted: Mapping[str, Admission],
) -> tuple[Evaluation, Provenance]:
    """Run the passes on `model`, and annotate it."""
    kept = earlier.machine if earlier and earlier.target != "host" else "host"
    graph, target = model.graph, find_target(options.target or kept)
    known = [kind.variant or kind.name for kind in LISTED if not (kind.variant and kind.is_lossy)]
    for name in {*target.algorithms, *target.variants} - {*known}:
        raise OptionError(
            f"target {target.name!r} lists {name!r}, which is not one of {', '.join(known)}"
        )
    if options.sram_limit is not None:
        target = replace(target, scratch_limit=int(options.sram_limit))
    elif earlier and not options.target:
        target = replace(target, scratch_limit=earlier.machine.scratch_limit)
    cost_model = plugin(COST_MODELS, options.cost_model or "latency")
    threads = checked_threads(options.threads, target)
    passes, source_nodes = _passes(options), earlier.source_nodes if earlier else len(graph)
    if opset_refusal(graph.opset_imports):  # The passes would guess at what its operators mean.
        passes = [entry for entry in passes if entry.name not in _REWRITES]
    interface, feed, unprobed = prepare(model, options, earlier)
    forced = {} if "select_algorithms" in options.disable else forced_in(graph.all_nodes())
    context = Context(
        model, options, interface.input_shapes, target, threads, cost_model, bans, admitted, forced
    )
    context.feed, has_real_sample = feed, feed is not None
    if (
        not feed
        and earlier
        and earlier.has_real_sample
        and earlier.input_shapes == interface.input_shapes
    ):
        context.samples, has_real_sample = earlier.samples, True
    elif not earlier:  # `unprobed` would reflect earlier decisions, which are about to be dropped.
        context.unprobed = unprobed
    del unprobed  # It holds weights that folding will replace.

    forget_decisions(graph.all_nodes())
    try:
        # A user's pass or a dump may lie among the rewrites, and must not delay those after it.
        end = max((n for n, entry in enumerate(passes, 1) if entry.name in _REWRITES), default=0)
        for entry in passes[:end]:
            _with_hand_over(partial(_run_pass, entry, context), context)
        own_weights(model)  # only now, since folding replaces most of them
        context.graph_changed()
        _with_hand_over(lambda: context.evaluation, context)
        decide_branches(context, partial(_decide_branch, passes))
        for entry in passes[end:]:
            _run_pass(entry, context)
        finalise_steps(graph, context)
    except ShapeError as error:  # in a branch that has only now been inlined
        raise shape_failure(
            error, graph, interface.input_shapes, interface.stated_inputs
        ) from error
    _hand_over(graph, context)
    number_branch_steps(graph)
    for node, handover in context.evaluation.foreign.items():
        decision_of(node).handover = handover

    made = {value.name for node in context.evaluation.foreign for value in node.outputs}
    samples = {name: sample for name, sample in context.samples.items() if name in made}
    provenance = Provenance(
        target.name,
        target,
        threads,
        cost_model.name,
        source_nodes=source_nodes,
        samples=samples,
        has_real_sample=has_real_sample,
        strict=options.strict,
        **vars(interface),
    )
    write_annotations(model, provenance)
    if options.dump_after == _LOWER:
        print(Lowering(model, context.evaluation).program())
    return context.evaluation, provenance


def _run_pass(entry: Pass, context: Context) -> None:
    graph = context.model.graph
    if entry.name in PIPELINE:
        entry.run(graph, context)
    else:  # A user's pass may change weights in place, and need not name the nodes that it adds.
        own_weights(context.model)
        entry.run(graph, context)
        name_nodes(graph)
        context.graph_changed()


def _decide_branch(passes: list[Pass], context: Context) -> None:
    """Run the built-in passes on a branch. A user's passes see only the outermost graph."""
    graph, own = context.model.graph, [entry for entry in passes if entry.name in PIPELINE]
    rewrites = [entry for entry in own if entry.name in _REWRITES]
    for entry in rewrites:
        entry.run(graph, context)
    context.graph_changed()
    decide_branches(context, partial(_decide_branch, passes))
    for entry in own[len(rewrites) :]:
        entry.run(graph, context)
    finalise_steps(graph, context)


def _with_hand_over(work: Callable[[], object], context: Context) -> None:
    """Do `work`. If convopt refuses a shape, hand that node to onnxruntime and try again.

    Rewriting reveals and changes shapes, so a refusal can first appear during the passes.
    """
    try:
        work()
    except ShapeError:
        if not hand_over_refusals(context.model, context.input_shapes, context.options):
            raise
        work()


def _hand_over(graph: ir.Graph, context: Context) -> None:
    foreign, options = context.evaluation.foreign, context.options
    if options.strict and foreign:
        listed = "; ".join(
            f"{node.name!r} ({node.op_type}): {reason}"
            for node, reason in islice(foreign.items(), 5)
        )
        raise OptionError(
            "cannot be compiled with --strict: "
            f"onnxruntime would have to run {len(foreign)} node(s): {listed}"
        )
    # Layers that the user has forced, or that are costed for another machine, stay with convopt.
    by_cost = not (options.strict or context.forced) and runs_here(context.target)
    chosen = slower_than_onnxruntime(graph, context) | sign_tested_spectra(graph) if by_cost else {}
    if reasons := chosen | enclosed_by_onnxruntime(graph, context.evaluation):
        foreign.update(reasons)
        forget_decisions(reasons)
        finalise_steps(graph, context)


def _passes(options: Options) -> list[Pass]:
    passes: list[Pass] = [plugin(PASSES, name) for name in PIPELINE]
    added = [plugin(PASSES, choice) for choice in options.passes]
    for addition in [
        *added,
        *[Dump(after) for after in [options.dump_after] if after and after != _LOWER],
    ]:
        names, after = [entry.name for entry in passes], getattr(addition, "after", None)
        if after not in names:
            raise OptionError(
                f"{addition.name!r} cannot run after {after!r}: the passes are {', '.join(names)}"
            )
        place = names.index(after) + 1
        while addition in added and place < len(passes) and passes[place] in added:
            place += 1
        passes.insert(place, addition)
    names = [entry.name for entry in passes]
    for name in options.disable:
        if name not in names:
            raise OptionError(
                f"there is no pass {name!r} to disable: the passes are {', '.join(names)}"
            )
    if "select_algorithms" in options.disable and (
        options.forced or options.power_budget is not None or options.max_error is not None
    ):
        raise OptionError(
            "a forced algorithm or a budget needs select_algorithms, which is disabled"
        )
    return [entry for entry in passes if entry.name not in options.disable]

"""Deciding how to run a model: the passes, in the order that they run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

import onnx_ir as ir

from convopt.compiler.context import Bans, Context
from convopt.compiler.dump import Dump
from convopt.compiler.options import Options
from convopt.compiler.plugins import COST_MODELS, PASSES, plugin
from convopt.compiler.running_order import settle
from convopt.errors import ModelError, OptionError, ShapeError
from convopt.graph.decisions import Provenance, forget_decisions, write_annotations
from convopt.graph.nodes import name_nodes, name_of
from convopt.graph.shapes import Evaluation, is_static, sample_shapes
from convopt.targets import checked_threads, find_target

PIPELINE = (
    "simplify",
    "fold_scale_shift",
    "fuse_quantised",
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
    model: ir.Model, options: Options, earlier: Provenance | None, bans: Bans
) -> tuple[Evaluation, Provenance]:
    """Run the passes on `model`, and annotate it. Of an earlier compilation, the shapes are kept."""
    graph, target = model.graph, find_target(options.target or "host")
    if options.sram_limit is not None:
        target = replace(target, scratch_limit=int(options.sram_limit))
    given = {**(earlier.input_shapes if earlier else {}), **(options.input_shapes or {})}
    cost_model, threads = (
        plugin(COST_MODELS, options.cost_model or "latency"),
        checked_threads(options.threads, target),
    )
    context = Context(
        model, options, sample_shapes(graph, given), target, threads, cost_model, bans
    )
    source_nodes = earlier.source_nodes if earlier else len(graph)

    forget_decisions(graph)
    with _asking_for_shapes(context, given):
        for entry in _passes(options):
            entry.run(graph, context)
            if entry.name not in PIPELINE:
                name_nodes(graph)
                context.graph_changed()
        settle(graph, context)
    provenance = Provenance(
        target.name, target, threads, cost_model.name, dict(context.input_shapes), source_nodes
    )
    write_annotations(model, provenance)
    return context.evaluation, provenance


def _passes(options: Options) -> list[Pass]:
    passes: list[Pass] = [plugin(PASSES, name) for name in PIPELINE]
    added = [plugin(PASSES, choice) for choice in options.passes]
    for addition in [*added, *[Dump(after) for after in [options.dump_after] if after]]:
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
        options.forced or options.power_budget is not None
    ):
        raise OptionError(
            "a forced algorithm or a power budget needs select_algorithms, which is disabled"
        )
    return [entry for entry in passes if entry.name not in options.disable]


@contextmanager
def _asking_for_shapes(context: Context, given: Mapping[str, Sequence[int]]) -> Iterator[None]:
    try:
        yield
    except ShapeError as error:
        guessed = ", ".join(
            f"{value.name!r} as {list(context.input_shapes[name_of(value)])}"
            for value in context.model.graph.inputs
            if value.name in context.input_shapes
            and value.name not in given
            and not is_static(value)
        )
        advice = f" (convopt guessed {guessed}: give a shape that works with --input-shape)"
        raise ModelError(f"{error}{advice if guessed else ''}") from error

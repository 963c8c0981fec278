"""The passes, in the order that they run."""

from collections.abc import Collection, Iterable
from typing import Any, Protocol

import onnx_ir as ir

from convopt.compiler.context import Context
from convopt.compiler.plugins import PASSES, plugin
from convopt.compiler.running_order import settle
from convopt.errors import OptionError
from convopt.graph.nodes import name_nodes
from convopt.progress import track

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


def run_passes(context: Context, extra: Iterable[Any], disable: Collection[str]) -> None:
    passes: list[Pass] = [plugin(PASSES, name) for name in PIPELINE]
    added = [plugin(PASSES, choice) for choice in extra]
    for addition in added:
        names, after = [entry.name for entry in passes], getattr(addition, "after", None)
        if after not in names:
            raise OptionError(
                f"pass {addition.name!r} must name in `after` one of {', '.join(names)}"
            )
        place = names.index(after) + 1
        while place < len(passes) and passes[place] in added:
            place += 1
        passes.insert(place, addition)
    names = [entry.name for entry in passes]
    for name in disable:
        if name not in names:
            raise OptionError(
                f"there is no pass {name!r} to disable: the passes are {', '.join(names)}"
            )
    if context.forced and "select_algorithms" in disable:
        raise OptionError("an algorithm cannot be forced while select_algorithms is disabled")

    graph = context.model.graph
    for entry in track([entry for entry in passes if entry.name not in disable], "Compiling"):
        entry.run(graph, context)
        if entry in added:
            name_nodes(graph)
            context.graph_changed()
    settle(graph, context)

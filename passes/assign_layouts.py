"""Give each layer a layout, so that the fewest values are converted between NCHW and NHWC.

Convolutions and pools need NHWC. The model's inputs and outputs, and operators that care about
the order of elements, need ONNX's own. Element-wise layers and Concat take either. A tensor is
converted once, whichever of its readers need that, so the best choice is a minimum cut.
"""

from collections.abc import Hashable
from math import prod

import networkx as nx
import onnx_ir as ir

from convopt.compiler.context import Context
from convopt.graph.groups import Group, groups_of
from convopt.graph.nodes import is_standard, name_of, values_read
from convopt.graph.shapes import Evaluation
from convopt.operators import Fact
from convopt.schedule.epilogues import is_elementwise
from convopt.schedule.layout import Layout, conversion_is_free
from convopt.schedule.stages import averages_pixels, stage_for

NCHW, NHWC = "NCHW", "NHWC"


class AssignLayouts:
    name = "assign_layouts"

    def run(self, graph: ir.Graph, context: Context) -> None:
        evaluation = context.evaluation
        sides = {group: _side(group, evaluation) for group in groups_of(graph)}
        users: dict[str, dict[Hashable, None]] = {
            name_of(value): {NCHW: None} for value in (*graph.inputs, *graph.outputs)
        }
        for group, side in sides.items():
            read = [value for node in group.nodes for value in values_read(node)]
            for value in (
                () if is_standard(group.head, "Shape") else (*read, *group.nodes[-1].outputs)
            ):
                users.setdefault(name_of(value), {})[side] = None

        network: nx.DiGraph[Hashable] = nx.DiGraph()
        network.add_nodes_from((NCHW, NHWC))
        for name, sharing in users.items():
            fact = evaluation.facts.get(name)
            if len(sharing) > 1 and fact and _is_map(fact) and not sharing.keys() <= {NCHW, NHWC}:
                # One edge to cut, however many users differ. A free conversion still breaks ties.
                size = 1 if conversion_is_free(fact.shape) else 16 * prod(fact.shape)
                network.add_edge((name, "in"), (name, "out"), capacity=size)
                network.add_edges_from((user, (name, "in")) for user in sharing)
                network.add_edges_from(((name, "out"), user) for user in sharing)
        _, (_, channels_last) = nx.minimum_cut(network, NCHW, NHWC)

        for group, side in sides.items():
            output = evaluation.facts.get(name_of(group.result))
            if side in channels_last:
                group.decision.layout = NHWC
            elif output and len(output.shape) == 4 and output.value is None:
                group.decision.layout = NCHW


def _side(group: Group, evaluation: Evaluation) -> Hashable:
    """The layout that a layer needs, or the layer itself if it is free to choose."""
    head, output = group.head, evaluation.facts.get(name_of(group.result))
    if head in evaluation.foreign or output is None:
        return NCHW
    if is_elementwise(head) or is_standard(head, "Concat"):
        return group if _is_map(output) else NCHW
    stage = stage_for(group, evaluation)
    needs_nhwc = (
        stage.layout is not Layout.PLAIN if stage else averages_pixels(head, evaluation.facts)
    )
    return NHWC if needs_nhwc else NCHW


def _is_map(fact: Fact) -> bool:
    return len(fact.shape) in (3, 4) and fact.dtype == "float32" and fact.value is None

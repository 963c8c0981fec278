"""Fuse the element-wise nodes after a layer into it, to be applied before its result is stored.

Nodes join in graph order while they keep the layer's shape. The layer takes the longest such run
that leaves only its last value visible, so an activation written out as several nodes (SiLU,
HardSwish) fuses whole or not at all, and a value with an outside reader is always stored.
A MatMul of two computed tensors then takes the Reshapes and Transposes around it too, as strides.
"""

import onnx_ir as ir

from convopt.compiler.context import Context
from convopt.graph.decisions import decision_of
from convopt.graph.groups import groups_of
from convopt.graph.shapes import Evaluation
from convopt.lowering.epilogues import is_elementwise
from convopt.lowering.patterns import fused_product, strided_product
from convopt.lowering.stages import stage_for

from .growing import free_nodes, grown_groups, make_layer

_LONGEST = 32


class FuseEpilogues:
    name = "fuse_epilogues"

    def run(self, graph: ir.Graph, context: Context) -> None:
        heads = [group.head for group in groups_of(graph) if group.nodes == (group.head,)]
        # A node that is in a layer already, such as a quantised Add, may not join another.
        free = set(heads)
        places = {node: place for place, node in enumerate(graph) if node in free}
        # Of two layers that a residual Add joins, the later takes it, so neither has to move.
        kernels = [head for head in reversed(heads) if not is_elementwise(head)]
        for head in [*kernels, *filter(is_elementwise, heads)]:
            if decision_of(head).epilogue_of is None:
                for node in _longest_epilogue(head, places, context.evaluation):
                    decision_of(node).epilogue_of = head.name
                    decision_of(head).notes += decision_of(node).notes
                    decision_of(node).notes = []
        free = free_nodes(graph, context.evaluation)
        for core in groups_of(graph):
            pattern = core.head in places and strided_product(
                core, context.evaluation, free.__contains__
            )
            if pattern and pattern.group != core:
                make_layer(graph, pattern.group, free)


def _longest_epilogue(
    head: ir.Node, places: dict[ir.Node, int], evaluation: Evaluation
) -> tuple[ir.Node, ...]:
    groups = grown_groups(head, is_elementwise, places, _LONGEST)
    fused = (
        each for each in groups if stage_for(each, evaluation) or fused_product(each, evaluation)
    )
    return next((group.epilogue for group in fused), ())

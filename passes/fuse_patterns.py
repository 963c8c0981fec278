"""Make one layer of a layer or group normalisation, or of a shuffle, written as several nodes.

The nodes stay as they are in the file, whose opset may have no such operator.
Refused: a run of nodes whose inner values something else reads.
"""

import onnx_ir as ir

from convopt.compiler.context import Context
from convopt.graph.decisions import decision_of
from convopt.lowering.patterns import pattern_from
from convopt.operators.rearranging import REARRANGE


class FusePatterns:
    name = "fuse_patterns"

    def run(self, graph: ir.Graph, context: Context) -> None:
        for head in graph:
            pattern = pattern_from(head, context.evaluation)
            if pattern and not any(decision_of(node).epilogue_of for node in pattern.group.nodes):
                op_type = pattern.operation.op_type
                title = "a shuffle" if op_type == REARRANGE else op_type
                decision_of(head).reason = f"recognised as {title}"
                for node in pattern.group.epilogue:
                    decision_of(node).epilogue_of = head.name

"""Inline functions, fold constants, and drop what does nothing.

A value is folded only if it is the same on every run, so nothing that depends on a dynamic
dimension is frozen at the costing shape. Random operators are not convopt's, so are never folded.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from convopt.compiler.context import Context
from convopt.graph.nodes import add_constant, bypass, constant_of, is_standard, name_nodes, name_of


class Simplify:
    name = "simplify"

    def run(self, graph: ir.Graph, context: Context) -> None:
        if context.model.functions:
            InlinePass()(context.model)
            RemoveUnusedOpsetsPass()(context.model)
            name_nodes(graph)
        RemoveUnusedNodesPass()(context.model)
        for node in graph:
            if _does_nothing(node):
                _remove(graph, node)
        context.graph_changed()
        for node in graph:
            _fold(graph, node, context)
        RemoveUnusedNodesPass()(context.model)
        context.graph_changed()


def _does_nothing(node: ir.Node) -> bool:
    if is_standard(node, "Dropout"):
        training = (*node.inputs, None, None)[2]
        mode = np.False_ if training is None else constant_of(training)
        return len(node.outputs) == 1 and mode is not None and not mode.any()
    return is_standard(node, "Identity")


def _remove(graph: ir.Graph, node: ir.Node) -> None:
    source, output = node.inputs[0], node.outputs[0]
    assert source is not None
    if not output.is_graph_output():
        output.replace_all_uses_with(source)
        graph.remove(node, safe=True)
    elif source.producer() is not None and not source.is_graph_output():
        bypass(node, source)


def _fold(graph: ir.Graph, node: ir.Node, context: Context) -> None:
    facts = [context.evaluation.facts.get(name_of(value)) for value in node.outputs]
    arrays = [fact.constant for fact in facts if fact is not None and fact.constant is not None]
    if is_standard(node, "QuantizeLinear", "DequantizeLinear"):
        return  # they mark the weights of an integer layer, here and for other runtimes
    if len(arrays) < len(facts) or any(value.is_graph_output() for value in node.outputs):
        return
    for value, array in zip(node.outputs, arrays, strict=True):
        value.replace_all_uses_with(
            add_constant(graph, name_of(value), np.array(array, order="C", copy=None))
        )
    graph.remove(node, safe=True)

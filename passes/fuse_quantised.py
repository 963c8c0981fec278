"""Make DequantizeLinear, Conv, QuantizeLinear one exact integer layer.

The nodes stay in the graph, so that other runtimes still find the pattern. A DequantizeLinear that
something else reads too is copied. Left in float: a bias that is not an int32 in the sums' own
scale, a scale by channel on the activations, and anything but Relu or Clip before the quantising.
"""

import onnx_ir as ir

from convopt.compiler.context import Context
from convopt.graph.decisions import decision_of
from convopt.graph.groups import Group
from convopt.graph.nodes import Names, is_standard, name_nodes, name_of, sole_reader
from convopt.schedule.integer_layers import integer_layer


class FuseQuantised:
    name = "fuse_quantised"

    def run(self, graph: ir.Graph, context: Context) -> None:
        candidates = [_candidate(node) for node in graph if is_standard(node, "Conv")]
        candidates = [group for group in candidates if group.prologue]
        groups = [group for group in candidates if integer_layer(group, context.evaluation)]
        for group in set(candidates) - set(groups):
            group.decision.notes.append(
                "runs in float: its quantisation is not a form that is exact in integers"
            )
        if not groups:
            return
        names = Names.of_values(graph)
        for group in groups:
            for node in group.epilogue:
                decision_of(node).epilogue_of = group.name
            for index, value in enumerate(group.head.inputs):
                if value is not None:
                    decision_of(
                        _own_producer(graph, group.head, index, names)
                    ).prologue_of = group.name
        name_nodes(graph)
        context.graph_changed()


def _candidate(conv: ir.Node) -> Group:
    sources = [value.producer() for value in conv.inputs if value is not None]
    after: list[ir.Node] = []
    while (reader := sole_reader((conv, *after)[-1].outputs[0])) and is_standard(
        reader, "Relu", "Clip"
    ):
        after.append(reader)
    prologue = tuple(node for node in sources if node and is_standard(node, "DequantizeLinear"))
    return Group(conv, (*after, reader) if reader else (), prologue)


def _own_producer(graph: ir.Graph, conv: ir.Node, index: int, names: Names) -> ir.Node:
    value = conv.inputs[index]
    assert value is not None
    producer = value.producer()
    assert producer is not None
    if sole_reader(value) is None:
        output = ir.val(names.fresh(name_of(value)))
        producer = ir.node(
            producer.op_type,
            producer.inputs,
            producer.attributes,
            outputs=[output],
            name=f"{producer.name}_copy",
        )
        graph.insert_before(conv, producer)
        conv.replace_input_with(index, output)
    return producer

"""The graph as text, with its shapes and the decisions made so far."""

from dataclasses import dataclass

import onnx_ir as ir

from convopt.compiler.context import Context
from convopt.graph.decisions import decision_of
from convopt.graph.nodes import name_of
from convopt.support.text import printable

_SHOWN = ("prologue_of", "epilogue_of", "folded", "layout", "algorithm", "step")


@dataclass
class Dump:
    """A pass that prints the graph."""

    after: str
    name: str = "dump"

    def run(self, graph: ir.Graph, context: Context) -> None:
        def typed(value: ir.Value) -> str:
            fact = context.evaluation.facts.get(name_of(value))
            return f"{value.name}: {fact.dtype}{list(fact.shape)}" if fact else name_of(value)

        lines = [f"graph after {self.after} ({', '.join(map(typed, graph.inputs))})"]
        for node in graph:
            decisions = ", ".join(
                f"{key}={value}"
                for key in _SHOWN
                if (value := getattr(decision_of(node), key)) not in (None, [])
            )
            call = f"{node.op_type}({', '.join(map(name_of, node.inputs))})"
            outputs = ", ".join(map(typed, node.outputs))
            braced = f"  {{{decisions}}}" * bool(decisions)
            lines.append(f"  [{node.name}] {outputs} = {call}{braced}")
        lines += [f"  proposed: {' > '.join(proposal)}" for proposal in context.proposals]
        lines.append(f"  return {', '.join(map(name_of, graph.outputs))}")
        print("\n".join(map(printable, lines)))

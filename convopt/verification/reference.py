"""The reference side: a model run by onnxruntime, with its inner tensors made visible."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

import onnx
import onnx_ir as ir

from convopt.comparison import compare
from convopt.compiled import CompiledModel
from convopt.errors import ModelError
from convopt.executors.handover import OnnxRuntime
from convopt.graph.decisions import read_annotations, was_edited
from convopt.graph.importer import ModelSource, import_model
from convopt.graph.interface import fix_inputs, make_nhwc, required_inputs
from convopt.graph.nodes import is_quantised, name_of, seed_random_nodes
from convopt.graph.protos import to_proto


class Reference:
    def __init__(self, model: ir.Model, feeds: Mapping[str, Any], wanted: Iterable[str]) -> None:
        self.model = model
        self.tensors = {name_of(value): value for node in model.graph for value in node.outputs}
        outputs = [name_of(value) for value in model.graph.outputs]
        inner = [
            name for name in dict.fromkeys(wanted) if name in self.tensors and name not in outputs
        ]

        def run(inner: list[str], optimise: bool) -> dict[str, Any]:
            proto = to_proto(model)
            proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
            return dict(
                zip(
                    outputs + inner,
                    OnnxRuntime(proto, optimise=optimise, spin=False).run(None, feeds),
                    strict=True,
                )
            )

        self.values, optimised = run(inner, optimise=False), run(inner, optimise=True)
        if is_quantised(model.graph):  # visible inner tensors keep it from its integer kernels
            optimised |= run([], optimise=True)
        self.spreads = {
            name: compare(optimised[name], value).relative for name, value in self.values.items()
        }


def reference_model(source: ModelSource, compiled: CompiledModel) -> ir.Model:
    """`source`, taking and giving what `compiled` does."""
    model, provenance = import_model(source), compiled.provenance
    inputs = set(map(name_of, model.graph.inputs))
    earlier = None if was_edited(model.graph) else read_annotations(model)
    fix_inputs(
        model.graph,
        {name: value for name, value in provenance.fixed_inputs.items() if name in inputs},
    )
    make_nhwc(model.graph, set(provenance.nhwc) - set(earlier.nhwc if earlier else ()))
    for kind, values in (("inputs", required_inputs), ("outputs", attrgetter("outputs"))):
        own, theirs = (sorted(map(name_of, values(each.graph))) for each in (compiled.model, model))
        if own != theirs:
            raise ModelError(f"cannot be the reference: its {kind} are {theirs}, not {own}")
    seed_random_nodes(model.graph)
    return model

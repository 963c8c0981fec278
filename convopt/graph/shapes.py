"""The shape evaluator: every tensor's shape at given input shapes, and small tensors' values.

Carrying values is what resolves a Reshape or a Slice that is steered by Shape, Gather and Concat.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from numbers import Integral
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from convopt.arithmetic.primitives import Array
from convopt.errors import OptionError, ShapeError
from convopt.graph.decisions import CONVOPT, Cause, ElementType, Handover, decision_of
from convopt.graph.nodes import constant_of, name_of, operation_of, values_read
from convopt.graph.opsets import opset_refusal
from convopt.graph.protos import declared_type
from convopt.operators import OPERATORS, Fact, Shape, Unsupported
from convopt.operators.operation import SMALL
from convopt.program.signature import fits, is_fixed

_TOLERATES_REFUSALS = "convopt.tolerates_refusals"

# The type and a shape of each tensor whose real shape is known only once it has been computed.
Samples = Mapping[str, tuple[ElementType, Shape]]


@dataclass
class Evaluation:
    facts: dict[str, Fact]  # a tensor whose shape depends on the data has none
    foreign: dict[ir.Node, Handover] = field(default_factory=dict)  # what onnxruntime must run
    types: dict[str, onnx.TypeProto] = field(default_factory=dict)  # of those nodes' outputs
    refused: list[ir.Node] = field(default_factory=list)  # those whose shapes convopt refuses
    memo: dict[Hashable, Any] = field(default_factory=dict)  # of what is slow to derive from these
    # Tensors whose lengths depend on the data, and whose facts are of the room that they get.
    untrimmed: set[str] = field(default_factory=set)

    @property
    def may_optimise(self) -> bool:
        """Whether onnxruntime may. Its optimised pools crash on shapes that convopt refuses."""
        return not self.refused

    def of(self, value: ir.Value | None) -> Fact:
        return self.facts[name_of(value)]

    def unused_name(self, node: ir.Node, role: str) -> str:
        """For a tensor that only lowering has. No two nodes or roles get the same."""
        name = f"{node.name}:{role}"
        while name in self.facts:
            name += "'"
        return name

    def constant(self, value: ir.Value | None) -> Array | None:
        fact = self.facts.get(name_of(value))
        return fact.constant if fact else None


def declared_shape(value: ir.Value) -> list[int | str | None] | None:
    """Sizes, with a name or None for each dynamic one; None if not even the rank is given."""
    if value.shape is None:
        return None
    sizes = [size if isinstance(size, int) else size.value for size in value.shape]
    return [None if isinstance(size, int) and size < 0 else size for size in sizes]


def is_static(value: ir.Value) -> bool:
    return is_fixed(declared_shape(value))


def sample_shapes(
    graph: ir.Graph,
    given: Mapping[str, Sequence[int]],
    guess: Callable[[ir.Value], Shape] | None = None,
) -> dict[str, Shape]:
    """A concrete shape for each tensor input: as given, as declared, or a guess."""
    inputs = {
        name_of(value): value for value in graph.inputs if isinstance(value.type, ir.TensorType)
    }
    shapes = {}
    for name in given.keys() - inputs.keys():
        raise OptionError(f"has no input {name!r}; its inputs are {', '.join(map(repr, inputs))}")
    # A size that one input has given to a name is the best guess for another.
    named: dict[str, int] = {}
    for name, value in sorted(inputs.items(), key=lambda entry: entry[0] not in given):
        declared = declared_shape(value)
        if name in given:
            shape = given[name]
            if not isinstance(shape, Iterable) or not all(
                isinstance(size, Integral) and 0 <= int(size) < 2**31 for size in shape
            ):
                raise OptionError(f"the shape of {name!r} must be whole numbers, not {shape!r}")
            if not fits(shape, declared):
                raise OptionError(
                    f"input {name!r} has the shape {declared}, which {list(shape)} does not fit"
                )
            shapes[name] = tuple(map(int, shape))
        elif guess is not None:
            pairs = zip(declared or repeat(None), guess(value), strict=False)
            shapes[name] = tuple(
                size if isinstance(size, int) else named.get(size or "", guessed)
                for size, guessed in pairs
            )
        else:
            raise OptionError(f"input {name!r} has no shape")
        named = {
            size: own
            for size, own in zip(declared or (), shapes[name], strict=False)
            if isinstance(size, str) and size != "?"
        } | named
    return {name: shapes[name] for name in inputs}


def tolerate_refusals(graph: ir.Graph) -> None:
    """From now on, `evaluate_graph` takes a node whose shapes convopt refuses for a foreign one."""
    graph.meta[_TOLERATES_REFUSALS] = True


def evaluate_graph(
    graph: ir.Graph, input_shapes: Mapping[str, Shape], samples: Samples | None = None
) -> Evaluation:
    facts = constant_facts(graph)
    for value in graph.inputs:
        if value.name in input_shapes and value.dtype is not None:
            shape = input_shapes[name_of(value)]
            facts[name_of(value)] = Fact(shape, value.dtype.numpy(), None, is_static(value))
    return evaluate(graph, facts, samples, graph.meta.get(_TOLERATES_REFUSALS, False))


def constant_facts(graph: ir.Graph) -> dict[str, Fact]:
    arrays = {name: constant_of(value) for name, value in graph.initializers.items()}
    return {
        name: Fact(array.shape, array.dtype, array, True)
        for name, array in arrays.items()
        if array is not None
    }


def evaluate(
    nodes: Iterable[ir.Node],
    known: Mapping[str, Fact],
    samples: Samples | None = None,
    is_tolerant: bool = False,
    trial: Callable[[ir.Node, Evaluation], Samples] | None = None,
) -> Evaluation:
    """`trial` is asked about each node whose shapes neither inference nor `samples` give."""
    evaluation = Evaluation(dict(known))
    facts = evaluation.facts
    for node in nodes:
        if handover := _evaluate_node(node, evaluation, is_tolerant):
            evaluation.foreign[node] = handover
            _infer_with_onnx(node, evaluation)
            names, found = {value.name for value in node.outputs if value.name}, samples or {}
            if trial and any(name not in facts and name not in found for name in names):
                found = trial(node, evaluation)
            for name in names & found.keys():
                facts[name] = Fact(found[name][1], np.dtype(found[name][0]))
    return evaluation


def evaluate_further(
    graph: ir.Graph,
    earlier: Evaluation,
    samples: Samples,
    trial: Callable[[ir.Node, Evaluation], Samples],
) -> Evaluation:
    """With a trial's help. Only the foreign nodes, and what follows from them, can change."""
    nodes, facts, stale = [], dict(earlier.facts), set[ir.Value]()
    for node in graph:
        is_untrimmed = any(value.name in earlier.untrimmed for value in node.outputs)
        if node in earlier.foreign or is_untrimmed or not stale.isdisjoint(node.inputs):
            nodes.append(node)
            stale.update(node.outputs)
    for value in stale:
        facts.pop(name_of(value), None)
    return evaluate(nodes, facts, samples, graph.meta.get(_TOLERATES_REFUSALS, False), trial)


def _evaluate_node(node: ir.Node, evaluation: Evaluation, is_tolerant: bool) -> Handover | None:
    """Add the facts of its outputs, or say why convopt cannot."""
    if refusal := _opset_refusal(node):
        return Handover(Cause.UNSUPPORTED, refusal)
    if (handover := decision_of(node).handover) and handover.cause is Cause.NO_OPERATOR:
        return handover  # An earlier release decided the layers after it without its values.
    if evaluation.untrimmed and any(
        value.name in evaluation.untrimmed for value in values_read(node)
    ):
        return Handover(Cause.UNKNOWN_SHAPE, "the length of its input depends on the data")
    facts, operation = evaluation.facts, operation_of(node)
    try:
        operation.operator  # noqa: B018 - a missing operator is the more useful reason
        if any(value is not None and value.name not in facts for value in node.inputs):
            return Handover(Cause.UNKNOWN_SHAPE, "the shape of its input is not known ahead")
        results = operation.evaluate([facts.get(name_of(value)) for value in node.inputs])
    except Unsupported as error:
        is_listed = operation.op_type in OPERATORS
        return Handover(Cause.UNSUPPORTED if is_listed else Cause.NO_OPERATOR, str(error))
    except ShapeError as error:
        if not is_tolerant:
            raise ShapeError(f"node {node.name!r} ({node.op_type}): {error}") from error
        evaluation.refused.append(node)
        return Handover(Cause.UNSUPPORTED, str(error))
    facts.update(zip(map(name_of, node.outputs), results, strict=True))
    facts.pop("", None)
    if operation.operator.trim:
        evaluation.untrimmed.update(map(name_of, node.outputs))
    return None


def _opset_refusal(node: ir.Node) -> str | None:
    """A compiled file's decision to run the node in convopt stands, whatever its opset."""
    assert node.graph is not None
    if refusal := opset_refusal(node.graph.opset_imports, node.domain):
        decision = decision_of(node)
        if decision.engine == CONVOPT or decision.prologue_of or decision.epilogue_of:
            return None
    return refusal


def _infer_with_onnx(node: ir.Node, evaluation: Evaluation) -> None:
    """Good enough to cost with, but never `fixed`: a run goes by the arrays that really arrive."""
    assert node.graph is not None
    types, values = {}, {}
    for value in values_read(node):
        name, fact = name_of(value), evaluation.facts.get(name_of(value))
        if fact is not None:
            shape = (None, *fact.shape[1:]) if name in evaluation.untrimmed else fact.shape
            types[name] = onnx.helper.make_tensor_type_proto(
                ir.DataType.from_numpy(fact.dtype), shape
            )
            if fact.value is not None and fact.value.size <= SMALL:
                values[name] = onnx.numpy_helper.from_array(np.asarray(fact.value), name)
        elif name in evaluation.types or value.type is not None:
            types[name] = evaluation.types.get(name) or declared_type(value)
        else:
            return
    opsets = [onnx.helper.make_opsetid(*entry) for entry in node.graph.opset_imports.items()]
    try:
        schema = onnx.defs.get_schema(
            node.op_type, node.graph.opset_imports.get(node.domain, 0), node.domain
        )
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, values, opset_imports=opsets
        )
    except (
        onnx.defs.SchemaError,
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        ValueError,
    ):
        return
    for name, proto in inferred.items():
        tensor = proto.tensor_type
        if tensor.elem_type or proto.WhichOneof("value") not in (None, "tensor_type"):
            evaluation.types[name] = proto
        if (
            tensor.elem_type
            and tensor.HasField("shape")
            and all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in tensor.shape.dim)
        ):
            evaluation.facts[name] = Fact(
                tuple(dim.dim_value for dim in tensor.shape.dim),
                ir.DataType(tensor.elem_type).numpy(),
            )

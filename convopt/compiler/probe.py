"""Sample shapes for tensors whose size depends on the data, from a trial run in onnxruntime.

They serve only to cost and decide the layers that follow. A session plans with the real shapes.
The trial goes a node at a time, so that it holds one node's weights and only the tensors that are
still to be read.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir

from convopt.arithmetic.primitives import Array
from convopt.errors import ConvoptError
from convopt.executors.handover import HandedOverPart, OnnxRuntime
from convopt.graph.decisions import CONVOPT, Cause, Handover
from convopt.graph.nodes import is_standard, name_of, seed_random_nodes, values_read
from convopt.graph.parts import Part
from convopt.graph.protos import to_proto
from convopt.graph.shapes import Evaluation, Samples
from convopt.operators import Shape
from convopt.operators.operation import is_plain

_FEWEST_THREADED_BYTES = 1 << 20  # of a node's inputs; starting threads takes a millisecond


def worth_probing(graph: ir.Graph, evaluation: Evaluation) -> list[str]:
    """The tensors of unknown shape, if any convolution is among what they leave to onnxruntime."""
    unknown = [
        value
        for node in evaluation.foreign
        for value in node.outputs
        if value.name and value.name not in evaluation.facts
    ]
    feeds_a_layer = any(
        is_standard(node, "Conv", "ConvTranspose") and node.graph is graph
        for value in unknown
        for node in value.consumers()
    )
    return list(map(name_of, unknown)) if feeds_a_layer else []


def probe(
    model: ir.Model, evaluation: Evaluation, input_shapes: Mapping[str, Shape], names: list[str]
) -> tuple[Samples, dict[str, str]]:
    """Samples of these tensors, and for each that the trial did not reach, the cause."""
    parts = list(_parts(_nodes_to_run(names, model.graph, evaluation), evaluation))
    try:
        feeds = dict(_guessed_feeds(model.graph, input_shapes))
    except MemoryError:
        return {}, dict.fromkeys(names, "its inputs do not fit in memory")
    with _seeded(model.graph):
        samples, failures = _try(model, parts, evaluation, feeds)
    return (
        {name: samples[name] for name in names if name in samples},
        {name: failures[name] for name in names if name in failures},
    )


def announce_failures(evaluation: Evaluation, failures: Mapping[str, str]) -> None:
    """Add the cause to the reason of each node that a failed trial leaves to onnxruntime."""
    for node, reason in evaluation.foreign.items():
        unknown = (name for name in map(name_of, node.inputs) if name not in evaluation.facts)
        cause = next((failures[name] for name in unknown if name in failures), None)
        if cause and reason.cause is Cause.UNKNOWN_SHAPE:
            detail = f"{reason}, and a trial run to find shapes failed: {cause}"
            evaluation.foreign[node] = Handover(reason.cause, detail)


def runs_in_onnxruntime(model: ir.Model, input_shapes: Mapping[str, Shape]) -> bool:
    """The model is tried whole, since onnxruntime checks some things only as it loads one."""
    try:
        session = OnnxRuntime(to_proto(model), optimise=False, spin=False, arena=False)
        session.run(None, dict(_guessed_feeds(model.graph, input_shapes)))
    except (ConvoptError, MemoryError):
        return False
    return True


def _try(
    model: ir.Model, parts: Sequence[Part], evaluation: Evaluation, values: dict[str, Any]
) -> tuple[Samples, dict[str, str]]:
    """`values` starts as the feed, and holds each tensor until its last reader has run."""
    last_readers = {name: part for part in parts for name in part.inputs}
    samples, failures = {}, dict[str, str]()
    for part in parts:
        cause = next((failures[name] for name in part.inputs if name in failures), None)
        try:
            if cause is None:
                values |= _run(model, part, evaluation, values)
        except (ConvoptError, MemoryError) as error:
            cause = f"at node {part.nodes[-1].name!r}, {str(error) or 'memory ran out'}"
        for name in part.outputs:
            if cause is not None:
                failures[name] = cause
            elif isinstance(values[name], np.ndarray) and is_plain(values[name].dtype):
                samples[name] = (values[name].dtype.name, values[name].shape)
        for name in (*part.inputs, *part.outputs):
            if last_readers.get(name, part) is part:
                values.pop(name, None)
    return samples, failures


def _run(
    model: ir.Model, part: Part, evaluation: Evaluation, values: Mapping[str, Any]
) -> dict[str, Any]:
    arrays = [values.get(name, _known(name, evaluation)) for name in part.inputs]
    is_small = sum(getattr(array, "nbytes", 0) for array in arrays) < _FEWEST_THREADED_BYTES
    trial = HandedOverPart(model, part, evaluation, 1 if is_small else None, arena=False)
    return dict(zip(part.outputs, trial.run(arrays), strict=True))


def _known(name: str, evaluation: Evaluation) -> Array | None:
    fact = evaluation.facts.get(name)
    return fact.value if fact and is_plain(fact.dtype) else None


@contextmanager
def _seeded(graph: ir.Graph) -> Iterator[None]:
    """So that a model is always costed at the same shapes."""
    unseeded = [node for node in graph.all_nodes() if "seed" not in node.attributes]
    seed_random_nodes(graph)
    yield
    for node in unseeded:
        node.attributes.pop("seed", None)


def _guessed_feeds(graph: ir.Graph, shapes: Mapping[str, Shape]) -> Iterator[tuple[str, Array]]:
    """Noise for maps, and otherwise ones, which suit ids and lengths too."""
    random = np.random.default_rng(0)
    for value in graph.inputs:
        if value.name in shapes and value.dtype is not None and not value.is_initializer():
            shape, dtype = shapes[name_of(value)], value.dtype.numpy()
            is_map = dtype.kind == "f" and len(shape) > 1
            yield name_of(value), (random.random(shape) if is_map else np.ones(shape)).astype(dtype)


def _nodes_to_run(names: Collection[str], graph: ir.Graph, evaluation: Evaluation) -> list[ir.Node]:
    needed, nodes = set(names), []
    for node in reversed(graph):
        if any(
            name in needed and _known(name, evaluation) is None
            for name in map(name_of, node.outputs)
        ):
            nodes.append(node)
            needed.update(map(name_of, values_read(node)))
    return nodes[::-1]


def _parts(nodes: Sequence[ir.Node], evaluation: Evaluation) -> Iterator[Part]:
    """One node each, except that a tensor which NumPy cannot hold stays inside its part."""
    places = {node: place for place, node in enumerate(nodes)}
    last_read = {value: places[node] for node in nodes for value in values_read(node)}
    first = last = 0
    for place, node in enumerate(nodes):
        inner = [value for value in node.outputs if not _can_leave(value, evaluation)]
        last = max(last, place, *(last_read.get(value, place) for value in inner))
        if place == last:
            run, first = tuple(nodes[first : last + 1]), last + 1
            made = [value for each in run for value in each.outputs if value.name]
            read = (value for each in run for value in values_read(each))
            inputs = {name_of(v): None for v in read if v not in made and not v.is_initializer()}
            if outputs := [name_of(value) for value in made if _can_leave(value, evaluation)]:
                # convopt's own parts are run without optimisations, which a trial has no use for.
                yield Part(CONVOPT, run, tuple(inputs), tuple(outputs))


def _can_leave(value: ir.Value, evaluation: Evaluation) -> bool:
    if fact := evaluation.facts.get(name_of(value)):
        dtype = fact.dtype
    elif (kind := evaluation.types.get(name_of(value))) and kind.tensor_type.elem_type:
        dtype = ir.DataType(kind.tensor_type.elem_type).numpy()
    else:
        return True
    return dtype.kind == "O" or is_plain(dtype)

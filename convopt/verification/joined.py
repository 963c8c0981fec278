"""The parts of an output that a Concat joined, such as a detector's boxes and its scores."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from convopt.arithmetic.primitives import Array
from convopt.errors import ShapeError
from convopt.graph.nodes import REARRANGING, is_standard, name_of, operation_of
from convopt.operators import Fact, Unsupported

_DEEPEST = 32  # Concats and rearrangements, one after another


def joined_parts(value: ir.Value) -> list[ir.Value]:
    """The tensors whose values this one holds unchanged; only itself if it joins none."""
    parts, layer = [], [value]
    for _ in range(_DEEPEST):
        parts += [each for each in layer if not _sources(each)]
        layer = list(dict.fromkeys(source for each in layer for source in _sources(each)))
    parts = list(dict.fromkeys(parts + layer))
    return parts if len(parts) > 1 else [value]


def part_masks(value: ir.Value, forms: Mapping[str, Fact]) -> Iterator[tuple[ir.Value, Array]]:
    """Each part of a joined tensor, with where it lies. `forms` give the shapes of this run."""
    if len(parts := joined_parts(value)) > 1:
        try:
            labels = _labels(value, parts, forms)
        except (KeyError, ShapeError, Unsupported, ValueError):  # Some shape is not known.
            return
        yield from ((part, labels == index) for index, part in enumerate(parts))


def _labels(value: ir.Value, parts: list[ir.Value], forms: Mapping[str, Fact]) -> Array:
    """For each element of `value`, the index of the part that it came from."""
    shape, node = forms[name_of(value)].shape, value.producer()
    if node is None or value in parts:
        return np.full(shape, parts.index(value), np.min_scalar_type(len(parts)))
    sources = [_labels(source, parts, forms) for source in _sources(value)]
    if is_standard(node, "Concat", "Transpose"):
        return operation_of(node).run(sources)[0]
    return sources[0].reshape(shape)


def _sources(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    if node is None or not is_standard(node, "Concat", *REARRANGING):
        return []
    return list(filter(None, node.inputs if node.op_type == "Concat" else node.inputs[:1]))

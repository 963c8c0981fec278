"""Einsum, as views, sums and matrix products. Its operands are contracted from left to right."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from convopt.arithmetic.elementwise import multiply, unchanged
from convopt.arithmetic.primitives import Array
from convopt.operators.array_loops import ArrayLoops
from convopt.operators.matrices import MatrixProduct
from convopt.operators.operation import Unsupported, composite, phantom
from convopt.operators.views import reshaped, row_major

# A letter's label is its character code. The axes of an ellipsis count back from -1.
Labels = Sequence[int]
_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Tensor(NamedTuple):
    """An array with a distinct label for each axis. Axes of size one are dropped, to broadcast."""

    data: Array
    labels: Labels

    def arranged(self, labels: Labels) -> Array:
        """A view with its axes in this order. A label that it lacks gets an axis of size one."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        absent = [axis for axis, label in enumerate(labels) if label not in self.labels]
        return np.expand_dims(self.data.transpose(order), absent)


def _labels(term: str, rank: int | None, broadcast: int = 0) -> Labels:
    if not (match := _TERM.fullmatch(term)):
        raise ValueError(f"cannot read {term!r} in its equation")
    before, dots, after = match.groups()
    hidden = (broadcast if rank is None else rank - len(before + after)) if dots else 0
    labels = [*map(ord, before), *range(-hidden, 0), *map(ord, after)]
    if rank not in (None, len(labels)):
        raise ValueError(f"{term!r} does not fit {rank} axes")
    return labels


def _parse(equation: str, inputs: Sequence[Array]) -> tuple[list[Labels], Labels, dict[int, int]]:
    """The labels of each input and of the result, and each label's size."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_labels(term, x.ndim) for term, x in zip(left.split(","), inputs, strict=True)]
    sizes: dict[int, int] = {}
    for term, x in zip(terms, inputs, strict=True):
        own = dict(zip(term, x.shape, strict=True))
        if tuple(own[label] for label in term) != x.shape:
            raise ValueError(f"a diagonal of {x.shape} has axes of different sizes")
        for label, size in own.items():
            (sizes[label],) = np.broadcast_shapes(size, sizes.get(label, 1))
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        return terms, [each for each in sorted(counts) if each < 0 or counts[each] == 1], sizes
    result = _labels(right, None, -min([0, *counts]))
    if len({*result} & {*counts}) < len(result):
        raise ValueError(f"its result {right!r} has a label that is new or repeated")
    return terms, result, sizes


def _rule(*inputs: Array, equation: str) -> Array:
    if len({x.dtype for x in inputs}) > 1 or inputs[0].dtype == bool:
        raise Unsupported("convopt's Einsum takes only numbers of one type")
    _, result, sizes = _parse(equation, inputs)
    return phantom([sizes[label] for label in result], inputs[0].dtype)


@composite("Einsum", _rule, since=12)
def einsum(loops: ArrayLoops, out: Array, *inputs: Array, equation: str) -> None:
    terms, labels, sizes = _parse(equation, inputs)
    if not all(sizes.values()):
        loops.copy(out, 0.0)
        return
    result, (x, *others) = _tensor(out, labels), map(_tensor, inputs, terms)
    while others:
        y = others.pop(0)
        kept = {label for each in (result, *others) for label in each.labels}
        x, y = _summed(loops, x, {*kept, *y.labels}), _summed(loops, y, {*kept, *x.labels})
        x = _contracted(loops, x, y, kept, sizes, None if others else result)
    loops.copy(result.data, _summed(loops, x, result.labels).arranged(result.labels))


def _tensor(x: Array, labels: Labels) -> _Tensor:
    labels = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
    distinct = list(dict.fromkeys(labels))
    if len(distinct) == len(labels):
        return _Tensor(x.squeeze(), labels)
    diagonal = np.einsum(x.squeeze(), [*map(distinct.index, labels)], range(len(distinct)))
    return _Tensor(diagonal, distinct)


def _summed(loops: ArrayLoops, x: _Tensor, kept: Collection[int]) -> _Tensor:
    axes = tuple(axis for axis, label in enumerate(x.labels) if label not in kept)
    if not axes:
        return x
    if x.data.dtype.kind == "f":
        wide = loops.wide_sum(x.data, axes)
        loops.convert(total := row_major(loops, wide.shape, x.data.dtype), unchanged, wide)
    else:
        total = loops.reduce("sum", x.data, axes)
    return _Tensor(total.squeeze(axes), [label for label in x.labels if label in kept])


def _contracted(
    loops: ArrayLoops,
    x: _Tensor,
    y: _Tensor,
    kept: Collection[int],
    sizes: dict[int, int],
    result: _Tensor | None,
) -> _Tensor:
    """Contract `x` with `y`, writing straight to `result` if that is given and its axes allow."""
    order = result.labels if result else list(dict.fromkeys([*x.labels, *y.labels]))
    if order and order[-1] not in y.labels:  # Vectors run along `y`, so it gets the last axis.
        x, y = y, x
    depth = [label for label in x.labels if label not in kept]
    batch, rows, columns = (
        [each for each in order if each in kept and (each in x.labels, each in y.labels) == sides]
        for sides in ((True, True), (True, False), (False, True))
    )
    labels = [*batch, *rows, *columns]

    def shape(*groups: Labels) -> tuple[int, ...]:
        return *(sizes[label] for label in batch), *(
            prod(sizes[label] for label in group) for group in groups
        )

    is_direct = result and (not depth or list(result.labels) == labels)
    if not (result and is_direct):
        result = _Tensor(
            row_major(loops, tuple(map(sizes.__getitem__, labels)), x.data.dtype), labels
        )
    if not depth:
        loops.map(result.data, multiply, x.arranged(result.labels), y.arranged(result.labels))
        return result
    a = reshaped(loops, x.arranged([*batch, *rows, *depth]), shape(rows, depth))
    b = reshaped(loops, y.arranged([*batch, *depth, *columns]), shape(depth, columns))
    loops.run(MatrixProduct(), result.data.reshape(shape(rows, columns), copy=False), a, b)
    return result

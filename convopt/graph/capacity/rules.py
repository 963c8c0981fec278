"""For each operator, how it runs on tensors that are stored at their capacity.

A row is one index along the varying axis. The rows beyond a tensor's length may hold anything. So
a rule either shows that they affect only rows beyond the result's length, or first masks them with
a harmless value, such as zero for a sum.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from math import prod
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from convopt.arithmetic.elementwise import FORMULAS
from convopt.errors import ShapeError
from convopt.graph.capacity.editor import Editor
from convopt.graph.capacity.formulas import set_formulas
from convopt.graph.capacity.lengths import (
    Length,
    Size,
    exact_quotient,
    length_from_count,
    lower_bound,
    never_exceeds,
    upper_bound,
)
from convopt.graph.nodes import operation_of
from convopt.operators import Unsupported
from convopt.operators.array_loops import identity_of
from convopt.operators.reductions import reduced_axes
from convopt.operators.resampling import pad_widths
from convopt.operators.suppression import COUNTED_SUPPRESSION

Rule = Callable[[Editor, ir.Node], None]
AnyRule = TypeVar("AnyRule", bound=Rule)
RULES: dict[str, Rule] = {}
# These operators also accept a varying length in an input that sets their output's shape.
TAKES_VARYING_SIZES = ("ConstantOfShape", "Expand", "Pad", "Range", "Reshape", "Slice", "TopK")

_MIXES_ROWS = "it works along an axis whose length depends on the data"
_OUT_OF_BOUNDS = 1 << 62
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual")
_LOGIC = ("And", "Not", "Or", "Xor")
_REDUCTIONS = {"ReduceMax": "max", "ReduceMin": "min", "ReduceProd": "product", "ReduceSum": "sum"}


def _rule(*op_types: str) -> Callable[[AnyRule], AnyRule]:
    def register(rule: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def _list_argument(
    editor: Editor, node: ir.Node, name: str, index: int, default: Any = None
) -> Any:
    """Read a list that is the attribute `name` in early opsets, and input `index` in later ones."""
    if index < len(node.inputs) and node.inputs[index]:
        return editor.sizes(node.inputs[index]).ravel().tolist()
    given = operation_of(node).attributes.get(name)
    return default if given is None else np.ravel(given).tolist()


def _axis(editor: Editor, node: ir.Node, default: int = 0) -> int:
    return node.attributes.get_int("axis", default) % len(editor.shape(node.inputs[0]))


def _varies_along(editor: Editor, value: ir.Value | None, axes: Iterable[int]) -> bool:
    return any(isinstance(editor.shape(value)[axis], Length) for axis in axes)


def _at_capacity(shape: Sequence[Size]) -> Any:
    return np.array([*map(upper_bound, shape)], np.int64)


# Operators that treat each row by itself


@_rule(*FORMULAS, *_COMPARISONS, *_LOGIC, "Cast", "Identity", "Transpose", "Unsqueeze", "Where")
def _by_rows(editor: Editor, node: ir.Node, picks_rows: bool = False) -> None:
    """Keep the node, and find its outputs' varying axes by inferring shapes with one more row.

    With `picks_rows`, the node gathers along its first input's varying axis, so that axis does not
    reach the output.
    """
    varying = {
        index: editor.varying[value]
        for index, value in enumerate(node.inputs)
        if value in editor.varying and (index or not picks_rows)
    }
    if len(lengths := {each.length for each in varying.values()}) > 1:
        raise Unsupported("its inputs have lengths that depend on the data, and may differ")
    editor.evaluate(node)
    for length in lengths:
        facts: list[Any] = [value and editor.fact(value) for value in node.inputs]
        for index, (axis, _) in varying.items():
            shape = tuple(size + (each == axis) for each, size in enumerate(facts[index].shape))
            facts[index] = facts[index]._replace(shape=shape, value=None)
        try:
            results = operation_of(node).evaluate(facts)
        except ShapeError as error:
            raise Unsupported(
                "its inputs' shapes may not match, as a length depends on the data"
            ) from error
        for value, longer in zip(node.outputs, results, strict=True):
            if not value.name:
                continue
            if (stored := editor.fact(value).shape) == longer.shape:
                raise Unsupported(_MIXES_ROWS)
            pairs = zip(stored, longer.shape, strict=True)
            editor.set_shape(value, [size if size == other else length for size, other in pairs])


@_rule("Div", "Mod")
def _divide(editor: Editor, node: ir.Node) -> None:
    _by_rows(editor, node)
    if (
        editor.fact(divisor := node.inputs[1]).dtype.kind != "f"
    ):  # An unused row must not divide by 0.
        node.replace_input_with(1, editor.masked(divisor, 1, like=node.outputs[0]))


@_rule("ArgMax", "ArgMin", "LogSoftmax", "Softmax", "Split")
def _along_another_axis(editor: Editor, node: ir.Node) -> None:
    axes: Iterable[int] = [_axis(editor, node)]
    if "Softmax" in node.op_type:  # Before opset 13, it normalises over `axis` and all later axes.
        is_flat, rank = operation_of(node).opset < 13, len(editor.shape(node.inputs[0]))
        axes = range(_axis(editor, node, 1), rank) if is_flat else [_axis(editor, node, -1)]
    if _varies_along(editor, node.inputs[0], axes):
        raise Unsupported(_MIXES_ROWS)
    _by_rows(editor, node)


@_rule("DequantizeLinear", "QuantizeLinear")
def _quantise(editor: Editor, node: ir.Node) -> None:
    if any(x in editor.varying or prod(editor.fact(x).shape) > 1 for x in node.inputs[1:] if x):
        raise Unsupported("a length depends on the data, and it has more than one scale")
    _by_rows(editor, node)


@_rule("Squeeze")
def _squeeze(editor: Editor, node: ir.Node) -> None:
    axes = _list_argument(editor, node, "axes", 1)
    if not axes or _varies_along(editor, node.inputs[0], axes):
        raise Unsupported("the rank of its output depends on the data")
    _by_rows(editor, node)


@_rule("MatMul")
def _matrix_product(editor: Editor, node: ir.Node) -> None:
    if node.inputs[1] in editor.varying or _varies_along(editor, node.inputs[0], [-1]):
        raise Unsupported(_MIXES_ROWS)
    _by_rows(editor, node)


@_rule(*_REDUCTIONS, "ReduceL1", "ReduceL2", "ReduceMean", "ReduceSumSquare")
def _reduce(editor: Editor, node: ir.Node) -> None:
    x, settings = node.inputs[0], {**operation_of(node).attributes}
    settings["axes"] = _list_argument(editor, node, "axes", 1)
    if not _varies_along(editor, x, reduced_axes(len(editor.shape(x)), **settings)):
        _by_rows(editor, node)
    elif reduction := _REDUCTIONS.get(node.op_type):
        node.replace_input_with(0, editor.masked(x, identity_of(reduction, editor.fact(x).dtype)))
        editor.evaluate(node)
    else:
        raise Unsupported(_MIXES_ROWS)


@_rule("Gather", "GatherND")
def _gather(editor: Editor, node: ir.Node) -> None:
    x, given = node.inputs
    if node.attributes.get_int("batch_dims", 0):
        raise Unsupported("it has batch axes, and a length that depends on the data")
    if node.op_type == "Gather":
        extents = [editor.shape(x)[_axis(editor, node)]]
    elif _varies_along(editor, given, [-1]):
        raise Unsupported(_MIXES_ROWS)
    else:
        extents = editor.shape(x)[: editor.fact(given).shape[-1]]
    picks_rows, indices = any(isinstance(extent, Length) for extent in extents), given
    _by_rows(editor, node, picks_rows)
    if picks_rows:  # Negative indices and the bounds check use the length, not the capacity.
        ends = editor.vector(extents) if len(extents) > 1 else editor.scalar(extents[0])
        indices = editor.add("Cast", given, to=ir.DataType.INT64)
        from_end = editor.add("Add", indices, ends)
        indices = editor.add("Where", editor.add("Less", indices, 0), from_end, indices)
        are_within = editor.add("Less", indices, ends), editor.add("Less", -1, indices)
        indices = editor.add("Where", editor.add("And", *are_within), indices, _OUT_OF_BOUNDS)
    node.replace_input_with(1, editor.masked(indices, 0, like=given))
    editor.evaluate(node)


# Operators that create or measure varying lengths


@_rule("NonZero")
def _non_zero(editor: Editor, node: ir.Node) -> None:
    if not (shape := editor.fact(x := node.inputs[0]).shape):
        raise Unsupported("its input is a scalar")
    flags = editor.masked(editor.add("Cast", x, to=ir.DataType.BOOL), False, like=x)
    indices, length = editor.true_indices(editor.add("Reshape", flags, [-1]))
    coordinates = editor.add("Reshape", indices, [1, -1])
    if len(shape) > 1:
        strides = [[prod(shape[axis + 1 :])] for axis in range(len(shape))]
        coordinates = editor.add("Mod", editor.add("Div", coordinates, strides), np.c_[[*shape]])
    editor.replace(node, coordinates, [len(shape), length])


@_rule("NonMaxSuppression")
def _suppress(editor: Editor, node: ir.Node) -> None:
    boxes, scores = map(editor.shape, node.inputs[:2])
    others = *boxes[::2], *scores[:2]
    if boxes[1:2] != scores[2:] or any(isinstance(size, Length) for size in others):
        raise Unsupported("its boxes and its scores have lengths that may differ")
    inputs = editor.scalar(boxes[1]), *node.inputs
    count_and_rows = editor.add(COUNTED_SUPPRESSION, *inputs, **operation_of(node).attributes)
    capacity = editor.fact(count_and_rows).shape[0] - 1
    count = editor.add("Gather", editor.add("Reshape", count_and_rows, [-1]), 0)
    editor.replace(
        node, editor.rows(count_and_rows, 1, 1 + capacity), [length_from_count(count, capacity), 3]
    )


@_rule("Shape", "Size")
def _shape(editor: Editor, node: ir.Node) -> None:
    shape, attributes = editor.shape(node.inputs[0]), operation_of(node).attributes
    if node.op_type == "Size":
        sizes = [_elements(shape)]
        editor.replace(node, editor.scalar(*sizes))
    else:
        sizes = shape[attributes.get("start") : attributes.get("end")]
        editor.replace(node, editor.vector(sizes))
    set_formulas(editor, node.outputs[0], np.array(sizes, object))


@_rule("Concat")
def _concat(editor: Editor, node: ir.Node) -> None:
    axis, shapes = _axis(editor, node), [*map(editor.shape, node.inputs)]
    lengths = [shape.pop(axis) for shape in shapes]
    if not any(isinstance(length, Length) for length in lengths):
        _by_rows(editor, node)
        return
    # The parts are joined as they are stored, and the gaps between them are then closed.
    total, joined = sum(lengths), editor.add("Concat", *node.inputs, axis=axis)
    indices, _ = editor.true_indices(
        editor.add("Concat", *map(editor.length_mask, lengths), axis=0)
    )
    closed = editor.add("Gather", joined, editor.rows(indices, 0, upper_bound(total)), axis=axis)
    if any(shape != shapes[0] for shape in shapes):
        raise Unsupported("its inputs' shapes may not match, as a length depends on the data")
    editor.replace(node, closed, [*shapes[0][:axis], total, *shapes[0][axis:]])


# Operators whose output shapes are given by varying lengths


def _elements(shape: Iterable[Any]) -> Size:
    elements: Size = prod(shape)
    return elements


def _outer_size(shape: Sequence[Size]) -> Size:
    """Return the product of the axes before the varying one.

    Memory holds that many runs of valid elements, each followed by unused ones. A reshape is right
    only if it keeps those runs.
    """
    axes = (axis for axis, size in enumerate(shape) if isinstance(size, Length))
    return _elements(shape[: next(axes, 0)])


@_rule("Flatten", "Reshape")
def _reshape(editor: Editor, node: ir.Node) -> None:
    before = editor.shape(x := node.inputs[0])
    if node.op_type == "Flatten":
        axis = node.attributes.get_int("axis", 1)
        shape = [_elements(before[:axis]), _elements(before[axis:])]
    else:
        copies = not node.attributes.get_int("allowzero", 0)
        given = enumerate(_list_argument(editor, node, "shape", 1))
        shape = [before[axis] if size == 0 and copies else size for axis, size in given]
    if -1 in shape:
        rest = _elements(size for size in shape if size != -1)
        shape[shape.index(-1)] = exact_quotient(_elements(before), rest)
    if (_elements(shape), _outer_size(shape)) != (_elements(before), _outer_size(before)):
        raise Unsupported("it moves rows across an axis whose length depends on the data")
    editor.replace(node, editor.add("Reshape", x, _at_capacity(shape), allowzero=1), shape)


@_rule("Expand")
def _expand(editor: Editor, node: ir.Node) -> None:
    given = editor.shape(node.inputs[0]), _list_argument(editor, node, "shape", 1)
    shape: list[Size] = []
    for own, wanted in zip_longest(*map(reversed, given), fillvalue=1):
        if len({own, wanted} - {1}) > 1:
            raise Unsupported("its inputs' shapes may not match, as a length depends on the data")
        shape.insert(0, wanted if own == 1 else own)
    editor.replace(node, editor.add("Expand", node.inputs[0], _at_capacity(shape)), shape)


@_rule("ConstantOfShape")
def _constant_of_shape(editor: Editor, node: ir.Node) -> None:
    shape = _list_argument(editor, node, "shape", 0)
    value = operation_of(node).attributes.get("value", np.float32(0)).reshape(())
    editor.replace(node, editor.add("Expand", value, _at_capacity(shape)), shape)


@_rule("Range")
def _range(editor: Editor, node: ir.Node) -> None:
    start, limit, step = (editor.sizes(value).item() for value in node.inputs)
    if isinstance(start, Length) or step != 1:
        raise Unsupported("its start depends on the data, or its step is not 1")
    values = editor.constant(np.arange(start, upper_bound(limit)))
    editor.replace(node, values, [limit - start])


@_rule("Slice")
def _slice(editor: Editor, node: ir.Node) -> None:
    starts, ends = (
        _list_argument(editor, node, "starts", 1),
        _list_argument(editor, node, "ends", 2),
    )
    axes = _list_argument(editor, node, "axes", 3, [*range(len(starts))])
    steps = _list_argument(editor, node, "steps", 4, [1] * len(starts))
    shape = editor.shape(node.inputs[0])
    lengths: dict[int, Size] = {axis: x for axis, x in enumerate(shape) if isinstance(x, Length)}
    for index, (axis, start, end, step) in enumerate(zip(axes, starts, ends, steps, strict=True)):
        if any(isinstance(each, Length) for each in (shape[axis], start, end, step)):
            if (start, step) != (0, 1) or lower_bound(end) < 0:
                raise Unsupported(
                    "along a varying axis, it must take the first rows, with a step of 1"
                )
            lengths[axis % len(shape)] = length = editor.minimum(shape[axis], end)
            ends[index] = upper_bound(length)
    result = editor.add("Slice", node.inputs[0], *map(_at_capacity, (starts, ends, axes, steps)))
    stored = enumerate(editor.fact(result).shape)
    editor.replace(node, result, [lengths.get(axis, size) for axis, size in stored])


@_rule("Pad")
def _pad(editor: Editor, node: ir.Node) -> None:
    x, _, value = (*node.inputs, None, None)[:3]
    attributes, before = operation_of(node).attributes, editor.shape(x)
    pads, axes = _list_argument(editor, node, "pads", 1), _list_argument(editor, node, "axes", 3)
    firsts, lasts = zip(*pad_widths(len(before), pads, axes), strict=True)
    if attributes.get("mode", "constant") != "constant" or any(
        isinstance(first, Length) or first < 0 for first in firsts
    ):
        raise Unsupported(
            "a varying length needs constant mode, and leading pads that are fixed and 0 or more"
        )
    shape = [*map(sum, zip(before, firsts, lasts, strict=True))]
    filler = value or np.array(attributes.get("value", 0), editor.fact(x).dtype)
    pads = np.r_[firsts, _at_capacity(shape) - _at_capacity(before) - firsts]
    editor.replace(node, editor.add("Pad", editor.masked(x, filler), pads, filler), shape)


@_rule("TopK")
def _top(editor: Editor, node: ir.Node) -> None:
    """Unused rows get the lowest value. Ties go to the lower index, so valid rows win."""
    shape, axis = editor.shape(x := node.inputs[0]), _axis(editor, node, -1)
    (count,) = _list_argument(editor, node, "k", 1)
    if not never_exceeds(count, shape[axis]):
        raise Unsupported("its k may exceed the length of its input")
    if isinstance(shape[axis], Length):
        if not node.attributes.get_int("largest", 1):
            raise Unsupported(_MIXES_ROWS)
        node.replace_input_with(0, editor.masked(x, identity_of("max", editor.fact(x).dtype)))
    if isinstance(count, Length):
        node.replace_input_with(1, editor.constant([upper_bound(count)]))
    editor.evaluate(node)
    shape[axis] = count
    for value in node.outputs:
        if value.name:
            editor.set_shape(value, shape)

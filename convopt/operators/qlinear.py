"""The operators of onnxruntime's QOperator form. Each is a float operator between 8-bit tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from convopt.arithmetic import elementwise
from convopt.arithmetic.primitives import Array, Lanes, Math
from convopt.operators import movement, pointwise, windowed  # noqa: F401 - they list the float ones
from convopt.operators.array_loops import ArrayLoops
from convopt.operators.operation import Operation, Unsupported, composite, operator, phantom
from convopt.operators.quantised import BYTES, dequantize, quantize

QLINEAR_CONCAT = "com.microsoft.QLinearConcat"
FLOAT_TYPES = {
    f"com.microsoft.QLinear{op_type}": op_type
    for op_type in ("Add", "Mul", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")
}
_OPSET = 17


def triples(inputs: Sequence[Any]) -> list[tuple[Any, Any, Any]]:
    """Each input with its scale and zero point; and last the output's, whose tensor is None."""
    lacks_last_zero = len(inputs) % 3 == 1
    padded: list[Any] = [*inputs, None] if lacks_last_zero else [*inputs]
    *given, scale, zero = padded
    return [*zip(given[::3], given[1::3], given[2::3], strict=True), (None, scale, zero)]


def float_operation(op_type: str, channels_last: int = 0, **attributes: Any) -> Operation:
    if channels_last:
        raise Unsupported("convopt takes it only with channels first")
    if FLOAT_TYPES[op_type] == "AveragePool":
        # Unlike the float operator, onnxruntime's counts what ceil_mode adds as padding.
        attributes["pads_overhang"] = True
    return Operation(FLOAT_TYPES[op_type], _OPSET, attributes)


def _result(operation: Operation, inputs: Sequence[Array | None]) -> Array:
    if len(inputs) < 4 or not len(inputs) % 3:
        raise Unsupported("its inputs are not tensors, each with a scale and a zero point")
    arrays = [x for x, _, _ in triples(inputs)[:-1]]
    if any(x is None or x.dtype not in BYTES for x in arrays):
        raise Unsupported("convopt takes it only on 8-bit tensors")
    for x, scale, zero in triples(inputs):
        dtype = (arrays[0] if x is None else x).dtype
        if scale is None or scale.size != 1 or scale.dtype != np.float32:
            raise Unsupported("convopt takes it only with one float32 scale for each tensor")
        if zero is not None and (zero.size, zero.dtype) != (1, dtype):
            raise ValueError(f"a zero point must be one {dtype}")
    rule = operation.operator.rule or operation.operator.function
    floats = (phantom(x.shape, np.float32) for x in arrays)
    return phantom(rule(*floats, **operation.attributes).shape, arrays[0].dtype)


def _register(op_type: str) -> None:
    inner = float_operation(op_type).operator

    def rule(*inputs: Array | None, **attributes: Any) -> Array:
        return _result(float_operation(op_type, **attributes), inputs)

    def form(loops: ArrayLoops, out: Array, *inputs: Any, **attributes: Any) -> None:
        *tensors, (_, y_scale, y_zero) = triples(inputs)
        shapes = [out.shape, *(x.shape for x, _, _ in tensors)]
        result, *floats = (loops.temporary(phantom((), np.float32), shape) for shape in shapes)
        for values, triple in zip(floats, tensors, strict=True):
            dequantize(loops, values, *triple)
        inner.function(loops, result, *floats, **attributes)
        quantize(loops, out, result, y_scale, y_zero)

    attributes = (*inner.keywords, "channels_last")
    if inner.has_function:
        composite(op_type, rule, any_layout=True, attributes=attributes)(form)
    else:
        operator(op_type, constants=(1, 2, 3, 4), has_function=False, attributes=attributes)(rule)


for _op_type in FLOAT_TYPES:
    _register(_op_type)


def _concat_rule(y_scale: Array, y_zero: Array, *inputs: Array, axis: int) -> Array:
    return _result(Operation("Concat", _OPSET, {"axis": axis}), [*inputs, y_scale, y_zero])


def _rescale(math: Math, x: Lanes, scale: Lanes, zero: Lanes, *output: Lanes) -> Lanes:
    return elementwise.quantize(math, elementwise.dequantize(math, x, scale, zero), *output)


@composite(QLINEAR_CONCAT, _concat_rule, any_layout=True, constants=(0, 1))
def concat(
    loops: ArrayLoops, out: Array, y_scale: Array, y_zero: Array, *inputs: Array, axis: int
) -> None:
    limits, axis = np.iinfo(out.dtype), axis % out.ndim
    places = np.split(out, np.cumsum([x.shape[axis] for x in inputs[:-3:3]], dtype=int), axis)
    for place, x, scale, zero in zip(places, inputs[::3], inputs[1::3], inputs[2::3], strict=True):
        parameters = (array.reshape(()) for array in (scale, zero, y_scale, y_zero))
        loops.convert(place, _rescale, x, *parameters, float(limits.min), float(limits.max))

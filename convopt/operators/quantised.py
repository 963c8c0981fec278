"""Quantising and dequantising, and the shape rules of the integer convolutions."""

from typing import Any

import numpy as np

from convopt.arithmetic import elementwise
from convopt.arithmetic.primitives import Array
from convopt.operators.array_loops import ArrayLoops
from convopt.operators.operation import Unsupported, composite, operator, phantom
from convopt.operators.windowed import CONV_ATTRIBUTES, conv

BYTES = (np.dtype(np.uint8), np.dtype(np.int8))
_QUANTISED_TYPES = (*BYTES, np.dtype(np.uint16), np.dtype(np.int16))


def _along(axis: int, x: Array, parameter: Array) -> Array:
    if parameter.size == 1:
        return parameter.reshape(())
    if parameter.shape != (x.shape[axis],):
        raise ValueError(
            f"its scale or zero point {parameter.shape} does not fit axis {axis} of {x.shape}"
        )
    return parameter.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _check_parameters(
    x: Array | None = None,
    scale: Array | None = None,
    zero: Array | None = None,
    *extra: Array | None,
    axis: int = 1,
    block_size: int = 0,
    **options: int,
) -> Array:
    """Check the inputs and return `x`. Nodes in onnxruntime's domain had no schema check."""
    if x is None or scale is None or extra:
        raise Unsupported("its inputs are not a tensor, a scale and a zero point")
    if (
        scale.dtype != np.float32
        or block_size
        or options.get("output_dtype")
        or options.get("precision")
    ):
        raise Unsupported("convopt quantises only float32, by tensor or by axis")
    _along(axis, x, scale)
    if zero is not None:
        _along(axis, x, zero)
    return x


def _quantize_rule(*inputs: Array | None, **attributes: Any) -> Array:
    x, zero = _check_parameters(*inputs, **attributes), (*inputs, None)[2]
    if x.dtype != np.float32 or (zero is not None and zero.dtype not in _QUANTISED_TYPES):
        raise Unsupported("convopt quantises only float32, to integers of 8 or 16 bits")
    return phantom(x.shape, np.uint8 if zero is None else zero.dtype)


@composite("QuantizeLinear", _quantize_rule, any_layout=True)
def quantize(
    loops: ArrayLoops,
    out: Array,
    x: Array,
    scale: Array,
    zero: Array | None = None,
    axis: int = 1,
    saturate: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> None:
    limits, zero = np.iinfo(out.dtype), np.zeros((), out.dtype) if zero is None else zero
    parameters = (_along(axis, x, array) for array in (scale, zero))
    loops.convert(out, elementwise.quantize, x, *parameters, float(limits.min), float(limits.max))


def _dequantize_rule(*inputs: Array | None, **attributes: Any) -> Array:
    return phantom(_check_parameters(*inputs, **attributes).shape, np.float32)


@composite("DequantizeLinear", _dequantize_rule, any_layout=True)
def dequantize(
    loops: ArrayLoops,
    out: Array,
    x: Array,
    scale: Array,
    zero: Array | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> None:
    loops.convert(
        out,
        elementwise.dequantize,
        x,
        _along(axis, x, scale),
        0.0 if zero is None else _along(axis, x, zero),
    )


@operator("ConvInteger", constants=(1, 2, 3), has_function=False, attributes=CONV_ATTRIBUTES)
def conv_integer(
    x: Array,
    weights: Array,
    x_zero: Array | None = None,
    weight_zero: Array | None = None,
    **attributes: Any,
) -> Array:
    if x.dtype not in BYTES or weights.dtype not in BYTES:
        raise ValueError(f"needs 8-bit integers, not {x.dtype} and {weights.dtype}")
    if x_zero is not None and (x_zero.size != 1 or x_zero.dtype != x.dtype):
        raise ValueError(f"its input's zero point must be one {x.dtype}")
    if weight_zero is not None and (
        weight_zero.size not in (1, len(weights)) or weight_zero.dtype != weights.dtype
    ):
        raise ValueError(
            f"its weights' zero point must be one {weights.dtype}, or one for each output channel"
        )
    result = conv(phantom(x.shape, np.float32), phantom(weights.shape, np.float32), **attributes)
    return phantom(result.shape, np.int32)


@operator(
    "QLinearConv", constants=tuple(range(1, 9)), has_function=False, attributes=CONV_ATTRIBUTES
)
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    weights: Array,
    weight_scale: Array,
    weight_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    **attributes: Any,
) -> Array:
    sums = conv_integer(x, weights, x_zero, weight_zero, **attributes)
    if {x_scale.size, y_scale.size, y_zero.size} != {1} or weight_scale.size not in (
        1,
        len(weights),
    ):
        raise ValueError("only its weights may have a scale for each output channel")
    if y_zero.dtype not in BYTES or (
        bias is not None and (bias.shape != weights.shape[:1] or bias.dtype != np.int32)
    ):
        raise ValueError("its output must be 8-bit, and its bias one int32 for each output channel")
    return phantom(sums.shape, y_zero.dtype)


@operator("com.microsoft.QGemm", constants=tuple(range(1, 9)), has_function=False)
def qgemm(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    weights: Array,
    weight_scale: Array,
    weight_zero: Array,
    bias: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Array | None = None,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    columns = weights if transB else weights.T
    is_by_column = bias is None or bias.shape == columns.shape[:1]
    is_plain = alpha == 1 and not transA and x.ndim in (2, 3) and weights.ndim == 2
    if y_scale is None or y_zero is None or not (is_plain and is_by_column and x.size):
        raise Unsupported("convopt takes only a plain 8-bit product with a constant matrix")
    pixels = phantom((1, x.shape[-1], 1), x.dtype)
    kernels = columns[..., None], weight_scale, weight_zero
    qlinear_conv(pixels, x_scale, x_zero, *kernels, y_scale, y_zero, bias)
    return phantom((*x.shape[:-1], len(columns)), y_zero.dtype)


@operator("QLinearMatMul", constants=tuple(range(1, 8)), has_function=False)
def qlinear_matmul(*inputs: Any) -> Array:
    if (
        any(scale.dtype != np.float32 for scale in (inputs[1], inputs[4], inputs[6]))
        or inputs[1].size > 1
    ):
        raise Unsupported("convopt takes only float32 scales, and one for its first input")
    arguments: Any = *inputs[:6], None, *inputs[6:]
    return qgemm(*arguments)

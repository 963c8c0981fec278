"""A few of the reference's nodes computed in float64, to show which side is nearer the truth."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from convopt.algorithms.direct import Direct
from convopt.arithmetic.elementwise import FORMULAS
from convopt.arithmetic.primitives import Array, ArrayMath
from convopt.codegen.values import ceil_div
from convopt.errors import ShapeError
from convopt.graph.nodes import constant_of, name_of, operation_of
from convopt.kernels.kernel import Kernel, Parameters
from convopt.kernels.slab import Slab
from convopt.kernels.window import Span
from convopt.operators import Unsupported
from convopt.schedule.layout import Layout
from convopt.schedule.node_kernels import convolution_of, pool_of

_DEEPEST = 100
_STRIP_PIXELS = 4096


def in_float64(value: ir.Value, inputs: Mapping[str, Array]) -> Array | None:
    """None unless `value` follows from `inputs` and constants, by operators that convopt has."""
    known = {name: _widened(array) for name, array in inputs.items()}

    def compute(value: ir.Value, depth: int) -> Array:
        node, constant = value.producer(), constant_of(value)
        if constant is not None:
            return _widened(constant)
        if value.name not in known:
            if node is None or depth > _DEEPEST:
                raise Unsupported
            arrays = [compute(other, depth + 1) if other else None for other in node.inputs]
            known.update(
                zip(map(name_of, node.outputs), map(_widened, _run(node, arrays)), strict=True)
            )
        return known[name_of(value)]

    try:
        with np.errstate(all="ignore"):
            return compute(value, 0)
    except (ShapeError, Unsupported):
        return None


def _widened(array: Array) -> Array:
    return array.astype(np.float64) if array.dtype.kind == "f" else array


def _run(node: ir.Node, arrays: list[Array | None]) -> list[Array]:
    operation = operation_of(node)
    if formula := FORMULAS.get(operation.op_type):
        # Some hold only float32's digits, which is still far more than the tolerance needs.
        is_float = arrays[0] is not None and arrays[0].dtype.kind == "f"
        return (
            [np.asarray(formula.function(ArrayMath(), *arrays, **operation.attributes))]
            if is_float
            else operation.run(arrays)
        )
    if operation.operator.has_function:
        return operation.run(arrays)
    x, weights, bias = [*arrays, None, None][:3]
    assert x is not None
    if not x.size:
        raise Unsupported
    if node.op_type == "Conv" and weights is not None:
        kernel = Direct(convolution_of(node, weights.shape))
        weights = weights.reshape(*weights.shape, *[1] * (4 - weights.ndim))
        return [
            _slide(
                kernel,
                x,
                kernel.prepare(
                    Parameters(weights, np.zeros(len(weights)) if bias is None else bias)
                ),
            )
        ]
    if pool := pool_of(operation, x.shape):
        return [_slide(pool, x, None)]
    raise Unsupported


def _slide(kernel: Kernel, x: Array, prepared: object) -> Array:
    layout = Layout(x.ndim)
    images = layout.map_view(x)
    frame = kernel.frame(*images.shape[1:])
    height = ceil_div(_STRIP_PIXELS, frame.out_columns) if kernel.writes_strips else frame.out_rows
    tops = range(0, frame.out_rows, height)
    strips = [Span(top, min(top + height, frame.out_rows)) for top in tops]

    def compute(image: Array, rows: Span) -> Array:
        slab = Slab(image[slice(*kernel.input_rows(rows, frame))], frame, rows)
        return kernel.compute(ArrayMath(), slab, prepared)

    maps = [np.concatenate([compute(image, rows) for rows in strips]) for image in images]
    result = np.moveaxis(np.array(maps), -1, 1)
    return result if x.ndim == 4 else result[..., 0]

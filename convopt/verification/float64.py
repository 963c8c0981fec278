"""Nodes computed in float64, which is the truth that both sides are measured against."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from convopt.algorithms import Convolution
from convopt.arithmetic.elementwise import FORMULAS
from convopt.arithmetic.primitives import Array, ArrayMath
from convopt.codegen.values import ceil_div
from convopt.errors import ShapeError
from convopt.graph.branches import branch_of
from convopt.graph.nodes import constant_of, is_standard, name_of, operation_of
from convopt.kernels.kernel import Kernel
from convopt.kernels.slab import Slab
from convopt.kernels.window import Span
from convopt.lowering.node_kernels import convolution_of, pool_of
from convopt.operators import Unsupported
from convopt.program.layout import Layout

_DEEPEST = 100
_STRIP_PIXELS = 4096
_STRIP_VALUES = 1 << 20  # of the windows that are copied out for one matrix product


def in_float64(value: ir.Value, inputs: Mapping[str, Array]) -> Array | None:
    """None unless `value` follows from `inputs` and constants, by operators that convopt has."""
    try:
        with np.errstate(all="ignore"):
            return _compute(value, {name: widened(array) for name, array in inputs.items()}, 0)
    except (ShapeError, Unsupported):
        return None


def _compute(value: ir.Value, known: dict[str, Array], depth: int) -> Array:
    node, constant = value.producer(), constant_of(value)
    if constant is not None:
        return widened(constant)
    if value.name not in known:
        if node is None or depth > _DEEPEST:
            raise Unsupported
        if is_standard(node, "If") and node.inputs[0] is not None:
            branch = branch_of(node, bool(_compute(node.inputs[0], known, depth + 1).all()))
            return _compute(branch.outputs[node.outputs.index(value)], known, depth + 1)
        arrays = [_compute(other, known, depth + 1) if other else None for other in node.inputs]
        results = map(widened, run_node(node, arrays))
        known.update(zip(map(name_of, node.outputs), results, strict=True))
    return known[name_of(value)]


def widened(array: Array) -> Array:
    return array.astype(np.float64, copy=False) if array.dtype.kind == "f" else array


def run_node(node: ir.Node, arrays: Sequence[Array | None]) -> list[Array]:
    """A node's outputs, in the precision of its inputs."""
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
    if not x.size or x.ndim not in (3, 4):
        raise Unsupported
    if is_standard(node, "Conv") and weights is not None:
        return [_convolve(convolution_of(node, weights.shape), x, weights, bias)]
    if pool := pool_of(operation, x.shape):
        return [_pool(pool, x)]
    raise Unsupported


def _convolve(convolution: Convolution, x: Array, weights: Array, bias: Array | None) -> Array:
    """From the definition, so that it shares no fault with the kernels."""
    (down, across), groups = convolution.window.axes, convolution.groups
    maps = x if x.ndim == 4 else x[..., None]
    rows, columns = down.outputs(maps.shape[2]), across.outputs(maps.shape[3])
    if convolution.window.is_padded:
        maps = np.pad(maps, [(0, 0), (0, 0), down.pads(maps.shape[2]), across.pads(maps.shape[3])])
    windows = sliding_window_view(maps, (down.reach, across.reach), (2, 3))
    windows = windows[:, :, :: down.stride, :: across.stride, :: down.dilation, :: across.dilation]
    matrices = weights.reshape(groups, len(weights) // groups, -1)
    y = np.empty((len(x), len(weights), rows, columns), x.dtype)
    height = ceil_div(_STRIP_VALUES, groups * matrices.shape[2] * columns)
    for image, result in zip(windows, y, strict=True):
        for top in range(0, rows, height):
            strip = np.ascontiguousarray(image[:, top : top + height].transpose(0, 3, 4, 1, 2))
            products = matrices @ strip.reshape(groups, matrices.shape[2], -1)
            result[:, top : top + height] = products.reshape(len(weights), -1, columns)
    if bias is not None:
        y += bias[:, None, None]
    return y if x.ndim == 4 else y[..., 0]


def _pool(kernel: Kernel, x: Array) -> Array:
    images = Layout(x.ndim).map_view(x)
    frame = kernel.frame(*images.shape[1:])
    height = ceil_div(_STRIP_PIXELS, frame.out_columns) if kernel.writes_strips else frame.out_rows
    tops = range(0, frame.out_rows, height)
    strips = [Span(top, min(top + height, frame.out_rows)) for top in tops]

    def compute(image: Array, rows: Span) -> Array:
        slab = Slab(image[slice(*kernel.input_rows(rows, frame))], frame, rows)
        return kernel.compute(ArrayMath(), slab, None)

    maps = [np.concatenate([compute(image, rows) for rows in strips]) for image in images]
    result = np.moveaxis(np.array(maps), -1, 1)
    return result if x.ndim == 4 else result[..., 0]

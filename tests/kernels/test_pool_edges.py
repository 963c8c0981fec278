"""Windows at a map's edge, and on a map smaller than they are."""

from itertools import product

import numpy as np
import onnx
import pytest
from support.graphs import ALL_BACKENDS, Graph, outputs_of, run_reference

import convopt

backends = pytest.mark.parametrize("backend", ALL_BACKENDS)


def windows(extent, taps, stride, dilation, padding, ceil_mode):
    """From ONNX's text: the positions of each window that lie within the padded map.

    A map a little too small has no window there. It has a whole one, as in onnxruntime.
    """
    reach = (taps - 1) * dilation + 1
    if isinstance(padding, str):
        count = -(-extent // stride)
        total = max(0, (count - 1) * stride + reach - extent)
        before = total // 2 if padding == "SAME_UPPER" else total - total // 2
        after = total - before
    else:
        before, after = padding
        room = (extent + before + after - reach) / stride
        count = int(np.ceil(room) if ceil_mode else np.trunc(room)) + 1
    starts = [start for index in range(count) if (start := index * stride - before) < extent]
    end = extent + after if ceil_mode else np.inf
    return [[at for at in range(start, start + reach, dilation) if at < end] for start in starts]


@backends
@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize("padding", [(0, 0), (1, 0), (1, 2), "SAME_UPPER", "SAME_LOWER"], ids=str)
def test_pools_follow_their_definition(padding, ceil_mode, backend):
    random = np.random.default_rng(0)
    axes = [(5, 3, 1, padding, ceil_mode), (3, 2, 2, padding, ceil_mode)]
    attributes = {"kernel_shape": [5, 3], "strides": [3, 2], "dilations": [1, 2]}
    attributes["ceil_mode"] = ceil_mode
    if isinstance(padding, str):
        attributes["auto_pad"] = padding
    else:
        attributes["pads"] = np.repeat(padding, 2).tolist()
    graph = Graph(opset=22)
    x = graph.input(1, 3, "h", "w")
    pools = [graph.AveragePool(x, count_include_pad=each, **attributes) for each in (1, 0)]
    model = graph.model(*pools, graph.LpPool(x, **attributes), graph.MaxPool(x, **attributes))
    session = convopt.compile(model, strict=True).session(backend)
    for sizes in product((1, 2, 3, 4, 6, 10), (2, 3, 4, 5, 8)):
        rows, columns = (windows(size, *axis) for size, axis in zip(sizes, axes, strict=True))
        if not (rows and columns):
            continue
        x = np.float32(random.uniform(1, 2, (1, 3, *sizes)))
        expected = np.empty((4, 1, 3, len(rows), len(columns)))
        for (i, down), (j, across) in product(enumerate(rows), enumerate(columns)):
            is_inside = np.outer(*map(np.isin, map(range, sizes), (down, across)))
            pixels = x[0][:, is_inside].astype(float)
            expected[:, 0, :, i, j] = [
                pixels.sum(1) / (len(down) * len(across)),
                pixels.mean(1),
                np.linalg.norm(pixels, axis=1),
                pixels.max(1),
            ]
        np.testing.assert_allclose(session.run(None, {"x": x}), expected, rtol=1e-6)


@backends
@pytest.mark.parametrize("counts_padding", [0, 1])
@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize("form", ["float", "QDQ", "QLinearAveragePool"])
def test_overhanging_averages_match_onnxruntime(form, ceil_mode, counts_padding, backend):
    """The map is shorter than the window, and `ceil_mode` adds a column of windows."""
    graph, scaling = Graph(), (1.0, np.uint8(9))
    attributes = {"kernel_shape": [3, 2], "strides": [2, 2], "ceil_mode": ceil_mode}
    attributes["count_include_pad"] = counts_padding
    x = np.random.default_rng(0).integers(0, 20, (1, 5, 2, 5)) * 12 + 9  # so means are whole
    x = x.astype(np.float32 if form == "float" else np.uint8)
    source = graph.input(*x.shape, dtype=x.dtype)
    if form == "float":
        graph.AveragePool(source, **attributes)
    elif form == "QDQ":
        pooled = graph.AveragePool(graph.DequantizeLinear(source, *scaling), **attributes)
        graph.QuantizeLinear(pooled, *scaling)
    else:
        graph.QLinearAveragePool(source, *scaling, *scaling, domain="com.microsoft", **attributes)
    model = graph.model()
    model.graph.output[0].type.CopyFrom(
        onnx.helper.make_tensor_type_proto(model.graph.input[0].type.tensor_type.elem_type, None)
    )
    np.testing.assert_array_equal(outputs_of(model, backend, x=x), run_reference(model, {"x": x}))

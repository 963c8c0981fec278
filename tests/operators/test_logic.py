"""Comparisons, logic, Cast and integer arithmetic, on tensors that are data."""

import numpy as np
import pytest
from onnx.helper import np_dtype_to_tensor_dtype
from support.graphs import WIDTHS, run_reference
from support.natively import FedGraph, check_natively

import convopt

COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def hard_values(dtype):
    if np.dtype(dtype).kind == "f":
        return np.array([0, -0.0, 1e-40, -1, 2.5, 1e30, np.inf, -np.inf, np.nan], dtype)
    limits = np.iinfo(dtype)
    return np.array([0, 1, -1, 2, -3, 7, 100, limits.min, limits.max]).astype(dtype)


def every_pair(graph, values):
    return (graph.fed(each.ravel()) for each in np.meshgrid(values, values))


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
def test_comparisons(dtype):
    graph = FedGraph()
    a, b = every_pair(graph, hard_values(dtype))
    outputs = [getattr(graph, op_type)(a, b) for op_type in COMPARISONS]
    check_natively(graph, [*outputs, graph.Where(outputs[1], a, np.array(5, dtype))])


def test_logic():
    graph = FedGraph()
    a, b = graph.fed(graph.normal(3, 37) > 0), graph.fed(graph.normal(3, 1) > 0)
    x = graph.fed(np.tile(hard_values(np.float32), 3))
    outputs = [getattr(graph, op_type)(a, b) for op_type in ("And", "Or", "Xor", "Equal")]
    outputs += [graph.IsInf(x, **{f"detect_{sign}": 0}) for sign in ("negative", "positive")]
    check_natively(graph, [*outputs, graph.Not(a), graph.IsNaN(x), graph.IsInf(x)])


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.int8, np.uint16])
def test_integer_arithmetic_wraps_and_never_traps(dtype):
    """Python's integers are the reference, since onnxruntime traps on the least integer by -1."""
    graph, bits = FedGraph(), 8 * np.dtype(dtype).itemsize
    a, b = every_pair(graph, hard_values(dtype))
    divisor = graph.fed(graph.feeds[b] + (graph.feeds[b] == 0))

    def quotient(x, y):
        return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)

    truths = {
        graph.Add(a, b): lambda x, y: x + y,
        graph.Sub(a, b): lambda x, y: x - y,
        graph.Mul(a, b): lambda x, y: x * y,
        graph.Div(a, divisor): lambda x, y: quotient(x, y or 1),
        graph.Mod(a, divisor): lambda x, y: y and x % y,
        graph.Mod(a, divisor, fmod=1): lambda x, y: y and x - quotient(x, y) * y,
        graph.Max(a, b): max,
        graph.Abs(a): lambda x, y: abs(x),
        graph.Clip(a, dtype(1), dtype(9)): lambda x, y: min(max(x, 1), 9),
    }
    pairs = list(zip(graph.feeds[a].tolist(), graph.feeds[b].tolist(), strict=True))
    expected = [
        np.array([truth(*pair) % 2**bits for pair in pairs], np.uint64).astype(dtype)
        for truth in truths.values()
    ]
    check_natively(graph, truths, expected)


def test_integer_reductions_and_moves():
    graph = FedGraph()
    x = graph.fed(graph.random.integers(-(2**40), -1, (3, 5, 37)))
    outputs = [graph.ReduceSum(x, [2]), graph.ReduceMax(x, [1]), graph.ReduceMin(x)]
    check_natively(graph, [*outputs, graph.Pad(x, [0, 1, 2] * 2, mode="reflect")])


@pytest.mark.parametrize(
    "values",
    [
        np.float32([0, -0.0, 0.9, 1.5, 2.5, 127.9]),
        np.float64([0, 1e-60, 3.999999999999, 100]),
        np.int64([0, -1, 256, 2**24 + 1, 2**40 + 3, -(2**63)]),
        np.uint8([0, 1, 128, 255]),
        np.array([True, False, True]),
    ],
    ids=lambda values: values.dtype.name,
)
def test_casts(values):
    graph = FedGraph()
    x = graph.fed(np.tile(values, 7))
    dtypes = map(np.dtype, ("float32", "int64", "int32", "int8", "bool"))
    check_natively(graph, [graph.Cast(x, to=np_dtype_to_tensor_dtype(each)) for each in dtypes])


def test_casts_of_floats_that_only_some_types_hold():
    graph = FedGraph()
    large, odd = np.float32([-2.5, 2**40, -(2**62)]), np.float32([np.nan, 1e-40, 0])
    check_natively(graph, [graph.Cast(graph.fed(large), to=7), graph.Cast(graph.fed(odd), to=9)])


def test_a_mask_between_layers_stays_channels_last():
    graph = FedGraph()
    x = graph.channels_last(graph.fed(graph.normal(2, 20, 5, 20)))
    mask = graph.Greater(x, graph.normal(20, 1, 1))
    y = graph.channels_last(graph.Where(mask, x, -1.0))
    compiled = check_natively(graph, [y, mask])
    assert {layer.layout for layer in compiled.layers} == {"NHWC"}


@pytest.mark.parametrize("op_type", ["Div", "Mod"])
@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8])
def test_an_integer_division_by_zero_is_an_error(op_type, dtype):
    graph, x = FedGraph(), np.arange(1, 39, dtype=dtype).reshape(2, 19)
    getattr(graph, op_type)(graph.fed(x), divisor := graph.fed(x[::-1]))
    model = graph.model()
    compiled = [convopt.compile(model, target=target, strict=True) for target in WIDTHS[:3]]
    for session in (compiled[0].session("numpy"), *(each.session() for each in compiled)):
        for place in (0, 17, 37):
            (bad := x.copy()).flat[place] = 0
            with pytest.raises(convopt.ConvoptError, match="an integer is divided by zero"):
                session.run(None, graph.feeds | {divisor: bad})
        np.testing.assert_equal(session.run(None, graph.feeds), run_reference(model, graph.feeds))

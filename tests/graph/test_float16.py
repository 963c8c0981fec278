"""float16 models compute in float32, and round wherever the model can tell."""

import numpy as np
import onnx
import pytest
from support.graphs import (
    ALL_BACKENDS,
    WIDTHS,
    Graph,
    check,
    noise,
    outputs_of,
    run_reference,
    structure,
    with_wrong_weight,
)

import convopt

HALF, FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
ROUNDING = 2.0**-11


def network(keeps_io_types=False, dtype=np.float16):
    graph = Graph()

    def weights(*shape):
        return graph.normal(*shape, scale=0.2).astype(np.float16).astype(dtype)

    x = graph.input("n", 5, "h", "w", dtype=np.float32 if keeps_io_types else dtype)
    x = graph.Cast(x, to=HALF) if keeps_io_types else x
    x = graph.Relu(graph.Conv(x, weights(16, 5, 3, 3), weights(16), pads=[1] * 4, name="first"))
    y = graph.Add(graph.Conv(x, weights(16, 16, 1, 1), name="second"), x)
    y = graph.MaxPool(y, kernel_shape=[2, 2])
    graph.Cast(y, to=FLOAT) if keeps_io_types else None
    return graph.model()


@pytest.mark.parametrize("keeps_io_types", [False, True])
def test_it_runs_natively_with_its_own_interface(keeps_io_types):
    model = network(keeps_io_types)
    feeds = [noise(model, x=shape) for shape in [(1, 5, 9, 9), (2, 5, 6, 11)]]
    compiled = check(model, *feeds, tolerance=4 * ROUNDING, strict=True)
    assert "Conv+Relu" in " ".join(structure(compiled))
    assert not any("NumPy" in layer.reason for layer in compiled.layers)
    onnx.checker.check_model(compiled.to_onnx(), full_check=True)
    assert structure(convopt.compile(compiled.to_onnx(), strict=True)) == structure(compiled)


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_an_output_is_the_float32_result_rounded_once(backend):
    x = noise(network(), x=(1, 5, 9, 9))["x"]
    (exact,) = run_reference(network(dtype=np.float32), {"x": x.astype(np.float32)})
    (ours,) = outputs_of(network(), backend, x=x)
    np.testing.assert_allclose(ours.astype(np.float32), exact, rtol=ROUNDING, atol=1e-5)


@pytest.mark.parametrize("target", WIDTHS[:3], ids=lambda target: str(target.lanes))
def test_conversions_have_numpys_bits(target):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        steps = np.append(halves[:0x7C00].astype(np.float32), np.float32(65536))
        ties = (steps[1:] + steps[:-1]) / 2
        floats = [steps, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)]
        floats = np.concatenate([*floats, np.float32([1e-40, 3e38, np.inf, np.nan])])
        for x, to in ((halves[1:], FLOAT), (np.append(floats, -floats), HALF)):
            graph = Graph()
            graph.Cast(graph.input(len(x), dtype=x.dtype), to=to)
            compiled = convopt.compile(graph.model(), target=target, strict=True)
            assert compiled.layers[0].reason == "runs as generated loops"
            (ours,) = compiled.session().run(None, {"x": x})
            expected = x.astype(ours.dtype)
            np.testing.assert_array_equal(ours, expected)
            np.testing.assert_array_equal(np.signbit(ours), np.signbit(expected))


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_a_stated_cast_still_rounds_and_overflows(backend):
    graph = Graph()
    x = graph.input(4)
    half = graph.Neg(graph.Cast(x, to=HALF))
    graph.Add(graph.Cast(half, to=FLOAT), graph.Cast(graph.CastLike(x, half), to=FLOAT))
    graph.Sub(graph.nodes[-1].input[0], graph.nodes[-1].input[1])
    (y,) = outputs_of(graph.model(), backend, x=np.float32([2049, 1e5, 1e-9, 0.5]))
    np.testing.assert_array_equal(y, [-4096, -np.inf, 0, -1])


def test_a_product_is_rounded_before_it_becomes_an_integer():
    graph = Graph()
    graph.Cast(graph.Mul(graph.input(1, dtype=np.float16), np.float16(0.1)), to=7)
    assert outputs_of(graph.model(), "native", x=np.float16([30]))[0] == [3]  # not 2.9993


def test_other_nodes_and_subgraphs_still_get_float16():
    graph = Graph()
    x = graph.Relu(graph.input(3, 3, dtype=np.float16))
    result = onnx.helper.make_tensor_value_info("inner", HALF, None)
    body = onnx.helper.make_graph([onnx.helper.make_node("Neg", [x], ["inner"])], "b", [], [result])
    y = graph.If(graph.input(name="c", dtype=bool), then_branch=body, else_branch=body)
    z = graph.Add(graph.SequenceAt(graph.SequenceConstruct(x, y), np.int64(1)), np.float16(1))
    check(graph.model(x, z), tolerance=ROUNDING)


@pytest.mark.parametrize("options", [{}, {"io_layout": "nhwc"}], ids=["nchw", "nhwc"])
def test_verify_holds_its_steps_to_float32s_tolerance(options):
    options = {"input_shapes": {"x": (1, 5, 9, 9)}, "strict": True, **options}
    report = convopt.verify(network(), **options)
    assert report.passed and "computed in float32" in " ".join(report.notes)
    rows = [row for row in report.rows if {"first", "second"} & {*row.layers}]
    assert rows and all(row.passed and row.tolerance == 1e-4 for row in rows)
    wrong = convopt.verify(with_wrong_weight(network(), "second"), against=network(), **options)
    assert wrong.first_failure == "second"


def test_only_what_is_taken_from_a_table_is_converted():
    graph = Graph()
    table = graph.normal(500, 8).astype(np.float16)
    graph.Tanh(graph.Gather(table, graph.input(3, dtype=np.int64)))
    compiled = check(graph.model(), tolerance=ROUNDING, strict=True)
    assert [tensor.data_type for tensor in compiled.to_onnx().graph.initializer] == [HALF]


def test_a_test_for_overflow_sees_it():
    graph = Graph(20)
    x = graph.input(3, dtype=np.float16)
    graph.IsInf(graph.Mul(x, x))
    (found,) = outputs_of(graph.model(), "native", x=np.float16([255, 256, np.inf]))
    assert found.tolist() == [False, True, True]


def test_a_loop_reads_a_value_whose_widened_node_is_dropped():
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]>
        g (float16[4] x) => (float16[4] y) <int64 turns = {3}, bool always = {1}> {
            same = Identity(x)
            y = Loop(turns, always, x) <
                body = b (int64 turn, bool go, float16[4] sum) => (bool on, float16[4] more) {
                    on = Identity(go)
                    more = Add(sum, same)
                }
            >
        }"""
    )
    check(model, tolerance=ROUNDING)

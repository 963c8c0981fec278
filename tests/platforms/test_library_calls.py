"""LLVM calls a library for what a CPU has no instruction for, and such code could not be loaded."""

import onnx
import pytest
from operators.test_operators import OPERATORS, SHAPE
from support.graphs import Graph, noise
from support.quantised import quantised_network

import convopt
from convopt.arithmetic.elementwise import FORMULAS
from convopt.codegen import ir
from convopt.codegen.machine_code import compile_module
from convopt.executors.native.entries import generator_of
from convopt.export.network import network_of
from convopt.export.whole_program import whole_program


def every_operator():
    graph = Graph(opset=24)
    x = graph.input(*SHAPE)
    outputs = [add(graph, x) for add in OPERATORS.values()]
    for name in filter(onnx.defs.has, FORMULAS):
        operands = [x] * onnx.defs.get_schema(name, graph.opset).min_input
        outputs.append(getattr(graph, name)(*operands))
    places = graph.ArgMax(x, axis=3)
    halves = graph.Mod(graph.Div(places, graph.Cast(graph.Floor(x), to=7)), places)
    outputs += [
        graph.Where(graph.IsNaN(x), x, graph.Cast(halves, to=1)),
        graph.ScatterElements(x, halves, graph.GatherElements(x, halves), reduction="max"),
        graph.GridSample(x, graph.TopK(graph.CumSum(x, 1), [2], outputs=2)[0]),
    ]
    return graph.model(*outputs)


@pytest.mark.thorough
@pytest.mark.parametrize("make_model", [every_operator, quantised_network])
@pytest.mark.parametrize(("name", "system"), [("x86-64-v2", "win32"), ("cortex-a53", "darwin")])
def test_no_operator_calls_a_library_on_the_plainest_cpus(name, system, make_model):
    model = make_model()
    compiled = convopt.compile(model, {"x": noise(model)["x"].shape}, name, strict=True)
    program, varying = whole_program(compiled.model, compiled.evaluation, compiled.provenance)
    network = network_of(program, varying, compiled.provenance)
    entries = network.single_threaded.entries.all
    generators = dict(generator_of(each.code, network.target) for each in entries)
    for generate in generators.values():
        generate(module := ir.Module())
        compile_module(module, network.target, system)  # It refuses a call to a library.

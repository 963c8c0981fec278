"""The error budget: only when asked, kept on fresh inputs, and recorded."""

import json
import re
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support.graphs import Graph, noise, run_reference
from support.quantised import quantised_network

import convopt
from convopt.arithmetic.comparison import compare
from convopt.cli.main import main
from convopt.targets import find_target

V4 = find_target("x86-64-v4")
BF16 = replace(V4, features=(*V4.features, "avx512bf16"))
SIMULATED = {"fp16", "int12", "int8", "q15", "mixed_16_8", "sparse_factors"}


@cache
def network():
    """The weights of "thin" have a rank of 8, and those of "full" have every rank."""
    graph = Graph()
    x = graph.Relu(graph.conv(graph.input("n", 32, 24, 24), 32, 32, 7, name="wide"))
    x = graph.Relu(graph.conv(x, 32, 128, name="square"))
    thin = graph.normal(128, 8, scale=0.3) @ graph.normal(8, 128, scale=0.1)
    x = graph.Relu(graph.Conv(x, thin[..., None, None], name="thin"))
    graph.conv(x, 128, 128, 1, name="full")
    return graph.model()


def feeds(first=0, count=12):
    return [noise(network(), seed) for seed in range(first, first + count)]


def within(max_error, calibration=None, target=BF16, **options):
    return convopt.compile(
        network(),
        target=target,
        threads=1,
        max_error=max_error,
        calibration=calibration or feeds(),
        **options,
    )


def lossy(compiled):
    return {
        layer.name: layer.variant or layer.algorithm
        for layer in compiled.layers
        if layer.error is not None
    }


def worst_error(compiled, inputs):
    session = compiled.session()
    return max(
        compare(session.run(None, feed), run_reference(network(), feed)).relative for feed in inputs
    )


def test_nothing_is_lossy_unless_asked():
    for target in (BF16, "mixed-precision"):
        compiled = convopt.compile(network(), target=target, cost_model="energy")
        assert not any(
            layer.variant or layer.algorithm == "winograd_f6" for layer in compiled.layers
        )


@pytest.mark.thorough
def test_a_larger_budget_buys_more_and_each_holds_on_fresh_inputs():
    costs = []
    for max_error in (1e-4, 6e-3, 0.05):
        compiled = within(max_error)
        assert worst_error(compiled, feeds(100)) <= max_error
        assert compiled.provenance.budget.measured_error == pytest.approx(
            worst_error(compiled, feeds()), abs=1e-6
        )
        assert lossy(compiled)["thin"] == "low_rank_quarter"
        assert lossy(compiled).get("full") in (None, "bf16")
        assert not SIMULATED & {*lossy(compiled).values()}
        costs.append(sum(layer.estimated_seconds for layer in compiled.layers))
    assert costs[0] > costs[1] > costs[2]
    assert "bf16" not in lossy(within(0.05, target=V4)).values()


def test_it_retreats_when_an_input_held_back_shows_more_error():
    """Factors that drop half of the channels are exact on the inputs that choose them."""
    graph = Graph()
    gains = np.diag(np.float32([2] * 16 + [1] * 112))[..., None, None]
    graph.Conv(graph.input(1, 128, 16, 16), gains, name="scale")
    model = graph.model()
    full = [noise(model, seed) for seed in range(4)]
    narrow = [{"x": feed["x"] * (np.arange(128) < 16)[:, None, None]} for feed in full]
    options = {"target": V4, "max_error": 0.01}
    assert lossy(convopt.compile(model, calibration=narrow, **options)) == {
        "scale": "low_rank_quarter"
    }
    assert lossy(convopt.compile(model, calibration=narrow[:3] + full[3:], **options)) == {}


def test_an_accelerator_takes_simulated_variants_to_save_energy():
    options = {"target": "mixed-precision", "cost_model": "energy"}
    compiled, exact = within(0.1, **options), convopt.compile(network(), **options)
    assert SIMULATED & {*lossy(compiled).values()}
    joules = [sum(layer.estimated_joules for layer in each.layers) for each in (compiled, exact)]
    assert joules[0] < joules[1]
    assert worst_error(compiled, feeds(100, 2)) <= 0.1


def test_the_file_keeps_the_variants_and_verify_holds_it_to_the_budget():
    compiled = within(0.05, algorithm={"wide": "direct"})
    assert "wide" not in lossy(compiled)
    for fused in (False, True):
        loaded = convopt.load(compiled.to_onnx(fused))
        assert (loaded.layers, loaded.provenance.budget) == (
            compiled.layers,
            compiled.provenance.budget,
        )
    report = convopt.verify(loaded, feeds(50)[0], network())
    assert report.passed
    assert 1e-4 < report.outputs[0].comparison.relative < report.outputs[0].tolerance == 0.05
    assert report.rows[0].tolerance == 1e-4
    loaded.provenance = replace(
        loaded.provenance, budget=replace(loaded.provenance.budget, max_error=1e-3)
    )
    assert not convopt.verify(loaded, feeds(50)[0], network()).passed
    again = convopt.compile(compiled.to_onnx(), threads=2)
    assert (lossy(again), again.provenance.budget) == ({}, None)


@pytest.mark.parametrize("join", [np.stack, np.concatenate])
def test_the_command_line(join, tmp_path, monkeypatch):
    def invoke(*arguments):
        result = CliRunner().invoke(main, arguments)
        assert result.exit_code == 0, result.output
        return result.output

    monkeypatch.chdir(tmp_path)
    onnx.save(network(), "m.onnx")
    np.save("inputs.npy", join([feed["x"] for feed in feeds(count=11)]))
    text = invoke("compile", "m.onnx", "--max-error", "0.02", "--calibration", "inputs.npy")
    assert "of a budget of 0.02, on 11 inputs (8 held back)" in text
    record = json.loads(invoke("inspect", "m.convopt.onnx", "--json"))
    assert record["budget"]["measured_error"] < 0.02
    assert "within the error budget" in invoke("inspect", "m.convopt.onnx", "--layer", "thin")
    if join is np.stack:
        invoke("inspect", "m.convopt.onnx", "--html", "page.html")
        assert "this schedule, measured" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": 0.1}, "--calibration"),
        ({"calibration": [{}]}, "--max-error"),
        ({"max_error": -1, "calibration": [{}]}, "must be a number"),
        ({"max_error": 0.1, "calibration": feeds(0, 1) + feeds(0, 1)}, "at least 2 independent"),
        ({"max_error": 0.1, "calibration": {"x": 0}}, "list of feeds"),
        ({"max_error": 0.1, "calibration": [{"y": 0}] * 2}, "no input 'y'"),
        ({"max_error": 0.1, "calibration": "nowhere.npy"}, "cannot read"),
        (
            {
                "max_error": 0.1,
                "calibration": [{"x": np.full((n, 32, 24, 24), np.nan, "f")} for n in (1, 2)],
            },
            "never finite",
        ),
    ],
)
def test_refusals(options, message):
    with pytest.raises(convopt.ConvoptError, match=message):
        convopt.compile(network(), **options)


def test_a_sure_softmax_hides_nothing():
    graph = Graph()
    x = graph.conv(graph.input(1, 128, 14, 14), 128, 128, 1, name="full")
    graph.Softmax(graph.Add(x, np.float32([30] + [0] * 127)[:, None, None]), axis=1)
    model = graph.model()
    compiled = convopt.compile(
        model, target=V4, max_error=0.01, calibration=[noise(model, seed) for seed in range(4)]
    )
    assert lossy(compiled) == {}
    assert len(compiled.to_onnx().graph.output) == 1


def test_a_generator_may_fill_one_buffer():
    def refilled():
        buffer = feeds(0, 1)[0]
        for feed in feeds():
            buffer["x"][...] = feed["x"]
            yield buffer

    assert within(0.05, refilled()).provenance.budget == within(0.05).provenance.budget


def test_a_file_of_one_array_for_each_input(tmp_path):
    np.savez(tmp_path / "each.npz", *(feed["x"] for feed in feeds()))
    assert within(0.05, tmp_path / "each.npz").provenance.budget == within(0.05).provenance.budget


def test_a_power_budget_that_the_exact_model_meets_is_still_met():
    with pytest.raises(convopt.ConvoptError, match="the lowest") as refusal:
        convopt.compile(network(), target="cortex-a55", threads=1, power_budget=0)
    watts = float(re.search(r"is ([\d.]+) W", str(refusal.value))[1])
    layers = within(0.05, target="cortex-a55", power_budget=watts).layers
    assert sum(each.estimated_joules for each in layers) <= watts * sum(
        each.estimated_seconds for each in layers
    )


def test_a_quantised_model_is_refused():
    with pytest.raises(convopt.ConvoptError, match="quantised already"):
        convopt.compile(quantised_network(), max_error=0.1, calibration=[])

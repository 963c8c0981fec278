import re
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.graphs import MOBILENET, RESNET, Graph, check, structure

import convopt
from convopt.targets import find_target
from convopt.tools.pareto import Point, pareto_front

NAMES = ["direct", "im2col", "winograd_f2"]


class Table:
    name = "table"

    def __init__(self, costs):
        self.costs = costs

    def cost(self, candidate, target):
        return self.costs[int(candidate.layer.name)].get(candidate.algorithm, np.inf)


def chosen(costs, margin):
    graph = Graph()
    x = graph.input(1, 4, 8, 8)
    for index in range(len(costs)):
        x = graph.conv(x, 4, 4, name=str(index))
    target = replace(find_target("host"), switch_margin=margin)
    return convopt.compile(graph.model(), target=target, cost_model=Table(costs)).layers


def test_a_change_of_algorithm_must_win_by_the_margin():
    costs = [{"direct": 1}, {"direct": 1, "im2col": 0.9}, {"direct": 1}]
    assert chosen(costs, margin=0.01)[1].algorithm == "im2col"
    layer = chosen(costs, margin=0.1)[1]
    assert layer.algorithm == "direct"
    assert "too small a gain" in layer.reason


@given(st.integers(0, 999))
def test_the_whole_schedule_is_the_cheapest(seed):
    costs = [
        dict(zip(NAMES, row, strict=True))
        for row in np.random.default_rng(seed).uniform(1, 1.5, (5, 3))
    ]

    def total(names):
        path = [(name, row[name]) for name, row in zip(names, costs, strict=True)]
        return sum(cost for _, cost in path) + sum(
            0.15 * min(x, y) for (a, x), (b, y) in pairwise(path) if a != b
        )

    best = min(product(NAMES, repeat=len(costs)), key=total)
    assert total([layer.algorithm for layer in chosen(costs, margin=0.15)]) == pytest.approx(
        total(best)
    )


def test_fusion_is_left_to_the_cost_model():
    class Unfusing:
        name = "unfusing"

        def cost(self, candidate, target):
            return float(len(candidate.step.kernels))

    assert any(" > " in step for step in structure(convopt.compile(MOBILENET)))
    compiled = convopt.compile(MOBILENET, cost_model=Unfusing)
    assert not any(" > " in step for step in structure(compiled))
    assert compiled.layers[2].notes[0].startswith("not fused with block1.project")


@pytest.mark.parametrize("path", [MOBILENET, RESNET], ids=lambda path: path.stem)
@pytest.mark.parametrize("limit", [0, 60_000])
def test_a_scratch_limit_holds(path, limit):
    assert max(layer.scratch_bytes for layer in convopt.compile(path, threads=1).layers) > limit
    compiled = check(onnx.load(path), sram_limit=limit)
    assert max(layer.scratch_bytes for layer in compiled.layers) <= limit
    assert convopt.load(compiled.to_onnx()).session().backend.target.scratch_limit == limit


def test_compiling_again_keeps_a_scratch_limit_until_a_target_is_named():
    limited = convopt.compile(RESNET, sram_limit=16_000).to_onnx()
    for options, is_kept in ({"threads": 1}, True), ({"target": "host"}, False):
        layers = convopt.compile(limited, **options).layers
        assert (max(layer.scratch_bytes for layer in layers) <= 16_000) == is_kept


def nearest(**options):
    with pytest.raises(convopt.ConvoptError, match="no schedule fits") as caught:
        convopt.compile(RESNET, **options)
    return float(re.search(r"the lowest that any schedule needs is ([\d.]+)", str(caught.value))[1])


def test_a_scratch_limit_that_nothing_meets_gives_the_nearest():
    limit = int(nearest(algorithm="winograd_f4", sram_limit=100))
    assert nearest(algorithm="winograd_f4", sram_limit=limit - 1) == limit
    check(onnx.load(RESNET), algorithm="winograd_f4", sram_limit=limit)


def test_a_tighter_power_budget_is_met_more_slowly():
    def point(**options):
        return Point.of(convopt.compile(RESNET, target="cortex-a55", **options).layers)

    free, lowest = point(power_budget=1000), nearest(target="cortex-a55", power_budget=0)
    points = [free]
    for watts in np.linspace(free.joules / free.seconds, lowest, 5)[1:]:
        points.append(point(power_budget=watts))
        assert points[-1].joules / points[-1].seconds <= watts
    assert [each.seconds for each in points] == sorted(each.seconds for each in points)
    assert free.seconds <= point().seconds < points[-1].seconds
    assert nearest(target="cortex-a55", power_budget=0.98 * lowest) == lowest


def test_the_pareto_front_runs_from_fastest_to_most_frugal():
    compiled = convopt.compile(RESNET, target="cortex-a55")
    front = [each.point for each in pareto_front(RESNET, compiled, {})]
    frugal = Point.of(convopt.compile(RESNET, target="cortex-a55", cost_model="energy").layers)
    assert (front[0], front[-1]) == (Point.of(compiled.layers), frugal)
    assert all(a.seconds < b.seconds and a.joules > b.joules for a, b in pairwise(front))

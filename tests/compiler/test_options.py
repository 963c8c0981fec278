import math

import pytest
from convopt_cost_models.latency import Latency
from support.graphs import MOBILENET, RESNET, Graph

import convopt


def algorithms(compiled):
    return {layer.name: layer.algorithm for layer in compiled.layers if layer.op == "Conv"}


class Priced:
    name = "mine"

    def __init__(self, price):
        self.price = price

    def cost(self, candidate, target):
        return self.price(candidate)


def test_a_forced_algorithm_is_used_wherever_it_applies():
    chosen = algorithms(
        convopt.compile(RESNET, algorithm={"*": "winograd_f2", "block3.*": "im2col"})
    )
    assert {name for name, algorithm in chosen.items() if algorithm == "winograd_f2"} == {
        "block1.conv1",
        "block1.conv2",
        "block2.conv2",
    }
    assert chosen["block3.conv1"] == chosen["block3.conv2"] == "im2col"


def test_a_cost_model_decides_but_never_picks_winograd_f6():
    fewest_multiplies = Priced(lambda candidate: candidate.work.multiplies)
    compiled = convopt.compile(RESNET, cost_model=fewest_multiplies)
    layer = next(layer for layer in compiled.layers if layer.name == "block1.conv1")
    verdicts = {verdict.algorithm: verdict for verdict in layer.candidates}
    assert layer.algorithm == "winograd_f4"
    assert verdicts["direct"].cost == layer.macs == 24 * 24 * 32 * 32 * 9
    assert verdicts["winograd_f4"].cost == layer.macs / 4
    assert "only when forced" in verdicts["winograd_f6"].ruled_out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "winograd"}, "unknown algorithm 'winograd'"),
        ({"algorithm": "depthwise"}, "applies to no layer: on 'stem', needs one input"),
        ({"algorithm": {"nothing*": "direct"}}, "no convolution matches"),
        ({"cost_model": "cheap"}, "unknown cost model"),
        ({"cost_model": object()}, "needs a `name`"),
        (
            {"cost_model": Priced(lambda _: math.inf)},
            "'mine' forbids every algorithm for layer 'stem'",
        ),
        ({"cost_model": Priced(lambda _: math.nan)}, "'mine', on layer 'stem'.*nan"),
        ({"cost_model": Priced(lambda _: 1 / 0)}, "'mine', on layer 'stem'.*ZeroDivisionError"),
        ({"disable": ["tidy"]}, "no pass 'tidy'"),
        ({"target": "abacus"}, "unknown target"),
        ({"threads": -1}, "threads must be"),
        ({"input_shapes": {"picture": (1, 3, 96, 96)}}, "no input 'picture'"),
        ({"input_shapes": {"image": (1, 3, 9, 9)}}, "does not fit"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(convopt.ConvoptError, match=message):
        convopt.compile(RESNET, **options)


def test_guesses_follow_named_sizes_and_transposes():
    graph = Graph()
    x = graph.conv(graph.Transpose(graph.input("n", "h", "w", "c"), perm=[0, 3, 1, 2]), 5, 4)
    graph.Add(x, graph.input("n", 4, 1, 1, name="state"))
    compiled = convopt.compile(graph.model(), {"state": (7, 4, 1, 1)})
    assert compiled.provenance.input_shapes["x"] == (7, 224, 224, 5)


def test_a_guessed_shape_that_cannot_work_asks_for_one():
    graph = Graph()
    graph.Add(graph.input("n", 3, "h", "w"), graph.normal(5, 5))
    with pytest.raises(convopt.ConvoptError, match="--input-shape"):
        convopt.compile(graph.model())


def test_a_users_pass_runs_where_it_says():
    seen = []

    class Census:
        name, after = "census", "simplify"

        def run(self, graph, context):
            seen.extend(node.op_type for node in graph)

    convopt.compile(MOBILENET, passes=[Census()])
    assert seen.count("BatchNormalization") == 14


def alike_layers():
    graph = Graph()
    x = graph.input(1, 32, 16, 16)
    for name in "abc":
        x = graph.conv(x, 32, 32, name=name)
    return graph.model()


def test_a_subclass_of_a_built_in_cost_model_can_tell_alike_layers_apart():
    class Picky(Latency):
        def cost(self, candidate, target):
            is_banned = candidate.layer.name == "b" and candidate.algorithm != "direct"
            return math.inf if is_banned else super().cost(candidate, target)

    chosen = algorithms(convopt.compile(alike_layers(), cost_model=Picky()))
    assert [name for name in chosen if chosen[name] == "direct"] == ["b"]


def test_alike_layers_are_priced_once(monkeypatch):
    asked, cost = set(), Latency.cost
    monkeypatch.setattr(
        Latency,
        "cost",
        lambda self, one, target: asked.add(one.layer.name) or cost(self, one, target),
    )
    convopt.compile(alike_layers())
    assert asked == {"a"}

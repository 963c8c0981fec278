"""Choose each convolution's algorithm, and which proposed runs of layers become one step.

Every algorithm that applies is priced by the cost model, and the cheapest wins unless one is
forced. A proposed run is then cut into steps along the cheapest path, where an edge is a chain.
"""

import math
from itertools import count, pairwise

import networkx as nx
import onnx_ir as ir

from convopt.algorithms import ALGORITHMS, Algorithm, plainest
from convopt.compiler.context import Context, Member
from convopt.compiler.records import matches
from convopt.errors import OptionError
from convopt.graph.decisions import Verdict
from convopt.graph.groups import Group, groups_of
from convopt.schedule.stages import algorithm_refusal, link_refusal, stage_for, with_algorithm
from convopt.schedule.steps import Stage

_LONGEST_CHAIN = 3


class SelectAlgorithms:
    name = "select_algorithms"

    def run(self, graph: ir.Graph, context: Context) -> None:
        stages = {group: stage_for(group, context.evaluation) for group in groups_of(graph)}
        members = {group.name: (group, stage) for group, stage in stages.items() if stage}
        forced = _forced_algorithms(members, context)
        for name, (group, stage) in members.items():
            if isinstance(stage.kernel, Algorithm):
                _choose(group, stage, forced.get(name), context)
                members[name] = group, with_algorithm(stage, group.decision.algorithm)
        numbers = count()
        for proposal in context.proposals:
            path = [members[name] for name in proposal if name in members]
            for chain, number in zip(_cheapest_chains(path, context), numbers, strict=False):
                for group, _ in chain:
                    group.decision.step = number


def _forced_algorithms(members: dict[str, Member], context: Context) -> dict[str, str]:
    """A later pattern overrides an earlier one. Each must take effect somewhere."""
    forced: dict[str, str] = {}
    for pattern, algorithm in context.forced.items():
        refusals = {
            name: algorithm_refusal(stage, algorithm)
            for name, (_, stage) in members.items()
            if isinstance(stage.kernel, Algorithm) and matches(name, pattern)
        }
        if not refusals:
            raise OptionError(
                f"{algorithm} applies to no layer: no convolution matches {pattern!r}"
            )
        if all(refusals.values()):
            examples: dict[str | None, str] = {}
            for name, refusal in refusals.items():
                examples.setdefault(refusal, name)
            reasons = "; ".join(f"on {name!r}, {refusal}" for refusal, name in examples.items())
            matching = "" if pattern == "*" else f" that matches {pattern!r}"
            raise OptionError(f"{algorithm} applies to no layer{matching}: {reasons}")
        forced |= {name: algorithm for name, refusal in refusals.items() if not refusal}
    return forced


def _choose(group: Group, stage: Stage, forced: str | None, context: Context) -> None:
    bans = context.bans.get(group.name, {})
    while forced in bans:
        forced = _safer(stage, forced)
    verdicts = [_verdict(group, stage, name, name == forced, context) for name in ALGORITHMS]
    costs = {verdict.algorithm: verdict.cost for verdict in verdicts if verdict.cost is not None}
    ranked, model = sorted(costs, key=costs.__getitem__), context.cost_model.name
    if not ranked and not forced:
        raise OptionError(f"cost model {model!r} forbids every algorithm for layer {group.name!r}")
    decision = group.decision
    decision.candidates, decision.algorithm = verdicts, forced or ranked[0]
    if bans:
        decision.reason = "; ".join(f"fell back from {name}: {why}" for name, why in bans.items())
    elif forced:
        decision.reason = "forced by the algorithm option"
    elif len(ranked) == 1:
        decision.reason = "the only algorithm left"
    elif costs[ranked[0]] == costs[ranked[1]]:
        decision.reason = f"lowest {model} cost, level with {ranked[1]}"
    elif costs[ranked[0]] > 0:
        decision.reason = (
            f"lowest {model} cost; {ranked[1]} is {costs[ranked[1]] / costs[ranked[0]]:.2f}x"
        )
    else:
        decision.reason = f"lowest {model} cost; {ranked[1]} is next"


def _safer(stage: Stage, name: str | None) -> str:
    assert isinstance(stage.kernel, Algorithm) and name is not None
    safer = ALGORITHMS[name].safer
    return plainest(stage.kernel.convolution).name if safer in (None, "direct") else str(safer)


def _verdict(group: Group, stage: Stage, name: str, is_forced: bool, context: Context) -> Verdict:
    if refusal := algorithm_refusal(stage, name) or context.bans.get(group.name, {}).get(name):
        return Verdict(name, ruled_out=refusal)
    if ALGORITHMS[name].reservation and not is_forced:
        return Verdict(name, ruled_out=f"used only when forced: {ALGORITHMS[name].reservation}")
    (candidate,) = context.candidates([(group, with_algorithm(stage, name))])
    cost = context.cost(candidate)
    return (
        Verdict(name, cost)
        if cost < math.inf
        else Verdict(name, ruled_out="forbidden by the cost model")
    )


def _cheapest_chains(path: list[Member], context: Context) -> list[list[Member]]:
    cuts: nx.DiGraph[int] = nx.DiGraph()
    for begin in range(len(path)):
        for end in range(begin + 1, min(begin + _LONGEST_CHAIN, len(path)) + 1):
            if end > begin + 1 and link_refusal(*path[end - 2], *path[end - 1]):
                break
            cuts.add_edge(begin, end, weight=_chain_cost(path[begin:end], context))
    ends = nx.shortest_path(cuts, 0, len(path), "weight", "bellman-ford")
    for end in ends[1:-1]:
        (writer, _), (reader, _) = path[end - 1 : end + 1]
        writer.decision.notes.append(
            f"not fused with {reader.name}: a step that ends here costs less"
        )
    return [path[begin:end] for begin, end in pairwise(ends)]


def _chain_cost(chain: list[Member], context: Context) -> float:
    costs = list(map(context.cost, context.candidates(chain)))
    # A forced algorithm stands even where the cost model forbids it.
    total = sum(cost for cost in costs if cost < math.inf)
    return total + 1e-9 * (abs(total) or 1.0)  # so that a tie goes to fewer steps

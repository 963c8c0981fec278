"""After the passes: put the steps in running order, and complete each layer's decision."""

import heapq
from collections.abc import Sequence
from math import prod

import onnx_ir as ir

from convopt.algorithms import Algorithm
from convopt.compiler.context import Context
from convopt.compiler.pricing import Member, Pricing
from convopt.estimate.computed_products import stand_in
from convopt.graph.decisions import CONVOPT, ONNXRUNTIME
from convopt.graph.groups import Group, groups_of, steps_of
from convopt.graph.nodes import is_standard, name_of, operation_of, permutation, values_read
from convopt.graph.shapes import Evaluation
from convopt.lowering.stages import stage_for
from convopt.operators.qlinear import FLOAT_TYPES, QLINEAR_CONCAT
from convopt.program.layout import Layout
from convopt.program.schedule import Stage, Tensor

_NATIVE_ON_BYTES = ("Concat", "QuantizeLinear", QLINEAR_CONCAT, *FLOAT_TYPES)


def settle(graph: ir.Graph, context: Context) -> None:
    evaluation = context.evaluation
    steps = _fewest_handovers(steps_of(groups_of(graph)), evaluation)
    for number, step in enumerate(steps):
        members = []
        for group in step:
            decision, stage = group.decision, stage_for(group, evaluation)
            decision.step = number
            decision.engine = ONNXRUNTIME if group.head in evaluation.foreign else CONVOPT
            decision.reason = decision.reason or _reason(group, stage, evaluation)
            if stage is not None:
                members.append((group, stage))
                if isinstance(stage.kernel, Algorithm):
                    decision.algorithm = stage.kernel.name
                if stage.layout.value:
                    decision.layout = "NHWC"
        if not members and (copy := _as_a_copy(step[0], evaluation)):
            members.append((step[0], copy))
        if members:
            _record_estimates(members, context.pricing)
        graph.extend(node for group in step for node in group.nodes)  # which moves them to the end


def _record_estimates(members: Sequence[Member], pricing: Pricing) -> None:
    quote = pricing.quote(members)
    for index, (group, _) in enumerate(members):
        estimate, energy = quote.estimates[index], quote.energies[index]
        # A cost model's own joules are divided up as the built-in ones are.
        scale = (estimate.joules or 0) / energy.joules if energy.joules else 1
        group.decision.seconds = estimate.seconds
        group.decision.scratch_bytes = quote.scratch_bytes
        group.decision.energy = {part: value * scale for part, value in energy.breakdown.items()}


def _reason(group: Group, stage: Stage | None, evaluation: Evaluation) -> str:
    if group.head in evaluation.foreign:
        return f"handed to onnxruntime: {evaluation.foreign[group.head]}"
    if stage is not None:
        return f"runs on the {stage.kernel.name} kernel"
    if evaluation.of(group.result).value is not None:
        return "worked out once for each input shape"
    if _is_view(group):
        return "a view of its input, which moves no data"
    if _shares_channels(group, evaluation):
        return "its parts lie within the channels of the whole, so it seldom needs a copy"
    return (
        "runs as a NumPy function"
        if runs_in_numpy(group, evaluation)
        else "runs as generated loops"
    )


def _is_view(group: Group) -> bool:
    renames_axes = permutation(group.head) is not None and group.decision.layout == "NHWC"
    is_one_move = len(group.epilogue) == len(group.prologue[:1])  # alone, or between DQ and Q
    return is_one_move and (operation_of(group.head).operator.is_view or renames_axes)


def _shares_channels(group: Group, evaluation: Evaluation) -> bool:
    """A Concat, Split or Slice along channels. A part cannot lie within two wholes."""
    head, cuts = group.head, ("Slice", "Split")
    if group.decision.layout != "NHWC" or not is_standard(head, "Concat", *cuts):
        return False
    makers = filter(None, (value.producer() for value in head.inputs if value))
    before, after = (evaluation.of(value).shape for value in (head.inputs[0], group.result))
    is_along_channels = (before[0], before[2:]) == (after[0], after[2:])
    return is_along_channels and not any(is_standard(node, *cuts) for node in makers)


def runs_in_numpy(group: Group, evaluation: Evaluation) -> bool:
    """Whether a layer that has no kernel also has no generated loops, even in a native session."""
    operation, result = operation_of(group.head), evaluation.of(group.result)
    operator = operation.operator
    if result.value is not None or not operator.rule or not operator.has_function:
        return False
    if any(evaluation.of(group.head.inputs[index]).value is None for index in operator.tables):
        return True
    keeps_bytes = group.prologue or operation.op_type in _NATIVE_ON_BYTES
    return not operator.is_composite or (result.dtype != "float32" and not keeps_bytes)


def _as_a_copy(group: Group, evaluation: Evaluation) -> Stage | None:
    """To price a layer that has no kernel: one pass over the larger of its input and its output."""
    if (
        group.head in evaluation.foreign
        or evaluation.of(group.result).value is not None
        or _is_view(group)
        or _shares_channels(group, evaluation)
    ):
        return None
    name = max(
        map(name_of, (group.result, *group.head.inputs[:1])),
        key=lambda name: prod(evaluation.facts[name].shape),
    )
    return Stage(
        group.name,
        stand_in(group, evaluation, evaluation.facts[name].shape),
        Layout.PLAIN,
        len(evaluation.facts[name].shape),
        Tensor(name),
        Tensor(name),
    )


def _fewest_handovers(steps: Sequence[list[Group]], evaluation: Evaluation) -> list[list[Group]]:
    """The given order, except that one engine goes on while it has a step that is ready."""
    owners = {
        node: index for index, step in enumerate(steps) for group in step for node in group.nodes
    }
    readers: list[list[int]] = [[] for _ in steps]
    waiting = [0] * len(steps)
    for node, index in owners.items():
        for value in values_read(node):
            writer = owners.get(value.producer(), index)  # type: ignore[arg-type]
            if writer != index:
                readers[writer].append(index)
                waiting[index] += 1

    is_foreign = [step[0].head in evaluation.foreign for step in steps]
    ready = {
        side: [
            index for index, count in enumerate(waiting) if not count and is_foreign[index] == side
        ]
        for side in (False, True)
    }
    order, side = [], False
    while any(ready.values()):
        side = side if ready[side] else not side
        index = heapq.heappop(ready[side])
        order.append(steps[index])
        for reader in readers[index]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready[is_foreign[reader]], reader)
    return order

"""Lowering: from nodes and their decisions to a schedule.

Decisions were made at one input shape. Whatever they ask that does not hold at the shapes in hand,
such as a residual that now broadcasts, is taken apart here, so a schedule is always right.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from convopt.algorithms import Algorithm, plainest
from convopt.arithmetic.epilogue import Epilogue
from convopt.errors import ShapeError
from convopt.graph.groups import Group, groups_of, steps_of
from convopt.graph.nodes import name_of, operation_of
from convopt.graph.shapes import Evaluation
from convopt.kernels.passthrough import ToChannelsFirst, ToChannelsLast
from convopt.kernels.pooling import GlobalAveragePool
from convopt.operators import Fact, Operation
from convopt.schedule.layout import Layout, with_rank
from convopt.schedule.stages import averages_pixels, link_refusal, stage_for
from convopt.schedule.steps import Call, Chain, Schedule, Stage, Step, Tensor

# An image's first layer divides among threads by rows. A wide one may not, which a chain requires.
_MOST_CHAINED_CHANNELS = 16


def lower(
    nodes: Sequence[ir.Node],
    evaluation: Evaluation,
    inputs: Sequence[str],
    outputs: Sequence[str],
    *,
    transforms: bool = True,
) -> Schedule:
    """Without `transforms`, no layer uses an algorithm that would spread a NaN."""
    lowering = _Lowering(evaluation, inputs, transforms)
    for step in steps_of(groups_of(nodes)):
        lowering.add_step(step)
    results = [lowering.read(Tensor(name)) for name in outputs]
    steps = _chain_conversions(lowering.steps, results)
    read = {tensor.name for step in steps for tensor in step.inputs if tensor.name} | {*outputs}
    constants = {name: evaluation.facts[name] for name in read if lowering.is_constant(name)}
    return Schedule(tuple(steps), tuple(map(Tensor, inputs)), tuple(outputs), constants)


class _Lowering:
    def __init__(self, evaluation: Evaluation, inputs: Sequence[str], transforms: bool) -> None:
        self.steps: list[Step] = []
        self._evaluation, self._transforms = evaluation, transforms
        self._layouts = {name: [Layout.PLAIN] for name in inputs}  # in which each tensor exists

    def is_constant(self, name: str) -> bool:
        return self._evaluation.facts[name].constant is not None

    def add_step(self, groups: Sequence[Group]) -> None:
        chain: list[tuple[Group, Stage]] = []
        for group in groups:
            stage = stage_for(group, self._evaluation)
            if chain and (stage is None or link_refusal(*chain[-1], group, stage)):
                self._add_chain([member for _, member in chain])
                chain = []
            if stage is not None:
                chain.append((group, stage))
            elif len(group.nodes) > 1:
                for node in group.nodes:
                    self.add_step([Group(node)])
            else:
                self._add_call(group)
        if chain:
            self._add_chain([member for _, member in chain])

    def read(self, wanted: Tensor) -> Tensor:
        """Make a tensor exist in a layout. Constants are laid out by the executor."""
        if (
            not wanted.name
            or self.is_constant(wanted.name)
            or wanted.layout in self._layouts[wanted.name]
        ):
            return wanted
        shape, to_plain = self._evaluation.facts[wanted.name].shape, wanted.layout is Layout.PLAIN
        source = (
            Tensor(wanted.name, self._layouts[wanted.name][0])
            if to_plain
            else self.read(Tensor(wanted.name))
        )
        layout = source.layout if to_plain else wanted.layout
        dtype = self._evaluation.facts[wanted.name].dtype.name
        kernel = (ToChannelsFirst if to_plain else ToChannelsLast)(
            with_rank(shape, layout.value)[1], dtype
        )
        self._append(
            Chain(
                (
                    Stage(
                        wanted.name,
                        kernel,
                        layout,
                        len(shape),
                        source,
                        wanted,
                        Epilogue(dtype=dtype),
                    ),
                )
            )
        )
        return wanted

    def _append(self, step: Step) -> None:
        self.steps.append(step)
        for tensor in step.outputs:
            self._layouts.setdefault(tensor.name, []).append(tensor.layout)

    def _add_chain(self, stages: Sequence[Stage]) -> None:
        chain = Chain(tuple(map(self._permitted, stages)))
        for tensor in chain.inputs:
            self.read(tensor)
        self._append(chain)

    def _permitted(self, stage: Stage) -> Stage:
        if self._transforms or not (
            isinstance(stage.kernel, Algorithm) and stage.kernel.spreads_nan
        ):
            return stage
        return replace(stage, kernel=plainest(stage.kernel.convolution))

    def _add_call(self, group: Group) -> None:
        node, facts = group.head, self._evaluation.facts
        if node in self._evaluation.foreign:
            raise ShapeError(
                f"node {node.name!r} ({node.op_type}): {self._evaluation.foreign[node]}"
            )
        if all(self.is_constant(name_of(value)) for value in node.outputs):
            return
        if averages_pixels(node, facts):
            self._add_flat_mean(node)
            return
        operation = operation_of(node)

        def placed(value: ir.Value | None) -> Tensor:
            fact = facts.get(name_of(value))
            is_map = fact is not None and len(fact.shape) in (3, 4) and fact.dtype == "float32"
            if (
                fact is None
                or not is_map
                or group.decision.layout != "NHWC"
                or operation.operator.is_view
            ):
                return Tensor(name_of(value))
            return Tensor(name_of(value), Layout(len(fact.shape)))

        inputs = [placed(value) for value in node.inputs]
        if operation.operator.reads_data:
            inputs = [self.read(tensor) for tensor in inputs]
        self._append(Call(group.name, operation, tuple(inputs), tuple(map(placed, node.outputs))))

    def _add_flat_mean(self, node: ir.Node) -> None:
        """A ReduceMean that drops the pixel axes is a global pool, and a view of its result."""
        source, result = name_of(node.inputs[0]), name_of(node.outputs[0])
        shape, dtype, *_ = self._evaluation.facts[source]
        layout, pooled = Layout(len(shape)), f"{result}\0pooled"
        self._evaluation.facts[pooled] = Fact((*shape[:2], 1, 1)[: len(shape)], dtype)
        tensors = Tensor(source, layout), Tensor(pooled, layout)
        self._add_chain(
            [Stage(name_of(node), GlobalAveragePool(shape[1]), layout, len(shape), *tensors)]
        )
        flatten = Operation("Flatten", opset=1)
        self._append(Call(name_of(node), flatten, (self.read(Tensor(pooled)),), (Tensor(result),)))


def _chain_conversions(steps: Sequence[Step], outputs: Sequence[Tensor]) -> list[Step]:
    """Put a conversion at the head of the one chain that reads it, to save storing its result."""
    readers = Counter([*outputs, *(tensor for step in steps for tensor in step.inputs)])
    joined: list[Step] = []
    for step in steps:
        previous = joined[-1] if joined else None
        if (
            isinstance(previous, Chain)
            and isinstance(step, Chain)
            and isinstance(conversion := previous.stages[-1].kernel, ToChannelsLast)
            and previous.stages[0].rank == previous.stages[0].layout.value
            and previous.outputs[0] == step.inputs[0]
            and readers[step.inputs[0]] == 1
            and step.stages[0].kernel.reads_strips
            and conversion.channels <= _MOST_CHAINED_CHANNELS
        ):
            step = Chain(previous.stages + step.stages)
            joined.pop()
        joined.append(step)
    return joined

"""Judging one step against the reference."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from convopt.comparison import DEFAULT_TOLERANCE, Comparison, compare, says_nothing, tolerance_for
from convopt.compiled import CompiledModel
from convopt.executors.program import Backend, Program
from convopt.graph.decisions import CONVOPT
from convopt.graph.groups import Group
from convopt.graph.nodes import SQUASHING, is_standard, name_of, sole_reader, values_read
from convopt.operators import Operation
from convopt.schedule.integer_layers import IntegerLayer, integer_layer
from convopt.verification.float64 import in_float64
from convopt.verification.integers import judge_integers
from convopt.verification.reference import Reference
from convopt.verification.report import StepRow

_SATURATED_SLOPE = 1e-3


def float_twin(group: Group) -> str:
    """What onnxruntime's quantiser called an integer layer's result in the float model."""
    return (
        name_of(group.nodes[-1].inputs[0])
        if group.prologue
        else name_of(group.result).removesuffix("_quantized")
    )


@dataclass(frozen=True)
class StepJudge:
    compiled: CompiledModel
    backend: Backend
    reference: Reference
    real_run: Mapping[str, Any]  # the feed, and every tensor that a step stored

    def row(self, step: Sequence[Group]) -> StepRow:
        decision, result = step[0].decision, step[-1].result
        row = StepRow(
            decision.step or 0,
            tuple(group.name for group in step),
            tuple(group.decision.algorithm for group in step),
            decision.engine or CONVOPT,
            name_of(result),
        )
        nodes = [node for group in step for node in group.nodes]
        row = (
            self._judged(row, step, nodes)
            if row.engine == CONVOPT
            else self._handed_over(row, step[0])
        )
        if row.passed is False:
            row = replace(row, failed_layer=self._wrong_alone(row, step[:-1]) or step[-1].name)
        return row

    def saturated_input(self, node: ir.Node) -> ir.Value | None:
        """The input of a Sigmoid or Softmax that is so flat here that its output says little."""
        y, source = self.reference.values.get(name_of(node.outputs[0])), (*node.inputs, None)[0]
        if not is_standard(node, *SQUASHING) or y is None or not y.size or not self.matches(source):
            return None
        slopes = y * (1 - y) if node.op_type == "Sigmoid" else (y * (1 - y)).max(keepdims=True)
        return source if np.median(slopes) < _SATURATED_SLOPE else None

    def run(
        self, nodes: Sequence[ir.Node], wanted: Sequence[ir.Value], *, alone: bool
    ) -> dict[str, Any]:
        """Some nodes by themselves: fed the reference's inputs, or those of the real run."""
        return self._program(nodes, wanted).run(self._inputs(nodes, alone))

    def _program(self, nodes: Sequence[ir.Node], wanted: Sequence[ir.Value]) -> Program:
        return Program(self.compiled.model, self.compiled.evaluation, self.backend, nodes, wanted)

    def _handed_over(self, row: StepRow, group: Group) -> StepRow:
        """Agreement here says nothing of convopt, but a fold or another model can differ."""
        accumulated = self._against_reference(self.real_run, group.result)
        row = replace(row, accumulated=accumulated, note="run by onnxruntime")
        if accumulated is None or accumulated.relative <= DEFAULT_TOLERANCE:
            return row
        alone = self._against_reference(
            self.run(group.nodes, [group.result], alone=True), group.result
        )
        differs = alone is not None and alone.relative > tolerance_for(
            self.reference.spreads[row.tensor], self.real_run[row.tensor]
        )
        return replace(row, alone=alone, passed=False if differs else None)

    def _judged(self, row: StepRow, step: Sequence[Group], nodes: Sequence[ir.Node]) -> StepRow:
        outputs = [value for value in nodes[-1].outputs if value.name in self.real_run]
        last = step[-1]
        layer = integer_layer(last, self.compiled.evaluation)
        if layer and layer.y and not self.matches(last.result):
            return self._against_float_model(row, last, layer, nodes)
        outputs = [value for value in outputs or nodes[-1].outputs if self.matches(value)]
        if not outputs:
            return replace(row, note="the reference has no tensor of this name")
        values = self.run(nodes, outputs, alone=True)
        if any(value.name not in values for value in outputs):
            return replace(row, note="a constant")
        comparisons = {
            value: compare(values[name_of(value)], self.reference.values[name_of(value)])
            for value in outputs
        }
        result = max(comparisons, key=lambda value: comparisons[value].relative)
        name, alone = name_of(result), comparisons[result]
        row = replace(
            row,
            alone=alone,
            accumulated=self._against_reference(self.real_run, result),
            spread=self.reference.spreads[name],
        )
        if values[name].dtype.kind != "f":
            return self._as_integers(row, step, values)

        if alone.relative == 0 and says_nothing(values[name]):
            return replace(row, note="the reference has no finite value here")
        if any(group.decision.error is not None for group in step):
            return replace(row, note="lossy: the error budget judges it at the outputs")
        tolerance = tolerance_for(0, values[name])
        if any(row.algorithms) or alone.relative > tolerance:
            truth = in_float64(self.reference.tensors[name], self._inputs(nodes, alone=True))
            if truth is not None:
                ours, theirs = (
                    compare(side[name], truth).relative for side in (values, self.reference.values)
                )
                row = replace(row, error_to_float64=ours, reference_error_to_float64=theirs)
        if (before := self.saturated_input(nodes[-1])) is None:
            if (
                row.error_to_float64 is not None
                and row.error_to_float64 <= tolerance < alone.relative
            ):
                return replace(
                    row,
                    passed=True,
                    tolerance=tolerance,
                    note="onnxruntime is the one that departs from float64",
                )
            return replace(row, passed=alone.relative <= tolerance, tolerance=tolerance)
        inner = self._against_reference(self.run(nodes[:-1], [before], alone=True), before)
        passed = alone.absolute <= tolerance and (inner is None or inner.relative <= tolerance)
        note = f"its {nodes[-1].op_type} is saturated, so the value before it is judged"
        return replace(row, passed=passed, tolerance=tolerance, alone=inner or alone, note=note)

    def _as_integers(self, row: StepRow, step: Sequence[Group], values: dict[str, Any]) -> StepRow:
        if len(step) == 1:
            reference = self.reference.values[row.tensor]
            return judge_integers(row, step[0], self.compiled.evaluation, values, reference)
        # One quantum in a chain's first layer may become several. So each layer is judged alone,
        # and the chain must give just what its layers give one after another.
        rows = [
            self._judged(replace(row, tensor=name_of(group.result)), [group], group.nodes)
            for group in step
        ]
        apart = dict(values)
        for group in step:
            self._program(group.nodes, [group.result]).run(apart)
        is_same = np.array_equal(apart[row.tensor], values[row.tensor])
        notes = [note for each in rows for note in each.note.split("; ") if note]
        return replace(
            row,
            passed=is_same and all(each.passed is not False for each in rows),
            tolerance=0.0,
            note="; ".join(dict.fromkeys(notes)),
        )

    def _against_float_model(
        self, row: StepRow, last: Group, layer: IntegerLayer, nodes: Sequence[ir.Node]
    ) -> StepRow:
        assert layer.y is not None
        twin = self.reference.values.get(float_twin(last))
        if twin is None or last.result.name not in self.real_run:
            return replace(row, note="the reference has no tensor of this name")
        accumulated = compare(
            Operation("DequantizeLinear", 13).run(
                [self.real_run[name_of(last.result)], layer.y.scale, layer.y.zero]
            )[0],
            twin,
        )
        passed = accumulated.relative <= DEFAULT_TOLERANCE
        return replace(
            row,
            passed=passed,
            accumulated=accumulated,
            tolerance=DEFAULT_TOLERANCE,
            note="dequantised, against the float model",
        )

    def _wrong_alone(self, row: StepRow, groups: Sequence[Group]) -> str | None:
        """The first of some fused layers that is wrong when run by itself."""
        for group in groups:
            fresh = replace(row, passed=None, tensor=name_of(group.result))
            if self._judged(fresh, [group], group.nodes).passed is False:
                return group.name
        return None

    def _inputs(self, nodes: Sequence[ir.Node], alone: bool) -> dict[str, Any]:
        made, inputs = {value for node in nodes for value in node.outputs}, {}
        for value in {value for node in nodes for value in values_read(node)} - made:
            name = name_of(value)
            if alone and self.matches(value) and self._is_usable(name):
                inputs[name] = self.reference.values[name]
            elif name in self.real_run:
                inputs[name] = self.real_run[name]
        return inputs

    def _is_usable(self, name: str) -> bool:
        """Another model's tensor of the same name may be of another shape or type."""
        theirs = self.reference.values[name]
        ours = self.real_run.get(name, theirs)
        return all(
            getattr(ours, key, None) == getattr(theirs, key, None) for key in ("dtype", "shape")
        )

    def _against_reference(self, values: Mapping[str, Any], value: ir.Value) -> Comparison | None:
        name = name_of(value)
        return (
            compare(values[name], self.reference.values[name])
            if name in values and self.matches(value)
            else None
        )

    def matches(self, value: ir.Value | None) -> bool:
        """Whether the reference has this tensor, and not just another under its name.

        An optimiser may fold a BatchNormalization yet keep the name of the value before it, and a
        quantiser drops a Relu and gives its name to the value before that.
        """
        if (
            value is None
            or value.name not in self.reference.values
            or value.name not in self.reference.tensors
        ):
            return False
        twin = self.reference.tensors[name_of(value)]

        def read_by(each: ir.Value, op_type: str) -> bool:
            return any(is_standard(node, op_type) for node in each.consumers())

        was_folded = (
            sole_reader(twin)
            and read_by(twin, "BatchNormalization")
            and not read_by(value, "BatchNormalization")
        )
        return not was_folded and read_by(value, "QuantizeLinear") <= read_by(
            twin, "QuantizeLinear"
        )

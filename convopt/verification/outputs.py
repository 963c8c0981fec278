"""Judging the outputs of the real run, in which the steps' errors have added up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from convopt.comparison import WIDEST_TOLERANCE, compare, says_nothing, tolerance_for
from convopt.graph.groups import Group
from convopt.graph.nodes import is_standard, name_of, squashed, values_read
from convopt.verification.report import OutputRow, StepRow
from convopt.verification.steps import StepJudge

# Rounding leaves few values, those near zero, off by this many tolerances of their own size.
_LOOSENESS, _MOST_LOOSE = 100, 0.1


@dataclass(frozen=True)
class OutputJudge:
    judge: StepJudge
    steps: Sequence[list[Group]]
    rows: Sequence[StepRow]

    def row(self, output: ir.Value) -> OutputRow:
        node = squashed(output)
        if node is not None and (before := self.judge.saturated_input(node)) is not None:
            nodes = next(nodes for nodes in self._nodes if node in nodes)
            values = self.judge.run(nodes[:-1], [before], alone=False)
            row = self._compared(before, {**self.judge.real_run, **values}[name_of(before)])
            return _instead(row, output, f"judged before its saturated {node.op_type}")
        row = self._as_run(output)
        return row if row.passed else self._around_ties(output) or row

    def _as_run(self, value: ir.Value) -> OutputRow:
        return self._compared(value, self.judge.real_run[name_of(value)])

    def _compared(self, value: ir.Value, ours: object) -> OutputRow:
        name, reference = name_of(value), self.judge.reference
        comparison, spread = compare(ours, reference.values[name]), reference.spreads[name]
        budget = self.judge.compiled.provenance.budget
        usual = tolerance_for(0, ours)
        usual = max(usual, budget.max_error) if usual and budget else usual
        doubt, source = spread, "own spread"
        if comparison.relative > usual and (error := self._reference_error(value)) > spread:
            doubt, source = error, "error against float64"
        tolerance = max(usual, tolerance_for(doubt, ours))
        passed: bool | None = comparison.relative <= tolerance
        note = f"the tolerance is ten times onnxruntime's {source}" if tolerance > usual else ""
        if note and tolerance == WIDEST_TOLERANCE and comparison.relative <= 10 * doubt:
            passed, note = None, f"onnxruntime's {source} is too large to judge by"
        elif passed and says_nothing(reference.values[name]):
            passed = None
        return OutputRow(name, passed, comparison, spread, tolerance, note)

    def _reference_error(self, value: ir.Value) -> float:
        """In those of its steps where onnxruntime was the one to depart from float64."""
        departures = {
            nodes[-1]: row.reference_error_to_float64 or 0
            for row, nodes in zip(self.rows, self._nodes, strict=True)
            if row.passed and row.alone and row.alone.relative > (row.tolerance or 0)
        }
        return max((departures.get(node, 0) for node in _ancestors(value)), default=0)

    def _around_ties(self, output: ir.Value) -> OutputRow | None:
        """Rounding can decide a near tie, as in ArgMax or NonMaxSuppression, either way.

        So the floats before such a node must be within the tolerance, and what comes after it
        must give the reference's output when it is fed the reference's floats.
        """
        ancestors, after, made = _ancestors(output), [], set[ir.Value]()
        for nodes in self._nodes:
            is_later = any(value in made for node in nodes for value in values_read(node))
            if nodes[-1] in ancestors and (is_later or any(map(self._decides, nodes))):
                after += nodes
                made.update(value for node in nodes for value in node.outputs)
        read = dict.fromkeys(value for node in after for value in values_read(node))
        before = [value for value in read if value not in made and self._is_computed(value)]
        if not before or not all(map(self.judge.matches, before)):
            return None
        again = self.judge.run(after, [output], alone=True)[name_of(output)]
        tolerance = tolerance_for(0, again)
        if compare(again, self.judge.reference.values[name_of(output)]).relative > tolerance:
            return replace(self._as_run(output), passed=False, tolerance=tolerance, note="")
        worst = max(
            map(self._value_by_value, before),
            key=lambda row: (row.passed is False, row.comparison.relative),
        )
        deciding = next(filter(self._decides, after)).op_type
        return _instead(worst, output, f"judged before its {deciding}, where near ties differ")

    def _value_by_value(self, value: ir.Value) -> OutputRow:
        """A huge value, such as a mask's, must not excuse errors in those that are compared."""
        row, name = self._as_run(value), name_of(value)
        ours, theirs = self.judge.real_run[name], self.judge.reference.values[name]
        if row.passed and row.comparison.absolute and isinstance(theirs, np.ndarray):
            differ = (ours != theirs) & np.isfinite(theirs)
            errors = np.abs(ours[differ] - theirs[differ])
            if np.mean(errors > _LOOSENESS * row.tolerance * np.abs(theirs[differ])) > _MOST_LOOSE:
                return replace(row, passed=False, note="its smaller values are far off")
        return row

    def _decides(self, node: ir.Node) -> bool:
        """Whether it makes whole numbers, truth values or text of computed floats."""

        def kind(value: ir.Value) -> str:
            array = self.judge.real_run.get(name_of(value))
            return array.dtype.kind if isinstance(array, np.ndarray) else ""

        return (
            not is_standard(node, "Shape", "Size")
            and any(kind(value) == "f" for value in values_read(node))
            and any(kind(value) not in ("f", "") for value in node.outputs)
        )

    def _is_computed(self, value: ir.Value) -> bool:
        return value.producer() is not None and value.name in self.judge.real_run

    @cached_property
    def _nodes(self) -> list[list[ir.Node]]:
        """Of each step."""
        return [[node for group in step for node in group.nodes] for step in self.steps]


def _instead(row: OutputRow, output: ir.Value, note: str) -> OutputRow:
    return replace(row, name=name_of(output), note="; ".join(filter(None, [note, row.note])))


def _ancestors(value: ir.Value) -> set[ir.Node]:
    found, values = set(), [value]
    while values:
        if (node := values.pop().producer()) is not None and node not in found:
            found.add(node)
            values += values_read(node)
    return found

"""Judging the outputs of the real run, in which the steps' errors have added up."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import isfinite
from typing import Any

import numpy as np
import onnx_ir as ir

from convopt.arithmetic.primitives import Array
from convopt.comparison import (
    DEFAULT_TOLERANCE,
    FLOAT16_ROUNDING,
    WIDEST_TOLERANCE,
    Comparison,
    compare,
    largest,
    over_largest,
    says_nothing,
    tolerance_for,
)
from convopt.graph.decisions import ONNXRUNTIME
from convopt.graph.nodes import REARRANGING, is_standard, name_of, squashed, values_read
from convopt.verification.bounds import magnifies
from convopt.verification.floats import only_copies
from convopt.verification.joined import joined_parts, part_masks
from convopt.verification.report import OutputRow, StepRow
from convopt.verification.runs import Runs, inputs_of, nodes_of
from convopt.verification.steps import StepJudge

# Rounding puts only values near zero off by 100 tolerances of their own size. If over a tenth of
# the values that differ are so far off, that shows a fault.
_LOOSENESS, _MOST_LOOSE = 100, 0.1
_USUAL_ERROR = 1e-6  # of a tensor in the real run, over its largest value
_MERE_ROUNDING = 2e-5  # An error up to this, before a step that magnifies it, is only rounding.
_BFLOAT16_ROUNDING = 2.0**-8
_NEAR_DENORMAL = 1e-34
_SELECTING = (*REARRANGING, "Gather", "Slice", "Split")


def needed_for_outputs(runs: Runs) -> Iterator[ir.Value]:
    """The tensors that show whether an output is saturated, and what it was before that."""
    steps = {nodes[-1]: nodes for nodes in map(nodes_of, runs.steps)}
    for output in runs.compiled.model.graph.outputs:
        for part in joined_parts(output):
            if (node := squashed(part, _SELECTING)) in steps:
                yield from filter(None, (*node.inputs, *node.outputs, *inputs_of(steps[node])))


@dataclass(frozen=True)
class OutputJudge:
    runs: Runs
    rows: Sequence[StepRow]
    by_steps_alone: bool

    def row(self, output: ir.Value) -> OutputRow:
        row = self._against_reference(output)
        if self.by_steps_alone:
            row = replace(row, passed=None, note="")
        # The row may rest on the steps' values, which the session's own output must then match.
        if row.passed is not False and self._departs_from_steps(output):
            note = "the session does not give what its steps give one after another"
            return replace(self._as_run(output), passed=False, note=note)
        return row

    def _departs_from_steps(self, output: ir.Value) -> bool:
        name, runs = name_of(output), self.runs
        ours = runs.outputs[name]
        if name not in runs.ours or runs.reference.to_optimised[name].identical == 1:
            return False
        comparison = compare(ours, runs.ours[name])
        if comparison.relative <= tolerance_for(0, ours) or self._as_run(output).passed:
            return False
        if any(map(self._rounds_in_onnxruntime, _ancestors(output))):
            # Its fusions, and so its roundings, change when the tensors between are asked for.
            is_alike = getattr(ours, "shape", None) == getattr(runs.ours[name], "shape", ())
            return is_alike and not isfinite(comparison.absolute)
        return True

    def _rounds_in_onnxruntime(self, node: ir.Node) -> bool:
        is_handed_over = node in self._rows and self._rows[node].engine == ONNXRUNTIME
        is_exact = only_copies([node]) or all(self._kind(each) in "biu" for each in node.outputs)
        return is_handed_over and not is_exact

    def _against_reference(self, output: ir.Value) -> OutputRow:
        name, row = name_of(output), self._as_run(output)
        to_optimised = self.runs.reference.to_optimised[name]
        is_identical = 1 in (row.comparison.identical, to_optimised.identical)
        before = self._before_saturation(squashed(output))
        if before and (before.passed is not False or not is_identical):
            return _instead(before, output)
        if row.passed is False and to_optimised.relative <= row.tolerance:
            # Its optimiser drops a live Dropout, for one, in the parts that convopt hands over too.
            note = "it agrees with optimised onnxruntime"
            return replace(row, passed=True, comparison=to_optimised, note=note)
        if row.passed is not False and not (is_identical or self.runs.compiled.provenance.budget):
            row = self._wrong_part(output, self.runs.outputs[name]) or row
        return row if row.passed or is_identical else self._around_ties(output) or row

    def _before_saturation(self, node: ir.Node | None) -> OutputRow | None:
        if node is None or (before := StepJudge(self.runs).saturated_input(node)) is None:
            return None
        nodes = self._steps[node]
        name, values = name_of(before), self.runs.run(nodes[:-1], [before], alone=False)
        row = self._compared(before, {**self.runs.ours, **values}[name], self.runs.theirs[name])
        return _noted(row, f"judged before its saturated {node.op_type}")

    def _wrong_part(self, output: ir.Value, ours: Any) -> OutputRow | None:
        """The first of the tensors that a Concat joined to be wrong on its own scale."""
        theirs = self.runs.reference.outputs[name_of(output)]
        if not isinstance(ours, np.ndarray) or ours.dtype.kind != "f":
            return None
        facts = self.runs.compiled.evaluation.facts | self.runs.forms
        for part, mask in part_masks(output, facts):
            if mask.shape == ours.shape == np.shape(theirs):
                row = self._part_row(part, ours[mask], theirs[mask])
                if row.passed is False:
                    return _instead(_noted(row, f"of its part {part.name!r}"), output)
        return None

    def _part_row(self, part: ir.Value, ours: Array, theirs: Array) -> OutputRow:
        node, comparison = squashed(part, _SELECTING), compare(ours, theirs)
        if before := self._before_saturation(node):
            # A Sigmoid or a Softmax is flatter than 1, so it cannot make an error larger.
            limit = max(tolerance_for(0, ours), before.comparison.absolute)
            if before.passed is False or comparison.absolute <= limit:
                return before
        elif node and (whole := self.runs.theirs.get(name_of(node.outputs[0]))) is not None:
            relative = over_largest(comparison.absolute, largest(whole))
            comparison = replace(comparison, relative=min(relative, comparison.relative))
        return self._compared(part, ours, theirs, comparison)

    def _as_run(self, value: ir.Value) -> OutputRow:
        return self._compared(value, *self._sides(name_of(value)))

    def _sides(self, name: str) -> tuple[Any, Any]:
        if name in self.runs.outputs:
            return self.runs.outputs[name], self.runs.reference.outputs[name]
        return self.runs.ours[name], self.runs.theirs[name]

    def _compared(
        self, value: ir.Value, ours: Any, theirs: Any, comparison: Comparison | None = None
    ) -> OutputRow:
        name, runs, comparison = name_of(value), self.runs, comparison or compare(ours, theirs)
        spread = max(runs.spreads.get(name, 0), runs.reference.spreads.get(name, 0))
        budget = runs.compiled.provenance.budget
        usual = tolerance_for(0, ours)
        usual = max(usual, budget.max_error) if usual and budget else usual
        doubts = {"onnxruntime's own spread": spread}
        if comparison.relative > usual:
            doubts["onnxruntime's error against float64"] = self._reference_error(value)
            doubts["the rounding of a 16-bit float tensor before it"] = self._half_rounding(value)
            doubts["the rounding of terms that cancel"] = self._cancelling_error(value)
        source = max(doubts, key=lambda each: doubts[each] if isfinite(doubts[each]) else -1)
        tolerance = max(usual, tolerance_for(doubts[source], ours))
        passed: bool | None = comparison.relative <= tolerance
        note = f"the tolerance is ten times {source}" if tolerance > usual else ""
        if note and tolerance == WIDEST_TOLERANCE and comparison.relative <= 10 * doubts[source]:
            passed, note = None, f"{source} is too large to judge by"
        elif passed and says_nothing(theirs):
            passed = None
        elif not passed and (cause := self._why_unjudged(value, ours, theirs)):
            passed, note = None, cause
        return OutputRow(name, passed, comparison, spread, tolerance, note)

    def _why_unjudged(self, value: ir.Value, ours: Any, theirs: Any) -> str | None:
        """Why comparing this value would show nothing, so that only the steps can be judged."""
        if not self._session_follows_steps:
            return None
        if self._reference_error(value) >= WIDEST_TOLERANCE:
            return "onnxruntime is far from float64 in a step before it"
        if node := next(filter(self._magnified, _ancestors(value, self._departs)), None):
            steep = next(filter(magnifies, self._steps[node]))
            return f"a {steep.op_type} before it magnifies rounding"
        is_float = all(getattr(side, "dtype", None) == np.float32 for side in (ours, theirs))
        if is_float and all((np.abs(side) < _NEAR_DENORMAL).all() for side in (ours, theirs)):
            return "its values are sums of denormals, which native code takes for zero"
        return None

    def _magnified(self, last: ir.Node) -> bool:
        """Whether the step that ends in this node made a large error of mere rounding."""
        row = self._rows.get(last)
        if not row or not row.accumulated or row.passed is False:
            return False
        nodes = self._steps[last]
        earlier = (self._rows.get(node) for each in inputs_of(nodes) if (node := each.producer()))
        return any(map(magnifies, nodes)) and all(
            each and each.accumulated and each.accumulated.relative <= _MERE_ROUNDING
            for each in earlier
        )

    def _departs(self, node: ir.Node) -> bool:
        """Whether the real run is not known to be within the tolerance after this node."""
        row = self._rows.get(node)
        return not (row and row.accumulated and row.accumulated.relative <= DEFAULT_TOLERANCE)

    @cached_property
    def _session_follows_steps(self) -> bool:
        """Whether the session gave what the steps that were judged gave."""
        return all(
            compare(array, self.runs.ours[name]).relative <= DEFAULT_TOLERANCE
            for name, array in self.runs.outputs.items()
            if name in self.runs.ours
        )

    def _reference_error(self, value: ir.Value) -> float:
        """onnxruntime's largest error in an earlier step where only it departs from float64."""
        rows = filter(None, map(self._rows.get, _ancestors(value)))
        departures = (
            row.reference_error_to_float64 or 0
            for row in rows
            if row.passed
            and row.alone
            and row.alone.relative > (row.tolerance or 0) >= (row.error_to_float64 or 0)
        )
        return max(departures, default=0)

    def _half_rounding(self, value: ir.Value) -> float:
        """convopt rounds each 16-bit float tensor, where onnxruntime may carry on in float32."""
        names = [name_of(each) for node in _ancestors(value) for each in node.outputs]
        if any(self.runs.element_type(name) == ir.DataType.BFLOAT16 for name in names):
            return _BFLOAT16_ROUNDING
        forms = filter(None, map(self.runs.forms.get, names))
        return FLOAT16_ROUNDING if any(form.dtype == np.float16 for form in forms) else 0

    def _cancelling_error(self, value: ir.Value) -> float:
        """The rounding that is left where terms cancel, if it explains the error in `value`.

        It does if every step from there on departs, and the session gave what those steps gave.
        """
        if not self._session_follows_steps:
            return 0
        rows = filter(None, map(self._rows.get, _ancestors(value, self._departs)))
        return _USUAL_ERROR * max((row.cancellation or 0 for row in rows if row.passed), default=0)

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
        inputs, runs, name = inputs_of(after), self.runs, name_of(output)
        before = [value for value in inputs if value.producer() and value.name in runs.stored]
        if before:
            runs.fetch(inputs)
        if not before or not all(map(runs.matches, before)):
            return None
        again = runs.run(after, [output], alone=True)[name]
        tolerance = tolerance_for(0, again)
        if compare(again, runs.theirs[name]).relative > tolerance:
            cause = self._why_unjudged(output, again, runs.theirs[name])
            row = replace(self._as_run(output), tolerance=tolerance, note=cause or "")
            return replace(row, passed=None if cause else False)
        if wrong := self._wrong_part(output, again):
            return wrong
        worst = max(
            map(self._value_by_value, before),
            key=lambda row: (row.passed is False, row.comparison.relative),
        )
        deciding = next(filter(self._decides, after)).op_type
        note = f"judged before its {deciding}, where near ties differ"
        return _instead(_noted(worst, note), output)

    def _value_by_value(self, value: ir.Value) -> OutputRow:
        """A huge value, such as a mask's, must not excuse errors in those that are compared."""
        row, (ours, theirs) = self._as_run(value), self._sides(name_of(value))
        if row.passed and row.comparison.absolute and isinstance(theirs, np.ndarray):
            differ = (ours != theirs) & np.isfinite(theirs)
            errors = np.abs(ours[differ] - theirs[differ])
            if np.mean(errors > _LOOSENESS * row.tolerance * np.abs(theirs[differ])) > _MOST_LOOSE:
                return replace(row, passed=False, note="its smaller values are far off")
        return row

    def _decides(self, node: ir.Node) -> bool:
        """Whether it makes whole numbers, truth values or text of computed floats."""
        return (
            not is_standard(node, "Shape", "Size")
            and any(self._kind(value) == "f" for value in values_read(node))
            and any(self._kind(value) not in "f?" for value in node.outputs)
        )

    def _kind(self, value: ir.Value) -> str:
        """NumPy's letter for its type, or "?" if it was never held as an array."""
        form = self.runs.forms.get(name_of(value))
        return form.dtype.kind if form else "?"

    @cached_property
    def _steps(self) -> dict[ir.Node, list[ir.Node]]:
        return {node: nodes for nodes in self._nodes for node in nodes}

    @cached_property
    def _nodes(self) -> list[list[ir.Node]]:
        """Of each step."""
        return list(map(nodes_of, self.runs.steps))

    @cached_property
    def _rows(self) -> dict[ir.Node, StepRow]:
        """By the last node of each step."""
        return {nodes[-1]: row for nodes, row in zip(self._nodes, self.rows, strict=True)}


def _noted(row: OutputRow, note: str) -> OutputRow:
    return replace(row, note="; ".join(filter(None, [note, row.note])))


def _instead(row: OutputRow, output: ir.Value) -> OutputRow:
    return replace(row, name=name_of(output))


def _ancestors(
    value: ir.Value, follows: Callable[[ir.Node], bool] = lambda node: True
) -> set[ir.Node]:
    found, values = set(), [value]
    while values:
        if (node := values.pop().producer()) is not None and node not in found and follows(node):
            found.add(node)
            values += values_read(node)
    return found

"""Compiling with verification: a layer that breaks the tolerance moves to a safer algorithm."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from convopt.algorithms.catalogue import ALGORITHMS
from convopt.arithmetic.contract import PIXEL_TOLERANCE
from convopt.compiled import CompiledModel
from convopt.compiler.context import Bans
from convopt.compiler.records import Layer
from convopt.graph.snapshot import ModelSource
from convopt.verification.report import Report, StepRow
from convopt.verification.verify import verify


def compile_verified(
    compile_with: Callable[[Bans], CompiledModel],
    source: ModelSource,
    feeds: Mapping[str, Any] | None,
) -> CompiledModel:
    """The result's `verification` is the last report, which fails if no fallback could help."""
    bans: dict[str, dict[str, str]] = {}
    while True:
        compiled = compile_with(bans)
        compiled.verification = report = verify(compiled, feeds, source)
        offenders = [] if report.passed else _offenders(report, compiled.layers)
        if not offenders:
            return compiled
        for layer, algorithm, error in offenders:
            bans.setdefault(layer, {})[algorithm] = f"its error of {error:.1e} broke the tolerance"


def _offenders(report: Report, layers: Sequence[Layer]) -> list[tuple[str, str, float]]:
    """The layers that fail alone. If none does, the third of the layers that err the most."""
    risky = {
        layer.name: layer.variant or layer.algorithm
        for layer in layers
        if layer.algorithm
        and layer.error is None
        and (layer.variant or ALGORITHMS[layer.algorithm].algorithm.safer)
    }
    suspects = [
        (row, (name, risky[name], _error_of(row)))
        for row in report.rows
        for name in ([row.failed_layer] if row.failed_layer in risky else row.layers)
        if row.alone and name in risky
    ]
    if any(row.passed is False for row in report.rows):
        return [entry for row, entry in suspects if row.passed is False]
    worst_first = sorted((entry for _, entry in suspects), key=lambda entry: -entry[2])
    return worst_first[: -(-len(worst_first) // 3)]


def _error_of(row: StepRow) -> float:
    """A step's error: over a pixel's own scale if that failed, or else over the largest value."""
    if row.pixel_error is not None and row.pixel_error > PIXEL_TOLERANCE:
        return row.pixel_error
    return row.alone.relative if row.alone else 0

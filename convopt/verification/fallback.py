"""Compiling with verification: a layer that breaks the tolerance moves to a safer algorithm."""

from collections.abc import Callable, Mapping
from typing import Any

from convopt.algorithms import ALGORITHMS
from convopt.compiled import CompiledModel
from convopt.compiler.context import Bans
from convopt.graph.importer import ModelSource
from convopt.verification.report import Report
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
        offenders = [] if report.passed else _offenders(report)
        if not offenders:
            return compiled
        for layer, algorithm, error in offenders:
            bans.setdefault(layer, {})[algorithm] = f"its error of {error:.1e} broke the tolerance"


def _offenders(report: Report) -> list[tuple[str, str, float]]:
    """The layers that fail alone; if errors only add up, the third that contribute most."""
    suspects = [
        (row, (layer, algorithm, row.alone.relative))
        for row in report.rows
        for layer, algorithm in zip(row.layers, row.algorithms, strict=True)
        if row.alone and algorithm and ALGORITHMS[algorithm].safer
    ]
    if any(row.passed is False for row in report.rows):
        return [entry for row, entry in suspects if row.passed is False]
    worst_first = sorted((entry for _, entry in suspects), key=lambda entry: -entry[2])
    return worst_first[: -(-len(worst_first) // 3)]

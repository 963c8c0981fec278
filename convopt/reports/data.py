"""Records for programs."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from convopt.compiled import CompiledModel
from convopt.compiler.records import Layer
from convopt.verification.report import Report


def decisions_json(compiled: CompiledModel, layers: Sequence[Layer]) -> str:
    seconds = sum(layer.estimated_seconds or 0 for layer in compiled.layers)
    model = {
        **asdict(compiled.provenance),
        "nodes": compiled.node_count,
        "estimated_seconds": seconds,
    }
    return to_json({**model, "layers": list(map(asdict, layers))})


def verification_json(report: Report) -> str:
    return to_json(
        {"passed": report.passed, "first_failure": report.first_failure, **asdict(report)}
    )


def to_json(data: Any) -> str:
    return json.dumps(_finite(data), indent=2)


def _finite(data: Any) -> Any:
    """JSON has no infinity, so it is written as the text "inf"."""
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_finite, data))
    return str(data) if isinstance(data, float) and not math.isfinite(data) else data

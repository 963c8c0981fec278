"""Records for programs."""

import csv
import io
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from convopt.compiled import CompiledModel
from convopt.compiler.records import Layer
from convopt.support.text import printable
from convopt.verification.report import Report

_CSV_COLUMNS = (
    "name",
    "op",
    "step",
    "fused",
    "layout",
    "algorithm",
    "variant",
    "engine",
    "reason",
    "input_shape",
    "output_shape",
    "macs",
    "weight_bytes",
    "activation_bytes",
    "scratch_bytes",
    "estimated_seconds",
    "error",
    "density",
)


def decisions_json(compiled: CompiledModel, layers: Sequence[Layer]) -> str:
    seconds = sum(layer.estimated_seconds or 0 for layer in compiled.layers)
    model = {
        **asdict(compiled.provenance),
        "nodes": compiled.node_count,
        "estimated_seconds": seconds,
    }
    return to_json({**model, "layers": list(map(asdict, layers))})


def decisions_csv(layers: Sequence[Layer]) -> str:
    parts = list(dict.fromkeys(part for layer in layers for part in layer.energy))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, [*_CSV_COLUMNS, *parts]))
    for layer in layers:
        writer.writerow(
            map(
                _cell,
                [
                    *(getattr(layer, column) for column in _CSV_COLUMNS),
                    *map(layer.energy.get, parts),
                ],
            )
        )
    return text.getvalue()


def _cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from taking a name for a formula."""
    if isinstance(value, tuple):
        value = ("x" if value and isinstance(value[0], int) else "+").join(map(str, value))
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)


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

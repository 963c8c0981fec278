"""Reports as JSON and CSV, for other programs to read."""

import csv
import io
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from convopt.reports.inspection import Inspection, Row
from convopt.reports.overview import algorithm_flag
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
)
# These come after the energy columns, so that existing scripts find each column where it was.
_LATER_COLUMNS = (
    "operation",
    "precision",
    "kind",
    "part",
    "measured_seconds",
    "share",
    "onnxruntime_seconds",
    "density",
)


def inspection_record(inspection: Inspection, rows: Sequence[Row]) -> dict[str, Any]:
    """The JSON record. It lists the layers in `rows`, but its totals cover the whole model."""
    compiled, memory, advice = inspection.compiled, inspection.memory, inspection.advice
    record = {
        **asdict(compiled.provenance),
        "nodes": compiled.node_count,
        "estimated_seconds": sum(layer.estimated_seconds or 0 for layer in compiled.layers),
        "measured_seconds": inspection.seconds if inspection.is_measured else None,
        "memory": memory and asdict(memory),
        "layout_changes": inspection.layout_changes,
        "kinds": list(map(asdict, inspection.totals("kind"))),
        "parts": [
            {"part": row.part, "reason": row.reason, **_figures(row, inspection)}
            for row in inspection.parts
        ],
        "layers": [asdict(row.layer) | _figures(row, inspection) for row in rows if row.layer],
    }
    if advice:
        flags = [asdict(each) | {"flag": algorithm_flag(each)} for each in advice.suggestions]
        record["advice"] = asdict(advice) | {"suggestions": flags}
    return record


def inspection_csv(inspection: Inspection, rows: Sequence[Row]) -> str:
    """One line for each layer, and in a profile for each handed-over part and layout change too."""
    rows = [row for row in rows if row.layer or inspection.is_measured]
    parts = list(dict.fromkeys(part for row in rows if row.layer for part in row.layer.energy))
    columns = [*_CSV_COLUMNS, *parts, *_LATER_COLUMNS]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    for row in rows:
        cells = {**vars(row.layer), **row.layer.energy} if row.layer else vars(row)
        writer.writerow(map(_cell, map((cells | _figures(row, inspection)).get, columns)))
    return text.getvalue()


def _figures(row: Row, inspection: Inspection) -> dict[str, Any]:
    return {
        "kind": row.kind,
        "part": row.part,
        "measured_seconds": row.seconds if inspection.is_measured else None,
        "share": row.share,
        "onnxruntime_seconds": row.onnxruntime_seconds,
    }


def _cell(value: Any) -> Any:
    """Format a CSV cell. A leading apostrophe stops a spreadsheet from running it as a formula."""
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

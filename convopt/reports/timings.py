"""Measured times, for a terminal."""

from collections.abc import Mapping, Sequence

from convopt.compiler.records import Layer
from convopt.executors.program import Backend
from convopt.graph.decisions import ONNXRUNTIME
from convopt.reports.decisions import labelled
from convopt.reports.text import duration, plural, table
from convopt.timing import Timing


def timing_text(
    timings: Mapping[str, Timing], backend: Backend, layers: Sequence[Layer], error: float
) -> str:
    rows = [
        (name, *map(duration, (timing.median, timing.mean, timing.p99)), str(timing.runs))
        for name, timing in timings.items()
    ]
    ratio = timings["onnxruntime"].median / timings["convopt"].median
    lines = [
        table(("", "median", "mean", "p99", "runs"), rows, "<>>>>"),
        "",
        labelled(
            "Speed",
            f"{ratio:.2f}x onnxruntime's, "
            f"on the {backend.name} executor with {plural(backend.threads, 'thread')}",
        ),
        labelled("Outputs", f"differ by {error:.1e} of the largest value"),
    ]
    if handed_over := sum(layer.engine == ONNXRUNTIME for layer in layers):
        lines.append(
            labelled("Note", f"convopt handed {handed_over} of {len(layers)} layers to onnxruntime")
        )
    return "\n".join(lines)

"""The HTML report: one page that needs nothing else."""

from collections.abc import Sequence

import jinja2

from convopt.compiled import CompiledModel
from convopt.compiler.records import Layer
from convopt.reports import charts
from convopt.reports.decisions import (
    algorithm_text,
    breakdown_text,
    operation_text,
    ranked,
    summary_lines,
)
from convopt.reports.text import quantity, shape_text
from convopt.support.text import printable
from convopt.tools.pareto import Point


def report_page(
    title: str, compiled: CompiledModel, shown: Sequence[Layer], front: Sequence[Point]
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("convopt.reports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(
        quantity=quantity,
        shape=shape_text,
        operation=operation_text,
        algorithm=algorithm_text,
        ranked=ranked,
        breakdown=breakdown_text,
        printable=printable,
    )
    layers = compiled.layers
    provenance = compiled.provenance
    names = {layer.name for layer in shown}
    figures = {
        "Time by layer": charts.time_chart(layers),
        "Energy by layer": charts.energy_chart(layers),
        "Roofline": charts.roofline_chart(layers, provenance.machine, provenance.threads),
        "Energy against latency": charts.pareto_chart(front, Point.of(layers)),
    }
    if provenance.budget:
        figures["Cost against error"] = charts.error_chart(provenance.budget)
    rows = [(number, layer) for number, layer in enumerate(layers) if layer.name in names]
    return environment.get_template("page.html").render(
        title=title, summary=summary_lines(compiled), figures=figures, rows=rows
    )

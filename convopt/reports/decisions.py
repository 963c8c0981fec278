"""A compiled model's decisions, for a terminal."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from convopt.compiled import CompiledModel
from convopt.compiler.records import Layer
from convopt.graph.decisions import ONNXRUNTIME
from convopt.reports.text import WIDTH, duration, plural, printable, quantity, shape_text, table

_SHORT_NAMES = {
    "AveragePool": "AvgPool",
    "BatchNormalization": "BN",
    "DequantizeLinear": "DQ",
    "GlobalAveragePool": "GlobalAvgPool",
    "QuantizeLinear": "Q",
}


def layer_table(layers: Sequence[Layer]) -> str:
    rows = [
        (
            "" if before and before.step == layer.step else str(layer.step),
            layer.name,
            operation_text(layer),
            shape_text(layer.output_shape),
            layer.layout or "",
            layer.engine if layer.engine == ONNXRUNTIME else layer.algorithm or "",
            "" if layer.estimated_seconds is None else f"{layer.estimated_seconds * 1e6:.1f}",
        )
        for before, layer in zip([None, *layers], layers, strict=False)
    ]
    return table(
        ("step", "layer", "operation", "output", "layout", "algorithm", "est. us"),
        rows,
        "><<<<<>",
        (1, 2, 3),
    )


def operation_text(layer: Layer) -> str:
    text, *fused = (_SHORT_NAMES.get(op, op) for op in (layer.op, *layer.fused))
    if layer.convolution and layer.layout == "NHWC":
        text += f" {layer.convolution.window}"
    return "+".join([text, *dict.fromkeys(fused)])


def summary(compiled: CompiledModel) -> str:
    layers, provenance = compiled.layers, compiled.provenance
    sizes = Counter(layer.step for layer in layers)
    fused = Counter(op for layer in layers for op in layer.fused)
    chains = [size for size in sizes.values() if size > 1]
    fusions = [f"{count} {op}" for op, count in fused.most_common()]
    if chains:
        fusions.append(f"{plural(sum(chains), 'layer')} in {plural(len(chains), 'chain')}")
    shapes = ", ".join(
        f"{name} {shape_text(shape)}" for name, shape in provenance.input_shapes.items()
    )
    seconds = sum(layer.estimated_seconds or 0 for layer in layers)
    unpriced = sum(
        layer.estimated_seconds is None and layer.engine == ONNXRUNTIME for layer in layers
    )
    lines = {
        "Nodes": f"{provenance.source_nodes} before, {compiled.node_count} after, run as "
        f"{plural(len(layers), 'layer')} in {plural(len(sizes), 'step')}",
        "Fused": ", ".join(fusions) or "nothing",
        "Costed": (
            f"at {shapes or 'no input'}, for {provenance.target}, "
            f"{plural(provenance.threads, 'thread')}, by {provenance.cost_model}"
        ),
        "Estimate": (
            f"{duration(seconds)} for {quantity(sum(layer.macs for layer in layers), 'MAC')}"
        )
        + (f", leaving out {plural(unpriced, 'layer')} handed to onnxruntime" if unpriced else ""),
    }
    return "\n".join(labelled(label, text) for label, text in lines.items())


def explanation(layer: Layer) -> str:
    """Everything that was decided about one layer, and why."""
    shapes = f"{shape_text(layer.input_shape)} to {shape_text(layer.output_shape)}"
    lines = [
        printable(layer.name),
        labelled(
            "Is", f"{operation_text(layer)}, {shapes}, in step {layer.step}, run by {layer.engine}"
        ),
        labelled("Decision", ": ".join(filter(None, [layer.algorithm, layer.reason]))),
        *(labelled("Note", note) for note in layer.notes),
    ]
    if layer.moduli:
        lines.append(labelled("Moduli", ", ".join(map(str, layer.moduli))))
    if layer.candidates:
        ranked = sorted(layer.candidates, key=lambda verdict: (verdict.cost is None, verdict.cost))
        rows = [
            (
                "*" * (verdict.algorithm == layer.algorithm),
                verdict.algorithm,
                "" if verdict.cost is None else f"{verdict.cost:.4g}",
                verdict.ruled_out or "",
            )
            for verdict in ranked
        ]
        lines.append(table(("", "candidate", "cost", "ruled out"), rows, "<<><"))
    return "\n".join(lines)


def labelled(label: str, text: str) -> str:
    return textwrap.fill(
        printable(text), WIDTH, initial_indent=f"{label:<10}", subsequent_indent=" " * 10
    )

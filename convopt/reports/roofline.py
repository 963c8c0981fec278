"""The roofline chart: each layer's rate against its arithmetic intensity."""

from typing import Any

from convopt.algorithms.catalogue import KINDS
from convopt.compiler.records import Layer
from convopt.reports.inspection import Inspection
from convopt.reports.text import quantity
from convopt.targets import Target


def roofline(inspection: Inspection) -> dict[str, Any]:
    """The chart's data, with a roof for each precision in which some layer multiplies."""
    provenance = inspection.compiled.provenance
    target, threads = provenance.machine, provenance.threads
    points, peaks = [], dict[str, float]()
    for number, row in enumerate(inspection.rows):
        if (layer := row.layer) and (rate := row.macs_per_second):
            intensity = layer.macs / max(1, layer.weight_bytes + layer.activation_bytes)
            text = f"{quantity(rate, 'MAC/s')}, {quantity(intensity, 'MAC')} a byte"
            points.append({"row": number, "x": intensity, "y": rate, "text": text})
            peak = threads * target.multiply_rate * _speed_over_float32(layer, target)
            peaks[layer.precision] = max(peak, peaks.get(layer.precision, 0))
    names: dict[float, list[str]] = {}  # Precisions with the same peak share a roof.
    for precision, peak in peaks.items():
        names.setdefault(peak, []).append(precision)
    return {
        "points": points,
        "roofs": [
            {"rate": peak, "text": f"{', '.join(own)}: {quantity(peak, 'MAC/s')}"}
            for peak, own in names.items()
        ],
        "bandwidths": {
            "DRAM": threads * target.dram_bandwidth,
            "L2": threads * target.cache_bandwidth,
        },
    }


def _speed_over_float32(layer: Layer, target: Target) -> float:
    """How many multiplies in the layer's precision take the time of one in float32."""
    kind = KINDS.get((layer.algorithm or "", layer.variant))
    if not (kind and layer.convolution) or target.architecture == "accelerator":
        return 1
    product = kind(layer.convolution).product
    if product.dot_format:
        return product.dot_format.count / product.dot_format.slots(target)
    is_narrow = product.is_lossy and product.has_native_form and product.suits(target)
    return 32 / product.operand_bits(layer.convolution) if is_narrow else 1

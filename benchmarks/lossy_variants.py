"""Each lossy variant on one of pretrained ResNet-50's layers, or a seeded one where it has none.

A saving is against the best exact algorithm: in time on this machine where the variant is native,
and else in estimated energy on the mixed-precision target. Where this machine only emulates
float16, that is in estimated time on a Cortex-A76. The input is rectified noise.

python benchmarks/lossy_variants.py
"""

from functools import partial

import numpy as np
import onnx
from suite import networks_named

import convopt
from convopt.algorithms.catalogue import LISTED
from convopt.arithmetic.comparison import compare
from convopt.compiler.context import Admission
from convopt.compiler.options import Options
from convopt.compiling import compile_once
from convopt.executors.profiling import profile
from convopt.graph.one_layer import one_layer
from convopt.targets import host_target

# By algorithm: one_layer's channels in and out, map, window and stride.
LAYERS = {"gemm": (1024, 256, 14, 1), "im2col": (256, 256, 28, 3, 2), "fft": (32, 32, 56, 11)}
WINOGRAD_LAYER = (128, 128, 28, 3)


def layer_for(algorithm: str, pretrained: onnx.ModelProto) -> onnx.ModelProto:
    model = one_layer(*LAYERS.get(algorithm, WINOGRAD_LAYER))
    weights = model.graph.initializer[0]
    for real in pretrained.graph.initializer:
        if real.dims == weights.dims:
            weights.raw_data = onnx.numpy_helper.to_array(real).tobytes()
    return model


def layer_of(compiled: convopt.CompiledModel) -> convopt.Layer:
    return next(layer for layer in compiled.layers if layer.convolution)


def seconds(run: partial) -> float:
    return sum(step.seconds for step in profile(run, 5) if step.layers)


if __name__ == "__main__":
    resnet = onnx.load(networks_named(("resnet50",))[0].path)
    print(
        "| algorithm | variant | error | estimated saving | measured saving |\n" + "|---" * 5 + "|"
    )
    for kind in (kind for kind in LISTED if kind.is_lossy):
        model, is_native = layer_for(kind.name, resnet), kind.product.has_native_form
        settings = (
            {"threads": 1} if is_native else {"target": "mixed-precision", "cost_model": "energy"}
        )
        if is_emulated := kind.variant == "float16" and not host_target().has_float16:
            settings["target"] = "cortex-a76"
        exact = convopt.compile(model, **settings)
        admitted = {layer_of(exact).name: Admission(kind.name, kind.variant, 0.0)}
        lossy = compile_once(model, Options(**settings), True, {}, admitted)
        ((name, shape),) = exact.provenance.input_shapes.items()
        feeds = {name: np.random.default_rng(0).standard_normal(shape, np.float32).clip(0)}
        runs = [partial(each.session(threads=1).run, None, feeds) for each in (lossy, exact)]
        costs = [
            getattr(layer_of(each), "estimated_seconds" if is_native else "estimated_joules")
            for each in (lossy, exact)
        ]
        measured = (
            np.median([seconds(runs[0]) / seconds(runs[1]) for _ in range(20)])
            if is_native and not is_emulated
            else None
        )
        cells = [kind.name, kind.variant or "", f"{compare(runs[0](), runs[1]()).relative:.0e}"]
        cells += [
            f"{1 - costs[0] / costs[1]:.0%} of {'time' if is_native else 'energy'}",
            f"{1 - measured:.0%}" if measured else "",
        ]
        print(f"| {' | '.join(cells)} |")

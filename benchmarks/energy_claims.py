"""What the energy model and the accelerator targets give, for comparison with published claims.

python benchmarks/energy_claims.py      Everything that it prints is an estimate.
"""

from collections import Counter

from suite import networks_named

import convopt
from convopt.graph.one_layer import one_layer
from convopt.tools.pareto import Point


def over_direct(model: object, algorithm: str, target: str, cost_model: str) -> float:
    """An algorithm's cost over direct's. Both are forced, since selection may rule one out."""

    def cost(name: str) -> float:
        options = {"target": target, "threads": 1, "cost_model": cost_model, "algorithm": name}
        (layer,) = convopt.compile(model, **options).layers
        return next(verdict.cost for verdict in layer.candidates if verdict.algorithm == name)

    return cost(algorithm) / cost("direct")


def listed(ratios: dict[int, float]) -> str:
    return ", ".join(f"{size}: {ratio:.2f}" for size, ratio in ratios.items())


def winograd() -> None:
    for channels in (8, 16, 64):
        model = one_layer(channels, channels, 56, 3)
        for name in ("latency", "energy"):
            ratio = 1 / over_direct(model, "winograd_f2", "winograd-unit", name)
            print(f"Winograd unit, {channels} channels, {name}: direct over F(2,3) is {ratio:.2f}")


def fft() -> None:
    for label, groups, size in (("dense", 1, 112), ("dense", 1, 14), ("depthwise", 32, 112)):
        windows = 3, 5, 7, 9, 11, 15, 21, 31
        models = {window: one_layer(32, 32, size, window, 1, groups) for window in windows}
        ratios = {key: over_direct(x, "fft", "cortex-a76", "energy") for key, x in models.items()}
        print(f"FFT over direct energy, {label}, 32 x {size}x{size}, by window: {listed(ratios)}")


def im2col() -> None:
    models = {9 * channels: one_layer(channels, 64, 56, 3) for channels in (1, 3, 8, 16, 32, 128)}
    for name in ("latency", "energy"):
        ratios = {key: over_direct(x, "im2col", "x86-64-v4", name) for key, x in models.items()}
        print(f"im2col over direct {name}, by K x K x C: {listed(ratios)}")


def mobilenet() -> None:
    (network,) = networks_named(("mobilenet_v2",))
    epilogues = ["fold_scale_shift", "fuse_epilogues"]
    joules = [
        Point.of(
            convopt.compile(
                network.path, target="cortex-a55", cost_model="energy", disable=disabled
            ).layers
        ).joules
        for disabled in ([*epilogues, "fuse_vertical"], ["fuse_vertical"], [])
    ]
    print(
        f"MobileNetV2, cortex-a55: Conv+BN+ReLU saves {1 - joules[1] / joules[0]:.0%} of the "
        f"energy, and chains {1 - joules[2] / joules[1]:.0%} of the rest"
    )

    layers, seconds = convopt.compile(network.path, target="edge-tpu").layers, Counter()
    for layer in layers:
        kind = (
            {"depthwise": "depthwise", "gemm": "pointwise"}.get(layer.algorithm)
            if layer.op == "Conv"
            else None
        )
        seconds[kind or "the rest"] += layer.estimated_seconds or 0
    total = Point.of(layers)
    split = ", ".join(f"{kind} {part / total.seconds:.0%}" for kind, part in seconds.items())
    print(
        f"MobileNetV2, edge-tpu: {total.seconds * 1e3:.2f} ms at "
        f"{total.joules / total.seconds:.2f} W; {split}"
    )


if __name__ == "__main__":
    for claim in (winograd, fft, im2col, mobilenet):
        claim()

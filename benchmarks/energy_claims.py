"""What the energy model and the accelerator targets give, for comparison with published claims.

python benchmarks/energy_claims.py      Everything that it prints is an estimate.
"""

from collections import Counter

from suite import networks_named

import convopt
from convopt.graph.one_layer import one_layer
from convopt.tools.pareto import Point


def costs(model: object, target: str, cost_model: str) -> dict[str, float]:
    (layer,) = convopt.compile(model, target=target, threads=1, cost_model=cost_model).layers
    return {verdict.algorithm: verdict.cost for verdict in layer.candidates if verdict.cost}


def winograd() -> None:
    for channels in (8, 16, 64):
        model = one_layer(channels, channels, 56, 3)
        for name in ("latency", "energy"):
            cost = costs(model, "winograd-unit", name)
            print(
                f"Winograd unit, {channels} channels, {name}: "
                f"direct over F(2,3) is {cost['direct'] / cost['winograd_f2']:.2f}"
            )


def fft() -> None:
    for label, channels, groups, size in (
        ("dense", 32, 1, 112),
        ("dense", 32, 1, 14),
        ("depthwise", 32, 32, 112),
    ):
        each = {
            window: costs(
                one_layer(channels, channels, size, window, 1, groups), "cortex-a76", "energy"
            )
            for window in (3, 5, 7, 9, 11, 15, 21, 31)
        }
        ratios = ", ".join(
            f"{window}: {cost['fft'] / cost['direct']:.2f}" for window, cost in each.items()
        )
        print(f"FFT over direct energy, {label}, {channels} x {size}x{size}, by window: {ratios}")


def im2col() -> None:
    for name in ("latency", "energy"):
        each = {
            9 * channels: costs(one_layer(channels, 64, 56, 3), "x86-64-v4", name)
            for channels in (1, 3, 8, 16, 32, 128)
        }
        ratios = ", ".join(
            f"{patch}: {cost['im2col'] / cost['direct']:.2f}" for patch, cost in each.items()
        )
        print(f"im2col over direct {name}, by K x K x C: {ratios}")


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

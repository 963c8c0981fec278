"""The suite under an error budget, beside its own float32 and OpenVINO's bf16.

Inputs are crops of scikit-image's photographs. Errors are the worst on photographs that calibration
never saw, against unoptimised onnxruntime.

python benchmarks/error_budget.py [NAME ...] [--max-error E] [--threads N]
"""

import sys
import time
from collections import Counter
from functools import partial

import click
import numpy as np
import peers
import skimage
from suite import NAMES, Network, networks_named

import convopt
from convopt.arithmetic.comparison import compare
from convopt.graph.handover import OnnxRuntime
from convopt.support.timing import time_alternately

NETWORK_TARGETS = {"resnet50": 1.4}  # over float32, at a budget of 0.1
CALIBRATION = ("astronaut", "coffee", "retina")
FRESH = ("chelsea", "rocket", "immunohistochemistry")
_MEAN, _DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])  # ImageNet's


def crops(photographs: tuple[str, ...], size: int, each: int) -> list[dict]:
    random, feeds = np.random.default_rng(0), []
    for name in photographs * each:
        image = getattr(skimage.data, name)()
        side = int(min(image.shape[:2]) * random.uniform(0.5, 1))
        top, left = (random.integers(extent - side + 1) for extent in image.shape[:2])
        crop = skimage.transform.resize(image[top : top + side, left : left + side], (size, size))
        pixels = ((crop - _MEAN) / _DEVIATION).transpose(2, 0, 1)
        feeds.append({"input": np.ascontiguousarray(pixels[None], np.float32)})
    return feeds


def measure(network: Network, max_error: float, threads: int) -> bool:
    calibration, fresh = crops(CALIBRATION, network.size, 4), crops(FRESH, network.size, 8)
    start = time.perf_counter()
    compiled = convopt.compile(
        network.path, threads=threads, max_error=max_error, calibration=calibration
    )
    compiling, lossy = time.perf_counter() - start, compiled.session(threads=threads)
    feeds = dict(fresh[0])
    calls = {
        "float32": partial(
            convopt.InferenceSession(network.path, threads=threads).run, None, feeds
        ),
        "budget": partial(lossy.run, None, feeds),
        "openvino": peers.openvino(network, threads, feeds, "bf16"),
    }
    ms = {name: timing.median * 1e3 for name, timing in time_alternately(calls, 1).items()}
    reference, errors = OnnxRuntime(network.path, optimise=False, spin=False), Counter()
    for each in fresh:
        feeds.update(each)
        expected = reference.run(None, feeds)
        errors |= Counter(
            {name: compare(calls[name](), expected).relative for name in ("budget", "openvino")}
        )
    taken = Counter(
        layer.variant or layer.algorithm for layer in compiled.layers if layer.error is not None
    )
    gain = ms["float32"] / ms["budget"]
    cells = [network.name, f"{ms['budget']:.3g}", f"{gain:.2f}", f"{errors['budget']:.3f}"]
    cells += [f"{ms['openvino']:.3g}", f"{errors['openvino']:.3f}", f"{compiling:.0f}"]
    click.echo(
        f"| {' | '.join(cells)} | {', '.join(f'{n} {name}' for name, n in taken.most_common())} |"
    )
    return errors["budget"] <= max_error and gain >= NETWORK_TARGETS.get(network.name, 0)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--max-error", default=0.1, show_default=True)
@click.option("--threads", default=1, show_default=True)
def main(names: tuple[str, ...], max_error: float, threads: int) -> None:
    """Exits 1 if a budget is broken or a target missed."""
    header = [
        "network",
        "ms",
        "x float32",
        "error",
        "OpenVINO bf16, ms",
        "its error",
        "s to compile",
        "layers",
    ]
    click.echo(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    results = [measure(network, max_error, threads) for network in networks_named(names)]
    sys.exit(0 if all(results) else "Missed a target")


if __name__ == "__main__":
    main()

"""Time the suite beside onnxruntime, in alternating rounds, checking the outputs.

python benchmarks/run_suite.py [NAME ...] [--threads 1 --threads 2] [--numpy] [--openvino]
"""

import statistics
import sys
from collections.abc import Callable
from functools import partial

import click
from suite import SUITE, Network, networks_named

import convopt
from convopt.executors.handover import OnnxRuntime
from convopt.feeds import completed_feeds
from convopt.timing import time_alternately
from convopt.verification.comparison import compare
from convopt.verification.report import tolerance_for

# The least speed-up over onnxruntime that each network must show; 1 where none is listed.
TARGETS = {"resnet18": 1.5}
NUMPY_TARGET = 10  # the most times onnxruntime's time that the NumPy executor may take


def openvino_call(network: Network, threads: int, feeds: dict) -> Callable[[], object]:
    import openvino

    # Unless told otherwise, it computes in bf16 where the CPU can.
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": 1,
    }
    request = openvino.Core().compile_model(network.path, "CPU", settings).create_infer_request()
    return lambda: list(request.infer(feeds).values())


def measure(
    network: Network, threads: int, seconds: float, extras: set[str]
) -> tuple[dict[str, float], bool]:
    """Print one row. Returns each rival's time over convopt's, and whether the targets are met."""
    compiled, path = convopt.compile(network.path, threads=threads), network.path
    feeds = completed_feeds(compiled, None)
    calls = {
        "convopt": partial(compiled.session("native", threads).run, None, feeds),
        "onnxruntime": partial(OnnxRuntime(path, threads).run, None, feeds),
    }
    if "numpy" in extras:
        calls["numpy"] = partial(compiled.session("numpy").run, None, feeds)
    if "openvino" in extras:
        calls["openvino"] = openvino_call(network, threads, feeds)

    reference = OnnxRuntime(path, threads, optimise=False, spin=False).run(None, feeds)
    errors = {name: compare(call(), reference).relative for name, call in calls.items()}
    timings = time_alternately(calls, seconds)
    ours = timings.pop("convopt")
    ratios = {name: timing.median / ours.median for name, timing in timings.items()}
    met = (
        max(errors["convopt"], errors.get("numpy", 0)) <= tolerance_for(errors["onnxruntime"])
        and ratios["onnxruntime"] > TARGETS.get(network.name, 1)
        and ratios.get("numpy", 0) <= NUMPY_TARGET * ratios["onnxruntime"]
    )
    rivals = "  ".join(
        f"{name} {timing.median * 1e3:7.2f} ({ratios[name]:5.2f}x)"
        for name, timing in timings.items()
    )
    spread = f"mean {ours.mean * 1e3:6.2f}, p99 {ours.p99 * 1e3:6.2f}"
    verdict = f"error {errors['convopt']:.0e}{'' if met else '  MISSED'}"
    click.echo(f"{network.name:<19} {ours.median * 1e3:6.2f} ({spread})  {rivals}  {verdict}")
    return ratios, met


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([network.name for network in SUITE]))
@click.option("--threads", multiple=True, type=int, default=[1, 2], show_default=True)
@click.option("--seconds", default=1.0, show_default=True, help="For each runtime on each network.")
@click.option("--numpy", is_flag=True, help="Time the NumPy executor too.")
@click.option("--openvino", is_flag=True, help="Time OpenVINO too.")
def main(names: tuple[str, ...], threads: tuple[int, ...], seconds: float, **extras: bool) -> None:
    """Times are medians in ms. Exits 1 if a target or the tolerance is missed."""
    wanted, all_met = {name for name, on in extras.items() if on}, True
    for count in threads:
        click.echo(f"\n{count} thread(s)")
        rows, met = zip(
            *(measure(network, count, seconds, wanted) for network in networks_named(names)),
            strict=True,
        )
        for rival in rows[0]:
            mean = statistics.geometric_mean(row[rival] for row in rows)
            click.echo(f"geometric mean: {rival} takes {mean:.2f}x as long")
        all_met &= all(met)
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main()

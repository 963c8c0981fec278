"""Time whole applications' models beside onnxruntime and OpenVINO, in alternating rounds.

python benchmarks/run_applications.py [NAME ...] [--held-out] [--threads N]

convopt is used as a user would: its InferenceSession, with nothing set but the threads.
"""

import sys
from contextlib import suppress
from functools import partial
from statistics import geometric_mean

import click
import numpy as np
import onnxruntime
import peers
from suite import APPLICATIONS, HELD_OUT_APPLICATIONS, Network

import convopt
from convopt.arithmetic.comparison import compare
from convopt.support.timing import time_alternately

# The least speed-ups over the faster peer.
MEAN_TARGET, HELD_OUT_TARGET, EACH_TARGET, NETWORK_TARGETS = 2.0, 1.8, 1.0, {"nnunet": 3.0}
BY_NAME = {network.name: network for network in (*APPLICATIONS, *HELD_OUT_APPLICATIONS)}
PEERS = "onnxruntime", "openvino"


def difference(ours: list[np.ndarray], theirs: list[np.ndarray]) -> str:
    if [array.shape for array in ours] != [array.shape for array in theirs]:
        return "other shapes"
    return f"{compare(ours, theirs).relative:.0e}"


def measure(network: Network, threads: int, seconds: float) -> float:
    feed, options = dict(np.load(network.sample_path)), onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    calls = {"convopt": partial(convopt.InferenceSession(network.path, options).run, None, feed)}
    for name in PEERS:
        with suppress(RuntimeError):  # OpenVINO refuses some models, and their cells say so.
            (call := getattr(peers, name)(network, threads, feed))()
            calls[name] = call
    error = difference(calls["convopt"](), calls["onnxruntime"]())
    ms = {name: timing.median * 1e3 for name, timing in time_alternately(calls, seconds).items()}
    speed_up = min(ms[name] for name in PEERS if name in ms) / ms["convopt"]
    times = [f"{ms[name]:.4g}" if name in ms else "fails" for name in ("convopt", *PEERS)]
    click.echo(f"| {network.name} | {' | '.join(times)} | {speed_up:.2f} | {error} |")
    return speed_up


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(BY_NAME))
@click.option("--held-out", is_flag=True, help="The set on which nothing is tuned.")
@click.option("--threads", multiple=True, type=int, default=[1, 2], show_default=True)
@click.option("--seconds", default=2.0, show_default=True, help="For each runtime on each model.")
def main(names: tuple[str, ...], held_out: bool, threads: tuple[int, ...], seconds: float) -> None:
    """Times are in ms. Exits 1 if a target is missed."""
    among, target = (
        (HELD_OUT_APPLICATIONS, HELD_OUT_TARGET) if held_out else (APPLICATIONS, MEAN_TARGET)
    )
    networks, misses = [*map(BY_NAME.get, names)] or among, []
    header = ["model", "convopt", *PEERS, "x faster peer", "difference from onnxruntime"]
    for count in threads:
        click.echo(f"\n{count} thread(s)\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
        speed_ups = {network.name: measure(network, count, seconds) for network in networks}
        mean = geometric_mean(speed_ups.values())
        click.echo(f"| geometric mean | | | | {mean:.2f} | |")
        misses += [
            f"{name} is at {speed_up:.2f}"
            for name, speed_up in speed_ups.items()
            if speed_up < NETWORK_TARGETS.get(name, EACH_TARGET)
        ]
        misses += [f"the mean is {mean:.2f}"] * (mean < target and not names)
    sys.exit(f"Missed: {'; '.join(misses)}" if misses else 0)


if __name__ == "__main__":
    main()

"""Each algorithm on single layers, one thread: its error, and its speed beside onnxruntime.

python benchmarks/algorithms.py
"""

import sys
from functools import partial

import click

import convopt
from convopt.feeds import completed_feeds
from convopt.graph.handover import OnnxRuntime
from convopt.graph.one_layer import one_layer
from convopt.support.timing import time_alternately

# (channels, groups, map, window, stride)
LAYERS = [
    *(
        (channels, 1, size, 3, 1)
        for channels, size in ((8, 56), (16, 56), (64, 56), (256, 14), (512, 7))
    ),
    (64, 1, 56, 3, 2),
    *((32, 1, 112, window, 1) for window in (5, 7, 9, 11, 15)),
    (32, 1, 14, 11, 1),
    *((128, 128, 56, window, 1) for window in (3, 7, 11, 15, 21, 31)),
]
# The least speed-up of fft over onnxruntime.
FFT_TARGETS = {(32, 1, 112, 15, 1): 4, (128, 128, 56, 31, 1): 4}
COLUMNS = [
    "direct",
    "im2col",
    "depthwise",
    "winograd_f2",
    "winograd_f4",
    "winograd_f6",
    "decomposed",
    "fft",
]


def measure(
    channels: int, groups: int, size: int, window: int, stride: int
) -> dict[str, tuple[float, float]]:
    """For each algorithm that applies: its speed over onnxruntime's, and its error to float64."""
    model = one_layer(channels, channels, size, window, stride, groups)
    calls, errors = {}, {}
    for name in COLUMNS:
        if groups > 1 and name in ("direct", "im2col"):
            continue
        try:
            compiled = convopt.compile(model, threads=1, algorithm=name)
        except convopt.ConvoptError:
            continue
        feeds = completed_feeds(compiled, None)
        calls[name] = partial(compiled.session(threads=1).run, None, feeds)
        errors[name] = convopt.verify(compiled, feeds).rows[0].error_to_float64
    calls["onnxruntime"] = partial(OnnxRuntime(model, 1).run, None, feeds)
    timings = time_alternately(calls, seconds=0.15, rounds=3)
    return {
        name: (timings["onnxruntime"].median / timings[name].median, error)
        for name, error in errors.items()
    }


def main() -> None:
    click.echo(f"| layer | {' | '.join(COLUMNS)} |\n{'|---' * (1 + len(COLUMNS))}|")
    errors: dict[str, list[float]] = {name: [] for name in COLUMNS}
    missed = False
    for layer in LAYERS:
        channels, groups, size, window, stride = layer
        results = measure(*layer)
        for name, (_, error) in results.items():
            errors[name].append(error)
        kind = f"{window}x{window}{f'/{stride}' * (stride > 1)}{' depthwise' * (groups > 1)}"
        cells = [f"{results[name][0]:.2f}" if name in results else "" for name in COLUMNS]
        click.echo(f"| {kind}, {channels} x {size}x{size} | {' | '.join(cells)} |")
        missed |= results["fft"][0] < FFT_TARGETS.get(layer, 0)
    click.echo(f"| largest error | {' | '.join(f'{max(errors[name]):.0e}' for name in COLUMNS)} |")
    sys.exit("fft missed its target" if missed else 0)


if __name__ == "__main__":
    main()

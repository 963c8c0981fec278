"""What layout, vectors and fusion each give on MobileNetV3-Large's depthwise-pointwise pairs.

Each variant is linked as C would link it, checked against onnxruntime, and timed on one thread. The
four-lane builds also run under cachegrind, with a Cortex-A55's caches. It needs cc and valgrind.

python benchmarks/ablation.py
"""

import ctypes
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import nchw_kernels
import numpy as np
import onnx
from nchw_kernels import SLACK, Block
from onnx import helper, numpy_helper

import convopt
from convopt.arithmetic.comparison import compare
from convopt.codegen.machine_code import cross_compile
from convopt.compiler.plugins import COST_MODELS, plugin
from convopt.executors.executor import aligned_bytes
from convopt.graph.handover import OnnxRuntime
from convopt.support.timing import time_alternately
from convopt.targets import Target, find_target

TARGET = 2 * 4.79  # fused over scalar at full width: twice what was published for four lanes
BLOCKS = [
    Block(*numbers)
    for numbers in (
        *[(16, 112, 3, 1, 16), (64, 112, 3, 2, 24), (72, 56, 3, 1, 24), (72, 56, 5, 2, 40)],
        *[(120, 28, 5, 1, 40), (120, 28, 5, 1, 40), (240, 28, 3, 2, 80), (200, 14, 3, 1, 80)],
        *[(184, 14, 3, 1, 80), (184, 14, 3, 1, 80), (480, 14, 3, 1, 112), (672, 14, 3, 1, 112)],
        *[(672, 14, 5, 2, 160), (960, 7, 5, 1, 160), (960, 7, 5, 1, 160)],
    )
]
_WORKSPACE_BYTES = _PORT_BYTES = 4 << 20
# For cachegrind, to which the values are all the same: main(weights file, runs).
_DRIVER = f"""
#include <stdio.h>
#include <stdlib.h>
int net_run(void *, void **, void **, void *);
static _Alignas(64) char weights[{_PORT_BYTES}], workspace[{_WORKSPACE_BYTES}];
int main(int count, char **arguments) {{
    void *ports[{2 * len(BLOCKS)}];
    for (int n = 0; n < {2 * len(BLOCKS)}; n++) ports[n] = aligned_alloc(64, {_PORT_BYTES});
    int status = !fread(weights, 1, sizeof weights, fopen(arguments[1], "rb"));
    for (int run = atoi(arguments[2]); run--;)
        status |= net_run(weights, ports, ports + {len(BLOCKS)}, workspace);
    return status;
}}"""


class AlwaysFuse:
    name = "always_fuse"

    def cost(self, candidate: convopt.Candidate, target: Target) -> float:
        return plugin(COST_MODELS, "latency").cost(candidate, target) + candidate.work.steps


@dataclass
class Pairs:
    """Every block in one model, each with an input and an output of its own."""

    model: onnx.ModelProto
    parameters: list[list[np.ndarray]]
    inputs: list[np.ndarray]
    expected: list[np.ndarray]


def make_pairs() -> Pairs:
    random, nodes, constants, parameters, feeds = np.random.default_rng(0), [], {}, [], {}
    constants |= {"low": np.float32(0), "high": np.float32(6)}
    for n, (channels, size, taps, stride, outputs) in enumerate(BLOCKS):
        shapes = (channels, 1, taps, taps), (channels,), (outputs, channels, 1, 1), (outputs,)
        parameters.append([random.standard_normal(shape, np.float32) / taps for shape in shapes])
        names = [f"w{n}_{index}" for index in range(4)]
        constants |= zip(names, parameters[-1], strict=True)
        feeds[f"x{n}"] = random.standard_normal((1, channels, size, size), np.float32)
        window = {"group": channels, "strides": [stride] * 2, "pads": [taps // 2] * 4}
        nodes += [
            helper.make_node("Conv", [f"x{n}", *names[:2]], [f"a{n}"], **window),
            helper.make_node("Clip", [f"a{n}", "low", "high"], [f"b{n}"]),
            helper.make_node("Conv", [f"b{n}", *names[2:]], [f"y{n}"]),
        ]
    inputs = [helper.make_tensor_value_info(name, 1, x.shape) for name, x in feeds.items()]
    outputs = [helper.make_tensor_value_info(f"y{n}", 1, [None] * 4) for n in range(len(BLOCKS))]
    weights = [
        numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()
    ]
    graph = helper.make_graph(nodes, "pairs", inputs, outputs, weights)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    return Pairs(
        model, parameters, list(feeds.values()), OnnxRuntime(model, spin=False).run(None, feeds)
    )


def build_nchw(pairs: Pairs, target: Target, folder: Path) -> tuple[list, list]:
    """Write net.o and net.weights, and return the inputs and outputs as they want them."""
    folder.mkdir()
    (folder / "net.o").write_bytes(cross_compile(nchw_kernels.module_of(BLOCKS, target), target))
    np.concatenate([nchw_kernels.packed(*each) for each in pairs.parameters]).tofile(
        folder / "net.weights"
    )
    margins = ([(0, 0)] * 2 + [(block.taps // 2,) * 2] * 2 for block in BLOCKS)
    return list(map(np.pad, pairs.inputs, margins)), pairs.expected


def build_nhwc(pairs: Pairs, target: Target, folder: Path, *, fused: bool) -> tuple[list, list]:
    options = {"cost_model": AlwaysFuse()} if fused else {"disable": ["fuse_vertical"]}
    forced = {
        f"Conv_{3 * n + at}": name
        for n in range(len(BLOCKS))
        for at, name in ((0, "depthwise"), (2, "gemm"))
    }
    compiled = convopt.compile(
        pairs.model, target=target, threads=1, io_layout="nhwc", algorithm=forced, **options
    )
    steps = {layer.step for layer in compiled.layers if layer.convolution}
    assert len(steps) == len(BLOCKS) * (1 if fused else 2)
    compiled.export(folder)
    return tuple(
        [np.moveaxis(x, 1, -1) for x in arrays] for arrays in (pairs.inputs, pairs.expected)
    )


def checked_call(folder: Path, inputs: list, expected: list) -> Callable[[], int]:
    subprocess.run(["cc", "-shared", "net.o", "-lm", "-o", "net.so"], cwd=folder, check=True)

    def aligned(array: np.ndarray) -> np.ndarray:
        copy = (
            aligned_bytes(array.nbytes + 4 * SLACK)[: array.nbytes]
            .view(array.dtype)
            .reshape(array.shape)
        )
        copy[...] = array
        return copy

    weights = aligned(np.fromfile(folder / "net.weights", np.uint8))
    workspace = aligned_bytes(_WORKSPACE_BYTES)
    ports = list(map(aligned, inputs)), [aligned(np.zeros_like(y)) for y in expected]
    lists = [(ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays)) for arrays in ports]
    run = ctypes.CDLL(folder / "net.so").net_run

    def call(kept: object = ports) -> int:
        return run(weights.ctypes, *lists, workspace.ctypes)

    assert call() == 0
    assert compare(ports[1], expected).relative < 1e-5
    return call


def cache_misses(folder: Path, machine: Target) -> np.ndarray:
    """Data references, L1 misses and last-level misses of one run, once the first has been."""
    subprocess.run(
        ["cc", "-xc", "-", "-xnone", "net.o", "-lm"], input=_DRIVER.encode(), cwd=folder, check=True
    )
    caches = f"--D1={machine.l1_bytes},4,64", f"--LL={machine.l3_bytes},16,64"
    counts = []
    for runs in "12":
        command = [
            "valgrind",
            "--tool=cachegrind",
            "--cache-sim=yes",
            *caches,
            "./a.out",
            "net.weights",
            runs,
        ]
        log = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr
        found = (
            re.search(rf"{key}: +([\d,]+)", log)[1]
            for key in ("D +refs", "D1 +misses", "LLd misses")
        )
        counts.append([int(number.replace(",", "")) for number in found])
    return np.subtract(counts[1], counts[0])


def measure(pairs: Pairs, target: Target, folder: Path, caches: Target | None) -> float:
    builds = {
        "NCHW, scalar": lambda to: build_nchw(pairs, replace(target, lanes=1), to),
        "NCHW, vectorised": lambda to: build_nchw(pairs, target, to),
        "NHWC": lambda to: build_nhwc(pairs, target, to, fused=False),
        "NHWC, fused": lambda to: build_nhwc(pairs, target, to, fused=True),
    }
    folders = {name: folder / f"{target.lanes}_{index}" for index, name in enumerate(builds)}
    calls = {
        name: checked_call(folders[name], *build(folders[name])) for name, build in builds.items()
    }
    seconds = {name: timing.median for name, timing in time_alternately(calls, 1.5).items()}
    header = [
        "variant",
        "ms",
        "speed-up",
        *["L1 misses", "of references", "last-level misses"] * bool(caches),
    ]
    print(f"\n{target.lanes} lanes\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name, taken in seconds.items():
        cells = [name, f"{taken * 1e3:.2f}", f"{seconds['NCHW, scalar'] / taken:.2f}"]
        if caches:
            references, first, last = cache_misses(folders[name], caches)
            cells += [f"{first:,}", f"{first / references:.1%}", f"{last:,}"]
        print(f"| {' | '.join(cells)} |")
    return seconds["NCHW, scalar"] / seconds["NHWC, fused"]


if __name__ == "__main__":
    a55, pairs = find_target("cortex-a55"), make_pairs()
    sizes = {key: getattr(a55, key) for key in ("lanes", "l1_bytes", "l2_bytes", "l3_bytes")}
    with tempfile.TemporaryDirectory() as folder:
        measure(pairs, replace(find_target("x86-64-v3"), **sizes), Path(folder), a55)
        sys.exit(
            "Missed the target"
            if measure(pairs, find_target("host"), Path(folder), None) < TARGET
            else 0
        )

"""The peak memory of a process that opens one network, beside onnxruntime's.

python benchmarks/memory.py [MODEL.onnx ...]      (Linux; by default, the suite)

The target is twice onnxruntime's peak plus 150 MB. Weights that are packed for Winograd are left
aside, since they are larger by design. The exit status is 1 if a network misses the target.
"""

import importlib
import os
import re
import sys
import tempfile
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from suite import SUITE

ALLOWANCE = 150_000_000 >> 20  # MiB


def peak_mebibytes() -> int:
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def measure(
    runtime: str, path: Path, size: int | None, cache: str
) -> tuple[int, int, dict[str, int]]:
    """The peak when open, the peak after runs at `size` if there is one, and the packed weights."""
    os.environ["CONVOPT_CACHE_DIR"] = cache
    session = importlib.import_module(runtime).InferenceSession(path)
    when_open = peak_mebibytes()
    for _ in range(3 if size else 0):
        session.run(None, {"input": np.zeros((1, 3, size, size), np.float32)})
    return when_open, peak_mebibytes(), transformed(session) if runtime == "convopt" else {}


def transformed(session: Any) -> dict[str, int]:
    """The MiB of weights that are packed for each transform, with their plain copies."""
    from convopt.kernels.kernel import footprint

    session = session._InferenceSession__engine.session
    target, sizes = session.backend.target, {"Winograd": 0, "FFT": 0}
    kernels = {
        address: stage.kernel
        for part in session.loaded.parts
        for executor in getattr(part, "executors", ())
        for stage, address in executor.packed.weights.items()
        if stage.parameters
    }
    for kernel in kernels.values():
        size = footprint(kernel, target).packed_bytes + kernel.reserve_bytes(target)
        sizes["Winograd"] += size * kernel.name.startswith(("winograd", "decomposed"))
        sizes["FFT"] += size * (kernel.name == "fft")
    return {name: size >> 20 for name, size in sizes.items()}


def main() -> int:
    models = [(Path(path), None) for path in sys.argv[1:]]
    models = models or [(network.path, network.size) for network in SUITE]
    missed = 0
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for path, size in models:
            # A first session generates code and a later one reads its program. The larger counts.
            with tempfile.TemporaryDirectory() as cache:
                first, later, (theirs, their_runs, _) = (
                    pool.apply(measure, (runtime, path, size, cache))
                    for runtime in ("convopt", "convopt", "onnxruntime")
                )
            ours, our_runs, packed = max(first, later, key=lambda figures: figures[0])
            allowed = 2 * theirs + ALLOWANCE + packed["Winograd"]
            missed += ours > allowed
            print(
                f"{path.stem}: opens in {ours} MiB, with {packed['Winograd']} for Winograd and "
                f"{packed['FFT']} for the FFT; onnxruntime {theirs}; "
                f"target {allowed}, {'met' if ours <= allowed else 'MISSED'}"
                + (f"; with runs {our_runs}, onnxruntime {their_runs}" if size else "")
            )
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())

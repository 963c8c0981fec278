"""The peak memory of a process that opens one network and runs it, beside onnxruntime's.

python benchmarks/memory.py      (Linux)
"""

import importlib
import re
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from suite import SUITE, Network


def peak_mebibytes(runtime: str, network: Network) -> int:
    session = importlib.import_module(runtime).InferenceSession(network.path)
    for _ in range(3):
        session.run(None, {"input": np.zeros((1, 3, network.size, network.size), np.float32)})
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


if __name__ == "__main__":
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for network in SUITE:
            ours, theirs = (
                pool.apply(peak_mebibytes, (runtime, network))
                for runtime in ("convopt", "onnxruntime")
            )
            print(f"{network.name}: {ours} MiB; onnxruntime {theirs}")

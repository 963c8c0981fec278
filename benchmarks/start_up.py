"""Seconds to a model's first result: with an empty cache, with a warm one, and from a bundle.

python benchmarks/switch.py piper      (which fetches the models)
python benchmarks/start_up.py [NAME ...]

Each figure is the median of alternating rounds, each in a new process. A bundle is timed as a whole
process, imports included. The others leave imports aside.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from switch import FOLDER

import convopt

ROUNDS, COLD_ROUNDS = 7, 3
RATIO, FLOOR = 1.2, 0.15  # A warm start may take this share of onnxruntime's time, or so long.
IMPORTS = """
import gc, onnxruntime, convopt.api, convopt.drop_in.opening, convopt.drop_in.surveying
from importlib.metadata import distribution
[each.load() for each in distribution("convopt").entry_points if each.group.startswith("convopt")]
gc.collect()
"""
SCRIPT = """
import sys, time, numpy
{imports}
feed = {{name: numpy.load(f"{{name}}.npy") for name in sys.argv[2:]}}
start = time.perf_counter()
{opener}(sys.argv[1]).run(None, feed)
print(time.perf_counter() - start)
"""


def deep_model(path: Path, layers: int = 5000) -> Path:
    random, nodes, weights = np.random.default_rng(0), [], []
    for index in range(layers):
        array = random.normal(0, (2 / (16 * 9)) ** 0.5, (16, 16, 3, 3)).astype(np.float32)
        weights.append(onnx.numpy_helper.from_array(array, f"w{index}"))
        source, total = f"x{index}", f"sum{index}"
        nodes.append(onnx.helper.make_node("Conv", [source, f"w{index}"], [total], pads=[1] * 4))
        nodes.append(onnx.helper.make_node("Relu", [total], [f"x{index + 1}"]))
    ends = [[onnx.helper.make_tensor_value_info(f"x{n}", 1, (1, 16, 8, 8))] for n in (0, layers)]
    graph = onnx.helper.make_graph(nodes, "deep", *ends, weights)
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(onnx.helper.make_model(graph, ir_version=8, opset_imports=opsets), path)
    return path


def cases(folder: Path) -> dict[str, tuple[Path, dict[str, np.ndarray], float]]:
    """Each model's file, its feed, and its target with an empty cache."""
    random = np.random.default_rng(0)
    phonemes = {"input": random.integers(1, 100, (1, 80)), "input_lengths": np.array([80])}
    kokoro = {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 0]]),
        "style": random.normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.float32([1]),
    }
    return {
        "yolo": (FOLDER / "static.onnx", {"images": random.random((1, 3, 640, 640), "f")}, 3.5),
        "piper": (FOLDER / "piper.onnx", phonemes | {"scales": np.float32([0, 1, 0])}, 5),
        "kokoro": (FOLDER / "kokoro.onnx", kokoro, 10),
        "deep": (deep_model(folder / "deep.onnx"), {"x0": random.random((1, 16, 8, 8), "f")}, 5),
    }


def measure(name: str, model: Path, feed: dict[str, np.ndarray], cold_target: float) -> list[str]:
    """Returns the targets that are missed."""
    folder = Path.cwd()
    for key, array in feed.items():
        np.save(key, array)
    convopt.compile(model).bundle(bundle := folder / "model.bundle")

    def seconds(imports: str, opener: str, path: Path, cache: str) -> tuple[float, float]:
        """To the first result, and for the whole process."""
        command = [sys.executable, "-c", SCRIPT.format(imports=imports, opener=opener), path, *feed]
        environment = {**os.environ, "CONVOPT_CACHE_DIR": str(folder / name / cache)}
        start = time.perf_counter()
        printed = subprocess.check_output(command, env=environment)
        return float(printed), time.perf_counter() - start

    ours = "convopt.InferenceSession"
    cold = np.median([seconds(IMPORTS, ours, model, str(n))[0] for n in range(COLD_ROUNDS)])
    sides = (
        ("import onnxruntime", "onnxruntime.InferenceSession", model, "0"),
        (IMPORTS, ours, model, "0"),
        ("import convopt", ours, model, "0"),
        ("import convopt", "convopt.load_bundle", bundle, "empty"),
    )
    rounds = [[seconds(*side) for side in sides] for _ in range(ROUNDS)]
    (theirs, their_process), (warm, _), (_, process), (_, bundled) = np.median(rounds, 0)
    figures = theirs, cold, warm, their_process, process, bundled
    print(f"{name:8}", *(f"{figure:11.2f}" for figure in figures), flush=True)
    verdicts = {
        "empty cache": cold <= cold_target,
        "warm cache": warm <= max(RATIO * theirs, FLOOR),
        "bundle": bundled <= RATIO * their_process,
    }
    return [f"{name}, {target}" for target, is_met in verdicts.items() if not is_met]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        # An installed package has its bytecode, whatever this environment says.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(scratch, "bytecode"))
        print(f"{'':8} {'to the first result':^35} {'whole process':^35}")
        titles = "onnxruntime", "empty cache", "warm cache", "onnxruntime", "warm cache", "bundle"
        print(f"{'':8}", *(f"{title:>11}" for title in titles))
        chosen = {k: v for k, v in cases(Path(scratch)).items() if k in (sys.argv[1:] or [k])}
        missed = [each for name, case in chosen.items() for each in measure(name, *case)]
        os.chdir(Path(__file__).parent)
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)

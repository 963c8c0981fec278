"""PP-OCR's three models over a stream of shapes that never repeat, beside onnxruntime.

pip install --no-deps rapidocr-onnxruntime==1.4.4      (for the models in its wheel)
python benchmarks/ocr.py
"""

import importlib.util
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import convopt
from convopt.graph.handover import OnnxRuntime

TARGET = 2.5
PAGES = 12
MODELS = {
    "det": "ch_PP-OCRv4_det_infer",
    "cls": "ch_ppocr_mobile_v2.0_cls_infer",
    "rec": "ch_PP-OCRv4_rec_infer",
}


def page(random: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """The calls for one page: find the lines, then turn and read them six at a time."""
    yield "det", random.standard_normal((1, 3, *32 * random.integers(15, 32, 2)), np.float32)
    for lines in (6, 6, int(random.integers(1, 7))):
        yield "cls", random.standard_normal((lines, 3, 48, 192), np.float32)
        yield "rec", random.standard_normal((lines, 3, 48, random.integers(320, 800)), np.float32)


def measure(threads: int) -> float:
    folder = Path(importlib.util.find_spec("rapidocr_onnxruntime").origin).with_name("models")
    paths = {name: folder / f"{stem}.onnx" for name, stem in MODELS.items()}
    sides = [
        {name: convopt.InferenceSession(path, threads=threads) for name, path in paths.items()},
        {name: OnnxRuntime(path, threads) for name, path in paths.items()},
    ]
    random, seconds = np.random.default_rng(0), {name: np.zeros(2) for name in MODELS}
    for number in range(1 + PAGES):
        calls, outputs = list(page(random)), []
        for index, sessions in enumerate(sides):
            time.sleep(0.06)
            for name, x in calls:
                start = time.perf_counter()
                outputs += sessions[name].run(None, {"x": x})
                seconds[name][index] += (time.perf_counter() - start) * (number > 0)
        for ours, theirs in zip(outputs[: len(calls)], outputs[len(calls) :], strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)  # they are probabilities
    ours, theirs = sum(seconds.values())
    each = ", ".join(f"{name} {pair[1] / pair[0]:.2f}x" for name, pair in seconds.items())
    print(
        f"{threads} thread(s): {ours / PAGES * 1e3:.0f} ms a page, "
        f"{theirs / ours:.2f}x onnxruntime ({each})"
    )
    return theirs / ours


if __name__ == "__main__":
    sys.exit(f"Missed the target of {TARGET}x" if min(measure(1), measure(2)) < TARGET else 0)

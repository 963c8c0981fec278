"""Compile a model once, then serve it."""

import tempfile
from pathlib import Path

import numpy as np

import convopt

source = Path(__file__).with_name("tiny_mobilenet.onnx")

with tempfile.TemporaryDirectory() as folder:
    # When building: compile, check against onnxruntime, and save.
    compiled = convopt.compile(source, verify=True)
    if not compiled.verification.passed:
        raise SystemExit(f"{compiled.verification.first_failure} departs from onnxruntime")
    compiled.save(Path(folder, "model.onnx"))

    # When serving: the same calls as onnxruntime's.
    session = convopt.InferenceSession(Path(folder, "model.onnx"))
    images = np.random.default_rng(0).standard_normal((4, 3, 96, 96), np.float32)
    (logits,) = session.run(None, {"image": images})
    print("classes:", logits.argmax(axis=1))

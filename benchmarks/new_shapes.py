"""What a new height and width cost: a run at a shape never seen, less the next run at that shape.

Times are the thread's own CPU time, on one thread, so a busy machine disturbs them little.

python benchmarks/new_shapes.py
"""

import gc
import sys
import time
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import helper, numpy_helper
from suite import networks_named

import convopt
from convopt.graph.handover import OnnxRuntime

TARGETS = {"five layers": 0.1e-3, "mobilenet_v2": 1e-3}  # seconds
SHAPES = 100
PHOTOGRAPHS = 30
FACE_NETWORK = """
<ir_version: 8, opset_import: ["": 17]>
proposals (float[1, 3, h, w] input) => (float[1, 4, a, b] boxes, float[1, 2, a, b] faces) {
    conv1 = Conv(input, weights1, bias1)
    active1 = PRelu(conv1, slope1)
    pool = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(active1)
    conv2 = Conv(pool, weights2, bias2)
    active2 = PRelu(conv2, slope2)
    conv3 = Conv(active2, weights3, bias3)
    active3 = PRelu(conv3, slope3)
    boxes = Conv(active3, weights4, bias4)
    scores = Conv(active3, weights5, bias5)
    faces = Softmax<axis = 1>(scores)
}
"""


def face_network(random: np.random.Generator) -> onnx.ModelProto:
    """MTCNN's P-Net, with random weights."""
    model = onnx.parser.parse_model(FACE_NETWORK)
    layers = (10, 3, 3, 3), (16, 10, 3, 3), (32, 16, 3, 3), (4, 32, 1, 1), (2, 32, 1, 1)
    for number, weights in enumerate(layers, 1):
        shapes = {"weights": weights, "bias": weights[:1], "slope": (weights[0], 1, 1)}
        for kind, shape in shapes.items():
            if (name := f"{kind}{number}") in FACE_NETWORK:
                values = random.normal(0, 0.2, shape).astype(np.float32)
                model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def dynamic_mobilenet() -> onnx.ModelProto:
    model = onnx.load(networks_named(("mobilenet_v2",))[0].path)
    dynamic = helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, [1, 3, "h", "w"])
    model.graph.input[0].CopyFrom(dynamic)
    del model.graph.value_info[:]
    return model


def seconds_of(session: object, image: np.ndarray) -> float:
    start = time.thread_time()
    session.run(None, {"input": image})
    return time.thread_time() - start


def new_shape_cost(model: onnx.ModelProto, sides: range, random: np.random.Generator) -> float:
    """The median. No height comes twice, and no width."""
    session, costs = convopt.InferenceSession(model, threads=1), []
    for size in zip(*(random.permutation(sides)[:SHAPES] for _ in range(2)), strict=True):
        image = random.random((1, 3, *size), np.float32)
        costs.append(seconds_of(session, image) - seconds_of(session, image))
    return float(np.median(costs))


def pyramid(random: np.random.Generator) -> Iterator[np.ndarray]:
    """MTCNN's scales of one photograph, for faces of 20 pixels and more."""
    size = random.integers(200, 640, 2) * 12 / 20
    while size.min() >= 12:
        yield random.random((1, 3, *np.ceil(size).astype(int)), np.float32)
        size *= 0.709


def compare_pyramids(model: onnx.ModelProto, random: np.random.Generator) -> None:
    ours, theirs = convopt.InferenceSession(model, threads=1), OnnxRuntime(model, 1)
    gc.collect()  # Compiling leaves a full collection due, which is a cost of opening a model.
    seconds = np.zeros(3)
    for _ in range(PHOTOGRAPHS):
        images = list(pyramid(random))
        seconds += [sum(seconds_of(side, x) for x in images) for side in (ours, ours, theirs)]
    new, again, reference = seconds / PHOTOGRAPHS * 1e3
    print(
        f"A pyramid of a new size: {new:.2f} ms, {reference / new:.2f}x onnxruntime's speed. "
        f"Of the same size again: {again:.2f} ms, {reference / again:.2f}x"
    )


def main() -> list[str]:
    """The targets that were missed."""
    random = np.random.default_rng(0)
    faces = face_network(random)
    costs = {
        "five layers": new_shape_cost(faces, range(12, 140), random),
        "mobilenet_v2": new_shape_cost(dynamic_mobilenet(), range(128, 320), random),
    }
    for name, cost in costs.items():
        print(f"A new shape on {name}: {cost * 1e3:.3f} ms (target {TARGETS[name] * 1e3:g})")
    compare_pyramids(faces, random)
    return [name for name, cost in costs.items() if cost > TARGETS[name]]


if __name__ == "__main__":
    sys.exit(f"Missed the target on {' and '.join(missed)}" if (missed := main()) else 0)

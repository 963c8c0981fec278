"""Random single-layer models through convopt.InferenceSession, beside onnxruntime.

A lone layer pays for its own layout conversions and has nothing to fuse with. So this shows whether
convopt hands over the layers that it would lose on.
"""

import argparse
import logging
import time
from collections.abc import Callable
from math import inf, prod
from random import Random
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import convopt

FEW, MANY = (1, 1, 1, 2, 3, 3, 4, 6, 8), (12, 16, 24, 32, 48, 64, 96, 128, 256, 512)
MOST_VALUES, MOST_OPERATIONS = 1 << 21, 3e8  # of a tensor and of a layer, to keep a run short
SHORTEST_SECONDS = 10e-6  # A shorter call shows only what it costs to get from Python to the layer.


class Layer(NamedTuple):
    op_type: str
    shape: tuple[int, ...]
    constants: list[tuple[int, ...] | np.ndarray]  # A shape stands for random weights.
    attributes: dict[str, Any]
    outputs: float  # roughly
    terms: int = 1  # of each output

    def __str__(self) -> str:
        constants = [
            each if isinstance(each, tuple) else each[:4].tolist() for each in self.constants
        ]
        attributes = [f"{name}={value}" for name, value in self.attributes.items()]
        return " ".join(map(str, [self.op_type, self.shape, *filter(None, constants), *attributes]))

    def model(self) -> bytes:
        random, weights = np.random.default_rng(0), []
        for index, each in enumerate(self.constants):
            array = random.standard_normal(each) if isinstance(each, tuple) else each
            weights.append(numpy_helper.from_array(array.astype(np.float32), f"w{index}"))
        inputs = ["x", *(each.name if prod(each.dims) else "" for each in weights)]
        graph = helper.make_graph(
            [helper.make_node(self.op_type, inputs, ["y"], **self.attributes)],
            "layer",
            [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, self.shape)],
            [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
            [each for each in weights if each.name in inputs],
        )
        opsets = [helper.make_opsetid("", 17)]
        return helper.make_model_gen_version(graph, opset_imports=opsets).SerializeToString()


def spread(random: Random, least: int, most: int) -> int:
    """Each octave is as likely as any other."""
    return round(least * (most / least) ** random.random())


def channels(random: Random) -> int:
    return random.choice(random.choice([FEW, MANY]))


def map_shape(random: Random) -> tuple[int, ...]:
    images, side = random.choice([1, 1, 1, 1, 2, 4]), spread(random, 7, 512)
    pixels = [(spread(random, 64, 64000),), (side, side), (side, spread(random, 7, 512))]
    return images, channels(random), *random.choice(pixels)


def window(random: Random, shape: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """Its taps and its strides."""
    if len(shape) == 3:
        taps = random.choice([1, 2, 3, 3, 5, 7, 11, 16, 31, 64, 100, 255])
        return [min(taps, shape[2])], [random.choice([1, 1, 1, 2, 4, max(1, taps // 2), taps])]
    taps = random.choice([1, 2, 3, 3, 3, 4, 5, 7, 11, 15, 31])
    pair = random.choice([(taps, taps)] * 6 + [(1, taps), (taps, 1)])
    return list(map(min, pair, shape[2:])), [random.choice([1, 1, 1, 2, 2, min(taps, 4)])] * 2


def grouping(random: Random, inputs: int) -> tuple[int, int]:
    """Groups and output channels."""
    outputs = channels(random)
    common = [groups for groups in (2, 4, 8, 32) if inputs % groups == outputs % groups == 0]
    grouped = [(random.choice(common or [1]), outputs), (inputs, 2 * inputs)]
    return random.choice([(1, outputs)] * 4 + [(inputs, inputs)] * 2 + grouped)


def convolution(random: Random) -> Layer:
    shape = map_shape(random)
    (taps, strides), (groups, outputs) = window(random, shape), grouping(random, shape[1])
    dilation = random.choice([1, 1, 1, 1, 2, 4])
    is_padded = dilation > 1 or random.random() < 0.7
    pads = [size // 2 * dilation * is_padded for size in taps] * 2
    attributes = {"group": groups, "strides": strides, "pads": pads}
    attributes["dilations"] = [dilation] * len(taps)
    weights = outputs, shape[1] // groups, *taps
    size = prod(shape) / shape[1] * outputs / prod(strides)
    return Layer("Conv", shape, [weights, (outputs,)], attributes, size, prod(weights[1:]))


def transposed(random: Random) -> Layer:
    shape = map_shape(random)
    groups, outputs = grouping(random, shape[1])
    stride, rank = random.choice([1, 2, 2, 2, 4, 8]), len(shape) - 2
    taps = random.choice([stride, stride + 1, 2 * stride, 4 * stride])
    pads = [(taps - stride) // 2] * 2 * rank
    attributes = {"group": groups, "strides": [stride] * rank, "pads": pads}
    weights = shape[1], outputs // groups, *[taps] * rank
    size = prod(shape) / shape[1] * outputs * stride**rank
    terms = shape[1] // groups * (taps // stride) ** rank
    return Layer("ConvTranspose", shape, [weights, (outputs,)], attributes, size, terms)


def pool(random: Random) -> Layer:
    shape = map_shape(random)
    op_type = random.choice(["MaxPool", "AveragePool"] * 4 + ["GlobalAveragePool", "GlobalMaxPool"])
    if op_type.startswith("Global"):
        return Layer(op_type, shape, [], {}, prod(shape))
    (taps, strides), is_padded = window(random, shape), random.random() < 0.6
    pads = [(size - 1) // 2 * is_padded for size in taps] * 2
    attributes = {"kernel_shape": taps, "strides": strides, "pads": pads}
    return Layer(op_type, shape, [], attributes, prod(shape) / prod(strides), sum(taps))


def resize(random: Random) -> Layer:
    shape, scale = map_shape(random), random.choice([0.25, 0.5, 0.75, 1.5, 2, 2, 2, 4])
    scales = np.array([1, 1, *[scale] * (len(shape) - 2)])
    mode = random.choice(["nearest", "linear", "linear", "cubic"][: len(shape)])
    attributes = {"mode": mode}
    if mode == "nearest" and random.random() < 0.7:  # as PyTorch exports it
        attributes |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return Layer("Resize", shape, [np.empty(0), scales], attributes, prod(shape) * scales.prod())


def normalisation(random: Random) -> Layer:
    shape = map_shape(random)
    rows, by_channel = (spread(random, 1, 4096), spread(random, 4, 4096)), [shape[1:2]] * 2
    layers = [
        ("BatchNormalization", shape, [*by_channel, shape[1:2], np.ones(shape[1])], {}),
        ("InstanceNormalization", shape, by_channel, {}),
        ("LayerNormalization", rows, [rows[1:]] * 2, {}),
        ("Softmax", rows, [], {}),
        ("Softmax", shape, [], {"axis": 1}),
    ]
    op_type, shape, constants, attributes = random.choice(layers)
    return Layer(op_type, shape, constants, attributes, prod(shape))


def product(random: Random) -> Layer:
    rows = random.choice([1, spread(random, 1, 4096), spread(random, 1, 4096)])
    depth, columns = spread(random, 2, 4096), spread(random, 1, 2048)
    if random.random() < 0.5:
        return Layer("MatMul", (1, rows, depth), [(depth, columns)], {}, rows * columns, depth)
    constants = [(columns, depth), (columns,)]
    return Layer("Gemm", (rows, depth), constants, {"transB": 1}, rows * columns, depth)


KINDS = [convolution] * 8 + [pool] * 4 + [transposed, resize, normalisation, product] * 2


def random_layer(seed: int, number: int) -> Layer:
    random = Random(f"{seed} {number}")
    kind = random.choice(KINDS)
    while True:
        layer = kind(random)
        weights = (prod(each) for each in layer.constants if isinstance(each, tuple))
        largest = max(prod(layer.shape), layer.outputs, *weights)
        if largest <= MOST_VALUES and layer.outputs * layer.terms <= MOST_OPERATIONS:
            return layer


def best_seconds(calls: list[Callable[[], object]], rounds: int, threads: int) -> list[float]:
    """The shortest time of each, over alternating rounds of about two milliseconds."""
    best = [inf] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            time.sleep(0.06 * (threads > 1))  # The other runtime's threads spin for a while.
            call()
            end = (now := time.perf_counter()) + 2e-3
            while now < end:
                start = now
                call()
                now = time.perf_counter()
                best[index] = min(best[index], now - start)
    return best


def measure(layer: Layer, threads: int, rounds: int) -> tuple[float, float, bool]:
    """convopt's seconds, onnxruntime's, and whether convopt handed the layer over."""
    model, options = layer.model(), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    sessions = [each.InferenceSession(model, options) for each in (convopt, onnxruntime)]
    feed = {"x": np.random.default_rng(1).standard_normal(layer.shape, np.float32)}
    calls = [lambda session=session: session.run(None, feed) for session in sessions]
    (ours,), (theirs,) = (call() for call in calls)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * np.abs(theirs).max())
    seconds = best_seconds(calls, rounds, threads)
    layers = convopt.compile(model, threads=threads).layers
    return seconds[0], seconds[1], any(each.handover for each in layers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--all", action="store_true", help="list the layers that win, too")
    arguments = parser.parse_args()
    logging.getLogger("convopt").setLevel(logging.ERROR)

    layers = [random_layer(arguments.seed, number) for number in range(arguments.models)]
    first = [measure(layer, arguments.threads, 3) for layer in layers]
    speeds, handed_over = [], 0
    for number, (layer, (ours, theirs, is_handed_over)) in enumerate(
        zip(layers, first, strict=True)
    ):
        # Chance alone would put a few of so many below the line, so both sides get a second turn.
        if theirs < 0.95 * ours:
            ours, theirs = map(min, (ours, theirs), measure(layer, arguments.threads, 15))
        if theirs >= SHORTEST_SECONDS:
            speeds.append(theirs / ours)
            handed_over += is_handed_over
            if arguments.all or speeds[-1] < 0.92:
                engine = "handed over" if is_handed_over else "native"
                print(f"{number:3} {speeds[-1]:5.2f}x of {theirs * 1e6:6.0f} us, {engine}: {layer}")
    print(f"{len(speeds)} layers take onnxruntime {SHORTEST_SECONDS * 1e6:.0f} us or more.")
    print(f"Geometric mean: {np.exp(np.log(speeds).mean()):.2f}x. Slowest: {min(speeds):.2f}x.")
    print(f"Under 0.92x: {np.mean(np.less(speeds, 0.92)):.1%}. Handed over: {handed_over}.")


if __name__ == "__main__":
    main()

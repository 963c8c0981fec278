"""Building small ONNX models, and checking convopt on them against onnxruntime."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import convopt
from convopt.runtime.bundle import Bundle
from convopt.support.serialisation import deserialise, serialise
from convopt.targets import find_target, host_target, runs_here

SAMPLES = Path(__file__).parents[2] / "samples"
MOBILENET, RESNET = SAMPLES / "tiny_mobilenet.onnx", SAMPLES / "tiny_resnet.onnx"
BACKENDS = ("native", "numpy")
ALL_BACKENDS = (*BACKENDS, "bit-true")
FOREIGN = "Asinh"  # an operator that only onnxruntime has
# The generator's forms for AVX-512, AVX2 and NEON, as far as this CPU can run them.
WIDTHS = [
    replace(host_target(), lanes=lanes, registers=registers)
    for lanes, registers in ((16, 32), (8, 16), (4, 32))
    if lanes <= host_target().lanes
]


# Other instruction sets, which differ in their dot products.
_AVX2 = find_target("x86-64-v3")
_AVX_VNNI = replace(_AVX2, name="avx-vnni", features=(*_AVX2.features, "avxvnni"))
WIDTHS += filter(runs_here, [find_target("x86-64-v4"), _AVX2, _AVX_VNNI])


class Graph:
    """`graph.Relu(x)` adds a node and returns its output's name. Arrays become initializers."""

    def __init__(self, opset=17, seed=0):
        self.opset, self.random = opset, np.random.default_rng(seed)
        self.nodes, self.inputs, self.weights = [], [], []

    def __getattr__(self, op_type):
        if not op_type[0].isupper():
            raise AttributeError(op_type)

        def add(*inputs, name=None, outputs=1, **attributes):
            name = f"{op_type.lower()}{len(self.nodes)}" if name is None else name
            names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
            results = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
            self.nodes.append(helper.make_node(op_type, names, results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def foreign(self, x, **options):
        """A smooth element-wise node that convopt hands over."""
        return getattr(self, FOREIGN)(x, **options)

    def input(self, *shape, name="x", dtype=np.float32):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def constant(self, value):
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def normal(self, *shape, scale=1.0):
        return (self.random.standard_normal(shape) * scale).astype(np.float32)

    def conv(self, x, inputs, outputs, size=3, group=1, bias=True, **attributes):
        fan_in = inputs // group * size * size
        weights = self.normal(outputs, inputs // group, size, size, scale=fan_in**-0.5)
        if "auto_pad" not in attributes:
            attributes.setdefault("pads", [size // 2] * 4)
        return self.Conv(x, weights, *[self.normal(outputs)] * bias, group=group, **attributes)

    def batch_norm(self, x, channels, **attributes):
        variance = self.random.uniform(0.5, 2, channels).astype(np.float32)
        return self.BatchNormalization(x, *self.normal(3, channels), variance, **attributes)

    def model(self, *outputs):
        outputs = outputs or self.nodes[-1].output
        values = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, values, self.weights)
        model = helper.make_model_gen_version(
            graph, opset_imports=[helper.make_opsetid("", self.opset)]
        )
        domains = {node.domain for node in self.nodes} & {"com.microsoft"}
        model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in domains)
        model.ir_version = max(model.ir_version, 4)
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        del model.graph.value_info[:]
        return model


def noise(model, seed=0, **shapes):
    random, feeds = np.random.default_rng(seed), {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = shapes.get(value.name, [dim.dim_value or 1 for dim in tensor.shape.dim])
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        values = (
            random.standard_normal(shape) if dtype.kind == "f" else random.integers(0, 256, shape)
        )
        feeds[value.name] = values.astype(dtype)
    return feeds


def run_reference(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def outputs_of(model, backend, **feeds):
    """With nothing handed over to onnxruntime."""
    return convopt.compile(model, strict=True).session(backend).run(None, feeds)


def assert_close(actual, expected, tolerance=1e-5):
    """The largest error over the largest value; NaN and infinity must be in the same places."""
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        scale = np.abs(theirs[np.isfinite(theirs)], dtype=np.float64).max(initial=0)
        np.testing.assert_allclose(
            ours, theirs, rtol=0, atol=tolerance * scale * (ours.dtype.kind == "f")
        )


def check(model, *feeds, tolerance=1e-5, **options):
    """Both forms of the file, both executors and a bundle agree with the source."""
    compiled = convopt.compile(model, **options)
    files = [compiled.to_onnx(), compiled.to_onnx(fused=True)]
    sessions = [
        convopt.load(file).session(backend) for file, backend in zip(files, BACKENDS, strict=True)
    ]
    bundle = deserialise(*serialise(Bundle.of(sessions[0])))
    restored = bundle.session(None, lambda: sessions[0].compiled)
    for feed in feeds or [noise(model)]:
        np.testing.assert_equal(restored.run(None, feed), sessions[0].run(None, feed))
        expected = run_reference(model, feed)
        for file in files:
            assert_close(run_reference(file, feed), expected, tolerance)
        for session in sessions:
            outputs = session.run(None, feed)
            assert [array.dtype for array in outputs] == [array.dtype for array in expected]
            assert_close(outputs, expected, tolerance)
    return compiled


def structure(compiled):
    """Each step as text, such as "Conv+Relu > Conv"."""
    steps = {}
    for layer in compiled.layers:
        steps.setdefault(layer.step, []).append("+".join([layer.op, *layer.fused]))
    return [" > ".join(layers) for layers in steps.values()]


class Indifferent:
    """With nothing to choose between them, every proposed fusion is taken."""

    name = "indifferent"

    def cost(self, candidate, target):
        return 1.0


def with_wrong_weight(model, layer):
    name = next(node.input[1] for node in model.graph.node if node.name == layer)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    weights = numpy_helper.to_array(tensor).copy()
    weights.flat[4] += 0.05
    tensor.CopyFrom(numpy_helper.from_array(weights, name))
    return model

"""Make the two sample models: seeded weights, with BatchNormalization left in the graph.

Each BatchNormalization's statistics are those of a batch of noise run through the layers before it,
as training would leave them.
"""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

SIZE = 96


class Network:
    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)
        self.batch = self.random.standard_normal((8, 3, SIZE, SIZE), np.float32)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def add(self, op_type: str, name: str, *inputs: str | np.ndarray, **attributes: object) -> str:
        names = [
            value if isinstance(value, str) else f"{name}.{index}"
            for index, value in enumerate(inputs)
        ]
        for tensor_name, value in zip(names, inputs, strict=True):
            if not isinstance(value, str):
                self.weights.append(numpy_helper.from_array(value.astype(np.float32), tensor_name))
        self.nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def conv_bn(
        self, name: str, x: str, channels: int, size: int, stride: int = 1, groups: int = 1
    ) -> str:
        shape = (channels, self.run(x).shape[1] // groups, size, size)
        weights = self.random.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        x = self.add(
            "Conv", name, x, weights, group=groups, strides=[stride] * 2, pads=[size // 2] * 4
        )
        values = self.run(x)
        gain, offset = self.random.uniform(0.5, 1.5, channels), self.random.normal(0, 0.3, channels)
        statistics = values.mean((0, 2, 3)), values.var((0, 2, 3))
        return self.add("BatchNormalization", f"{name}.bn", x, gain, offset, *statistics)

    def relu6(self, x: str) -> str:
        return self.add("Clip", f"{x}.relu6", x, np.array(0), np.array(6))

    def relu(self, x: str) -> str:
        return self.add("Relu", f"{x}.relu", x)

    def classifier(self, x: str) -> onnx.ModelProto:
        x = self.add("Flatten", "flatten", self.add("GlobalAveragePool", "pool", x))
        weights = self.random.normal(0, 0.2, (10, self.run(x).shape[1]))
        self.add("Gemm", "logits", x, weights, self.random.normal(0, 0.1, 10), transB=1)
        return self.model(helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 10]))

    def model(self, output: onnx.ValueInfoProto) -> onnx.ModelProto:
        image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, SIZE, SIZE])
        graph = helper.make_graph(self.nodes, "sample", [image], [output], self.weights)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])

    def run(self, name: str) -> np.ndarray:
        if name == "image":
            return self.batch
        model = self.model(onnx.ValueInfoProto(name=name)).SerializeToString()
        return onnxruntime.InferenceSession(model).run(None, {"image": self.batch})[0]


def tiny_mobilenet() -> onnx.ModelProto:
    net, channels = Network(seed=1), 16
    x = net.relu6(net.conv_bn("stem", "image", channels, 3, stride=2))
    for number, (outputs, stride) in enumerate([(24, 2), (24, 1), (48, 2), (48, 1)], 1):
        name, wide = f"block{number}", 6 * channels
        y = net.relu6(net.conv_bn(f"{name}.expand", x, wide, 1))
        y = net.relu6(net.conv_bn(f"{name}.depthwise", y, wide, 3, stride, groups=wide))
        y = net.conv_bn(f"{name}.project", y, outputs, 1)
        x, channels = net.add("Add", f"{name}.add", y, x) if stride == 1 else y, outputs
    return net.classifier(net.relu6(net.conv_bn("head", x, 256, 1)))


def tiny_resnet() -> onnx.ModelProto:
    net = Network(seed=2)
    x = net.relu(net.conv_bn("stem", "image", 32, 7, stride=2))
    x = net.add("MaxPool", "stem.pool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for number, (channels, stride) in enumerate([(32, 1), (64, 2), (64, 1)], 1):
        name = f"block{number}"
        y = net.relu(net.conv_bn(f"{name}.conv1", x, channels, 3, stride))
        y = net.conv_bn(f"{name}.conv2", y, channels, 3)
        shortcut = x if stride == 1 else net.conv_bn(f"{name}.shortcut", x, channels, 1, stride)
        x = net.relu(net.add("Add", f"{name}.add", y, shortcut))
    return net.classifier(x)


if __name__ == "__main__":
    for make in (tiny_mobilenet, tiny_resnet):
        onnx.save(make(), Path(__file__).with_name(f"{make.__name__}.onnx"))

"""Seeded graphs with branches, shared values and mixed operators, on dynamic shapes."""

import numpy as np

from support.graphs import FOREIGN, Graph

UNARY = [
    "Relu",
    "Sigmoid",
    "Tanh",
    "HardSwish",
    "HardSigmoid",
    "LeakyRelu",
    "Elu",
    "Softplus",
    "Erf",
    "Neg",
    "Abs",
    "Identity",
    "Sin",
    FOREIGN,
]


class RandomGraph:
    """Every map has the input's batch, and its pixels or a fixed fraction of them: its `level`."""

    def __init__(self, seed):
        self.graph = graph = Graph(
            opset=int(np.random.default_rng(seed).choice([14, 17, 19, 21])), seed=seed
        )
        self.pick = lambda *options: options[graph.random.integers(len(options))]
        channels, self.is_dynamic = self.pick(1, 3, 4, 8, 20), self.pick(True, False)
        self.shapes = [
            (self.pick(1, 2), channels, 4 * self.pick(1, 2, 3, 5), 4 * self.pick(1, 2, 5))
            for _ in range(1 + self.is_dynamic)
        ]
        self.maps = [
            (
                graph.input(*(("n", channels, "h", "w") if self.is_dynamic else self.shapes[0])),
                channels,
                0,
            )
        ]
        makers = (
            [getattr(self, name) for name in dir(self) if name.startswith("add_")]
            + [self.add_conv] * 5
            + [self.add_unary, self.add_binary] * 2
        )
        for _ in range(graph.random.integers(2, 12)):
            self.maps.append(self.pick(*makers)(*self.pick(*self.maps[-1:] * 3, *self.maps)))
        outputs = {
            self.maps[-1][0],
            self.pick(*self.maps[1:])[0],
            self.pick(*self.maps[-1:] * 4, *self.maps[1:])[0],
        }
        self.model = graph.model(*sorted(outputs))

    def peer(self, level, channels=None):
        return self.pick(
            *[entry for entry in self.maps if entry[2] == level and channels in (None, entry[1])]
        )

    def reduce(self, op_type, x, axes):
        as_input = self.graph.opset >= 18 or op_type == "ReduceSum"
        return getattr(self.graph, op_type)(
            x, *[axes] * as_input, **({} if as_input else {"axes": axes})
        )

    def add_conv(self, x, channels, level):
        group = self.pick(1, 1, channels, 2 - channels % 2)
        outputs = group * self.pick(1, 1, 2) if group == channels else self.pick(4, 8, 20, 34)
        stride = 1 + (level < 2 and self.pick(0, 0, 0, 1))
        size = self.pick(1, 1, 3, 3, 5)
        padding = self.pick(
            {}, {}, {"auto_pad": "SAME_UPPER"}, {"dilations": [2, 2], "pads": [size - 1] * 4}
        )
        if not padding and size == 3 and self.pick(0, 0, 1):
            x = self.graph.Pad(
                x,
                [0, 0, 1, 1] * 2,
                mode=self.pick("constant", "constant", "reflect" if not level else "edge"),
            )
            padding = {"pads": [0] * 4}
        y = self.graph.conv(
            x,
            channels,
            outputs,
            size,
            group,
            self.pick(True, False),
            strides=[stride] * 2,
            **padding,
        )
        return (
            self.graph.batch_norm(y, outputs) if self.pick(0, 1) else y,
            outputs,
            level + stride - 1,
        )

    def add_unary(self, x, channels, level):
        y = getattr(self.graph, self.pick(*UNARY))(x)
        return self.graph.Mul(x, y) if self.pick(0, 0, 1) else y, channels, level

    def add_binary(self, x, channels, level):
        constant = self.graph.normal(*self.pick((), (channels, 1, 1), (1, channels, 1, 1), (1,)))
        operands = [
            x,
            self.pick(constant, self.peer(level, channels)[0], self.peer(level, channels)[0]),
        ]
        return (
            getattr(self.graph, self.pick("Add", "Add", "Sub", "Mul", "Max"))(
                *operands[:: self.pick(1, -1)]
            ),
            channels,
            level,
        )

    def add_gate(self, x, channels, level):
        summary = self.reduce(
            self.pick("ReduceMean", "ReduceMax", "ReduceMean"),
            x,
            self.pick([2, 3], [2, 3], [1], [3], [0, 2, 3]),
        )
        return self.graph.Mul(x, self.graph.HardSigmoid(summary)), channels, level

    def add_modulation(self, x, channels, level):
        """A gain and an offset for each channel, cut from a style vector with one pixel."""
        graph = self.graph
        source, width, _ = self.pick(*self.maps)
        means = graph.Flatten(graph.GlobalAveragePool(source))
        style = graph.Gemm(means, graph.normal(width, 2 * channels, scale=width**-0.5))
        gain, offset = graph.Split(
            graph.Unsqueeze(style, [2, 3]), [channels] * 2, axis=1, outputs=2
        )
        y = graph.Softmax(graph.conv(x, channels, channels), axis=1)
        return (
            graph.Add(graph.Mul(graph.conv(y, channels, channels, 1), gain), offset),
            channels,
            level,
        )

    def add_pool(self, x, channels, level):
        stride = 1 + (level < 2 and self.pick(0, 1))
        pool = getattr(self.graph, self.pick("MaxPool", "AveragePool"))
        return (
            pool(x, kernel_shape=[3, 3], pads=[1] * 4, strides=[stride] * 2),
            channels,
            level + stride - 1,
        )

    def add_enlarging(self, x, channels, level):
        graph, kind = self.graph, self.pick("resize", "transposed", "depth")
        if not level:
            return graph.SpaceToDepth(x, blocksize=2), 4 * channels, 1
        if kind == "depth" and channels % 4 == 0:
            return (
                graph.DepthToSpace(x, blocksize=2, mode=self.pick("DCR", "CRD")),
                channels // 4,
                level - 1,
            )
        if kind == "resize":
            return (
                graph.Resize(x, "", np.float32([1, 1, 2, 2]), mode=self.pick("nearest", "linear")),
                channels,
                level - 1,
            )
        size, pad, extra = self.pick((2, 0, 0), (4, 1, 0), (3, 1, 1))
        weights = graph.normal(channels, 6, size, size, scale=channels**-0.5)
        return (
            graph.ConvTranspose(
                x, weights, strides=[2, 2], pads=[pad] * 4, output_padding=[extra] * 2
            ),
            6,
            level - 1,
        )

    def add_concat(self, x, channels, level):
        other, more, _ = self.peer(level)
        return self.graph.Concat(x, other, axis=self.pick(1, -3)), channels + more, level

    def add_split(self, x, channels, level):
        if channels < 2:
            return self.graph.Clip(x, -0.5, 1.0), channels, level
        first, second = self.graph.Split(
            x, [channels // 2, channels - channels // 2], axis=1, outputs=2
        )
        self.maps.append((second, channels - channels // 2, level))
        return (
            self.pick(
                first,
                self.graph.Slice(x, [-1], [-channels - 1], [1], [-2])
                if channels % 2 == 0
                else first,
            ),
            channels // 2,
            level,
        )

    def add_shuffle(self, x, channels, level):
        graph, sizes = self.graph, self.graph.Shape(x)
        groups = np.array([2 - channels % 2, -1])
        split = graph.Reshape(
            x,
            graph.Concat(
                graph.Slice(sizes, [0], [1]), groups, graph.Slice(sizes, [2], [4]), axis=0
            ),
        )
        return graph.Reshape(graph.Transpose(split, perm=[0, 2, 1, 3, 4]), sizes), channels, level

    def add_channels_last(self, x, channels, level):
        graph = self.graph
        y = graph.Transpose(x, perm=[0, 2, 3, 1])
        y = self.pick(
            graph.Relu,
            graph.Softmax,
            lambda y: graph.Add(y, graph.normal(channels)),
            lambda y: graph.MatMul(y, graph.normal(channels, channels, scale=channels**-0.5)),
        )(y)
        return graph.Transpose(y, perm=[0, 3, 1, 2]), channels, level

    def add_choice(self, x, channels, level):
        """Each is continuous, so that a rounding which changes the choice changes little else."""
        graph, axis, other = self.graph, self.pick(1, 1, 2, -1), self.peer(level, channels)[0]
        y = self.pick(
            lambda: graph.Where(graph.Less(x, other), x, other),
            lambda: graph.Add(x, graph.GatherElements(x, graph.ArgMin(x, axis=axis), axis=axis)),
            lambda: graph.Add(x, graph.TopK(x, [1], axis=axis, outputs=2)[0]),
            lambda: graph.Gather(x, graph.random.integers(-channels, channels, channels), axis=1),
            lambda: graph.CumSum(x, np.array(axis), reverse=self.pick(0, 1)),
            lambda: graph.Einsum(x, graph.normal(channels), equation="nchw,c->nchw"),
        )()
        return y, channels, level

    def add_normalisation(self, x, channels, level):
        graph = self.graph
        y = self.pick(
            lambda: graph.batch_norm(x, channels),
            lambda: graph.Softmax(x, axis=self.pick(1, 2, -1)),
            lambda: graph.InstanceNormalization(x, *graph.normal(2, channels), epsilon=0.1),
        )()
        return y, channels, level

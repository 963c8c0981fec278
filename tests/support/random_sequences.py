"""Seeded graphs over sequences: attention, recurrences, indexing and logic, in and out of Ifs."""

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from support.graphs import Graph

# Of each feed: its batch and its length. The first is the one to compile for.
SIZES = ((2, 9), (2, 9), (2, 9), (1, 1), (3, 20), (1, 2), (2, 9))


class RandomSequences:
    """Every value is [batch, length, width]. Those that choose by comparing read only the input,
    whose numbers are exact, so that no rounding can change a choice."""

    def __init__(self, seed, dtype=np.float32):
        self.graph = graph = Graph(opset=18 + seed % 3, seed=seed)
        self.pick = lambda *options: options[graph.random.integers(len(options))]
        self.width, self.dtype, self.depth = self.pick(4, 6, 16, 20), dtype, 0
        self.values = [graph.input("n", "t", self.width, dtype=dtype)]
        self.conditions = [graph.input(name="flag", dtype=bool)]
        graph.input(name="rate", dtype=np.int64)
        self.in_branches = set()  # Such nodes stay in the list until the end, to keep names apart.
        last = self.grow(graph.random.integers(2, 6))
        outputs = {last, self.pick(*self.values[1:])}
        if dtype == np.float32 and self.pick(0, 0, 1):
            outputs.add(self.pick(self.boxes, lambda: self.either(self.boxes))())
        graph.nodes = [node for at, node in enumerate(graph.nodes) if at not in self.in_branches]
        self.model = graph.model(*sorted(outputs))

    def feeds(self, sizes=SIZES):
        random = np.random.default_rng(0)
        for index, size in enumerate(sizes):
            x = random.integers(-16, 17, (*size, self.width)) / 8
            flag, rate = np.array(index % 2 == 0), np.array(random.integers(3))
            yield {"x": x.astype(self.dtype), "flag": flag, "rate": rate}

    def grow(self, count):
        makers = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        for _ in range(count):
            maker = self.pick(*makers, *[self.branch] * (6, 3, 0)[self.depth])
            y = maker(self.pick(*self.values[-1:] * 3, *self.values))
            self.values.append(y)
        return self.values[-1]

    def weights(self, *shape):
        return self.graph.normal(*shape, scale=self.width**-0.5).astype(self.dtype)

    def number(self, value):
        return np.array(value, self.dtype)

    def length(self):
        return self.graph.Gather(self.graph.Shape("x"), np.array(1))

    def condition(self):
        graph = self.graph
        if self.pick(0, 1):
            return self.pick(*self.conditions)
        condition = self.pick(
            lambda: graph.Equal("rate", np.array(1)),
            lambda: graph.Not(self.pick(*self.conditions)),
            lambda: graph.Greater(self.length(), np.array(self.pick(1, 10))),
            lambda: graph.Greater(graph.ReduceSum("x", keepdims=0), self.number(0.01)),
        )()
        self.conditions.append(condition)
        return condition

    def either(self, make):
        graph, condition, branches = self.graph, self.condition(), {}
        self.depth += 1
        for side in ("then_branch", "else_branch"):
            start, seen = len(graph.nodes), (self.values[:], self.conditions[:])
            result = make()
            if self.pick(0, 1) or result in seen[0]:
                result = graph.Identity(result)
            own = [at for at in range(start, len(graph.nodes)) if at not in self.in_branches]
            self.in_branches.update(own)
            nodes = [graph.nodes[at] for at in own]
            branches[side] = helper.make_graph(nodes, side, [], [ValueInfoProto(name=result)])
            self.values, self.conditions = seen
        self.depth -= 1
        return graph.If(condition, **branches)

    def branch(self, x):
        return self.either(lambda: self.grow(self.pick(0, 1, 1, 2, 3)))

    def boxes(self):
        graph = self.graph
        scores = graph.Transpose(graph.Slice("x", [2], [4], [2]), perm=[0, 2, 1])
        chosen = graph.NonMaxSuppression(graph.Slice("x", [0], [4], [2]), scores, [3], 0.31, 0.1)
        return graph.Gather(chosen, [0, 2], axis=1) if self.pick(0, 1) else chosen

    def add_linear(self, x):
        y = self.graph.MatMul(x, self.weights(self.width, self.width))
        return self.graph.Add(y, self.weights(self.width))

    def add_pointwise(self, x):
        graph, other = self.graph, self.pick(*self.values)
        return self.pick(
            lambda: getattr(graph, self.pick("Relu", "Tanh", "Sin", "Atan", "Identity"))(x),
            lambda: getattr(graph, self.pick("Add", "Mul", "Max"))(x, other),
            lambda: graph.Where(graph.Less("x", self.number(0.3)), x, other),
            lambda: graph.Where(self.condition(), x, other),
            lambda: graph.Cast(graph.Cast(x, to=TensorProto.FLOAT), to=self.element_type),
        )()

    @property
    def element_type(self):
        return helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))

    def add_conv(self, x):
        graph, group = self.graph, self.pick(1, self.width)
        weights = self.weights(self.width, self.width // group, 3)
        y = graph.Conv(graph.Transpose(x, perm=[0, 2, 1]), weights, pads=[1, 1], group=group)
        return graph.Transpose(graph.Relu(y), perm=[0, 2, 1])

    def add_attention(self, x):
        graph, heads = self.graph, self.pick(1, 2)
        q, k, v = (
            graph.Transpose(graph.Reshape(source, [0, 0, heads, self.width // heads]), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
            for source in [self.pick(x, self.add_linear(x), *self.values)]
        )
        q = graph.Mul(q, self.number(0.5)) if self.pick(0, 1) else q
        scores = graph.Div(graph.MatMul(q, k), self.number(3))
        if self.pick(0, 1):
            places = graph.Range(np.array(0), self.length(), np.array(1))
            mask = graph.LessOrEqual(places, graph.Unsqueeze(places, [1]))
            mask = graph.Or(mask, self.condition()) if self.pick(0, 1) else mask
            scores = graph.Where(mask, scores, self.number(-np.inf))
        y = graph.Transpose(graph.MatMul(graph.Softmax(scores), v), perm=[0, 2, 1, 3])
        return graph.Reshape(y, self.pick([0, 0, self.width], graph.Shape(x)))

    def add_einsum(self, x):
        graph, other = self.graph, self.pick(*self.values)
        if self.pick(0, 1):
            return graph.Einsum(x, self.weights(self.width, self.width), equation="ntc,dc->ntd")
        scores = graph.Softmax(graph.Einsum(x, other, equation="nic,njc->nij"))
        return graph.Einsum(scores, x, equation="...ij,...jc->...ic")

    def add_recurrence(self, x):
        graph, (op_type, gates) = self.graph, self.pick(("LSTM", 4), ("GRU", 3))
        direction, sides = self.pick(("forward", 1), ("reverse", 1), ("bidirectional", 2))
        units = self.width // sides
        y, state = getattr(graph, op_type)(
            graph.Transpose(x, perm=[1, 0, 2]),
            *(self.weights(sides, gates * units, depth) for depth in (self.width, units)),
            *[self.weights(sides, 2 * gates * units)] * self.pick(0, 1),
            hidden_size=units,
            direction=direction,
            outputs=2,
        )
        if self.pick(0, 0, 1):
            state = graph.Reshape(graph.Transpose(state, perm=[1, 0, 2]), [0, 1, self.width])
            return graph.Add(x, state)
        return graph.Reshape(graph.Transpose(y, perm=[2, 0, 1, 3]), [0, 0, self.width])

    def add_ranking(self, x):
        graph, axis = self.graph, self.pick(1, 2)
        if self.pick(0, 1):
            places = graph.ArgMax("x", axis=axis, select_last_index=self.pick(0, 1))
        else:
            _, places = graph.TopK("x", [1], axis=axis, largest=self.pick(0, 1), outputs=2)
        chosen = graph.GatherElements(x, places, axis=axis)
        if self.pick(0, 1):
            return graph.Sub(x, chosen)
        return graph.ScatterElements(x, places, graph.Neg(chosen), axis=axis)

    def add_lookup(self, x):
        graph = self.graph
        tokens = graph.Mod(graph.Cast(graph.Abs("x"), to=TensorProto.INT64), np.array(2))
        return self.pick(
            lambda: graph.Add(x, graph.Gather(self.weights(3), graph.Sub(tokens, "rate"))),
            lambda: graph.Gather(x, graph.random.permutation(self.width) - 2, axis=2),
            lambda: graph.CumSum(graph.Tanh(x), np.array(2), reverse=self.pick(0, 1)),
        )()

    def add_spectrum(self, x):
        graph, axis = self.graph, self.pick(1, 2)
        signal = graph.Unsqueeze(graph.Cast(x, to=TensorProto.FLOAT), [3])
        if graph.opset < 20:
            bins = graph.DFT(signal, axis=axis, inverse=1)
        else:
            bins = graph.DFT(signal, "", np.array(axis), inverse=1)
        return graph.Cast(graph.Gather(bins, np.array(0), axis=3), to=self.element_type)

    def add_normalisation(self, x):
        return self.graph.LayerNormalization(x, *self.weights(2, self.width), epsilon=0.1)

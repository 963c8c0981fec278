"""Convolution from its definition, in float64 or int64, and strategies that draw layers."""

from dataclasses import dataclass
from itertools import product
from math import prod

import numpy as np
from hypothesis import strategies as st


@dataclass(frozen=True)
class Case:
    groups: int
    inputs: int  # of a group
    outputs: int
    kernel: tuple
    strides: tuple
    dilations: tuple
    pads: tuple

    @property
    def attributes(self):
        return {
            "group": self.groups,
            "strides": self.strides,
            "dilations": self.dilations,
            "pads": self.pads,
        }

    @property
    def weight_shape(self):
        return (self.groups * self.outputs, self.inputs, *self.kernel)

    def input_shape(self, batch, extra):
        """`extra` pixels beyond the smallest map that the padded window fits."""
        rank = len(self.kernel)
        smallest = [
            max(1, (taps - 1) * dilation + 1 - self.pads[axis] - self.pads[rank + axis])
            for axis, (taps, dilation) in enumerate(zip(self.kernel, self.dilations, strict=True))
        ]
        return (batch, self.groups * self.inputs, *np.add(smallest, extra[:rank]).tolist())

    def convolve(self, x, weights):
        rank, wide = len(self.kernel), np.float64 if x.dtype.kind == "f" else np.int64
        x = np.pad(
            x.astype(wide), [(0, 0), (0, 0), *zip(self.pads[:rank], self.pads[rank:], strict=True)]
        )
        reach = (np.array(self.kernel) - 1) * self.dilations + 1
        size = (np.array(x.shape[2:]) - reach) // self.strides + 1
        x = x.reshape(len(x), self.groups, self.inputs, *x.shape[2:])
        weights = weights.astype(wide).reshape(self.groups, self.outputs, self.inputs, *self.kernel)
        total = 0
        for tap in product(*map(range, self.kernel)):
            starts = np.multiply(tap, self.dilations)
            window = map(slice, starts, starts + (size - 1) * self.strides + 1, self.strides)
            total = total + weights[..., *tap] @ x[..., *window].reshape(*x.shape[:3], prod(size))
        return total.reshape(len(x), -1, *size)


@st.composite
def cases(draw, algorithm, ranks=(2, 2, 2, 1)):
    rank = draw(st.sampled_from(ranks))

    def each_axis(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(rank))

    channels = st.sampled_from([3, 17, 8, 1, 32, 40, 5, 67, 96])
    kind = (
        "depthwise"
        if algorithm == "depthwise"
        else draw(st.sampled_from(["dense", "grouped", "dense", "depthwise"]))
    )
    if algorithm == "grouped":
        groups = draw(st.sampled_from([2, 3, 8, 19]))
        inputs, outputs = draw(st.sampled_from([(1, 2), (4, 4), (8, 8), (2, 1), (3, 8), (1, 4)]))
    elif algorithm == "planar":
        groups, outputs = draw(st.sampled_from([(1, 1), (1, 3), (1, 8), (3, 1), (2, 2), (7, 1)]))
        inputs = draw(st.sampled_from([1, 2, 3, 17] if groups == 1 else [1, 2]))
    elif kind == "depthwise" and algorithm != "gemm":
        groups, inputs, outputs = draw(channels), 1, 1
    elif kind == "dense":
        groups, inputs, outputs = 1, draw(channels), draw(channels)
    else:
        groups = draw(st.integers(2, 4))
        inputs = draw(st.sampled_from([4, 1, 19]))
        outputs = draw(st.sampled_from([8, 2, 21]))

    kernel, strides, dilations = each_axis(3, 2, 5, 1, 7), each_axis(1, 2, 1, 3), each_axis(1, 1, 2)
    pads = each_axis(1, 0, 2, 4) + each_axis(1, 0, 3)
    if algorithm == "gemm":
        kernel, pads = (1,) * rank, (0, 0) * rank
    elif algorithm.startswith("winograd"):
        kernel = draw(st.permutations([3, *each_axis(3, 3, 1)][:rank]))
        strides, dilations = (1,) * rank, each_axis(1, 1, 2, 5)
    elif algorithm == "decomposed":
        kernel = draw(st.permutations([draw(st.sampled_from([5, 7, 4])), *kernel][:rank]))
        dilations = tuple(draw(st.sampled_from([1, 3])) if step == 1 else 1 for step in strides)
    elif algorithm == "grouped":
        kernel = tuple(min(taps, 40 // inputs) for taps in kernel)
    elif algorithm == "fft" and max(kernel) == 1:
        kernel = (3,) * rank
    return Case(groups, inputs, outputs, tuple(kernel), strides, dilations, pads)


# Batch, and pixels beyond the smallest map: enough to leave every remainder of every tile.
sizes = st.lists(
    st.tuples(st.sampled_from([1, 2, 3]), st.tuples(st.integers(0, 26), st.integers(0, 26))),
    min_size=4,
    max_size=4,
)

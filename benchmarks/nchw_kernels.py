"""Depthwise then pointwise convolution on NCHW planes: the baselines of the ablation.

They are as good as that layout allows: sizes are known ahead, the input arrives padded, sums stay
in registers, and the product is tiled. With one lane they are the scalar form.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from convopt.arithmetic.elementwise import clip
from convopt.codegen import ir
from convopt.codegen.code import Code
from convopt.codegen.values import ADDRESS, F32, I32, Pointer, Vector
from convopt.targets import Target

SLACK = 128  # values after a buffer that a last, partial vector may read
_OUT_CHANNELS = 4  # of one tile of the product; it divides every block's
_ROWS = 7  # of one tile of the depthwise layer; it divides every map's


class Block(NamedTuple):
    channels: int
    size: int  # of the input
    taps: int
    stride: int
    out_channels: int

    @property
    def out_size(self) -> int:
        return self.size // self.stride

    @property
    def padded_size(self) -> int:
        return self.size + self.taps - 1


def packed(
    depthwise: np.ndarray, shift: np.ndarray, pointwise: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """For each channel its bias and taps; then for each tile its biases, and weights k after k."""
    first = np.column_stack([shift, depthwise.reshape(len(shift), -1)])
    second = np.column_stack([bias, pointwise.reshape(len(bias), -1)])
    return np.concatenate(
        [first.ravel(), second.reshape(-1, _OUT_CHANNELS, second.shape[1]).swapaxes(1, 2).ravel()]
    )


def module_of(blocks: list[Block], target: Target) -> ir.Module:
    """`net_run`, as an exported network has it. The workspace holds the map between two layers."""
    module = ir.Module()
    code = Code(module, "net_run", [ADDRESS] * 4, target, I32)
    weights, inputs, outputs, between = code.parameters
    weights, between = weights.to(F32), between.to(F32)
    for index, block in enumerate(blocks):
        x, y = ((ports.to(ADDRESS) + index).read().to(F32) for ports in (inputs, outputs))
        _depthwise(code, block, x, weights, between)
        weights += block.channels * (1 + block.taps**2)
        _pointwise(code, block, between, weights, y)
        weights += block.out_channels * (1 + block.channels)
    code.finish(0)
    return module


def _depthwise(code: Code, block: Block, x: Pointer, weights: Pointer, y: Pointer) -> None:
    """Lanes run along a row."""
    size, pitch, taps, stride = block.out_size, block.padded_size, block.taps, block.stride
    for channel in code.range(0, block.channels):
        own = weights + channel * (1 + taps**2)
        for top in code.range(0, size, _ROWS):
            for column, mask in code.whole_vectors_first(0, size):
                corner = x + (channel * pitch + top * stride) * pitch + column * stride
                sums = [own.broadcast(code.lanes)] * _ROWS
                for across in code.range(0, taps, carry=sums, hot=True):
                    line = cache(
                        lambda row, first=corner + across: _strided(
                            code, first + row * pitch, stride
                        )
                    )
                    for row, down in product(range(_ROWS), range(taps)):
                        weight = (own + (1 + down * taps) + across).broadcast(code.lanes)
                        sums[row] = code.fma(line(row * stride + down), weight, sums[row])
                for row, total in enumerate(sums):
                    (y + (channel * size + top + row) * size + column).store(
                        clip(code, total, 0.0, 6.0), mask
                    )


def _strided(code: Code, first: Pointer, stride: int) -> Vector:
    low = first.load(code.lanes)
    if stride == 1 or code.lanes == 1:
        return low
    return low.shuffle((first + code.lanes).load(code.lanes), range(0, 2 * code.lanes, 2))


def _pointwise(code: Code, block: Block, x: Pointer, weights: Pointer, y: Pointer) -> None:
    """Lanes run along the pixels of a plane, and weights are broadcast."""
    plane, lanes = block.out_size**2, code.lanes
    vectors = -(-plane // lanes)
    for first, count in code.tiles(0, vectors, 6 if code.target.registers >= 32 else 3):
        mask = code.first_lanes(plane - (first + count - 1) * lanes) if plane % lanes else None
        for channel in code.range(0, block.out_channels, _OUT_CHANNELS):
            own = weights + channel * (1 + block.channels)
            sums = [
                (own + out).broadcast(lanes) for out in range(_OUT_CHANNELS) for _ in range(count)
            ]
            for k in code.range(0, block.channels, carry=sums, hot=True):
                pixels = [
                    (x + k * plane + (first + index) * lanes).load(lanes) for index in range(count)
                ]
                for out in range(_OUT_CHANNELS):
                    weight = (own + (k + 1) * _OUT_CHANNELS + out).broadcast(lanes)
                    for index, values in enumerate(pixels, out * count):
                        sums[index] = code.fma(values, weight, sums[index])
            for (out, index), total in zip(
                product(range(_OUT_CHANNELS), range(count)), sums, strict=True
            ):
                address = y + (channel + out) * plane + (first + index) * lanes
                address.store(total, mask if index == count - 1 else None)

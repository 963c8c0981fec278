"""How a tensor lies in memory, and how a kernel sees it: as images of pixels of channels."""

from enum import Enum
from math import prod
from typing import NamedTuple

from convopt.arithmetic.primitives import Array
from convopt.operators import Shape

TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
# The Transposes that go between the layouts, for three axes and for four.
TO_CHANNELS_LAST = ((0, 2, 1), TO_NHWC)
TO_CHANNELS_FIRST = ((0, 2, 1), TO_NCHW)


class MapShape(NamedTuple):
    images: int
    rows: int
    columns: int
    channels: int


class Layout(Enum):
    """Each channels-last layout's value is its rank. A tensor of lower rank is broadcast to it."""

    PLAIN = 0  # row-major in ONNX's own order, which for a map is NCHW
    NWC = 3
    NHWC = 4
    ROWS = -1  # of no tensor, but how a matrix product sees a plain one: its last axis as channels

    __hash__ = object.__hash__  # Enum's own is written in Python, and every Tensor is hashed by it

    @property
    def is_channels_last(self) -> bool:
        return self is Layout.NHWC or self is Layout.NWC

    def stored_shape(self, shape: Shape) -> Shape:
        if self is Layout.PLAIN:
            return shape
        images, channels, *pixels = with_rank(shape, self.value)
        return images, *pixels, channels

    def logical_view(self, stored: Array, shape: Shape) -> Array:
        """Stored data with its axes in ONNX's order."""
        if self is Layout.PLAIN:
            return stored
        return stored.transpose(0, -1, *range(1, self.value - 1)).reshape(shape)

    def map_shape(self, shape: Shape) -> MapShape:
        images, pixels, channels = self.axes(shape)
        rows, columns = (prod(pixels), 1) if self is Layout.ROWS else (*pixels, 1, 1)[:2]
        return MapShape(prod(images), rows, columns, prod(channels))

    def map_view(self, logical: Array) -> Array:
        """[images, rows, columns, channels], sharing memory with `logical`."""
        shape = self.map_shape(logical.shape)
        if self.is_channels_last:
            logical = logical.reshape(with_rank(logical.shape, self.value))
            logical = logical.transpose(0, *range(2, self.value), 1)
        return logical.reshape(shape)

    def axes(self, shape: Shape) -> tuple[Shape, Shape, Shape]:
        """The sizes that a kernel takes as images, as pixels and as channels."""
        if not self.is_channels_last:
            shape, split = with_rank(shape, 3), -1 if self is Layout.ROWS else 2
            return shape[:1], shape[1:split], shape[split:]
        shape = with_rank(shape, self.value)
        return shape[:1], shape[2:], shape[1:2]

    def variation(self, operand: Shape, result: Shape) -> tuple[bool, bool] | None:
        """Whether `operand`, broadcast to `result`, varies by pixel and by channel.

        None where no kernel can follow it: along only some of the pixel or channel axes.
        """
        if len(operand) > len(result):
            return None
        pairs = list(
            zip(self.axes(with_rank(operand, len(result))), self.axes(result), strict=True)
        )
        if any(own != whole and prod(own) != 1 for own, whole in pairs):
            return None
        return pairs[1][0] == pairs[1][1], pairs[2][0] == pairs[2][1]


def with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def conversion_is_free(shape: Shape) -> bool:
    """With one channel or one pixel, both layouts are the same bytes."""
    return len(shape) < 3 or shape[1] == 1 or prod(shape[2:]) == 1

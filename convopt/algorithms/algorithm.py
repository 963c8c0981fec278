"""A convolution, and what every algorithm for one provides."""

from dataclasses import dataclass, field
from typing import ClassVar

from convopt.arithmetic.primitives import Array
from convopt.kernels.allocation import empty_weights
from convopt.kernels.encoding import FLOAT, Encoding
from convopt.kernels.kernel import Kernel
from convopt.kernels.packing import Bytes, Packing
from convopt.kernels.window import POINT, Window
from convopt.targets import Target


@dataclass(frozen=True)
class Integers:
    """What sets an integer layer apart. Its code depends on the first two fields alone."""

    encoding: Encoding
    has_byte_weights: bool  # less their zero point, they still fit an int8
    bound: int = field(repr=False)  # no sum of products is further from zero, whatever the input
    live_kernels: float = field(repr=False)  # the share that are not all zero


@dataclass(frozen=True)
class Convolution:
    """A Conv, or a Gemm seen as a 1x1 convolution whose pixels are the matrix's rows."""

    in_channels: int
    out_channels: int
    groups: int = 1
    window: Window = POINT
    integers: Integers | None = None
    # A ConvTranspose has, in each group, a run of output channels for each of several pixels.
    phases: int = 1
    has_gaps: bool = False  # some weights are `GAP`

    @property
    def encoding(self) -> Encoding:
        return self.integers.encoding if self.integers else FLOAT

    @property
    def group_inputs(self) -> int:
        return self.in_channels // self.groups

    @property
    def group_outputs(self) -> int:
        return self.out_channels // self.groups

    @property
    def is_depthwise(self) -> bool:
        return self.in_channels == self.out_channels == self.groups

    @property
    def is_pointwise(self) -> bool:
        return self.window.taps == 1 and not self.window.is_padded

    @property
    def macs_per_pixel(self) -> int:
        return self.window.taps * self.group_inputs * self.out_channels

    def matrices(self, weights: Array) -> Array:
        """[out channels, in channels, ...] as [groups, (..., in channel), out channel]."""
        grouped = weights.reshape(self.groups, self.group_outputs, self.group_inputs, -1)
        ordered = grouped.transpose(0, 3, 2, 1)
        if grouped.shape[-1] > 1:  # With one tap, a view will do.
            ordered = empty_weights(ordered.shape, weights.dtype)
            ordered[...] = grouped.transpose(0, 3, 2, 1)
        return ordered.reshape(self.groups, -1, self.group_outputs)


@dataclass(frozen=True)
class Algorithm(Kernel):
    """When it applies, its weight transform, its work counts and its two forms, in one place."""

    convolution: Convolution

    variant: ClassVar[str | None] = None  # of the algorithm of this name; None for the plain one
    safer: ClassVar[str | None] = None  # what to try if its rounding breaks the tolerance
    is_lossy: ClassVar[bool] = False  # its error can exceed the default tolerance
    sums_plainly: ClassVar[bool] = True  # it adds the products of a window, and nothing else

    @classmethod
    def suits(cls, target: Target) -> bool:
        """Whether it could pay there. It runs anywhere, so that any file does."""
        return True

    @classmethod
    def family(cls) -> str:
        """Going from one family to another is what stalls a pipeline and flushes its buffers."""
        return cls.name

    @classmethod
    def refusal(cls, convolution: Convolution) -> str | None:
        """Why it cannot compute `convolution`, if it cannot."""
        return None

    @property
    def in_channels(self) -> int:
        return self.convolution.in_channels

    @property
    def out_channels(self) -> int:
        return self.convolution.out_channels

    @property
    def encoding(self) -> Encoding:
        return self.convolution.encoding

    @property
    def window(self) -> Window:
        return self.convolution.window

    def packing(self, target: Target) -> Packing | None:
        """How its operands share words, if they do. An accelerator has no words."""
        integers = self.convolution.integers
        is_bytes = integers and integers.has_byte_weights and target.architecture != "accelerator"
        return Bytes(self.encoding) if is_bytes else None

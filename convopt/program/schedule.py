"""The schedule: steps that are valid for any batch, height and width, and independent of ONNX."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import NamedTuple

from convopt.arithmetic.epilogue import Epilogue
from convopt.arithmetic.primitives import Array
from convopt.kernels.kernel import Kernel, Parameters
from convopt.kernels.passthrough import Conversion, Elementwise
from convopt.kernels.window import Frame
from convopt.operators import Fact, Operation, Shape
from convopt.program.layout import Layout, with_rank

# A batch of matrices with fewer rows than this is stacked into one, to share each weight panel.
_FEWEST_ROWS = 32


class Recipe(NamedTuple):
    """Everything that a chain's generated code depends on."""

    stages: tuple[tuple[Kernel, Epilogue], ...]
    pitches: tuple[int | None, ...]


class StaleSchedule(Exception):
    """New input shapes change more than sizes, such as what broadcasts: lower the graph again."""


class Tensor(NamedTuple):
    """One of the graph's values, in one layout."""

    name: str
    layout: Layout = Layout.PLAIN


class ChannelView(NamedTuple):
    """A tensor that is stored as a range of another tensor's channels."""

    whole: Tensor
    first: int
    channels: int
    pitch: int  # the number of channels in `whole`


@dataclass(frozen=True, eq=False)
class Stage:
    """A kernel and its epilogue."""

    layer: str
    kernel: Kernel
    layout: Layout  # of its tensors
    rank: int
    source: Tensor
    result: Tensor
    epilogue: Epilogue = field(default_factory=Epilogue)
    operands: tuple[Tensor, ...] = ()
    parameters: Parameters | None = None
    # This is set on a chain's last stage, and limits the bytes of the chain's strip buffers.
    strip_bytes: int | None = None
    # If the kernel's result is not yet the layer's, this operation converts it.
    finish: Operation | None = None
    constants: dict[str, Fact] = field(default_factory=dict)  # operands that are not in the graph
    # This call computes some of the operands from the whole source, before the stage runs.
    statistics: "Call | None" = None

    @cached_property
    def view(self) -> Layout:
        """The layout in which the kernel views its tensors."""
        return view_of(self.layout, self.parameters)

    def geometry(self, facts: Mapping[str, Fact]) -> tuple[int, Frame, Shape]:
        """The batch size, one image's input and output sizes, and the result's shape."""
        shape, kernel, view = facts[self.source.name].shape, self.kernel, self.view
        in_channels, out_channels = self._channels
        if self.operands and len(shape) > 2 and shape[0] == 1 and isinstance(kernel, Elementwise):
            # One image is broadcast to its operands' batch, as a detector's anchors are.
            shapes = (with_rank(facts[name].shape, len(shape)) for name, _ in self.operands)
            shape = max(own[0] for own in shapes), *shape[1:]
        images, rows, columns, channels = view.map_shape(shape)
        if len(shape) != self.rank or in_channels not in (None, channels):
            raise StaleSchedule
        if view is Layout.ROWS and images > 1 and rows < _FEWEST_ROWS and self._can_stack(facts):
            images, rows = 1, images * rows
        if view is Layout.NDHWC:
            frame = kernel.frame_of(shape[2:], channels)
        else:
            frame = kernel.frame(rows, columns, channels)
        if out_channels is None:
            result = shape
        elif view is Layout.NDHWC:
            result = (images, out_channels, *frame.output_shape(shape[2:]))
        elif view.is_channels_last:
            result = (images, out_channels, frame.out_rows, frame.out_columns)[: self.rank]
        else:
            result = (*shape[:-1], out_channels)
        for index, kind in enumerate(self.epilogue.operands):
            own = facts[self.operands[index].name].shape
            if not view.can_read(own, result, kind.per_pixel, kind.per_channel):
                raise StaleSchedule
        return images, frame, result

    def _can_stack(self, facts: Mapping[str, Fact]) -> bool:
        """Whether each operand has a row for every row of a product, or one row for them all."""
        rows = prod(facts[self.source.name].shape[:-1])
        return all(
            prod(facts[tensor.name].shape[:-1]) == (rows if kind.per_pixel else 1)
            for tensor, kind in zip(self.operands, self.epilogue.operands, strict=True)
        )

    @cached_property
    def _channels(self) -> tuple[int | None, int | None]:
        """The input channels (None for any) and output channels (None if the shape is kept)."""
        kernel = self.kernel
        return kernel.in_channels, None if isinstance(kernel, Conversion) else kernel.out_channels


def view_of(layout: Layout, parameters: Parameters | None) -> Layout:
    """The layout in which a kernel views its tensors. With weights, PLAIN becomes ROWS."""
    return Layout.ROWS if layout is Layout.PLAIN and parameters else layout


@dataclass(frozen=True, eq=False)
class Chain:
    """Stages that pass rows straight on, so that only the last one's result is stored whole."""

    stages: tuple[Stage, ...]
    # These are the elements from pixel to pixel in each input and the output; None means dense.
    pitches: tuple[int | None, ...] = ()

    @cached_property
    def recipe(self) -> Recipe:
        """The key of its generated code. Chains with equal recipes share that code."""
        pitches = self.pitches or (None,) * (len(self.inputs) + 1)
        stages = tuple((stage.kernel.for_code(), stage.epilogue) for stage in self.stages)
        return Recipe(stages, pitches)

    @cached_property
    def has_native_form(self) -> bool:
        return all(stage.kernel.has_native_form for stage in self.stages)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.stages[0].source, *(
            operand for stage in self.stages for operand in stage.operands
        )

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.stages[-1].result,)


@dataclass(frozen=True, eq=False)
class Call:
    """An operator with no kernel of its own: array loops, or else a NumPy function."""

    layer: str
    operation: Operation
    inputs: tuple[Tensor, ...]  # one with no name is an optional input left out
    outputs: tuple[Tensor, ...]
    is_view: bool = False  # its output is its first input's memory


Step = Chain | Call


@dataclass(frozen=True, eq=False)
class Schedule:
    steps: tuple[Step, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Fact]
    views: Mapping[Tensor, ChannelView] = field(default_factory=dict)
    flushes_denormals: bool = True

    @cached_property
    def trims(self) -> dict[str, Callable[[Array], Array]]:
        """For each output whose length depends on the data, the function that trims it."""
        calls = (step for step in self.steps if isinstance(step, Call))
        return {
            call.outputs[0].name: trim for call in calls if (trim := call.operation.operator.trim)
        }

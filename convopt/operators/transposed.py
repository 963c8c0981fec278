"""ConvTranspose, as an ordinary convolution that computes every phase of the output at once.

Output pixel q * stride + phase takes the taps phase, phase + stride, ... of inputs q, q - 1, ....
So each phase is a small convolution with a stride of one. Their results are stacked as channels,
which lets any algorithm compute them, and are then interleaved.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, product, repeat, starmap
from math import prod
from operator import add
from typing import Any

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.codegen.values import ceil_div, round_up
from convopt.kernels.gaps import GAP
from convopt.kernels.kernel import by_lines
from convopt.kernels.window import Axis, Window
from convopt.operators.array_loops import ArrayLoops
from convopt.operators.operation import Unsupported, composite, operator, phantom
from convopt.operators.windowed import CONV_ATTRIBUTES, Sizes, check_map, window_of

INTERLEAVE = "ConvTranspose's phases"
_MOST_PHASES = 1024
_ATTRIBUTES = (*CONV_ATTRIBUTES, "output_padding", "output_shape")


@dataclass(frozen=True)
class TransposedAxis:
    """One axis of a ConvTranspose."""

    axis: Axis
    extra: int  # output_padding
    size: int | None  # from output_shape

    @property
    def phase_axis(self) -> Axis:
        taps, reached = (
            ceil_div(self.axis.reach + more, self.axis.stride) for more in (0, self.extra)
        )
        return Axis(taps, padding=(taps - 1, reached - 1))

    @property
    def has_gaps(self) -> bool:
        """Whether some phase has fewer taps than the others, and is filled up with `GAP`."""
        return self.phase_axis.taps * self.axis.stride > self.axis.taps

    def kept(self, extent: int) -> range:
        """The output positions that remain once the padding is cut off."""
        axis = self.axis
        whole = axis.inputs_for(extent) + self.extra
        if self.size is None and isinstance(axis.padding, tuple):
            return range(axis.padding[0], whole - axis.padding[1])
        size = extent * axis.stride if self.size is None else self.size
        if size > whole:
            raise Unsupported("its requested output is larger than its input can fill")
        start = (whole - size + (axis.padding != "SAME_UPPER")) // 2
        return range(start, start + size)


def transposed_axes_of(
    kernel_shape: Sizes, output_padding: Sizes = (), output_shape: Sizes = (), **attributes: Any
) -> list[TransposedAxis]:
    rank, axes = len(kernel_shape), window_of(kernel_shape, **attributes).axes
    extras = output_padding or [0] * rank
    sizes: Sequence[int | None] = output_shape[-rank:] or [None] * rank
    if len(extras) != rank or len(sizes) != rank or min(extras) < 0:
        raise ValueError(f"its output_padding and output_shape do not fit a {rank}-D window")
    return list(map(TransposedAxis, axes, extras, sizes))


def phase_window(spreads: list[TransposedAxis]) -> Window:
    return Window.of([spread.phase_axis for spread in spreads])


def phase_weights(
    weights: Array, bias: Array, groups: int, spreads: list[TransposedAxis]
) -> tuple[Array, Array]:
    """The weights and the bias of the ordinary convolution that computes all phases.

    The weights go from [(group, in), out, ...] to [(group, phase, out), in, lines, columns].
    """
    sizes = [(spread.phase_axis.taps, spread.axis.stride) for spread in spreads]
    dense = np.full((*weights.shape[:2], *map(prod, sizes)), GAP, weights.dtype)
    taps: Any = [slice(None, spread.axis.reach, spread.axis.dilation) for spread in spreads]
    dense[:, :, *taps] = weights + 0.0  # A weight of -0.0 becomes +0.0, to differ from `GAP`.
    split = dense.reshape(groups, -1, weights.shape[1], *chain(*sizes))
    tap_axes, phase_axes = (tuple(range(first, split.ndim, 2)) for first in (3, 4))
    stacked = np.flip(split, tap_axes).transpose(0, *phase_axes, 2, 1, *tap_axes)
    biases = np.tile(bias.reshape(groups, -1), prod(stride for _, stride in sizes))
    return by_lines(stacked.reshape(-1, *stacked.shape[len(sizes) + 2 :])), biases.ravel()


def _rule(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    group: int = 1,
    kernel_shape: Sizes = (),
    **attributes: Any,
) -> Array:
    check_map(x, weights, bias)
    if weights.ndim != x.ndim or (kernel_shape and tuple(kernel_shape) != weights.shape[2:]):
        raise ValueError(
            f"its weights {weights.shape} contradict its input or kernel_shape {list(kernel_shape)}"
        )
    if group < 1 or len(weights) != x.shape[1] or len(weights) % group or not weights.size:
        raise ValueError(
            f"its weights {weights.shape} in {group} group(s) do not fit {x.shape[1]} channels"
        )
    if bias is not None and bias.shape != (group * weights.shape[1],):
        raise ValueError(f"its bias {bias.shape} does not fit its weights {weights.shape}")
    spreads = transposed_axes_of(weights.shape[2:], **attributes)
    if prod(spread.axis.stride * spread.axis.dilation for spread in spreads) > _MOST_PHASES:
        raise Unsupported(f"its strides and dilations make over {_MOST_PHASES} phases")
    return _output(x, group * weights.shape[1], x.shape[2:], spreads)


@operator("ConvTranspose", rule=_rule, constants=(1, 2), attributes=_ATTRIBUTES)
def tap_by_tap(
    x: Array, weights: Array, bias: Array | None = None, group: int = 1, **attributes: Any
) -> Array:
    """ConvTranspose by its definition: slow, but used to fold constants and as the reference."""
    spreads = transposed_axes_of(**{**attributes, "kernel_shape": weights.shape[2:]})
    pairs = list(zip(spreads, x.shape[2:], strict=True))
    sizes = [spread.axis.inputs_for(extent) + spread.extra for spread, extent in pairs]
    whole = np.zeros((len(x), group, weights.shape[1], *sizes), x.dtype)
    x = x.reshape(len(x), group, -1, *x.shape[2:])
    kernels = weights.reshape(group, -1, *weights.shape[1:])
    for tap in np.ndindex(weights.shape[2:]):
        places: Any = [
            slice(
                at * spread.axis.dilation,
                at * spread.axis.dilation + (extent - 1) * spread.axis.stride + 1,
                spread.axis.stride,
            )
            for at, (spread, extent) in zip(tap, pairs, strict=True)
        ]
        whole[..., *places] += np.einsum("ngi...,gio->ngo...", x, kernels[..., *tap])
    kept: Any = [slice(run.start, run.stop) for run in starmap(TransposedAxis.kept, pairs)]
    y = whole.reshape(len(x), group * weights.shape[1], *sizes)[..., *kept]
    return y if bias is None else y + bias.reshape(-1, *[1] * len(sizes))


def _output(x: Array, channels: int, extents: Sizes, spreads: list[TransposedAxis]) -> Array:
    sizes = [len(spread.kept(extent)) for spread, extent in zip(spreads, extents, strict=True)]
    if not all((*sizes, *extents)):
        raise ValueError("its input is empty, or its output is empty after cropping")
    return phantom((len(x), channels, *sizes), x.dtype)


def _input_extents(phases: Array, spreads: list[TransposedAxis]) -> list[int]:
    return [
        size - spread.phase_axis.pads(1)[1]
        for size, spread in zip(phases.shape[2:], spreads, strict=True)
    ]


def _interleave_rule(phases: Array, groups: int, spreads: list[TransposedAxis]) -> Array:
    channels = phases.shape[1] // prod(spread.axis.stride for spread in spreads)
    return _output(phases, channels, _input_extents(phases, spreads), spreads)


@composite(INTERLEAVE, _interleave_rule, any_layout=True)
def interleave(
    loops: ArrayLoops, out: Array, phases: Array, groups: int, spreads: list[TransposedAxis]
) -> None:
    strides, depth = [spread.axis.stride for spread in spreads], out.shape[1] // groups
    starts = [
        spread.kept(extent).start
        for spread, extent in zip(spreads, _input_extents(phases, spreads), strict=True)
    ]
    # With groups, the phases are not adjacent in memory. A dummy last axis copies each alone.
    if groups > 1:
        out, phases = out[..., None], phases[..., None]
        strides, starts = [*strides, 1], [*starts, 0]
    phases = phases.reshape(len(out), groups, *strides, depth, *phases.shape[2:])
    out = out.reshape(len(out), groups, depth, *out.shape[2:], copy=False)
    strides, (*starts, left) = strides[:-1], starts
    for firsts in product(*map(range, strides)):
        places = list(map(divmod, map(add, firsts, starts), strides))
        pixels: Any = map(slice, firsts, repeat(None), strides)
        lines = out[:, :, :, *pixels]
        window: Any = [
            slice(origin, origin + size)
            for (origin, _), size in zip(places, lines.shape[3:], strict=False)
        ]
        own = phases[:, :, *(phase for _, phase in places), :, :, *window]
        _copy_lines(loops, lines, np.moveaxis(own, 2, -1), left)


def _copy_lines(loops: ArrayLoops, out: Array, phases: Array, start: int) -> None:
    """Interleave [..., pixel, phase] into the last axis of `out`, skipping `start` positions."""
    period, end = phases.shape[-1], start + out.shape[-1]
    first_whole = min(round_up(start, period), end)
    for begin, stop in pairwise([start, first_whole, max(first_whole, end - end % period), end]):
        if size := min(stop - begin, period):
            pixel, phase = divmod(begin, period)
            source = phases[..., pixel : ceil_div(stop, period), phase : phase + size]
            run = out[..., begin - start : stop - start]
            loops.copy(run.reshape(source.shape, copy=False), source)

"""Copying a tensor into another order: tiling, shuffles, and moves between space and depth."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.operators.array_loops import ArrayLoops
from convopt.operators.movement import reshape
from convopt.operators.operation import composite, phantom

REARRANGE = "Reshape+Transpose+Reshape"


def _tile_rule(x: Array, repeats: Array) -> Array:
    return phantom(
        [size * times for size, times in zip(x.shape, repeats.tolist(), strict=True)], x.dtype
    )


@composite("Tile", _tile_rule, since=6, steering=(1,))
def tile(loops: ArrayLoops, out: Array, x: Array, repeats: Array) -> None:
    copies = out.reshape(
        [size for pair in zip(repeats.tolist(), x.shape, strict=True) for size in pair], copy=False
    )
    loops.copy(copies, np.expand_dims(x, tuple(range(0, copies.ndim, 2))))


def _rearranged(x: Array, split: Any, merged: Any, perm: Sequence[int] | None = None) -> Array:
    return reshape(reshape(x, split).transpose(perm), merged)


@composite(REARRANGE, _rearranged, steering=(1, 2), any_layout=True)
def rearrange(
    loops: ArrayLoops,
    out: Array,
    x: Array,
    split: Any,
    merged: Any,
    perm: Sequence[int] | None = None,
) -> None:
    """A channel or pixel shuffle. Splitting an axis is a view in any layout, so it is one copy."""
    source = reshape(x, split).transpose(perm)
    try:
        destination = out.reshape(source.shape, copy=False)
    except ValueError:
        destination, source = out, source.reshape(out.shape)
    loops.copy(destination, source)


def _register_block_move(
    op_type: str, layout: Callable[..., tuple[list[int], list[int], list[int]]]
) -> None:
    def arguments(x: Array, blocksize: int, mode: str = "DCR") -> tuple[Array, Array, list[int]]:
        split, merged, perm = layout(*x.shape, size=blocksize, channel_first=mode == "CRD")
        return np.array(split), np.array(merged), perm

    def rule(x: Array, **attributes: Any) -> Array:
        if x.ndim != 4:
            raise ValueError(f"needs four axes, not {x.shape}")
        return _rearranged(x, *arguments(x, **attributes))

    @composite(op_type, rule, any_layout=True)
    def form(loops: ArrayLoops, out: Array, x: Array, blocksize: int, mode: str = "DCR") -> None:
        rearrange(loops, out, x, *arguments(x, blocksize, mode))


def _depth_to_space(
    n: int, c: int, h: int, w: int, size: int, channel_first: bool
) -> tuple[list[int], list[int], list[int]]:
    depth, merged = c // size**2, [n, c // size**2, h * size, w * size]
    if channel_first:
        return [n, depth, size, size, h, w], merged, [0, 1, 4, 2, 5, 3]
    return [n, size, size, depth, h, w], merged, [0, 3, 4, 1, 5, 2]


def _space_to_depth(
    n: int, c: int, h: int, w: int, size: int, channel_first: bool
) -> tuple[list[int], list[int], list[int]]:
    perm = [0, 1, 3, 5, 2, 4] if channel_first else [0, 3, 5, 1, 2, 4]
    return [n, c, h // size, size, w // size, size], [n, c * size**2, h // size, w // size], perm


_register_block_move("DepthToSpace", _depth_to_space)
_register_block_move("SpaceToDepth", _space_to_depth)

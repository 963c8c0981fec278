"""The Gather and Scatter families, which read or write at indices that are data.

Each is a view of the indexed tensor with its indexed axes first, and a view of the indices with a
last axis that has an entry for each of those. The other axes of both broadcast to the elements
that are moved. An index may be negative, and then counts from the end.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from convopt.arithmetic.primitives import Array
from convopt.operators.array_loops import ArrayLoops, Routine
from convopt.operators.operation import Unsupported, composite, phantom

BAD_INDEX = "an index is out of bounds"
_UPDATERS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class Gather(Routine):
    """out[p] = x[*indices[p], *p]."""

    def compute(self, out: Array, x: Array, indices: Array) -> None:
        out[...] = x[_subscripts(x, indices)]


@dataclass(frozen=True)
class Scatter(Routine):
    """x[*indices[p], *p] takes updates[p], for each p in row-major order."""

    reduction: str

    def compute(self, x: Array, updates: Array, indices: Array) -> None:
        subscripts = np.broadcast_arrays(*_subscripts(x, indices))
        # Flattened, since NumPy is free to visit several axes in any order.
        places = tuple(each.ravel() for each in subscripts)
        values = updates.reshape(subscripts[0].size, *x.shape[len(places) :])
        if self.reduction == "none":
            x[places] = values
        else:
            _UPDATERS[self.reduction].at(x, places, values)


def _subscripts(x: Array, indices: Array) -> tuple[Array, ...]:
    """The last axes, along which no index varies, are left for NumPy to copy whole."""
    *shape, depth = indices.shape
    while shape and shape[-1] == 1:
        shape.pop()
    columns = [indices[..., axis].reshape(shape) for axis in range(depth)]
    for column, extent in zip(columns, x.shape, strict=False):
        low, high = (column.min(initial=0), column.max(initial=-1)) if shape else [int(column)] * 2
        if low < -extent or high >= extent:
            raise IndexError(f"{BAD_INDEX} for an axis of size {extent}")
    return *columns, *np.indices(x.shape[depth : depth + len(shape)], sparse=True)


def _with_new_axes(x: Array, first: int, count: int) -> Array:
    return np.asarray(x[*[slice(None)] * first, *[None] * count, ...])


def _check_indices(indices: Array) -> None:
    if indices.dtype not in (np.int32, np.int64):
        raise ValueError(f"its indices are {indices.dtype}")


def _gather_rule(x: Array, indices: Array, axis: int = 0) -> Array:
    _check_indices(indices)
    axis = normalize_axis_index(axis, x.ndim)
    return phantom((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


@composite("Gather", _gather_rule, only_moves=True)
def gather(loops: ArrayLoops, out: Array, x: Array, indices: Array, axis: int = 0) -> None:
    axis = normalize_axis_index(axis, x.ndim)
    source = _with_new_axes(np.moveaxis(x, axis, 0) if axis else x, 1 + axis, indices.ndim)
    loops.run(Gather(), out, source, indices[*[None] * axis, ..., *[None] * (x.ndim - axis)])


def _by_elements(x: Array, indices: Array, axis: int = 0) -> tuple[Array, Array]:
    """The views of `x` and the indices. On other axes, indices may cover only the start of `x`."""
    axis = normalize_axis_index(axis, x.ndim)
    covered = x[*(slice(None if each == axis else n) for each, n in enumerate(indices.shape))]
    return _with_new_axes(np.moveaxis(covered, axis, 0), 1 + axis, 1), indices[..., None]


def _elements_rule(x: Array, indices: Array, axis: int = 0) -> Array:
    _check_indices(indices)
    axis = normalize_axis_index(axis, x.ndim)
    sizes = enumerate(zip(indices.shape, x.shape, strict=False))
    if indices.ndim != x.ndim or any(own > size for each, (own, size) in sizes if each != axis):
        raise ValueError(f"indices of shape {indices.shape} do not fit {x.shape}")
    return phantom(indices.shape, x.dtype)


@composite("GatherElements", _elements_rule, only_moves=True)
def gather_elements(loops: ArrayLoops, out: Array, x: Array, indices: Array, axis: int = 0) -> None:
    loops.run(Gather(), out, *_by_elements(x, indices, axis))


def _by_slices(x: Array, indices: Array, batch_dims: int = 0) -> tuple[Array, Array]:
    """The views of `x` and the indices, where the last axis of the indices holds coordinates."""
    depth, last = indices.shape[-1], indices.ndim - 1
    source = np.moveaxis(x, range(batch_dims, batch_dims + depth), range(depth))
    return (
        _with_new_axes(source, depth + batch_dims, last - batch_dims),
        _with_new_axes(indices, last, x.ndim - batch_dims - depth),
    )


def _slices_rule(x: Array, indices: Array, batch_dims: int = 0) -> Array:
    _check_indices(indices)
    if not 0 <= batch_dims < indices.ndim or batch_dims + indices.shape[-1] > x.ndim:
        raise ValueError(f"indices of shape {indices.shape} do not fit {x.shape}")
    if not indices.shape[-1] or indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise Unsupported("its indices have no coordinates, or another batch than its data")
    return phantom((*indices.shape[:-1], *x.shape[batch_dims + indices.shape[-1] :]), x.dtype)


@composite("GatherND", _slices_rule, only_moves=True)
def gather_nd(loops: ArrayLoops, out: Array, x: Array, indices: Array, batch_dims: int = 0) -> None:
    loops.run(Gather(), out, *_by_slices(x, indices, batch_dims))


def _register_scatter(op_type: str, selected: Any, views: Any, *attributes: str) -> None:
    def rule(x: Array, indices: Array, updates: Array, reduction: str = "none", **rest: int) -> Any:
        if reduction != "none" and reduction not in _UPDATERS:
            raise Unsupported(f"convopt's {op_type} does not know this reduction")
        if (updates.shape, updates.dtype) != (selected(x, indices, **rest).shape, x.dtype):
            raise ValueError(f"updates of shape {updates.shape} do not fit its indices and data")
        return phantom(x.shape, x.dtype)

    @composite(op_type, rule, only_moves=True, attributes=attributes)
    def form(
        loops: ArrayLoops,
        out: Array,
        x: Array,
        indices: Array,
        updates: Array,
        reduction: str = "none",
        **rest: int,
    ) -> None:
        loops.copy(out, x)
        indexed, coordinates = views(out, indices, **rest)
        loops.run(Scatter(reduction), indexed, updates, coordinates)


_register_scatter("Scatter", _elements_rule, _by_elements, "axis")
_register_scatter("ScatterElements", _elements_rule, _by_elements, "axis")
_register_scatter("ScatterND", _slices_rule, _by_slices)

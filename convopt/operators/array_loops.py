"""The array loops from which operators that have no kernel are composed.

They act on strided views, so an operator is written once, for any layout. `ArrayLoops` runs them at
once in NumPy; the native executor has a subclass that records them for generated code instead.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convopt.arithmetic.primitives import Array, ArrayMath, Lanes

LaneFunction = Callable[..., Lanes]  # It takes a `Math`, and then the operands.
# The most terms in one float32 partial sum. Summing in such blocks keeps the rounding error small,
# and lets threads share a long axis.
RUN = 256
_REDUCERS: dict[str, Any] = {"sum": np.sum, "product": np.prod, "max": np.max, "min": np.min}


def identity_of(reduction: str, dtype: np.dtype[Any]) -> Any:
    if reduction in ("sum", "product"):
        return int(reduction == "product")
    if dtype.kind in "iu":
        return getattr(np.iinfo(dtype), "min" if reduction == "max" else "max")
    return reduction == "min" if dtype.kind == "b" else -np.inf if reduction == "max" else np.inf


class ProductSizes(NamedTuple):
    """The sizes of a batch of equally shaped matrix products on the micro-kernel."""

    matrices: int
    rows: int
    depth: int
    columns: int

    @property
    def macs(self) -> int:
        return prod(self)


class Effort(NamedTuple):
    """A routine's work beyond the one pass over its tensors that every call is priced for."""

    products: tuple[ProductSizes, ...] = ()
    operations: float = 0  # other arithmetic, in scalar operations rather than vector ones
    cache_bytes: float = 0  # memory traffic beyond that one pass


class Routine(ABC):
    """An array loop for one purpose, such as a matrix product. Its fields are its settings.

    Its generated form, if it has one, is in executors/native/routines/.
    """

    @abstractmethod
    def compute(self, *arrays: Any, **_: Any) -> None:
        """Compute the result with NumPy."""

    def effort(self, *arrays: Any, **_: Any) -> Effort:
        """The work to be priced. The arrays are those of `compute`, but hold no data."""
        return Effort()


class ArrayLoops:
    def temporary(self, like: Array, shape: Sequence[int], dtype: Any = None) -> Array:
        """An uninitialised array whose axes have the same order in memory as those of `like`."""
        return np.empty_like(like, dtype, shape=tuple(shape), order="K", subok=False)

    def constant(self, array: Array) -> Array:
        """Register an array that the operator made itself, and that is the same in every run."""
        return array

    def copy(self, out: Array, source: Array | float) -> None:
        out[...] = source

    def map(
        self, out: Array, formula: LaneFunction, *arguments: Array | float | None, **attributes: Any
    ) -> None:
        """Apply `formula` element by element. The arguments broadcast to `out`."""
        out[...] = formula(ArrayMath(), *arguments, **attributes)

    def convert(
        self, out: Array, formula: LaneFunction, *arguments: Array | float | None, **attributes: Any
    ) -> None:
        """Like `map`, but not only for float32. The result is cast to the type of `out`.

        Generated code reads a bool or a narrower integer as an int32, and stores a comparison as
        a bool. If the first argument is float64, so are the Python floats.
        """
        self.map(out, formula, *arguments, **attributes)

    def reduce(
        self, reduction: str, x: Array, axes: tuple[int, ...], before: LaneFunction | None = None
    ) -> Array:
        """Reduce `before(x)` along `axes`, which remain with a size of one."""
        x = x if before is None else np.asarray(before(ArrayMath(), x))
        wide = {"dtype": np.float64} if reduction == "sum" and x.dtype.kind == "f" else {}
        initial = identity_of(reduction, x.dtype)
        return np.asarray(
            _REDUCERS[reduction](x, axes, keepdims=True, initial=initial, **wide), x.dtype
        )

    def wide_sum(
        self, x: Array, axes: tuple[int, ...], before: LaneFunction | None = None
    ) -> Array:
        """Sum `before(x)`, computing both in float64. Only `convert` can read the result.

        Equal float32 values add up exactly, and their squares neither overflow nor underflow.
        """
        terms = x if before is None else before(ArrayMath(), x.astype(np.float64))
        return np.asarray(np.sum(terms, axes, np.float64, keepdims=True))

    def mix(self, out: Array, x: Array, axis: int, indices: Array, weights: Array | None) -> None:
        """Along `axis`, out[i] = sum of weights[i, t] * x[indices[i, t]].

        Without weights, out[i] = x[indices[i, 0]].
        """
        if weights is None:
            out[...] = x.take(indices[:, 0], axis)
        else:
            columns = weights.T.reshape(*weights.shape[::-1], *[1] * (x.ndim - 1 - axis))
            out[...] = sum(
                x.take(tap, axis) * column for tap, column in zip(indices.T, columns, strict=True)
            )

    def run(self, routine: Routine, *arrays: Any) -> None:
        """Run a routine. Its output arrays come first, and then its inputs."""
        routine.compute(*arrays)

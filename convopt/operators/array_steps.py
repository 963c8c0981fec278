"""The few things that operators without a kernel of their own are composed of.

They act on strided views, so an operator is written once, for any layout. Here NumPy carries them
out at once; the native executor has a subclass that notes them down for generated loops instead.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convopt.arithmetic.primitives import Array, ArrayMath, Lanes

Formula = Callable[..., Lanes]  # of a `Math`, and of values
# The most terms that one float32 sum takes. Runs keep its rounding error small, and let threads
# share a long axis.
RUN = 256
_REDUCERS: dict[str, Any] = {"sum": np.sum, "product": np.prod, "max": np.max, "min": np.min}


def identity_of(reduction: str, dtype: np.dtype[Any]) -> Any:
    if reduction in ("sum", "product"):
        return int(reduction == "product")
    if dtype.kind in "iu":
        return getattr(np.iinfo(dtype), "min" if reduction == "max" else "max")
    return reduction == "min" if dtype.kind == "b" else -np.inf if reduction == "max" else np.inf


class Product(NamedTuple):
    """The sizes of some alike matrix products on the micro-kernel."""

    matrices: int
    rows: int
    depth: int
    columns: int

    @property
    def macs(self) -> int:
        return prod(self)


class Effort(NamedTuple):
    """What a routine does besides one pass over its tensors, which every call is priced for."""

    products: tuple[Product, ...] = ()
    operations: float = 0  # other arithmetic, counted for each value and not for each vector
    cache_bytes: float = 0  # read or written besides that pass


class Routine(ABC):
    """A step with loops of its own, such as a matrix product. Its fields are its settings.

    Its generated form, if it has one, is in executors/native/routines/.
    """

    @abstractmethod
    def compute(self, *arrays: Any, **_: Any) -> None:
        """The NumPy form."""

    def effort(self, *arrays: Any, **_: Any) -> Effort:
        """For pricing. The arrays are those of `compute`, but hold no data."""
        return Effort()


class ArraySteps:
    def temporary(self, like: Array, shape: Sequence[int], dtype: Any = None) -> Array:
        """Its axes lie in memory in the same order as those of `like`."""
        return np.empty_like(like, dtype, shape=tuple(shape), order="K", subok=False)

    def constant(self, array: Array) -> Array:
        """Data that the operator makes by itself, and that is the same in every run."""
        return array

    def copy(self, out: Array, source: Array | float) -> None:
        out[...] = source

    def map(
        self, out: Array, formula: Formula, *arguments: Array | float | None, **attributes: Any
    ) -> None:
        """Arguments broadcast to `out`."""
        out[...] = formula(ArrayMath(), *arguments, **attributes)

    def convert(
        self, out: Array, formula: Formula, *arguments: Array | float | None, **attributes: Any
    ) -> None:
        """A map of other types than float32. Its result is cast to the type of `out`.

        Generated code reads a bool or a narrower integer as an int32, and stores a comparison as
        a bool. If the first argument is float64, so are the Python floats.
        """
        self.map(out, formula, *arguments, **attributes)

    def reduce(
        self, reduction: str, x: Array, axes: tuple[int, ...], before: Formula | None = None
    ) -> Array:
        """The reduced axes stay, with a size of one."""
        x = x if before is None else np.asarray(before(ArrayMath(), x))
        wide = {"dtype": np.float64} if reduction == "sum" and x.dtype.kind == "f" else {}
        initial = identity_of(reduction, x.dtype)
        return np.asarray(
            _REDUCERS[reduction](x, axes, keepdims=True, initial=initial, **wide), x.dtype
        )

    def wide_sum(self, x: Array, axes: tuple[int, ...], before: Formula | None = None) -> Array:
        """A sum in float64, `before` included, for `convert` to take further.

        Equal float32 values add up exactly, and their squares neither overflow nor underflow.
        """
        terms = x if before is None else before(ArrayMath(), x.astype(np.float64))
        return np.asarray(np.sum(terms, axes, np.float64, keepdims=True))

    def mix(self, out: Array, x: Array, axis: int, indices: Array, weights: Array | None) -> None:
        """Along `axis`, out[i] = sum of weights[i, t] * x[indices[i, t]]; unweighted, one tap."""
        if weights is None:
            out[...] = x.take(indices[:, 0], axis)
        else:
            columns = weights.T.reshape(*weights.shape[::-1], *[1] * (x.ndim - 1 - axis))
            out[...] = sum(
                x.take(tap, axis) * column for tap, column in zip(indices.T, columns, strict=True)
            )

    def run(self, routine: Routine, *arrays: Any) -> None:
        """The arrays that it writes come first."""
        routine.compute(*arrays)

"""LayerNormalization in its usual form, which needs only one row in the cache at a time."""

from dataclasses import dataclass

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.operators.array_loops import Effort, Routine

_OPERATIONS_PER_VALUE = 12


@dataclass(frozen=True)
class RowNormalisation(Routine):
    """Normalises along the last axis. The arrays must satisfy `are_rows`."""

    epsilon: float

    def compute(self, out: Array, x: Array, gain: Array, offset: Array) -> None:
        centred = x - x.mean(-1, np.float64, keepdims=True)
        variance = np.square(centred).mean(-1, keepdims=True)
        out[...] = centred / np.sqrt(variance + self.epsilon) * gain + offset

    def effort(self, out: Array, *inputs: Array) -> Effort:
        return Effort(operations=out.size * _OPERATIONS_PER_VALUE)


def are_rows(out: Array, *inputs: Array) -> bool:
    """Whether `out` is not empty, and all the last axes are contiguous and of one length."""
    length, stride = out.shape[-1:], (out.itemsize,)
    return out.size > 0 and all(
        (each.shape[-1:], each.strides[-1:]) == (length, stride) for each in (out, *inputs)
    )

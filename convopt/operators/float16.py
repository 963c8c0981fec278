"""Conversions between float16 and float32."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.operators.array_loops import Routine


@dataclass(frozen=True)
class Float16Cast(Routine):
    """Converts in either direction. Ties round to even, and overflow gives infinity."""

    @staticmethod
    def applies_to(out: Array, x: Array) -> bool:
        return {out.dtype, x.dtype} == {np.dtype(np.float16), np.dtype(np.float32)}

    def compute(self, *arrays: Any, **_: Any) -> None:
        out, x = arrays
        out[...] = x

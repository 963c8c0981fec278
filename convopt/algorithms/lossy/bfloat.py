"""bf16 products with float32 sums. Maps stay float32: operands are narrowed into scratch."""

from dataclasses import replace
from typing import Any

import numpy as np

from convopt.algorithms.algorithm import Convolution
from convopt.algorithms.direct import Gemm
from convopt.algorithms.im2col import Im2col
from convopt.algorithms.lossy.narrow_product import NarrowProduct
from convopt.algorithms.winograd import WinogradF2, WinogradF4
from convopt.arithmetic.bit_true import BitTrueMath
from convopt.arithmetic.primitives import Array, ArrayMath, Lanes
from convopt.kernels.kernel import Parameters
from convopt.kernels.packing import Bfloats, Packing, to_bfloat
from convopt.targets import Target


class Bf16(NarrowProduct):
    variant, bits = "bf16", 16

    @classmethod
    def suits(cls, target: Target) -> bool:
        return target.has_bf16

    def packing(self, target: Target) -> Packing:
        return Bfloats()

    def prepare(self, parameters: Parameters) -> Any:
        prepared = super().prepare(parameters)
        return replace(prepared, weights=to_bfloat(ArrayMath(), prepared.weights))

    def matmul(self, math: ArrayMath, rows: Array, weights: Array, start: Lanes) -> Array:
        rows, depth = to_bfloat(math, rows), rows.shape[-1]
        if isinstance(math, BitTrueMath):  # the instruction adds the second of each pair first
            order = np.minimum(np.arange(depth) ^ 1, depth - 1)
            rows, weights = rows[..., order], weights[..., order, :]
        return math.matmul(rows, weights, start)


class Bf16Im2col(Bf16, Im2col):
    pass


class Bf16Gemm(Bf16Im2col):
    """With one tap, all that im2col's copy does is narrow."""

    name = Gemm.name

    @classmethod
    def family(cls) -> str:
        return Gemm.family()

    @classmethod
    def refusal(cls, convolution: Convolution) -> str | None:
        return Gemm.refusal(convolution) or super().refusal(convolution)


class Bf16F2(Bf16, WinogradF2):
    pass


class Bf16F4(Bf16, WinogradF4):
    pass

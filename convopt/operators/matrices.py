"""Matrix products of two computed tensors. One with constant weights runs on the gemm kernel."""

from dataclasses import dataclass
from math import prod

import numpy as np

from convopt.arithmetic.epilogue import NO_EPILOGUE, Epilogue, Instruction, Operand, Result
from convopt.arithmetic.primitives import Array, ArrayMath
from convopt.operators.array_loops import RUN, ArrayLoops, Effort, ProductSizes, Routine
from convopt.operators.operation import Unsupported, composite, phantom

FUSED_MATMUL = "MatMul+epilogue"


@dataclass(frozen=True)
class MatrixProduct(Routine):
    """out = epilogue(a @ b). Both have at least two axes, and the operands broadcast to `out`."""

    epilogue: Epilogue = NO_EPILOGUE

    def compute(self, out: Array, a: Array, b: Array, *operands: Array) -> None:
        # BLAS may use only a few accumulators, which loses precision in a long float32 sum.
        if a.dtype == np.float32 and a.shape[-1] > RUN:
            a = a.astype(np.float64)
        out[...] = a @ b
        if self.epilogue.instructions:
            out[...] = self.epilogue.apply(ArrayMath(), out, operands)

    def effort(self, out: Array, a: Array, b: Array, *operands: Array) -> Effort:
        product = ProductSizes(prod(out.shape[:-2]), a.shape[-2], a.shape[-1], b.shape[-1])
        return Effort((product,), out.size * self.epilogue.cost, b.nbytes)


def product_rule(a: Array, b: Array) -> Array:
    if a.shape[-1] != b.shape[max(0, b.ndim - 2)] or a.dtype != b.dtype:
        raise ValueError(f"cannot multiply {a.dtype} {a.shape} by {b.dtype} {b.shape}")
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return phantom((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]), a.dtype)


@composite("MatMul", product_rule)
def matmul(loops: ArrayLoops, out: Array, a: Array, b: Array) -> None:
    if b.ndim == 1:
        out, b = out[..., None], b[:, None]
    if a.ndim == 1:
        out, a = out[..., None, :], a[None]
    loops.run(MatrixProduct(), out, a, b)


def _fused_rule(a: Array, b: Array, *operands: Array, epilogue: Epilogue, rank: int) -> Array:
    product = product_rule(a, b)
    shape = np.broadcast_shapes(product.shape, *(operand.shape for operand in operands))
    if min(a.ndim, b.ndim) < 2 or product.ndim != rank or shape != product.shape:
        raise Unsupported("its epilogue does not keep the shape of the product")
    return product


@composite(FUSED_MATMUL, _fused_rule)
def fused_matmul(
    loops: ArrayLoops,
    out: Array,
    a: Array,
    b: Array,
    *operands: Array,
    epilogue: Epilogue,
    rank: int,
) -> None:
    loops.run(MatrixProduct(epilogue), out, a, b, *operands)


def _gemm_rule(
    a: Array, b: Array, c: Array | None = None, transA: int = 0, transB: int = 0, **_: float
) -> Array:
    if a.ndim != 2 or b.ndim != 2:
        raise Unsupported("convopt's Gemm takes only matrices")
    product = product_rule(a.T if transA else a, b.T if transB else b)
    if c is not None:
        np.broadcast_to(c, product.shape)
    return product


def _blend(alpha: float, beta: float) -> Epilogue:
    """product * alpha + c * beta. With a beta of zero there is no c."""
    scaled = Instruction("Mul", (Result(0), alpha))
    if not beta:
        return Epilogue((scaled,))
    c = Operand(0, per_pixel=True, per_channel=True)
    addend = Instruction("Mul", (c, beta))
    return Epilogue((scaled, addend, Instruction("Add", (Result(1), Result(2)))), (c,))


@composite("Gemm", _gemm_rule, since=7)
def gemm(
    loops: ArrayLoops,
    out: Array,
    a: Array,
    b: Array,
    c: Array | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> None:
    addends = [c] if c is not None and beta else []
    epilogue = _blend(alpha, beta if addends else 0.0)
    loops.run(MatrixProduct(epilogue), out, a.T if transA else a, b.T if transB else b, *addends)

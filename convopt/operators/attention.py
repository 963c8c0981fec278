"""Attention without a stored score matrix: ONNX's operator, and the fused pattern."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from math import inf, prod
from typing import Any

import numpy as np

from convopt.arithmetic.elementwise import FORMULAS, add, formula, to_float
from convopt.arithmetic.epilogue import Argument, Epilogue, Instruction, Operand, Result
from convopt.arithmetic.primitives import Array, ArrayMath, Lanes, Math
from convopt.operators.array_loops import RUN, ArrayLoops, Effort, ProductSizes, Routine
from convopt.operators.matrices import MatrixProduct, product_rule
from convopt.operators.movement import concat, concat_rule, reshape
from convopt.operators.operation import Shape, Unsupported, composite, phantom
from convopt.operators.views import common_refinement, row_major

FUSED_ATTENTION = "MatMul+Softmax+MatMul"


class Zeroed(Enum):
    """Which rows get weights of zero, in place of the NaN that a Softmax would give."""

    NONE = "none"
    MASKED = "masked"  # rows whose scores are all -inf
    ALL = "all"  # those rows, and also rows with a score of NaN or +inf


@formula("Choose", cost=2, is_operator=False)
def choose(math: Math, condition: Lanes, chosen: Lanes, otherwise: Lanes) -> Lanes:
    """A Where whose condition is a float."""
    return math.where(condition != 0, chosen, otherwise)


@dataclass(frozen=True)
class Attention(Routine):
    """softmax(scoring(scale * q @ k)) @ v. So `k` has a column for each key.

    The operands of `scoring` broadcast to the scores.
    """

    scale: float
    scoring: Epilogue
    zeroed: Zeroed

    def compute(self, out: Array, q: Array, k: Array, v: Array, *operands: Array) -> None:
        shape = (*out.shape[:-1], k.shape[-1])
        for first in range(0, out.shape[-2], RUN):
            rows: Any = ..., slice(first, first + RUN), slice(None)
            scores = np.empty((*out[rows].shape[:-1], shape[-1]), out.dtype)
            own = [np.broadcast_to(operand, shape)[rows] for operand in operands]
            MatrixProduct(self.scoring).compute(scores, q[rows] * self.scale, k, *own)
            peak = scores.max(-1, keepdims=True, initial=-inf)
            weights = ArrayMath().exp(scores - peak)
            weights /= weights.sum(-1, keepdims=True)
            if self.zeroed is not Zeroed.NONE:
                is_zeroed = peak == -inf if self.zeroed is Zeroed.MASKED else ~np.isfinite(peak)
                weights[is_zeroed[..., 0]] = 0
            MatrixProduct().compute(out[rows], weights, v)

    def effort(self, out: Array, q: Array, k: Array, v: Array, *operands: Array) -> Effort:
        (*batch, queries, width), (depth, keys) = out.shape, k.shape[-2:]
        # The generated code vectorises over queries, so they count as the products' columns.
        products = (
            ProductSizes(prod(batch), keys, depth, queries),
            ProductSizes(prod(batch), width, keys, queries),
        )
        each_score = self.scoring.cost + FORMULAS["Exp"].cost
        return Effort(products, prod(batch) * queries * keys * each_score, k.nbytes + v.nbytes)


def _score_shapes(
    q: Array, k: Array, others: Sequence[Array], roles: Sequence[str]
) -> tuple[list[Shape], list[tuple[Array, Shape]]]:
    """The scores' successive shapes, and each operand paired with their shape where it applies."""
    shapes, operands = [product_rule(q, k).shape], []
    for role, other in zip(roles, others, strict=True):
        if role == "Reshape":
            shapes.append(reshape(phantom(shapes[-1], bool), other).shape)
        elif role == "operand":
            operands.append((other, shapes[-1]))
    return shapes, operands


def _fused_rule(
    q: Array, k: Array, v: Array, *others: Array, roles: Sequence[str], rank: int, **_: Any
) -> Array:
    shapes, operands = _score_shapes(q, k, others, roles)
    result = product_rule(phantom(shapes[-1], q.dtype), v)
    if (
        not prod(shapes[0])
        or min(q.ndim, k.ndim, v.ndim) < 2
        or len(shapes[-1]) != rank
        or result.shape[:-1] != shapes[-1][:-1]
        or any(shape[-2:] != shapes[0][-2:] for shape in shapes)
        or any(np.broadcast_shapes(x.shape, shape) != shape for x, shape in operands)
        or any(x.size != 1 for x, role in zip(others, roles, strict=True) if role in FORMULAS)
        or common_refinement(*(shape[:-2] for shape in shapes)) is None
    ):
        raise Unsupported("its scores do not keep their shape")
    return result


@composite(FUSED_ATTENTION, _fused_rule)
def fused_attention(
    loops: ArrayLoops,
    out: Array,
    q: Array,
    k: Array,
    v: Array,
    *others: Array,
    roles: Sequence[str],
    rank: int,
    scoring: Epilogue,
    zeroed: Zeroed,
) -> None:
    """`roles` says what each of the `others` is.

    An "operand" is read by `scoring`. A "Mul" or a "Div" is a number that scales q or k. A
    "Reshape" is a shape that regroups the batch axes of the scores.
    """
    shapes, operands = _score_shapes(q, k, others, roles)
    batch, scale = common_refinement(*(shape[:-2] for shape in shapes)) or (), np.float32(1)
    for role, other in zip(roles, others, strict=True):
        if role in FORMULAS:
            scale = FORMULAS[role].function(ArrayMath(), scale, other.ravel()[0])

    def regrouped(x: Array, frame: Shape) -> Array:
        x = np.atleast_2d(_as_floats(loops, x))
        return np.broadcast_to(x, frame[:-2] + x.shape[-2:]).reshape(batch + x.shape[-2:])

    arrays = [(q, shapes[0]), (k, shapes[0]), (v, shapes[-1]), *operands]
    loops.run(
        Attention(float(scale), scoring, zeroed),
        out.reshape(batch + out.shape[-2:], copy=False),
        *(regrouped(*pair) for pair in arrays),
    )


def _as_floats(loops: ArrayLoops, x: Array) -> Array:
    if x.dtype != bool:
        return x
    loops.convert(floats := row_major(loops, x.shape), to_float, x.view(np.uint8))
    return floats


def _by_heads(x: Array, heads: int | None) -> Array:
    """View `x` as [batch, heads, length, head size]."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads:
        raise ValueError(f"cannot split an input of shape {x.shape} into heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def _rule(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    lengths: Array | None = None,
    *,
    outputs: int,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    softmax_precision: int = 1,
    **_: Any,
) -> list[Array]:
    if outputs > 3:
        raise Unsupported("convopt's Attention never stores its scores")
    if lengths is not None:
        raise Unsupported("convopt's Attention takes no nonpad_kv_seqlen")
    is_float32 = all(x is None or x.dtype == np.float32 for x in (q, k, v, past_key, past_value))
    if not is_float32 or softmax_precision != 1:
        raise Unsupported("convopt's Attention computes only in float32")
    if mask is not None and (mask.dtype not in (bool, np.float32) or not mask.ndim):
        raise Unsupported("convopt's Attention takes only a non-scalar mask of bool or float32")
    batch, heads, queries, depth = _by_heads(q, q_num_heads).shape
    k, v = _by_heads(k, kv_num_heads), _by_heads(v, kv_num_heads)
    if past_key is not None and past_value is not None:
        k, v = concat_rule(past_key, k, axis=2), concat_rule(past_value, v, axis=2)
    elif past_key is not None or past_value is not None:
        raise ValueError("it has only one of past_key and past_value")
    if heads % k.shape[1] or k.shape[:3] != v.shape[:3] or k.shape[::3] != (batch, depth):
        raise ValueError(f"keys {k.shape} and values {v.shape} do not fit queries {q.shape}")
    if mask is not None:
        np.broadcast_to(mask, (batch, heads, queries, min(mask.shape[-1], k.shape[2])))
    width = v.shape[3]
    shape = (batch, heads, queries, width) if q.ndim == 4 else (batch, queries, heads * width)
    return [phantom(each, q.dtype) for each in (shape, k.shape, v.shape)[:outputs]]


@composite("Attention", _rule, since=23, outputs=None)
def attention(
    loops: ArrayLoops,
    outs: list[Array],
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    lengths: None = None,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
) -> None:
    out, q = _by_heads(outs[0], q_num_heads), _by_heads(q, q_num_heads)
    present_key, present_value = [*outs[1:], None, None][:2]
    k = _after_past(loops, present_key, past_key, _by_heads(k, kv_num_heads))
    v = _after_past(loops, present_value, past_value, _by_heads(v, kv_num_heads))
    if not out.size:
        return
    (batch, heads, queries, depth), (_, groups, keys, _) = q.shape, k.shape

    biases = [] if mask is None else [_mask_as_bias(loops, mask, keys)]
    ahead = 0 if is_causal else right_window_size
    if ahead >= 0 or left_window_size >= 0:
        past = 0 if past_key is None else past_key.shape[2]
        biases.append(_band(loops, queries, keys, past, left_window_size, ahead))
    if len(biases) > 1:
        total = row_major(loops, np.broadcast_shapes(*(bias.shape for bias in biases)))
        loops.map(total, add, *biases)
        biases = [total]
    program: list[tuple[str, tuple[Argument, ...]]] = []
    if softcap > 0:
        program += ("Div", (softcap,)), ("Tanh", ()), ("Mul", (softcap,))
    if biases:
        # A row that is wholly masked gives zeros even if its scores are NaN.
        peaks = loops.reduce("max", biases[0], (biases[0].ndim - 1,))
        loops.map(is_unmasked := row_major(loops, peaks.shape), _is_unmasked, peaks)
        biases.append(is_unmasked)
        program.append(("Add", (Operand(0, True, True),)))
    instructions = [Instruction(op, (Result(at), *rest)) for at, (op, rest) in enumerate(program)]
    if biases:
        arguments = Operand(1, True, True), Result(len(instructions)), -inf
        instructions.append(Instruction("Choose", arguments))

    def grouped(x: Array) -> Array:
        """The heads that share keys and values get an axis of their own."""
        x = x if x is out else np.broadcast_to(x, (batch, heads, queries, x.shape[-1]))
        return x.reshape(batch, groups, heads // groups, *x.shape[2:], copy=False)

    scale = depth**-0.5 if scale is None else scale
    routine = Attention(scale, Epilogue(tuple(instructions)), Zeroed.MASKED)
    k, v = k.swapaxes(2, 3)[:, :, None], v[:, :, None]
    loops.run(routine, grouped(out), grouped(q), k, v, *map(grouped, biases))


def _after_past(loops: ArrayLoops, present: Array | None, past: Array | None, new: Array) -> Array:
    parts = [new] if past is None else [past, new]
    if present is None:
        if past is None:
            return new
        present = row_major(loops, concat_rule(*parts, axis=2).shape)
    concat(loops, present, *parts, axis=2)
    return present


def _is_unmasked(math: Math, peak: Lanes) -> Lanes:
    return math.where(peak != -inf, 1.0, 0.0)


def _bias_of_flag(math: Math, flag: Lanes) -> Lanes:
    return math.where(math.to_float(flag) != 0, 0.0, -inf)


def _mask_as_bias(loops: ArrayLoops, mask: Array, keys: int) -> Array:
    """The mask as a float bias. If it has fewer columns than there are keys, the rest are -inf."""
    if mask.dtype != bool and mask.shape[-1] == keys:
        return mask
    bias = row_major(loops, (*mask.shape[:-1], keys))
    given, rest = np.split(bias, mask.shape[-1:], axis=-1)
    if mask.dtype == bool:
        loops.convert(given, _bias_of_flag, mask.view(np.uint8))
    else:
        loops.copy(given, mask)
    loops.copy(rest, -inf)
    return bias


def _band(loops: ArrayLoops, queries: int, keys: int, past: int, behind: int, ahead: int) -> Array:
    """A bias that limits each query to `behind` keys before its position and `ahead` after it.

    A limit of -1 means none. The bias depends only on query - key, so it is a view of a 1-D array.
    """
    line, own = row_major(loops, (queries + keys,)), keys - past
    loops.copy(line, -inf)
    first, end = max(0, own - ahead) if ahead >= 0 else 0, own + behind + 1 if behind >= 0 else None
    loops.copy(line[first:end], 0.0)
    size = line.itemsize
    return np.ndarray((queries, keys), line.dtype, line, keys * size, (size, -size))

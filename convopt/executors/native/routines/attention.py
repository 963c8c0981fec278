"""Attention on the micro-kernel, for a block of queries and a chunk of keys at a time.

Each vector lane holds one query. So keys and values are read in place whatever their strides, a
head of any size fills the vectors, and the Softmax never works across lanes. The Softmax is online:
each query's sums are relative to its largest score so far, and are rescaled when that rises.
Softmax weights are divided by a power of two above the number of keys, so that the weighted sum of
the values cannot overflow.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf, prod

import numpy as np

from convopt.arithmetic import elementwise
from convopt.arithmetic.epilogue import Epilogue, Operand
from convopt.arithmetic.primitives import Array, Lanes, Math
from convopt.codegen.code import Code
from convopt.codegen.values import Index, Pointer, Vector, ceil_div, least, round_up
from convopt.executors.native.array_code import ArrayLoop, LoopRow
from convopt.executors.native.loop_recorder import (
    LoopAxis,
    LoopRecorder,
    loop_axes,
    record_routine,
    require_floats,
)
from convopt.executors.native.routines.matrix_product import (
    compact,
    in_rows,
    matrix_strides,
    rows_of,
)
from convopt.executors.native.transposing import transpose
from convopt.kernels.micro_kernel import Panel
from convopt.kernels.summation import LONGEST_CHUNK, Summation
from convopt.kernels.task import FeatureMap as Matrix
from convopt.kernels.task import Sink
from convopt.kernels.window import Span
from convopt.operators import Unsupported
from convopt.operators.attention import Attention, Zeroed
from convopt.operators.matrices import MatrixProduct
from convopt.operators.reductions import softmax
from convopt.operators.views import row_major
from convopt.targets import Target

_CHUNK = 96  # keys at a time, so that their scores stay in L1
# The running maximum starts here. From -inf, a masked score would give -inf - -inf = NaN.
_LOWEST = float(np.finfo(np.float32).min)
_TILE_COST = {4: 1.0, 3: 1.03, 2: 1.15, 1: 2.0}  # relative time per query, by a tile's vectors
_BLOCKS_WORTH_PACKING = 6


@record_routine.register(Attention)
def _note(
    attention: Attention,
    loops: LoopRecorder,
    out: Array,
    q: Array,
    k: Array,
    v: Array,
    *operands: Array,
) -> None:
    require_floats(q, k, v, *operands)
    (queries, width), (depth, keys) = out.shape[-2:], k.shape[-2:]
    if not (out.size and k.size):
        raise Unsupported
    if queries == 1:
        _note_one_query(attention, loops, out, q, k, v, *operands)
        return
    vectors = _vectors(queries, loops.target)
    block = vectors * loops.target.lanes
    k, blocks = k.swapaxes(-1, -2), ceil_div(queries, block)
    if blocks >= _BLOCKS_WORTH_PACKING:
        k, v = compact(loops, k), compact(loops, v)
    transposed = [np.atleast_2d(operand).swapaxes(-1, -2) for operand in operands]
    transposed = [
        rows_of(loops, each) if each.strides[-1] else each[..., :1] for each in transposed
    ]
    kinds = tuple(Operand(index, True, each.shape[-1] > 1) for index, each in enumerate(transposed))
    scoring = replace(attention.scoring, operands=kinds)
    scratch = row_major(loops, (loops.threads, (depth + width) * block))
    scale = loops.constant(np.array([[attention.scale, 0.5 ** keys.bit_length()]], np.float32))
    with in_rows(loops, out) as result:
        arrays = [result, rows_of(loops, q), k, v, scale, *transposed]
        rows = [*loop_axes(out.shape[:-2], *(array[..., 0, 0] for array in [*arrays, scratch]))]
        loops.note(
            AttentionLoop(
                len(arrays) + 1, False, vectors, depth > LONGEST_CHUNK, scoring, attention.zeroed
            ),
            [*arrays, scratch],
            [*rows, LoopAxis(blocks, (0,) * (len(arrays) + 1))],
            [*map(matrix_strides, arrays), (depth, width)],
            [queries, keys],
            prod(out.shape[:-1]) * keys * (depth + width) // 8,
        )


def _note_one_query(
    attention: Attention,
    loops: LoopRecorder,
    out: Array,
    q: Array,
    k: Array,
    v: Array,
    *operands: Array,
) -> None:
    """A single query would fill only one lane, so store its scores and vectorise over the keys."""
    loops.map(scaled := row_major(loops, q.shape), elementwise.multiply, q, attention.scale)
    scores, last = row_major(loops, (*out.shape[:-1], k.shape[-1])), (out.ndim - 1,)
    loops.run(MatrixProduct(attention.scoring), scores, scaled, k, *operands)
    softmax(loops, weights := row_major(loops, scores.shape), scores, last)
    if attention.zeroed is Zeroed.ALL:
        loops.map(weights, _zero_if_nan, weights)
    elif attention.zeroed is Zeroed.MASKED:
        loops.map(weights, _zero_if_masked, weights, loops.reduce("max", scores, last))
    loops.run(MatrixProduct(), out, weights, v)


def _zero_if_nan(math: Math, weight: Lanes) -> Lanes:
    return math.where(weight > 0, weight, 0.0)


def _zero_if_masked(math: Math, weight: Lanes, peak: Lanes) -> Lanes:
    return math.where(peak != -inf, weight, 0.0)


def _vectors(queries: int, target: Target) -> int:
    """The number of vectors in a block of queries that costs least, counting unused lanes."""
    needed = ceil_div(queries, target.lanes)
    widths = range(1, min(needed, 4 if target.registers >= 32 else 2) + 1)
    return min(widths, key=lambda width: round_up(needed, width) * _TILE_COST[width])


@dataclass(frozen=True)
class AttentionLoop(ArrayLoop):
    """Each loop row is a block of queries. `numbers` are the counts of queries and of keys.

    The arrays are the result, queries, keys, values, the two factors that scale scores and weights,
    the operands (transposed, with a row for each key), and scratch. Their `strides` are between
    matrix rows and between columns. The scratch has a part for each task, and its `strides` instead
    hold the lengths of a key and of a value.
    """

    vectors: int  # in a block of queries
    is_long: bool  # a key is longer than LONGEST_CHUNK, so its dot product is summed in chunks
    scoring: Epilogue
    zeroed: Zeroed

    def emit_row(self, code: Code, row: LoopRow) -> None:
        (queries, keys, _), (depth, width) = row.numbers, row.strides[-1]
        out, q, k, v, scale, *operands, scratch = row.starts
        (out_down, _), (q_down, _), k_strides, (v_down, v_across), *_ = row.strides
        size, task = self.vectors * code.lanes, code.parameters[1]
        # The last block overlaps the one before it, so that only its last vector is partial.
        fresh = row.index * size
        first = least(fresh, round_up(queries, code.lanes) - size)
        count = least(queries - first, size)
        block = Matrix(scratch + task * (depth + width) * size, size)
        sums, scores = Matrix(block.at(depth), size), Matrix(code.stack(_CHUNK * size), size)
        zeros = [code.vector(0.0)] * self.vectors

        # The lanes past the last query hold whatever was there, and reach no result.
        transpose(code, Matrix(q + first * q_down, q_down), block, count, depth)
        self._scale(code, block, depth, [scale.broadcast(code.lanes)] * self.vectors)
        for index, place in self._each(code, sums, width):
            place.store(zeros[index])
        pitches = (down for down, _ in row.strides[5:])
        sink = Sink(code, scores, self.scoring, tuple(map(Matrix, operands, pitches)))
        mask = code.first_lanes(count - (size - code.lanes)) if operands else None

        running = [*[code.vector(_LOWEST)] * self.vectors, *zeros]  # peaks, then totals
        for key in code.range(0, keys, _CHUNK, running):
            chunk, own = least(keys - key, _CHUNK), replace(sink.at(key, first), output=scores)
            rows = k + key * k_strides[0]
            for top, tile in self._tiles(code, rows, k_strides, chunk, block, depth, self.is_long):
                own.at(top).put_tile(tile, len(tile) // self.vectors, mask)
            rescaling = self._weigh(code, scores, chunk, running, (scale + 1).broadcast(code.lanes))
            rows = v + key * v_down
            for top, tile in self._tiles(code, rows, (v_across, v_down), width, scores, chunk):
                for index, value in enumerate(tile):
                    place = sums.at(top, index * code.lanes)
                    factor = rescaling[index % self.vectors]
                    place.store(code.fma(place.load(code.lanes), factor, value))

        inverses = [self._inverse(code, total) for total in running[self.vectors :]]
        self._scale(code, sums, width, inverses)
        done, result = fresh - first, Matrix(out + fresh * out_down, out_down)
        transpose(code, Matrix(sums.at(0, done), size), result, width, count - done)

    def _tiles(
        self,
        code: Code,
        rows: Pointer,
        strides: tuple[Index, Index],
        count: Index,
        columns: Matrix,
        depth: Index,
        is_long: bool = False,
    ) -> Iterator[tuple[Index, list[Vector]]]:
        """Loop over the tiles of a product: each one's first row, and its sums."""
        tile_rows = min(8, (code.target.registers - 2 - self.vectors) // self.vectors)
        summation = Summation.of_any_length() if is_long else None
        panel = Panel(code, columns.origin, depth, self.vectors, tile_rows, 0, None, summation)
        for top, height, multiply in panel.tiles(Span(0, count)):
            down, multiply.stride = strides
            sums = multiply.start([code.vector(0.0)] * (height * self.vectors))
            multiply(sums, [rows + (top + y) * down for y in range(height)], 0, depth)
            yield top, multiply.finish(sums)

    def _weigh(
        self, code: Code, scores: Matrix, keys: Index, running: list[Vector], share: Vector
    ) -> list[Vector]:
        """Turn scores into Softmax weights, and return the factors that rescale earlier sums."""
        before, totals = running[: self.vectors], running[self.vectors :]
        peaks, parts = list(before), [code.vector(0.0)] * self.vectors
        for index, place in self._each(code, scores, keys, peaks):
            peaks[index] = code.at_least(peaks[index], place.load(code.lanes))
        for index, place in self._each(code, scores, keys, parts):
            weight = code.exp(place.load(code.lanes) - peaks[index]) * share
            parts[index] += weight
            place.store(self._guarded(code, weight))
        factors = [code.exp(old - new) for old, new in zip(before, peaks, strict=True)]
        running[:] = *peaks, *map(code.fma, totals, factors, parts)
        return [self._guarded(code, factor) for factor in factors]

    def _guarded(self, code: Code, weight: Vector) -> Vector:
        """With `Zeroed.ALL`, replace NaN by 0, so that it reaches the total but not the sums."""
        guarded: Vector = code.where(weight > 0, weight, 0) if self.zeroed is Zeroed.ALL else weight
        return guarded

    def _inverse(self, code: Code, total: Vector) -> Vector:
        if self.zeroed is Zeroed.NONE:
            return 1.0 / total
        is_kept: Lanes = total > 0 if self.zeroed is Zeroed.ALL else total != code.vector(0.0)
        inverse: Vector = code.where(is_kept, 1.0 / total, 0.0)
        return inverse

    def _each(
        self, code: Code, matrix: Matrix, rows: Index, carry: list[Vector] | None = None
    ) -> Iterator[tuple[int, Pointer]]:
        """Loop over the vectors of some rows: each one's place in its row, and its address."""
        for row in code.range(0, rows, carry=carry):
            for index in range(self.vectors):
                yield index, matrix.at(row, index * code.lanes)

    def _scale(self, code: Code, matrix: Matrix, rows: Index, factors: list[Vector]) -> None:
        for index, place in self._each(code, matrix, rows):
            place.store(place.load(code.lanes) * factors[index])

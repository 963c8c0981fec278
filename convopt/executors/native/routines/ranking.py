"""ArgMax, ArgMin and TopK.

They compare integer keys in place of floats. That gives NaN a rank, and tells denormals apart,
which the processor is set to read as zero.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from convopt.arithmetic.primitives import Array
from convopt.codegen.code import Code
from convopt.codegen.values import I32, I64, Flag, Index, Pointer, Vector, ceil_div, least, most
from convopt.executors.native.array_code import ArrayLoop, Row
from convopt.executors.native.array_steps import (
    LoopAxis,
    NativeArraySteps,
    last_strides,
    loop_axes,
    note_routine,
    type_name,
)
from convopt.operators import Unsupported
from convopt.operators.ordering import ArgExtreme, TopK

_WITH_INT32_KEYS = ("float32", "int32", "int8", "uint8")
_LOWEST, _HIGHEST = -(2**31), 2**31 - 1
_INFINITY_BITS = 0x7F800000
_BLOCK = 1024  # results in one row of the loop, so that threads can share a single map
_FEWEST_ALONG_LANES = 6  # candidates; fewer are quicker to compare one by one


def _keys(values: Vector, *, largest: bool, nan: int) -> Any:
    """Integers that are greater for the values that are preferred. `nan` is the key of a NaN."""
    if not values.is_float:
        return values if largest else values ^ -1
    bits = values.bits_as(I32)
    size = bits & _HIGHEST
    return (size > _INFINITY_BITS).select(
        nan, (bits < 0 if largest else bits >= 0).select(-size, size)
    )


@note_routine.register(ArgExtreme)
def _note_extreme(routine: ArgExtreme, steps: NativeArraySteps, out: Array, x: Array) -> None:
    if type_name(x) not in (*_WITH_INT32_KEYS, "int64") or x.shape[-1] > _HIGHEST // 2:
        raise Unsupported
    rows, (_, (step, _)) = loop_axes(out.shape, out, x[..., 0]), last_strides(x, x)
    length, inner = rows.pop() if rows else (1, (0, 0))
    is_along = step == 1 and x.shape[-1] >= _FEWEST_ALONG_LANES
    block = ceil_div(_BLOCK * 16, x.shape[-1]) if is_along else _BLOCK
    steps.note(
        Extreme(2, not is_along and inner != (1, 1), routine, is_along, type_name(x)),
        [out, x],
        [*rows, LoopAxis(ceil_div(length, block), (block * inner[0], block * inner[1]))],
        [(0, inner[0]), (step, inner[1])],
        [length, block, x.shape[-1]],
        x.size,
    )


@dataclass(frozen=True)
class Extreme(ArrayLoop):
    """The last axis of rows counts blocks of results.

    Own numbers: the results in all those blocks, the results in one, and the candidates for each.
    The source's first own stride is from candidate to candidate.
    """

    routine: ArgExtreme
    lanes_are_candidates: bool  # as over the channels of a channels-last map
    source_dtype: str

    def dtype(self, array: int) -> str:
        return self.source_dtype if array else "int64"

    def emit_row(self, code: Code, row: Row) -> None:
        total, block, candidates = row.numbers
        length = least(total - row.index * block, block)
        if self.lanes_are_candidates:
            for place in code.range(0, length):
                out, x = (row.starts[each] + place * row.strides[each][1] for each in range(2))
                found = self._along_lanes(code, x, candidates)
                out.write(_unless_nan(x.load(1), found.shuffle(found, [0])).first())
            return
        for place, mask in code.whole_vectors_first(0, length):
            first = (x := self._at(row, 1, place)).load(code.lanes, mask)
            best = [self._key(first), code.vector(0, I32)]
            for index in code.range(1, candidates, carry=best):
                key = self._key((x + index * row.strides[1][0]).load(code.lanes, mask))
                best[:] = self._better(best, key, code.vector(code.integer(index), I32))
            self._at(row, 0, place).store(_unless_nan(first, best[1]).convert(I64), mask)

    def _along_lanes(self, code: Code, x: Pointer, candidates: Index) -> Vector:
        """Each lane starts with the first candidate, so it never holds one that does not exist."""
        best = [self._key(x.broadcast(code.lanes)), code.vector(0, I32)]
        for first, mask in code.whole_vectors_first(0, candidates, best):
            indices = code.lane_indices() + code.vector(code.integer(first), I32)
            best[:] = self._better(
                best, self._key((x + first).load(code.lanes, mask)), indices, mask
            )
        (keys, indices), is_last = best, self.routine.last
        has_lost = keys < code.across(keys, code.at_least)
        winners = has_lost.select(-1 if is_last else _HIGHEST, indices)
        return code.across(winners, code.at_least if is_last else code.at_most)

    def _key(self, stored: Vector) -> Any:
        return _keys(self._decoded(1, stored), largest=self.routine.largest, nan=_LOWEST)

    def _better(
        self, best: Sequence[Vector], key: Vector, index: Vector, mask: Flag | None = None
    ) -> list[Vector]:
        wins = key >= best[0] if self.routine.last else key > best[0]
        wins = wins if mask is None else wins & mask
        return [wins.select(key, best[0]), wins.select(index, best[1])]


def _unless_nan(first: Vector, index: Vector) -> Any:
    return (first != first).select(0, index) if first.is_float else index


@note_routine.register(TopK)
def _note_top(
    routine: TopK, steps: NativeArraySteps, values: Array, places: Array, x: Array
) -> None:
    if type_name(x) not in _WITH_INT32_KEYS or x.shape[-1] > _HIGHEST:
        raise Unsupported
    if not values.size:
        return
    arrays = [values, places, x]
    rows, strides = (
        loop_axes(x.shape[:-1], *(each[..., 0] for each in arrays)),
        last_strides(*arrays),
    )
    loop = Heap(3, strides[2][0] != 1, routine.largest, type_name(x))
    steps.note(loop, arrays, rows, strides, [values.shape[-1], x.shape[-1]], x.size)


@dataclass(frozen=True)
class Heap(ArrayLoop):
    """Keeps the best candidates so far in a heap with the worst on top, and then sorts that.

    The arrays are the values, their places, and the source. The heap lies where the places go.
    An entry has a key in its upper half, and in its lower half a number that falls with its place.
    Own numbers: how many are kept, and of how many. Own stride: along that axis.
    """

    largest: bool
    source_dtype: str

    def dtype(self, array: int) -> str:
        return "int64" if array == 1 else self.source_dtype

    def emit_row(self, code: Code, row: Row) -> None:
        (kept, candidates, _), (values, places, x) = row.numbers, row.starts
        (value_step, _), (place_step, _), (step, _) = row.strides
        heap = _Heap(code, places, place_step)

        def entry(place: Index) -> Index:
            return self._key((x + place * step).load(1)).first() * 2**32 + (_HIGHEST - place)

        for back in code.range(0, kept):
            heap.sink(entry(place := kept - 1 - back), place, kept)
        for first, mask in code.vectors(kept, candidates):
            # Most vectors hold nothing better than the worst that is kept.
            worst = (places.broadcast(code.lanes) >> 32).convert(I32)
            with code.when((self._key((x + first * step).load(code.lanes, mask)) > worst).any()):
                for place in code.range(first, least(first + code.lanes, candidates)):
                    with code.when((new := entry(place)) > places.read()):
                        heap.sink(new, 0, kept)
        for back in code.range(0, kept):
            size, top = kept - 1 - back, places.load(1)
            heap.sink(heap.at(size).read(), 0, size)
            heap.at(size).write(place := _HIGHEST - (top & _HIGHEST).first())
            (values + size * value_step).store((x + place * step).load(1))

    def _key(self, stored: Vector) -> Any:
        nan = _HIGHEST if self.largest else _LOWEST
        return _keys(self._decoded(2, stored), largest=self.largest, nan=nan)


@dataclass(frozen=True)
class _Heap:
    code: Code
    first: Pointer
    stride: Index

    def at(self, node: Index) -> Pointer:
        address: Pointer = self.first + node * self.stride
        return address

    def sink(self, entry: Index, root: Index, size: Index) -> None:
        """Put an entry in the place of `root`, among the first `size` nodes.

        The gap goes all the way down, and the entry rises from there. That mispredicts fewer
        branches than stopping early, since most entries belong near the bottom.
        """
        code, gap = self.code, [root]
        for _ in code.repeat(gap, lambda: 2 * gap[0] + 1 < size):
            left, right = 2 * gap[0] + 1, least(2 * gap[0] + 2, size - 1)
            entries = self.at(left).read(), self.at(right).read()
            self.at(gap[0]).write(least(*entries))
            gap[0] = (entries[0] < entries[1]).select(left, right)

        def parent() -> Index:
            return most(gap[0] - 1, 0) // 2

        for _ in code.repeat(gap, lambda: (gap[0] > root) & (self.at(parent()).read() > entry)):
            self.at(gap[0]).write(self.at(parent()).read())
            gap[0] = parent()
        self.at(gap[0]).write(entry)

"""The loops of ArgMax, ArgMin and TopK."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.codegen.code import Code
from convopt.codegen.values import I32, I64, Flag, Index, Pointer, Vector, ceil_div, least
from convopt.executors.native.array_code import ArrayLoop, LoopRow
from convopt.executors.native.loop_recorder import (
    LoopAxis,
    LoopRecorder,
    last_strides,
    loop_axes,
    record_routine,
    type_name,
)
from convopt.executors.native.ranks import HIGHEST, Heap, entry_of, key_of, place_of
from convopt.operators import Unsupported
from convopt.operators.indexing import Gather
from convopt.operators.ordering import ArgExtreme, TopK

_WITH_INT32_KEYS = ("float32", "int32", "int8", "uint8")
_BLOCK = 1024  # results in one row of the loop, so that threads can share a single image
# With fewer candidates than this, it is faster to vectorise over results, even with gathers.
_FEWEST_ALONG_LANES = 20


@dataclass(frozen=True)
class _Ranking(ArrayLoop):
    """A search whose arrays are the indices that it finds, and the source."""

    source_dtype: str
    largest: bool
    nan_wins: bool

    def dtype(self, array: int) -> str:
        return self.source_dtype if array else "int64"

    def _key(self, stored: Vector) -> Any:
        return key_of(self._decoded(1, stored), largest=self.largest, nan_wins=self.nan_wins)


@record_routine.register(ArgExtreme)
def _note_extreme(routine: ArgExtreme, loops: LoopRecorder, out: Array, x: Array) -> None:
    loop = Extreme(2, False, type_name(x), routine.largest, False, routine.last, True)
    _note_search(loop, loops, out, x)


@record_routine.register(TopK)
def _note_top(top: TopK, loops: LoopRecorder, values: Array, places: Array, x: Array) -> None:
    if not values.size:
        return
    ranking = type_name(x), top.largest, top.largest
    if values.shape[-1] == 1:
        _note_search(Extreme(2, False, *ranking), loops, places[..., 0], x)
    elif type_name(x) in _WITH_INT32_KEYS and x.shape[-1] <= HIGHEST:
        rows, strides = loop_axes(x.shape[:-1], places[..., 0], x[..., 0]), last_strides(places, x)
        loop, numbers = TopKLoop(2, strides[1][0] != 1, *ranking), [values.shape[-1], x.shape[-1]]
        loops.note(loop, [places, x], rows, strides, numbers, x.size)
    else:
        raise Unsupported
    loops.run(Gather(), values, np.moveaxis(x, -1, 0)[..., None], places[..., None])


def _note_search(loop: "Extreme", loops: LoopRecorder, out: Array, x: Array) -> None:
    rows, ((spacing, _),) = loop_axes(out.shape, out, x[..., 0]), last_strides(x)
    length, (_, stride) = rows.pop() if rows and rows[-1].strides[0] == 1 else (1, (1, 1))
    is_too_large = max(x.shape[-1], abs(stride)) * loops.target.lanes > HIGHEST
    if is_too_large or type_name(x) not in (*_WITH_INT32_KEYS, "int64"):
        raise Unsupported
    is_along = spacing == 1 and x.shape[-1] >= _FEWEST_ALONG_LANES
    block = ceil_div(_BLOCK * _FEWEST_ALONG_LANES, x.shape[-1]) if is_along else _BLOCK
    loops.note(
        replace(loop, lanes="candidates" if is_along else "results" if stride == 1 else "gathered"),
        [out, x],
        [*rows, LoopAxis(ceil_div(length, block), (block, block * stride))],
        [(0, 1), (spacing, stride)],
        [length, block, x.shape[-1]],
        x.size,
    )


@dataclass(frozen=True)
class Extreme(_Ranking):
    """Finds the index of the best candidate. The last outer axis counts blocks of results.

    `numbers` are the results in all those blocks, the results in one, and the candidates for each.
    The source's `strides` lead to the next candidate, and to the next result.
    """

    last: bool = False  # whether the last of several equal candidates wins, or the first
    leading_nan_wins: bool = False
    # What a vector holds: contiguous "results", "gathered" results, or one result's "candidates".
    lanes: str = "results"

    def emit_row(self, code: Code, row: LoopRow) -> None:
        (total, block, candidates), (out, x), (spacing, stride) = (
            row.numbers,
            row.starts,
            row.strides[1],
        )
        length = least(total - row.index * block, block)
        if self.lanes == "candidates":
            for place in code.range(0, length):
                (out + place).write(self._along_lanes(code, x + place * stride, candidates).first())
            return

        def load(index: Index, place: Index, mask: Flag | None) -> Any:
            if self.lanes == "gathered":
                return code.load_spaced(
                    x + index * spacing + place * stride, stride, length - place
                )
            return (x + index * spacing + place).load(code.lanes, mask)

        for place, mask in code.whole_vectors_first(0, length):
            best = [self._key(first := load(0, place, mask)), code.vector(0, I32)]
            for index in code.range(1, candidates, carry=best):
                key = self._key(load(index, place, mask))
                best[:] = self._better(best, key, code.vector(index, I32))
            (out + place).store(self._chosen(first, best[1]).convert(I64), mask)

    def _along_lanes(self, code: Code, x: Pointer, candidates: Index) -> Any:
        """Search with a candidate in each lane. All lanes start at candidate 0, which exists."""
        best = [self._key(first := x.broadcast(code.lanes)), code.vector(0, I32)]
        for start, mask in code.whole_vectors_first(0, candidates, best):
            key = self._key((x + start).load(code.lanes, mask))
            best[:] = self._better(best, key, code.lane_indices() + code.vector(start, I32), mask)
        has_lost = best[0] < code.across(best[0], code.at_least)
        winners = has_lost.select(-1 if self.last else HIGHEST, best[1])
        return self._chosen(
            first, code.across(winners, code.at_least if self.last else code.at_most)
        )

    def _better(
        self, best: Sequence[Vector], key: Vector, index: Vector, mask: Flag | None = None
    ) -> list[Vector]:
        wins = key >= best[0] if self.last else key > best[0]
        wins = wins if mask is None else wins & mask
        return [wins.select(key, best[0]), wins.select(index, best[1])]

    def _chosen(self, first: Vector, index: Vector) -> Any:
        return (first != first).select(0, index) if self.leading_nan_wins else index


@dataclass(frozen=True)
class TopKLoop(_Ranking):
    """Keeps the best candidates so far in a heap with the worst on top, and then sorts that.

    The heap lives in the output array of indices. `numbers` are k and the count of candidates. Each
    array's first stride is along the searched axis.
    """

    def emit_row(self, code: Code, row: LoopRow) -> None:
        (kept, candidates, _), (places, x), stride = row.numbers, row.starts, row.strides[1][0]
        heap = Heap(code, places, row.strides[0][0])

        def entry(place: Index) -> Index:
            return entry_of(self._key((x + place * stride).load(1)), place)

        for place in code.range(0, kept):
            heap.at(place).write(entry(place))
        heap.arrange(kept)
        for first, mask in code.whole_vectors_first(kept, candidates):
            # Most vectors hold nothing better than the worst that is kept.
            worst = (places.broadcast(code.lanes) >> 32).convert(I32)
            may_enter = self._key((x + first * stride).load(code.lanes, mask)) > worst
            for lane in code.each_lane(may_enter if mask is None else may_enter & mask):
                with code.when((new := entry(first + lane)) > places.read()):
                    heap.sink(new, 0, kept)
        for back in code.range(0, kept):
            heap.at(kept - 1 - back).write(place_of(heap.pop(kept - back)))

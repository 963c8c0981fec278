"""NonMaxSuppression.

How many boxes it selects depends on the data. So a plan gives it room for the most that it could
select, after a first row that holds the count, and its result is trimmed as it leaves the part.
COUNTED_SUPPRESSION gives the untrimmed array, for graphs whose tensors are stored at their largest
possible size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from convopt.arithmetic.primitives import Array, ArrayMath, Lanes, Math
from convopt.operators.array_loops import ArrayLoops, Routine
from convopt.operators.operation import Unsupported, composite, phantom

COUNTED_SUPPRESSION = "NonMaxSuppression+count"
BAD_THRESHOLD = "its threshold of overlap must be from 0 to 1"


class Box(NamedTuple):
    top: Lanes
    left: Lanes
    bottom: Lanes
    right: Lanes

    @property
    def area(self) -> Lanes:
        return (self.right - self.left) * (self.bottom - self.top)

    def overlaps(self, math: Math, other: "Box", limit: Lanes) -> Lanes:
        """Whether their intersection over their union exceeds the limit."""
        starts = map(math.at_least, self[:2], other[:2])
        common = Box(*starts, *map(math.at_most, self[2:], other[2:]))
        meet = (common.bottom > common.top) & (common.right > common.left)
        return meet & (common.area / (self.area + other.area - common.area) > limit)


@dataclass(frozen=True)
class Suppression(Routine):
    """Greedy suppression. Of boxes with equal scores the first wins, and NaN scores come last."""

    is_centred: bool  # a box is its centre and its size, and not two opposite corners
    most: int  # the most boxes to select for each class of each image

    def box(self, math: Math, numbers: Sequence[Lanes]) -> Box:
        if self.is_centred:
            x, y, width, height = numbers
            return Box(y - height * 0.5, x - width * 0.5, y + height * 0.5, x + width * 0.5)
        corners = numbers[:2], numbers[2:]
        return Box(*map(math.minimum, *corners), *map(math.maximum, *corners))

    def compute(
        self, out: Array, boxes: Array, scores: Array, length: Array, limit: Array, *floor: Array
    ) -> None:
        """Only the first `length` boxes count, and with a `floor` only those scored above it."""
        _check_limit(limit)
        math, count = ArrayMath(), 0
        for image, label in np.ndindex(scores.shape[:2]):
            own = scores[image, label, :length]
            left = np.flatnonzero(own > floor[0]) if floor else np.arange(len(own))
            left = left[np.argsort(-own[left], stable=True)]
            for _ in range(self.most):
                if not len(left):
                    break
                count += 1
                out[count] = image, label, left[0]
                best, rest = (self.box(math, [*boxes[image, at].T]) for at in (left[0], left[1:]))
                left = left[1:][~best.overlaps(math, rest, limit)]
        out[0, 0] = count


def _check_limit(limit: Array) -> None:
    if not 0 <= limit.item() <= 1:
        raise ValueError(BAD_THRESHOLD)


def _most(scores: Array, most: Array | None) -> int:
    return 0 if most is None else min(max(0, int(most.item())), int(scores.shape[2]))


def _largest_result(
    boxes: Array, scores: Array, most: Array | None = None, *thresholds: Any, **attributes: int
) -> Array:
    given = [each for each in (boxes, scores, *thresholds) if each is not None]
    if scores.ndim != 3 or boxes.shape != (*scores.shape[::2], 4):
        raise ValueError(f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
    if any(each.dtype != np.float32 for each in given) or any(x.size != 1 for x in given[2:]):
        raise Unsupported("convopt's NonMaxSuppression takes float32, and scalars as thresholds")
    if thresholds and thresholds[0] is not None:
        _check_limit(thresholds[0])
    return phantom((1 + len(scores) * scores.shape[1] * _most(scores, most), 3), np.int64)


def _selected(rows: Array) -> Array:
    return np.array(rows[1 : 1 + rows[0, 0]])


@composite(COUNTED_SUPPRESSION, lambda _, *inputs, **__: _largest_result(*inputs), steering=(3,))
def counted_suppression(
    loops: ArrayLoops,
    out: Array,
    length: Array,
    boxes: Array,
    scores: Array,
    most: Array | None = None,
    limit: Array | None = None,
    floor: Array | None = None,
    center_point_box: int = 0,
) -> None:
    limit = loops.constant(np.zeros((), np.float32)) if limit is None else limit
    thresholds = [each.reshape(()) for each in (limit, floor) if each is not None]
    routine = Suppression(bool(center_point_box), _most(scores, most))
    loops.run(routine, out, boxes, scores, length, *thresholds)


@composite("NonMaxSuppression", _largest_result, since=10, steering=(2,), trim=_selected)
def non_max_suppression(
    loops: ArrayLoops, out: Array, boxes: Array, *others: Any, center_point_box: int = 0
) -> None:
    length = loops.constant(np.array(boxes.shape[1], np.int64))
    counted_suppression(loops, out, length, boxes, *others, center_point_box=center_point_box)  # type: ignore[misc]

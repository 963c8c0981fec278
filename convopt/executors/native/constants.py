"""The read-only data that steps refer to: packed weights, constant operands and index tables."""

from collections.abc import Sequence

import numpy as np

from convopt.arithmetic.primitives import Array
from convopt.codegen.values import round_up
from convopt.executors.executor import address_of, aligned_bytes
from convopt.kernels.kernel import footprint
from convopt.parallel import map_weights
from convopt.schedule.memory import ALIGNMENT
from convopt.schedule.steps import Stage
from convopt.targets import Target


class Constants:
    """Arrays stay where they are, so an offset is an address, counted from a null pointer."""

    def __init__(self) -> None:
        self._kept: list[Array] = []

    def offset(self, array: Array) -> int:
        """Of its first element. Its strides hold there too."""
        self._kept.append(array)
        return address_of(array)

    def add_weights(
        self, stages: Sequence[Stage], target: Target, threads: int
    ) -> dict[Stage, int]:
        """In running order, so that fetching ahead runs on into the next layer's."""
        sizes = [
            round_up(
                footprint(kernel, target).packed_bytes + kernel.reserve_bytes(target), ALIGNMENT
            )
            for kernel in (stage.kernel for stage in stages)
        ]
        packed, starts = aligned_bytes(sum(sizes)), np.cumsum([0, *sizes]).tolist()
        places = np.split(packed, starts[1:-1])
        layers = zip(stages, places, strict=False)
        map_weights(lambda layer: _pack(*layer, target), layers, len(packed), threads)
        origin = self.offset(packed)
        return {stage: origin + start for stage, start in zip(stages, starts, strict=False)}


def _pack(stage: Stage, place: Array, target: Target) -> None:
    offset = 0
    for piece in stage.kernel.pack(stage.parameters, target) if stage.parameters else ():
        np.ndarray(piece.shape, piece.dtype, place, offset)[...] = piece
        offset += piece.nbytes
    place[offset:] = 0

"""What a layer has to do, counted. Cost models only put a price on it."""

from dataclasses import dataclass, fields
from typing import Self


@dataclass(frozen=True)
class Work:
    multiplies: float = 0  # multiply-adds that the algorithm needs
    idle_multiplies: float = 0  # slots lost to unused lanes and short register tiles
    adds: float = 0  # other arithmetic: pooling and the epilogue
    transform_adds: float = 0  # arithmetic in input and output transforms
    cache_bytes: float = 0  # activations and scratch, moved within L2
    memory_bytes: float = 0  # activations, moved beyond L2
    weight_bytes: float = 0  # weights from beyond L2, each time that they are fetched
    scratch_bytes: float = 0  # held by one thread
    threads: float = 1  # in effect: all the work over the busiest thread's part
    steps: float = 0  # this layer's share of a schedule step

    def __add__(self, other: Self) -> "Work":
        """One piece of work after another."""
        return Work(
            **{name: getattr(self, name) + getattr(other, name) for name in _COUNTS},
            scratch_bytes=max(self.scratch_bytes, other.scratch_bytes),
        )

    def __mul__(self, times: float) -> "Work":
        counts = {name: getattr(self, name) * times for name in _COUNTS}
        return Work(**counts, scratch_bytes=self.scratch_bytes)


_COUNTS = [field.name for field in fields(Work) if field.name not in ("scratch_bytes", "threads")]

"""What a layer has to do, counted. Cost models only put a price on it."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Self


@dataclass(frozen=True, slots=True)
class Work:
    multiplies: float = 0  # multiply-adds that the algorithm needs
    # Slots lost to unused lanes and short tiles. Below zero where a slot takes several multiplies.
    idle_multiplies: float = 0
    adds: float = 0  # other arithmetic: pooling and the epilogue
    parallel_adds: float = 0  # done by other pipes, while the multiplies go on
    transform_adds: float = 0
    transform_multiplies: float = 0
    cache_bytes: float = 0  # moved within L2
    reread_bytes: float = 0  # fetched from L2 again, while multiplies go on
    shared_bytes: float = 0  # moved to and from L3
    dram_bytes: float = 0
    awaited_bytes: float = 0  # fetched from L3 again, with nothing to do meanwhile
    exchanged_bytes: float = 0  # of stored maps, that another thread's cache may hold
    # What follows describes the work as a whole, and does not add up.
    scratch_bytes: float = 0  # held by one thread
    threads: float = 1  # in effect: all the work over the busiest thread's part
    steps: float = 0  # its share of starting a step, and one for each loop nest beyond the first
    operand_bits: int = 32

    def __add__(self, other: Self) -> "Work":
        return Work(*[own + more for own, more in zip(_counts(self), _counts(other), strict=True)])

    def __mul__(self, times: float) -> "Work":
        return Work(*[count * times for count in _counts(self)])


_counts = attrgetter(*Work.__slots__[: Work.__slots__.index("scratch_bytes")])


def missed(footprint: float, capacity: int) -> float:
    """The share of data that has left a cache when it is wanted again. It starts at half full."""
    return min(1.0, max(0.0, footprint / capacity - 0.5)) if capacity else 1.0

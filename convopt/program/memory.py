"""Offsets in one arena for buffers that are each alive for a run of steps."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from convopt.codegen.values import round_up

ALIGNMENT = 64
Key = TypeVar("Key", bound=Hashable)


@dataclass
class Lifetime:
    size: int
    first: int
    last: int


def assign_offsets(lifetimes: Mapping[Key, Lifetime]) -> tuple[dict[Key, int], int]:
    """Largest first, each at the lowest offset that is free while it lives. Also the total."""
    # Each block is listed once among those that begin at a step, and at every step of its life.
    # The blocks that a lifetime meets are then found once each, however long they live.
    beginning: dict[int, list[tuple[int, int]]] = defaultdict(list)
    alive: dict[int, list[tuple[int, int]]] = defaultdict(list)
    offsets, total = {}, 0
    for key, lifetime in sorted(lifetimes.items(), key=lambda entry: -entry[1].size):
        steps, size = range(lifetime.first, lifetime.last + 1), round_up(lifetime.size, ALIGNMENT)
        later = [block for step in steps[1:] for block in beginning[step]]
        offset = 0
        for begin, end in sorted(alive[lifetime.first] + later):
            if begin - offset >= size:
                break
            offset = max(offset, end)
        block = offset, offset + size
        beginning[lifetime.first].append(block)
        for step in steps:
            alive[step].append(block)
        offsets[key], total = offset, max(total, offset + size)
    return offsets, total

"""Counting the operations of shared arithmetic by running it, so that counts cannot drift."""

from collections.abc import Callable, Sequence

from convopt.arithmetic.primitives import ArrayMath, Lanes, Math


class _Tally(ArrayMath):
    """Stands for the primitives and for every value at once."""

    def __init__(self) -> None:
        self.count = 0

    def _tick(self, *operands: Lanes) -> Lanes:
        self.count += 1
        return self

    def fma(self, a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        return self._tick()

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _tick
    __rshift__ = __lt__ = __ge__ = _tick


def count_operations(function: Callable[[Math, Sequence[Lanes]], object], inputs: int) -> int:
    tally = _Tally()
    function(tally, [tally] * inputs)
    return tally.count

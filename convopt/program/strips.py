"""Which rows each stage of a chain computes for one strip of the chain's output.

The map between two stages lives in a buffer of a few rows. Rows that the next strip needs again
(the halo) move to the buffer's front, so nothing is computed twice within a band of strips.
Written over `Index`, so that both executors and the work counts follow the very same rows.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convopt.codegen.values import Index, least, most, round_up
from convopt.kernels.kernel import Kernel
from convopt.kernels.window import Frame, Span

NOTHING = Span(0, 0)


class Move(NamedTuple):
    held: Span  # the rows in the stage's buffer afterwards
    fresh: Span  # those of them that it computes now


def advance(
    kernels: Sequence[Kernel], frames: Sequence[Frame], strip: Span, held: Sequence[Span]
) -> list[Move]:
    """A move for each stage. `held` is what each but the last has in its buffer so far."""
    moves = [Move(strip, strip)]
    for index in reversed(range(len(kernels) - 1)):
        needed = kernels[index + 1].input_rows(moves[0].fresh, frames[index + 1])
        multiple, rows = kernels[index].row_multiple, frames[index].out_rows
        begin: Index = needed.begin // multiple * multiple
        end: Index = most(least(round_up(needed.end, multiple), rows), most(begin, held[index].end))
        moves.insert(0, Move(Span(begin, end), Span(most(begin, held[index].end), end)))
    return moves


def walk(
    kernels: Sequence[Kernel], frames: Sequence[Frame], band: Span, strip_rows: int
) -> Iterator[list[Move]]:
    held = [NOTHING] * len(kernels)
    for begin in range(band.begin, band.end, strip_rows):
        moves = advance(kernels, frames, Span(begin, min(begin + strip_rows, band.end)), held)
        held = [move.held for move in moves]
        yield moves


def buffer_rows(kernels: Sequence[Kernel], frames: Sequence[Frame], strip_rows: int) -> list[int]:
    """The most rows that each stage but the last ever holds."""
    counts = [strip_rows]
    for index in reversed(range(len(kernels) - 1)):
        needed = kernels[index + 1].window.rows.inputs_for(counts[0])
        counts.insert(
            0, min(needed + 2 * (kernels[index].row_multiple - 1), frames[index].out_rows)
        )
    return counts[:-1]

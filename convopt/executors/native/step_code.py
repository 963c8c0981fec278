"""The generated function of one chain, and the table of numbers that it reads when it runs.

    void step(const int64 *arguments, int64 task, void **context, void *scratch)

`context` is an array of slots: the address of the constants, the fault slot (see
`report_fault`), a flag that is set while one thread does all of a step's tasks, and then the
address of each memory region of the run. Arguments refer to memory as (context slot, offset), so
one table serves every run of a plan.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

from convopt.arithmetic.epilogue import Epilogue
from convopt.codegen import ir
from convopt.codegen.code import Code
from convopt.codegen.values import ADDRESS, I64, Index, Pointer, ceil_div, least, round_up
from convopt.kernels.encoding import Encoding
from convopt.kernels.kernel import Kernel, footprint
from convopt.kernels.task import FeatureMap, Sink, Task
from convopt.kernels.window import Frame, Span
from convopt.program.memory import ALIGNMENT
from convopt.program.schedule import Chain, Recipe, Stage, Tensor
from convopt.program.strips import NOTHING, StageRows, advance
from convopt.program.tiling import TiledChain, strip_pitch
from convopt.targets import Target

STEP_PARAMETERS = [ADDRESS, I64, ADDRESS, ADDRESS]
CONSTANTS_SLOT, FAULT_SLOT, ALONE_SLOT, FIRST_REGION_SLOT = range(4)


class SlotOffset(NamedTuple):
    slot: Index
    offset: Index  # bytes
    image_stride: Index = 0  # elements; 0 where one image is broadcast to all


_BLANK = tuple(SlotOffset(CONSTANTS_SLOT, 0))
_ALL = 0, 1  # (index, count) for work that is not divided


def step_arguments(step: TiledChain) -> tuple[list[int], list[int], int]:
    """The step's arguments, the positions of the references in them, and scratch bytes per thread.

    The references, one for each of `referents`, are left blank.
    """
    chain, frames, tiling = step
    numbers = [tiling.band_rows, tiling.cuts, tiling.parts, tiling.strip_rows, *_BLANK, *_BLANK]
    positions, scratch = [4, 7], round_up(tiling.own_bytes, ALIGNMENT)
    for index, stage in enumerate(chain.stages):
        if index:
            scratch += tiling.buffer_bytes[index - 1]
        numbers += frames[index].numbers
        numbers.append(scratch)
        first = len(numbers)
        numbers += _BLANK * (1 + len(stage.operands))
        positions += range(first, len(numbers), len(_BLANK))
    return numbers, positions, scratch


def referents(chain: Chain) -> list[tuple[Stage, Tensor | None]]:
    """What a step's references stand for, in order. None stands for the stage's weights."""
    first, last = chain.stages[0], chain.stages[-1]
    own = [(stage, tensor) for stage in chain.stages for tensor in (None, *stage.operands)]
    return [(first, first.source), (last, last.result), *own]


@dataclass(frozen=True)
class _StageArguments:
    frame: Frame
    buffer: Pointer
    weights: SlotOffset
    operands: list[SlotOffset]


def emit_step(recipe: Recipe, symbol: str, target: Target, module: ir.Module) -> None:
    pairs, (source_pitch, *operand_pitches, result_pitch) = recipe
    code = Code(module, symbol, STEP_PARAMETERS, target)
    arguments, task, context, scratch = code.parameters
    numbers = ((arguments.to(I64) + index).read() for index in count())
    band_rows, cuts, parts, strip_rows = islice(numbers, 4)
    source, result = _reference(numbers), _reference(numbers)
    stages = [_stage_arguments(numbers, kernel, epilogue, scratch) for kernel, epilogue in pairs]
    kernels, frames = [kernel for kernel, _ in pairs], [stage.frame for stage in stages]

    rows, is_chain = frames[-1].out_rows, len(pairs) > 1
    pieces = ceil_div(rows, band_rows) * cuts * parts
    image, piece = task // pieces, task % pieces
    # If one thread runs the step, each image's first task does the whole image, and the rest
    # nothing.
    is_alone = (context.to(I64) + ALONE_SLOT).read() > 0
    band_rows, cuts, parts = map(is_alone.select, (rows, 1, 1), (band_rows, cuts, parts))
    first_row = piece // parts // cuts * band_rows
    band = Span(first_row, least(first_row + band_rows, rows))
    part = (piece % parts, parts) if footprint(kernels[-1], target).channel_units > 1 else _ALL
    share = *part, piece // parts % cuts, cuts

    def resolve(reference: SlotOffset, element: ir.Type) -> Pointer:
        region = (context.to(ADDRESS) + reference.slot).read()
        address: Pointer = (region + reference.offset).to(element) + image * reference.image_stride
        return address

    for held, moves in _strips(code, kernels, frames, band, strip_rows if is_chain else rows):
        reading = FeatureMap(
            resolve(source, kernels[0].encoding.element), source_pitch or frames[0].in_channels
        )
        for index, ((kernel, epilogue), stage, move) in enumerate(
            zip(pairs, stages, moves, strict=True)
        ):
            channels = kernel.out_channels or stage.frame.in_channels
            if index == len(pairs) - 1:
                writing = FeatureMap(
                    resolve(result, Encoding(epilogue.dtype).element), result_pitch or channels
                )
            else:
                writing = _slide_buffer(
                    code, stage, strip_pitch(channels, target), held[index], move
                )
            operands = [
                FeatureMap(
                    resolve(reference, Encoding(kind.dtype).element),
                    operand_pitches.pop(0) or (channels if kind.per_channel else 1),
                )
                for kind, reference in zip(epilogue.operands, stage.operands, strict=True)
            ]
            sink = Sink(code, writing, epilogue, tuple(operands))
            with code.when(move.fresh.size > 0):
                weights = resolve(stage.weights, kernel.encoding.accumulator)
                places = reading, sink, weights, scratch
                own = share if index == len(pairs) - 1 else _ALL
                kernel.emit(Task(code, stage.frame, *places, move.fresh, *own))
            reading = writing
    code.finish()


def report_fault(code: Code) -> None:
    """Emit a report of a fault. The run's first one puts its step's `arguments` in the fault slot.

    The run goes on, so later steps must be safe on any data.
    """
    arguments, _, context, _ = code.parameters
    with code.when((slot := context.to(I64) + FAULT_SLOT).read() < 1):
        slot.write(arguments)


def _reference(numbers: Iterator[Index]) -> SlotOffset:
    return SlotOffset(*islice(numbers, len(SlotOffset._fields)))


def _stage_arguments(
    numbers: Iterator[Index], kernel: Kernel, epilogue: Epilogue, scratch: Pointer
) -> _StageArguments:
    count = len(Frame._fields) - 1
    frame = Frame(*islice(numbers, count))
    if kernel.window.middle:
        frame = frame._replace(of_slice=Frame(*islice(numbers, count)))
    frame = frame._replace(in_channels=kernel.in_channels or frame.in_channels)
    buffer = (scratch + next(numbers)).to(Encoding(epilogue.dtype).element)
    weights = _reference(numbers)
    return _StageArguments(frame, buffer, weights, [_reference(numbers) for _ in epilogue.operands])


def _strips(
    code: Code, kernels: Sequence[Kernel], frames: Sequence[Frame], band: Span, strip_rows: Index
) -> Iterator[tuple[list[Span], list[StageRows]]]:
    """Loop over a band's strips. Yield the rows that each buffer still holds, and the new moves."""
    carry: list[Index] = [*NOTHING] * (len(kernels) - 1)
    for begin in code.range(*band, strip_rows, carry):
        held = list(map(Span, carry[::2], carry[1::2]))
        moves = advance(kernels, frames, Span(begin, least(begin + strip_rows, band.end)), held)
        yield held, moves
        carry[:] = [row for move in moves[:-1] for row in move.held]


def _slide_buffer(
    code: Code, stage: _StageArguments, pitch: int, held: Span, move: StageRows
) -> FeatureMap:
    """Move the rows that stay to the front, and address the buffer as if it were the whole map."""
    row = stage.frame.out_columns * pitch
    staying = (move.held.begin - held.begin) * row
    count = (move.fresh.begin - move.held.begin) * row
    code.copy(stage.buffer + staying, stage.buffer, count, whole=pitch % code.lanes == 0)
    return FeatureMap(stage.buffer + -(move.held.begin * row), pitch)

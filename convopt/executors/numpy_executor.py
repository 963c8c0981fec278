"""The NumPy executor: the schedule as it stands, strip by strip, with each kernel's NumPy form."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from convopt.arithmetic.primitives import Array, ArrayMath
from convopt.codegen.values import round_up
from convopt.executors.executor import Executor, Memory, NotFinite, Runner, aligned_bytes
from convopt.kernels.slab import Slab
from convopt.kernels.window import Frame, Span
from convopt.schedule.layout import with_rank
from convopt.schedule.plan import Plan, TiledChain
from convopt.schedule.steps import Call, Chain, Schedule, Stage, Tensor
from convopt.schedule.strips import NOTHING, walk
from convopt.targets import Target

_LARGEST_STRIP = 1 << 17  # values; NumPy's temporaries are several times as large


class NumpyExecutor(Executor):
    math = ArrayMath()

    def __init__(self, schedule: Schedule, target: Target, threads: int) -> None:
        super().__init__(schedule, target, threads=1)
        stages = [
            stage for step in schedule.steps if isinstance(step, Chain) for stage in step.stages
        ]
        self._prepared = {
            stage: stage.kernel.prepare(stage.parameters) for stage in stages if stage.parameters
        }

    def runner(self, plan: Plan) -> Runner:
        return partial(self._run, plan)

    def _run(self, plan: Plan, inputs: Sequence[Array]) -> list[Array]:
        results = [np.empty(fact.shape, fact.dtype) for fact in plan.results]
        memory = Memory(plan, [aligned_bytes(plan.arena_bytes), *inputs, *results])
        with np.errstate(all="ignore"):
            for step in plan.steps:
                if isinstance(step, Call):
                    memory.call(step)
                elif step.tiling.tasks:
                    for image in range(step.tiling.images):
                        self._run_chain(step, memory, image)
        return memory.outputs(self.schedule)

    def _run_chain(self, step: TiledChain, memory: Memory, image: int) -> None:
        stages, frames = step.chain.stages, step.frames
        kernels = [stage.kernel for stage in stages]
        source = _image(memory, stages[0], stages[0].source, image)
        output = _image(memory, stages[-1], stages[-1].result, image)
        operands = [
            [_image(memory, stage, tensor, image) for tensor in stage.operands] for stage in stages
        ]
        tallest = round_up(
            max(1, _LARGEST_STRIP // max(1, output[0].size)), kernels[-1].row_multiple
        )

        buffers: list[tuple[Span, Array]] = [(NOTHING, source[:0])] * len(stages)
        for moves in walk(
            kernels, frames, Span(0, len(output)), min(step.tiling.strip_rows, tallest)
        ):
            held, data = Span(0, len(source)), source
            for index, (stage, frame, move) in enumerate(zip(stages, frames, moves, strict=True)):
                kept = _rows(*buffers[index], Span(move.held.begin, move.fresh.begin))
                if move.fresh.size:
                    slab = Slab(
                        _rows(held, data, stage.kernel.input_rows(move.fresh, frame)),
                        frame,
                        move.fresh,
                    )
                    fresh = self._compute(stage, slab, operands[index])
                else:
                    fresh = _no_rows(stage, frame)
                held, data = buffers[index] = (
                    move.held,
                    np.concatenate([kept, fresh]) if len(kept) else fresh,
                )
            output[held.begin : held.end] = data

    def _compute(self, stage: Stage, slab: Slab, operands: Sequence[Array]) -> Array:
        values = stage.kernel.compute(self.math, slab, self._prepared.get(stage))
        if stage.kernel.spreads_nan and not np.isfinite(values).all():
            raise NotFinite
        kinds = zip(stage.epilogue.operands, operands, strict=True)
        strips = [array[slice(*slab.rows)] if kind.per_pixel else array for kind, array in kinds]
        return np.asarray(stage.epilogue.apply(self.math, values, strips))


def _image(memory: Memory, stage: Stage, tensor: Tensor, image: int) -> Array:
    """[rows, columns, channels]."""
    logical = memory.view(tensor)
    images = stage.layout.map_view(logical.reshape(with_rank(logical.shape, stage.rank)))
    return np.asarray(images[image if len(images) > 1 else 0])


def _rows(held: Span, data: Array, wanted: Span) -> Array:
    return data[wanted.begin - held.begin : wanted.end - held.begin]


def _no_rows(stage: Stage, frame: Frame) -> Array:
    return np.empty(
        (0, frame.out_columns, stage.kernel.out_channels or frame.in_channels), np.float32
    )

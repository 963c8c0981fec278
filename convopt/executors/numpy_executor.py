"""The NumPy executor, which runs a schedule strip by strip with each kernel's NumPy form."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial

import numpy as np

from convopt.arithmetic.bit_true import BitTrueMath
from convopt.arithmetic.primitives import Array, ArrayMath, RowByRowMath
from convopt.codegen.values import round_up
from convopt.executors.executor import Executor, Memory, Runner, aligned_bytes, new_results
from convopt.executors.profiling import step_time, timed
from convopt.kernels.kernel import Kernel
from convopt.kernels.slab import Slab
from convopt.kernels.window import Frame, Span
from convopt.operators import Fact
from convopt.operators.array_loops import ArrayLoops
from convopt.program.layout import Layout, with_rank
from convopt.program.plan import Plan, Planner, total_bytes
from convopt.program.schedule import Call, Chain, Schedule, Stage, Step, Tensor
from convopt.program.strips import NOTHING, StageRows, walk
from convopt.program.tiling import TiledChain, unsized
from convopt.support.forks import delays_forks
from convopt.targets import Target
from convopt.targets.memory import check_free_memory

_LARGEST_STRIP = 1 << 17  # values; NumPy's temporaries are several times as large


class NumpyExecutor(Executor):
    math = ArrayMath()

    def __init__(self, schedule: Schedule, target: Target, threads: int) -> None:
        super().__init__(schedule, target, threads=1)
        self._steps = NumpySteps(schedule.steps, self.math)
        self._planner = Planner(schedule, target, self.threads)

    def runner(self, inputs: Sequence[Fact]) -> Runner:
        return partial(self._run, self._planner.make_plan(inputs))

    def _run(self, plan: Plan, inputs: Sequence[Array]) -> list[Array]:
        check_free_memory(plan.arena_bytes + total_bytes(plan.results))
        results = new_results(plan.results)
        memory = Memory(
            plan.facts, plan.places, [aligned_bytes(plan.arena_bytes), *inputs, *results]
        )
        for step in plan.steps:
            self._steps.run(step, memory)
        return memory.outputs(self.schedule)


class BitTrueExecutor(NumpyExecutor):
    """The same executor, with the generated code's fused multiply-adds in the same order."""

    math = BitTrueMath()


class NumpySteps:
    def __init__(self, steps: Iterable[Step], math: ArrayMath) -> None:
        stages = [stage for step in steps if isinstance(step, Chain) for stage in step.stages]
        self._prepared = {
            stage: stage.kernel.prepare(stage.parameters) for stage in stages if stage.parameters
        }
        self._math = math

    @delays_forks
    def run(self, step: TiledChain | Call, memory: Memory) -> None:
        with timed(partial(step_time, unsized(step))):
            self._run(step, memory)

    def _run(self, step: TiledChain | Call, memory: Memory) -> None:
        if isinstance(step, Call):
            inputs = [memory.view(tensor) if tensor.name else None for tensor in step.inputs]
            if all(tensor.name for tensor in step.outputs):
                step.operation.run_into(ArrayLoops(), list(map(memory.view, step.outputs)), inputs)
                return
            for tensor, result in zip(step.outputs, step.operation.run(inputs), strict=True):
                if tensor.name:  # An omitted optional output has no memory.
                    memory.view(tensor)[...] = result
        elif step.tiling.tasks:
            with np.errstate(all="ignore"):
                for image in range(step.tiling.images):
                    self._run_chain(step, memory, image)

    def _run_chain(self, step: TiledChain, memory: Memory, image: int) -> None:
        stages, frames = step.chain.stages, step.frames
        kernels = tuple(stage.kernel for stage in stages)
        view = partial(_image, memory, image if step.tiling.images > 1 else None)
        source, output = view(stages[0], stages[0].source), view(stages[-1], stages[-1].result)
        operands = [[view(stage, tensor) for tensor in stage.operands] for stage in stages]
        most_rows = round_up(
            max(1, _LARGEST_STRIP // max(1, output[0].size)), kernels[-1].row_multiple
        )

        buffers: list[tuple[Span, Array]] = [(NOTHING, source[:0])] * len(stages)
        for moves in _strips(kernels, frames, len(output), min(step.tiling.strip_rows, most_rows)):
            held, data = Span(0, len(source)), source
            for index, (move, read) in enumerate(moves):
                stage, frame = stages[index], frames[index]
                kept = _rows(*buffers[index], Span(move.held.begin, move.fresh.begin))
                if move.fresh.size:
                    pixels = stage.kernel.encoding.decode_array(_rows(held, data, read))
                    fresh = self._compute(stage, Slab(pixels, frame, move.fresh), operands[index])
                else:
                    fresh = _no_rows(stage, frame)
                held, data = buffers[index] = (
                    move.held,
                    np.concatenate([kept, fresh]) if len(kept) else fresh,
                )
            output[held.begin : held.end] = data

    def _compute(self, stage: Stage, slab: Slab, operands: Sequence[Array]) -> Array:
        may_mix_images = stage.rank == 2 or stage.view is Layout.ROWS
        math = RowByRowMath() if may_mix_images and type(self._math) is ArrayMath else self._math
        values = stage.kernel.compute(math, slab, self._prepared.get(stage))
        kinds = zip(stage.epilogue.operands, operands, strict=True)
        strips = [array[slice(*slab.rows)] if kind.per_pixel else array for kind, array in kinds]
        return np.asarray(stage.epilogue.apply(self._math, values, strips), stage.epilogue.dtype)


@lru_cache(maxsize=1024)
def _strips(
    kernels: tuple[Kernel, ...], frames: tuple[Frame, ...], rows: int, strip_rows: int
) -> list[list[tuple[StageRows, Span]]]:
    """For each strip and stage, the rows held and computed, and the input rows that are read."""
    return [
        [
            (move, kernel.input_rows(move.fresh, frame))
            for kernel, frame, move in zip(kernels, frames, moves, strict=True)
        ]
        for moves in walk(kernels, frames, Span(0, rows), strip_rows)
    ]


def _image(memory: Memory, image: int | None, stage: Stage, tensor: Tensor) -> Array:
    """One image of a tensor as [rows, columns, channels]. With no `image`, all are stacked."""
    logical = memory.view(tensor)
    images = stage.view.map_view(logical.reshape(with_rank(logical.shape, stage.rank)))
    if image is None:
        return images.reshape(len(images) * images.shape[1], *images.shape[2:])
    return np.asarray(images[image if len(images) > 1 else 0])


def _rows(held: Span, data: Array, wanted: Span) -> Array:
    return data[wanted.begin - held.begin : wanted.end - held.begin]


def _no_rows(stage: Stage, frame: Frame) -> Array:
    return np.empty(
        (0, frame.out_columns, stage.kernel.out_channels or frame.in_channels), stage.epilogue.dtype
    )

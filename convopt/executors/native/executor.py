"""What all the plans of a schedule share: code, packed weights and memory."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from convopt.arithmetic.primitives import Array, ArrayMath
from convopt.codegen.machine_code import Library
from convopt.codegen.object_cache import Generator, object_code, symbol_for
from convopt.codegen.values import round_up
from convopt.executors.executor import Executor, Runner, aligned_bytes
from convopt.executors.native.array_code import ArrayLoop
from convopt.executors.native.runner import NativeRunner
from convopt.executors.native.step_code import emit_step
from convopt.executors.native.thread_pool import thread_pool
from convopt.executors.numpy_executor import NumpySteps
from convopt.schedule.memory import ALIGNMENT
from convopt.schedule.plan import Plan
from convopt.schedule.steps import Chain, Schedule, Stage, Tensor
from convopt.targets import Target


class Workspace(NamedTuple):
    """One run's arena and scratch. It is kept for the next, whose pages are then mapped already."""

    memory: Array
    address: int


class NativeExecutor(Executor):
    def __init__(self, schedule: Schedule, target: Target, threads: int) -> None:
        super().__init__(schedule, target, threads)
        chains = [step for step in schedule.steps if isinstance(step, Chain)]
        native = [chain for chain in chains if chain.has_native_form]
        self.in_numpy = NumpySteps(
            (chain for chain in chains if not chain.has_native_form), ArrayMath()
        )
        self._packed, self.weights = _pack(
            [stage for chain in native for stage in chain.stages], target
        )
        self._libraries: list[Library] = []
        self.functions: dict[Chain | ArrayLoop, int] = {}
        self.constants: dict[Tensor, Array] = {}
        self.pool = thread_pool()
        self.idle_workspaces: list[Workspace] = []
        self.load(native)

    def runner(self, plan: Plan) -> Runner:
        return NativeRunner(self, plan)

    def load(self, wanted: Iterable[Chain | ArrayLoop]) -> None:
        """Give each an address in `functions`."""
        symbols: dict[Chain | ArrayLoop, str] = {}
        generators: dict[str, Generator] = {}
        for code in wanted:
            if code not in self.functions and code not in symbols:
                symbols[code] = symbol = symbol_for(
                    code.recipe if isinstance(code, Chain) else code, self.target
                )
                emit = partial(emit_step, code.recipe) if isinstance(code, Chain) else code.emit
                generators[symbol] = partial(emit, symbol, self.target)
        if symbols:
            self._libraries.append(library := Library(object_code(generators, self.target)))
            self.functions.update(
                (code, library.address(symbol)) for code, symbol in symbols.items()
            )

    def take_workspace(self, size: int) -> Workspace:
        try:
            workspace = self.idle_workspaces.pop()
            if len(workspace.memory) >= size:
                return workspace
        except IndexError:
            pass
        memory = aligned_bytes(size)
        return Workspace(memory, memory.ctypes.data)


def _pack(stages: Sequence[Stage], target: Target) -> tuple[Array, dict[Stage, int]]:
    """All weights in running order, so that fetching ahead runs on into the next layer's."""
    sizes = [round_up(stage.kernel.packed_bytes(target), ALIGNMENT) for stage in stages]
    packed, addresses, start = aligned_bytes(sum(sizes)), {}, 0
    for stage, size in zip(stages, sizes, strict=True):
        addresses[stage], offset = packed.ctypes.data + start, start
        for piece in stage.kernel.pack(stage.parameters, target) if stage.parameters else ():
            np.ndarray(piece.shape, piece.dtype, packed, offset)[...] = piece
            offset += piece.nbytes
        start += size
    return packed, addresses

"""The tiled skeleton's loops, with a paired product for each plane."""

from collections.abc import Iterator
from dataclasses import dataclass

from convopt.algorithms.tiled_loops import TiledLoops
from convopt.codegen.values import Index, Pointer, Vector
from convopt.kernels.micro_kernel import Panel
from convopt.kernels.paired_rows import PairedRows, ledger_size
from convopt.kernels.pairing import Pairing
from convopt.kernels.task import Task
from convopt.kernels.window import Span


@dataclass(frozen=True)
class PairedLoops(TiledLoops):
    """Before the block lie the ledger, and one transformed tile that waits to be scaled."""

    pairing: Pairing

    @property
    def _ledger_start(self) -> int:
        return super()._fixed_size

    @property
    def _waiting_start(self) -> int:
        return self._ledger_start + ledger_size(self.transform.planes)

    @property
    def _waiting_pitch(self) -> int:
        return super()._tile_pitch

    @property
    def _fixed_size(self) -> int:
        return self._waiting_start + self.transform.planes * self._waiting_pitch

    @property
    def _tile_pitch(self) -> int:
        return self.pairing.pitch

    def _rows(self, task: Task, inputs: Pointer) -> PairedRows:
        ledger = self._staging(task) + self._ledger_start
        return PairedRows(
            task, self.pairing, ledger, inputs, self.transform.planes, self._plane_pitch
        )

    def _forward_block(self, task: Task, tiles: Span, inputs: Pointer) -> None:
        rows, waiting = self._rows(task, inputs), self._staging(task) + self._waiting_start
        rows.start_block()
        for tile in task.code.range(*tiles):
            self._forward(task, tile, waiting, self._waiting_pitch)
            for plane in task.code.range(0, rows.planes):
                rows.scale(waiting + plane * self._waiting_pitch, tile - tiles.begin, plane)

    def _multiply(
        self, task: Task, panel: Panel, inputs: Pointer, products: Pointer, tiles: Index
    ) -> None:
        with self._rows(task, inputs).checking(panel, tiles, None):
            super()._multiply(task, panel, inputs, products, tiles)

    def _plane_products(
        self, task: Task, panel: Panel, plane: Index, inputs: Pointer, tiles: Index
    ) -> Iterator[tuple[Index, list[Vector]]]:
        return self._rows(task, inputs).products(panel, tiles, None, plane)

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

_LARGEST_CANCELLATION = 8  # little, since the transform back magnifies errors


@dataclass(frozen=True)
class PairedLoops(TiledLoops):
    """The ledger follows the usual scratch, and then one transformed tile, waiting to be scaled."""

    pairing: Pairing

    @property
    def _fixed_size(self) -> int:
        waiting = self.transform.planes * super()._tile_pitch
        return super()._fixed_size + ledger_size(self.transform.planes) + waiting

    @property
    def _tile_pitch(self) -> int:
        return self.pairing.pitch

    def emit(self, task: Task, bias: Pointer, weights: Pointer) -> None:
        with self._rows(task).watching(_LARGEST_CANCELLATION):
            super().emit(task, bias, weights)

    def _rows(self, task: Task) -> PairedRows:
        ledger = self._staging(task) + super()._fixed_size
        return PairedRows(task, self.pairing, ledger, self.transform.planes)

    def _forward_block(self, task: Task, tiles: Span, inputs: Pointer) -> None:
        rows, pitch = self._rows(task), super()._tile_pitch
        waiting = rows.ledger + ledger_size(rows.planes)
        rows.start_block()
        for tile in task.code.range(*tiles):
            self._forward(task, tile, waiting, pitch)
            first = inputs + (tile - tiles.begin) * self._tile_pitch
            for plane in task.code.range(0, rows.planes):
                rows.scale(waiting + plane * pitch, first + plane * self._plane_pitch, plane)

    def _plane_products(
        self, task: Task, panel: Panel, plane: Index, rows: Pointer, count: Index
    ) -> Iterator[tuple[Index, list[Vector]]]:
        return self._rows(task).products(panel, rows, count, None, plane)

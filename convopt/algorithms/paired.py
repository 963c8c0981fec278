"""The variants whose matrix products are paired: three products for two multiplies and two adds."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from convopt.algorithms.algorithm import Algorithm, Convolution
from convopt.algorithms.direct import Gemm
from convopt.algorithms.im2col import Im2col
from convopt.algorithms.paired_loops import PairedLoops
from convopt.algorithms.product import Product
from convopt.algorithms.tiled import Tiled
from convopt.algorithms.tiled_loops import TiledLoops
from convopt.algorithms.winograd import Decomposed, WinogradF2, WinogradF4
from convopt.arithmetic.bit_true import BitTrueMath
from convopt.arithmetic.primitives import Array, ArrayMath, Lanes
from convopt.codegen.values import F32, Index, Pointer, least
from convopt.kernels.kernel import FLOAT_BYTES, Alarm, Parameters
from convopt.kernels.paired_rows import PairedRows, ledger_size
from convopt.kernels.pairing import Pairing
from convopt.kernels.panels import Panels
from convopt.kernels.task import Task
from convopt.kernels.window import Span
from convopt.kernels.work import Work
from convopt.targets import Target

_FEWEST_PRODUCTS = 24
_GATHERED_BYTES = 8192  # of windows at a time, which wait in L1 to be scaled


class Paired(Product):
    """It comes before an algorithm among a variant's bases."""

    variant = "paired"
    largest_loss: ClassVar[float] = 64

    @classmethod
    def suits(cls, target: Target) -> bool:
        return cls.variant in target.variants

    @classmethod
    def refusal(cls, convolution: Convolution) -> str | None:
        if convolution.integers or convolution.groups > 1:
            return "needs a float layer of one group"
        if refusal := super().refusal(convolution):
            return refusal
        is_short = cls(convolution).pairing.depth < _FEWEST_PRODUCTS
        return f"needs sums of at least {_FEWEST_PRODUCTS} products" if is_short else None

    @property
    def alarm(self) -> Alarm:
        return Alarm.CANCELLED

    @cached_property
    def pairing(self) -> Pairing:
        return Pairing(self.depth // self.planes, self.largest_loss)

    def panels(self, target: Target) -> Panels:
        depth = self.planes * self.pairing.packed_depth
        return Panels(1, self.out_channels, depth, target, is_paired=True)

    def product_work(self, rows: int, parts: int, target: Target) -> Work:
        plain, pairing = super().product_work(rows, parts, target), self.pairing
        multiplies = rows * self.planes * 2 * pairing.third * self.out_channels
        ends = parts * pairing.scaling_slots(target) + pairing.result_slots(
            self.out_channels, target
        )
        slots = plain.multiplies + plain.idle_multiplies + rows * self.planes * ends
        return replace(
            plain,
            multiplies=multiplies,
            idle_multiplies=slots - multiplies,
            parallel_adds=multiplies,
        )

    def matmul(self, math: ArrayMath, rows: Array, weights: Array, start: Lanes) -> Array:
        """BLAS has no such product, so only the bit-true mode computes it this way."""
        if isinstance(math, BitTrueMath):
            return self.pairing.matmul(math, rows, weights, start)
        return super().matmul(math, rows, weights, start)

    def operands(self, parameters: Parameters, target: Target) -> Parameters:
        prepared = self.prepare(parameters)
        by_plane = prepared.weights.reshape(self.planes, -1, self.out_channels)
        scaled = self.pairing.scaled_weights(by_plane)
        return Parameters(scaled.reshape(1, -1, self.out_channels), prepared.bias)


class PairedPixels(Paired):
    """Each row is a pixel's window. Scratch is the ledger, windows in waiting, and a block."""

    loop_nests = 2

    @abstractmethod
    def _windows(
        self, task: Task, block: Span, waiting: Pointer
    ) -> Iterator[tuple[Index, Pointer]]:
        """Loop over a block's pixels, each with the address of its values."""

    def _fixed_size(self, target: Target) -> int:
        """The scratch before the block."""
        return ledger_size(1)

    @property
    def input_passes(self) -> int:
        return 1

    def scratch_bytes(self, target: Target) -> int:
        return (self._fixed_size(target) + self._block(target) * self.pairing.pitch) * FLOAT_BYTES

    def _block(self, target: Target) -> int:
        height = (panels := self.panels(target)).tallest(panels.vectors)
        weights_stay = self.packed_bytes(target) <= target.l2_bytes // 4
        others = self._fixed_size(target) * FLOAT_BYTES
        room = target.scratch_room(others + target.l2_bytes // (8 if weights_stay else 2)) - others
        return max(1, room // (self.pairing.pitch * FLOAT_BYTES * height)) * height

    def emit(self, task: Task) -> None:
        code, size, ledger = task.code, self._block(task.code.target), task.scratch.to(F32)
        bias, weights = self.unpack(task)
        waiting = ledger + ledger_size(1)
        rows = PairedRows(task, self.pairing, ledger, ledger + self._fixed_size(code.target))
        for start in code.range(*task.pixels, size):
            block = Span(start, least(start + size, task.pixels.end))
            rows.start_block()
            for pixel, window in self._windows(task, block, waiting):
                rows.scale(window, pixel - start)
            for panel in self.panels(code.target).each(code, weights, task.share):
                with rows.checking(panel, block.size, bias + panel.channel):
                    for first, results in rows.products(panel, block.size, bias + panel.channel):
                        sink = task.sink.at(start + first, panel.channel)
                        sink.put_tile(results, len(results) // panel.vectors, panel.mask)


class PairedGemm(PairedPixels, Gemm):
    def _windows(
        self, task: Task, block: Span, waiting: Pointer
    ) -> Iterator[tuple[Index, Pointer]]:
        for pixel in task.code.range(*block):
            (source,) = self._locator(task, pixel, 1, 0, waiting)(0)
            self._prefetch_beyond(task, source, 1)
            yield pixel, source


class PairedIm2col(PairedPixels, Im2col):
    @classmethod
    def refusal(cls, convolution: Convolution) -> str | None:
        if convolution.is_pointwise:
            return "has nothing to gather: that is gemm"
        return super().refusal(convolution)

    @property
    def _gathered(self) -> int:
        return max(1, _GATHERED_BYTES // (self.depth * FLOAT_BYTES))

    def _fixed_size(self, target: Target) -> int:
        return super()._fixed_size(target) + target.padded(
            self._gathered * self.depth + target.lanes
        )

    def _windows(
        self, task: Task, block: Span, waiting: Pointer
    ) -> Iterator[tuple[Index, Pointer]]:
        for start in task.code.range(*block, self._gathered):
            some = Span(start, least(start + self._gathered, block.end))
            self._gather(task, some, waiting)
            for pixel in task.code.range(*some):
                yield pixel, waiting + (pixel - start) * self.depth


class PairedTiles(Paired, Tiled):
    """Each row is one plane of a transformed tile."""

    largest_loss = 32  # the transform back magnifies errors

    def _loops(self, target: Target) -> TiledLoops:
        return PairedLoops(
            self.convolution,
            self.transform,
            self.pieces,
            self.grid,
            self.panels(target),
            self.pairing,
        )


class PairedF2(PairedTiles, WinogradF2):
    pass


class PairedF4(PairedTiles, WinogradF4):
    pass


class PairedDecomposed(PairedTiles, Decomposed):
    pass


PAIRED: tuple[type[Algorithm], ...] = (
    PairedGemm,
    PairedIm2col,
    PairedF2,
    PairedF4,
    PairedDecomposed,
)

"""The variants whose matrix products are paired: three products for two multiplies and two adds."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

from convopt.algorithms.algorithm import Convolution
from convopt.algorithms.direct import Gemm
from convopt.algorithms.im2col import Im2col
from convopt.algorithms.product import Product
from convopt.arithmetic.bit_true import BitTrueMath
from convopt.arithmetic.primitives import Array, ArrayMath, Lanes
from convopt.codegen.values import F32, I64, Index, Pointer, least
from convopt.kernels.kernel import FLOAT_BYTES, Parameters
from convopt.kernels.paired_rows import PairedRows
from convopt.kernels.pairing import LANES, Pairing, ScaledWeights
from convopt.kernels.panels import Panels
from convopt.kernels.task import Task
from convopt.kernels.window import Span
from convopt.kernels.work import Work
from convopt.targets import Target

_FEWEST_PRODUCTS = 24
_SAMPLED_INPUTS, _LEAST_HEADROOM = 96, 6
_GATHERED_BYTES = 8192  # of windows at a time, which wait in L1 to be scaled


class Paired(Product):
    """It comes before an algorithm among a variant's bases.

    Each row is a pixel's window. Scratch holds windows that wait to be scaled, and then a block of
    scaled rows. The pairing's factors and limits are packed between the bias and the panels.
    """

    variant, loop_nests, sums_plainly = "paired", 2, False

    @classmethod
    def suits(cls, target: Target) -> bool:
        return cls.variant in target.variants

    @classmethod
    def refusal(cls, convolution: Convolution) -> str | None:
        if convolution.integers or convolution.groups > 1:
            return "needs a float layer of one group"
        if refusal := super().refusal(convolution):
            return refusal
        is_short = cls(convolution).depth < _FEWEST_PRODUCTS
        return f"needs sums of at least {_FEWEST_PRODUCTS} products" if is_short else None

    def pays_with(self, parameters: Parameters) -> bool:
        """Whether its bound would leave few rows to be summed plainly, judging by some inputs."""
        sample = parameters.weights.reshape(self.out_channels, -1)[:, :_SAMPLED_INPUTS].T
        pairing = Pairing(len(sample))
        limits = pairing.scaled_weights(sample, self.convolution.phases).limits
        return pairing.headroom(limits) >= _LEAST_HEADROOM

    @cached_property
    def pairing(self) -> Pairing:
        return Pairing(self.depth)

    @property
    def input_passes(self) -> int:
        return 1

    def panels(self, target: Target) -> Panels:
        depth, summation = self.pairing.packed_depth, self.pairing.summation
        chunked = summation if summation.is_chunked else None
        return Panels(1, self.out_channels, depth, target, is_paired=True, summation=chunked)

    def product_work(self, rows: int, parts: int, target: Target) -> Work:
        plain, pairing = super().product_work(rows, parts, target), self.pairing
        multiplies = rows * 2 * pairing.third * self.out_channels
        ends = parts * pairing.scaling_slots(target) + pairing.result_slots(
            self.out_channels, target
        )
        slots = plain.multiplies + plain.idle_multiplies + rows * ends
        return replace(
            plain,
            multiplies=multiplies,
            idle_multiplies=slots - multiplies,
            parallel_adds=multiplies,
        )

    def summed(
        self, math: ArrayMath, columns: Callable[[Span], Array], weights: Array, start: Lanes
    ) -> Array:
        """BLAS has no such product, so only the bit-true mode computes it this way."""
        if not isinstance(math, BitTrueMath):
            return super().summed(math, columns, weights, start)
        (rows,), scaled = columns(Span(0, self.depth)), self._scaled(weights)
        return self.pairing.matmul(math, rows, scaled, start[0])[None]

    def _scaled(self, matrices: Array) -> ScaledWeights:
        return self.pairing.scaled_weights(matrices[0], self.convolution.phases)

    def _bias_size(self, target: Target) -> int:
        return super()._bias_size(target) + self.pairing.scaled_size + LANES

    def pack_prepared(self, prepared: Parameters, target: Target) -> list[Array]:
        factors, limits, matrix = self._scaled(prepared.weights)
        arrays = super().pack_prepared(Parameters(matrix[None], prepared.bias), target)
        table = arrays[0][super()._bias_size(target) :]
        table[: self.depth], table[self.pairing.scaled_size :][:2] = factors, limits
        return arrays

    @abstractmethod
    def _windows(
        self, task: Task, block: Span, waiting: Pointer
    ) -> Iterator[tuple[Index, Pointer]]:
        """Loop over a block's pixels, each with the address of its values."""

    def _waiting_size(self, target: Target) -> int:
        return 0

    def scratch_bytes(self, target: Target) -> int:
        return (self._waiting_size(target) + self._block(target) * self.pairing.pitch) * FLOAT_BYTES

    def _block(self, target: Target) -> int:
        height = (panels := self.panels(target)).tallest(panels.vectors)
        weights_stay = self.packed_bytes(target) <= target.l2_bytes // 4
        others = self._waiting_size(target) * FLOAT_BYTES
        room = target.scratch_room(others + target.l2_bytes // (8 if weights_stay else 2)) - others
        return max(1, room // (self.pairing.pitch * FLOAT_BYTES * height)) * height

    def emit(self, task: Task) -> None:
        code, size, waiting = task.code, self._block(task.code.target), task.scratch.to(F32)
        bias, weights = self.unpack(task)
        factors, scaled = (
            bias + super()._bias_size(code.target),
            waiting + self._waiting_size(code.target),
        )
        rows = PairedRows(code, self.pairing, factors, scaled, code.stack(1, I64))
        for start in code.range(*task.pixels, size):
            block = Span(start, least(start + size, task.pixels.end))
            rows.start_block()
            for pixel, window in self._windows(task, block, waiting):
                rows.scale(window, pixel - start)
            for panel in self.panels(code.target).each(code, weights, task.share):
                for first, results in rows.products(panel, block.size, bias + panel.channel):
                    sink = task.sink.at(start + first, panel.channel)
                    sink.put_tile(results, len(results) // panel.vectors, panel.mask)


class PairedGemm(Paired, Gemm):
    def _windows(
        self, task: Task, block: Span, waiting: Pointer
    ) -> Iterator[tuple[Index, Pointer]]:
        for pixel in task.code.range(*block):
            (source,) = self._locator(task, pixel, 1, 0, waiting)(0)
            self._prefetch_beyond(task, source, 1)
            yield pixel, source


class PairedIm2col(Paired, Im2col):
    @classmethod
    def refusal(cls, convolution: Convolution) -> str | None:
        if convolution.is_pointwise:
            return "has nothing to gather: that is gemm"
        return super().refusal(convolution)

    @property
    def _gathered(self) -> int:
        return max(1, _GATHERED_BYTES // (self.depth * FLOAT_BYTES))

    def _waiting_size(self, target: Target) -> int:
        return target.padded(self._gathered * self.depth + target.lanes)

    def _windows(
        self, task: Task, block: Span, waiting: Pointer
    ) -> Iterator[tuple[Index, Pointer]]:
        for start in task.code.range(*block, self._gathered):
            some = Span(start, least(start + self._gathered, block.end))
            self._gather(task, some, waiting)
            for pixel in task.code.range(*some):
                yield pixel, waiting + (pixel - start) * self.depth


PAIRED: dict[str, type[Paired]] = {kind.name: kind for kind in (PairedGemm, PairedIm2col)}

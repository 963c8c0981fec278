"""What the variants that round their operands have in common."""

from typing import ClassVar

from convopt.algorithms.algorithm import Convolution
from convopt.algorithms.product import Product
from convopt.kernels.summation import Summation


class NarrowProduct(Product):
    """It comes before an algorithm among a variant's bases, and changes only its `matmul`."""

    is_lossy, sums_plainly = True, False
    bits: ClassVar[int]

    @classmethod
    def refusal(cls, convolution: Convolution) -> str | None:
        if convolution.integers or convolution.is_depthwise:
            return "needs a float layer that is not depthwise"
        return super().refusal(convolution)

    @property
    def summation(self) -> Summation:
        """Rounding the operands costs far more than any long sum."""
        return Summation.whole(self.depth // self.planes)

    @property
    def operand_bits(self) -> int:
        return self.bits

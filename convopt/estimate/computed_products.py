"""The work of a MatMul or a Gemm whose matrices are both computed, and which so has no kernel."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from convopt.algorithms import Convolution
from convopt.algorithms.direct import Gemm
from convopt.arithmetic.elementwise import FORMULAS
from convopt.estimate.accelerators import work_on
from convopt.graph.groups import Group
from convopt.graph.nodes import is_standard
from convopt.graph.shapes import Evaluation
from convopt.kernels.kernel import FLOAT_BYTES, Kernel
from convopt.kernels.passthrough import Elementwise
from convopt.kernels.window import Frame
from convopt.kernels.work import Work
from convopt.operators import Shape
from convopt.targets import Target


class ProductSizes(NamedTuple):
    matrices: int
    rows: int
    depth: int
    columns: int

    @property
    def macs(self) -> int:
        return prod(self)


@dataclass(frozen=True, kw_only=True)
class ComputedProduct(Elementwise):
    """It is only priced: as a pass over a tensor, during which the micro-kernel multiplies."""

    name = "matmul"
    sizes: ProductSizes
    epilogue_cost: int
    values: int  # of that tensor

    def work(self, frame: Frame, rows: int, parts: int, target: Target) -> Work:
        matrices, height, depth, columns = self.sizes
        gemm = Gemm(Convolution(depth, columns))
        work = work_on(target, gemm, gemm.frame(height, 1, depth), height, 1) + Work(
            adds=height * target.padded(columns) * self.epilogue_cost,
            cache_bytes=depth * columns * FLOAT_BYTES,
        )
        times: float = matrices * rows * frame.out_columns * frame.in_channels / self.values
        return work * times


def product_sizes(group: Group, evaluation: Evaluation) -> ProductSizes | None:
    """None for any other operator, and for a product that convopt does not work out in each run."""
    head = group.head
    if not is_standard(head, "Gemm", "MatMul") or head in evaluation.foreign:
        return None
    a, b, result = map(evaluation.of, (*head.inputs[:2], head.outputs[0]))
    depth = a.shape[0 if head.attributes.get_int("transA", 0) else -1]
    if result.value is not None or not depth * prod(result.shape):
        return None
    columns = result.shape[-1] if len(b.shape) > 1 else 1
    rows = result.shape[-min(2, len(b.shape))] if len(a.shape) > 1 else 1
    return ProductSizes(prod(result.shape) // (rows * columns), rows, depth, columns)


def stand_in(group: Group, evaluation: Evaluation, shape: Shape) -> Kernel:
    """What prices a layer that has no kernel, as one pass over a tensor of this shape."""
    if not (sizes := product_sizes(group, evaluation)):
        return Elementwise(None)
    cost = sum(FORMULAS[node.op_type].cost for node in group.epilogue)
    return ComputedProduct(None, sizes=sizes, epilogue_cost=cost, values=prod(shape))

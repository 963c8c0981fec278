"""Instance and group normalisation as an element-wise stage.

One call takes the statistics. Scaling and shifting by them then starts the stage's epilogue, so an
activation costs no pass of its own, and the next layer can take the result strip by strip.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from convopt.graph.groups import Group
from convopt.graph.nodes import is_standard, name_of, operation_of
from convopt.graph.shapes import Evaluation
from convopt.lowering.epilogues import EpilogueWriter
from convopt.operators import Fact, Operation
from convopt.operators.normalisation import STATISTICS
from convopt.program.layout import Layout
from convopt.program.schedule import Call, Tensor


class Normalisation(NamedTuple):
    group: Group
    operation: Operation
    inputs: tuple[ir.Value | None, ...]  # the map, the gain and the offset


def normalisation_from(head: ir.Node, evaluation: Evaluation) -> Normalisation | None:
    if is_standard(head, "InstanceNormalization", "GroupNormalization"):
        return Normalisation(Group(head), operation_of(head), tuple(head.inputs))
    return None


def write_normalisation(
    normalisation: Normalisation, writer: EpilogueWriter, layout: Layout, evaluation: Evaluation
) -> Call | None:
    """Start an epilogue with it. Returns the call that makes the operands which that reads."""
    group, operation, (x, *parameters) = normalisation
    shape = evaluation.of(x).shape
    fact = Fact((*shape[:2], *[1] * (len(shape) - 2)), np.dtype(np.float32))
    names = {role: evaluation.unused_name(group.head, role) for role in ("Sub", "Mul", "Add")}
    if not writer.in_turn(
        name_of(x), group.result, {role: (name, fact) for role, name in names.items()}
    ):
        return None
    settings = {
        key: operation.attributes[key]
        for key in ("epsilon", "num_groups")
        if key in operation.attributes
    }
    return Call(
        group.name,
        Operation(STATISTICS, 1, settings, outputs=len(names)),
        (Tensor(name_of(x), layout), *(Tensor(name_of(value)) for value in parameters)),
        tuple(Tensor(name, layout) for name in names.values()),
    )

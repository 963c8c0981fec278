"""An LSTM or a GRU as two steps: a product on the gemm kernel, and the recurrence."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from convopt.algorithms import Convolution
from convopt.algorithms.catalogue import plainest
from convopt.arithmetic.primitives import Array
from convopt.executors.executor import aligned_bytes
from convopt.graph.nodes import is_standard, name_of, operation_of
from convopt.graph.shapes import Evaluation
from convopt.kernels.kernel import Parameters
from convopt.operators import Fact, Operation
from convopt.operators.recurrent import Arranged, split_layer
from convopt.program.layout import Layout
from convopt.program.schedule import Stage, Tensor


class RecurrentLayer(NamedTuple):
    projection: Stage
    recurrence: Operation
    inputs: list[str]  # the names of the recurrence's inputs
    facts: dict[str, Fact]  # for the tensors that lowering adds


def recurrent_layer(node: ir.Node, evaluation: Evaluation) -> RecurrentLayer | None:
    if not is_standard(node, "LSTM", "GRU") or node in evaluation.foreign:
        return None
    first = next(value for value in node.outputs if value.name)
    if evaluation.of(first).dtype != np.float32 or evaluation.of(first).value is not None:
        return None
    if (key := (node, "recurrent")) not in evaluation.memo:  # Arranging weights takes a while.
        evaluation.memo[key] = _recurrent_layer(node, evaluation)
    layer: RecurrentLayer = evaluation.memo[key]
    return layer


def _recurrent_layer(node: ir.Node, evaluation: Evaluation) -> RecurrentLayer:
    constants = [evaluation.constant(value) for value in node.inputs]
    recurrence, (weights, bias, *others) = split_layer(operation_of(node), constants)
    x, projected = evaluation.of(node.inputs[0]), evaluation.unused_name(node, "projected")
    facts = {projected: Fact((*x.shape[:2], len(weights)), x.dtype)}
    inputs = [projected, *map(name_of, (*node.inputs, None, None, None, None)[4:7])]
    for role, array in zip(Arranged._fields[2:], others, strict=True):
        inputs.append("" if array is None else evaluation.unused_name(node, role))
        if array is not None:
            facts[inputs[-1]] = Fact(array.shape, array.dtype, _aligned(array), True)
    projection = Stage(
        name_of(node),
        plainest(Convolution(x.shape[2], len(weights))),
        Layout.PLAIN,
        len(x.shape),
        Tensor(name_of(node.inputs[0])),
        Tensor(projected),
        parameters=Parameters(weights[..., None, None], bias),
    )
    return RecurrentLayer(projection, recurrence, inputs, facts)


def _aligned(array: Array) -> Array:
    copy: Array = np.ndarray(array.shape, array.dtype, aligned_bytes(array.nbytes))
    copy[...] = array
    return copy

"""Layers between 8-bit tensors that compute in floats: pools, arithmetic and activations.

Each computes what its nodes say, in float32 and in their order, but in registers, so that only
8-bit tensors are stored. A function of one tensor is worked out ahead for all 256 inputs.
A convolution or matrix product that is followed by more than a clamp sums in integers, and then
computes the rest in floats.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import starmap, zip_longest

import numpy as np
import onnx_ir as ir

from convopt.algorithms import Convolution
from convopt.algorithms.catalogue import plainest
from convopt.arithmetic.elementwise import FORMULAS
from convopt.arithmetic.epilogue import Epilogue
from convopt.arithmetic.primitives import Array
from convopt.graph.groups import Group
from convopt.graph.nodes import is_standard, name_of, operation_of
from convopt.graph.shapes import Evaluation
from convopt.kernels.encoding import Encoding
from convopt.kernels.kernel import Kernel, Parameters
from convopt.kernels.lookup import Table, every_byte
from convopt.kernels.passthrough import Elementwise
from convopt.kernels.pooling import LpPool, MaxPool
from convopt.lowering.epilogues import EpilogueWriter, is_elementwise
from convopt.lowering.integer_layers import IntegerLayer, bare_product, repeated_by_phase
from convopt.lowering.node_kernels import Computation, convolution_of, node_pool, phase_convolution
from convopt.lowering.quantisation import Quantised, by_tensor
from convopt.lowering.short_arithmetic import shortened
from convopt.operators import Fact, Operation
from convopt.operators.qlinear import FLOAT_TYPES, float_operation, triples
from convopt.operators.quantised import BYTES
from convopt.program.layout import Layout
from convopt.program.schedule import view_of


@dataclass(frozen=True)
class _QuantisedOperation:
    """A float operation between quantised tensors, read from the QDQ or the QOperator form."""

    operation: Operation
    inputs: list[Quantised]
    names: list[str]  # the dequantised inputs' names; empty in the QOperator form
    y: Quantised


def quantised_layer(group: Group, evaluation: Evaluation, layout: Layout) -> Computation | None:
    """Read the group as a lookup table, a pool or element-wise arithmetic, or return None.

    `layout` applies only to element-wise layers.
    """
    result = evaluation.of(group.result)
    channels = None if layout is Layout.PLAIN else result.shape[1]
    if table := _table(group, evaluation):
        source, results = table
        kernel = Table(channels, Encoding(evaluation.of(source).dtype.name))
        parameters = Parameters(results.reshape(-1, 1, 1, 1), np.empty(0))
        return Computation(kernel, source, Epilogue(dtype=result.dtype.name), (), parameters)
    if is_standard(group.head, "MaxPool") and len(group.nodes) == 1 and (x := group.head.inputs[0]):
        pool = node_pool(group.head, evaluation, operation_of(group.head))
        assert isinstance(pool, MaxPool)
        return _byte_max_pool(pool, x, result.dtype.name)
    if not (matched := _quantised_operation(group, evaluation)):
        return None
    if is_elementwise(group.head) or matched.operation.op_type in FORMULAS:
        return _arithmetic(group, matched, evaluation, layout, channels)
    return _pool(group, matched, evaluation)


def conversion_layer(node: ir.Node, evaluation: Evaluation, layout: Layout) -> Computation | None:
    """A lone QuantizeLinear or DequantizeLinear as a kernel, which can chain to a float layer."""
    source, *parameters = node.inputs
    if source is None or (fact := evaluation.of(source)).value is not None:
        return None
    is_quantiser = is_standard(node, "QuantizeLinear")
    tensor = by_tensor([node.outputs[0] if is_quantiser else source, *parameters], evaluation)
    if not tensor or not all(fact.shape):
        return None
    writer = EpilogueWriter(source, layout, evaluation)
    if not is_quantiser:
        writer.dequantise(tensor)
    kernel = Elementwise(
        None if layout is Layout.PLAIN else fact.shape[1], Encoding(fact.dtype.name)
    )
    return Computation(
        kernel, source, writer.quantised(tensor) if is_quantiser else writer.epilogue
    )


def integer_kernel(
    head: ir.Node, product: IntegerLayer, evaluation: Evaluation
) -> tuple[Kernel, Layout]:
    shape = product.weight_values.shape
    if is_standard(head, "ConvTranspose"):
        # A phase's missing taps can be zero weights, since integers have no infinity or NaN.
        convolution = replace(phase_convolution(head, evaluation), has_gaps=False)
        layout = Layout(len(shape))
    elif len(shape) == 2:
        convolution, layout = Convolution(shape[1], shape[0]), Layout.PLAIN
    else:
        convolution, layout = convolution_of(head, shape), Layout(len(shape))
    return plainest(replace(convolution, integers=product.integers)), layout


def scaled_product(group: Group, evaluation: Evaluation) -> tuple[Computation, Layout] | None:
    """A product that sums in integers and finishes in floats.

    Quantisation-aware training makes these, with a float bias, a BatchNormalization or a residual.
    The result is stored as floats unless the group ends in a QuantizeLinear.
    """
    head, sums = group.head, group.head.outputs[0]
    if not (product := bare_product(group, evaluation)) or not product.x.value:
        return None
    has_channel_axis = len(evaluation.of(sums).shape) == product.weight_values.ndim
    if not (
        has_channel_axis and product.integers.has_byte_weights and product.bounds.max() < 2**31
    ):
        return None
    kernel, layout = integer_kernel(head, product, evaluation)
    writer = EpilogueWriter(sums, view_of(layout, product.parameters), evaluation)
    for node in group.prologue:
        real = node.outputs[0]
        if evaluation.constant(real) is None and not {*real.consumers()}.isdisjoint(group.epilogue):
            operand = by_tensor(node.inputs, evaluation)
            if not (operand and writer.dequantise(operand, name_of(real))):
                return None
    writer.dequantise(Quantised(sums, np.array(1.0), np.array(0, np.int32)), name_of(sums))
    scaling = {"Mul": product.x.scale.ravel() * product.weights.scale.ravel()}
    is_transposed = is_standard(head, "ConvTranspose")
    if is_transposed and scaling["Mul"].size > 1:  # Drop the repeats for each phase.
        convolution = phase_convolution(head, evaluation)
        scaling["Mul"] = scaling["Mul"].reshape(convolution.groups, convolution.phases, -1)[:, 0]
    if (bias := evaluation.constant((*head.inputs, None)[2])) is not None:
        scaling["Add"] = bias
    between = group.epilogue[:-1] if product.y else group.epilogue
    if not (writer.by_channel(head, name_of(sums), scaling) and all(map(writer.add, between))):
        return None
    if product.y and group.epilogue[-1].inputs[0] not in (head, *between)[-1].outputs:
        return None
    constants = writer.constants
    if is_transposed:
        # The sums are ordered by phase, unlike any tensor of the graph, so every operand must be a
        # constant that can be put in that order.
        if not constants.keys() >= {*writer.operands}:
            return None
        constants = {name: _by_phase(head, fact, evaluation) for name, fact in constants.items()}
    epilogue = writer.quantised(product.y) if product.y else writer.epilogue
    parts = epilogue, writer.operands, product.parameters, constants
    return Computation(kernel, product.x.value, *parts), layout


def _by_phase(head: ir.Node, constant: Fact, evaluation: Evaluation) -> Fact:
    value = repeated_by_phase(head, np.asarray(constant.value), evaluation)
    return constant._replace(shape=value.shape, value=value)


def acts_on_each_element(node: ir.Node) -> bool:
    op_type = operation_of(node).op_type
    return FLOAT_TYPES.get(op_type, op_type) in (*FORMULAS, "QuantizeLinear", "DequantizeLinear")


def _table(group: Group, evaluation: Evaluation) -> tuple[ir.Value, Array] | None:
    """The one tensor that the group is a function of, and the result for each of its values."""
    if not all(map(acts_on_each_element, group.nodes)):
        return None
    made = {node.outputs[0] for node in group.nodes}
    read = {value for node in group.nodes for value in node.inputs if value} - made
    values = {value: evaluation.constant(value) for value in read}
    sources = [value for value, array in values.items() if array is None]
    if len(sources) != 1 or any(array is not None and array.size != 1 for array in values.values()):
        return None
    source = evaluation.of(sources[0])
    if source.dtype not in BYTES or source.shape != evaluation.of(group.result).shape:
        return None
    values[sources[0]] = every_byte(source.dtype)
    for node in group.nodes:
        arguments = [values[value] if value else None for value in node.inputs]
        (values[node.outputs[0]],) = operation_of(node).run(arguments)
    return sources[0], np.asarray(values[group.result]).ravel()


def _quantised_operation(group: Group, evaluation: Evaluation) -> _QuantisedOperation | None:
    head, last, operation = group.head, group.nodes[-1], operation_of(group.head)
    given: Sequence[Sequence[ir.Value | None]]
    if operation.op_type in FLOAT_TYPES and group.nodes == (head,):
        operation = float_operation(operation.op_type, **operation.attributes)
        *given, (_, *output) = triples(head.inputs)
        names = []
    elif (
        group.prologue
        and is_standard(last, "QuantizeLinear")
        and last.inputs[0] in group.nodes[-2].outputs
    ):
        varying = [node for node in group.prologue if evaluation.constant(node.outputs[0]) is None]
        given, output = [node.inputs for node in varying], list(last.inputs[1:])
        names = [name_of(node.outputs[0]) for node in varying]
    else:
        return None
    tensors = [by_tensor(each, evaluation) for each in (*given, [group.result, *output])]
    if not given or not all(tensors):
        return None
    *inputs, y = filter(None, tensors)
    return _QuantisedOperation(operation, inputs, names, y)


def _arithmetic(
    group: Group,
    matched: _QuantisedOperation,
    evaluation: Evaluation,
    layout: Layout,
    channels: int | None,
) -> Computation | None:
    result = evaluation.of(group.result)
    facts = {x.value: evaluation.of(x.value) for x in matched.inputs if x.value}
    whole = (
        value for value, fact in facts.items() if fact.shape == result.shape and fact.value is None
    )
    if (source := next(whole, None)) is None:
        return None
    writer = EpilogueWriter(source, layout, evaluation)
    reals = list(starmap(writer.dequantise, zip_longest(matched.inputs, matched.names)))
    if None in reals:
        return None
    if not group.prologue:
        attributes = tuple(matched.operation.attributes.items())
        writer.append(matched.operation.op_type, reals, attributes)
    elif not all(map(writer.add, (group.head, *group.epilogue[:-1]))):
        return None
    kernel = Elementwise(channels, Encoding(facts[source].dtype.name))
    epilogue = shortened(writer.quantised(matched.y), kernel.encoding.dtype)
    return Computation(kernel, source, epilogue, writer.operands, constants=writer.constants)


def _byte_max_pool(pool: MaxPool, x: ir.Value, dtype: str) -> Computation:
    """Pool the bytes themselves, which is exact if input and output share scale and zero point."""
    return Computation(replace(pool, encoding=Encoding(dtype)), x, Epilogue(dtype=dtype))


def _pool(group: Group, matched: _QuantisedOperation, evaluation: Evaluation) -> Computation | None:
    """The pool's kernel subtracts the zero point, so its epilogue applies only the scale."""
    x, *others = matched.inputs
    pool = node_pool(group.head, evaluation, matched.operation)
    if not x.value or not pool or isinstance(pool, LpPool) or others or len(group.epilogue) > 1:
        return None
    if isinstance(pool, MaxPool) and x.grid == matched.y.grid:
        return _byte_max_pool(pool, x.value, x.encoding.dtype)
    writer = EpilogueWriter(x.value, Layout.PLAIN, evaluation)
    writer.dequantise(x._replace(zero=np.zeros_like(x.zero)))
    return Computation(replace(pool, encoding=x.encoding), x.value, writer.quantised(matched.y))

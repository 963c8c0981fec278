"""LSTM and GRU: one product of the inputs of all time steps, and then the recurrence.

Lowering runs the product on the gemm kernel, and packs the other weights once, for the RECURRENCE
operator.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from convopt.arithmetic.activations import sigmoid, tanh
from convopt.arithmetic.elementwise import FORMULAS, add
from convopt.arithmetic.primitives import Array, ArrayMath, Lanes, Math
from convopt.operators.array_loops import RUN, ArrayLoops, Effort, ProductSizes, Routine
from convopt.operators.indexing import BAD_INDEX
from convopt.operators.matrices import MatrixProduct
from convopt.operators.operation import Operation, Unsupported, composite, phantom
from convopt.operators.views import row_major

RECURRENCE = "Recurrence"
PANEL_COLUMNS = 64  # columns in a panel of packed recurrent weights, on every target
_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"]}
_REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_ATTRIBUTES = "activation_alpha", "activation_beta", "activations", "clip", "direction"


@dataclass(frozen=True)
class Cell:
    """The arithmetic of one time step. `x` and `r` are the gates' input and recurrent products."""

    is_lstm: bool
    units: int
    clip: float | None = None
    resets_first: bool = False  # whether a GRU resets before its last recurrent product

    @property
    def gates(self) -> int:
        return 4 if self.is_lstm else 3

    def reset(
        self, math: Math, x: Sequence[Lanes], r: Sequence[Lanes], states: Sequence[Lanes]
    ) -> Lanes:
        return self._gate(math, x[1] + r[1]) * states[0]

    def next_states(
        self,
        math: Math,
        x: Sequence[Lanes],
        r: Sequence[Lanes],
        states: Sequence[Lanes],
        extras: Sequence[Lanes],
    ) -> list[Lanes]:
        """`extras` are an LSTM's peepholes, or the bias of a GRU's last recurrent product."""
        if not self.is_lstm:
            last = r[2] if self.resets_first else self.reset(math, x, r, [r[2] + extras[0]])
            update, new = self._gate(math, x[0] + r[0]), self._gate(math, x[2] + last, tanh)
            return [math.fma(update, states[0], (1.0 - update) * new)]

        def gate(index: int, cell: Lanes) -> Lanes:
            total = x[index] + r[index]
            return self._gate(math, math.fma(extras[index], cell, total) if extras else total)

        new = gate(0, states[1]) * self._gate(math, x[3] + r[3], tanh)
        cell = math.fma(gate(2, states[1]), states[1], new)
        return [gate(1, cell) * tanh(math, cell), cell]

    def _gate(self, math: Math, total: Lanes, activation: Any = sigmoid) -> Lanes:
        """As in onnxruntime, only the gates are clipped, and an LSTM's cell is not."""
        if self.clip is not None:
            total = math.at_most(math.at_least(total, -self.clip), self.clip)
        return activation(math, total)


@dataclass(frozen=True)
class Recurrence(Routine):
    """Advances the states in place, through all the time steps.

    `y` is [direction, time, batch, unit], and `projected` is [direction, time, batch, gate x unit].
    The states are [direction, batch, unit]. The weights are those of `Arranged`.
    """

    cell: Cell
    reversed: tuple[bool, ...]  # for each direction

    def effort(self, y: Array, *others: Any) -> Effort:
        directions, times, batch, units = y.shape
        step = ProductSizes(directions * times, batch, units, self.cell.gates * units)
        weight_bytes = step.matrices * step.depth * step.columns * y.itemsize
        return Effort((step,), y.size * (self.cell.gates + 1) * FORMULAS["Tanh"].cost, weight_bytes)

    def compute(
        self,
        y: Array,
        states: Sequence[Array],
        projected: Array,
        lengths: Array | None,
        panels: Array,
        late_panels: Array | None,
        extras: Array | None,
    ) -> None:
        cell, math, times = self.cell, ArrayMath(), range(y.shape[1])
        ends = np.full((y.shape[2], 1), len(times)) if lengths is None else lengths[:, None]
        if ((ends < 0) | (ends > len(times))).any():
            raise IndexError(f"{BAD_INDEX}: a sequence's length must be from 0 to {len(times)}")
        for side, is_reversed in enumerate(self.reversed):
            own = [state[side] for state in states]
            early = _matrix(panels[side], cell.units * (cell.gates - cell.resets_first))
            late = None if late_panels is None else _matrix(late_panels[side], cell.units)
            further = [] if extras is None else list(extras[side])
            for time in reversed(times) if is_reversed else times:
                x, r = np.hsplit(projected[side, time], cell.gates), _products(own[0], early)
                if late is not None:
                    r += _products(cell.reset(math, x, r, own), late)
                fresh = cell.next_states(math, x, r, own, further)
                y[side, time] = np.where(time < ends, fresh[0], 0)
                for state, value in zip(own, fresh, strict=True):
                    np.copyto(state, value, where=time < ends)
            # As in onnxruntime, a sequence of no length ends with states of zero.
            for state in own if times else ():
                np.copyto(state, 0, where=ends < 1)


def _matrix(panels: Array, columns: int) -> Array:
    """Join panels into a matrix: float64 if its sums are long, as BLAS has few accumulators."""
    matrix = np.hstack(list(panels))[:, :columns]
    return matrix.astype(np.float64) if len(matrix) > RUN else matrix


def _products(state: Array, matrix: Array) -> list[Array]:
    """state @ matrix, split by gate. Each row goes alone, so batching cannot change its result."""
    product = (state[:, None] @ matrix)[:, 0].astype(state.dtype)
    return np.hsplit(product, matrix.shape[1] // len(matrix))


class Arranged(NamedTuple):
    """A layer's weights, laid out for its input product and its recurrence."""

    weights: Array  # [direction x gate x unit, input]
    bias: Array
    panels: Array  # [direction, panel, unit of the state, column]
    late_panels: Array | None  # for the product that follows a GRU's reset
    extras: Array | None  # [direction, vector, unit]: see `Cell.next_states`


def arranged(cell: Cell, w: Array, r: Array, b: Array | None, peepholes: Array | None) -> Arranged:
    directions, units = len(w), cell.units
    biases = np.zeros((directions, 2 * cell.gates * units), w.dtype) if b is None else b
    bias, recurrent_bias = np.hsplit(biases, 2)
    total, extras = bias + recurrent_bias, peepholes
    if not (cell.is_lstm or cell.resets_first):  # The reset gate scales this bias too.
        total[:, -units:], extras = bias[:, -units:], recurrent_bias[:, -units:]
    early, late = np.split(r, [units * (cell.gates - cell.resets_first)], axis=1)
    return Arranged(
        w.reshape(-1, w.shape[-1]),
        total.ravel(),
        _panels(early),
        _panels(late) if cell.resets_first else None,
        None if extras is None else np.ascontiguousarray(extras).reshape(directions, -1, units),
    )


def _panels(weights: Array) -> Array:
    directions, columns, depth = weights.shape
    if spare := -columns % PANEL_COLUMNS:
        weights = np.pad(weights, [(0, 0), (0, spare), (0, 0)])
    return weights.reshape(directions, -1, PANEL_COLUMNS, depth).swapaxes(2, 3)


def recurrence_of(
    op_type: str,
    units: int,
    direction: str = "forward",
    activations: Sequence[str] = (),
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
    **_: Any,
) -> Recurrence:
    if direction not in _REVERSED:
        raise Unsupported(f"there is no direction {direction!r}")
    usual = _ACTIVATIONS[op_type] * len(_REVERSED[direction])
    if activations and [name.lower() for name in activations] != usual:
        raise Unsupported(f"convopt's {op_type} has only the default activations")
    if input_forget:
        raise Unsupported("convopt's LSTM does not couple its input and forget gates")
    is_lstm = op_type == "LSTM"
    cell = Cell(is_lstm, units, clip, not (is_lstm or linear_before_reset))
    return Recurrence(cell, _REVERSED[direction])


def _recurrence_rule(
    x: Array,
    lengths: Array | None,
    initial_h: Array | None,
    initial_c: Array | None,
    *_: Array | None,
    routine: Recurrence,
    layout: int,
    outputs: int,
) -> list[Array]:
    directions, units = len(routine.reversed), routine.cell.units
    first, second, _ = x.shape
    batch = first if layout else second
    state = (batch, directions, units) if layout else (directions, batch, units)
    _expect(lengths, "sequence_lens", (batch,), np.int32)
    _expect(initial_h, "initial_h", state, x.dtype)
    _expect(initial_c, "initial_c", state, x.dtype)
    y = (first, second, directions, units) if layout else (first, *state)
    return [phantom(shape, x.dtype) for shape in (y, state, state)[:outputs]]


def _expect(array: Array | None, name: str, shape: tuple[int, ...], dtype: Any) -> None:
    if array is not None and (array.shape, array.dtype) != (shape, dtype):
        raise ValueError(
            f"{name} must be {np.dtype(dtype)} {list(shape)}, not {array.dtype} {list(array.shape)}"
        )


@composite(RECURRENCE, _recurrence_rule, outputs=None)
def recur(
    loops: ArrayLoops,
    outputs: list[Array],
    projected: Array,
    lengths: Array | None,
    initial_h: Array | None,
    initial_c: Array | None,
    *weights: Array | None,
    routine: Recurrence,
    layout: int,
) -> None:
    def by_direction(state: Array) -> Array:
        return state.swapaxes(0, 1) if layout else state

    (y, *states), cell = outputs, routine.cell
    y, states = y.transpose((2, 1, 0, 3) if layout else (1, 0, 2, 3)), [*map(by_direction, states)]
    directions, _, batch, units = y.shape
    while len(states) < 1 + cell.is_lstm:
        states.append(row_major(loops, (directions, batch, units), y.dtype))
    for state, initial in zip(states, (initial_h, initial_c), strict=False):
        loops.copy(state, 0.0 if initial is None else by_direction(initial))
    gates = projected.reshape(*projected.shape[:2], directions, cell.gates * units)
    gates = gates.transpose((2, 1, 0, 3) if layout else (2, 0, 1, 3))
    loops.run(routine, y, states, gates, lengths, *weights)


def split_layer(operation: Operation, inputs: Sequence[Array | None]) -> tuple[Operation, Arranged]:
    """The RECURRENCE that follows an LSTM's or a GRU's first product, and the weights of both."""
    _, w, r, b, *_, peepholes = _all_eight(inputs)
    routine = recurrence_of(operation.op_type, r.shape[-1], **operation.attributes)
    attributes = {"routine": routine, "layout": operation.attributes.get("layout", 0)}
    recurrence = Operation(RECURRENCE, 1, attributes, operation.outputs)
    return recurrence, arranged(routine.cell, w, r, b, peepholes)


def _all_eight(inputs: Sequence[Array | None]) -> list[Any]:
    return [*inputs, *[None] * (8 - len(inputs))]


def _layer_rule(
    op_type: str, *inputs: Array | None, outputs: int, layout: int = 0, **attributes: Any
) -> list[Array]:
    x, w, r, b, lengths, initial_h, initial_c, peepholes = _all_eight(inputs)
    if x.ndim != 3:
        raise ValueError(f"its input must have three axes, not the shape {list(x.shape)}")
    units = attributes.get("hidden_size", r.shape[-1])
    routine = recurrence_of(op_type, units, **attributes)
    directions, columns = len(routine.reversed), routine.cell.gates * units
    _expect(w, "W", (directions, columns, x.shape[-1]), x.dtype)
    _expect(r, "R", (directions, columns, units), x.dtype)
    _expect(b, "B", (directions, 2 * columns), x.dtype)
    _expect(peepholes, "P", (directions, 3 * units), x.dtype)
    if x.dtype == np.float16 or not w.size:
        raise Unsupported(f"convopt's {op_type} takes no float16, and no empty weights")
    return _recurrence_rule(
        x, lengths, initial_h, initial_c, routine=routine, layout=layout, outputs=outputs
    )


def _layer(
    op_type: str, loops: ArrayLoops, outputs: list[Array], *inputs: Array | None, **attributes: Any
) -> None:
    """Run the whole layer. This serves constant folding, and layers in float64."""
    x, _, _, _, lengths, initial_h, initial_c, _ = _all_eight(inputs)
    recurrence, (weights, bias, *others) = split_layer(Operation(op_type, 1, attributes), inputs)
    projected = row_major(loops, (*x.shape[:2], len(weights)), x.dtype)
    loops.run(MatrixProduct(), projected, x, weights.T)
    loops.map(projected, add, projected, bias)
    recur(
        loops, outputs, projected, lengths, initial_h, initial_c, *others, **recurrence.attributes
    )


for _op_type, _own in (("LSTM", "input_forget"), ("GRU", "linear_before_reset")):
    composite(
        _op_type,
        partial(_layer_rule, _op_type),
        since=7,
        constants=(1, 2, 3, 7),
        attributes=(*_ATTRIBUTES, "hidden_size", "layout", _own),
        outputs=None,
    )(partial(_layer, _op_type))

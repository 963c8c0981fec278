"""What the compiler decided about each node, and how that is kept in an ONNX file."""

import json
import math
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import onnx_ir as ir

from convopt.errors import ModelError
from convopt.targets import Target
from convopt.targets.files import as_table, from_table

FORMAT_VERSION = 4
_READABLE_VERSIONS = ("1", "2", "3", "4")  # each only adds to the one before
PREFIX = "convopt."
CONVOPT, ONNXRUNTIME = "convopt", "onnxruntime"
FORCED = "forced by the algorithm option"  # files remember overrides by this very text


@dataclass(frozen=True)
class Verdict:
    """One algorithm's cost for a layer, or why it was ruled out."""

    algorithm: str
    cost: float | None = None
    ruled_out: str | None = None
    breakdown: dict[str, float] = field(default_factory=dict)  # the parts of the cost
    scratch_bytes: int = 0


@dataclass
class Decision:
    """A node's. One that is fused into another's layer only names that layer."""

    prologue_of: str | None = None
    epilogue_of: str | None = None
    folded: list[str] = field(default_factory=list)  # op types that vanished into the weights
    step: int | None = None
    engine: str | None = None
    layout: str | None = None
    algorithm: str | None = None
    variant: str | None = None
    error: float | None = None  # of a lossy layer: measured at the outputs, all else being exact
    reason: str | None = None
    notes: list[str] = field(default_factory=list)  # folds and fusions refused, with the cause
    candidates: list[Verdict] = field(default_factory=list)
    strip_bytes: int | None = None  # on a chain's last layer: the most that its strips may take
    scratch_bytes: int | None = None  # of its step, for one thread
    # Estimates
    seconds: float | None = None
    energy: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Budget:
    """Errors are the largest difference from float32 in an output, over its largest value."""

    max_error: float
    measured_error: float  # the worst, on all the calibration inputs
    inputs: int
    held_back: int  # of those, the ones that chose no variant
    saving: float  # an estimate, as a share of the exact model's cost
    curve: list[tuple[float, float]]  # predicted errors, each with the saving that it would buy


@dataclass(frozen=True)
class Provenance:
    """The model's: what its decisions were made for."""

    target: str
    machine: Target  # that target's figures
    threads: int
    cost_model: str
    source_nodes: int
    input_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    stated_inputs: list[str] = field(default_factory=list)  # whose shapes are no guess
    strict: bool = False
    budget: Budget | None = None
    samples: dict[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)  # see `probe`
    # How its interface differs from the source's
    frozen_inputs: int = 0  # weights that could be overridden, and now cannot
    fixed_inputs: dict[str, Any] = field(default_factory=dict)
    nhwc: list[str] = field(default_factory=list)  # inputs and outputs


def decision_of(node: ir.Node) -> Decision:
    decision: Decision = node.meta.get(PREFIX) or node.meta.setdefault(PREFIX, Decision())
    return decision


def forced_in(nodes: Iterable[ir.Node]) -> dict[str, str]:
    """The layers whose algorithms were forced."""
    decisions = ((node.name or "", decision_of(node)) for node in nodes)
    return {
        name: own.algorithm for name, own in decisions if own.reason == FORCED and own.algorithm
    }


def forget_decisions(nodes: Iterable[ir.Node]) -> None:
    """Folds stay, since they are in the weights."""
    for node in nodes:
        node.meta[PREFIX] = Decision(folded=decision_of(node).folded)


def write_annotations(model: ir.Model, provenance: Provenance) -> None:
    model.metadata_props[PREFIX + "format"] = str(FORMAT_VERSION)
    _write(model.metadata_props, provenance)
    for node in model.graph:
        store_decision(node)


def store_decision(node: ir.Node) -> None:
    _write(node.metadata_props, decision_of(node))


def read_annotations(model: ir.Model) -> Provenance | None:
    """Attach a compiled file's decisions to its nodes. None for a plain model."""
    version = model.metadata_props.get(PREFIX + "format")
    if version is None:
        return None
    if version not in _READABLE_VERSIONS:
        cause = "a newer convopt wrote it" if version.isdigit() else "they are damaged"
        raise ModelError(f"its annotations have format {version!r}, not {FORMAT_VERSION}: {cause}")
    for node in model.graph:
        node.meta[PREFIX] = _read(node.metadata_props, Decision, f"node {node.name!r}")
    provenance: Provenance = _read(model.metadata_props, Provenance, "the model")
    return provenance


def was_edited(graph: ir.Graph) -> bool:
    """Whether another tool, such as a quantiser, has added nodes since it was compiled."""
    return not all(any(key.startswith(PREFIX) for key in node.metadata_props) for node in graph)


def damaged(where: str, problem: str) -> ModelError:
    return ModelError(f"its annotations are damaged at {where}: {problem}")


def _write(properties: MutableMapping[str, str], record: Any) -> None:
    for key, value in vars(record).items():
        if value in (None, [], {}):
            properties.pop(PREFIX + key, None)
        else:
            properties[PREFIX + key] = (
                value if isinstance(value, str) else json.dumps(value, default=_as_json)
            )


def _as_json(record: Target | Verdict | Budget) -> dict[str, Any]:
    if isinstance(record, Target):
        return as_table(record)
    return {key: value for key, value in vars(record).items() if value not in (None, {})}


def _read(properties: MutableMapping[str, str], kind: Any, where: str) -> Any:
    values = {}
    for key in (entry.name for entry in fields(kind)):
        if (text := properties.get(PREFIX + key)) is not None:
            try:
                values[key] = _PARSERS[key](json.loads(text)) if key in _PARSERS else text
            except (AttributeError, OverflowError, RecursionError, TypeError, ValueError) as error:
                raise damaged(where, f"{PREFIX}{key} cannot be {text[:40]!r}") from error
    try:
        return kind(**values)
    except TypeError as error:
        raise damaged(where, f"a {PREFIX}* key is missing") from error


def _checked(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(value)
    return value


def _count(value: Any) -> int:
    if not 0 <= _checked(value, int) < 1 << 48:
        raise ValueError(value)
    return int(value)


def _number(value: Any) -> float:
    if not math.isfinite(_checked(value, int, float)):
        raise ValueError(value)
    return float(value)


def _texts(value: Any) -> list[str]:
    return [_checked(text, str) for text in _checked(value, list)]


def _figures(value: Any) -> dict[str, float]:
    return {key: _number(number) for key, number in value.items()}


def _verdict(
    algorithm: Any,
    cost: Any = None,
    ruled_out: Any = None,
    breakdown: Any = None,
    scratch_bytes: Any = 0,
) -> Verdict:
    if cost is None:
        return Verdict(_checked(algorithm, str), None, _checked(ruled_out, str))
    return Verdict(
        _checked(algorithm, str),
        _number(cost),
        None,
        _figures(breakdown or {}),
        _count(scratch_bytes),
    )


def _budget(inputs: Any, held_back: Any, curve: Any, **figures: Any) -> Budget:
    if figures.get("max_error", 0) < 0:
        raise ValueError(figures)
    points = [(_number(error), _number(saving)) for error, saving in curve]
    return Budget(
        inputs=_count(inputs), held_back=_count(held_back), curve=points, **_figures(figures)
    )


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "folded": _texts,
    "notes": _texts,
    "step": _count,
    "strip_bytes": _count,
    "scratch_bytes": _count,
    "energy": _figures,
    "machine": from_table,
    "seconds": _number,
    "error": _number,
    "budget": lambda table: _budget(**table),
    "candidates": lambda entries: [_verdict(**entry) for entry in entries],
    "threads": _count,
    "strict": lambda value: _checked(value, bool),
    "frozen_inputs": _count,
    "fixed_inputs": lambda values: _checked(values, dict),
    "nhwc": _texts,
    "stated_inputs": _texts,
    "samples": lambda samples: {
        name: (np.dtype(_checked(dtype, str)).name, tuple(map(_count, shape)))
        for name, (dtype, shape) in samples.items()
    },
    "source_nodes": _count,
    "input_shapes": lambda shapes: {
        name: tuple(map(_count, shape)) for name, shape in shapes.items()
    },
}

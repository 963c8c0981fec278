"""What the compiler decided about each node, and for the model as a whole.

The types of the fields are also the schema that a compiled file is checked against.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any, Literal

import onnx_ir as ir
from msgspec import Meta

from convopt.errors import ModelError
from convopt.targets import Target

PREFIX = "convopt."
CONVOPT, ONNXRUNTIME = "convopt", "onnxruntime"

Count = Annotated[int, Meta(ge=0, lt=1 << 48)]
Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Share = Annotated[float, Meta(ge=0, le=1)]
ElementType = Literal[
    "bool", "float16", "float32", "float64",
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip


class Cause(StrEnum):
    """Why onnxruntime runs a node."""

    NO_OPERATOR = "no_operator"
    UNSUPPORTED = "unsupported"  # convopt has the operator, but not this case of it
    UNKNOWN_SHAPE = "unknown_shape"  # of an input
    SLOWER = "slower"  # convopt could run it, but would take longer by its estimate


@dataclass(frozen=True)
class Handover:
    cause: Cause
    detail: str

    def __str__(self) -> str:
        return self.detail


@dataclass(frozen=True)
class Verdict:
    """One algorithm's cost for a layer, or why it was ruled out."""

    algorithm: str
    cost: Finite | None = None
    ruled_out: str | None = None
    breakdown: dict[str, Finite] = field(default_factory=dict)  # the parts of the cost
    scratch_bytes: Count = 0
    variant: str | None = None  # of the algorithm, that the cost is for

    def __post_init__(self) -> None:
        if (self.cost is None) == (self.ruled_out is None):
            raise ValueError("a candidate has either a cost or a reason to be ruled out")


@dataclass
class Decision:
    """The decisions for one node. A node that is fused into a layer records only that layer."""

    prologue_of: str | None = None
    epilogue_of: str | None = None
    folded: list[str] = field(default_factory=list)  # op types that vanished into the weights
    folded_nodes: list[str] = field(default_factory=list)  # their names
    step: Count | None = None
    engine: str | None = None
    handover: Handover | None = None  # if its engine is onnxruntime
    layout: str | None = None
    algorithm: str | None = None
    variant: str | None = None
    forced: bool = False  # the user chose its algorithm, which stays when it is recompiled
    error: Finite | None = None  # of a lossy layer: measured at the outputs, all else being exact
    reason: str | None = None  # for people to read; nothing depends on its words
    notes: list[str] = field(default_factory=list)  # folds and fusions refused, with the cause
    candidates: list[Verdict] = field(default_factory=list)
    strip_bytes: Count | None = None  # on a chain's last layer: the most that its strips may take
    scratch_bytes: Count | None = None  # of its step, for one thread
    # Estimates
    density: Share | None = None  # the share of its input values that are not zero
    seconds: Finite | None = None
    energy: dict[str, Finite] = field(default_factory=dict)

    @property
    def is_partial_sum(self) -> bool:
        """Whether it sums only some of the channels that the source's layer read from a Concat."""
        return "Concat" in self.folded


@dataclass(frozen=True)
class Budget:
    """An error budget, and the errors that were measured and predicted for it.

    An error is the largest difference from float32 in a part of an output, divided by that
    part's scale.
    """

    max_error: Annotated[float, Meta(ge=0, le=sys.float_info.max)]
    measured_error: Finite  # the worst, on all the calibration inputs
    inputs: Count
    held_back: Count  # how many of those were held out from choosing variants
    saving: Finite  # an estimate, as a share of the exact model's cost
    curve: list[tuple[Finite, Finite]]  # predicted errors, each with the saving that it would buy
    sources: Count = 0  # independent sources (such as photographs) of the held-out inputs
    # With no lossy layer, there is nothing to predict, and the next two are None.
    bound: Finite | None = None  # the error that 99.9% of unseen sources are predicted to keep to
    confidence: Share | None = None  # the predicted share that keep to `max_error`
    wants_more_inputs: bool = False  # More would narrow the margin enough to admit more layers.


@dataclass(frozen=True)
class CameraInput:
    """An input that takes uint8 NHWC, which the model reads as (x / 255 - mean) / std."""

    name: str
    mean: tuple[Finite, ...]  # in the model's order of channels, or one for all
    std: tuple[Annotated[float, Meta(gt=0, le=sys.float_info.max)], ...]
    bgr: bool  # The frames have their first and third channels the other way round.


@dataclass(frozen=True)
class Provenance:
    """The target, options and input shapes for which a model was compiled."""

    target: str
    machine: Target  # the description of that target
    threads: Count
    cost_model: str
    source_nodes: Count
    input_shapes: dict[str, tuple[Count, ...]] = field(default_factory=dict)
    stated_inputs: list[str] = field(default_factory=list)  # whose shapes are no guess
    strict: bool = False
    budget: Budget | None = None
    # The type and shape, in a trial run, of each tensor whose size depends on the data
    samples: dict[str, tuple[ElementType, tuple[Count, ...]]] = field(default_factory=dict)
    has_real_sample: bool = False  # If not, that run was on a guessed input.
    # How its interface differs from the source's
    frozen_inputs: Count = 0  # weights that could be overridden, and now cannot
    fixed_inputs: dict[str, Any] = field(default_factory=dict)
    nhwc: list[str] = field(default_factory=list)  # inputs and outputs
    camera: CameraInput | None = None
    is_widened: bool = False  # Nodes that were float16 compute in float32.


def decision_of(node: ir.Node) -> Decision:
    decision: Decision = node.meta.data.get(PREFIX) or node.meta.data.setdefault(PREFIX, Decision())
    return decision


def forced_in(nodes: Iterable[ir.Node]) -> dict[str, str]:
    """The layers whose algorithms were forced."""
    decisions = ((node.name or "", decision_of(node)) for node in nodes)
    return {name: own.algorithm for name, own in decisions if own.forced and own.algorithm}


def forget_decisions(nodes: Iterable[ir.Node]) -> None:
    """Reset the nodes' decisions. The record of folds stays, since they changed the weights."""
    for node in nodes:
        earlier = decision_of(node)
        node.meta[PREFIX] = Decision(folded=earlier.folded, folded_nodes=earlier.folded_nodes)


def damaged(where: str, problem: str) -> ModelError:
    return ModelError(f"its annotations are damaged at {where}: {problem}")

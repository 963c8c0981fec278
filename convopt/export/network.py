"""A model at fixed shapes, as all that its exported code has to do."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from convopt.errors import OptionError
from convopt.executors.native.entries import Entries, PackedSchedule
from convopt.executors.native.step_code import CONSTANTS_SLOT, FIRST_REGION_SLOT, Reference
from convopt.export.weights_file import WeightsFile
from convopt.graph.decisions import Provenance
from convopt.graph.nodes import name_of
from convopt.graph.shapes import evaluate_graph, is_static
from convopt.lowering.schedules import lower
from convopt.operators import Fact, Shape
from convopt.program.plan import Plan, make_plan
from convopt.program.schedule import Call, Schedule, Tensor
from convopt.program.tiling import TiledChain
from convopt.targets import Target


class Port(NamedTuple):
    """An input or an output."""

    name: str
    shape: Shape
    dtype: np.dtype[np.generic]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Run:
    """The network for one number of threads."""

    threads: int
    entries: Entries
    results: list[int]  # for each array that the steps write, the output that it is
    copies: dict[int, Reference]  # outputs that are an input, a constant or another output


@dataclass(frozen=True)
class Network:
    target: Target
    schedule: Schedule
    inputs: list[Port]
    outputs: list[Port]
    alone: Run
    team: Run
    weights: bytearray
    fingerprint: int
    max_error: float | None

    @property
    def workspace_bytes(self) -> int:
        """Never zero, since an allocator may answer that with a null pointer."""
        return int(max(64, *(run.entries.workspace_bytes for run in (self.alone, self.team))))


def network_of(graph: ir.Graph, provenance: Provenance) -> Network:
    target = provenance.machine
    _check_exportable(graph, provenance)
    # What was handed to onnxruntime only because that is quicker can still be exported.
    evaluation = evaluate_graph(graph, provenance.input_shapes)
    _refuse(
        "onnxruntime",
        (f"{node.name!r} ({node.op_type}: {why})" for node, why in evaluation.foreign.items()),
    )
    for name in evaluation.assumed:
        raise OptionError(
            f"cannot be exported: an If depends on {name!r}, which only a run can tell. "
            "If an input decides it, give that a value with --fix-input"
        )
    inputs, outputs = (list(map(name_of, values)) for values in (graph.inputs, graph.outputs))
    schedule = lower(list(graph), evaluation, inputs, outputs)
    for name in schedule.trims:
        raise OptionError(f"cannot be exported: the length of {name!r} depends on the data")
    weights, facts = WeightsFile(), [evaluation.facts[name] for name in inputs]
    packed = PackedSchedule(schedule, target, weights)

    def run_on(threads: int) -> Run:
        plan = make_plan(schedule, facts, target, threads, in_rounds=True)
        entries = Entries(packed, plan, threads, weights)
        _refuse("NumPy", (_describe(entry.step) for entry in entries.all if not entry.code))
        return Run(threads, entries, *_outputs(plan, outputs, len(inputs), weights))

    alone, team = run_on(1), run_on(provenance.threads)
    data, fingerprint = weights.sealed()
    return Network(
        target=target,
        schedule=schedule,
        inputs=_ports(inputs, evaluation.facts),
        outputs=_ports(outputs, evaluation.facts),
        alone=alone,
        team=team,
        weights=data,
        fingerprint=fingerprint,
        max_error=provenance.budget.max_error if provenance.budget else None,
    )


def _describe(step: TiledChain | Call) -> str:
    if isinstance(step, Call):
        return f"{step.layer!r} ({step.operation.op_type})"
    stage = next(stage for stage in step.chain.stages if not stage.kernel.has_native_form)
    return f"{stage.layer!r} ({stage.kernel.name})"


def _check_exportable(graph: ir.Graph, provenance: Provenance) -> None:
    if provenance.machine.architecture == "accelerator":
        raise OptionError(
            f"cannot be exported for {provenance.target}, which is only estimated: "
            "give a CPU with --target"
        )
    for value in graph.inputs:
        if not isinstance(value.type, ir.TensorType):
            raise OptionError(f"cannot be exported: its input {value.name!r} is no tensor")
        if not is_static(value) and value.name not in provenance.stated_inputs:
            raise OptionError(
                f"cannot be exported: its input {value.name!r} has no fixed shape. "
                "Give one with --input-shape"
            )


def _refuse(engine: str, layers: Iterable[str]) -> None:
    if named := list(layers):
        more = f", and {len(named) - 8} more" if len(named) > 8 else ""
        raise OptionError(f"cannot be exported: it needs {engine} for {', '.join(named[:8])}{more}")


def _outputs(
    plan: Plan, names: list[str], inputs: int, weights: WeightsFile
) -> tuple[list[int], dict[int, Reference]]:
    results, copies = {}, {}
    for index, name in enumerate(names):
        if (value := plan.facts[name].value) is not None:
            copies[index] = Reference(CONSTANTS_SLOT, weights.offset(np.ascontiguousarray(value)))
            continue
        region, offset, *_ = plan.places[Tensor(name)]
        if region > inputs and region not in results:
            results[region] = index
        else:
            copies[index] = Reference(FIRST_REGION_SLOT + region, offset)
    return [results[region] for region in sorted(results)], copies


def _ports(names: list[str], facts: dict[str, Fact]) -> list[Port]:
    for name in names:
        if facts[name].dtype.kind not in "biuf" or facts[name].dtype == np.float16:
            raise OptionError(
                f"cannot be exported: C has no type for {name!r}, a {facts[name].dtype}"
            )
    return [Port(name, facts[name].shape, facts[name].dtype) for name in names]

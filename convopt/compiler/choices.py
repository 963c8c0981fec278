"""The ways to run the model's layers, one step at a time, each with its price."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from convopt.algorithms import Algorithm
from convopt.algorithms.catalogue import ALGORITHMS, KINDS, LISTED, plainest
from convopt.compiler.context import Context
from convopt.compiler.options import AUTO
from convopt.compiler.pricing import FORBIDDEN, Member, Pricing
from convopt.compiler.records import matches
from convopt.compiler.safety import Safety
from convopt.errors import OptionError
from convopt.graph.decisions import Verdict
from convopt.lowering.stages import algorithm_refusal, link_refusal
from convopt.program.schedule import Stage
from convopt.targets import Target

_ONLY_IF_ADMITTED = (
    "used only when forced or within --max-error: it can exceed the default tolerance"
)
_LONGEST_CHAIN = 3
# A chain's strip buffers get the L2 size divided by one of these. The first wins a tie.
_STRIP_SHARES = (4, 8, 2)


class Choice:
    """One step: consecutive layers, each with its algorithm."""

    def __init__(self, members: tuple[Member, ...], pricing: Pricing) -> None:
        self.members, self.quote = members, pricing.quote(members)


def forced_algorithms(members: Sequence[Member], context: Context) -> dict[str, str]:
    """The algorithm that the user forces on each layer.

    A later pattern overrides an earlier one, and each must take effect on some layer.
    """
    forced = {
        group.name: earlier
        for group, stage in members
        if (earlier := context.forced.get(group.name, "")) in ALGORITHMS
        and not refusal_on_target(stage, earlier, context.target)
    }
    for pattern, algorithm in context.options.forced.items():
        if algorithm == AUTO:
            if pattern != "*" and not any(matches(group.name, pattern) for group, _ in members):
                raise OptionError(f"{AUTO} applies to no layer: none matches {pattern!r}")
            forced = {name: own for name, own in forced.items() if not matches(name, pattern)}
            continue
        refusals = {
            group.name: refusal_on_target(stage, algorithm, context.target)
            for group, stage in members
            if isinstance(stage.kernel, Algorithm) and matches(group.name, pattern)
        }
        if not refusals:
            raise OptionError(
                f"{algorithm} applies to no layer: no convolution matches {pattern!r}"
            )
        if all(refusals.values()):
            examples: dict[str | None, str] = {}
            for name, refusal in refusals.items():
                examples.setdefault(refusal, name)
            reasons = "; ".join(f"on {name!r}, {refusal}" for refusal, name in examples.items())
            matching = "" if pattern == "*" else f" that matches {pattern!r}"
            raise OptionError(f"{algorithm} applies to no layer{matching}: {reasons}")
        forced |= {name: algorithm for name, refusal in refusals.items() if not refusal}
    return forced


def choices_alone(member: Member, forced: str | None, context: Context) -> list[Choice]:
    """The choices for running a layer unchained. Each algorithm's verdict goes in its decision."""
    group, stage = member
    if not isinstance(stage.kernel, Algorithm):
        return [Choice((member,), context.pricing)]
    bans, admitted = context.bans.get(group.name, {}), context.admitted.get(group.name)
    forced = admitted.algorithm if admitted else forced
    convolution, safety = stage.kernel.convolution, Safety(stage)
    is_ruled_out = forced in bans
    while forced is not None and is_ruled_out:
        safer = ALGORITHMS[forced].algorithm.safer
        forced = plainest(convolution).name if safer == "direct" else safer
        is_ruled_out = forced in bans or bool(
            forced and safety.refusal(ALGORITHMS[forced](convolution))
        )

    choices, group.decision.candidates = {}, []
    for name, kernel in _kernels_for(stage, context).items():
        choice, why_not = None, kernel if isinstance(kernel, str) else bans.get(name)
        if isinstance(kernel, Algorithm) and not why_not:
            if name != forced:
                why_not = _ONLY_IF_ADMITTED if kernel.is_lossy else safety.refusal(kernel)
            elif admitted and name == admitted.algorithm:
                kernel = KINDS[name, admitted.variant](convolution)
            if not why_not:
                choice = Choice(((group, replace(stage, kernel=kernel)),), context.pricing)
        if choice is not None and not forced:
            choice = _cheapest_variant(choice, safety, context)
        verdict = Verdict(name, ruled_out=why_not) if choice is None else choice.quote.verdict
        group.decision.candidates.append(verdict)
        if choice is not None and (name == forced if forced else verdict.cost is not None):
            choices[name] = choice
    if not choices:
        reasons = {verdict.ruled_out for verdict in group.decision.candidates}
        culprit = (
            f"cost model {context.cost_model.name!r} forbids"
            if FORBIDDEN in reasons
            else f"target {context.target.name!r} rules out"
        )
        raise OptionError(f"{culprit} every algorithm for layer {group.name!r}")
    return list(choices.values())


def chains_from(alone: Sequence[list[Choice]], context: Context) -> Iterator[Choice]:
    """The chains that start at the first of some layers that were proposed for chaining.

    `alone` holds each layer's unchained choices.
    """
    shortlists = [_shortlist(choices, context) for choices in alone[:_LONGEST_CHAIN]]
    for length in range(2, len(shortlists) + 1):
        for *front, (group, last) in product(*shortlists[:length]):
            if any(
                link_refusal(*writer, *reader)
                for writer, reader in zip(front, [*front[1:], (group, last)], strict=True)
            ):
                continue
            scratch_sizes = set()
            for share in _STRIP_SHARES:
                stage = replace(last, strip_bytes=context.target.l2_bytes // share)
                choice = Choice((*front, (group, stage)), context.pricing)
                if choice.quote.fits and choice.quote.scratch_bytes not in scratch_sizes:
                    scratch_sizes.add(choice.quote.scratch_bytes)
                    pairs = zip(choice.quote.costs, alone, strict=False)
                    # An infinite cost is accepted only for a layer that has one even when
                    # unchained, which means that its algorithm was forced.
                    if all(
                        cost < math.inf or own[0].quote.costs[0] == math.inf for cost, own in pairs
                    ):
                        yield choice


def _cheapest_variant(plain: Choice, safety: Safety, context: Context) -> Choice:
    """The cheapest safe exact variant of `plain`, or `plain` itself.

    Variants differ only in speed, so they are tried only if the cost model estimates time.
    """
    if not (
        getattr(context.cost_model, "is_time", False) or hasattr(context.cost_model, "estimate")
    ):
        return plain
    ((group, stage),) = plain.members
    assert isinstance(stage.kernel, Algorithm) and stage.parameters
    convolution, bans = stage.kernel.convolution, context.bans.get(group.name, {})
    offers = [
        (Choice(((group, replace(stage, kernel=kernel)),), context.pricing), kernel)
        for kernel in _exact_variants(stage.kernel, context)
        if kernel.variant not in bans
        # If the layer was split at a Concat, its result is a partial sum. Only for plain summation
        # do the error bounds of the parts add up to the whole layer's bound.
        if kernel.product.sums_plainly or not group.decision.is_partial_sum
    ]
    for choice, kernel in sorted(offers, key=lambda offer: offer[0].quote.costs[0]):
        if choice.quote.fits and choice.quote.costs[0] < plain.quote.costs[0]:
            refusal = safety.refusal(kernel) or kernel.product.drawback(
                convolution, stage.parameters.weights
            )
            if not refusal:
                return choice
            group.decision.notes.append(f"{kernel.name} is not {kernel.variant}: {refusal}")
    return plain


def _exact_variants(plain: Algorithm, context: Context) -> list[Algorithm]:
    """The variants of a kernel that suit its layer and the target. Equal layers share these."""
    memo, key = context.evaluation.memo, (plain.convolution, plain.name)
    if key not in memo:
        memo[key] = [
            kind(plain.convolution)
            for kind in LISTED
            if kind.name == plain.name and kind.variant and not kind.is_lossy
            if kind.product.suits(context.target) and not kind.refusal(plain.convolution)
        ]
    variants: list[Algorithm] = memo[key]
    return variants


def _kernels_for(stage: Stage, context: Context) -> dict[str, Algorithm | str]:
    """Each algorithm's kernel for the layer, or why there is none. Equal layers share these."""
    assert isinstance(stage.kernel, Algorithm)
    convolution, memo = stage.kernel.convolution, context.evaluation.memo
    kernels: dict[str, Algorithm | str] = memo.setdefault((convolution, stage.layout), {})
    if not kernels:
        for name, kind in ALGORITHMS.items():
            kernels[name] = refusal_on_target(stage, name, context.target) or kind(convolution)
    return kernels


def refusal_on_target(stage: Stage, name: str, target: Target) -> str | None:
    if refusal := algorithm_refusal(stage, name):
        return refusal
    allowed = target.algorithms
    return f"{target.name} cannot run it" if allowed and name not in allowed else None


def _shortlist(choices: list[Choice], context: Context) -> list[Member]:
    """A layer's best choices by cost, energy and scratch. Chaining all would take too long."""
    best = [min(choices, key=lambda choice: choice.quote.costs[0])]
    if context.options.power_budget is not None:
        best.append(min(choices, key=lambda choice: choice.quote.estimates[0].joules or 0))
    if context.target.scratch_limit is not None:
        best.append(min(choices, key=lambda choice: choice.quote.scratch_bytes))
    return [choice.members[0] for choice in dict.fromkeys(best)]

"""Which algorithms are accurate enough for a layer, and replacing others in older files."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from convopt.algorithms import Algorithm
from convopt.algorithms.catalogue import plainest
from convopt.algorithms.designed import design_of
from convopt.algorithms.sparse import Sparse
from convopt.algorithms.tiled import Tiled
from convopt.graph.annotations import store_decision
from convopt.graph.groups import Group
from convopt.program.schedule import Stage

# Files of formats 3 and 4 may name these variants, for which no error bound is known.
_RETIRED_VARIANTS = {(name, "paired") for name in ("winograd_f2", "winograd_f4", "decomposed")}


@dataclass
class Safety:
    """Checks algorithms for one layer. Its weights are analysed at most once, and on demand."""

    stage: Stage

    def refusal(self, kernel: Algorithm) -> str | None:
        """Why `kernel` may not be chosen for the layer, though a user could force it."""
        if isinstance(kernel.product, Sparse):
            assert self.stage.parameters
            is_finite = np.isfinite(self.stage.parameters.weights).all()
            return None if is_finite else "zero times a weight that is not finite is NaN"
        if kernel.sums_plainly or kernel.encoding.is_integer:
            return None
        if kernel.convolution.has_gaps and not isinstance(kernel, Tiled):
            return "it would let a NaN into outputs of the ConvTranspose that do not depend on it"
        if kernel.is_lossy:  # The error budget decides whether it may be used.
            return None
        if isinstance(kernel, Tiled) and not kernel.check:
            return "its error on a depthwise layer cannot be checked pixel by pixel"
        return self._design and f"a designed filter is summed plainly: {self._design}"

    @cached_property
    def _design(self) -> str | None:
        assert isinstance(self.stage.kernel, Algorithm) and self.stage.parameters
        return design_of(self.stage.kernel.convolution, self.stage.parameters)


def drop_retired_variant(group: Group) -> None:
    decision = group.decision
    if (decision.algorithm, decision.variant) in _RETIRED_VARIANTS:
        _replace(group, decision.algorithm, "its error near a very large value has no bound")


def make_safe(group: Group, stage: Stage) -> None:
    """Replace an algorithm that an earlier release chose, and that this one would not."""
    if not isinstance(stage.kernel, Algorithm) or group.decision.forced:
        return
    if refusal := Safety(stage).refusal(stage.kernel):
        _replace(group, plainest(stage.kernel.convolution).name, refusal)


def _replace(group: Group, algorithm: str | None, refusal: str) -> None:
    decision = group.decision
    was = " ".join(filter(None, (decision.algorithm, decision.variant)))
    decision.algorithm, decision.variant, decision.error = algorithm, None, None
    decision.forced = False
    decision.reason = f"replaces the file's {was}, which can give wrong values"
    decision.notes.append(
        f"{was} was replaced by {algorithm} on loading: {refusal}. "
        "Its estimates and candidates are the file's until the model is compiled again"
    )
    store_decision(group.head)

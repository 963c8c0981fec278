"""Taking a batch through some steps a few images at a time, so that their maps stay in cache.

A kernel keeps to one image, which is the same share of a tensor's memory in any view of it. A map
that lives only within the steps is then held for one round's images, and used again by the next.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import gcd, prod
from typing import NamedTuple

from convopt.kernels.kernel import footprint
from convopt.operators import Fact
from convopt.program.layout import with_rank
from convopt.program.memory import Lifetime
from convopt.program.schedule import Call, Tensor
from convopt.program.tiling import TiledChain
from convopt.targets import Target


class Rounds(NamedTuple):
    steps: range
    batch: int
    images: int  # in each round but the last


def find_rounds(
    steps: Sequence[TiledChain | Call], facts: Mapping[str, Fact], target: Target, threads: int
) -> Iterator[Rounds]:
    for run in _runs(steps, facts, target):
        chains = [step for step in steps[run.start : run.stop] if isinstance(step, TiledChain)]
        batch = chains[0].tiling.images
        names = [tensor.name for step in chains for tensor in step.chain.outputs]
        largest = max(prod(facts[name].shape) * facts[name].dtype.itemsize for name in names)
        # The steps were tiled for threads that have so many images between them.
        images = gcd(threads, batch) * max(1, target.l2_bytes * batch // max(1, 2 * largest))
        if images < batch:
            yield Rounds(run, batch, images)


def fit_to_rounds(
    lifetimes: Mapping[Tensor, Lifetime], all_rounds: Sequence[Rounds]
) -> set[Tensor]:
    """Shrink the buffers that only rounds use, and return them. The rest outlast their rounds."""
    at_step = {step: rounds for rounds in all_rounds for step in rounds.steps}
    shrunk = set()
    for tensor, lifetime in lifetimes.items():
        born, ended = at_step.get(lifetime.first), at_step.get(lifetime.last)
        if born and born is ended:
            lifetime.size = lifetime.size // born.batch * born.images
            shrunk.add(tensor)
        else:
            lifetime.first = born.steps[0] if born else lifetime.first
            lifetime.last = ended.steps[-1] if ended else lifetime.last
    return shrunk


def _runs(
    steps: Sequence[TiledChain | Call], facts: Mapping[str, Fact], target: Target
) -> Iterator[range]:
    """Of steps on the same batch. Each round reads their weights again, so those must stay too."""
    start, batch, held = 0, 1, 0
    for index, step in enumerate([*steps, None]):
        own, weights = _demands(step, facts, target) if isinstance(step, TiledChain) else (1, 0)
        if own != batch or held + weights > target.l3_bytes // 4:
            if batch > 1 and index - start > 1:
                yield range(start, index)
            start, batch, held = index, own, 0
        held += weights


def _demands(step: TiledChain, facts: Mapping[str, Fact], target: Target) -> tuple[int, int]:
    """How many images a step could take apart, and the bytes of its weights."""
    stages, batch = step.chain.stages, step.tiling.images
    if batch < 2 or not step.chain.has_native_form:
        return 1, 0
    for stage in stages:
        for fact in (facts[operand.name] for operand in stage.operands):
            images = stage.view.map_shape(with_rank(fact.shape, stage.rank)).images
            if fact.value is None and images != batch:  # it may be made of all the images
                return 1, 0
    return batch, sum(footprint(stage.kernel, target).packed_bytes for stage in stages)

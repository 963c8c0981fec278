import random
from itertools import combinations

import pytest
from convopt_passes.minimum_cut import source_side


@pytest.mark.parametrize("seed", range(40))
def test_it_is_the_smallest_of_the_cheapest_cuts(seed):
    chance = random.Random(seed)
    edges = [(*chance.sample(range(8), 2), chance.randint(1, 4)) for _ in range(24)]
    sides = [{0, *more} for size in range(7) for more in combinations(range(1, 7), size)]

    def cost(side):
        return sum(capacity for start, end, capacity in edges if start in side and end not in side)

    assert source_side(edges, 0, 7) == min(sides, key=cost)

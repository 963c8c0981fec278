from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.graphs import Graph, check

from convopt.program.memory import ALIGNMENT, Lifetime, Stacking, assign_offsets


def assert_apart(lifetimes, offsets, total):
    ends = {key: offsets[key] + lifetime.size for key, lifetime in lifetimes.items()}
    assert all(offsets[key] % ALIGNMENT == 0 and ends[key] <= total for key in lifetimes)
    for a, b in combinations(lifetimes, 2):
        if lifetimes[a].first <= lifetimes[b].last and lifetimes[b].first <= lifetimes[a].last:
            assert ends[a] <= offsets[b] or ends[b] <= offsets[a]


SIZES = st.lists(st.integers(1, 999), min_size=3, max_size=3)


@settings(max_examples=100)
@given(st.lists(st.tuples(SIZES, st.integers(0, 9), st.integers(0, 4)), max_size=20))
def test_buffers_that_live_together_never_overlap_at_any_size(buffers):
    stacking = Stacking(steps=14)
    for turn in range(3):
        lifetimes = {
            key: Lifetime(sizes[turn], first, first + length)
            for key, (sizes, first, length) in enumerate(buffers)
        }
        assert_apart(lifetimes, *stacking.offsets(lifetimes))


def test_an_order_that_has_become_wasteful_is_dropped():
    """The first sizes stack buffers 0, 1 and 2 in that order, where 2 need not lie above 0."""
    stacking, mebibyte = Stacking(steps=5), 1 << 20
    for sizes in ((4, 3, 2, 5), (4, 1, 4, 1)):
        lifetimes = {
            step: Lifetime(size * mebibyte, step, step + 1) for step, size in enumerate(sizes)
        }
        assert stacking.offsets(lifetimes)[1] == assign_offsets(lifetimes)[1]


def test_a_line_of_layers_needs_two_buffers():
    assert assign_offsets({step: Lifetime(640, step, step + 1) for step in range(50)})[1] == 1280


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("is_input", [False, True], ids=["computed", "input"])
def test_a_slice_of_a_reshaped_tensor_keeps_its_memory_until_it_is_read(batch, is_input):
    """As a style network makes gains and offsets: all are sliced before any is used."""
    graph = Graph()
    x = graph.input(batch, 32, 1) if is_input else graph.input(batch, 32)
    whole = x if is_input else graph.Unsqueeze(graph.Gemm(x, graph.normal(32, 32)), [2])
    halves = [graph.Slice(whole, [first], [first + 16], [1]) for first in (0, 16)]
    y = graph.input(batch, 16, 1, name="y")
    for _ in range(3):
        y = graph.Softmax(graph.Conv(y, graph.normal(16, 16, 1)), axis=1)
    graph.Add(graph.Mul(graph.Conv(y, graph.normal(16, 16, 1)), halves[0]), halves[1])
    check(graph.model(), strict=True)

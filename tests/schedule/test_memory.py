from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from convopt.schedule.memory import ALIGNMENT, Lifetime, assign_offsets


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(1, 999), st.integers(0, 9), st.integers(0, 4)), max_size=20))
def test_buffers_that_live_together_never_overlap(buffers):
    lifetimes = {
        key: Lifetime(size, first, first + length)
        for key, (size, first, length) in enumerate(buffers)
    }
    offsets, total = assign_offsets(lifetimes)
    ends = {key: offsets[key] + lifetime.size for key, lifetime in lifetimes.items()}
    assert all(offsets[key] % ALIGNMENT == 0 and ends[key] <= total for key in lifetimes)
    for a, b in combinations(lifetimes, 2):
        if lifetimes[a].first <= lifetimes[b].last and lifetimes[b].first <= lifetimes[a].last:
            assert ends[a] <= offsets[b] or ends[b] <= offsets[a]


def test_a_line_of_layers_needs_two_buffers():
    assert assign_offsets({step: Lifetime(640, step, step + 1) for step in range(50)})[1] == 1280

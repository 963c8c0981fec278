"""A minimum cut of a flow network, by augmenting paths.

networkx has one, but takes longer to import than this takes on thousands of layers.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable

Edge = tuple[Hashable, Hashable, float]  # from, to, and the capacity


def source_side(edges: Iterable[Edge], source: Hashable, sink: Hashable) -> set[Hashable]:
    """The smallest set around `source` that a minimum cut leaves. Some cut must be finite."""
    room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)  # the capacity that is left
    for start, end, capacity in edges:
        room[start][end] = room[start].get(end, 0) + capacity
        room[end].setdefault(start, 0)
    while True:
        parents, queue = {source: source}, [source]
        for node in queue:
            for neighbour, left in room[node].items():
                if left and neighbour not in parents and neighbour != sink:
                    parents[neighbour] = node
                    queue.append(neighbour)
        last_nodes = [node for node in queue if room[node].get(sink)]
        if not last_nodes:
            return set(parents)
        # One search serves every path that it found, as far as the earlier ones leave room.
        for node in last_nodes:
            path = [(node, sink)]
            while node != source and room[parents[node]][node]:
                path.append((parents[node], node))
                node = parents[node]
            if node == source:
                flow = min(room[start][end] for start, end in path)
                for start, end in path:
                    room[start][end] -= flow
                    room[end][start] += flow

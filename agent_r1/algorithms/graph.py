"""GraphGPO's graph, which joins the states that a task's rollouts have passed through."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable

Node = Hashable


def distances_to_goal(edges: Iterable[tuple[Node, Node]], winning: Iterable[Node]) -> defaultdict[Node, int]:
    """Each state's fewest steps to the goal, to which an edge leads from each winning state.

    A state without a path is one step further than the furthest that has one.
    """
    sources = defaultdict(list)
    for source, target in edges:
        sources[target].append(source)
    distances = dict.fromkeys(winning, 1)
    queue = deque(distances)
    while queue:
        for source in sources[node := queue.popleft()]:
            if source not in distances:
                distances[source] = distances[node] + 1
                queue.append(source)
    furthest = max(distances.values(), default=0)
    return defaultdict(lambda: furthest + 1, distances)

"""Which token prefixes are computed, and in which slots: a trie with a fixed number of nodes."""

from collections import OrderedDict


class Node:
    __slots__ = ("children", "parent", "slot", "token", "users")

    def __init__(self, parent: "Node | None", token: int, slot: int) -> None:
        self.parent = parent
        self.token = token
        self.slot = slot
        self.children: dict[int, Node] = {}
        self.users = 0


class PrefixCache:
    """A trie of cached tokens. When slots run out, nodes that no request holds are evicted in LRU order."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.roots = Node(None, -1, -1), Node(None, -1, -1)
        """The trie's two roots. The second is for sequences past the model's LongRoPE switch."""
        self._size = 0
        self._free: list[int] = []
        self._idle: OrderedDict[Node, None] = OrderedDict()

    @property
    def held(self) -> int:
        return self._size - len(self._idle) - len(self._free)

    def hold(self, node: Node) -> None:
        node.users += 1
        self._idle.pop(node, None)

    def add(self, parent: Node, token: int) -> Node:
        if self._free:
            slot = self._free.pop()
        elif self._size < self.capacity:
            slot = self._size
            self._size += 1
        else:
            oldest, _ = self._idle.popitem(last=False)
            assert oldest.parent is not None
            del oldest.parent.children[oldest.token]
            slot = oldest.slot
        node = parent.children[token] = Node(parent, token, slot)
        return node

    def release(self, node: Node) -> None:
        """Let go of the path from the root to `node`. Children turn idle before their parents, so leaves go first."""
        while node.parent is not None:
            node.users -= 1
            if node.users == 0:
                self._idle[node] = None
            node = node.parent

    def release_draft(self, nodes: list[Node]) -> None:
        """Let go of these nodes alone. A wrong guess is forgotten at once, so that it evicts no history."""
        for node in reversed(nodes):
            node.users -= 1
            if node.users == 0 and node.children:
                self._idle[node] = None
            elif node.users == 0 and node.parent is not None:
                del node.parent.children[node.token]
                self._free.append(node.slot)

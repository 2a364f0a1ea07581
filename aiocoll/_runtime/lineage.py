"""Which groups were made from which, and which has replaced which."""

from typing import Generic, TypeVar

T = TypeVar("T")


class Lineage(Generic[T]):
    """One group's place in the tree. A group that replaces another is its child, and its successor."""

    def __init__(self, group: T) -> None:
        self._group = group
        self._parent: Lineage[T] | None = None
        self._children: set[Lineage[T]] = set()
        self._latest = [group]  # shared with the groups that it replaces or is replaced by
        self._generation = 0

    @property
    def is_successor(self) -> bool:
        return self._generation > 0

    @property
    def latest(self) -> T:
        return self._latest[0]

    def follows(self, earlier: "Lineage[T]") -> bool:
        """Whether it replaced that group itself."""
        return self._generation == earlier._generation + 1

    def add_child(self, child: "Lineage[T]") -> None:
        child._parent = self
        self._children.add(child)

    def add_successor(self, successor: "Lineage[T]") -> None:
        successor._latest, successor._generation = self._latest, self._generation + 1
        self._latest[0] = successor._group
        self.add_child(successor)

    def family(self) -> list[T]:
        """List this group and all that were made from it, from any thread."""
        found, waiting = {self: None}, [self]
        while waiting:
            new = [child for child in waiting.pop()._children.copy() if child not in found]
            found |= dict.fromkeys(new)
            waiting += new
        return [each._group for each in found]

    def leave(self) -> None:
        """Give the children of a group that has closed to its parent."""
        if self._parent is not None:
            self._parent._children.discard(self)
            for child in self._children:
                self._parent.add_child(child)

"""The latest values of a series, kept in order of size."""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable


class SortedWindow:
    __slots__ = ("added", "capacity", "ordered", "ring")

    def __init__(self, capacity: int, values: Iterable[float] = ()) -> None:
        self.capacity = capacity
        self.ring = array("d", values)[-capacity:]
        self.ordered = array("d", sorted(self.ring))
        self.added = len(self.ring)

    def add(self, value: float) -> None:
        ordered = self.ordered
        if self.added < self.capacity:
            self.ring.append(value)
        else:
            place = self.added % self.capacity
            del ordered[bisect_left(ordered, self.ring[place])]
            self.ring[place] = value
        self.added += 1
        insort(ordered, value)

    def quantile(self, q: float) -> float:
        """The value that a further one stays below with chance ``q``, as far as the extremes seen allow."""
        ordered = self.ordered
        place = q * (len(ordered) + 1) - 1
        below = int(place)
        if place <= 0:
            return ordered[0]
        if below + 1 >= len(ordered):
            return ordered[-1]
        return ordered[below] + (place - below) * (ordered[below + 1] - ordered[below])

    def count_above(self, value: float) -> int:
        return len(self.ordered) - bisect_right(self.ordered, value)

"""Those who hold or wait for a pool's slots, and the line that they wait in."""

from collections import OrderedDict
from heapq import heapify, heappop, heappush
from math import log2

from agentguard._runtime.loop import Flag, Loop

_CLASSES_PER_DOUBLING = 2
"""Work of about the same length keeps its order of arrival, whatever the predictions do meanwhile."""


class Ticket:
    """One request for a slot, from its wait to its release."""

    expected = 0.0
    order: tuple[int, int, int]
    flag: Flag
    granted: float | None = None
    released = False
    aged = False
    """Whether it was served out of turn, for having waited long."""
    lender: "Ticket | None" = None
    """The holder, around it on the same pool, whose slot it waits for or uses."""
    borrower: "Ticket | None" = None
    inside: "Line | None" = None
    """Those inside it that wait."""

    def __init__(self, pool: object, priority: int, loop: Loop, outer: "Ticket | None") -> None:
        self.pool, self.priority, self.loop = pool, priority, loop
        self.outer = outer
        """What its caller held, of any pool."""
        self.arrived = loop.now()

    def queue_as(self, expected: float, number: int) -> None:
        self.expected, self.flag = expected, self.loop.flag()
        self.order = -self.priority, round(_CLASSES_PER_DOUBLING * log2(max(expected, 1e-4))), number

    def holder_around(self) -> "Ticket | None":
        ticket = self.outer
        while ticket is not None and (ticket.released or ticket.pool is not self.pool):
            ticket = ticket.outer
        return ticket


class Line:
    """Waiters by priority and length, and by arrival. One that leaves is only crossed out, which costs nothing."""

    def __init__(self) -> None:
        self.by_arrival: OrderedDict[Ticket, None] = OrderedDict()
        self.seconds = 0.0
        """How long they are expected to take, in all."""
        self._heap: list[tuple[tuple[int, int, int], Ticket]] = []

    def add(self, ticket: Ticket) -> None:
        self.by_arrival[ticket] = None
        self.seconds += ticket.expected
        heappush(self._heap, (ticket.order, ticket))

    def remove(self, ticket: Ticket) -> None:
        del self.by_arrival[ticket]
        self.seconds = self.seconds - ticket.expected if self.by_arrival else 0.0
        if len(self._heap) > 2 * len(self.by_arrival):
            self._heap = [(each.order, each) for each in self.by_arrival]
            heapify(self._heap)

    def best(self) -> Ticket:
        while self._heap[0][1] not in self.by_arrival:
            heappop(self._heap)
        return self._heap[0][1]

    def oldest(self) -> Ticket:
        return next(iter(self.by_arrival))

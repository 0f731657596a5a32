"""Those who hold or wait for a pool's slots, and the order in which they wait."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from math import log2
from typing import Protocol

from agentguard._runtime.loop import Flag, Loop

HIGH, NORMAL, LOW = range(3)
_CLASSES_PER_DOUBLING = 2
"""Work of about the same length keeps its order of arrival, whatever the predictions do meanwhile."""
_PLACES = 2**48


def kind_of(priority: int) -> int:
    return HIGH if priority > 0 else LOW if priority < 0 else NORMAL


class TicketOffice(Protocol):
    """Whatever a ticket was asked of."""

    def note_start(self, ticket: "Ticket") -> None: ...
    def release(self, ticket: "Ticket") -> None: ...


class Ticket:
    """One request for a slot, from its wait to its release."""

    has_queued = False
    expected = 0.0
    order: int
    """Its length class, then its place of arrival, as one number: the garbage collector has no need to visit it."""
    flag: Flag
    granted: float | None = None
    starting = False
    """Whether it counts against the rate, and has yet to resume."""
    released = False
    aged = False
    """Whether it was served out of turn, for having waited long."""
    error: Exception | None = None
    """Why it was woken without a slot."""
    lender: "Ticket | None" = None
    """The holder, around it on the same pool, whose slot it waits for or uses."""
    borrower: "Ticket | None" = None
    inside: "WaitingRoom | None" = None
    """Those inside it that wait."""

    def __init__(
        self, slots: TicketOffice, priority: int, tenant: str | None, loop: Loop, outer: "Ticket | None"
    ) -> None:
        self.slots, self.priority, self.tenant, self.loop = slots, priority, tenant, loop
        self.kind = kind_of(priority)
        self.outer = outer
        """What its caller held, of any pool."""
        self.arrived = loop.now()

    @property
    def waited(self) -> float:
        return (self.loop.now() if self.granted is None else self.granted) - self.arrived

    @property
    def number(self) -> int:
        """Its place of arrival."""
        return self.order % _PLACES

    def queue_as(self, expected: float, number: int) -> None:
        self.has_queued, self.expected, self.flag = True, expected, self.loop.flag()
        self.order = (round(_CLASSES_PER_DOUBLING * log2(expected if expected > 1e-4 else 1e-4)) * _PLACES) + number

    def holder_around(self) -> "Ticket | None":
        ticket = self.outer
        while ticket is not None and (ticket.released or ticket.slots is not self.slots):
            ticket = ticket.outer
        return ticket


class Line:
    """The waiters of one priority and one tenant. One that leaves is only crossed out, which costs nothing."""

    def __init__(self) -> None:
        self.tickets: OrderedDict[int, Ticket] = OrderedDict()
        self.has_had_turn = False
        self._heap: list[int] = []

    def add(self, ticket: Ticket) -> None:
        self.tickets[ticket.order] = ticket
        heappush(self._heap, ticket.order)

    def remove(self, ticket: Ticket) -> None:
        del self.tickets[ticket.order]
        if len(self._heap) > 2 * len(self.tickets):
            self._heap = list(self.tickets)
            heapify(self._heap)

    def shortest(self) -> Ticket:
        while self._heap[0] not in self.tickets:
            heappop(self._heap)
        return self.tickets[self._heap[0]]

    def oldest(self) -> Ticket:
        return next(iter(self.tickets.values()))


class WaitingRoom:
    """Waiters by priority, then by their tenant's turn, then by length."""

    def __init__(self) -> None:
        self.by_arrival: OrderedDict[Ticket, None] = OrderedDict()
        self.seconds = 0.0
        """How long they are expected to take, in all."""
        self._priorities: list[int] = []
        self._turns: dict[int, OrderedDict[str | None, Line]] = {}

    def add(self, ticket: Ticket) -> None:
        self.by_arrival[ticket] = None
        self.seconds += ticket.expected
        if (turns := self._turns.get(ticket.priority)) is None:
            turns = self._turns[ticket.priority] = OrderedDict()
            insort(self._priorities, ticket.priority)
        if (line := turns.get(ticket.tenant)) is None:
            line = turns[ticket.tenant] = Line()
        line.add(ticket)

    def remove(self, ticket: Ticket) -> None:
        del self.by_arrival[ticket]
        self.seconds = self.seconds - ticket.expected if self.by_arrival else 0.0
        turns = self._turns[ticket.priority]
        line = turns[ticket.tenant]
        line.remove(ticket)
        if not line.tickets:
            del turns[ticket.tenant]
            if not turns:
                del self._turns[ticket.priority], self._priorities[bisect_left(self._priorities, ticket.priority)]

    def next_line(self) -> Line:
        """The line whose turn it is. The one served last goes to the back only now, behind those who came since."""
        turns = self._turns[self._priorities[-1]]
        tenant, line = next(iter(turns.items()))
        if line.has_had_turn and len(turns) > 1:
            line.has_had_turn = False
            turns.move_to_end(tenant)
            return next(iter(turns.values()))
        return line

    def take_turn(self, priority: int, tenant: str | None) -> Line | None:
        """Send a tenant to the back, and return its line if it has one."""
        if (line := self.line_of(priority, tenant)) is not None:
            self._turns[priority].move_to_end(tenant)
        return line

    def line_of(self, priority: int, tenant: str | None) -> Line | None:
        return self._turns[priority].get(tenant) if priority in self._turns else None

    def lines(self) -> Iterator[Line]:
        for priority in reversed(self._priorities):
            yield from self._turns[priority].values()

    def oldest(self) -> Ticket:
        return next(iter(self.by_arrival))

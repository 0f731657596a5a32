"""Hands out a pool's slots within one process, whichever threads and event loops the waiters are on."""

import itertools
import threading
from math import ceil, inf

from agentguard._learning import live
from agentguard._runtime.loop import Loop, find_loop
from agentguard._scheduling.pool_alarm import Alarm
from agentguard._scheduling.pool_queue import HIGH, LOW, Ticket, WaitingRoom
from agentguard._scheduling.pool_rate import StartRate

AGED_SHARE = 0.25
"""The share of the slots' time that is kept for those who have waited long. More would undo the order of the rest."""
BUSY, OVERLOADED = 0.7, 0.95
"""Between these loads, low-priority work goes from all of the open slots to half of them."""
LOAD_RECHECK = 1.0
_MEMORY = 50


class LocalSlots:
    def __init__(self, slots: int, open_slots: int, ageing: float, rate: tuple[int, float] | None) -> None:
        self.slots, self.open_slots, self.ageing = slots, open_slots, ageing
        self.rate = rate and StartRate(*rate)
        self.rooms = WaitingRoom(), WaitingRoom(), WaitingRoom()
        self.using = [0, 0, 0]
        """The slots in use, for each kind of priority."""
        self.waiting = 0
        self.usual = 0.0
        """The mean time that a slot is held, which stands in for work with no history."""
        self._lock = threading.RLock()
        self._alarm = Alarm(self._on_alarm)
        self._numbers = itertools.count()
        self._owed = 0.0
        """The slot time that goes to the usual order before the next aged waiter is served."""
        self._least_cost = 0.0 if rate is None else slots * rate[1] / rate[0]
        """The slot time that a call takes from the others, however short it is."""
        self._releases = 0
        self._reported_depth = -1.0
        self._lenders: dict[Ticket, None] = {}
        """Holders whose slot would be lent, were it not for the rate."""

    def take_at_once(self, ticket: Ticket) -> bool:
        if self.waiting:
            return False
        with self._lock:
            if self.waiting or not self.has_room(ticket.kind) or self._rate_delay(ticket.loop):
                return False
            self._take(ticket)
            return True

    def join(self, ticket: Ticket, expected: float | None) -> None:
        """Queue a ticket. Its flag is set when it is served, which may be at once."""
        with self._lock:
            ticket.queue_as(self.usual if expected is None else expected, next(self._numbers))
            self.rooms[ticket.kind].add(ticket)
            self.waiting += 1
            self._serve()
            if ticket.granted is None and ticket.outer is not None:
                self._ask_holder(ticket)
            self._report_depth()

    def note_start(self, ticket: Ticket) -> None:
        """The holder of a ticket that is ``starting`` has resumed."""
        with self._lock:
            assert self.rate is not None
            ticket.starting = False
            self.rate.starting -= 1
            self._count_start(self.rate)
            self._serve()

    def release(self, ticket: Ticket) -> None:
        with self._lock:
            if ticket.released:
                return
            if ticket.granted is None:
                ticket.released = True
                self._leave(ticket)
            else:
                self._give_back(ticket)
            self._serve()
            self._report_depth()

    def retire(self) -> None:
        """In a forked child: the tickets from before the fork are the parent's, but may still be released here."""
        self._lock, self._alarm = threading.RLock(), Alarm(lambda: None)
        self.rooms, self._lenders, self.waiting = (WaitingRoom(), WaitingRoom(), WaitingRoom()), {}, 0
        self._report_depth()

    def has_room(self, kind: int) -> bool:
        high, normal, low = self.using
        if high + normal + low >= self.slots or (kind != HIGH and normal + low >= self.open_slots):
            return False
        return kind != LOW or low < ceil(self.open_slots / 2) or low < self._low_slots()

    def _low_slots(self) -> int:
        strain = min(max((live.load() - BUSY) / (OVERLOADED - BUSY), 0.0), 1.0)
        return ceil(self.open_slots * (1 - strain / 2))

    def _on_alarm(self) -> None:
        with self._lock:
            self._serve()
            self._report_depth()

    # From here on, the lock is held.

    def _serve(self) -> None:
        if self._lenders:
            self._lend_what_waited()
        while self.waiting and sum(self.using) < self.slots:
            rooms = [room for kind, room in enumerate(self.rooms) if room.by_arrival and self.has_room(kind)]
            if not rooms:
                if self.rooms[LOW].by_arrival and not (loop := self.rooms[LOW].oldest().loop).virtual:
                    self._alarm.ring_in(LOAD_RECHECK, loop)  # The load may fall with nobody coming or going.
                return
            if self.rate is not None and self._is_held_by_rate(rooms[0].oldest().loop):
                return
            self._grant(self._choose(rooms))

    def _choose(self, rooms: list[WaitingRoom]) -> Ticket:
        line = rooms[0].next_line()
        ticket = line.shortest()
        if self._owed <= 0:
            oldest = rooms[0].oldest() if len(rooms) == 1 else min((room.oldest() for room in rooms), key=_arrival)
            if oldest is not ticket and oldest.waited >= self.ageing:
                # Charged in advance, or every slot could go to the aged before the first of them ends.
                oldest.aged = True
                self._owed += _price(max(oldest.expected, self._least_cost))
                return oldest
        line.has_had_turn = True
        return ticket

    def _rate_delay(self, loop: Loop) -> float:
        if self.rate is None:
            return 0.0
        self.rate.use_clock_of(loop)
        return self.rate.delay()

    def _is_held_by_rate(self, loop: Loop) -> bool:
        if 0 < (delay := self._rate_delay(loop)) < inf:
            self._alarm.ring_in(delay, loop)
        return delay > 0

    def _count_start(self, rate: StartRate) -> None:
        rate.note_start()

    def _report_depth(self) -> None:
        depth = self.waiting / (self.waiting + self.slots)
        if not -0.001 < depth - self._reported_depth < 0.001 or (depth == 0) != (self._reported_depth == 0):
            self._reported_depth = depth
            live.set_queue_depth(id(self), depth)

    def _grant(self, ticket: Ticket) -> None:
        self._leave(ticket)
        self._take(ticket)
        self._wake(ticket)

    def _take(self, ticket: Ticket, lender: Ticket | None = None) -> None:
        ticket.granted = ticket.loop.now()
        if lender is None:
            self.using[ticket.kind] += 1
        else:
            ticket.lender, lender.borrower = lender, ticket
        if self.rate is not None:
            ticket.starting = True
            self.rate.starting += 1

    def _wake(self, ticket: Ticket) -> None:
        if ticket.loop is find_loop():
            ticket.flag.set()
        elif not ticket.loop.call_soon(ticket.flag.set) and ticket.granted is not None:
            self._give_back(ticket)  # Its loop has ended.

    def _leave(self, ticket: Ticket) -> None:
        self.rooms[ticket.kind].remove(ticket)
        self.waiting -= 1
        if ticket.lender is not None:
            self._stop_asking(ticket)

    def _give_back(self, ticket: Ticket) -> None:
        ticket.released = True
        if ticket.starting and self.rate is not None:
            self.rate.starting -= 1
        if ticket.inside is not None:
            for inner in list(ticket.inside.by_arrival):
                self._stop_asking(inner)
                self._ask_holder(inner)
        # The slot is passed on once its holder, and all who borrowed it in turn, are done with it.
        while ticket.released and ticket.borrower is None:
            if (lender := ticket.lender) is None:
                self.using[ticket.kind] -= 1
                self._account(ticket)
                return
            lender.borrower = None
            self._offer_slot(lender)
            ticket = lender

    def _account(self, ticket: Ticket) -> None:
        assert ticket.granted is not None
        held = ticket.loop.now() - ticket.granted
        cost = held if held > self._least_cost else self._least_cost
        owed = self._owed + (_price(cost - max(ticket.expected, self._least_cost)) if ticket.aged else -cost)
        self._owed = owed if owed > 0 else 0.0
        self._releases += 1
        self.usual += (held - self.usual) / min(self._releases, _MEMORY)

    # A holder that waits for work inside it would wait for ever if every slot were held that way. So it lends its
    # slot to that work, one call at a time.

    def _ask_holder(self, ticket: Ticket) -> None:
        if (holder := ticket.holder_around()) is not None:
            if holder.inside is None:
                holder.inside = WaitingRoom()
            holder.inside.add(ticket)
            ticket.lender = holder
            self._offer_slot(holder)

    def _stop_asking(self, ticket: Ticket) -> None:
        holder, ticket.lender = ticket.lender, None
        if holder is not None and holder.inside is not None:
            holder.inside.remove(ticket)
            if not holder.inside.by_arrival:
                self._lenders.pop(holder, None)

    def _offer_slot(self, holder: Ticket) -> None:
        if holder.borrower is None and holder.inside is not None and holder.inside.by_arrival:
            if self.rate is None:
                self._lend(holder)
            else:
                self._lenders[holder] = None
                self._lend_what_waited()

    def _lend_what_waited(self) -> None:
        while self._lenders and not self._is_held_by_rate((holder := next(iter(self._lenders))).loop):
            self._lend(holder)

    def _lend(self, holder: Ticket) -> None:
        assert holder.inside is not None
        self._lenders.pop(holder, None)
        line = holder.inside.next_line()
        ticket, line.has_had_turn = line.shortest(), True
        self._leave(ticket)
        self._take(ticket, holder)
        self._wake(ticket)


def _arrival(ticket: Ticket) -> int:
    return ticket.number


def _price(seconds: float) -> float:
    return seconds * (1 - AGED_SHARE) / AGED_SHARE

"""``Pool``: a limited number of slots, given to the most urgent and then the shortest work first."""

import itertools
import threading
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import ContextVar
from math import ceil, inf

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._budgets.protocols import Ending, Work
from agentguard._budgets.scope import Scope, current_scope, work_inside
from agentguard._learning import live
from agentguard._predictor.simulation import mean_of
from agentguard._runtime.loop import Loop, find_loop, running_loop
from agentguard._scheduling.pool_queue import Line, Ticket

AGED_SHARE = 0.25
"""The share of the slots' time that is kept for those who have waited long. More would undo the order of the rest."""
BUSY, OVERLOADED = 0.7, 0.95
"""Between these loads, low-priority work goes from all of the open slots to half of them."""
LOAD_RECHECK = 1.0
_HIGH, _NORMAL, _LOW = range(3)
_MEMORY = 50

_held: ContextVar[Ticket | None] = ContextVar("agentguard.slot", default=None)


class Pool:
    """Give it to steps and scans as ``pool=``, or use ``async with pool.slot()``. Threads and loops can share it.

    ``reserved`` slots are for priorities above 0 only. Work that has waited ``ageing`` seconds is served, oldest
    first, from a quarter of the slots' time, whatever its priority and length.
    """

    def __init__(self, slots: int, *, name: str = "pool", reserved: int = 0, ageing: Seconds = 60) -> None:
        self._slots = checks.count("slots", slots)
        self._name = checks.text("name", name)
        self._open = slots - checks.count("reserved", reserved, least=0)
        if self._open < 1:
            raise ValueError(f"reserved ({reserved}) must be below slots ({slots}), or ordinary work could never run")
        self._ageing = checks.seconds("ageing", ageing)
        self._lock = threading.RLock()
        self._lines = Line(), Line(), Line()
        self._using = [0, 0, 0]
        self._numbers = itertools.count()
        self._owed = 0.0
        """The slot time that goes to the usual order before the next aged waiter is served."""
        self._usual = 0.0
        """The mean time that a slot is held, which stands in for work with no history."""
        self._releases = 0
        self._recheck_on: Loop | None = None

    @property
    def name(self) -> str:
        return self._name

    @property
    def slots(self) -> int:
        return self._slots

    @property
    def in_use(self) -> int:
        return sum(self._using)

    @property
    def waiting(self) -> int:
        high, normal, low = self._lines
        return len(high.by_arrival) + len(normal.by_arrival) + len(low.by_arrival)

    def __repr__(self) -> str:
        return f"<Pool {self._name!r} {self.in_use}/{self._slots} in use, {self.waiting} waiting>"

    def slots_for(self, priority: int = 0) -> int:
        """How many slots work of this priority can use, when the load is light."""
        return self._slots if priority > 0 else self._open

    def expected_wait(self, priority: int = 0) -> float:
        """About how long work of this priority would wait if all that is queued at or above it went first."""
        kind = _kind(priority)
        if self._has_room(kind):
            return 0.0
        ahead = self._usual + sum(line.seconds for line in self._lines[: kind + 1])
        return ahead / self.slots_for(priority)

    def slot(
        self, task: str | None = None, *, priority: int = 0, expected: Seconds | None = None
    ) -> AbstractAsyncContextManager[None]:
        """Hold a slot for a block. Its duration is learned under ``task``; ``expected`` serves until then."""
        if isinstance(priority, bool) or not isinstance(priority, int):
            raise TypeError(f"priority must be a whole number, not {priority!r}")
        seconds = None if expected is None else checks.seconds("expected", expected)
        if seconds == inf:
            raise ValueError("expected must be finite")
        return _Block(self, "" if task is None else checks.text("task", task), priority, seconds)

    async def acquire(self, work: Work, expected: float | None = None) -> Ticket:
        """For steps: wait for a slot, and return the ticket to release it with. If cancelled, it holds nothing."""
        outer = _held.get()
        while outer is not None and outer.released:
            outer = outer.outer
        ticket = Ticket(self, work.priority, running_loop(), outer)
        with self._lock:
            if self._has_room(_kind(work.priority)) and not self.waiting:
                self._take(ticket)
        if ticket.granted is None:
            estimate = live.forecast(work) if work.task else None
            if estimate is not None:
                expected = mean_of(estimate)
            ticket.queue_as(self._usual if expected is None else expected, next(self._numbers))
            try:
                if not self._join(ticket):
                    await ticket.flag.wait()
            except BaseException:
                self.release(ticket)  # It may have been granted in the same moment.
                raise
        _held.set(ticket)
        return ticket

    def _join(self, ticket: Ticket) -> bool:
        """Returns whether it was served at once."""
        with self._lock:
            self._lines[_kind(ticket.priority)].add(ticket)
            self._serve()
            if ticket.granted is None:
                self._ask_holder(ticket)
            return ticket.granted is not None

    def release(self, ticket: object) -> None:
        """For steps: give back what ``acquire`` returned."""
        if not isinstance(ticket, Ticket) or ticket.pool is not self:
            raise TypeError(f"that is not a ticket of pool {self._name!r}")
        if _held.get() is ticket:
            _held.set(ticket.outer)
        with self._lock:
            if ticket.released:
                return
            ticket.released = True
            if ticket.granted is None:
                self._leave_lines(ticket)
            else:
                for inner in list(ticket.inside.by_arrival) if ticket.inside else ():
                    self._stop_asking(inner)
                    self._ask_holder(inner)
                self._vacate(ticket)
            self._serve()

    # From here on, the lock is held.

    def _has_room(self, kind: int) -> bool:
        high, normal, low = self._using
        if high + normal + low >= self._slots or (kind != _HIGH and normal + low >= self._open):
            return False
        if kind != _LOW or low < ceil(self._open / 2):
            return True
        strain = min(max((live.load() - BUSY) / (OVERLOADED - BUSY), 0.0), 1.0)
        if low < ceil(self._open * (1 - strain / 2)):
            return True
        self._recheck_soon()
        return False

    def _recheck_soon(self) -> None:
        """The load may fall with nobody coming or going."""
        loop = find_loop()
        if loop is not None and not loop.virtual and self._recheck_on is not loop:
            self._recheck_on = loop
            loop.call_at(loop.now() + LOAD_RECHECK, self._recheck)

    def _recheck(self) -> None:
        with self._lock:
            self._recheck_on = None
            self._serve()

    def _serve(self) -> None:
        while lines := [line for kind, line in enumerate(self._lines) if line.by_arrival and self._has_room(kind)]:
            ticket = lines[0].best()
            if self._owed <= 0:
                oldest = min((line.oldest() for line in lines), key=lambda each: each.order[-1])
                if oldest is not ticket and oldest.loop.now() - oldest.arrived >= self._ageing:
                    # Charged in advance, or every slot could go to the aged before the first of them ends.
                    ticket, oldest.aged = oldest, True
                    self._owed += _price(oldest.expected)
            self._leave_lines(ticket)
            self._take(ticket)
            self._wake(ticket)
        self._report_depth()

    def _report_depth(self) -> None:
        waiting = self.waiting
        live.set_queue_depth(id(self), waiting / (waiting + self._slots))

    def _take(self, ticket: Ticket) -> None:
        ticket.granted = ticket.loop.now()
        self._using[_kind(ticket.priority)] += 1

    def _wake(self, ticket: Ticket) -> None:
        if ticket.loop is find_loop():
            ticket.flag.set()
        elif not ticket.loop.call_soon(ticket.flag.set):
            ticket.released = True  # Its loop has ended.
            self._vacate(ticket)

    def _leave_lines(self, ticket: Ticket) -> None:
        self._lines[_kind(ticket.priority)].remove(ticket)
        self._stop_asking(ticket)

    def _vacate(self, ticket: Ticket) -> None:
        """Pass on a slot once its holder, and all who borrowed it in turn, are done with it."""
        while ticket.released and ticket.borrower is None:
            lender = ticket.lender
            if lender is None:
                self._using[_kind(ticket.priority)] -= 1
                self._account(ticket)
                return
            lender.borrower = None
            self._lend(lender)
            ticket = lender

    def _account(self, ticket: Ticket) -> None:
        assert ticket.granted is not None
        held = ticket.loop.now() - ticket.granted
        self._owed = max(0.0, self._owed + (_price(held - ticket.expected) if ticket.aged else -held))
        self._releases += 1
        self._usual += (held - self._usual) / min(self._releases, _MEMORY)

    # A holder that waits for work inside it would wait for ever if every slot were held that way. So it lends its
    # slot to that work, one at a time.

    def _ask_holder(self, ticket: Ticket) -> None:
        if (holder := ticket.holder_around()) is not None:
            if holder.inside is None:
                holder.inside = Line()
            holder.inside.add(ticket)
            ticket.lender = holder
            self._lend(holder)
            self._report_depth()

    def _stop_asking(self, ticket: Ticket) -> None:
        if ticket.lender is not None and ticket.lender.inside is not None:
            ticket.lender.inside.remove(ticket)
            ticket.lender = None

    def _lend(self, holder: Ticket) -> None:
        if holder.borrower is None and holder.inside is not None and holder.inside.by_arrival:
            ticket = holder.borrower = holder.inside.best()
            self._leave_lines(ticket)
            ticket.lender, ticket.granted = holder, ticket.loop.now()
            self._wake(ticket)


class _Block:
    _ticket: Ticket | None = None

    def __init__(self, pool: Pool, task: str, priority: int, expected: float | None) -> None:
        self._pool, self._task, self._priority, self._expected = pool, task, priority, expected

    async def __aenter__(self) -> None:
        if self._ticket is not None:
            raise RuntimeError("a slot can be entered only once: call pool.slot() again")
        outer = current_scope()
        work = self._work = work_inside(outer, self._task)
        work.priority, work.pool = self._priority, self._pool.name
        if work.task:
            await live.prepare(work)
        try:
            # A budget of its own holds a task of asyncio.create_task to the deadline that it inherited.
            with nullcontext() if outer is None else Scope():
                self._ticket = await self._pool.acquire(work, self._expected)
        except BaseException:
            if self._ticket is not None:
                self._pool.release(self._ticket)
            raise
        self._began = self._ticket.loop.now()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        ticket, work = self._ticket, self._work
        assert ticket is not None
        self._pool.release(ticket)
        if work.task:
            finished = isinstance(error, Exception) and not isinstance(error, TimeoutError)
            outcome = "ok" if error is None else "error" if finished else "cancelled"
            work.waited = self._began - ticket.arrived
            live.record(work, Ending(ticket.loop.now() - self._began, outcome, None))


def _kind(priority: int) -> int:
    return _HIGH if priority > 0 else _LOW if priority < 0 else _NORMAL


def _price(seconds: float) -> float:
    return seconds * (1 - AGED_SHARE) / AGED_SHARE

"""``Pool``: a limited number of slots, given to the most urgent work, to tenants in turn, and to the shortest first."""

import weakref
from contextvars import ContextVar
from math import inf

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._base.errors import StoreError
from agentguard._base.settings import settings
from agentguard._budgets.blocking_loop import drive
from agentguard._budgets.protocols import Ending, Work
from agentguard._budgets.scope import Scope, current_scope, work_inside
from agentguard._learning import live
from agentguard._predictor.simulation import mean_of
from agentguard._runtime.loop import running_loop
from agentguard._runtime.process import on_fork
from agentguard._scheduling.pool_queue import Ticket, kind_of
from agentguard._scheduling.pool_slots import LocalSlots
from agentguard._scheduling.shared_slots import SharedSlots
from agentguard._stores.limits import SharedLimits, SharesLimits
from agentguard._stores.protocol import Store
from agentguard._stores.urls import open_store
from agentguard._telemetry import metrics

MAX_NAME_LENGTH = 512
UNNAMED_TASK = "pool slot"

_held: ContextVar[Ticket | None] = ContextVar("agentguard.slot", default=None)
_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Pool:
    """A limit on how much work runs at once. Give it to steps and scans as ``pool=``, or use ``slot()``.

    Threads and event loops can share one. With ``store``, so can processes and machines.

    Args:
        slots: How many calls may run at once.
        name: Names the pool in history, spans and the dashboard. With ``store`` it is required, since all pools
            of one name are then one.
        reserved: How many of the slots are only for priorities above 0.
        ageing: Work that has waited this long is served oldest first, from a quarter of the slots' time.
        store: A SQLite, Redis or PostgreSQL store, or its URL, through which the slots and the rate are shared.
        rate: ``(calls, seconds)``: at most ``calls`` start in any stretch of ``seconds``.

    Raises:
        StoreError: If ``store`` cannot share a pool.
    """

    def __init__(
        self,
        slots: int,
        *,
        name: str | None = None,
        reserved: int = 0,
        ageing: Seconds = 60,
        store: str | Store | None = None,
        rate: tuple[int, Seconds] | None = None,
    ) -> None:
        self._name = "pool" if name is None else checks.text("name", name)
        open_slots = checks.count("slots", slots) - checks.count("reserved", reserved, least=0)
        if open_slots < 1:
            raise ValueError(f"reserved ({reserved}) must be below slots ({slots}), or ordinary work could never run")
        self._options = slots, open_slots, checks.seconds("ageing", ageing), _checked_rate(rate)
        self._limits = None if store is None else _limits_of(open_store(store), name)
        self._slots = self._new_slots()
        _pools.add(self)
        metrics.pools.add(self)

    def _new_slots(self) -> LocalSlots:
        if self._limits is None:
            return LocalSlots(*self._options)
        return SharedSlots(*self._options, self._name, self._limits)

    @classmethod
    def _start_afresh(cls) -> None:
        """A forked child has none of its parent's holders and waiters."""
        for pool in _pools:
            pool._slots.retire()  # noqa: SLF001
            pool._slots = pool._new_slots()  # noqa: SLF001

    @property
    def name(self) -> str:
        """The name that it was given, or ``"pool"``."""
        return self._name

    @property
    def slots(self) -> int:
        """How many calls may run at once."""
        return self._slots.slots

    @property
    def shared(self) -> bool:
        """Whether other processes share its slots, through a store."""
        return self._limits is not None

    @property
    def in_use(self) -> int:
        """How many slots this process holds."""
        return sum(self._slots.using)

    @property
    def waiting(self) -> int:
        """How many calls in this process wait for a slot."""
        return self._slots.waiting

    def __repr__(self) -> str:
        return f"<Pool {self._name!r} {self.in_use}/{self.slots} in use, {self.waiting} waiting>"

    def slots_for(self, priority: int = 0) -> int:
        """How many slots work can use when the load is light.

        Args:
            priority: The priority of the work.
        """
        return self._slots.slots if priority > 0 else self._slots.open_slots

    def expected_wait(self, priority: int = 0) -> float:
        """About how many seconds new work would wait, if all that this process has queued at or above it went first.

        Args:
            priority: The priority of the work.
        """
        slots, kind = self._slots, kind_of(priority)
        ahead = slots.rooms[: kind + 1]
        for_rate = slots.rate.seconds_for(sum(len(room.by_arrival) for room in ahead)) if slots.rate else 0.0
        if slots.has_room(kind):
            return for_rate
        return max(for_rate, (slots.usual + sum(room.seconds for room in ahead)) / self.slots_for(priority))

    def slot(
        self, task: str | None = None, *, priority: int = 0, expected: Seconds | None = None, tenant: str | None = None
    ) -> "HeldSlot":
        """Hold a slot for a block: ``async with``, or ``with`` in blocking code.

        Args:
            task: The name under which the block's duration is learned.
            priority: Higher goes first.
            expected: How long the block should take, until that has been learned.
            tenant: Whom the work is for. Tenants of one priority take turns.
        """
        if type(priority) is not int and (isinstance(priority, bool) or not isinstance(priority, int)):
            raise TypeError(f"priority must be a whole number, not {priority!r}")
        if expected is not None and not (type(expected) is float and 0 <= expected < inf):
            expected = checks.seconds("expected", expected)
            if expected == inf:
                raise ValueError("expected must be finite")
        tenant = None if tenant is None else checks.text("tenant", tenant)
        task = None if task is None else checks.text("task", task)
        return HeldSlot(self, self._slots, task, priority, expected, tenant)

    async def acquire(self, work: Work) -> Ticket:
        """Wait for a slot, for a step. If this is cancelled, nothing is held.

        Args:
            work: The attempt that needs the slot.

        Returns:
            The ticket to give to ``release``.
        """
        ticket = _request(self, self._slots, work, work.priority, work.tenant, None)
        try:
            if ticket.granted is None:
                await ticket.flag.wait()
            _begin(self, ticket)
        except BaseException:
            _give_up(self, ticket, work)
            raise
        if ticket.has_queued and (scope := current_scope()) is not None and scope.remaining <= 0:
            _record_expiry(self, ticket, work)  # The slot came too late. The step is refused, and leaves no other row.
        return ticket

    def release(self, ticket: object) -> None:
        """Give back a step's slot.

        Args:
            ticket: What ``acquire`` returned.
        """
        if not isinstance(ticket, Ticket):
            raise TypeError(f"that is not a ticket of pool {self._name!r}")
        if _held.get() is ticket:
            _held.set(ticket.outer)
        ticket.slots.release(ticket)


on_fork(in_child=Pool._start_afresh)  # noqa: SLF001


class HeldSlot:
    """A crowd may be waiting in these, so one makes as few objects as it can."""

    __slots__ = ("_expected", "_pool", "_priority", "_slots", "_task", "_tenant", "_ticket", "_work")

    def __init__(
        self, pool: Pool, slots: LocalSlots, task: str | None, priority: int, expected: float | None, tenant: str | None
    ) -> None:
        self._pool, self._slots, self._task = pool, slots, task
        self._priority, self._expected, self._tenant = priority, expected, tenant
        self._ticket: Ticket | None = None
        self._work: Work | None = None

    async def __aenter__(self) -> None:
        if self._ticket is not None:
            raise RuntimeError("a slot can be entered only once: call pool.slot() again")
        outer, work = current_scope(), None
        if self._task or settings.history or (outer is not None and outer.call is not None):
            work = self._describe(outer)
            if self._task:
                await live.prepare(work)
            elif work.run_id is None and not settings.history:
                work = None
        self._work = work
        ticket = self._ticket = _request(self._pool, self._slots, work, self._priority, self._tenant, self._expected)
        try:
            if outer is not None and not _will_interrupt(outer, ticket):
                with Scope():
                    if ticket.granted is None:
                        await ticket.flag.wait()
            elif ticket.granted is None:
                await ticket.flag.wait()
            _begin(self._pool, ticket)
        except BaseException:
            _give_up(self._pool, ticket, work)
            raise

    def __enter__(self) -> None:
        drive(self.__aenter__())

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        drive(self.__aexit__(kind, error, traceback))

    def _describe(self, outer: Scope | None) -> Work:
        work = work_inside(outer, self._task or UNNAMED_TASK)
        work.priority, work.tenant, work.pool = self._priority, self._tenant, self._pool.name
        return work

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        ticket, work = self._ticket, self._work
        assert ticket is not None and ticket.granted is not None
        self._pool.release(ticket)
        if self._task and work is not None:
            finished = isinstance(error, Exception) and not isinstance(error, TimeoutError)
            outcome = "ok" if error is None else "error" if finished else "cancelled"
            work.waited = ticket.waited
            live.record(work, Ending(ticket.loop.now() - ticket.granted, outcome, None))


def _will_interrupt(scope: Scope, ticket: Ticket) -> bool:
    """Whether the scope's expiry will reach this task. One from ``create_task`` inherits only the deadline."""
    loop = ticket.loop
    return scope.deadline > ticket.arrived and scope in loop.live and loop.live[scope] is loop.current_task()


def _request(
    pool: Pool, slots: LocalSlots, work: Work | None, priority: int, tenant: str | None, expected: float | None
) -> Ticket:
    """A ticket that has its slot, or is in the queue. ``work`` is None if it leaves no history."""
    outer = _held.get()
    while outer is not None and outer.released:
        outer = outer.outer
    ticket = Ticket(slots, priority, tenant, running_loop(), outer)
    if not slots.take_at_once(ticket):
        if work is not None and work.task and (estimate := live.forecast(work)) is not None:
            expected = mean_of(estimate)
        slots.join(ticket, expected)
    if work is not None and work.task:
        live.watch_pool(work, pool)
    return ticket


def _begin(pool: Pool, ticket: Ticket) -> None:
    if ticket.error is not None:
        raise ticket.error
    if ticket.starting:
        ticket.slots.note_start(ticket)
    if ticket.has_queued:
        metrics.pool_waited(pool.name, ticket.waited, granted=True)
    _held.set(ticket)


def _give_up(pool: Pool, ticket: Ticket, work: Work | None) -> None:
    ticket.slots.release(ticket)  # It may have been granted in the same moment.
    metrics.pool_waited(pool.name, ticket.waited, granted=False)
    scope = current_scope()
    # uvloop's timers may fire a moment early.
    if work is not None and work.task and scope is not None and (scope.remaining < 0.002 or scope.expired_scope()):
        _record_expiry(pool, ticket, work)


def _record_expiry(pool: Pool, ticket: Ticket, work: Work) -> None:
    work.pool, work.waited = pool.name, ticket.waited
    live.record(work, Ending(0.0, "cancelled", None, cause="pool"))


def _checked_rate(rate: object) -> tuple[int, float] | None:
    if rate is None:
        return None
    if not isinstance(rate, tuple | list) or len(rate) != 2:
        raise TypeError(f"rate must be a pair (calls, seconds), such as (100, 60), not {rate!r}")
    calls, seconds = checks.count("rate's calls", rate[0]), checks.positive_seconds("rate's seconds", rate[1])
    if seconds == inf:
        raise ValueError("rate's seconds must be finite")
    return calls, seconds


def _limits_of(store: Store, name: str | None) -> SharedLimits:
    if not isinstance(store, SharesLimits):
        raise StoreError(f"the store {store.url} cannot share a pool: use a SQLite, Redis or PostgreSQL store")
    if name is None:
        raise ValueError("a pool with store= needs a name=, by which other processes find it")
    if len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise ValueError(f"a shared pool's name must be at most {MAX_NAME_LENGTH} printable characters")
    return store.shared_limits()

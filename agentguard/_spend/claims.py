"""Asking the caps for room, and waiting for others' holds to settle before being refused."""

import threading
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Generic, TypeVar

from agentguard._budgets.meters import Change, Meter, Spend, unit_over
from agentguard._budgets.scope import current_scope
from agentguard._runtime.loop import find_loop, running_loop
from agentguard._spend.tab import Tab, lock, wake_first

T = TypeVar("T")

LONGEST_WAIT = 600.0
"""The providers' SDKs give a request this long. A hold that is older belongs to a stream that nobody reads."""
_RECHECK = 1.0
_RECHECK_IN_LINE = 30.0
"""Those behind the first are woken in turn. If all of a crowd looked every second, it would do nothing else."""
_RECHECK_UPSTREAM = 0.02
"""Another process's settlements wake nobody here."""


class MustWait(Exception):
    """The room may come when a hold on ``cap`` settles. With no cap, it is worth looking again at once."""

    def __init__(self, cap: Meter | None = None) -> None:
        self.cap = cap


class SpendClaim(Generic[T]):
    """A subclass says in ``take`` what it needs. ``granted`` asks until that is decided."""

    is_party = True
    """Whether it counts among those who share the caps while it asks."""

    def __init__(self, patience: float = inf) -> None:
        self.scope = current_scope()
        self.tab = Tab(self.scope)
        loop = find_loop()
        thread = threading.get_ident()
        self.holders: tuple[object, ...] = (thread,) if loop is None or loop.blocking else (thread, loop.current_task())
        self._waiter: object = thread
        self._patience = min(patience, LONGEST_WAIT)
        self._waiting_on: Meter | None = None
        self._may_wait = self._patience > 0

    def take(self, caps: list[Meter]) -> T:
        """Called with the lock held. Raises ``MustWait`` or ``SpendExceeded`` if it does not fit."""
        raise NotImplementedError

    def wait_if_it_helps(self, cap: Meter, need: Spend) -> None:
        others_hold = cap.holds > cap.holders.get(self._waiter, 0)
        if self._may_wait and others_hold and unit_over(need, cap.limit - cap.spent) is None:
            raise MustWait(cap)

    def apply(self, change: Change) -> None:
        if not self.tab.apply(change, self.holders, must_fit=True):
            raise MustWait

    async def granted(self) -> T:
        loop = running_loop()
        # A blocked thread also stops every task of its event loop, so it waits for none of their holds.
        self._waiter = self.holders[0 if loop.blocking else -1]
        give_up = loop.now() + self._patience
        self._join(1)
        try:
            if self.is_party:
                await loop.checkpoint()  # Tasks that start together all join before the first takes its share.
            while True:
                woken = loop.flag()
                if outcome := self._ask(partial(loop.call_soon, woken.set)):
                    return outcome[0]
                await loop.wait(woken, min(give_up - loop.now(), self._recheck(loop.blocking)))
                self._may_wait = loop.now() < give_up
        finally:
            self._join(-1)

    async def commit(self, undo: Callable[[], object]) -> None:
        """In a run, a hold must be durable before the money is spent."""
        try:
            await self.tab.commit()
        except BaseException:
            undo()
            raise

    def _recheck(self, is_blocking: bool) -> float:
        if self.tab.upstream is not None:
            return _RECHECK_UPSTREAM
        with lock:
            is_first = self._waiting_on is None or next(iter(self._waiting_on.waiters)) is self
        # A blocked thread may be what stops the first in line from running.
        return _RECHECK if is_first or is_blocking else _RECHECK_IN_LINE

    def _join(self, parties: int) -> None:
        with lock:
            self._queue(None, None)
            if self.is_party:
                self.tab.apply(Change(parties=parties))

    def _ask(self, wake: Callable[[], object]) -> tuple[T] | None:
        lock.settle_abandoned()
        with lock:
            try:
                return (self.take(self.tab.caps()),)
            except MustWait as wait:
                self._queue(wait.cap, wake)
                if wait.cap is None:
                    wake()
        return None

    def _queue(self, cap: Meter | None, wake: Callable[[], object] | None) -> None:
        before, self._waiting_on = self._waiting_on, cap
        if before is not None and before is not cap:
            del before.waiters[self]
            wake_first(before)
        if cap is not None and wake is not None:
            cap.waiters[self] = wake

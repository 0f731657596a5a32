"""Blocking store calls, such as taking a run, on threads where no hung tool can be ahead of them."""

import os
import threading
from collections import deque
from collections.abc import Callable

from agentguard._runtime.loop import running_loop
from agentguard._stores.protocol import Store

MAX_THREADS = 32
"""For each store, unless it has a ``parallel_calls`` of its own."""
IDLE_SECONDS = 0.1


class Errand:
    def __init__(self, store: Store, function: Callable[[], None]) -> None:
        self.loop = running_loop()
        self.done = self.loop.flag()
        self.error: BaseException | None = None
        self._function = function
        with _lock:
            (_desks.get(store) or _desks.setdefault(store, _Desk(store))).take(self)

    def run(self) -> None:
        try:
            self._function()
        except BaseException as error:
            self.error = error
        self.loop.call_soon(self.done.set)

    async def wait(self) -> None:
        with self.loop.real_work(takes_no_time=True):
            await self.done.wait()
        if self.error is not None:
            raise self.error


class _Desk:
    """One store's errands, first come first served."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: deque[Errand] = deque()
        self._arrived = threading.Condition(_lock)
        self._threads = self._idle = 0

    def take(self, errand: Errand) -> None:
        self._waiting.append(errand)
        self._arrived.notify()
        if len(self._waiting) > self._idle and self._threads < getattr(self._store, "parallel_calls", MAX_THREADS):
            self._threads += 1
            threading.Thread(target=self._serve, name="agentguard-run", daemon=True).start()

    def _serve(self) -> None:
        while errand := self._next():
            errand.run()

    def _next(self) -> Errand | None:
        with _lock:
            self._idle += 1
            self._arrived.wait_for(lambda: self._waiting, IDLE_SECONDS)
            self._idle -= 1
            if self._waiting:
                return self._waiting.popleft()
            self._threads -= 1
            if not self._threads:
                del _desks[self._store]
            return None


_lock = threading.Lock()
_desks: dict[Store, _Desk] = {}


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _desks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)

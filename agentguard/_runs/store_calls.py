"""Blocking store calls, such as taking a run, on threads where no hung tool can be ahead of them."""

import threading
import time
from collections import deque
from collections.abc import Callable

from agentguard._runtime.loop import running_loop
from agentguard._runtime.process import ExitStage, on_exit, on_fork, start_thread
from agentguard._stores.protocol import Store, outage_pauses
from agentguard._telemetry import metrics

_MOST_THREADS = 32
"""For each store, unless it has a ``parallel_calls`` of its own."""
_IDLE_SECONDS = 0.1
_EXIT_GRACE = 1.0


class StoreCall:
    """Starts as it is made, and goes on if its caller stops waiting."""

    def __init__(self, store: Store, operation: str, function: Callable[[], object]) -> None:
        self.loop = running_loop()
        self.done = self.loop.flag()
        self.has_ended = False
        self.error: BaseException | None = None
        self._store, self._operation, self._function = store, operation, function
        with _lock:
            self._threads = _threads.get(store) or _threads.setdefault(store, _StoreThreads(store))
            self._threads.take(self)

    def run(self) -> None:
        started = time.monotonic()
        try:
            self._function()
        except BaseException as error:
            self.error = error
        self.has_ended = True
        self.loop.call_soon(self.done.set)
        metrics.store_took(self._store.url, self._operation, time.monotonic() - started, self.error)

    async def wait(self) -> None:
        with self.loop.real_work(takes_no_time=True):
            await self.done.wait()
        if self.error is not None:
            raise self.error

    def leave_behind(self) -> None:
        """A store that is only slow gets a last moment as the process ends."""
        on_exit(ExitStage.WORKERS, _await_open_calls)

    def store_silent_for(self) -> float:
        """How long it is since the store last answered any such call, while this one is under way."""
        return time.monotonic() - self._threads.silent_since


class _StoreThreads:
    """One store's calls, first come first served."""

    def __init__(self, store: Store) -> None:
        self.silent_since = 0.0
        self._store = store
        self._waiting: deque[StoreCall] = deque()
        self._arrived = threading.Condition(_lock)
        self._count = self._idle = self._open = 0

    @property
    def is_busy(self) -> bool:
        return self._open > 0

    def take(self, call: StoreCall) -> None:
        if len(self._waiting) >= self._idle and self._count < getattr(self._store, "parallel_calls", _MOST_THREADS):
            start_thread("run", self._serve)
            self._count += 1
        if not self._open:
            self.silent_since = time.monotonic()
        self._open += 1
        self._waiting.append(call)
        self._arrived.notify()

    def _serve(self) -> None:
        call = self._next(ended=0)
        while call is not None:
            call.run()
            call = self._next(ended=1)

    def _next(self, *, ended: int) -> StoreCall | None:
        with _lock:
            if ended:
                self._open -= 1
                self.silent_since = time.monotonic()
            self._idle += 1
            self._arrived.wait_for(lambda: self._waiting, _IDLE_SECONDS)
            self._idle -= 1
            if self._waiting:
                return self._waiting.popleft()
            self._count -= 1
            if not self._count:
                del _threads[self._store]
            return None


_lock = threading.Lock()
_threads: dict[Store, _StoreThreads] = {}


def _await_open_calls() -> None:
    for _ in outage_pauses(_EXIT_GRACE):
        if not any(threads.is_busy for threads in list(_threads.values())):
            return


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _threads.clear()


on_fork(in_child=_forget)

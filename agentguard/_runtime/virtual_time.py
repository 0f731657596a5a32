"""An asyncio loop whose clock jumps ahead whenever everything that runs under it is waiting."""

from __future__ import annotations  # Naming one of anyio's classes would import it.

import asyncio
import selectors
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf, ulp
from typing import Any

import anyio

_TICK = 0.25
_SPIN = 128
_CREEP = 0.001


class _JumpingSelector(selectors.DefaultSelector):
    def __init__(self, patience: float) -> None:
        super().__init__()
        self.patience = patience
        self.threads: anyio.CapacityLimiter | None = None
        self._busy_turns = 0
        self._spinner: asyncio.Task[Any] | None = None
        self.now = 0.0
        self._waited = self._owed = self._crept_at = 0.0
        self.holds: dict[object, float] = {}
        """Real work under way, and the real time at which we stop waiting for it."""
        self.freezes: dict[object, float] = {}
        """The same for work during which the clock stands still."""
        self.dozing: dict[threading.Event, Callable[[], float]] = {}
        """Threads in one of our blocking waits: what wakes each, and when it is due. Each makes up for one hold."""
        self.lock = threading.Lock()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is not None and timeout <= 0:
            self._creep_if_spinning()
            return super().select(timeout)
        self._busy_turns, self._spinner = 0, None
        if self.threads is not None and self.threads.borrowed_tokens:
            self.holds.setdefault(self.threads, time.monotonic() + self.patience)
        else:
            self.holds.pop(self.threads, None)
        with self.lock:
            wakes = {wake: due() for wake, due in self.dozing.items()}
            for wake, due in wakes.items():
                if due <= self.now or wake.is_set():
                    del self.dozing[wake]
                    wake.set()
            due = min([inf if timeout is None else self.now + timeout, *(wakes[wake] for wake in self.dozing)])
            holds = sorted(self.holds.values(), reverse=True)[len(self.dozing) :]
            held, frozen = (max(ends, default=0.0) - time.monotonic() for ends in (holds, self.freezes.values()))
            if due != inf and held <= 0 and frozen <= 0 and len(wakes) == len(self.dozing):
                ready = super().select(0)
                if not ready:
                    self.now, self._waited, self._owed = due, 0.0, 0.0
                return ready
        if due == inf:
            return super().select(None)
        return self._wait_in_real_time(due, held, frozen)

    def _wait_in_real_time(self, due: float, held: float, frozen: float) -> list[tuple[selectors.SelectorKey, int]]:
        """Real work is charged in whole ticks, so that work which is quick takes no time however near a timer is."""
        counts = held > 0 >= frozen
        if counts and self._owed:
            ready = super().select(0)
        else:
            started = time.monotonic()
            ready = super().select(max(_CREEP, frozen if frozen > 0 else min(_TICK - self._waited, held)))
            if counts:
                ticks, self._waited = divmod(self._waited + time.monotonic() - started, _TICK)
                self._owed += ticks * _TICK
        if counts:
            self.now, self._owed = min(due, self.now + self._owed), max(0.0, self.now + self._owed - due)
        return ready

    def _creep_if_spinning(self) -> None:
        """A scope cancels again on every turn until its task gives in, so the loop never waits and never jumps."""
        self._busy_turns += 1
        if self._spinner is not None and not self._spinner.done() and self._spinner.cancelling():
            real = time.monotonic()
            # While real work is under way, no faster than the real clock.
            if real - self._crept_at >= _CREEP or real >= max([0.0, *self.holds.copy().values()]):
                self.now, self._crept_at = self.now + _CREEP, real
        elif self._busy_turns >= _SPIN and self._busy_turns.bit_count() == 1:
            self._spinner = next((task for task in asyncio.all_tasks() if task.cancelling() >= _SPIN // 4), None)


class VirtualEventLoop(asyncio.SelectorEventLoop):
    def __init__(self, patience: float) -> None:
        self._jumper = _JumpingSelector(patience)
        super().__init__(self._jumper)

    def watch_threads(self, limiter: anyio.CapacityLimiter) -> None:
        self._jumper.threads = limiter

    def time(self) -> float:
        return self._jumper.now

    @property
    def _clock_resolution(self) -> float:
        """asyncio runs the timers due before the time plus this. After 194 days, adding its nanosecond does nothing."""
        return max(1e-9, 2 * ulp(self._jumper.now))

    @_clock_resolution.setter
    def _clock_resolution(self, _: float) -> None:
        pass

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:  # type: ignore[override]
        def on_time() -> None:
            # The jump is a sum of floats, and may land just short.
            self._jumper.now = max(self._jumper.now, when)
            callback(*args)

        return super().call_at(when, on_time, context=context)

    @contextmanager
    def real_work(self, takes_no_time: bool, *, patience: float | None = None) -> Iterator[None]:
        jumper = self._jumper
        hold, holds = object(), jumper.freezes if takes_no_time else jumper.holds
        with jumper.lock:
            holds[hold] = time.monotonic() + (patience or jumper.patience)
        try:
            yield
        finally:
            with jumper.lock:
                del holds[hold]

    def doze(self, wake: threading.Event, due: Callable[[], float]) -> None:
        """From another thread: wait until ``wake`` is set or the clock reaches ``due()``, and let it jump meanwhile."""
        jumper = self._jumper
        with jumper.lock:
            jumper.dozing[wake] = due
        try:
            with suppress(RuntimeError):  # A closed loop's clock stands still.
                self.call_soon_threadsafe(int)
            wake.wait(_TICK)
        finally:
            with jumper.lock:
                jumper.dozing.pop(wake, None)

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        await super().shutdown_default_executor()  # The clock would jump to any timeout at once.

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        future = super().run_in_executor(executor, func, *args)
        self._jumper.holds[future] = time.monotonic() + self._jumper.patience
        future.add_done_callback(self._jumper.holds.pop)
        return future

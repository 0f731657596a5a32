"""A virtual clock: test an hour of timeouts in milliseconds."""

import asyncio
import selectors
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, TypeVarTuple

import anyio.to_thread

from agentguard._base import checks
from agentguard._base.checks import Seconds

__all__ = ["run"]

T = TypeVar("T")
Args = TypeVarTuple("Args")

_TICK = 0.25
_SPIN = 128
_CREEP = 0.001


def run(main: Callable[[*Args], Awaitable[T]], *args: *Args, patience: Seconds = 5) -> T:
    """Run ``main(*args)`` on an asyncio loop whose clock starts at 0 and jumps ahead whenever every task is waiting.

    Threads, processes and guarded requests are real, and take their real time, counted in whole quarters of a
    second. After ``patience`` real seconds one counts as hung, and the clock jumps again. Saving a step takes no time.
    """
    if not callable(main):
        raise TypeError("main must be an async function: pass main, not main()")
    seconds = checks.seconds("patience", patience)

    selector = _JumpingSelector(seconds)

    async def call() -> T:
        selector.threads = anyio.to_thread.current_default_thread_limiter()
        return await main(*args)

    with asyncio.Runner(loop_factory=lambda: _VirtualLoop(selector)) as runner:
        return runner.run(call())


class _JumpingSelector(selectors.DefaultSelector):
    def __init__(self, patience: float) -> None:
        super().__init__()
        self.patience = patience
        self.threads: anyio.CapacityLimiter | None = None
        self._busy_turns = 0
        self._spinner: asyncio.Task[Any] | None = None
        self.now = 0.0
        self._waited = self._crept_at = 0.0
        self.holds: dict[object, float] = {}
        """Real work under way, and the real time at which we stop waiting for it."""
        self.freezes: dict[object, float] = {}
        """The same for work during which the clock stands still."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is not None and timeout <= 0:
            self._creep_if_spinning()
            return super().select(timeout)
        self._busy_turns, self._spinner = 0, None
        if timeout is None:
            return super().select(timeout)
        if self.threads is not None and self.threads.borrowed_tokens:
            self.holds.setdefault(self.threads, time.monotonic() + self.patience)
        else:
            self.holds.pop(self.threads, None)
        held, frozen = (max(work.values(), default=0.0) - time.monotonic() for work in (self.holds, self.freezes))
        started = time.monotonic()
        ready = super().select(max(0.0, frozen, min(timeout - self._waited, held)))
        if not ready:
            self.now, self._waited = self.now + timeout, 0.0
        elif held > 0 >= frozen:
            # Work that keeps waking us, such as a trickling response, must still use up its budget.
            ticks, self._waited = divmod(self._waited + time.monotonic() - started, _TICK)
            self.now += min(timeout, ticks * _TICK)
        return ready

    def _creep_if_spinning(self) -> None:
        """A scope cancels again on every turn until its task gives in, so the loop never waits and never jumps."""
        self._busy_turns += 1
        if self._spinner is not None and not self._spinner.done() and self._spinner.cancelling():
            real = time.monotonic()
            # While real work is under way, no faster than the real clock.
            if real - self._crept_at >= _CREEP or real >= max([0.0, *self.holds.values(), *self.freezes.values()]):
                self.now, self._crept_at = self.now + _CREEP, real
        elif self._busy_turns >= _SPIN and self._busy_turns.bit_count() == 1:
            self._spinner = next((task for task in asyncio.all_tasks() if task.cancelling() >= _SPIN // 4), None)


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, selector: _JumpingSelector) -> None:
        self._jumper = selector
        super().__init__(self._jumper)

    def time(self) -> float:
        return self._jumper.now

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> asyncio.TimerHandle:  # type: ignore[override]
        def on_time() -> None:
            # The jump is a sum of floats, and may land just short.
            self._jumper.now = max(self._jumper.now, when)
            callback(*args)

        return super().call_at(when, on_time, context=context)

    @contextmanager
    def real_work(self, takes_no_time: bool) -> Iterator[None]:
        hold, holds = object(), self._jumper.freezes if takes_no_time else self._jumper.holds
        holds[hold] = time.monotonic() + self._jumper.patience
        try:
            yield
        finally:
            del holds[hold]

    async def shutdown_default_executor(self, timeout: float | None = None) -> None:
        await super().shutdown_default_executor()  # The clock would jump to any timeout at once.

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        future = super().run_in_executor(executor, func, *args)
        self._jumper.holds[future] = time.monotonic() + self._jumper.patience
        future.add_done_callback(self._jumper.holds.pop)
        return future

"""The running event loop's time, timers and tasks, found once per loop instead of once per call."""

from __future__ import annotations  # Naming one of anyio's classes would import it.

import asyncio
import contextvars
import functools
import sys
import threading
import time
from asyncio import _get_running_loop
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from math import inf
from typing import Any, Protocol

import anyio
import anyio.lowlevel

from agentguard._base.origins import EventOrigin
from agentguard._runtime.deadlines import Deadlines


class Interrupted(BaseException):
    """What a blocking wait raises when its budget runs out, where an event loop would cancel the task."""

    def __init__(self, error: Exception) -> None:
        self.error = error
        """What blocking code is to get in its place."""


class Timer(Protocol):
    def cancel(self) -> object: ...


class Flag(Protocol):
    def set(self) -> None: ...
    def is_set(self) -> bool: ...
    def wait(self) -> Awaitable[object]: ...


class OpenScope(Protocol):
    """What the watchdog reads of a budget that is open on a loop."""

    deadline: float
    detached: bool

    @property
    def parent(self) -> OpenScope | None: ...
    @property
    def call(self) -> EventOrigin | None: ...
    @property
    def path(self) -> str: ...


class Loop:
    """``now`` and ``call_soon`` work from any thread; the rest only on the loop."""

    now: Callable[[], float]
    flag: Callable[[], Flag]
    call_at: Callable[[float, Callable[[], object]], Timer]
    current_task: Callable[[], object]
    scope: type[anyio.CancelScope]
    """The back end's own class: ``anyio.CancelScope()`` would detect the back end on every call."""
    enter_scope: Callable[[float, bool, float], anyio.CancelScope]
    """Enter a budget's cancel scope, given its deadline, its shield and the time. ``forget_scope`` is for leaving."""
    forget_scope: Callable[[Any], None]
    virtual = False
    blocking = False
    """Whether it stands in for an event loop in blocking code. It then has no tasks and no ``scope``."""

    def __init__(self, native: Any, cancelled: type[BaseException]) -> None:
        self.native = native
        self.cancelled = cancelled
        self.thread = threading.get_ident()
        self.live: dict[OpenScope, object] = {}
        """Open budgets and their tasks, oldest first."""
        self.cleaning_up: set[object] = set()
        """Tasks that are late because they wait for clean-up callbacks."""
        self.watched = False

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    async def checkpoint(self) -> None:
        """Let a pending cancellation in, and other tasks run."""
        await anyio.lowlevel.checkpoint()

    def is_cancelling(self) -> bool:
        """Whether the next wait is cancelled too, as in an expired budget but not after ``task.cancel()``."""
        return self.blocking or anyio.current_effective_deadline() == -inf

    async def stop_if_cancelled(self) -> None:
        """Let a cancellation in that is only waiting for the next await. Otherwise no other task runs."""
        if not self.blocking:
            await anyio.lowlevel.checkpoint_if_cancelled()

    async def wait(self, flag: Flag, seconds: float = inf, *, shielded: bool = False) -> bool:
        """Wait at most ``seconds`` for ``flag``, and return whether it is set. ``shielded`` outlasts the budget."""
        with self.scope(deadline=self.now() + seconds, shield=shielded):
            await flag.wait()
        return flag.is_set()

    def call_soon(self, callback: Callable[..., object], *args: object) -> bool:
        """Returns false if the loop has ended."""
        raise NotImplementedError

    def spawn(self, function: Callable[[], Coroutine[Any, Any, None]], *, outlive: bool = False) -> None:
        """Run ``function``, which must not raise, with our context variables but outside our cancel scopes.

        With ``outlive``, the end of the loop waits for its shielded parts instead of cancelling them.
        """
        raise NotImplementedError

    def is_running(self, task: Any) -> bool:
        return False

    def real_work(self, *, takes_no_time: bool = False) -> AbstractContextManager[object]:
        """Wrap a wait for a thread, process or socket, so that a virtual clock does not jump past it.

        With ``takes_no_time``, for our own bookkeeping, the virtual clock does not move at all meanwhile.
        """
        return _NOTHING


_NOTHING = nullcontext()
_HUNG_AFTER = 5.0


class _AsyncioFlag:
    """An ``asyncio.Event`` at a third of the cost. Every saved step and every thread's result waits on one."""

    __slots__ = ("_loop", "_waiters")

    def __init__(self, native: asyncio.AbstractEventLoop) -> None:
        self._loop = native
        self._waiters: list[asyncio.Future[None]] | None = []

    def set(self) -> None:
        waiters, self._waiters = self._waiters, None
        for waiter in waiters or ():
            if not waiter.done():
                waiter.set_result(None)

    def is_set(self) -> bool:
        return self._waiters is None

    def wait(self) -> Awaitable[None]:
        waiter = self._loop.create_future()
        if self._waiters is None:
            waiter.set_result(None)
        elif self._waiters and self._waiters[-1].done():
            self._waiters[-1] = waiter  # A wait that is cancelled over and over must not pile up.
        else:
            self._waiters.append(waiter)
        return waiter


class _LastingTask(asyncio.Task[None]):
    def cancel(self, msg: object = None) -> bool:
        # asyncio.run cancels what is left while its loop is stopped, and then waits for it.
        return self.get_loop().is_running() and super().cancel(msg)


class _AsyncioLoop(Loop):
    def __init__(self, native: asyncio.AbstractEventLoop) -> None:
        super().__init__(native, asyncio.CancelledError)
        self.scope = type(anyio.CancelScope())
        self.now = time.monotonic if type(native).time is asyncio.BaseEventLoop.time else native.time
        self.flag = functools.partial(_AsyncioFlag, native)
        self.call_at = native.call_at
        self.current_task = functools.partial(asyncio.current_task, native)
        self.virtual = hasattr(native, "real_work")
        deadlines = Deadlines(native, self.now, exact=self.virtual)
        self.enter_scope, self.forget_scope = deadlines.enter, deadlines.forget
        self._tasks: set[asyncio.Task[None]] = set()

    def call_soon(self, callback: Callable[..., object], *args: object) -> bool:
        try:
            self.native.call_soon_threadsafe(callback, *args)
        except RuntimeError:
            return False
        return True

    def spawn(self, function: Callable[[], Coroutine[Any, Any, None]], *, outlive: bool = False) -> None:
        task = _LastingTask(function(), loop=self.native) if outlive else self.native.create_task(function())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def is_running(self, task: Any) -> bool:
        return bool(getattr(task.get_coro(), "cr_running", False))

    def real_work(self, *, takes_no_time: bool = False) -> AbstractContextManager[object]:
        return self.native.real_work(takes_no_time) if self.virtual else _NOTHING


class _TrioLoop(Loop):
    _holds = 0
    _threshold = inf

    def __init__(self, token: object) -> None:
        super().__init__(token, anyio.get_cancelled_exc_class())
        self.scope = type(anyio.CancelScope())
        self._trio = trio = sys.modules["trio"]
        clock = trio.lowlevel.current_clock()
        self.now = clock.current_time
        self.virtual = hasattr(clock, "autojump_threshold")  # trio.testing.MockClock
        self.flag = trio.Event
        self.enter_scope = lambda deadline, shield, now: self.scope(deadline=deadline, shield=shield).__enter__()
        self.forget_scope = lambda scope: None
        self.call_at = self._call_at
        self.current_task = trio.lowlevel.current_task

    def _call_at(self, when: float, callback: Callable[[], object]) -> Timer:
        timer: anyio.CancelScope = self._trio.CancelScope()

        async def wait() -> None:
            with timer:
                await self._trio.sleep_until(when)
                if not timer.cancel_called:
                    callback()

        self.spawn(wait)
        return timer

    def call_soon(self, callback: Callable[..., object], *args: object) -> bool:
        with suppress(self._trio.RunFinishedError):
            self.native.run_sync_soon(callback, *args)
            return True
        return False

    def spawn(self, function: Callable[[], Coroutine[Any, Any, None]], *, outlive: bool = False) -> None:
        self._trio.lowlevel.spawn_system_task(function, context=contextvars.copy_context())

    def is_running(self, task: Any) -> bool:
        return bool(getattr(task.coro, "cr_running", False))

    def real_work(self, *, takes_no_time: bool = False) -> AbstractContextManager[object]:
        return self._standing_still() if self.virtual and takes_no_time else _NOTHING

    @contextmanager
    def _standing_still(self) -> Iterator[None]:
        """Keep trio's mock clock from jumping, unless the work hangs."""
        clock = self._trio.lowlevel.current_clock()
        if not self._holds:
            self._threshold = clock.autojump_threshold
            clock.autojump_threshold = max(self._threshold, _HUNG_AFTER)
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            if not self._holds:
                clock.autojump_threshold = self._threshold


class _PerThread(threading.local):
    loop: Loop | None = None
    blocking: Loop | None = None
    """Set while blocking code drives a coroutine. Its ``native`` is the event loop that was running at the time."""


this_thread = _PerThread()


def native_loop() -> object:
    """The asyncio loop or the trio token of this thread, or None."""
    # asyncio exports this beside get_running_loop, whose error is slow for blocking code.
    native = _get_running_loop()
    if native is None and "trio" in sys.modules and (trio := sys.modules["trio"]) and trio.lowlevel.in_trio_task():
        return trio.lowlevel.current_trio_token()
    return native


def context_for_thread() -> contextvars.Context:
    """This context, less ``anyio.run``'s note of its back end, which would mislead a loop that starts there."""
    context = contextvars.copy_context()
    running = getattr(sys.modules.get("sniffio"), "current_async_library_cvar", None)
    if running is not None and running.get() is not None:
        context.run(running.set, None)
    return context


def find_loop() -> Loop | None:
    """This thread's event loop if one is running, or the stand-in for it in blocking code."""
    native = _get_running_loop() or native_loop()
    loop = this_thread.blocking or this_thread.loop
    if loop is not None and loop.native is native:
        return loop
    if native is None:
        return None
    loop = this_thread.loop
    if loop is None or loop.native is not native:
        if not isinstance(native, asyncio.AbstractEventLoop):
            loop = _TrioLoop(native)
        elif asyncio.current_task() is None:
            return None  # A bare callback, in which anyio cannot tell its back end.
        else:
            loop = _AsyncioLoop(native)
        this_thread.loop = loop
    return loop


def running_loop() -> Loop:
    loop = find_loop()
    if loop is None:
        raise RuntimeError("this must be awaited on asyncio, uvloop or trio. Blocking code uses agentguard.sync")
    return loop

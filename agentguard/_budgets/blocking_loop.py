"""Runs the library's coroutines with no event loop: each wait blocks the thread, so none of them ever suspends."""

import asyncio
import functools
import queue
import threading
import time
import weakref
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, suppress
from math import inf
from typing import Any, TypeVar

from agentguard._budgets.scope import Scope, current_scope
from agentguard._runtime.loop import Flag, Interrupted, Loop, Timer, context_for_thread, native_loop, this_thread
from agentguard._runtime.process import ExitStage, on_exit, start_thread
from agentguard._runtime.virtual_time import VirtualEventLoop

T = TypeVar("T")

_POLL = 0.05
"""How soon a blocked thread notices that its deadline was brought forward."""
_LONGEST = 0.1
"""Ctrl-C that the system hands to another thread does not wake the main one, which sees it only once it runs."""
_EXIT_GRACE = 5.0

_lasting: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def drive(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that waits only through ``Loop``, in this thread, and return its result."""
    outer = this_thread.blocking
    scope = current_scope()
    loop = this_thread.blocking = _own.loop if scope is None or scope.now is time.monotonic else _loop_for(scope)
    outer_native, loop.native = loop.native, native_loop()
    try:
        coroutine.send(None)
    except StopIteration as returned:
        result: T = returned.value
        return result
    except Interrupted as interruption:
        raise interruption.error from None
    finally:
        this_thread.blocking, loop.native = outer, outer_native
    coroutine.close()
    raise RuntimeError("blocking code was handed something to await, which needs an event loop")


def longest_pause(scope: Scope | None) -> float:
    """How long a blocked thread may go without looking up."""
    return _POLL if scope is not None and scope.reschedulable else _LONGEST


def _loop_for(scope: Scope) -> "BlockingLoop":
    virtual = getattr(scope.now, "__self__", None)
    if isinstance(virtual, VirtualEventLoop) and not virtual.is_closed() and virtual is not native_loop():
        return _VirtualBlockingLoop(virtual)
    return _own.loop


def delay_exit_for(thread: threading.Thread, delays: bool) -> None:
    if delays:
        _lasting.add(thread)
        on_exit(ExitStage.WORKERS, _await_lasting)
    else:
        _lasting.discard(thread)


def _await_lasting() -> None:
    give_up = time.monotonic() + _EXIT_GRACE
    for thread in list(_lasting):
        thread.join(max(0.0, give_up - time.monotonic()))


class _Flag:
    """Unlike an event loop's, it may be set from any thread."""

    __slots__ = ("_is_set", "waiter")

    def __init__(self) -> None:
        self._is_set = False
        self.waiter: BlockingLoop | None = None

    def set(self) -> None:
        self._is_set = True
        if self.waiter is not None and self.waiter.thread != threading.get_ident():
            self.waiter.call_soon(_nothing)

    def is_set(self) -> bool:
        return self._is_set

    async def wait(self) -> None:
        loop = this_thread.blocking
        assert isinstance(loop, BlockingLoop)
        loop.block(self)


def _nothing() -> None: ...


class _Timer:
    def __init__(self, timers: "set[_Timer]", when: float, callback: Callable[[], object]) -> None:
        self._timers, self.when, self.callback = timers, when, callback
        timers.add(self)

    def cancel(self) -> None:
        self._timers.discard(self)


class BlockingLoop(Loop):
    """One thread's. It has no tasks, and runs its timers and callbacks only while that thread waits."""

    blocking = True

    def __init__(self) -> None:
        super().__init__(None, Interrupted)
        self.now = time.monotonic
        self.flag = _Flag
        self.current_task = _nothing
        self._timers: set[_Timer] = set()
        self.call_at: Callable[[float, Callable[[], object]], Timer] = functools.partial(_Timer, self._timers)
        self._callbacks: queue.SimpleQueue[tuple[Callable[..., object], tuple[object, ...]]] = queue.SimpleQueue()

    async def sleep(self, seconds: float) -> None:
        self.block(None, seconds)

    async def checkpoint(self) -> None:
        self.block(None, 0.0)

    async def wait(self, flag: Flag, seconds: float = inf, *, shielded: bool = False) -> bool:
        return self.block(flag, seconds, shielded=shielded)

    def call_soon(self, callback: Callable[..., object], *args: object) -> bool:
        self._callbacks.put((callback, args))
        return True

    def spawn(self, function: Callable[[], Coroutine[Any, Any, None]], *, outlive: bool = False) -> None:
        """Tasks need a real event loop, so ``function`` gets one in another thread."""
        thread = start_thread("loop", context_for_thread().run, asyncio.run, function())
        if outlive:
            delay_exit_for(thread, True)

    def block(self, flag: Flag | None, seconds: float = inf, *, shielded: bool = False) -> bool:
        """Wait for ``flag`` or for ``seconds``. Raises ``Interrupted`` if the budget ends first."""
        scope = None if shielded else current_scope()
        give_up = self.now() + seconds
        if isinstance(flag, _Flag):
            flag.waiter = self
        callbacks = self._callbacks
        while True:
            while not callbacks.empty():
                callback, args = callbacks.get()
                callback(*args)
            until = min(give_up, self._run_timers()) if self._timers else give_up
            if flag is not None and flag.is_set():
                return True
            now = self.now()
            may_have_expired = scope is not None and (scope.reschedulable or scope.now() >= scope.deadline)
            if scope is not None and may_have_expired and (expired := scope.expired_scope()) is not None:
                raise Interrupted(expired.error())
            if now >= give_up:
                return False
            self._pause(now, until, scope)

    def _run_timers(self) -> float:
        """Run those that are due, and return when the next one is."""
        now = self.now()
        for timer in [timer for timer in self._timers if timer.when <= now]:
            timer.cancel()
            timer.callback()
        return min([inf, *(timer.when for timer in self._timers)])

    def _pause(self, now: float, until: float, scope: Scope | None) -> None:
        seconds = until - now
        if scope is not None:
            seconds = min(seconds, scope.expires_at() - scope.now())
        try:
            callback, args = self._callbacks.get(True, min(max(0.0, seconds), longest_pause(scope)))
        except queue.Empty:
            return
        callback(*args)


class _VirtualBlockingLoop(BlockingLoop):
    """For a thread under the virtual clock, which may jump while the thread waits."""

    virtual = True

    def __init__(self, host: VirtualEventLoop) -> None:
        super().__init__()
        self.now = host.time
        self._host = host
        self._wake = threading.Event()

    def call_soon(self, callback: Callable[..., object], *args: object) -> bool:
        super().call_soon(callback, *args)
        self._wake.set()
        return True

    def spawn(self, function: Callable[[], Coroutine[Any, Any, None]], *, outlive: bool = False) -> None:
        with suppress(RuntimeError):  # The test is over.
            asyncio.run_coroutine_threadsafe(function(), self._host)

    def real_work(self, *, takes_no_time: bool = False) -> AbstractContextManager[object]:
        return self._host.real_work(takes_no_time)

    def _pause(self, now: float, until: float, scope: Scope | None) -> None:
        self._host.doze(self._wake, lambda: until if scope is None else min(until, scope.expires_at()))
        self._wake.clear()


class _Own(threading.local):
    def __init__(self) -> None:
        self.loop = BlockingLoop()


_own = _Own()

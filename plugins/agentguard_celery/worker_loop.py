"""The event loop of a worker process. All its tasks share it, so a client that one opens still works in the next."""

import asyncio
import contextvars
import os
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from typing import Any, Generic, TypeVar

from celery._state import _task_stack
from celery.exceptions import ImproperlyConfigured, SoftTimeLimitExceeded
from celery.local import Proxy
from kombu.utils.compat import detect_environment

T = TypeVar("T")

TICK = 0.1
CLEAN_UP_SECONDS = 5.0

current_task: contextvars.ContextVar[Any] = contextvars.ContextVar("agentguard_celery.task", default=None)


def why_no_loop() -> str | None:
    """asyncio knows its running task by thread, so other greenlets of that thread would act in its name."""
    if (pool := detect_environment()) == "default":  # type: ignore[no-untyped-call]
        return None
    return f"async tasks and steps cannot run on Celery's {pool} pool: serve them with --pool=threads or prefork"


class _LoopThread:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._closing = False
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def call_soon(self, callback: Callable[[], object]) -> None:
        self.loop.call_soon_threadsafe(callback)
        with self._starting:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="agentguard-celery", daemon=True)
                self._thread.start()

    def close(self) -> None:
        self._closing = True
        self.call_soon(self.loop.stop)

    def _serve(self) -> None:
        # Celery keeps `current_task` for each thread, and this thread serves many tasks.
        _task_stack.push(Proxy(current_task.get))
        while not self._closing:
            with suppress(SystemExit, KeyboardInterrupt):  # From one task, which must not end the others.
                self.loop.run_forever()
        self.loop.close()


_by_process: dict[int, _LoopThread] = {}
"""A forked child has its parent's loop, but not the thread that runs it."""


class Job(Generic[T]):
    """One task's coroutine, as seen from the thread in which Celery called the task."""

    _result: T

    def __init__(self, function: Callable[[], Coroutine[Any, Any, T]]) -> None:
        if problem := why_no_loop():
            raise ImproperlyConfigured(problem)
        self._function = function
        self._ended = threading.Event()
        self._error: BaseException | None = None
        self._interruption: Exception | None = None
        self._host = _by_process.get(os.getpid()) or _by_process.setdefault(os.getpid(), _LoopThread())

    def run(self, tick: Callable[[], object] | None = None) -> T:
        """Run it with this thread's context variables, and call ``tick`` regularly until it ends."""
        # An eager call from inside another task blocks the loop that the other runs on, so it needs its own.
        nested = current_task.get() is not None and _has_running_task()
        if nested:
            self._host = _LoopThread()
        self._host.call_soon(self._start)
        try:
            self._wait(tick)
        except BaseException:
            self.cancel()
            self._ended.wait(CLEAN_UP_SECONDS)
            raise
        finally:
            if nested:
                self._host.close()
        if self._error is not None:
            raise self._error
        return self._result

    def cancel(self) -> None:
        self._host.call_soon(lambda: self._task.cancel())

    def _wait(self, tick: Callable[[], object] | None) -> None:
        while True:
            try:
                if self._ended.wait(tick and TICK):
                    return
                if tick is not None:
                    tick()
            except SoftTimeLimitExceeded as error:  # A signal raises it in this thread, but it is meant for the body.
                self._interruption = error
                self.cancel()

    def _start(self) -> None:
        self._task = asyncio.ensure_future(self._main())
        self._task.add_done_callback(self._finish)

    async def _main(self) -> None:
        try:
            self._result = await self._drive(self._function())
        except BaseException as error:
            self._error = error

    def _finish(self, task: "asyncio.Task[None]") -> None:
        if task.cancelled():  # Before its first turn.
            self._error = self._interruption or asyncio.CancelledError()
        self._ended.set()

    @types.coroutine
    def _drive(self, coroutine: Coroutine[Any, Any, T]) -> Generator[Any, None, T]:
        """``await coroutine``, except that the cancellation for a soft time limit arrives as Celery's own error."""
        error: BaseException | None = None
        while True:
            try:
                awaited = coroutine.send(None) if error is None else coroutine.throw(error)
            except StopIteration as done:
                return done.value  # type: ignore[no-any-return]
            error = None
            try:
                yield awaited
            except BaseException as thrown:
                error = thrown
                if isinstance(thrown, asyncio.CancelledError) and self._interruption is not None:
                    error, self._interruption = self._interruption, None
                    self._task.uncancel()


def _has_running_task() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False

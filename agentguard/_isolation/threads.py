"""Runs plain functions in threads that can be abandoned.

The threads are our own daemons: an abandoned one holds no place in a shared pool, and does not delay exit.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from math import inf
from typing import Any

from agentguard._base.errors import TooManyStrays
from agentguard._base.settings import settings
from agentguard._budgets.scope import current_scope, internal_scope
from agentguard._isolation.caller import blocked_caller
from agentguard._runtime.loop import Loop, context_for_thread, running_loop
from agentguard._runtime.process import on_fork, start_thread
from agentguard._runtime.stand_ins import stand_in_for, task_here
from agentguard._telemetry import metrics
from agentguard._telemetry.events import Stray, emit

IDLE_SECONDS = 0.5
"""How long a thread waits for more work before it ends."""


class Job:
    """One call in one thread."""

    result: Any = None
    error: BaseException | None = None
    finished = False
    abandoned = False
    hold: ExitStack | None = None
    """Keeps a virtual clock from jumping past it."""

    def __init__(self, loop: Loop, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]):
        self.loop = loop
        self.done = loop.flag()
        self.context = context_for_thread()
        self.call, self.caller = (function, args, kwargs), task_here(loop)
        # Expired when the caller leaves for any reason, so that check() in the thread raises.
        self.scope = internal_scope(reschedulable=True)

    def run(self) -> None:
        function, args, kwargs = self.call
        stand_in_for(self.caller)
        try:
            with self.scope:
                if not self.abandoned:
                    self.result = function(*args, **kwargs)
        except StopIteration as error:
            self.error = RuntimeError("the function raised StopIteration")
            self.error.__cause__ = error
        except BaseException as error:
            self.error = error


class _StepThread:
    def __init__(self, job: Job) -> None:
        self.job: Job | None = job
        self.wake = threading.Lock()
        self.wake.acquire()
        start_thread("step", self.serve)

    def serve(self) -> None:
        while (job := self.job) is not None:
            job.context.run(job.run)
            self.job = None
            job.finished = True
            _strays.discard(job)
            _idle[self] = None
            job.loop.call_soon(job.done.set)
            del job
            if not self.wake.acquire(timeout=IDLE_SECONDS) and _idle.pop(self, False) is False:
                self.wake.acquire()  # Taken off the idle list just now, so a job is on its way.


_idle: dict[_StepThread, None] = {}
_strays: set[Job] = metrics.strays


def stray_threads() -> int:
    """How many threads are still running a plain step whose caller has gone."""
    return len(_strays)


def start(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Job:
    """Start a job, which must then be given to ``finish`` or ``abandon``."""
    job = Job(running_loop(), function, args, kwargs)
    if job.loop.virtual:
        job.hold = ExitStack()
        job.hold.enter_context(job.loop.real_work())
    try:
        # The newest first, so that the surplus of a burst goes unused and ends.
        worker, _ = _idle.popitem()
    except KeyError:
        _StepThread(job)
    else:
        worker.job = job
        worker.wake.release()
    return job


async def finish(job: Job) -> Any:
    """Wait for a job's result. If cancelled, leave at once: the thread becomes a stray."""
    try:
        await job.done.wait()
    except BaseException:
        abandon(job)
        raise
    if job.hold is not None:
        job.hold.close()
    if job.error is not None:
        try:
            raise job.error
        finally:
            job.error = None
    return job.result


async def run_in_thread(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a plain function in a thread that sees the current budget and does not hold its caller past it."""
    return await finish(start(function, args, kwargs))


async def call_hook(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a plain or async function of the user's. A plain one runs in a thread, so it is held to the deadline too."""
    if is_async(function):
        return await function(*args, **kwargs)
    if runs_in_place():
        return await call_in_place(function, args, kwargs)
    return await resolve(await finish(start(function, args, kwargs)))


def runs_in_place() -> bool:
    """Whether a plain function gets no thread: its step says so, or blocking code has no deadline to be freed at."""
    scope = current_scope()
    if scope is not None and scope.call is not None and scope.call.inline:
        return True
    return running_loop().blocking and (scope is None or scope.expires_at() == inf)


async def call_in_place(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    caller = blocked_caller.get()
    if caller is not None and caller.is_waiting_for(running_loop()):
        return await resolve(await caller.call(functools.partial(function, *args, **kwargs)))
    return await resolve(function(*args, **kwargs))


def is_async(function: object) -> bool:
    """Whether calling it gives a coroutine, as far as that can be told without calling it."""
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def resolve(result: Any) -> Any:
    """A lambda, or a decorator's plain wrapper, may hand back a coroutine."""
    return await result if hasattr(type(result), "__await__") else result


def check_room() -> None:
    if len(_strays) >= settings.max_stray_threads:
        raise TooManyStrays(
            f"{len(_strays)} threads of timed-out steps are still running, which is the cap (max_stray_threads). "
            'Give the steps that hang isolate="process", which really ends them'
        )


def abandon(job: Job) -> None:
    job.abandoned = True
    job.scope.expire()
    if job.hold is not None:
        job.hold.close()
    _strays.add(job)
    if job.finished:
        _strays.discard(job)
        return
    scope = current_scope()
    emit(Stray(scope.path if scope else "", "thread", len(_strays)))


def _forget() -> None:
    _idle.clear()
    _strays.clear()


on_fork(in_child=_forget)

"""Runs an async function in a task of its own, so that its caller is freed even if it swallows cancellation."""

import asyncio
from collections.abc import Awaitable, Callable, Generator, Mapping
from typing import Any

from agentguard._budgets.scope import current_scope
from agentguard._runtime.loop import Loop, Timer, running_loop
from agentguard._telemetry.events import Stray, emit

CALLER_GRACE = 0.01
"""How long the caller waits for a cancelled task."""
TASK_GRACE = 0.5
"""How long the task then has to clean up in the background."""


class Abandoned(BaseException):
    """Thrown into a task that outlived its cancellation. ``except CancelledError`` does not catch it."""


_strays: set["_Task"] = set()


class _Task:
    result: Any = None
    error: BaseException | None = None
    cancelled = False
    overdue = False
    _native: "asyncio.Task[Any] | None" = None
    _timer: Timer | None = None

    def __init__(self, loop: Loop, call: Callable[[], Awaitable[Any]]) -> None:
        self.loop = loop
        self.call = call
        self.done = loop.flag()
        self._scope = loop.scope()

    async def run(self) -> None:
        task = self.loop.current_task()
        if isinstance(task, asyncio.Task):
            self._native = task
        try:
            with self._scope:
                if not self.cancelled:
                    self.result = await self
        except BaseException as error:
            self.error = error
        self._native = None
        if self._timer is not None:
            self._timer.cancel()
        _strays.discard(self)
        self.done.set()

    def __await__(self) -> Generator[Any, Any, Any]:
        """Pass everything between the loop and the coroutine, until it is overdue."""
        coroutine = self.call().__await__()
        resume: Callable[[Any], Any] = coroutine.send
        message = None
        while True:
            try:
                request = coroutine.throw(Abandoned()) if self.overdue else resume(message)
            except StopIteration as stop:
                return stop.value
            try:
                resume, message = coroutine.send, (yield request)
            except BaseException as error:
                resume, message = coroutine.throw, error

    def cancel(self) -> None:
        self.cancelled = True
        if self._native is not None:
            # Once, as asyncio libraries expect: a scope would cancel their clean-up too, and make it spin.
            self._native.cancel()
        else:
            self._scope.cancel()

    def abandon(self) -> None:
        def give_up() -> None:
            self.overdue = True
            self.cancel()
            emit(Stray(path, "task", len(_strays)))

        scope = current_scope()
        path = scope.path if scope else ""
        _strays.add(self)
        self._timer = self.loop.call_at(self.loop.now() + TASK_GRACE, give_up)


async def run_in_task(
    function: Callable[..., Awaitable[Any]], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> Any:
    loop = running_loop()
    task = _Task(loop, lambda: function(*args, **kwargs))
    loop.spawn(task.run)
    try:
        await task.done.wait()
    except BaseException:
        task.cancel()
        try:
            await loop.wait(task.done, CALLER_GRACE, shielded=True)
        finally:
            if not task.done.is_set():
                task.abandon()
        raise
    if task.error is not None:
        try:
            raise task.error
        finally:
            task.error = None
    return task.result

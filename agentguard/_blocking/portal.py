"""Runs what needs real tasks (scans, hedges, plans, streams, processes) on an event loop in another thread."""

import contextvars
import functools
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from agentguard._blocking.hosts import take_host
from agentguard._budgets.blocking_loop import drive
from agentguard._budgets.scope import current, internal_scope
from agentguard._isolation.caller import BlockedCaller, CallerLeft, blocked_caller
from agentguard._runtime.loop import context_for_thread, running_loop
from agentguard._runtime.stand_ins import stand_in_for, task_here
from agentguard._runtime.thread_pools import our_variables

T = TypeVar("T")

CLEAN_UP_SECONDS = 2.0
"""How long a caller that leaves, as on Ctrl-C, waits for the work to end its processes."""


class Portal:
    """An event loop for the length of one blocking operation. The caller's thread stays free of it."""

    def __init__(self, *, is_stream: bool = False) -> None:
        self._is_stream = is_stream
        self._is_clear = True
        """Whether nothing of this operation is left on the loop."""

    def __enter__(self) -> Self:
        drive(self._open())
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.caller.has_left = True
        self._host.give_back(reusable=self._is_clear)

    async def _open(self) -> None:
        waiting = running_loop()
        self._host = await take_host(waiting)
        self._host.begin(delays_exit=not self._is_stream)  # A program may end with a generator still open.
        self._loop = self._host.loop
        self.caller = BlockedCaller(waiting, self._loop)

    def call(self, function: Callable[[], Awaitable[T]]) -> T:
        """Await ``function()`` on the loop, inside the caller's budget and run."""
        return drive(self._call(function)).result()

    async def _call(self, function: Callable[[], Awaitable[T]]) -> Future[T]:
        waiting = running_loop()
        done, scope = waiting.flag(), internal_scope(reschedulable=True)
        outcome: Future[T] = Future()
        caller = task_here(waiting)
        changed: dict[contextvars.ContextVar[Any], object] = {}

        async def work() -> None:
            blocked_caller.set(self.caller)
            standing_in = stand_in_for(caller, self._loop)
            try:
                with scope:
                    result = await function()
                outcome.set_result(result)
            except BaseException as error:
                outcome.set_exception(error)
            standing_in.var.reset(standing_in)  # Or the task would refer to itself, and wait for the collector.
            changed.update(our_variables(contextvars.copy_context()))
            self._is_clear = not (self._is_stream or self._host.has_leftovers())
            waiting.call_soon(done.set)  # In line behind the callbacks that the work has sent.

        self.caller.waiting, self._is_clear = waiting, False
        try:
            self._loop.call_soon(context_for_thread().run, self._loop.spawn, work)
            # The work keeps to the deadline itself, and may have a partial result to return.
            await waiting.wait(done, shielded=True)
        except BaseException:
            self.caller.has_left = True
            scope.cancel(CallerLeft())
            await waiting.wait(done, CLEAN_UP_SECONDS, shielded=True)
            raise
        for variable, value in changed.items():
            if variable is not current:
                variable.set(value)  # As if the caller had awaited it: a run tracks which call came last.
        return outcome


def on_loop(function: Callable[..., Awaitable[T]], /, *args: object, **kwargs: object) -> T:
    with Portal() as portal:
        return portal.call(functools.partial(function, *args, **kwargs))


def iterate(stream: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    with Portal(is_stream=True) as portal:
        try:
            while True:
                try:
                    item = portal.call(stream.__anext__)
                except StopAsyncIteration:
                    return
                yield item
        except GeneratorExit:
            if not sys.is_finalizing():  # By then the loop's thread has been stopped.
                with internal_scope(detached=True):
                    portal.call(stream.aclose)
            raise

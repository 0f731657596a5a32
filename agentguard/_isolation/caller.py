"""The thread of blocking code whose work is running on an event loop elsewhere."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from typing import TypeVar

import anyio

from agentguard._budgets.api import check
from agentguard._runtime.loop import Loop

T = TypeVar("T")


class CallerLeft(Exception):
    """The blocked caller has gone, as on Ctrl-C."""


class BlockedCaller:
    """Has functions called where the caller's connections and transactions are."""

    def __init__(self, waiting: Loop, working: Loop) -> None:
        self.waiting = waiting
        self._working = working
        self.has_left = False

    @cached_property
    def _turn(self) -> "anyio.Lock":  # Naming the class would import it.
        """Made on the working loop, whose kind anyio goes by."""
        return anyio.Lock(fast_acquire=True)

    def tell(self, callback: Callable[..., object], *args: object) -> None:
        """Do not wait for the callback. If it raises, so does the caller's operation."""

        def call() -> None:
            if not self.has_left:
                callback(*args)

        self.waiting.call_soon(call)

    async def call(self, function: Callable[[], T]) -> T:
        done, context = self._working.flag(), contextvars.copy_context()
        outcome: Future[T] = Future()

        def call() -> None:
            try:
                context.run(check)
                outcome.set_result(context.run(function))
            except Exception as error:
                outcome.set_exception(error)
            finally:
                self._working.call_soon(done.set)

        async with self._turn:
            self.tell(call)
            # Shielded, since it stops only where it checks. Not for ever, since the caller may never get to it.
            while not await self._working.wait(done, 0.05, shielded=True) and not self.has_left:
                pass
        if not outcome.done():
            raise CallerLeft
        return outcome.result()

    def is_waiting_for(self, loop: Loop) -> bool:
        return loop is self._working and not self.has_left


blocked_caller: contextvars.ContextVar[BlockedCaller | None] = contextvars.ContextVar("blocked caller", default=None)

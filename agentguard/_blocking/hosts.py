"""Event loops in threads of their own. Starting one costs more than a quick call, so each waits a moment for more."""

import asyncio
import contextvars
import threading
from contextlib import suppress

from agentguard._budgets.blocking_loop import delay_exit_for
from agentguard._isolation.threads import IDLE_SECONDS
from agentguard._runtime.loop import Loop, running_loop
from agentguard._runtime.process import on_fork


class Host:
    """Serves one blocking operation at a time. Under the virtual clock, it is that clock's own loop."""

    loop: Loop

    def __init__(self) -> None:
        self._operations = 0
        self._thread: threading.Thread | None = None

    def begin(self, *, delays_exit: bool) -> None:
        self._operations += 1
        if self._thread is not None:
            delay_exit_for(self._thread, delays_exit)

    async def start(self, waiting: Loop) -> "Host":
        opened = waiting.flag()

        async def serve() -> None:
            loop = self.loop = running_loop()
            self._closed = loop.flag()
            self._thread = None if loop.virtual else threading.current_thread()
            opened.set()
            await (self._closed.wait() if loop.virtual else self._until_unwanted())

        contextvars.Context().run(waiting.spawn, serve)  # It must keep nothing of its first caller alive.
        await waiting.wait(opened, shielded=True)
        return self

    async def _until_unwanted(self) -> None:
        seen = self._operations
        while not await self.loop.wait(self._closed, IDLE_SECONDS / 2):
            if seen == self._operations and _idle.pop(self, False) is None:
                return
            seen = self._operations

    def has_leftovers(self) -> bool:
        """Asked by an operation's last task. Only the end of the loop would end the others."""
        return self._thread is None or len(asyncio.all_tasks()) > 2

    def give_back(self, *, reusable: bool) -> None:
        if reusable and self._thread is not None and self._thread.is_alive():
            delay_exit_for(self._thread, False)
            _idle[self] = None
        else:
            self.loop.call_soon(self._closed.set)


_idle: dict[Host, None] = {}
on_fork(in_child=_idle.clear)


async def take_host(waiting: Loop) -> Host:
    if not waiting.virtual:
        with suppress(KeyError):
            return _idle.popitem()[0]
    return await Host().start(waiting)

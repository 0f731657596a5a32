"""Sends a tool's heartbeats to its caller as progress."""

import dataclasses
import math
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from mcp.client import MCPMessage, SendNext

from agentguard.budgets import Budget, beat, current_budget, on_heartbeat
from agentguard_mcp.meta import amount

EVERY = 0.05
"""The seconds between notifications, however often the tool beats."""
_NUDGE = 1e-6


class Relay:
    done: float | None = None
    total: float | None = None
    sent = -math.inf
    has_news = False

    def __init__(self, budget: Budget, report: Callable[[float, float | None], Awaitable[None]]) -> None:
        self.budget, self.report = budget, report
        self._stopped = anyio.Event()
        on_heartbeat(budget, self._note)

    def _note(self, done: float | None, total: float | None, partial: object) -> None:
        """Called from any thread."""
        if done is not None:
            self.done = done
        if total is not None:
            self.total = total
        self.has_news = True

    def _next_value(self) -> float:
        self.has_news = False
        # The protocol wants every value above the last, also when the tool has only said that it is alive.
        self.sent = max(self.done or 0.0, self.sent + _NUDGE, math.nextafter(self.sent, math.inf))
        return self.sent

    async def outgoing(self, message: MCPMessage[Any], call_next: SendNext) -> dict[str, Any]:
        """A tool's own reports are heartbeats too, and make one rising sequence with ours."""
        if message.method == "notifications/progress":
            beat(current_budget() or self.budget)  # The tool's own, so that the server's idle limit hears of it.
            self.done, self.total = amount(message.params.get("progress")), amount(message.params.get("total"))
            if self.done is not None:
                message = dataclasses.replace(message, params={**message.params, "progress": self._next_value()})
        return await call_next(message)

    async def flush(self) -> None:
        if self.has_news:
            await self.report(self._next_value(), self.total)

    async def run(self) -> None:
        while not self._stopped.is_set():
            await self.flush()
            with anyio.move_on_after(EVERY):
                await self._stopped.wait()

    def stop(self) -> None:
        """Unlike cancelling ``run``, this lets a report that is under way arrive."""
        self._stopped.set()

"""The client's side: requests end with the budget, carry its time, and take progress as heartbeats."""

import copy
import functools
import itertools
from contextlib import suppress
from typing import Any

from mcp import MCPError
from mcp.client import Client, ClientMiddleware, MCPMessage, NotificationFilter, SendNext

import agentguard as ag
from agentguard.budgets import Budget, beat, current_budget, lend_spend
from agentguard.http import budget_hidden
from agentguard_mcp.meta import CAPS_KEY, SPENT_KEY, amount, entries_for


def _take_progress(budget: Budget, done: object, total: object) -> None:
    # Progress with no total may be a mere sign of life, which says nothing of when the work will end.
    if amount(total):
        beat(budget, amount(done), amount(total))
    else:
        beat(budget)


async def _send(message: MCPMessage[Any], call_next: SendNext) -> dict[str, Any]:
    # The transport's tasks take on this context. An expiry in one, from a guarded HTTP client, would end the session.
    with budget_hidden():
        return await call_next(message)


async def _call_tool(message: MCPMessage[Any], call_next: SendNext) -> dict[str, Any]:
    async with lend_spend(f"MCP tool {message.params.get('name')!r}") as loan:
        try:
            result = await _send(message.with_meta({CAPS_KEY: loan.caps}), call_next)
        except MCPError as error:
            if isinstance(error.data, dict) and SPENT_KEY in error.data:
                loan.settle(error.data[SPENT_KEY])
            raise
        meta = result.get("_meta")
        loan.settle(meta.get(SPENT_KEY) if isinstance(meta, dict) else None)
    return result


class _Requests:
    def __init__(self) -> None:
        self.waiting: dict[str, Budget] = {}
        """By progress token."""
        self.numbers = itertools.count()

    async def __call__(self, message: MCPMessage[Any], call_next: SendNext) -> dict[str, Any]:
        # A subscription is no call: it lasts for as long as its reader wants it.
        if message.is_notification or message.method == "subscriptions/listen" or current_budget() is None:
            return await _send(message, call_next)
        token = message.meta.get("progressToken", f"agentguard-{next(self.numbers)}")
        # A budget of its own, since the caller's may be another task's.
        with ag.budget() as budget:
            self.waiting[str(token)] = budget
            try:
                entries = {"progressToken": token, **entries_for(budget.remaining)}
                send = _call_tool if message.method == "tools/call" else _send
                result = await send(message.with_meta(entries), call_next)
            finally:
                self.waiting.pop(str(token), None)
        return result

    def notice(self, message: MCPMessage[Any]) -> MCPMessage[Any]:
        if message.method == "notifications/progress":
            params = message.params
            if (budget := self.waiting.get(str(params.get("progressToken")))) is not None:
                _take_progress(budget, params.get("progress"), params.get("total"))
        return message


def client_middleware() -> list[ClientMiddleware]:
    """What ``guard`` adds to a client, for a ``ClientSession(..., middleware=...)`` made by hand."""
    requests = _Requests()
    return [requests, NotificationFilter(requests.notice)]


def guard_client(client: Client) -> None:
    existing = list(client.middleware or ())
    if any(isinstance(each, _Requests) for each in existing):
        return
    with suppress(RuntimeError):
        client.session  # noqa: B018 - raises unless the client is connected
        raise ValueError("guard the client before entering it: async with guard(Client(...)) as client")
    if not existing and not client.extensions:
        # Middleware turns off the default cache, though not one given explicitly. Ours changes no result.
        client.cache = copy.copy(client.cache)
    client.middleware = [*existing, *client_middleware()]
    client.call_tool = _hearing_progress(client.call_tool)  # type: ignore[method-assign]


def _hearing_progress(call_tool: Any) -> Any:
    """A ``progress_callback`` replaces our token with one that middleware never sees, so join the callback."""

    @functools.wraps(call_tool)
    async def guarded(
        name: str, arguments: Any = None, read_timeout_seconds: Any = None, progress_callback: Any = None, **more: Any
    ) -> Any:
        budget = current_budget()

        async def on_progress(done: float, total: float | None, message: str | None) -> None:
            if budget is not None:
                _take_progress(budget, done, total)
            if progress_callback is not None:
                await progress_callback(done, total, message)

        callback = progress_callback if budget is None else on_progress
        return await call_tool(name, arguments, read_timeout_seconds, callback, **more)

    return guarded

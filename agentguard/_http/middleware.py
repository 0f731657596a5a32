"""ASGI middleware that runs each request under the time its caller has left."""

import contextvars
import math
import types
from collections.abc import Awaitable, Callable, Generator, MutableMapping
from contextlib import suppress
from typing import Any, TypeVar

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._base.errors import BudgetExceeded
from agentguard._budgets.api import budget
from agentguard._budgets.handle import scope_of
from agentguard._budgets.scope import Scope
from agentguard._http import headers
from agentguard._runtime.loop import Flag, Timer, running_loop
from agentguard._telemetry.spans import continue_trace

T = TypeVar("T")
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

GRACE = 0.01
"""How long after the deadline the 504 waits for a handler to stop."""


class BudgetMiddleware:
    """Continue the caller's budget and trace in each HTTP request, and answer 504 if the time runs out.

    The shortest valid one of ``agentguard-timeout-ms``, ``grpc-timeout`` and Envoy's header counts.

    Args:
        app: The ASGI app.
        max_seconds: The most that any request gets, and the limit of one that brings no deadline.
        name: The name of each request's budget.
    """

    def __init__(self, app: App, *, max_seconds: Seconds | None = None, name: str = "request") -> None:
        checks.function("app", app)
        self.app = app
        self.max_seconds = math.inf if max_seconds is None else checks.positive_seconds("max_seconds", max_seconds)
        self.name = checks.text("name", name)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        seconds, trace = headers.read_incoming(scope["headers"])
        seconds = min(seconds, self.max_seconds)
        limit = scope_of(budget(seconds, name=self.name))
        limit.reschedulable = seconds < self.max_seconds
        reply = _Reply(limit, self.max_seconds, receive, send)
        try:
            with continue_trace(trace), limit:
                reply.watch()
                await self.app(scope, reply.receive, reply.send)
        except BudgetExceeded:
            # Once a response has begun, only a broken connection tells the caller that it is not whole.
            if not limit.expired or (reply.begun and not reply.complete):
                raise
        finally:
            await reply.finish()


class _Reply:
    """Lets through either the app's response or the 504, never both."""

    begun = complete = withheld = False
    timing_out: Flag | None = None
    timer: Timer | None = None

    def __init__(self, limit: Scope, max_seconds: float, receive: Receive, send: Send) -> None:
        self.limit, self.max_seconds = limit, max_seconds
        self.loop = running_loop()
        self.outside = contextvars.copy_context()
        self._receive, self._send = receive, send

    def watch(self) -> None:
        """Answer on time even for a handler that cannot be stopped, such as one in a framework's thread."""
        if self.limit.deadline != math.inf:
            self.timer = self.loop.call_at(self.limit.deadline + GRACE, self._time_out)

    async def receive(self) -> Message:
        return await _awaited_in(self.outside.copy(), self._receive())

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start" and message["status"] == 500 and self.limit.expired:
            self.withheld = True  # The framework's page for the expiry.
        if self.withheld:
            return
        self.begun = True
        await _awaited_in(self.outside.copy(), self._send(message))
        if message["type"] in ("http.response.body", "http.response.pathsend") and not message.get("more_body"):
            self.complete = True
            if self.limit.reschedulable:
                self.limit.reschedule(self.max_seconds)  # The caller does not wait for background tasks.

    def _time_out(self) -> None:
        if not self.begun and self.timing_out is None and self.limit.expired:
            self.withheld, self.timing_out = True, self.loop.flag()
            self.outside.copy().run(self.loop.spawn, self._send_504)

    async def _send_504(self) -> None:
        assert self.timing_out is not None
        try:
            with suppress(Exception):  # The caller has probably gone, which each server says in its own way.
                await self._send(
                    {"type": "http.response.start", "status": 504, "headers": list(headers.TIMED_OUT_HEADERS)}
                )
                await self._send({"type": "http.response.body", "body": headers.TIMED_OUT_BODY})
        finally:
            self.timing_out.set()

    async def finish(self) -> None:
        if self.timer is not None:
            self.timer.cancel()
        self._time_out()
        if self.timing_out is not None:
            await self.timing_out.wait()


@types.coroutine
def _awaited_in(context: contextvars.Context, awaitable: Awaitable[T]) -> Generator[object, object, T]:
    """Await the server's ``receive`` or ``send`` outside our budget and span.

    uvicorn resumes reading inside them, and the connection's next request inherits the context in which it did.
    """
    steps = awaitable.__await__()
    step: Callable[[Any], Any] = steps.send
    value = None
    while True:
        try:
            signal = context.run(step, value)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        try:
            step, value = steps.send, (yield signal)
        except BaseException as error:
            step, value = steps.throw, error

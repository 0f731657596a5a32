"""WSGI middleware that runs each request under the time its caller has left."""

import contextvars
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._base.errors import BudgetExceeded
from agentguard._budgets.api import budget, check
from agentguard._http import headers
from agentguard._telemetry.spans import continue_trace


class WSGIBudgetMiddleware:
    """Continue the caller's budget and trace in each request to a Flask, Django or other WSGI app.

    The app stays in the server's thread, so it stops only at guarded calls and at ``check()``. The caller then gets
    a 504.

    Args:
        app: The WSGI app.
        max_seconds: The most that any request gets, and the limit of one that brings no deadline.
        name: The name of each request's budget.
    """

    def __init__(self, app: WSGIApplication, *, max_seconds: Seconds | None = None, name: str = "request") -> None:
        checks.function("app", app)
        self.app = app
        self.max_seconds = math.inf if max_seconds is None else checks.positive_seconds("max_seconds", max_seconds)
        self.name = checks.text("name", name)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        seconds, trace = headers.read_incoming(
            (name, value.encode("latin-1", "replace"))
            for name, key in _ENVIRON_KEYS.items()
            if (value := environ.get(key)) is not None
        )
        response = _Response(min(seconds, self.max_seconds), self.name, start_response)
        return response.context.run(response.begin, self.app, environ, trace)


_ENVIRON_KEYS = {name: "HTTP_" + name.decode().upper().replace("-", "_") for name in headers.INCOMING}


class _Response:
    """The budget stays open while the server reads the body, in a context that the server's own code never sees."""

    _begun = _timed_out = False
    _chunks: Iterator[bytes] = iter(())

    def __init__(self, seconds: float, name: str, start_response: StartResponse) -> None:
        self.context = contextvars.copy_context()
        self._budget = budget(seconds, name=name)
        self._start_response = start_response
        self._open = ExitStack()

    def begin(self, app: WSGIApplication, environ: WSGIEnvironment, trace: dict[str, str]) -> Iterable[bytes]:
        try:
            self._open.enter_context(continue_trace(trace))
            self._open.enter_context(self._budget)
            body = app(environ, self._start)
            # The server has shortcuts for these, and reading them runs none of the app's code.
            is_file = isinstance(wrapper := environ.get("wsgi.file_wrapper"), type) and isinstance(body, wrapper)
            if (is_file or type(body) in (list, tuple)) and not self._timed_out:
                self._open.close()
                return body
            if close := getattr(body, "close", None):
                self._open.callback(close)
            self._chunks = iter(body)
        except BaseException as error:
            self._fail(error)
        return self

    def _start(self, status: str, sent: list[tuple[str, str]], exc_info: Any = None) -> Callable[[bytes], object]:
        if status.startswith("500") and self._budget.expired and not self._begun:
            self._timed_out = True  # The framework's page for the expiry.
            self._start_504(exc_info)
            return lambda data: None
        write = self._start_response(status, sent, *([exc_info] if exc_info else []))

        def write_now(data: bytes) -> object:
            self._begun = True
            return write(data)

        return write_now

    def _start_504(self, exc_info: Any) -> None:
        sent = [(name.decode(), value.decode()) for name, value in headers.TIMED_OUT_HEADERS]
        self._start_response("504 Gateway Timeout", sent, *([exc_info] if exc_info else []))

    def _fail(self, error: BaseException) -> None:
        """Leave the budget with ``error``. Returns if that becomes a 504."""
        try:
            with self._open:
                raise error
        except BudgetExceeded as expiry:
            # Once a response has begun, only a broken connection tells the caller that it is not whole.
            if self._begun or not self._budget.expired:
                raise
            if not self._timed_out:
                self._timed_out = True
                self._start_504((type(expiry), expiry, expiry.__traceback__))

    def __iter__(self) -> Iterator[bytes]:
        while not self._timed_out and (chunk := self.context.run(self._next)) is not None:
            if not self._timed_out:
                self._begun = self._begun or bool(chunk)
                yield chunk
        if self._timed_out:
            yield headers.TIMED_OUT_BODY

    def _next(self) -> bytes | None:
        try:
            chunk = next(self._chunks, None)
            if chunk and self._begun:
                check()
        except BaseException as error:
            self._fail(error)
            return None
        return chunk

    def close(self) -> None:
        self.context.run(self._end)

    def _end(self) -> None:
        if not self._timed_out:
            self._open.close()
            return
        with suppress(BudgetExceeded), self._open:
            check()  # The framework has swallowed the expiry, and the budget must still report it.

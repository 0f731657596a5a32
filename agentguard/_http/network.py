"""httpcore network back ends whose connections keep to the current budget.

They raise httpcore's own timeouts, so that its pool cleans up as usual. ``core`` is httpcore or httpcore2.
"""

import socket
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio

from agentguard._budgets.api import beat
from agentguard._budgets.blocking import call_in_thread, capped_timeout, expired_scope, wait_until_expiry
from agentguard._budgets.scope import Scope, current_scope

UPLOAD_PIECE = 256 * 1024
"""The bytes of an upload that count as one heartbeat."""


class Proxy:
    """Hands on whatever its subclass does not define."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)


class SyncBackend(Proxy):
    def __init__(self, inner: Any, core: Any) -> None:
        super().__init__(inner)
        self.core = core

    def connect_tcp(self, *args: Any, timeout: float | None = None, **options: Any) -> "SyncStream":
        return self._connect(partial(self.inner.connect_tcp, *args, **options), timeout)

    def connect_unix_socket(self, *args: Any, timeout: float | None = None, **options: Any) -> "SyncStream":
        return self._connect(partial(self.inner.connect_unix_socket, *args, **options), timeout)

    def _connect(self, connect: Callable[..., Any], timeout: float | None) -> "SyncStream":
        budget, timed_out = current_scope(), self.core.ConnectTimeout
        if budget is None:
            return SyncStream(connect(timeout=timeout), self.core)
        while True:
            seconds = capped_timeout(budget, timeout)
            try:
                # In a thread, because a name lookup takes no timeout and each address gets a whole one.
                return SyncStream(call_in_thread(budget, partial(connect, timeout=seconds), timed_out), self.core)
            except timed_out:
                if seconds == timeout or expired_scope(budget) or not budget.reschedulable:
                    raise

    def sleep(self, seconds: float) -> None:
        budget = current_scope()
        if budget is not None and seconds >= budget.until_expiry():
            raise self.core.ConnectError("could not connect, and no time is left to try again")
        self.inner.sleep(seconds)


class SyncStream(Proxy):
    def __init__(self, inner: Any, core: Any, tls_layers: int = 0) -> None:
        super().__init__(inner)
        self.core = core
        self.tls_layers = tls_layers
        self.get_extra_info = inner.get_extra_info

    def read(self, max_bytes: int, timeout: float | None = None) -> Any:
        budget = current_scope()
        if budget is None:
            return self.inner.read(max_bytes, timeout)
        return wait_until_expiry(budget, timeout, partial(self.inner.read, max_bytes), self.core.ReadTimeout)

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        budget = current_scope()
        if budget is None or not buffer:
            self.inner.write(buffer, timeout)
        elif (sock := self.get_extra_info("socket")) is None or self.tls_layers > 1:
            call_in_thread(budget, partial(self.inner.write, buffer, timeout), self.core.WriteTimeout, sock)
        else:
            self._send_all(budget, sock, memoryview(buffer), timeout)

    def _send_all(self, budget: Scope, sock: socket.socket, unsent: memoryview, timeout: float | None) -> None:
        """httpcore's own write gives every send a whole timeout, and does not say how far it got."""

        def send(seconds: float) -> int:
            sock.settimeout(seconds)
            return sock.send(unsent[:UPLOAD_PIECE])

        try:
            while unsent := unsent[wait_until_expiry(budget, timeout, send, TimeoutError) :]:
                beat(budget)
        except TimeoutError as error:
            raise self.core.WriteTimeout(error) from error
        except OSError as error:
            raise self.core.WriteError(error) from error

    def start_tls(self, ssl_context: Any, server_hostname: str | None = None, timeout: float | None = None) -> Any:
        budget = current_scope()
        shake_hands = partial(self.inner.start_tls, ssl_context, server_hostname, timeout)
        if budget is None:
            secure = shake_hands()
        else:
            secure = call_in_thread(budget, shake_hands, self.core.ConnectTimeout, self.get_extra_info("socket"))
        return SyncStream(secure, self.core, self.tls_layers + 1)


class AsyncBackend(Proxy):
    async def connect_tcp(self, *args: Any, **options: Any) -> "AsyncStream":
        return AsyncStream(await self.inner.connect_tcp(*args, **options))

    async def connect_unix_socket(self, *args: Any, **options: Any) -> "AsyncStream":
        return AsyncStream(await self.inner.connect_unix_socket(*args, **options))


class AsyncStream(Proxy):
    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        self.read, self.get_extra_info = inner.read, inner.get_extra_info

    def write(self, buffer: bytes, timeout: float | None = None) -> Any:
        if len(buffer) > UPLOAD_PIECE and (budget := current_scope()) is not None and budget.reschedulable:
            return self._write_with_beats(budget, buffer, timeout)
        return self.inner.write(buffer, timeout)

    async def _write_with_beats(self, budget: Scope, buffer: bytes, timeout: float | None) -> None:
        for start in range(0, len(buffer), UPLOAD_PIECE):
            await self.inner.write(buffer[start : start + UPLOAD_PIECE], timeout)
            beat(budget)

    async def start_tls(self, *args: Any, **options: Any) -> "AsyncStream":
        try:
            return AsyncStream(await self.inner.start_tls(*args, **options))
        except anyio.get_cancelled_exc_class():
            # httpcore closes the socket after a failed handshake, but not after a cancelled one.
            with anyio.CancelScope(shield=True):
                await self.inner.aclose()
            raise

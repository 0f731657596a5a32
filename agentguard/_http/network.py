"""httpcore network back ends whose connections keep to the current budget.

They raise httpcore's own timeouts, so that its pool cleans up as usual. ``core`` is httpcore or httpcore2.
"""

import socket
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import anyio

from agentguard._budgets.api import beat
from agentguard._budgets.blocking import call_in_thread, capped_timeout, expired_scope, wait_until_expiry
from agentguard._budgets.scope import Scope, current_scope

UPLOAD_PIECE = 256 * 1024
"""The bytes of an upload that count as one heartbeat."""


def send_all(scope: Scope, sock: socket.socket, unsent: memoryview, timeout: float | None) -> None:
    """A client's own write gives every send a whole timeout, and does not say how far it got."""

    def send(seconds: float) -> int:
        sock.settimeout(seconds)
        return sock.send(unsent[:UPLOAD_PIECE])

    while unsent := unsent[wait_until_expiry(scope, timeout, send, TimeoutError) :]:
        beat(scope)


class Proxy:
    """Hands on whatever its subclass does not define."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)


class SyncBackend(Proxy):
    def __init__(self, inner: Any, core: ModuleType) -> None:
        super().__init__(inner)
        self.core = core

    def connect_tcp(self, *args: object, timeout: float | None = None, **options: object) -> "SyncStream":
        return self._connect(partial(self.inner.connect_tcp, *args, **options), timeout)

    def connect_unix_socket(self, *args: object, timeout: float | None = None, **options: object) -> "SyncStream":
        return self._connect(partial(self.inner.connect_unix_socket, *args, **options), timeout)

    def _connect(self, connect: Callable[..., Any], timeout: float | None) -> "SyncStream":
        scope, timed_out = current_scope(), self.core.ConnectTimeout
        if scope is None:
            return SyncStream(connect(timeout=timeout), self.core)
        while True:
            seconds = capped_timeout(scope, timeout)
            try:
                # In a thread, because a name lookup takes no timeout and each address gets a whole one.
                return SyncStream(call_in_thread(scope, partial(connect, timeout=seconds), timed_out), self.core)
            except timed_out:
                if seconds == timeout or expired_scope(scope) or not scope.reschedulable:
                    raise

    def sleep(self, seconds: float) -> None:
        scope = current_scope()
        if scope is not None and seconds >= scope.until_expiry():
            raise self.core.ConnectError("could not connect, and no time is left to try again")
        self.inner.sleep(seconds)


class SyncStream(Proxy):
    def __init__(self, inner: Any, core: ModuleType, tls_layers: int = 0) -> None:
        super().__init__(inner)
        self.core = core
        self.tls_layers = tls_layers
        self.get_extra_info = inner.get_extra_info

    def read(self, max_bytes: int, timeout: float | None = None) -> Any:
        scope = current_scope()
        if scope is None:
            return self.inner.read(max_bytes, timeout)
        return wait_until_expiry(scope, timeout, partial(self.inner.read, max_bytes), self.core.ReadTimeout)

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        scope = current_scope()
        if scope is None or not buffer:
            self.inner.write(buffer, timeout)
        elif (sock := self.get_extra_info("socket")) is None or self.tls_layers > 1:
            call_in_thread(scope, partial(self.inner.write, buffer, timeout), self.core.WriteTimeout, sock)
        else:
            try:
                send_all(scope, sock, memoryview(buffer), timeout)
            except TimeoutError as error:
                raise self.core.WriteTimeout(error) from error
            except OSError as error:
                raise self.core.WriteError(error) from error

    def start_tls(self, ssl_context: object, server_hostname: str | None = None, timeout: float | None = None) -> Any:
        scope = current_scope()
        shake_hands = partial(self.inner.start_tls, ssl_context, server_hostname, timeout)
        if scope is None:
            secure = shake_hands()
        else:
            secure = call_in_thread(scope, shake_hands, self.core.ConnectTimeout, self.get_extra_info("socket"))
        return SyncStream(secure, self.core, self.tls_layers + 1)


class AsyncBackend(Proxy):
    async def connect_tcp(self, *args: object, **options: object) -> "AsyncStream":
        return AsyncStream(await self.inner.connect_tcp(*args, **options))

    async def connect_unix_socket(self, *args: object, **options: object) -> "AsyncStream":
        return AsyncStream(await self.inner.connect_unix_socket(*args, **options))


class AsyncStream(Proxy):
    def __init__(self, inner: Any) -> None:
        super().__init__(inner)
        self.read, self.get_extra_info = inner.read, inner.get_extra_info

    def write(self, buffer: bytes, timeout: float | None = None) -> Any:
        if len(buffer) > UPLOAD_PIECE and (scope := current_scope()) is not None and scope.reschedulable:
            return self._write_with_beats(scope, buffer, timeout)
        return self.inner.write(buffer, timeout)

    async def _write_with_beats(self, scope: Scope, buffer: bytes, timeout: float | None) -> None:
        for start in range(0, len(buffer), UPLOAD_PIECE):
            await self.inner.write(buffer[start : start + UPLOAD_PIECE], timeout)
            beat(scope)

    async def start_tls(self, *args: object, **options: object) -> "AsyncStream":
        try:
            return AsyncStream(await self.inner.start_tls(*args, **options))
        except anyio.get_cancelled_exc_class():
            # httpcore closes the socket after a failed handshake, but not after a cancelled one.
            with anyio.CancelScope(shield=True):
                await self.inner.aclose()
            raise

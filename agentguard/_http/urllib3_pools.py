"""Makes the pools and sockets under a ``requests`` adapter keep to the current budget, by their public names."""

import copy
import io
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

from agentguard._budgets.api import beat
from agentguard._budgets.blocking import (
    call_in_thread,
    capped_timeout,
    expired_scope,
    wait_until_expiry,
)
from agentguard._budgets.blocking_loop import drive
from agentguard._budgets.scope import Scope, current_scope
from agentguard._http.network import Proxy, send_all
from agentguard._runtime.loop import running_loop

T = TypeVar("T")

_READ_BUFFER = 64 * 1024
"""Larger than the default, as each read from the socket also looks at the budget."""


class OutOfTime(Exception):
    """Carries the budget's error through urllib3, which would retry that as a socket's timeout."""


def _within(scope: Scope, wait: Callable[[], T]) -> T:
    try:
        return wait()
    except TimeoutError:
        if (blamed := expired_scope(scope)) is None:
            raise
        raise OutOfTime from blamed.error()


def adopt_adapter(adapter: Any) -> bool:
    """Returns false if it is not built on urllib3."""
    find_pool = getattr(adapter, "get_connection_with_tls_context", None)
    if find_pool is not None and getattr(find_pool, "func", None) is not _adopted_pool:
        adapter.close()  # Connections made before now could not be interrupted.
        adapter.get_connection_with_tls_context = partial(_adopted_pool, find_pool)
    return find_pool is not None


def _adopted_pool(find_pool: Callable[..., Any], *args: object, **options: object) -> object:
    pool = find_pool(*args, **options)
    if not isinstance(pool, _BudgetedPool):
        pool.ConnectionCls = _with_mixin(_BudgetedConnection, pool.ConnectionCls)
        pool.__class__ = _with_mixin(_BudgetedPool, pool.__class__)
    return pool


@cache
def _with_mixin(mixin: type, base: type) -> type:
    return base if issubclass(base, mixin) else type(base.__name__, (mixin, base), {})


class _PoolIsBusy(TimeoutError):
    pass


class _BudgetedPool:
    block: bool

    def urlopen(self, *args: object, **options: Any) -> object:
        urlopen, scope = super().urlopen, current_scope()  # type: ignore[misc]
        if scope is None or len(args) > 4:  # urllib3 calls itself so for a retry, with what it was given below.
            return urlopen(*args, **options)
        if getattr(options.get("retries"), "total", 0) != 0:
            retries = options["retries"] = copy.copy(options["retries"])
            retries.__class__ = _with_mixin(_BudgetedRetry, retries.__class__)
        if not self.block:
            return urlopen(*args, **options)

        def attempt(seconds: float) -> object:
            try:
                return urlopen(*args, **{**options, "pool_timeout": seconds})
            except sys.modules["urllib3"].exceptions.EmptyPoolError as error:
                raise _PoolIsBusy from error

        return _within(scope, partial(wait_until_expiry, scope, None, attempt, _PoolIsBusy))


class _BudgetedRetry:
    def sleep(self: Any, response: object = None) -> None:
        asked = self.respect_retry_after_header and response is not None and self.get_retry_after(response)
        scope = current_scope()
        assert scope is not None
        _within(scope, lambda: drive(_pause(asked or self.get_backoff_time())))


async def _pause(seconds: float) -> None:
    await running_loop().sleep(seconds)


class _BudgetedConnection:
    sock: Any
    timeout: float | None

    def connect(self) -> None:
        connect, scope, timeout = super().connect, current_scope(), self.timeout  # type: ignore[misc]
        if scope is None:
            connect()
        else:
            if not scope.reschedulable:
                self.timeout = capped_timeout(scope, timeout) + 1  # So that the thread ends soon after we have left.
            # In a thread, because a name lookup takes no timeout, and each address and each TLS read gets a whole one.
            _within(scope, partial(call_in_thread, scope, lambda: connect() or self, TimeoutError))
            self.timeout = timeout
        self.sock = _BudgetedSocket(self.sock)
        self.sock.settimeout(timeout)


class _BudgetedSocket(Proxy):
    _timeout: float | None = None

    def settimeout(self, timeout: float | None) -> None:
        self._timeout = timeout

    def gettimeout(self) -> float | None:
        return self._timeout

    def sendall(self, data: bytes) -> None:
        if (scope := current_scope()) is None:
            self.inner.settimeout(self._timeout)
            self.inner.sendall(data)
        else:
            _within(scope, partial(send_all, scope, self.inner, memoryview(data).cast("B"), self._timeout))

    def recv_into(self, buffer: object) -> int:
        def receive(seconds: float | None) -> int:
            self.inner.settimeout(seconds)
            count: int = self.inner.recv_into(buffer)
            return count

        if (scope := current_scope()) is None:
            return receive(self._timeout)
        count = _within(scope, partial(wait_until_expiry, scope, self._timeout, receive, TimeoutError))
        beat(scope)
        return count

    def makefile(self, *args: object, **options: object) -> io.BufferedReader:
        return io.BufferedReader(_SocketReader(self), _READ_BUFFER)


class _SocketReader(io.RawIOBase):
    """A socket's own file refuses to read again after a timeout, and we wait in several short ones."""

    def __init__(self, sock: _BudgetedSocket) -> None:
        self._sock = sock
        self._file = sock.inner.makefile("rb", 0)  # Keeps the socket open after its connection has let go.

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._file.fileno())

    def readinto(self, buffer: object) -> int:
        return self._sock.recv_into(buffer)

    def close(self) -> None:
        self._file.close()
        super().close()

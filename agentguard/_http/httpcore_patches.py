"""Every private name of httpx and httpcore that we use. tests/http/test_internals.py pins each.

A client that already exists offers no public way to its transports, nor a transport to its pool. Without them a
blocked socket cannot be interrupted, and the slots that httpcore loses cannot be won back.
"""

import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from agentguard._http.headers import TrustedHosts
from agentguard._http.network import AsyncBackend, SyncBackend

_POOL_NAMES = (
    "_assign_requests_to_connections",
    "_connections",
    "_network_backend",
    "_optional_thread_lock",
    "_requests",
)
_WRAPPER_DEPTH = 4


def library_of(thing: object, *names: str) -> ModuleType | None:
    """Which of the named packages ``thing``'s class comes from, or derives from; else ``None``."""
    packages = (cls.__module__.partition(".")[0] for cls in type(thing).__mro__)
    return next((sys.modules[package] for package in packages if package in names), None)


def _require(thing: object, *names: str) -> None:
    for name in names:
        if not hasattr(thing, name):
            package = sys.modules[type(thing).__module__.partition(".")[0]]
            raise RuntimeError(
                f"http.guard cannot work with {package.__name__} {getattr(package, '__version__', '')}: its "
                f"{type(thing).__name__} has no {name}. Upgrade agentguard, or install an earlier {package.__name__}"
            )


class _Router:
    """Stands in for the method by which a client picks the transport of each request, be it a proxy or a mount."""

    def __init__(self, pick: Callable[[object], object], wrap: Callable[[object, TrustedHosts], object]) -> None:
        self.trusted = TrustedHosts()
        self._pick, self._wrap = pick, wrap
        self._wrapped: dict[int, object] = {}  # Each holds its transport, so that no id is used again.

    def __call__(self, url: object) -> object:
        transport = self._pick(url)
        known = self._wrapped.get(id(transport))
        return known or self._wrapped.setdefault(id(transport), self._wrap(transport, self.trusted))


def wrap_transports(client: Any, wrap: Callable[[object, TrustedHosts], object]) -> TrustedHosts:
    """Send the client's requests through ``wrap(transport, trusted)``, unless that is already so."""
    _require(client, "_transport_for_url")
    if not isinstance(client._transport_for_url, _Router):
        client._transport_for_url = _Router(client._transport_for_url, wrap)
    router: _Router = client._transport_for_url
    return router.trusted


def adopt_pools(transport: object, depth: int = _WRAPPER_DEPTH) -> Iterator["PatchedPool"]:
    """Take charge of a transport's pools, also where it only wraps other transports, as for retries or caching."""
    for part in list(getattr(transport, "__dict__", {}).values()):
        core = library_of(part, "httpcore", "httpcore2")
        if core is not None and isinstance(part, core.ConnectionPool | core.AsyncConnectionPool):
            _require(part, *_POOL_NAMES)
            assign = part._assign_requests_to_connections
            yield assign if isinstance(assign, PatchedPool) else PatchedPool(part, core)
        elif depth and (hasattr(part, "handle_request") or hasattr(part, "handle_async_request")):
            yield from adopt_pools(part, depth - 1)


class PatchedPool:
    """Gives an httpcore pool our network back end, and stands in for its method that hands out connections."""

    def __init__(self, pool: Any, core: ModuleType) -> None:
        self.pool = pool
        self.assign = pool._assign_requests_to_connections
        self.to_close: list[Any] = []
        self.is_async = isinstance(pool, core.AsyncConnectionPool)
        with pool._optional_thread_lock:
            backend = pool._network_backend
            if self.is_async:
                pool._network_backend = AsyncBackend(backend)
            else:
                pool._network_backend = SyncBackend(backend, core)
                # Connections made before now could not be interrupted.
                self._drop_unused(lambda connection: True)
            pool._assign_requests_to_connections = self

    def __call__(self) -> list[Any]:
        """Returns the connections that the pool must close."""
        closing: list[Any] = self.assign()
        if self.to_close:
            closing, self.to_close = closing + self.to_close, []
        return closing

    def _drop_unused(self, is_lost: Callable[[Any], bool]) -> None:
        used = {request.connection for request in self.pool._requests}
        for connection in self.pool.connections:
            if connection not in used and is_lost(connection):
                self.pool._connections.remove(connection)
                self.to_close.append(connection)

    def recover(self, extensions: object) -> None:
        """Win back what the failed request with these ``extensions`` left behind, for those that are waiting."""
        with self.pool._optional_thread_lock:
            if self.is_async:
                # A native cancellation passes through httpcore's shield, and leaves the request on its list.
                self.pool._requests[:] = [r for r in self.pool._requests if r.request.extensions is not extensions]
            # A request that leaves between being given a connection and using it, or in a tunnel's handshake, leaves
            # that connection neither idle nor closed, and its slot taken for good (encode/httpcore#1093).
            self._drop_unused(lambda connection: not connection.is_idle() and not connection.is_closed())
            self.to_close = self()

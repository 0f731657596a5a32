"""Holds the exchanges of httpx and httpx2 to a budget. Each holds a scope around one wait, never around a yield."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from types import ModuleType
from typing import Any, TypeVar

import anyio

from agentguard._base.errors import AgentGuardError
from agentguard._budgets.api import beat
from agentguard._budgets.blocking import capped_timeout, expired_scope, wait_until_expiry
from agentguard._budgets.blocking_loop import drive
from agentguard._budgets.scope import Scope, current, current_scope, internal_scope
from agentguard._http import llm_sdks
from agentguard._http.exchange import BlockingBody, Body, HttpExchange
from agentguard._http.headers import TrustedHosts
from agentguard._http.httpcore_patches import adopt_pools
from agentguard._http.metering import Metering
from agentguard._http.network import Proxy
from agentguard._runtime.loop import Loop, find_loop

T = TypeVar("T")

_STAMPED = "agentguard.headers"
"""The extension that lists the headers we added, which a redirect or a second send must not carry over."""
_DESCRIBE_THE_BODY = ("content-length", "content-encoding", "transfer-encoding")


class _Transport(Proxy):
    def __init__(self, library: ModuleType, inner: object, trusted: TrustedHosts) -> None:
        super().__init__(inner)
        self.library, self.trusted = library, trusted
        self.pools = list(adopt_pools(inner))


class _HttpxExchange(HttpExchange):
    def __init__(self, request: Any, transport: _Transport) -> None:
        super().__init__()
        self.request, self._transport, self._library = request, transport, transport.library
        # A copy of its own, by which a pool also knows this request.
        self.extensions = request.extensions = dict(request.extensions)
        for name in self.extensions.pop(_STAMPED, ()):
            request.headers.pop(name, None)
        if self.scope is not None:
            self.check(self.scope)
            if request.method == "POST":
                url, is_read = request.url, isinstance(request.stream, self._library.ByteStream)
                content = request.read() if is_read else None
                self.metering = Metering.of(f"{url.scheme}://{url.netloc.decode()}", url.path, request.headers, content)

    def get_ready(self, scope: Scope) -> None:
        request, trusted = self.request, self._transport.trusted
        self.extensions[_STAMPED] = self.stamp(
            request.headers, scope, trusted=bool(trusted.patterns) and request.url.host in trusted
        )
        if self.metering is not None and (changes := self.metering.changes()) is not None:
            # A new request, so that a redirect or a second send starts from the caller's own.
            self.request = self._library.Request("POST", request.url, headers=request.headers, content=changes[0])
            self.request.headers.update(changes[1])
            self.request.extensions = self.extensions

    def answered(self, response: Any) -> Any:
        """Returns the response for the caller."""
        if self.scope is None:
            return response
        beat(self.scope)
        if response.status_code >= 400:
            llm_sdks.forbid_late_retry(self.request, response, self.scope)
        if self.metering is not None:
            encoding = None if response.is_closed else response.headers.get("content-encoding")
            decode = None if encoding in (None, "identity") else partial(self._decode, encoding)
            self.metering.answered(response.status_code, response.headers.get("content-type", ""), decode)
            if response.is_closed:  # A cache or a mock has read it already.
                shown = self.metering.feed(response.content) + self.metering.finish()
                if shown != response.content:
                    return self._with_content(response, shown)
        return response

    def _with_content(self, response: Any, content: bytes) -> Any:
        headers = [pair for pair in response.headers.multi_items() if pair[0] not in _DESCRIBE_THE_BODY]
        return self._library.Response(
            response.status_code, headers=headers, content=content, extensions=response.extensions
        )

    def _decode(self, encoding: str | None, content: bytes) -> bytes:
        decoded: bytes = self._library.Response(200, headers={"content-encoding": encoding}, content=content).content
        return decoded

    def for_caller(self, error: Exception) -> Exception:
        return llm_sdks.not_retried(self.request, error)

    def recover(self) -> None:
        for pool in self._transport.pools:
            pool.recover(self.extensions)

    def refuse(self, error: BaseException) -> None:
        """The request was not granted its hold."""
        if isinstance(error, Exception) and (final := self.for_caller(error)) is not error:
            raise final from error

    def fail(self, error: BaseException, scope: Scope | None) -> None:
        self.recover()
        if self.metering is not None:
            self.metering.fail(error)
        if isinstance(error, self._library.TransportError | AgentGuardError) and scope is not None:
            if (blamed := expired_scope(scope)) is not None:
                raise self.for_caller(blamed.error()) from error
            if isinstance(error, AgentGuardError):
                self.refuse(error)
            elif (final := llm_sdks.final_failure(self.request, error, scope, self._library)) is not None:
                raise final from error


@cache
def _body_class(body: type, base: type) -> type:
    """httpx and httpx2 each accept only streams that derive from their own base class."""
    return type(body.__name__, (body, base), {})


class SyncTransport(_Transport):
    """Sockets keep to the budget by themselves (see ``network``), which leaves the wait for a free one."""

    def handle_request(self, request: Any) -> object:
        exchange = _HttpxExchange(request, self)
        scope, metering = exchange.scope, exchange.metering
        if metering is not None and metering.claim is not None:
            try:
                metering.granted(drive(metering.claim.hold()))
            except BaseException as error:
                exchange.refuse(error)
                raise
        try:
            if scope is None:
                response = self.inner.handle_request(request)
            else:
                exchange.get_ready(scope)
                timeouts = request.extensions.get("timeout", {})
                attempt = partial(self._attempt, exchange, scope, timeouts)
                response = wait_until_expiry(scope, timeouts.get("pool"), attempt, self.library.PoolTimeout)
            response = exchange.answered(response)
        except BaseException as error:
            exchange.fail(error, scope)
            raise
        if not response.is_closed:
            response.stream = _body_class(SyncBody, self.library.SyncByteStream)(response.stream, exchange)
        return response

    def _attempt(self, exchange: _HttpxExchange, scope: Scope, timeouts: dict[str, Any], seconds: float) -> Any:
        limits = {**timeouts, "pool": seconds}
        if not self.pools:  # Its sockets are out of our reach, so timeouts are all we have.
            limits |= {name: capped_timeout(scope, timeouts.get(name)) for name in ("connect", "read", "write")}
        sent = exchange.request.extensions = {**exchange.extensions, "timeout": limits}
        try:
            return self.inner.handle_request(exchange.request)
        except self.library.PoolTimeout:
            exchange.recover()
            raise
        finally:
            exchange.request.extensions = exchange.extensions
            if self.pools:
                sent["timeout"] = timeouts  # An SDK may still change it, for the body.


class SyncBody(BlockingBody):
    def __init__(self, inner: Any, exchange: HttpExchange) -> None:
        super().__init__(exchange)
        self.inner = inner

    def __iter__(self) -> Iterator[bytes]:
        return self.read_within_budget(self.inner)

    def close(self) -> None:
        if self.exchange.metering is not None:
            self.exchange.metering.close()
        self.inner.close()


async def _within(scope: Scope | None, wait: Callable[[], Awaitable[T]]) -> T:
    """Wait under a scope of our own: ``scope``'s cancellation may be another task's, or behind a shield."""
    if scope is None:
        return await wait()
    token = current.set(scope)
    try:
        with internal_scope():
            return await wait()
    finally:
        current.reset(token)
    raise AssertionError("a scope that is not optional absorbs nothing")


async def _on_the_network(scope: Scope | None, loop: Loop | None, wait: Callable[[], Awaitable[T]]) -> T:
    with nullcontext() if loop is None else loop.real_work():
        return await _within(scope, wait)


def _needs_no_scope(scope: Scope | None, loop: Loop | None) -> bool:
    """Whether a bare wait will do: there is no budget, or its own cancellation reaches this task."""
    if loop is None or loop.virtual:
        return False
    return scope is None or (
        loop.live.get(scope) is loop.current_task() and anyio.current_effective_deadline() <= scope.deadline
    )


class AsyncTransport(_Transport):
    async def handle_async_request(self, request: Any) -> object:
        exchange = _HttpxExchange(request, self)
        scope, metering, loop, response = exchange.scope, exchange.metering, find_loop(), None
        is_reached = _needs_no_scope(scope, loop)

        async def hold() -> None:
            assert metering is not None and metering.claim is not None
            metering.granted(await metering.claim.hold())

        async def send() -> None:
            nonlocal response
            response = await self.inner.handle_async_request(exchange.request)

        if metering is not None and metering.claim is not None:
            try:
                await (hold() if is_reached else _within(scope, hold))
            except BaseException as error:
                metering.not_sent()
                exchange.refuse(error)
                raise
        try:
            if scope is not None:
                exchange.get_ready(scope)
            await (send() if is_reached else _on_the_network(scope, loop, send))
            response = exchange.answered(response)
        except BaseException as error:
            if response is not None:  # It came just as the time ran out.
                await _close(response, exchange)
            exchange.fail(error, scope)
            raise
        assert response is not None
        if not response.is_closed:
            response.stream = _body_class(AsyncBody, self.library.AsyncByteStream)(response.stream, exchange)
        return response


async def _close(stream: Any, exchange: _HttpxExchange) -> None:
    try:
        with anyio.CancelScope(shield=True):
            await stream.aclose()
    except BaseException:
        exchange.recover()
        raise


class AsyncBody(Body):
    """Not a generator, which an event loop would have to finalise if its reader broke off."""

    exchange: _HttpxExchange
    chunks: Any = None
    loop: Any = None
    reader: object = None
    """The task that the scope's own cancellation is known to reach."""
    _exhausted = False

    def __init__(self, inner: Any, exchange: _HttpxExchange) -> None:
        super().__init__(exchange)
        self.inner, self._metering = inner, exchange.metering

    def __aiter__(self) -> AsyncIterator[bytes]:
        self.chunks = aiter(self.inner)
        self._next = self.chunks.__anext__ if self._metering is None else partial(self._next_metered, self._metering)
        return self

    async def _next_metered(self, metering: Metering) -> bytes:
        if not self._exhausted:
            if (chunk := await anext(self.chunks, None)) is not None:
                return metering.feed(chunk)
            self._exhausted = True
            if rest := metering.finish():
                return rest
        raise StopAsyncIteration

    async def __anext__(self) -> bytes:
        scope = current_scope() or self.exchange.opener()
        try:
            if (
                scope is self.scope
                and self.reader is not None
                and self.reader is self.loop.current_task()
                and (scope is None or scope.now() < scope.deadline)
            ) or self._can_wait_bare(scope):
                chunk: bytes = await self._next()
            else:
                chunk = await _on_the_network(scope, self.loop, self._next)
        except StopAsyncIteration:
            raise
        except BaseException as error:
            await _close(self, self.exchange)
            self.exchange.fail(error, scope)
            raise
        if self.wants_beats and scope is not None:
            beat(scope)
        return chunk

    def _can_wait_bare(self, scope: Scope | None) -> bool:
        loop = self.loop = find_loop()
        if scope is None:
            self.scope = None
        else:
            self.prepare(scope)
        self.reader = loop.current_task() if loop is not None and _needs_no_scope(scope, loop) else None
        return self.reader is not None

    async def aclose(self) -> None:
        if self._metering is not None:
            self._metering.close()
        try:
            await self.inner.aclose()
            if getattr(self.chunks, "ag_frame", None) is not None and not self.chunks.ag_running:
                await self.chunks.aclose()
        except BaseException:
            self.exchange.recover()
            raise

"""The sync and async ways to hold an exchange to a budget. Each holds a scope around one wait, never a yield."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import anyio

from agentguard._budgets.api import beat
from agentguard._budgets.blocking import capped_timeout, wait_until_expiry
from agentguard._budgets.scope import Scope, current, current_scope
from agentguard._http.exchange import Exchange
from agentguard._http.httpcore_patches import adopt_pools
from agentguard._http.network import Proxy
from agentguard._runtime.loop import Loop, find_loop


@cache
def _body_class(body: type, base: type) -> type:
    """httpx and httpx2 each accept only streams that derive from their own base class."""
    return type(body.__name__, (body, base), {})


class _Transport(Proxy):
    def __init__(self, inner: Any, library: Any) -> None:
        super().__init__(inner)
        self.library = library
        self.pools = list(adopt_pools(inner))


class SyncTransport(_Transport):
    """Sockets keep to the budget by themselves (see ``network``), which leaves the wait for a free one."""

    def handle_request(self, request: Any) -> Any:
        exchange = Exchange(request, self.library, self.pools)
        budget = exchange.budget
        try:
            if budget is None:
                response = self.inner.handle_request(request)
            else:
                timeouts = request.extensions.get("timeout", {})
                attempt = partial(self._attempt, exchange, budget, timeouts)
                response = wait_until_expiry(budget, timeouts.get("pool"), attempt, self.library.PoolTimeout)
        except BaseException as error:
            exchange.fail(error, budget)
            raise
        exchange.answered(response)
        if not response.is_closed:
            response.stream = _body_class(SyncBody, self.library.SyncByteStream)(response.stream, exchange)
        return response

    def _attempt(self, exchange: Exchange, budget: Scope, timeouts: dict[str, Any], seconds: float) -> Any:
        limits = {**timeouts, "pool": seconds}
        if not self.pools:  # Its sockets are out of our reach, so timeouts are all we have.
            limits |= {name: capped_timeout(budget, timeouts.get(name)) for name in ("connect", "read", "write")}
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


class _Body:
    """Chunks may be tiny and many, so what a budget needs of each is worked out once, when a reader brings it."""

    budget: Scope | None = None
    wants_beats = False

    def __init__(self, inner: Any, exchange: Exchange) -> None:
        self.inner, self.exchange = inner, exchange

    def _prepare(self, budget: Scope) -> None:
        self.exchange.check(budget)
        if budget is not self.budget:
            self.budget = budget
            self.wants_beats = budget.reschedulable or any(outer.on_beat for outer in budget.lineage())


class SyncBody(_Body):
    def __iter__(self) -> Iterator[bytes]:
        chunks, exchange = iter(self.inner), self.exchange
        while True:
            budget, token = current_scope(), None
            if budget is None and (budget := exchange.opener()) is not None:
                token = current.set(budget)
            try:
                if budget is not None and (budget is not self.budget or budget.now() >= budget.deadline):
                    self._prepare(budget)
                chunk = next(chunks, None)
            except BaseException as error:
                self.close()
                exchange.fail(error, budget)
                raise
            finally:
                if token is not None:
                    current.reset(token)
            if chunk is None:
                return
            if self.wants_beats and budget is not None:
                beat(budget)
            yield chunk

    def close(self) -> None:
        self.inner.close()


async def _within(budget: Scope | None, loop: Loop | None, wait: Callable[[], Awaitable[Any]]) -> Any:
    """Wait under a scope of our own: ``budget``'s may be another task's, or behind a shield."""
    with nullcontext() if loop is None else loop.real_work():
        if budget is None:
            return await wait()
        scope = Scope()
        scope.internal = True
        token = current.set(budget)
        try:
            with scope:
                return await wait()
        finally:
            current.reset(token)


def _needs_no_scope(budget: Scope | None, loop: Loop | None) -> bool:
    """Whether a bare wait will do: there is no budget, or its own scope reaches this task."""
    if loop is None or loop.virtual:
        return False
    return budget is None or (
        loop.live.get(budget) is loop.current_task() and anyio.current_effective_deadline() <= budget.deadline
    )


class AsyncTransport(_Transport):
    async def handle_async_request(self, request: Any) -> Any:
        exchange = Exchange(request, self.library, self.pools)
        budget, loop, response = exchange.budget, find_loop(), None

        async def send() -> None:
            nonlocal response
            response = await self.inner.handle_async_request(request)

        try:
            await (send() if _needs_no_scope(budget, loop) else _within(budget, loop, send))
        except BaseException as error:
            if response is not None:  # It came just as the time ran out.
                await _close(response, exchange)
            exchange.fail(error, budget)
            raise
        assert response is not None
        exchange.answered(response)
        if not response.is_closed:
            response.stream = _body_class(AsyncBody, self.library.AsyncByteStream)(response.stream, exchange)
        return response


async def _close(stream: Any, exchange: Exchange) -> None:
    try:
        with anyio.CancelScope(shield=True):
            await stream.aclose()
    except BaseException:
        exchange.recover()
        raise


class AsyncBody(_Body):
    """Not a generator, which an event loop would have to finalise if its reader broke off."""

    chunks: Any = None
    loop: Any = None
    reader: object = None
    """The task that ``budget``'s own scope is known to reach."""

    def __aiter__(self) -> AsyncIterator[bytes]:
        self.chunks = aiter(self.inner)
        return self

    async def __anext__(self) -> Any:
        budget = current_scope() or self.exchange.opener()
        try:
            if (
                budget is self.budget
                and self.reader is not None
                and self.reader is self.loop.current_task()
                and (budget is None or budget.now() < budget.deadline)
            ) or self._can_wait_bare(budget):
                chunk = await self.chunks.__anext__()
            else:
                chunk = await _within(budget, self.loop, self.chunks.__anext__)
        except StopAsyncIteration:
            raise
        except BaseException as error:
            await _close(self, self.exchange)
            self.exchange.fail(error, budget)
            raise
        if self.wants_beats and budget is not None:
            beat(budget)
        return chunk

    def _can_wait_bare(self, budget: Scope | None) -> bool:
        loop = self.loop = find_loop()
        if budget is None:
            self.budget = None
        else:
            self._prepare(budget)
        self.reader = loop.current_task() if loop is not None and _needs_no_scope(budget, loop) else None
        return self.reader is not None

    async def aclose(self) -> None:
        try:
            await self.inner.aclose()
            if getattr(self.chunks, "ag_frame", None) is not None and not self.chunks.ag_running:
                await self.chunks.aclose()
        except BaseException:
            self.exchange.recover()
            raise

"""The sync and async ways to hold an exchange to a budget. Each holds a scope around one wait, never a yield."""

from collections import ChainMap
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import anyio

from agentguard.budgets import Budget, beat, current_budget
from agentguard.budgets.clock import Clock, find_clock
from agentguard.budgets.scope import current
from agentguard.http.exchange import Exchange
from agentguard.http.internals import adopt_pools
from agentguard.http.network import Proxy
from agentguard.http.waiting import capped, patiently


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
                response = patiently(budget, timeouts.get("pool"), attempt, self.library.PoolTimeout)
        except BaseException as error:
            exchange.fail(error, budget)
            raise
        exchange.answered(response)
        if not response.is_closed:
            response.stream = _body_class(SyncBody, self.library.SyncByteStream)(response.stream, exchange)
        return response

    def _attempt(self, exchange: Exchange, budget: Budget, timeouts: dict[str, Any], seconds: float) -> Any:
        limits = {"pool": seconds}
        if not self.pools:  # Its sockets are out of our reach, so timeouts are all we have.
            limits |= {name: capped(budget, timeouts.get(name)) for name in ("connect", "read", "write")}
        # A view, because an SDK may still change its read timeout once the headers are in.
        exchange.request.extensions = {**exchange.extensions, "timeout": ChainMap(limits, timeouts)}
        try:
            return self.inner.handle_request(exchange.request)
        except self.library.PoolTimeout:
            exchange.recover()
            raise
        finally:
            exchange.request.extensions = exchange.extensions


class SyncBody:
    def __init__(self, inner: Any, exchange: Exchange) -> None:
        self.inner, self.exchange = inner, exchange

    def __iter__(self) -> Iterator[bytes]:
        chunks, exchange = iter(self.inner), self.exchange
        while True:
            budget, token = current_budget(), None
            if budget is None and (budget := exchange.opener()) is not None:
                token = current.set(budget)
            try:
                if budget is not None:
                    exchange.check(budget)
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
            if budget is not None:
                beat(budget)
            yield chunk

    def close(self) -> None:
        self.inner.close()


async def _within(budget: Budget | None, clock: Clock | None, wait: Callable[[], Awaitable[Any]]) -> Any:
    """Wait under a scope of our own: ``budget``'s may be another task's, or behind a shield."""
    with nullcontext() if clock is None else clock.real_work():
        if budget is None:
            return await wait()
        scope = Budget()
        scope.quiet = True
        token = current.set(budget)
        try:
            with scope:
                return await wait()
        finally:
            current.reset(token)


def _cancels_us(budget: Budget, clock: Clock | None) -> bool:
    """Whether ``budget``'s own scope reaches this task, so that a wait needs no other."""
    return (
        clock is not None
        and not clock.virtual
        and clock.live.get(budget) is clock.current_task()
        and anyio.current_effective_deadline() <= budget.deadline
    )


class AsyncTransport(_Transport):
    async def handle_async_request(self, request: Any) -> Any:
        exchange = Exchange(request, self.library, self.pools)
        budget, clock, response = exchange.budget, find_clock(), None

        async def send() -> None:
            nonlocal response
            response = await self.inner.handle_async_request(request)

        try:
            await (send() if budget is not None and _cancels_us(budget, clock) else _within(budget, clock, send))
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


class AsyncBody:
    """Not a generator, which an event loop would have to finalise if its reader broke off."""

    chunks: Any = None
    held_by: Budget | None = None
    """The budget that is known to cancel the task that entered it, while that task reads."""

    def __init__(self, inner: Any, exchange: Exchange) -> None:
        self.inner, self.exchange = inner, exchange

    def __aiter__(self) -> AsyncIterator[bytes]:
        self.chunks = aiter(self.inner)
        return self

    async def __anext__(self) -> Any:
        exchange, clock = self.exchange, find_clock()
        budget = current_budget() or exchange.opener()
        try:
            if budget is not None:
                exchange.check(budget)
            if self._needs_nothing(budget, clock):
                chunk = await anext(self.chunks, None)
            else:
                chunk = await _within(budget, clock, partial(anext, self.chunks, None))
        except BaseException as error:
            await _close(self, exchange)
            exchange.fail(error, budget)
            raise
        if chunk is None:
            raise StopAsyncIteration
        if budget is not None:
            beat(budget)
        return chunk

    def _needs_nothing(self, budget: Budget | None, clock: Clock | None) -> bool:
        if budget is None or clock is None:
            return budget is None and (clock is None or not clock.virtual)
        if budget is self.held_by:
            return clock.live.get(budget) is clock.current_task()
        self.held_by = budget if _cancels_us(budget, clock) else None
        return self.held_by is not None

    async def aclose(self) -> None:
        try:
            await self.inner.aclose()
            if getattr(self.chunks, "ag_frame", None) is not None and not self.chunks.ag_running:
                await self.chunks.aclose()
        except BaseException:
            self.exchange.recover()
            raise

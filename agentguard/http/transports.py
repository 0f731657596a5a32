"""The sync and async ways to hold an exchange to a budget. Each holds a scope around one wait, never a yield."""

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
        limits = {**timeouts, "pool": seconds}
        if not self.pools:  # Its sockets are out of our reach, so timeouts are all we have.
            limits |= {name: capped(budget, timeouts.get(name)) for name in ("connect", "read", "write")}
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

    budget: Budget | None = None
    wants_beats = False

    def __init__(self, inner: Any, exchange: Exchange) -> None:
        self.inner, self.exchange = inner, exchange

    def _prepare(self, budget: Budget) -> None:
        self.exchange.check(budget)
        if budget is not self.budget:
            self.budget = budget
            self.wants_beats = budget.movable or any(outer.on_beat for outer in budget.lineage())


class SyncBody(_Body):
    def __iter__(self) -> Iterator[bytes]:
        chunks, exchange = iter(self.inner), self.exchange
        while True:
            budget, token = current_budget(), None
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


def _needs_no_scope(budget: Budget | None, clock: Clock | None) -> bool:
    """Whether a bare wait will do: there is no budget, or its own scope reaches this task."""
    if clock is None or clock.virtual:
        return False
    return budget is None or (
        clock.live.get(budget) is clock.current_task() and anyio.current_effective_deadline() <= budget.deadline
    )


class AsyncTransport(_Transport):
    async def handle_async_request(self, request: Any) -> Any:
        exchange = Exchange(request, self.library, self.pools)
        budget, clock, response = exchange.budget, find_clock(), None

        async def send() -> None:
            nonlocal response
            response = await self.inner.handle_async_request(request)

        try:
            await (send() if _needs_no_scope(budget, clock) else _within(budget, clock, send))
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
    clock: Any = None
    reader: object = None
    """The task that ``budget``'s own scope is known to reach."""

    def __aiter__(self) -> AsyncIterator[bytes]:
        self.chunks = aiter(self.inner)
        return self

    async def __anext__(self) -> Any:
        budget = current_budget() or self.exchange.opener()
        try:
            if (
                budget is self.budget
                and self.reader is not None
                and self.reader is self.clock.current_task()
                and (budget is None or budget.now() < budget.deadline)
            ) or self._can_wait_bare(budget):
                chunk = await self.chunks.__anext__()
            else:
                chunk = await _within(budget, self.clock, self.chunks.__anext__)
        except StopAsyncIteration:
            raise
        except BaseException as error:
            await _close(self, self.exchange)
            self.exchange.fail(error, budget)
            raise
        if self.wants_beats and budget is not None:
            beat(budget)
        return chunk

    def _can_wait_bare(self, budget: Budget | None) -> bool:
        clock = self.clock = find_clock()
        if budget is None:
            self.budget = None
        else:
            self._prepare(budget)
        self.reader = clock.current_task() if clock is not None and _needs_no_scope(budget, clock) else None
        return self.reader is not None

    async def aclose(self) -> None:
        try:
            await self.inner.aclose()
            if getattr(self.chunks, "ag_frame", None) is not None and not self.chunks.ag_running:
                await self.chunks.aclose()
        except BaseException:
            self.exchange.recover()
            raise

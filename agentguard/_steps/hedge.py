"""Races a second attempt against a slow first one."""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from agentguard._budgets.context import NOTHING
from agentguard._steps.attempt import Attempt
from agentguard._steps.tracing import attempt_ended


async def hedged(first: Attempt, run: Callable[[Attempt], Awaitable[Any]]) -> Any:
    """Return the first success. ``first`` stands for the pair afterwards."""
    spec = first.spec
    delay = await _delay(first)
    if delay is None or first.streams is not None:  # Two attempts cannot read one file.
        return await run(first)
    second = first.successor()
    second.hedged = True
    winners: list[tuple[Attempt, Any]] = []
    errors: list[Exception] = []
    waiting = anyio.CancelScope()

    async def race(attempt: Attempt) -> None:
        try:
            winners.append((attempt, await run(attempt)))
            group.cancel_scope.cancel()
        except Exception as error:
            errors.append(error)
            waiting.cancel()

    async def follow() -> None:
        with waiting:
            await anyio.sleep(delay)
        if not waiting.cancel_called and first.time_left > 0 and spec.quota.has_room():
            spec.quota.spend()
            await race(second)

    try:
        async with anyio.create_task_group() as group:
            group.start_soon(follow)
            await race(first)
    finally:
        if second.scope is not None:
            attempt_ended(first, "", None)
            attempt_ended(second, "", None)
    if not winners:
        if first.offered is NOTHING:
            first.offered = second.offered
        raise errors[0]
    winner, result = winners[0]
    first.provisional = winner.provisional
    return result


async def _delay(attempt: Attempt) -> float | None:
    hedge = attempt.spec.hedge
    if hedge != "p95" and hedge is not True:
        return hedge
    from agentguard._learning import live

    assert attempt.work is not None
    await live.prepare(attempt.work)
    estimate = live.forecast(attempt.work)
    return None if estimate is None else estimate.p95

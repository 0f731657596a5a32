"""Races further attempts against a slow first one."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import anyio

from agentguard._budgets.context import NOTHING
from agentguard._learning import live
from agentguard._runtime.loop import running_loop
from agentguard._steps.attempt import Attempt
from agentguard._steps.errors import is_transient
from agentguard._steps.tracing import attempt_ended

T = TypeVar("T")


async def hedged(first: Attempt, run: Callable[[Attempt], Awaitable[T]]) -> T:
    """Return the first success. Afterwards ``first`` stands for all the attempts that raced."""
    moments = await _moments(first)
    if first.work is not None:
        first.work.raced = bool(moments) and first.spec.hedge is True
    if not moments:
        return await run(first)
    spec, loop = first.spec, running_loop()
    began, racers = loop.now(), [first]
    winners: list[tuple[Attempt, T]] = []
    errors: list[Exception] = []
    waiting = anyio.CancelScope()

    async def race(attempt: Attempt) -> None:
        try:
            winners.append((attempt, await run(attempt)))
            group.cancel_scope.cancel()
        except Exception as error:
            errors.append(error)
            if len(errors) == len(racers) or not is_transient(error):
                waiting.cancel()

    async def start_races() -> None:
        with waiting:
            for moment in moments:
                await loop.sleep(max(0.0, began + moment - loop.now()))
                if waiting.cancel_called or winners or first.time_left <= 0 or not spec.quota.has_room():
                    return
                spec.quota.spend()
                if first.work is not None and first.work.raced:
                    live.hedge_timing(first.work).count_race()
                racers.append(racer := first.successor())
                racer.hedged, racer.last_partial = True, first.last_partial
                group.start_soon(race, racer)

    try:
        async with anyio.create_task_group() as group:
            group.start_soon(start_races)
            await race(first)
    finally:
        if any(racer.scope is not None for racer in racers[1:]):
            for racer in racers:
                attempt_ended(racer, "", None)
    if not winners:
        first.offered = next((racer.offered for racer in racers if racer.offered is not NOTHING), NOTHING)
        raise errors[0]
    winner, result = winners[0]
    first.provisional = winner.provisional
    return result


async def _moments(attempt: Attempt) -> Sequence[float]:
    """The seconds from now at which to start each race."""
    hedge, work = attempt.spec.hedge, attempt.work
    if hedge is None or attempt.streams is not None:  # Two attempts cannot read one file.
        return ()
    if hedge is not True and hedge != "p95":
        return (hedge,)
    assert work is not None
    await live.prepare(work)
    if (estimate := live.forecast(work)) is None:
        return ()
    return live.hedge_timing(work).moments(estimate, attempt.time_left) if hedge is True else (estimate.p95,)

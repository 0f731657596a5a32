"""Retries. tenacity is entered only after a first failure, so a call that succeeds never pays for it."""

import os
import random
from collections.abc import Awaitable, Callable
from math import inf
from typing import Any

import anyio
import tenacity

from agentguard._base.errors import BreakerOpen, CheckpointError, OutcomeUnknown, RunLocked, TooManyStrays, leaves
from agentguard._budgets import reports
from agentguard._isolation.threads import stray_threads
from agentguard._runtime.loop import running_loop
from agentguard._steps.attempt import Attempt
from agentguard._steps.errors import retry_after
from agentguard._steps.tracing import attempt_ended
from agentguard._telemetry import spans
from agentguard._telemetry.events import Retry, Stray, emit

MAX_BACKOFF = 60.0
MAX_RETRY_AFTER = 600.0
"""With no deadline to judge by, a server that asks for a longer wait than this is not waited for."""

_NEVER = (BreakerOpen, CheckpointError, OutcomeUnknown, RunLocked, TooManyStrays)
_EXHAUSTED = "_agentguard_exhausted"
_jitter = random.SystemRandom()  # Leaves the user's seeded generator alone, and differs between forked workers.


class Retries:
    """The attempts of one call after its first. ``attempt`` is always the latest."""

    def __init__(self, attempt: Attempt, run: Callable[[Attempt], Awaitable[Any]]) -> None:
        self.attempt = attempt
        self._run = run
        self._spec = attempt.spec
        self._now = running_loop().now
        self._error: Exception

    async def after(self, error: Exception) -> Any:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(self._worth_retrying),
            wait=self._wait,
            stop=self._stop,
            sleep=self._sleep,
            reraise=True,
        )
        async for trial in retrying:
            with trial:
                if trial.retry_state.attempt_number == 1:
                    raise error
                result = await self._again()
                self._spec.quota.balance += self.attempt.number - 2  # The failed retries were no outage.
                return result
        raise AssertionError("tenacity either raises or lets an attempt return")

    def _worth_retrying(self, error: BaseException) -> bool:
        if not isinstance(error, Exception) or not self.attempt.repeatable:
            return False
        if any(isinstance(leaf, _NEVER) or self._exhausted_inside(leaf) for leaf in leaves(error)):
            return False
        outer = self.attempt.outer
        self._error = error
        return (outer is None or outer.expired_scope() is None) and bool(self._spec.retries_on(error))

    def _wait(self, state: tenacity.RetryCallState) -> float:
        backoff = self._spec.backoff
        doubled = tenacity.wait_exponential(multiplier=backoff, max=max(backoff, MAX_BACKOFF))(state)
        return max(doubled * _jitter.uniform(0.75, 1.25), retry_after(self._error))

    def _stop(self, state: tenacity.RetryCallState) -> bool:
        spec, left = self._spec, self.attempt.time_left
        has_room = spec.quota.has_room(self._now)
        if self.attempt.number > 1:
            spec.quota.spend()
        stop = (
            state.attempt_number >= spec.attempts
            or state.upcoming_sleep >= left
            or (left == inf and retry_after(self._error) > MAX_RETRY_AFTER)
            or not has_room
        )
        if stop:
            self._give_up()
        return stop

    def _give_up(self) -> None:
        # The mark says where, as the same error object may be raised again by an unrelated call.
        around = [budget.identity for budget in self.attempt.outer.lineage()] if self.attempt.outer else []
        vars(self._error)[_EXHAUSTED] = os.getpid(), around  # vars() passes a frozen dataclass's guard.

    def _exhausted_inside(self, error: BaseException) -> bool:
        mark, scope = getattr(error, _EXHAUSTED, None), self.attempt.scope
        return mark is not None and scope is not None and (mark[0] != os.getpid() or scope.identity in mark[1])

    async def _sleep(self, seconds: float) -> None:
        attempt, error = self.attempt, self._error
        attempt.superseded = True
        attempt_ended(attempt, "retry", error)
        emit(Retry(attempt.path, attempt.number, seconds, error))
        await anyio.sleep(seconds)
        if attempt.span is not None:
            spans.add_past("wait", seconds, "ok", {})
        # Calls that failed together find out only now that the others' retries have not helped.
        if attempt.time_left <= 0 or not self._spec.quota.has_room(self._now):
            self._give_up()
            raise error

    async def _again(self) -> Any:
        previous = self.attempt
        attempt = self.attempt = previous.successor()
        attempt.number += 1
        if previous.job is not None and not previous.job.finished:
            emit(Stray(attempt.path, "thread", stray_threads(), overlaps_retry=True))
        if attempt.work is not None and previous.scope is not None and previous.scope.ended is not None:
            ending = reports.ending(previous.scope)
            if ending.cause == "limit":
                attempt.work.cut_at = ending.limit
        if attempt.entry is not None:
            attempt.entry.start_over()
        return await self._run(attempt)

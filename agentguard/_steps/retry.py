"""Whether and when a failed attempt is followed by another."""

from math import inf

import tenacity

from agentguard._base.jitter import jitter
from agentguard._budgets import reports
from agentguard._budgets.context import is_pause
from agentguard._isolation.threads import stray_threads
from agentguard._runtime.loop import running_loop
from agentguard._steps.attempt import Attempt
from agentguard._steps.errors import never_retried, retry_after
from agentguard._steps.quota import mark_exhausted, was_exhausted_inside
from agentguard._steps.tracing import attempt_ended
from agentguard._telemetry import spans
from agentguard._telemetry.events import Retry, Stray, emit

DEFAULT_BACKOFF = 1.0
MAX_BACKOFF = 60.0
MAX_RETRY_AFTER = 600.0
"""With no deadline to judge by, a server that asks for a longer wait than this is not waited for."""
FIRST_WAIT_SHARE = 0.02
"""Under a learned limit, the first wait takes at most this share of the time left."""


class Retries:
    """The decisions between the attempts of one call. ``attempts`` ends with the latest."""

    def __init__(self, attempts: list[Attempt]) -> None:
        self._attempts = attempts
        self._spec = attempts[-1].spec
        self._error: Exception

    def schedule(self) -> tenacity.AsyncRetrying:
        worth_retrying = tenacity.retry_if_exception(self._is_worth_retrying)
        return tenacity.AsyncRetrying(self._sleep, self._stop, self._wait, worth_retrying, reraise=True)

    def next_attempt(self) -> Attempt:
        previous = self._attempts[-1]
        attempt = self._attempts[-1] = previous.successor()
        attempt.number += 1
        if _has_stray(previous):
            emit(Stray(attempt.path, "thread", stray_threads(), overlaps_retry=True), attempt)
        if attempt.work is not None:
            attempt.work.cut_at = _cut_at(previous) or attempt.work.cut_at
        if attempt.journaled is not None and (inner := previous.inner_calls) is not None:
            attempt.journaled.retry(self._error, inner)
        return attempt

    def succeeded(self) -> None:
        self._spec.quota.balance += self._attempts[-1].number - 2  # The failed retries were no outage.

    def _is_worth_retrying(self, error: BaseException) -> bool:
        attempt = self._attempts[-1]
        if not isinstance(error, Exception) or not attempt.repeatable or never_retried(error) or is_pause(error):
            return False
        if was_exhausted_inside(error, attempt.scope) or (attempt.outer and attempt.outer.expired_scope()):
            return False
        self._error = error
        if not self._spec.retries_on(error):
            return False
        return attempt.streams is None or (not _has_stray(attempt) and attempt.streams.rewind())

    def _wait(self, state: tenacity.RetryCallState) -> float:
        spec, attempt = self._spec, self._attempts[-1]
        backoff = DEFAULT_BACKOFF if spec.backoff is None else spec.backoff
        wait = tenacity.wait_exponential(backoff, max(backoff, MAX_BACKOFF))(state) * jitter.uniform(0.75, 1.25)
        if spec.adaptive is not None and spec.backoff is None:
            # Our own cut says nothing against the service, and one error says little.
            if _cut_at(attempt) is not None:
                wait = 0.0
            elif attempt.number == 1:
                wait = min(wait, max(0.0, FIRST_WAIT_SHARE * attempt.time_left))
        return max(wait, retry_after(self._error))

    def _stop(self, state: tenacity.RetryCallState) -> bool:
        spec, attempt = self._spec, self._attempts[-1]
        has_room = spec.quota.has_room()
        if attempt.number > 1:
            spec.quota.spend()
        stop = (
            state.attempt_number >= spec.attempts
            or state.upcoming_sleep >= attempt.time_left
            or (attempt.time_left == inf and retry_after(self._error) > MAX_RETRY_AFTER)
            or not has_room
        )
        if stop:
            mark_exhausted(self._error, attempt.outer)
        return stop

    async def _sleep(self, seconds: float) -> None:
        attempt, error = self._attempts[-1], self._error
        attempt.supersede()
        attempt_ended(attempt, "retry", error)
        emit(Retry(attempt.path, attempt.number, seconds, error), attempt)
        await running_loop().sleep(seconds)
        if attempt.span is not None:
            spans.add_past("wait", seconds, "ok", {})
        # Calls that failed together find out only now that the others' retries have not helped.
        if attempt.time_left <= 0 or not self._spec.quota.has_room():
            mark_exhausted(error, attempt.outer)
            raise error


def _has_stray(attempt: Attempt) -> bool:
    return attempt.job is not None and not attempt.job.finished


def _cut_at(attempt: Attempt) -> float | None:
    """Its own limit, if that is what ended it."""
    if attempt.scope is None or attempt.scope.ended is None:
        return None
    ending = reports.ending(attempt.scope)
    return ending.limit if ending.cause == "limit" else None

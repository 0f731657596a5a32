"""What keeps an outage from becoming a storm: a quota that a step's calls share, and no retries of retries."""

import os
from collections.abc import Callable

from agentguard._base.error_facts import related
from agentguard._budgets.scope import Scope
from agentguard._steps.breaker import shared_clock

BURST = 50.0
PER_SUCCESS = 0.1
PER_SECOND = 1.0

_EXHAUSTED = "_agentguard_exhausted"


class RetryQuota:
    """A retry that fails, and every hedge, costs one. A call that succeeds in the end gives its retries back."""

    __slots__ = ("_at", "_now", "balance")

    def __init__(self) -> None:
        self.balance = BURST
        self._now: Callable[[], float] | None = None
        self._at = 0.0

    def has_room(self) -> bool:
        now = shared_clock()
        time = now()
        # Another clock is another test or another life of the program.
        self.balance = min(BURST, self.balance + (time - self._at) * PER_SECOND) if now == self._now else BURST
        self._now, self._at = now, time
        return self.balance >= 1

    def spend(self) -> None:
        self.balance = max(0.0, min(BURST, self.balance) - 1)


def mark_exhausted(error: Exception, outer: Scope | None) -> None:
    """Keep the steps around ``outer`` from retrying it. The same error may be raised again by an unrelated call."""
    around = [scope.identity for scope in outer.lineage()] if outer else []
    vars(error)[_EXHAUSTED] = os.getpid(), around  # vars() passes a frozen dataclass's guard.


def was_exhausted_inside(error: Exception, scope: Scope | None) -> bool:
    marks = (mark for link in related(error) if (mark := vars(link).get(_EXHAUSTED)) is not None)
    return scope is not None and any(pid != os.getpid() or scope.identity in around for pid, around in marks)

"""What is said of a scope: the text of its error, its row in history, and its span's attributes."""

from math import inf
from typing import Protocol

from agentguard._base.errors import BudgetExceeded, Reason
from agentguard._budgets.meters import Meter
from agentguard._budgets.protocols import AttemptLimit, Ending
from agentguard._budgets.timings import Timing, rounded, show
from agentguard._telemetry import conventions as names
from agentguard._telemetry.spans import Attributes

_PER_SECOND = 1e4
"""Spans give times to a tenth of a millisecond."""


class Reported(Protocol):
    """The part of ``Scope`` that reports read."""

    name: str | None
    seconds: float
    idle: float | None
    started: float | None
    ended: float | None
    deadline: float
    outcome: str
    reason: Reason | None
    explanation: str
    overran: bool
    partial: object
    attempt_limit: AttemptLimit | None
    meter: Meter | None

    @property
    def parent(self) -> "Reported | None": ...
    @property
    def cut_by(self) -> "Reported | None": ...
    @property
    def path(self) -> str: ...
    @property
    def limit(self) -> float: ...
    @property
    def elapsed(self) -> float: ...
    @property
    def timings(self) -> Timing: ...
    @property
    def identity(self) -> object: ...


def exceeded(scope: Reported, elapsed: float) -> BudgetExceeded:
    path = scope.path
    reason = scope.reason or "deadline"
    limit = scope.limit
    if reason == "idle" and scope.idle is not None:
        limit = scope.idle
        why = f"it was idle, with no heartbeat for {show(limit)}"
    elif reason == "stalled":
        why = "it stalled, using no CPU and doing no I/O"
    elif _cut_by_own_seconds(scope):
        limit = scope.seconds
        why = f"its {'learned ' if scope.attempt_limit else ''}limit of {show(limit)} ran out"
    elif scope.parent is not None and scope.reason is None:
        why = f"its limit of {show(limit)} ran out, which was its part of the time that {_title(scope.parent)} had left"
    else:
        why = "no time was left for it"
    message = f"{_title(scope)} timed out after {show(elapsed)}: {scope.explanation or why}."
    if spent := scope.timings.summary():
        message += f" The time went to {spent}."
    return BudgetExceeded(
        message, path=path, reason=reason, limit=limit, elapsed=elapsed, partial=scope.partial, token=scope.identity
    )


def _title(scope: Reported) -> str:
    path = scope.path
    if scope.name is not None:
        return f"budget {path!r}"
    return f"a budget in {path!r}" if path else "a budget"


def _cut_by_own_seconds(scope: Reported) -> bool:
    return scope.started is not None and scope.deadline >= scope.started + scope.seconds


def ending(scope: Reported, action: str = "") -> Ending:
    """How history sees it. What ``share`` or ``reserve`` cut was cut by the parent, and says little of the work."""
    outcome, cause = scope.outcome, ""
    if scope.cut_by is not None:
        cause = "parent"
    elif outcome == "timeout":
        if scope.reason in ("idle", "stalled"):
            cause = scope.reason
        elif _cut_by_own_seconds(scope):
            cause = "limit"
        else:
            outcome, cause = "cancelled", "parent"
    return Ending(scope.elapsed, outcome, None if scope.seconds == inf else scope.seconds, cause, action)


def attributes(scope: Reported) -> Attributes:
    """For the span of a budget that has ended: its limit, what was left of it, and whose limit cut it."""
    assert scope.ended is not None
    facts: Attributes = {}
    if scope.deadline != inf:
        facts[names.LIMIT] = scope.seconds if _cut_by_own_seconds(scope) else rounded(scope.limit, _PER_SECOND)
        facts[names.REMAINING] = rounded(scope.deadline - scope.ended, _PER_SECOND)
    if (attempt_limit := scope.attempt_limit) is not None:
        facts[names.P50] = rounded(attempt_limit.p50, _PER_SECOND)
        facts[names.P95] = rounded(attempt_limit.p95, _PER_SECOND)
        facts[names.SOURCE] = attempt_limit.source
    if (blamed := scope if scope.outcome == "timeout" else scope.cut_by) is not None:
        facts.update({names.CUT_BY: blamed.path, names.REASON: blamed.reason or "deadline"})
    if scope.overran:
        facts[names.OVERRUN] = rounded(scope.ended - scope.deadline, _PER_SECOND)
    if scope.meter is not None:
        facts.update(scope.meter.span_attributes())
    return facts


def error_type(scope: Reported | None, error: BaseException | None) -> str | None:
    if isinstance(error, Exception):
        return type(error).__name__
    return BudgetExceeded.__name__ if scope is not None and scope.cut_by is not None else None

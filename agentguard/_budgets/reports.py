"""What a budget tells the world as it ends: its error, events, span, history and timings."""

from math import inf
from typing import TYPE_CHECKING

from agentguard._base.errors import BudgetExceeded
from agentguard._budgets import timings
from agentguard._budgets.protocols import Ending
from agentguard._budgets.timings import show
from agentguard._telemetry import conventions as names
from agentguard._telemetry.events import Degraded, Overrun, Timeout, emit
from agentguard._telemetry.spans import Attributes

if TYPE_CHECKING:
    from agentguard._budgets.scope import Scope

NOTICEABLY_LATE = 0.25
"""Seconds past the deadline at which even work that was interrupted counts as having overrun."""


def exceeded(budget: "Scope") -> BudgetExceeded:
    assert budget.started is not None
    elapsed = budget.now() - budget.started
    path = budget.path
    reason = budget.reason or "deadline"
    limit = budget.limit
    if reason == "idle" and budget.idle is not None:
        limit = budget.idle
        why = f"it was idle, with no heartbeat for {show(limit)}"
    elif reason == "stalled":
        why = "it stalled, using no CPU and doing no I/O"
    elif _cut_by_own_seconds(budget):
        limit = budget.seconds
        why = f"its {'learned ' if budget.attempt_limit else ''}limit of {show(limit)} ran out"
    elif budget.parent is not None and budget.reason is None:
        why = (
            f"its limit of {show(limit)} ran out, which was its part of the time that {_title(budget.parent)} had left"
        )
    else:
        why = "no time was left for it"
    message = f"{_title(budget)} timed out after {show(elapsed)}: {budget.explanation or why}."
    if spent := budget.timings.summary():
        message += f" The time went to {spent}."
    return BudgetExceeded(
        message, path=path, reason=reason, limit=limit, elapsed=elapsed, partial=budget.partial, token=budget.identity
    )


def _title(budget: "Scope") -> str:
    path = budget.path
    if budget.name is not None:
        return f"budget {path!r}"
    return f"a budget in {path!r}" if path else "a budget"


def _cut_by_own_seconds(budget: "Scope") -> bool:
    return budget.started is not None and budget.deadline >= budget.started + budget.seconds


def ending(budget: "Scope", action: str = "") -> Ending:
    """How history sees it. What ``share`` or ``reserve`` cut was cut by the parent, and says little of the work."""
    outcome, cause = budget.outcome, ""
    if budget.cut_by is not None:
        cause = "parent"
    elif outcome == "timeout":
        if budget.reason in ("idle", "stalled"):
            cause = budget.reason
        elif _cut_by_own_seconds(budget):
            cause = "limit"
        else:
            outcome, cause = "cancelled", "parent"
    return Ending(budget.elapsed, outcome, None if budget.seconds == inf else budget.seconds, cause, action)


def attributes(budget: "Scope") -> Attributes:
    """For the span of a budget that has ended: its limit, what was left of it, and whose limit cut it."""
    assert budget.ended is not None
    facts: Attributes = {}
    if budget.deadline != inf:
        facts[names.LIMIT] = budget.seconds if _cut_by_own_seconds(budget) else round(budget.limit, 4)
        left = budget.deadline - budget.ended  # Cut to four places below, where round() would be slow.
        facts[names.REMAINING] = left * 1e4 // 1 / 1e4 if left > 0 else 0.0
    if (attempt_limit := budget.attempt_limit) is not None:
        facts.update({names.P50: round(attempt_limit.p50, 4), names.P95: round(attempt_limit.p95, 4)})
        facts[names.SOURCE] = attempt_limit.source
    if (blamed := budget if budget.outcome == "timeout" else budget.cut_by) is not None:
        facts.update({names.CUT_BY: blamed.path, names.REASON: blamed.reason or "deadline"})
    if budget.overran:
        facts[names.OVERRUN] = round(budget.ended - budget.deadline, 4)
    return facts


def overrun(budget: "Scope") -> None:
    """Report the innermost budget that is late, which names the culprit, and not again for those around it."""
    assert budget.ended is not None
    if budget.overran or budget.internal:
        return
    for outer in budget.lineage():
        if outer.loop is budget.loop and outer.now() >= outer.deadline:
            outer.overran = True
    emit(Overrun(budget.path, budget.ended - budget.deadline))


def timed_out(budget: "Scope", error: BudgetExceeded) -> None:
    assert budget.started is not None and budget.ended is not None
    if budget.ended - max(budget.deadline, budget.started) > NOTICEABLY_LATE:
        overrun(budget)
    if budget.internal:
        return
    emit(Timeout(error.path, error.reason, error.limit, error.elapsed))
    if budget.optional:
        if budget.call is not None:
            budget.call.degrade()
        emit(Degraded(error.path, "skipped", error))


def tell_parent(budget: "Scope", parent: "Scope") -> None:
    if parent.tally is None:
        parent.tally = {}
    if budget.name is None:
        timings.merge(parent.tally, budget.tally or {})
        return
    took = budget.ended - budget.started  # type: ignore[operator]
    timings.add(parent.tally, budget.name, took, 1, budget.outcome in ("timeout", "cancelled"), budget.tally)
    if parent.reschedulable and budget.outcome == "ok":
        expected = (
            budget.attempt_limit.p50 if budget.attempt_limit and budget.attempt_limit.source != "default" else None
        )
        stage = next((outer for outer in parent.lineage() if outer.name is not None), parent)
        if stage.attempt_limit is not None and stage.ended is None:
            _follow(stage, stage.attempt_limit.pace(stage.elapsed, took, expected))


def progressed(budget: "Scope", done: float | None, total: float | None) -> None:
    if budget.attempt_limit is not None and budget.ended is None:
        _follow(budget, budget.attempt_limit.revise(budget.elapsed, done, total))


def _follow(budget: "Scope", seconds: float) -> None:
    if seconds != budget.seconds:
        budget.reschedule(seconds)


def closed(budget: "Scope", error: BaseException | None) -> None:
    """End a named budget's span and history. A step does this for its attempts."""
    if budget.attempt_limit is not None and not budget.refused:
        failed = budget.outcome in ("timeout", "error")
        action = "skipped" if budget.optional and budget.outcome == "timeout" else "raised" if failed else ""
        budget.attempt_limit.close(ending(budget, action))
    if budget.span is not None:
        budget.span.end(budget.outcome, error_type(budget, error), attributes(budget))


def error_type(budget: "Scope | None", error: BaseException | None) -> str | None:
    if isinstance(error, Exception):
        return type(error).__name__
    return BudgetExceeded.__name__ if budget is not None and budget.cut_by is not None else None

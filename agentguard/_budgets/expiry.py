"""How a budget ends when not on time: whose expiry it was, and what its block then raises or absorbs."""

import asyncio
import inspect
from math import inf
from typing import TYPE_CHECKING

import anyio

from agentguard._base.errors import BudgetExceeded, leaves
from agentguard._budgets import reports
from agentguard._telemetry import spans

if TYPE_CHECKING:
    from agentguard._budgets.scope import Scope

_MAX_CAUSES = 8


def enter_expired(budget: "Scope") -> None:
    """Refuse to start, unless it is optional and the lack of time is its own."""
    blamed = budget.expired_scope() or budget.limiting_scope()
    if blamed is budget and budget.optional:
        budget.reason = "deadline"
        return
    budget.ended = budget.started
    budget.refused = True
    budget.unlink()
    if blamed is not budget:
        budget.outcome, budget.cut_by = "cancelled", blamed
        raise blamed.error()
    if budget.traced and spans.recording():
        budget.span = spans.Span(budget.name or "", {})
    raise _time_out(budget)


def leave_late(budget: "Scope") -> bool:
    """The body returned after the deadline: it swallowed the cancellation, or nothing could interrupt it."""
    if budget.cancel_scope is None:
        interrupted = budget.reason is not None and budget.optional
    else:
        interrupted = budget.cancel_scope.cancel_called and not budget.cancelled_during_save
    if interrupted:
        return _end_expired(budget, budget.expired_scope() or budget.limiting_scope(), None)
    reports.overrun(budget)
    budget.close()
    return False


def leave_by(budget: "Scope", error: BaseException) -> bool:
    """The body raised. Returns whether the block absorbs it."""
    scope = budget.cancel_scope
    cancelled = budget.loop.cancelled if budget.loop else ()
    blamed = None
    if all(isinstance(leaf, cancelled) or _is_expiry_around(budget, leaf) for leaf in leaves(error)):
        blamed = budget.expired_scope() or (
            budget.limiting_scope() if scope is not None and scope.cancel_called else None
        )
    if blamed is not None and blamed.cancel_scope is not None and blamed.loop is budget.loop and blamed.ended is None:
        # Its timer may be a moment behind ours, and our scope must not catch what is its to catch.
        blamed.cancel_scope.cancel()

    left: BaseException | None = error
    if scope is not None:
        try:
            if scope.__exit__(type(error), error, error.__traceback__):
                left = None
        except BaseExceptionGroup as rest:
            left = rest
        if blamed is not None and scope.cancel_called and nobody_asked_for(left):
            left = None
    if left is None or (blamed is not None and all(_is_expiry_around(budget, leaf) for leaf in leaves(left))):
        return _end_expired(budget, blamed or budget.limiting_scope(), error)

    if isinstance(left, Exception):
        budget.outcome = "error"
    else:
        budget.outcome, budget.cut_by = "cancelled", blamed
    budget.close(left)
    if left is not error:
        raise left
    return False


def nobody_asked_for(error: BaseException | None) -> bool:
    """An ``asyncio.timeout`` that fires together with our scope leaves a cancellation that neither of them catches."""
    if not isinstance(error, asyncio.CancelledError) or (task := asyncio.current_task()) is None:
        return False
    return task.cancelling() == 0 and anyio.current_effective_deadline() != -inf


def _is_expiry_around(budget: "Scope", error: BaseException | None) -> bool:
    """Whether it is the expiry of this budget or an enclosing one, even if a library has wrapped it."""
    for _ in range(_MAX_CAUSES):
        if isinstance(error, BudgetExceeded):
            return any(outer.identity is error.token for outer in budget.lineage())
        if not isinstance(error, Exception):
            break
        error = error.__cause__
    return False


def _end_expired(budget: "Scope", blamed: "Scope", cause: BaseException | None) -> bool:
    if blamed is not budget:
        budget.outcome, budget.cut_by = "cancelled", blamed
        budget.close()
        if isinstance(cause, BudgetExceeded) and cause.token is blamed.identity:
            return False
        raise blamed.error() from cause
    error = _time_out(budget)
    if budget.optional:
        return True
    raise error from cause


def _time_out(budget: "Scope") -> BudgetExceeded:
    budget.outcome = "timeout"
    error = budget.error()
    reports.timed_out(budget, error)
    budget.close(error)
    if budget.on_timeout is not None:
        can_await = budget.hook_result is not None
        budget.hook_result = budget.on_timeout(error)
        if inspect.iscoroutine(budget.hook_result) and not can_await:
            budget.hook_result.close()
            raise TypeError("an async on_timeout needs `async with budget(...)`") from error
    return error

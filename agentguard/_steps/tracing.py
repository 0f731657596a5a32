"""What a call leaves behind in spans and history."""

import functools
import reprlib
from collections.abc import Callable

from agentguard._base.errors import BudgetExceeded
from agentguard._base.settings import settings
from agentguard._budgets import reports
from agentguard._budgets.protocols import Ending, Work
from agentguard._steps.attempt import Attempt
from agentguard._telemetry import conventions as names
from agentguard._telemetry import spans

_abridged = reprlib.Repr()
_abridged.maxstring = _abridged.maxother = 1000


@functools.cache
def _recorder() -> Callable[[Work, Ending], None]:
    """Imported by the first step that keeps a history, and not with the package."""
    from agentguard._learning.live import record

    return record


def start_span(attempt: Attempt) -> spans.Span:
    name = attempt.spec.name
    attributes = spans.tool_attributes(name)
    if settings.trace_values:
        attributes[names.TOOL_ARGUMENTS] = _abridged.repr((attempt.args, attempt.kwargs))
    return spans.Span(names.TOOL_SPAN_PREFIX + name, attributes)


def end_span(span: spans.Span, attempt: Attempt, outcome: str, error_type: str | None, result: object) -> None:
    scope = attempt.scope
    attributes = {} if scope is None or scope.ended is None else reports.attributes(scope)
    if attempt.number > 1:
        attributes[names.ATTEMPTS] = attempt.number
    if settings.trace_values and error_type is None:
        attributes[names.TOOL_RESULT] = _abridged.repr(result)
    span.end(outcome, error_type, attributes)


def classify(attempt: Attempt, error: BaseException) -> tuple[str, str | None]:
    """A failed call's outcome and error type."""
    interrupted = isinstance(error, BudgetExceeded) or not isinstance(error, Exception)
    if interrupted and attempt.outer is not None and attempt.outer.expired_scope() is not None:
        return "cancelled", BudgetExceeded.__name__
    if not isinstance(error, Exception):
        return "cancelled", None
    return "timeout" if isinstance(error, BudgetExceeded) else "error", type(error).__name__


def attempt_ended(attempt: Attempt, action: str, error: BaseException | None) -> None:
    """Note an attempt that has run. It gets a span of its own unless it is the whole of its call."""
    scope = attempt.scope
    if attempt.recorded or scope is None or scope.ended is None or scope.refused:
        return
    attempt.recorded = True
    if scope.attempt_limit is not None:
        scope.attempt_limit.close(reports.ending(scope, action))
    elif attempt.work is not None:
        _recorder()(attempt.work, reports.ending(scope, action))
    if attempt.span is not None and (attempt.number > 1 or attempt.spec.hedge or action in ("retry", "fallback")):
        name = f"{'hedge' if attempt.hedged else 'attempt'} {attempt.number}"
        attributes = reports.attributes(scope)
        error_type = BudgetExceeded.__name__ if scope.outcome == "timeout" else reports.error_type(scope, error)
        spans.add_past(name, scope.elapsed, scope.outcome, attributes, error_type, scope.now() - scope.ended)

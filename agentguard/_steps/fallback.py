"""Supplies a result when the step could not."""

import logging
from math import inf
from typing import Any

from agentguard._base.errors import (
    BreakerOpen,
    BudgetExceeded,
    CheckpointError,
    OutcomeUnknown,
    RunLocked,
    TooManyStrays,
    leaves,
)
from agentguard._budgets.context import NOTHING
from agentguard._budgets.scope import Scope
from agentguard._steps.attempt import Attempt
from agentguard._steps.cleanups import run_cleanups
from agentguard._steps.plain import call_hook
from agentguard._steps.tracing import attempt_ended
from agentguard._telemetry.events import Degraded, emit

_NO_ANSWER = (BudgetExceeded, OutcomeUnknown, BreakerOpen, TooManyStrays)


def gave_no_answer(attempt: Attempt, error: Exception) -> bool:
    """Whether the tool was slow or out of reach, as opposed to wrong."""
    return all(
        isinstance(leaf, _NO_ANSWER)
        or (
            isinstance(leaf, Exception)
            and not isinstance(leaf, CheckpointError | RunLocked)
            and attempt.spec.retries_on(leaf)
        )
        for leaf in leaves(error)
    )


async def fall_back(attempt: Attempt, error: Exception) -> Any:
    attempt_ended(attempt, "fallback", error)
    entry = attempt.entry
    if entry is not None and not attempt.spec.idempotent:
        if (saved := entry.saved_substitute()) is not NOTHING:
            return saved
        if not await entry.claim_fallback():
            raise error
    result = await _try_in_order(attempt, error)
    emit(Degraded(attempt.path, "fallback", error))
    return result


async def _try_in_order(attempt: Attempt, error: Exception) -> Any:
    spec, outer = attempt.spec, attempt.outer
    frame = attempt.successor()
    attempt.superseded, frame.cause = True, error
    try:
        for position, fallback in enumerate(spec.fallbacks, 1):
            is_last = position == len(spec.fallbacks)
            scope = Scope(inf, f"fallback {spec.name}")
            scope.call, scope.traced = frame, True
            if not is_last and outer is not None and outer.deadline != inf:
                scope.share = 0.5  # One that hangs must leave time for the next.
            try:
                with scope:
                    return await call_hook(fallback, error, *attempt.args, **attempt.kwargs)
            except Exception as failure:
                if is_last or (outer is not None and outer.expired_scope() is not None):
                    raise
                message = "fallback %d of %r raised %s, so the next is tried"
                logging.getLogger("agentguard").warning(message, position, attempt.path, type(failure).__name__)
    finally:
        if frame.cleanups:
            await run_cleanups(spec.name, frame.cleanups)

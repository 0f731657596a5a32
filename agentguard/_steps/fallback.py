"""Supplies a result when the step could not."""

from math import inf
from typing import Any

from agentguard._base.logs import describe, log
from agentguard._budgets.context import NOTHING
from agentguard._budgets.scope import Scope
from agentguard._isolation.threads import call_hook
from agentguard._steps.attempt import Attempt
from agentguard._steps.cleanups import run_cleanups
from agentguard._steps.tracing import attempt_ended
from agentguard._telemetry.events import Degraded, emit

_CLEANUP_SHARE = 0.9
"""Of the time left, what a fallback's own clean-ups may take before its value is returned without them."""


async def fall_back(attempt: Attempt, error: Exception) -> object:
    attempt_ended(attempt, "fallback", error)
    if (journaled := attempt.journaled) is not None:
        if not attempt.spec.idempotent:
            if (saved := journaled.saved_substitute()) is not NOTHING:
                return saved
            if not await journaled.claim_fallback():
                raise error
        journaled.falls_back(error)
    result = await _try_in_order(attempt, error)
    emit(Degraded(attempt.path, "fallback", error), attempt)
    return result


async def _try_in_order(attempt: Attempt, error: Exception) -> Any:
    spec, outer = attempt.spec, attempt.outer
    context = attempt.successor()
    context.cause = error
    attempt.supersede()
    try:
        for position, fallback in enumerate(spec.fallbacks, 1):
            is_last = position == len(spec.fallbacks)
            scope = Scope(inf, f"fallback {spec.name}")
            scope.call, scope.traced = context, True
            if not is_last and outer is not None and outer.deadline != inf:
                scope.share = 0.5  # One that hangs must leave time for the next.
            if attempt.streams is not None:
                attempt.streams.rewind()
            try:
                with scope:
                    return await call_hook(fallback, error, *attempt.args, **attempt.kwargs)
            except Exception as failure:
                if is_last or (outer is not None and outer.expired_scope() is not None):
                    if (inner := context.inner_calls) is not None:
                        inner.escaped(failure)
                    raise
                log.warning(
                    "fallback %d of %r raised %s, so the next is tried", position, attempt.path, describe(failure)
                )
    finally:
        if context.cleanups:
            patience = _CLEANUP_SHARE * outer.remaining if outer else inf
            await run_cleanups(spec.name, context.cleanups, patience, inline=spec.inline)

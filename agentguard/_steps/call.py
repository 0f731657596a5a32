"""One call of a step, top to bottom. Each policy is imported and entered only by the steps that use it."""

from collections.abc import Awaitable
from typing import Any

import anyio.lowlevel

from agentguard._base.settings import settings
from agentguard._budgets.context import NOTHING
from agentguard._budgets.scope import Scope, current, inherited
from agentguard._runtime.loop import running_loop
from agentguard._steps import tracing
from agentguard._steps.attempt import Attempt
from agentguard._steps.lanes import require_stated
from agentguard._steps.options import Spec, margin_before
from agentguard._steps.quota import PER_SUCCESS
from agentguard._telemetry import metrics, spans


async def call_step(spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outer = current.get(inherited[0])
    attempt = Attempt(spec, args, kwargs, outer)
    span = attempt.span = tracing.start_span(attempt) if spans.recording() and spec.traced else None
    instruments = metrics.measuring()
    started = running_loop().now() if instruments else 0.0
    outcome, error_type, result = "ok", None, None
    try:
        if outer is not None:
            left = outer.deadline - outer.now()
            if left <= 0:
                await _turn_away(outer)
            if spec.has_margin:
                attempt.margin = margin_before(left, spec.reserve)
            if attempt.parent is not None and (result := _replay(attempt, outer)) is not NOTHING:
                outcome = "replayed"
                return result
        try:
            result = await _first_attempt(attempt)
            spec.quota.balance += PER_SUCCESS
            substitute = False
        except Exception as error:
            from agentguard._steps.recovery import Recovery

            recovery = Recovery(attempt, _run)
            try:
                result, substitute = await recovery.after(error)
            finally:
                attempt = recovery.attempt
        if spec.breaker is not None and not substitute:
            spec.breaker.answered(attempt.path)
        if attempt.work is not None or attempt.number > 1 or spec.hedge:
            tracing.attempt_ended(attempt, "", None)
        if attempt.entry is not None:
            await attempt.entry.save(result, attempt.number, substitute, attempt.provisional)
        if substitute or attempt.provisional:
            outcome = "degraded"
            if attempt.parent is not None:
                attempt.parent.degrade()
        return result
    except BaseException as error:
        outcome, error_type = tracing.classify(attempt, error)
        tracing.attempt_ended(attempt, "" if outcome == "cancelled" else "raised", error)
        if attempt.entry is not None:
            attempt.entry.fail(attempt.number, outcome, error_type)
        raise
    finally:
        if span is not None:
            tracing.end_span(span, attempt, outcome, error_type, result)
        if instruments:
            metrics.step_took(instruments, spec.name, running_loop().now() - started, outcome)
        if outer is not None and outer.lane is not None:
            outer.lane.call_ended(attempt, outcome)
        attempt.scope = None  # Its budget refers to it, and the cycle would wait for the collector.


async def _turn_away(outer: Scope) -> None:
    blamed = outer.expired_scope() or outer.limiting_scope()
    if blamed.refused_a_step:
        # The caller caught the first refusal. Let the cancellation in, or a loop of calls would never end.
        await anyio.lowlevel.checkpoint()
    blamed.refused_a_step = True
    raise blamed.error()


def _replay(attempt: Attempt, outer: Scope) -> Any:
    """Find the call's place in the enclosing run, if any, and return its saved result or ``NOTHING``."""
    spec, parent = attempt.spec, attempt.parent
    assert parent is not None
    branch = parent.branch
    if not spec.idempotent:
        parent.note_effect(branch and branch.journal)
    if branch is None:
        return NOTHING
    if outer.lane is not None and outer.lane.scope is outer:
        require_stated(spec)
    if spec.identifier is None:
        from agentguard._steps.identity import Identifier

        spec.identifier = Identifier(spec)
    entry = attempt.entry = spec.identifier.enter(branch, attempt.args, attempt.kwargs, outer.path, parent.cause)
    if outer.lane is not None:
        entry.item = outer.lane.item
    result = entry.replay()
    if result is NOTHING:
        attempt.store, attempt.run_id, attempt.last_partial = parent.store, parent.run_id, entry.last_partial()
    return result


def _first_attempt(attempt: Attempt) -> Awaitable[Any]:
    spec, entry = attempt.spec, attempt.entry
    if entry is not None and entry.unsettled:
        raise entry.outcome_unknown()
    if spec.breaker is not None:
        spec.breaker.admit(spec.name, running_loop().now)
    if entry is not None or spec.is_predicted or settings.history:
        attempt.work = tracing.admission().describe(spec, attempt.args, attempt.kwargs, attempt.outer)
    elif spec.hedge is None:
        return attempt.run_body(attempt.new_scope())
    return _run(attempt)


def _run(attempt: Attempt) -> Awaitable[Any]:
    if attempt.spec.hedge is None:
        return _run_alone(attempt)
    from agentguard._steps.hedge import hedged

    return hedged(attempt, _run_alone)


def _run_alone(attempt: Attempt) -> Awaitable[Any]:
    if attempt.work is None:
        return attempt.run_body(attempt.new_scope())
    return tracing.admission().admit_and_run(attempt, attempt.work)  # type: ignore[no-any-return]

"""One call of a step, top to bottom: replay it, or run its attempts and then its fallback, and save the result.

The journal, history and tenacity are imported by the first call that needs them, and not with the package.
"""

import functools
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from agentguard._base.settings import settings
from agentguard._budgets.context import NOTHING, CallContext, InnerContext, is_pause
from agentguard._budgets.protocols import Work
from agentguard._budgets.scope import Scope, current, current_scope, inherited, internal_scope
from agentguard._runtime.loop import running_loop
from agentguard._steps import tracing
from agentguard._steps.attempt import UNDECIDED, Attempt
from agentguard._steps.errors import gave_no_answer, out_of_money
from agentguard._steps.fallback import fall_back
from agentguard._steps.options import Spec, margin_before
from agentguard._steps.quota import PER_SUCCESS
from agentguard._steps.rewind import mark_streams
from agentguard._steps.scan_worker import ScanWorker
from agentguard._telemetry import metrics, spans

_UNCHECKED_DEPTH = 16
_FRAMES_TO_SPARE = 100


async def call_step(spec: Spec, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    outer = current.get(inherited[0])
    attempt = Attempt(spec, args, kwargs, outer)
    parent = attempt.parent
    span = attempt.span = tracing.start_span(attempt) if spec.traced and spans.recording() else None
    instruments = metrics.measuring()
    started = running_loop().now() if instruments else 0.0
    outcome, error_type, result = "ok", None, None
    attempts = None
    try:
        failure = None
        if outer is not None:
            left = outer.deadline - outer.now()
            if left <= 0:
                await _turn_away(attempt, outer)
            if spec.has_margin:
                attempt.margin = margin_before(left, spec.reserve)
            if parent is not None and _enter(attempt, parent):
                look_up, wait_for_replay = _journaling()
                if (result := look_up(attempt)) is UNDECIDED:
                    result, failure = await wait_for_replay(attempt)
                if result is not NOTHING:
                    outcome = "replayed"
                    return result

        substitute = failure is not None
        if failure is None:
            try:
                result = await _first_attempt(attempt)
                spec.quota.balance += PER_SUCCESS
            except Exception as error:
                attempts = [attempt]
                result, substitute = await _recover(attempts, error)
                attempt = attempts[-1]
        else:
            result = await fall_back(attempt, failure)

        if spec.breaker is not None and not substitute:
            spec.breaker.answered(attempt.path, attempt)
        if attempt.work is not None or attempt.number > 1 or spec.hedge is not None:
            tracing.attempt_ended(attempt, "", None)
        if attempt.journaled is not None:
            changes = None if attempt.watch is None else attempt.watch.changes()
            await attempt.journaled.save(result, attempt.number, substitute, attempt.provisional, changes, spec.is_work)
        if substitute or attempt.provisional:
            outcome = "degraded"
            if parent is not None:
                parent.degrade()
        return result
    except BaseException as error:
        attempt = attempts[-1] if attempts else attempt
        outcome, error_type = tracing.classify(attempt, error)
        tracing.attempt_ended(attempt, "" if outcome == "cancelled" else "raised", error)
        if attempt.journaled is not None:
            changes = None if attempt.watch is None else attempt.watch.changes()
            attempt.journaled.fail(error, attempt.number, outcome, error_type, changes)
        raise
    finally:
        if span is not None:
            tracing.end_span(span, attempt, outcome, error_type, result)
        if instruments:
            metrics.step_took(instruments, spec.name, running_loop().now() - started, outcome)
        if type(parent) is ScanWorker and outcome not in ("ok", "replayed"):
            parent.call_fell_short(attempt)
        attempt.scope = None  # Its budget refers to it, and the cycle would wait for the collector.


async def _recover(attempts: list[Attempt], error: Exception) -> tuple[Any, bool]:
    """After a first attempt that failed. Returns the result, and whether it is a fallback's."""
    spec = attempts[-1].spec
    if is_pause(error):
        raise error
    if spec.attempts > 1:
        from agentguard._steps.retry import Retries

        retries = Retries(attempts)
        try:
            async for trial in retries.schedule():
                with trial:
                    if trial.retry_state.attempt_number == 1:
                        raise error  # Made before tenacity was entered, so that a success never pays for it.
                    result = await _run(retries.next_attempt())
                    retries.succeeded()
                    return result, False
        except Exception as last:
            error = last
    attempt = attempts[-1]
    if is_pause(error):
        raise error
    no_answer = gave_no_answer(error, spec.retries_on)
    if attempt.outer is not None and (blamed := attempt.outer.expired_scope()) is not None:
        if no_answer and spec.fallbacks and not blamed.raised(error):
            raise blamed.error() from error  # The caller counts on the fallback, and does not expect this error.
        raise error
    was_called = attempt.scope is not None and attempt.scope.started is not None and not attempt.scope.refused
    if spec.breaker is not None and was_called and not out_of_money(error):
        (spec.breaker.failed if no_answer else spec.breaker.answered)(attempt.path, attempt)
    if not (no_answer and spec.fallbacks):
        raise error
    return await fall_back(attempt, error), True


def _enter(attempt: Attempt, parent: CallContext) -> bool:
    """Introduce a call to the one that it is inside. Returns whether it is journaled."""
    attempt.depth = parent.depth + 1
    if attempt.depth > _UNCHECKED_DEPTH:
        _check_stack(attempt)
    if parent.store is not None:
        attempt.store, attempt.run_id = parent.store, parent.run_id
    run = parent.run
    if not attempt.spec.idempotent:
        parent.note_effect(run and run.session)
    return run is not None


def _check_stack(attempt: Attempt) -> None:
    """Python's own error could strike while a budget is being left, which would then never be."""
    try:
        sys._getframe(sys.getrecursionlimit() - _FRAMES_TO_SPARE)  # noqa: SLF001
    except ValueError:
        return
    raise RecursionError(f"maximum recursion depth exceeded: step {attempt.spec.name!r} is {attempt.depth} steps deep")


async def _turn_away(attempt: Attempt, outer: Scope) -> None:
    blamed = outer.expired_scope() or outer.limiting_scope()
    if attempt.parent is not None and attempt.parent.run is not None:
        from agentguard._steps.journaling import note_turned_away

        note_turned_away(attempt)
    if blamed.refused_a_step:
        # The caller caught the first refusal. Let the cancellation in, or a loop of calls would never end.
        await running_loop().checkpoint()
    blamed.refused_a_step = True
    raise blamed.error()


def _first_attempt(attempt: Attempt) -> Awaitable[Any]:
    spec, journaled = attempt.spec, attempt.journaled
    if journaled is not None and journaled.unsettled:
        raise journaled.outcome_unknown()
    if spec.breaker is not None:
        spec.breaker.admit(spec.name)
    if spec.may_start_over and (attempt.args or attempt.kwargs or spec.bound):
        attempt.streams = mark_streams(attempt.args + spec.bound, attempt.kwargs)
    if journaled is not None or spec.is_predicted or settings.history:
        describe, _ = _admission()
        attempt.work = describe(spec, attempt.args, attempt.kwargs, attempt.outer)
    elif spec.hedge is None:
        return attempt.run_body(attempt.new_scope())
    return _run_alone(attempt) if spec.hedge is None else _run(attempt)


def _run(attempt: Attempt) -> Awaitable[Any]:
    if attempt.spec.hedge is None:
        return _run_alone(attempt)
    from agentguard._steps.hedge import hedged

    return hedged(attempt, _run_alone)


def _run_alone(attempt: Attempt) -> Awaitable[Any]:
    if attempt.work is None:
        return attempt.run_body(attempt.new_scope())
    _, admit_and_run = _admission()
    admitted = admit_and_run(attempt, attempt.work)
    if attempt.watch is not None and attempt.spec.invoke is attempt.spec.function:
        return attempt.watch.observe(admitted)
    return admitted


# An import statement costs a microsecond each time that it runs.


@functools.cache
def _journaling() -> tuple[Callable[[Attempt], Any], Callable[[Attempt], Awaitable[tuple[Any, Exception | None]]]]:
    from agentguard._steps.journaling import look_up, wait_for_replay

    return look_up, wait_for_replay


@functools.cache
def _admission() -> tuple[Callable[..., Work], Callable[[Attempt, Work], Coroutine[Any, Any, Any]]]:
    from agentguard._steps.admission import admit_and_run, describe

    return describe, admit_and_run


def unjournaled() -> Scope:
    """A block whose steps keep to the budget, and are neither saved nor replayed. They must be idempotent."""
    outer, scope = current_scope(), internal_scope()
    scope.call = InnerContext(None if outer is None else outer.call)
    scope.call.run = None
    return scope

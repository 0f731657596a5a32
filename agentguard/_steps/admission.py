"""What comes before an attempt's body when history is on: a slot, a prediction, and the journal's leave."""

from collections.abc import Callable, Coroutine, Mapping
from math import inf, isfinite
from typing import Any, TypeVar

from agentguard._base.errors import BudgetExceeded
from agentguard._base.logs import log
from agentguard._budgets.protocols import Work
from agentguard._budgets.scope import Scope, work_inside
from agentguard._history.rows import Features, plain_features
from agentguard._learning import live
from agentguard._steps.attempt import Attempt
from agentguard._steps.options import Spec
from agentguard._steps.scan_worker import ScanWorker
from agentguard._telemetry import spans
from agentguard._telemetry.events import SlaRisk, emit

T = TypeVar("T")

UNLIKELY = 0.5
HOPELESS = 0.05
NOTICEABLE_WAIT = 0.001


def describe(spec: Spec, args: tuple[object, ...], kwargs: dict[str, object], outer: Scope | None) -> Work:
    """A call as history and predictions see it."""
    work = work_inside(outer, spec.name)
    work.priority, work.origin = spec.priority, spec.origin
    if spec.tenant:
        work.tenant = _hint(spec, "tenant", spec.tenant, str, args, kwargs)
    if spec.features:
        work.features = _hint(spec, "features", spec.features, _as_features, args, kwargs)
    if spec.size:
        work.size = _hint(spec, "size", spec.size, _as_size, args, kwargs)
    return work


def _hint(
    spec: Spec,
    option: str,
    function: Callable[..., object],
    convert: Callable[[Any], T],
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> T | None:
    try:
        value = function(*args, **kwargs)
        return None if value is None else convert(value)
    except Exception as error:
        # A hint for prediction must not fail the work, whose own error will be the clearer one.
        if not spec.warned_of_hints:
            spec.warned_of_hints = True
            log.warning("%s= of step %r raised %s, and counts as unknown", option, spec.name, type(error).__name__)
        return None


def _as_features(features: Mapping[str, object]) -> Features:
    return plain_features(dict(features))


def _as_size(size: float) -> float | None:
    return float(size) if isfinite(size) and size >= 0 else None


def admit_and_run(attempt: Attempt, work: Work) -> Coroutine[Any, Any, Any]:
    spec, journaled = attempt.spec, attempt.journaled
    work.attempt, work.hedged = attempt.number, attempt.hedged
    if spec.is_predicted or (journaled is not None and not (spec.idempotent and journaled.journal.is_surely_ours())):
        return _wait_and_run(attempt, work)
    return attempt.run_body(attempt.new_scope())


async def _wait_and_run(attempt: Attempt, work: Work) -> Any:
    spec, journaled = attempt.spec, attempt.journaled
    attempt.note_performed(False)
    if spec.is_predicted:
        await live.prepare(work)
    ticket = None if spec.pool is None else await _wait_for_slot(attempt, work)
    try:
        scope = attempt.new_scope()
        if spec.adaptive is not None:
            # A stream that is cut after its first item is not retried.
            work.time_to_retry = attempt.time_left if attempt.number < spec.attempts and not spec.is_stream else inf
            scope.adopt(spec.adaptive.allow(work))
        if spec.is_predicted and attempt.number == 1 and not attempt.hedged:
            _weigh_chances(attempt, work, scope)
        if journaled is not None:
            if not journaled.journal.is_surely_ours():
                await journaled.journal.commit(None)
                journaled.journal.check_open()
            if not spec.idempotent and attempt.time_left > 0:
                await attempt.start_effect()
        attempt.note_performed(True)
        return await attempt.run_body(scope)
    finally:
        if spec.pool is not None:
            spec.pool.release(ticket)


async def _wait_for_slot(attempt: Attempt, work: Work) -> object:
    pool = attempt.spec.pool
    assert pool is not None
    waiting = Scope(inf, f"{attempt.spec.name} (waiting)")
    waiting.reserve = attempt.margin
    tickets, journaled = [], attempt.journaled
    if journaled is not None:
        journaled.pool, journaled.is_queued = pool, True
    try:
        with waiting:
            tickets.append(await pool.acquire(work))
    except BaseException:
        for ticket in tickets:  # Granted in the moment that time ran out.
            pool.release(ticket)
        raise
    finally:
        if journaled is not None:
            journaled.is_queued = False
    work.pool, work.waited = pool.name, waiting.elapsed
    if attempt.span is not None and work.waited > NOTICEABLE_WAIT:
        spans.add_past(f"wait for {pool.name}", work.waited, "ok", {})
    return tickets[0]


def _weigh_chances(attempt: Attempt, work: Work, scope: Scope) -> None:
    left = attempt.time_left
    if not 0 < left < inf or (scope.attempt_limit is not None and left > scope.attempt_limit.p95):
        return
    if isinstance(attempt.parent, ScanWorker) and not attempt.spec.refuse_hopeless:
        return  # The last items of a scan that is cut short are always at risk. The scan warns once, for all.
    estimate = live.forecast(work)
    if estimate is None or (chance := estimate.cdf(left)) >= UNLIKELY:
        return
    risk = SlaRisk(attempt.path, estimate.p50, left, chance)
    emit(risk, attempt)
    if attempt.spec.refuse_hopeless and chance < HOPELESS:
        attempt.forbid_retry()
        raise BudgetExceeded(f"{risk}, so it was not started.", path=attempt.path, limit=left)

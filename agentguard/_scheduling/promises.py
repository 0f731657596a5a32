"""Promises for a call, for a scan, and for whatever is running."""

from collections.abc import Awaitable, Callable, Collection, Sized
from math import log
from typing import Any, ParamSpec, TypeVar

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._budgets.api import remaining
from agentguard._budgets.handle import Budget, scope_of
from agentguard._budgets.scope import current_scope
from agentguard._learning import live
from agentguard._predictor.simulation import PartDuration, Promise, promise_alone
from agentguard._steps.decorator import spec_of
from agentguard._steps.options import Spec
from agentguard._steps.scan_forecast import ScanForecast, backlog_of, time_for, work_of, work_running_in

P = ParamSpec("P")
Item = TypeVar("Item")
_Z95 = 1.645


def _spec(step: object) -> Spec:
    spec = spec_of(step)
    if spec is None:
        raise TypeError(f"a promise needs a step, or a partial of one, not {getattr(step, '__name__', step)!r}")
    return spec


async def promise(step: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Promise | None:
    """When this call would end if it were made here and now.

    Args:
        step: A step, or a partial of one.
        *args: The call's positional arguments.
        **kwargs: Its keyword arguments.

    Returns:
        ``None`` while the step has no history.
    """
    spec, work = _spec(step), work_of(step, args, kwargs, current_scope())
    await live.prepare(work)
    estimate = live.forecast(work)
    if estimate is None:
        return None
    left, wait = time_for(spec.reserve) if spec.has_margin else remaining(), backlog_of(spec.pool, spec.priority)
    return promise_alone(PartDuration.of(work.task, estimate), min(left, wait + spec.timeout), wait)


async def promise_scan(
    step: Callable[[Item], Awaitable[Any]],
    items: Collection[Item],
    *,
    concurrency: int = 8,
    reserve: Seconds | None = None,
) -> Promise | None:
    """When ``scan`` would end with these arguments.

    Args:
        step: A step, or a partial of one, that takes one item.
        items: The items, which must have a length.
        concurrency: How many items run at once.
        reserve: How long before the deadline the scan would stop.

    Returns:
        ``None`` while the step has no history.
    """
    _spec(step)
    if not isinstance(items, Sized):
        raise TypeError(f"items must have a length, which {type(items).__name__} does not")
    margin = None if reserve is None else checks.seconds("reserve", reserve)
    forecast = ScanForecast(step, items, len(items), checks.count("concurrency", concurrency), margin)
    await forecast.prepare()
    return forecast.promise()


def current_promise(budget: Budget | None = None) -> Promise | None:
    """When running work will end, by its history and the progress that it has reported.

    Args:
        budget: The work to ask about. Unless given, the innermost step or named budget.

    Returns:
        ``None`` if the work has neither a history nor reported progress.
    """
    if budget is not None and not isinstance(budget, Budget):
        raise TypeError(f"budget must be what `with budget(...)` gives, not {type(budget).__name__}")
    scope = current_scope() if budget is None else scope_of(budget)
    if scope is None:
        return None
    if budget is None:
        scope = next((each for each in scope.lineage() if each.name is not None), scope)
    if (eta := scope.eta) is not None:
        typical = eta.expected or eta.high / 4
        spread = log(eta.high / typical) / _Z95 if eta.high > typical else 0.0
        chance = promise_alone(PartDuration.about("", typical, spread), scope.remaining).chance
        return Promise(eta.expected, eta.low, eta.high, chance, scope.remaining)
    if (work := work_running_in(scope)) is None or (estimate := live.forecast(work)) is None:
        return None
    return promise_alone(PartDuration.of(work.task, estimate).after(scope.elapsed), scope.remaining)

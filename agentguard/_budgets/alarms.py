"""A budget's timers beside its deadline: for silence, and for running slow."""

from functools import partial
from math import inf
from typing import TYPE_CHECKING

from agentguard._telemetry.events import Slow, emit

if TYPE_CHECKING:
    from agentguard._budgets.scope import Scope


def check_idle(budget: "Scope", now: float) -> None:
    if budget.idle is not None and budget.last_beat + budget.idle <= now < budget.deadline:
        budget.expire("idle")


def watch_idle(budget: "Scope") -> None:
    # A beat only notes the time, so it is cheap and safe from any thread; the timer then sets itself again.
    if budget.idle is not None and budget.loop is not None:
        now = budget.now()
        check_idle(budget, now)
        if budget.reason is None and now < budget.deadline:
            due = min(budget.last_beat, now) + budget.idle
            budget.idle_timer = budget.loop.call_at(due, partial(watch_idle, budget))


def watch_slow(budget: "Scope") -> None:
    if budget.attempt_limit is None or budget.loop is None or budget.started is None:
        return
    due = budget.started + budget.attempt_limit.slow_at
    if budget.now() >= due:
        emit(Slow(budget.path, budget.elapsed, budget.attempt_limit.p95, budget.limit))
    elif due != inf:
        budget.slow_timer = budget.loop.call_at(due, partial(watch_slow, budget))

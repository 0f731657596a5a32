"""A budget's timers beside its deadline: for silence, and for running slow."""

from functools import partial
from math import inf
from typing import TYPE_CHECKING

from agentguard.telemetry.events import Slow, emit

if TYPE_CHECKING:
    from agentguard.budgets.scope import Budget


def check_idle(budget: "Budget", now: float) -> None:
    if budget.idle is not None and budget.last_beat + budget.idle <= now < budget.deadline:
        budget.expire("idle")


def watch_idle(budget: "Budget") -> None:
    # A beat only notes the time, so it is cheap and safe from any thread; the timer then sets itself again.
    if budget.idle is not None and budget.clock is not None:
        now = budget.now()
        check_idle(budget, now)
        if budget.reason is None and now < budget.deadline:
            due = min(budget.last_beat, now) + budget.idle
            budget.idle_timer = budget.clock.call_at(due, partial(watch_idle, budget))


def watch_slow(budget: "Budget") -> None:
    if budget.allowance is None or budget.clock is None or budget.started is None:
        return
    due = budget.started + budget.allowance.slow_at
    if budget.now() >= due:
        emit(Slow(budget.path, budget.elapsed, budget.allowance.p95, budget.limit))
    elif due != inf:
        budget.slow_timer = budget.clock.call_at(due, partial(watch_slow, budget))

"""What history says about each task."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from agentguard._base.settings import settings
from agentguard._history.arrays import Floats, Mask
from agentguard._history.drift import DriftMeasure, measure_drift
from agentguard._history.false_kills import FalseKills, find_false_kills
from agentguard._history.rows import FALSE_KILL, FINISHED
from agentguard._history.table import Table


@dataclass(frozen=True, slots=True)
class TaskSummary:
    """What history says about one task. Times are seconds, over the runs that finished; ``None`` if none did."""

    task: str
    count: int
    """All attempts, however they ended."""
    finished: int
    errors: int
    timeouts: int
    cancelled: int
    expired: int
    """Those of the cancelled that were given up while they waited for a pool's slot."""
    timeout_rate: float
    false_kills: int
    """Timeouts that were marked as false kills, or whose retry needed longer and finished."""
    shadow_kills: int
    """Finished runs that a learned limit in shadow mode would have cut."""
    lost: float
    """The time lost to hangs: that of the timeouts which are not known to be false kills."""
    mean: float | None
    spread: float | None
    """The standard deviation."""
    p50: float | None
    p95: float | None
    p99: float | None
    max: float | None
    limit: float | None
    """The median limit of the last 20 attempts, of those that had one."""
    limit_used: float | None
    """The share of its limit that the slowest 1% of the last 500 finished runs took."""
    source: str
    """The tier that predicted the last attempt."""
    first_seen: float
    last_seen: float
    drift: DriftMeasure | None
    """As of the last attempt."""


class Thresholds(NamedTuple):
    timeout_rate: float
    false_kill_rate: float
    drift: float


def alert_thresholds() -> Thresholds:
    """Return the settings past which a task deserves attention."""
    return Thresholds(settings.alert_timeout_rate, settings.alert_false_kill_rate, settings.alert_drift)


def attempts(table: Table) -> Mask:
    """Select the rows of ``table`` that are attempts, and not marks on one."""
    return ~table.labels("cause").among(FALSE_KILL)


def _quantile(values: Floats, share: float) -> float | None:
    known = np.sort(values[np.isfinite(values)])
    return float(known[int(share * len(known))]) if len(known) else None


def summarize(table: Table, *, within: Mask | None = None, false_kills: FalseKills | None = None) -> list[TaskSummary]:
    """Summarize each task, the busiest first.

    Args:
        table: The history.
        within: Selects the rows to summarize. Drift also looks at the others.
        false_kills: What ``find_false_kills`` gave for this table, to save finding them again.
    """
    tasks, outcome, sources = table.labels("task"), table.labels("outcome"), table.labels("source")
    started, duration, limits = table.numbers("started_at"), table.numbers("duration"), table.numbers("limit")
    real = attempts(table)
    chosen = real if within is None else real & within
    finished, timed_out = outcome.among(*FINISHED), outcome.among("timeout") & chosen
    kills = false_kills or find_false_kills(table)
    errors, timeouts, cancelled, expired, killed, shadowed = (
        tasks.tally(mask & chosen).tolist()
        for mask in (
            outcome.among("error"),
            timed_out,
            outcome.among("cancelled"),
            table.labels("cause").among("pool"),
            kills.proven,
            kills.shadow,
        )
    )
    lost = tasks.tally(timed_out & ~kills.proven, duration)
    summaries = []
    for code, every in tasks.groups(real & (tasks.tally(chosen) > 0).take(tasks.codes)):
        every = every[np.argsort(started[every], kind="stable")]
        rows = every if within is None else every[chosen[every]]
        done = every[finished[every]]
        seconds = np.sort(duration[done if within is None else done[chosen[done]]])
        last, lately = rows[-1], done[-500:]
        limited = lately[limits[lately] > 0]
        figures: list[float | None] = [None] * 6
        if len(seconds):
            places = np.array([0.5, 0.95, 0.99, 1]) * (len(seconds) - 1)
            quantiles = np.interp(places, np.arange(len(seconds)), seconds).tolist()
            figures = [float(seconds.mean()), float(seconds.std()), *quantiles]
        mean, spread, p50, p95, p99, longest = figures
        summaries.append(
            TaskSummary(
                task=tasks.names[code],
                count=len(rows),
                finished=len(seconds),
                errors=errors[code],
                timeouts=timeouts[code],
                cancelled=cancelled[code],
                expired=expired[code],
                timeout_rate=timeouts[code] / len(rows),
                false_kills=killed[code],
                shadow_kills=shadowed[code],
                lost=float(lost[code]),
                mean=mean,
                spread=spread,
                p50=p50,
                p95=p95,
                p99=p99,
                max=longest,
                limit=_quantile(limits[rows[-20:]], 0.5),
                limit_used=_quantile(duration[limited] / limits[limited], 0.99),
                source=sources.names[sources.codes[last]],
                first_seen=float(started[rows[0]]),
                last_seen=float(started[last]),
                drift=measure_drift(started[done], duration[done], now=float(started[last])),
            )
        )
    return sorted(summaries, key=lambda summary: (-summary.count, summary.task))

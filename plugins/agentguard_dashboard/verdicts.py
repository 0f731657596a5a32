"""Judge a task's current limit against its latest attempts, and work out the one to set."""

import math

import numpy as np

from agentguard.prediction.history import Floats, Indexes, TaskSummary, alert_thresholds
from agentguard_dashboard.window import DAY, Json, Window, count

_LATEST = 1000
_LEAST_RUNS = 20
_HEADROOM = 1.5
_ROUND = (1, 2, 3, 4, 5, 6, 8, 10, 15, 20, 30, 45, 60, 90, 120, 180, 240, 300, 450, 600, 900, 1200, 1800, 2700, 3600)


class Judge:
    def __init__(self, window: Window) -> None:
        table = window.table
        self._window, self._thresholds = window, alert_thresholds()
        self._limits, outcomes = table.numbers("limit"), table.labels("outcome")
        # A mark is the run as it would have finished, so it counts among the healthy ones.
        self._finished, self._timed_out = outcomes.among("ok", "error"), outcomes.among("timeout")
        self._cancelled = outcomes.among("cancelled")
        self._predicted = ~table.labels("source").among("")
        # A retry or a hedge may be given another limit than the step's own.
        first = (table.numbers("attempt") == 1) & (table.numbers("hedged") == 0)
        self._first = first & ~table.labels("cause").among("false_kill")
        tasks = table.labels("task")
        self._rows = {tasks.names[code]: rows for code, rows in tasks.groups(~table.labels("cause").among("pool"))}

    def verdict(self, task: TaskSummary) -> Json:
        started, duration, kills = self._window.started, self._window.duration, self._window.kills
        rows = self._rows.get(task.task, np.empty(0, dtype=np.intp))
        rows = rows[np.argsort(started[rows], kind="stable")][-_LATEST:]
        drifted = bool(task.drift and task.drift.drifted)
        if drifted:
            rows = rows[started[rows] > task.last_seen - 3 * DAY]
        limit, learned, varies = self._current(rows)
        done = rows[self._finished[rows]]
        healthy = duration[done]
        if varies:
            under = rows[self._predicted[rows] == learned]
            killed = count(kills.marked[under] | kills.retried[under] | kills.shadow[under])
            limited = under[self._finished[under] & (self._limits[under] > 0)]
            used, among = duration[limited] / self._limits[limited], len(under)
        else:
            under = rows[self._limits[rows] == limit] if limit < math.inf else rows[~np.isfinite(self._limits[rows])]
            killed, used, among = count(healthy > limit), healthy / max(limit, 1e-9), len(rows)
        timeout_rate = count(self._timed_out[under]) / max(1, len(under))
        slowest = _high(used, 0.99)
        near = slowest > 0.9 or not len(healthy)

        if killed > self._thresholds.false_kill_rate * among:
            words = "too tight"
        elif timeout_rate > self._thresholds.timeout_rate:
            words = "times out"
        elif len(healthy) < _LEAST_RUNS and not drifted:
            words = "no limit" if limit == math.inf else "few runs"
        elif limit == math.inf:
            words = "no limit"
        elif len(used) and slowest < 0.1 and limit > 2:
            words = "loose"
        elif drifted:
            words = "drifting"
        else:
            words = "close" if near and timeout_rate > self._thresholds.false_kill_rate else "fine"

        better = _rounded_up(_HEADROOM * _high(healthy, 0.995))
        if words == "too tight" or (words in ("times out", "close") and near and limit < math.inf):
            better = max(better, _rounded_up(_HEADROOM * limit))  # the runs that it cut may have needed more yet
        elif words == "fine" or (words == "drifting" and (varies or better <= limit)):
            better = limit
        elif words == "times out":
            better = limit if varies else min(better, limit)
        elif len(healthy) < _LEAST_RUNS and not drifted:
            learned, better = True, limit if limit < math.inf else _rounded_up(10 * _high(healthy, 1))

        # Hangs that were cut at an earlier, shorter limit would have lasted until the current one.
        hangs = rows[(self._timed_out[rows] & ~kills.marked[rows] & ~kills.retried[rows])]
        if limit == math.inf:
            hangs = np.concatenate([hangs, rows[self._cancelled[rows] & (duration[rows] > better)]])
        waited = duration[hangs].sum() if varies or limit == math.inf else len(hangs) * limit
        return {
            "words": words,
            "limit": None if limit == math.inf else limit,
            "varies": varies,
            "set": better,
            "setting": _setting(better, limit, learned=learned, bounded=varies and len(healthy) >= _LEAST_RUNS),
            "attempts": len(rows),
            "healthy": len(healthy),
            "killed": killed,
            "would_cut": killed if better == limit else count(healthy > better),
            "timeout_rate": timeout_rate,
            "hangs": len(hangs),
            "saved": 0.0 if better == limit else float(waited - len(hangs) * better),
            "used": slowest if len(used) and limit < math.inf else None,
        }

    def _current(self, rows: Indexes) -> tuple[float, bool, bool]:
        """The limit now, whether it is learned, and whether it differs from call to call. Then it is the median."""
        firsts = rows[self._first[rows]][-20:]
        if not len(firsts) or not np.isfinite(self._limits[firsts[-1]]):
            return math.inf, False, False
        learned = bool(self._predicted[firsts[-1]])
        limits = self._limits[firsts[self._predicted[firsts] == learned]]
        limits = limits[np.isfinite(limits)]
        varies = learned or count(np.diff(limits) != 0) > 4
        return float(np.median(limits) if varies else limits[-1]), learned, varies


def _high(values: Floats, share: float) -> float:
    return float(np.sort(values)[min(len(values) - 1, int(share * len(values)))]) if len(values) else 0.0


def _rounded_up(seconds: float) -> float:
    return next((float(each) for each in _ROUND if each >= seconds), math.ceil(seconds / 1800) * 1800.0)


def _setting(seconds: float, current: float, *, learned: bool, bounded: bool) -> str | None:
    """The option to write, or ``None`` if the present one should stay."""
    if not learned:
        return None if seconds == current else f"timeout={seconds:g}"
    if bounded and seconds == current:
        return None
    bound = f", {'min' if seconds > current else 'max'}={seconds:g}" if seconds != current < math.inf else ""
    return f"timeout=ag.learned(default={seconds:g}{bound})"

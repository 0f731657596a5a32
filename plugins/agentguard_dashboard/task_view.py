"""One task: what was predicted, what happened, and how that has moved."""

import numpy as np

from agentguard.prediction.history import Floats, Indexes, Mask, attempts
from agentguard_dashboard.window import DAY, Json, Window, count, listed

_POINTS = 500
_CUTS = 150
_ROLLING = 100
_LEAST_EARLIER = 10
_DRIFT_DAYS = 33


def task_view(window: Window, task: str) -> Json:
    """Raises ``LookupError`` if the task has no attempt in the window."""
    whole = window.table
    own = np.flatnonzero(whole.labels("task").among(task))
    own = own[np.argsort(window.started[own], kind="stable")]
    if not window.rows[own].any():
        raise LookupError("this task has no attempts in the period")
    outcomes = whole.labels("outcome")
    done = own[(outcomes.among("ok", "error") & attempts(whole))[own]]
    rows = own[window.rows[own]]
    cut = window.timed_out[rows]
    shown = rows[np.sort(np.concatenate([_spread(~cut, _POINTS), _spread(cut, _CUTS)]))]
    p50, p95 = whole.numbers("p50"), whole.numbers("p95")
    predicted = rows[~np.isnan(p95[rows])]
    band = (p50[shown], p95[shown]) if len(predicted) else _rolling(window, done, window.started[shown])
    return {
        "task": task,
        "attempts": len(rows),
        "recorded": bool(len(predicted)),
        "under_p50": _share_under(window, predicted, p50),
        "under_p95": _share_under(window, predicted, p95),
        "points": {
            "at": window.started[shown].round(3).tolist(),
            "seconds": listed(window.duration[shown]),
            "outcome": [outcomes.names[code] for code in outcomes.codes[shown]],
            "false_kill": (
                window.kills.marked[shown] | window.kills.retried[shown] | window.kills.shadow[shown]
            ).tolist(),
            "limit": listed(whole.numbers("limit")[shown]),
            "p50": listed(band[0]),
            "p95": listed(band[1]),
        },
        "days": _daily_medians(window, done, float(window.started[rows[-1]])),
    }


def _spread(chosen: Mask, most: int) -> Indexes:
    places = np.flatnonzero(chosen)
    return places if len(places) <= most else places[np.linspace(0, len(places) - 1, most).astype(np.intp)]


def _share_under(window: Window, rows: Indexes, predicted: Floats) -> float | None:
    """Of the healthy runs: those that finished, and the false kills."""
    killed = window.kills.proven[rows]
    finished = window.table.labels("outcome").among("ok", "error")[rows]
    under = finished & (window.duration[rows] <= predicted[rows])
    return count(under) / count(finished | killed) if (finished | killed).any() else None


def _rolling(window: Window, done: Indexes, moments: Floats) -> tuple[Floats, Floats]:
    """Imported history has no predictions, so take the percentiles of the runs that started before each moment."""
    seconds = window.duration[done]
    band = np.full((2, len(moments)), np.nan)
    for place, end in enumerate(np.searchsorted(window.started[done], moments)):
        earlier = np.sort(seconds[max(0, end - _ROLLING) : end])
        if len(earlier) >= _LEAST_EARLIER:
            band[:, place] = earlier[len(earlier) // 2], earlier[len(earlier) * 95 // 100]
    return band[0], band[1]


def _daily_medians(window: Window, done: Indexes, end: float) -> Json:
    edges = end - DAY * np.arange(_DRIFT_DAYS, -1, -1)
    days = np.split(window.duration[done], np.searchsorted(window.started[done], edges, side="right"))[1:-1]
    return {
        "at": (edges[1:] - DAY / 2).tolist(),
        "median": listed([np.median(day) if len(day) else np.nan for day in days]),
    }

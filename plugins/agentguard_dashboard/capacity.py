"""How full pools were, and how busy the machine."""

import numpy as np

from agentguard.prediction.history import Floats, Indexes
from agentguard_dashboard.window import Json, Window, listed

_MOST_POOLS = 8


def pools(window: Window) -> list[Json]:
    labels = window.table.labels("pool")
    pooled = window.rows & ~labels.among(None)
    if not pooled.any():
        return []
    waited = window.table.numbers("waited")
    described = []
    for code, rows in sorted(labels.groups(pooled), key=lambda group: -len(group[1]))[:_MOST_POOLS]:
        waits, in_use = waited[rows], _most_at_once(window, rows)
        described.append(
            {
                "name": labels.names[code],
                "attempts": len(rows),
                "held": float(window.duration[rows].sum()),
                "busiest": float(in_use.max()),
                "mean_wait": float(waits.mean()),
                "p95_wait": float(np.quantile(waits, 0.95)),
                "longest_wait": float(waits.max()),
                "in_use": listed(in_use),
                "waits": listed(window.means(rows, waited)),
            }
        )
    return described


def _most_at_once(window: Window, rows: Indexes) -> Floats:
    # A start and a duration come from different clocks, so an attempt may seem to outlast the start of the next.
    held = window.duration[rows] - np.minimum(0.002, window.duration[rows] / 10)
    starts, ends = np.sort(window.started[rows]), np.sort(window.started[rows] + held)
    moments = np.concatenate([starts, window.edges[:-1]])
    return window.peaks(moments, np.searchsorted(starts, moments, side="right") - np.searchsorted(ends, moments))


def load(window: Window) -> Json | None:
    values = window.table.numbers("load")
    known = window.rows & ~np.isnan(values)
    if not known.any():
        return None
    peak = window.peaks(window.started[known], values[known])
    return {"mean": listed(window.means(known, values)), "peak": listed(peak)}

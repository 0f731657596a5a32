"""How full pools were, and how busy the machine."""

import numpy as np

from agentguard.prediction.history import Floats
from agentguard_dashboard.window import Json, Window, listed

MOST_POOLS = 50


def pools(window: Window) -> list[Json]:
    labels = window.table.labels("pool")
    pooled = window.rows & ~labels.among(None)
    if not pooled.any():
        return []
    waited = window.table.numbers("waited")
    described = []
    for code, rows in sorted(labels.groups(pooled), key=lambda group: -len(group[1]))[:MOST_POOLS]:
        waits, started = waited[rows], window.started[rows]
        ran = rows[~window.expired[rows]]
        in_use, line = (
            _most_at_once(window, window.started[ran], window.duration[ran]),
            _most_at_once(window, started - waits, waits),
        )
        described.append(
            {
                "name": labels.names[code],
                "served": len(ran),
                "expired": len(rows) - len(ran),
                "held": float(window.duration[ran].sum()),
                "busiest": float(in_use.max()),
                "longest_line": float(line.max()),
                "mean_wait": float(waits.mean()),
                "p95_wait": float(np.quantile(waits, 0.95)),
                "longest_wait": float(waits.max()),
                "in_use": listed(in_use),
                "line": listed(line),
                "expiries": listed(window.series(rows[window.expired[rows]])),
                "waits": listed(window.means(rows, waited)),
            }
        )
    return described


def _most_at_once(window: Window, starts: Floats, seconds: Floats) -> Floats:
    # A start and a duration come from different clocks, so an attempt may seem to outlast the start of the next.
    starts, seconds = starts[seconds > 0], seconds[seconds > 0]
    starts, ends = np.sort(starts), np.sort(starts + seconds - np.minimum(0.002, seconds / 10))
    moments = np.concatenate([starts, window.edges[:-1]])
    return window.peaks(moments, np.searchsorted(starts, moments, side="right") - np.searchsorted(ends, moments))


def load(window: Window) -> Json | None:
    values = window.table.numbers("load")
    known = window.rows & ~np.isnan(values)
    if not known.any():
        return None
    peak = window.peaks(window.started[known], values[known])
    return {"mean": listed(window.means(known, values)), "peak": listed(peak)}

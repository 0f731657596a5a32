"""A period of history, cut into buckets for charts."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from agentguard.prediction.history import FalseKills, Floats, Indexes, Mask, Table, attempts

Json = dict[str, Any]

HOUR, DAY = 3600, 86_400
PERIODS = {"1h": HOUR, "24h": DAY, "7d": 7 * DAY, "30d": 30 * DAY, "all": math.inf}
_STEPS = (1, 2, 5, 15, 30, 60, 120, 300, 900, 1800, HOUR, 3 * HOUR, 6 * HOUR, 12 * HOUR, DAY, 2 * DAY, 7 * DAY)
_MOST_BUCKETS = 90


class Window:
    """It ends at the last attempt, so that imported history of any age fills it. The table must hold an attempt."""

    def __init__(self, table: Table, kills: FalseKills, period: str) -> None:
        self.table, self.kills = table, kills
        self.started, self.duration = table.numbers("started_at"), table.numbers("duration")
        real = attempts(table)
        self.end = float(self.started.max(where=real, initial=-math.inf))
        self.rows: Mask = real & (self.started >= self.end - PERIODS[period])
        self.start = float(self.started.min(where=self.rows, initial=math.inf))
        least = (self.end - self.start) / _MOST_BUCKETS
        self.step = next((step for step in _STEPS if step >= least), math.ceil(least / DAY) * DAY)
        first = self.start // self.step * self.step
        self.edges = first + self.step * np.arange((self.end - first) // self.step + 2)
        self.timed_out = self.where("outcome", "timeout")
        self.hung = self.timed_out & ~kills.proven
        self.expired = self.where("cause", "pool")
        self.out_of_time = self.timed_out | self.expired

    def where(self, field: str, *values: str | None) -> Mask:
        return self.rows & self.table.labels(field).among(*values)

    def bucket_of(self, moments: Floats) -> Indexes:
        places: Indexes = ((moments - self.edges[0]) / self.step).astype(np.intp)
        return places.clip(0, len(self.edges) - 2)

    @cached_property
    def buckets(self) -> Indexes:
        return self.bucket_of(self.started)

    def series(self, rows: Mask | Indexes, weights: Floats | None = None) -> Floats:
        """Count some rows, or sum their weights, in each bucket."""
        sums = np.bincount(self.buckets[rows], None if weights is None else weights[rows], len(self.edges) - 1)
        return sums.astype(np.float64)

    def peaks(self, moments: Floats, values: ArrayLike) -> Floats:
        peaks = np.full(len(self.edges) - 1, -np.inf)
        np.maximum.at(peaks, self.bucket_of(moments), np.asarray(values, dtype=float))
        return peaks

    def means(self, rows: Mask | Indexes, values: Floats) -> Floats:
        counts = self.series(rows)
        return self.series(rows, values) / np.where(counts > 0, counts, np.nan)


def listed(values: ArrayLike) -> list[float | None]:
    """Numbers for JSON: short, and null where there is none."""
    return [float(f"{value:.5g}") if math.isfinite(value) else None for value in np.asarray(values, float).tolist()]


def count(mask: Mask) -> int:
    return int(np.count_nonzero(mask))

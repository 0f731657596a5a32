"""The drift rule, for the live predictor, the command line and the dashboard alike."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from agentguard._base.settings import settings

DAY = 86_400.0
RECENT = 3 * DAY
BASELINE = 30 * DAY
LEAST_RUNS = 10


@dataclass(frozen=True, slots=True)
class DriftMeasure:
    recent: float
    """The median seconds of the last 3 days."""
    baseline: float
    """The median seconds of the 30 days before those."""
    ratio: float
    drifted: bool
    """Whether ``ratio`` passes the ``alert_drift`` setting."""


def measure_drift(started_at: ArrayLike, durations: ArrayLike, *, now: float) -> DriftMeasure | None:
    """Compare one task's finished runs, given in any order. ``None`` while either period has too few."""
    age = now - np.asarray(started_at, dtype=float)
    seconds = np.asarray(durations, dtype=float)
    periods = seconds[(age >= 0) & (age < RECENT)], seconds[(age >= RECENT) & (age < RECENT + BASELINE)]
    if min(map(len, periods)) < LEAST_RUNS:
        return None
    recent, baseline = (float(np.median(period)) for period in periods)
    if baseline == 0:
        return None
    return DriftMeasure(recent, baseline, recent / baseline, recent / baseline > settings.alert_drift)

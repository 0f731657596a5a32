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
    """How a task's recent runs compare with its earlier ones."""

    recent: float
    """The median seconds of the last 3 days."""
    baseline: float
    """The median seconds of the 30 days before those."""
    ratio: float
    drifted: bool
    """Whether ``ratio`` passes the ``alert_drift`` setting."""


def measure_drift(started_at: ArrayLike, durations: ArrayLike, *, now: float) -> DriftMeasure | None:
    """Compare a task's last 3 days with the 30 before.

    Args:
        started_at: When its finished runs started, in any order.
        durations: The seconds that each took.
        now: The Unix time at which the 3 days end.

    Returns:
        ``None`` while either period has fewer than 10 runs.
    """
    age = now - np.asarray(started_at, dtype=float)
    seconds = np.asarray(durations, dtype=float)
    periods = seconds[(age >= 0) & (age < RECENT)], seconds[(age >= RECENT) & (age < RECENT + BASELINE)]
    if min(map(len, periods)) < LEAST_RUNS:
        return None
    recent, baseline = (float(np.median(period)) for period in periods)
    if baseline == 0:
        return None
    return DriftMeasure(recent, baseline, recent / baseline, recent / baseline > settings.alert_drift)

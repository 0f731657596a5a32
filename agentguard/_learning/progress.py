"""What progress says about an attempt: how much longer it deserves, and when it will end."""

from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING

from agentguard._budgets.progress import Progress
from agentguard._budgets.protocols import Eta

if TYPE_CHECKING:
    from agentguard._predictor.estimate import Estimate

_MARGIN = 1.5
_GAPS = 3.0
_WRAP_UP = 0.1
"""The share of its time so far that work gets after its last unit, to finish off."""
_PRIOR = 0.25
"""Sub-steps count in full once they add up to well over this share of the usual duration."""
_MOST_SUBSTEPS = 256
_MEMORY = 0.8
_TRUSTED_REPORTS = 4


class Heartbeats:
    """The ``done`` and ``total`` of heartbeats. Only getting further than before counts."""

    def __init__(self) -> None:
        self.progress = Progress()
        self._longest_gap = 0.0

    def needs(self, elapsed: float, done: float | None, total: float | None, usual_limit: float) -> float:
        """The limit that this report earns, from the start; 0 if it earns nothing."""
        progress = self.progress
        new_phase = total is not None and total != progress.total
        progress.report(elapsed, None, total)
        if done is None or done == inf:
            return 0.0
        if progress.total is not None:
            done = min(done, progress.total)
        if progress.done is not None and done <= progress.done and not (new_phase and done < progress.done):
            return 0.0
        self._longest_gap = gap = max(self._longest_gap, elapsed - progress.at)
        progress.report(elapsed, done, None)
        eta = progress.eta(elapsed)
        if eta is None or not eta.expected < inf:
            return 0.0
        to_finish = _MARGIN * eta.expected + _GAPS * min(gap, eta.expected)
        # Far from the end, time is given a piece at a time, so that a hang does not get all that the work would have.
        to_report_again = max(usual_limit, _GAPS * gap)
        return elapsed + max(min(to_finish, to_report_again), _WRAP_UP * elapsed)


@dataclass(slots=True)
class _Pace:
    took: float = 0.0
    expected: float = 0.0

    def add(self, took: float, expected: float) -> None:
        self.took += took
        self.expected += expected

    def slowness(self, usual_duration: float) -> float:
        prior = _PRIOR * usual_duration
        return (self.took + prior) / (self.expected + prior)

    def needs(self, usual_duration: float, usual_limit: float) -> float:
        """The time already lost, and the rest of the limit at the same pace."""
        if not self.expected:
            return 0.0
        rest = max(0.0, usual_limit - self.expected) * (self.slowness(usual_duration) - 1)
        # Concurrent or endless sub-steps add up to more than the limit, and then only their ratio means anything.
        return min(usual_limit + self.took - self.expected + rest, usual_limit * self.took / self.expected)


class Substeps:
    """How much slower the finished sub-steps were than predicted, or than those in the same place in earlier runs."""

    def __init__(self, usual: list[float]) -> None:
        self._remembered, self._usual = usual, usual.copy()
        self._times: list[float] = []
        self._by_prediction, self._by_place = _Pace(), _Pace()

    def add(self, took: float, expected: float | None) -> None:
        place = len(self._times)
        if place < _MOST_SUBSTEPS:
            self._times.append(took)
        if expected is not None:
            self._by_prediction.add(took, expected)
        if place < min(len(self._usual), _MOST_SUBSTEPS):
            self._by_place.add(took, self._usual[place])

    def slowness(self, usual_duration: float) -> float:
        paces = [pace.slowness(usual_duration) for pace in (self._by_prediction, self._by_place) if pace.expected]
        return max(paces, default=1.0)

    def needs(self, usual_duration: float, usual_limit: float) -> float:
        return max(pace.needs(usual_duration, usual_limit) for pace in (self._by_prediction, self._by_place))

    def remember(self) -> None:
        """After a run that succeeded, make its sub-steps part of the usual ones."""
        both = [_MEMORY * old + (1 - _MEMORY) * new for old, new in zip(self._usual, self._times, strict=False)]
        self._remembered[:] = both + self._times[len(both) :]


def eta_from_history(estimate: "Estimate", elapsed: float, slowness: float) -> Eta:
    """What is left of the runs that took at least this long."""
    passed = estimate.cdf(elapsed / slowness)
    if passed > 0.999:
        # Beyond all experience, the best guide is how long it has taken already.
        return Eta(0.25 * elapsed, 0.02 * elapsed, 2 * elapsed)
    expected, low, high = (
        max(0.0, slowness * estimate.quantile(passed + (1 - passed) * share) - elapsed) for share in (0.5, 0.05, 0.95)
    )
    return Eta(expected, low, high)


def blend(usual: Eta | None, heartbeats: Heartbeats, elapsed: float) -> Eta | None:
    """History gives way to the work's own pace, as that is reported more often and covers more of it."""
    progress = heartbeats.progress
    own = progress.eta(elapsed)
    if usual is None or own is None or not own.high < inf:
        return usual or own
    weight = min(1.0, max(progress.reports / _TRUSTED_REPORTS, (progress.done or 0) / (progress.total or inf)))
    return Eta(
        weight * own.expected + (1 - weight) * usual.expected,
        weight * own.low + (1 - weight) * usual.low,
        weight * own.high + (1 - weight) * usual.high,
    )

"""The learned limit of one attempt: the one place where a prediction is widened or shortened before it is enforced."""

from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING

from agentguard._base.settings import settings
from agentguard._budgets.protocols import Ending, Eta, Work
from agentguard._history.rows import FINISHED
from agentguard._learning.progress import Heartbeats, Substeps, blend, eta_from_history
from agentguard._learning.service import LearningService
from agentguard._predictor.limits import LimitOptions
from agentguard._telemetry import metrics

if TYPE_CHECKING:
    from agentguard._predictor.estimate import Estimate

SLOW_FACTOR = 2.0
NEAR_LIMIT = 0.8
CALM_LOAD, FULL_LOAD = 0.5, 0.95
MOST_FOR_LOAD = MOST_FOR_PRIORITY = 0.5
RACED_FACTOR = 4.0
"""A raced attempt gets the limit that two retries would have reached by doubling."""
RACED_FACTOR_BEFORE_DEADLINE = 16.0
"""There a cut may lose the task. It helps only if the races hang too, which is rarer than a healthy run this slow."""
SHARE_OF_TIME_LEFT = 1 / 3
"""A hang may take this much, which leaves as much for the retry and as much for the work after it."""
ROOM_PAST_P95 = 1.5
"""However near the deadline is, a limit is not shortened below this many times the p95."""
_SIZE_TOLERANCE = 1.1
_LARGEST_SIZE = 1e20


class LearnedAttemptLimit:
    # Class-level defaults, so that an attempt pays only for what it uses.
    source = "default"
    _heartbeats: Heartbeats | None = None
    _substeps: Substeps | None = None
    _total: float | None = None
    """The size, if only a heartbeat has told it."""
    _predicted_size: float | None = None

    def __init__(
        self, service: LearningService, work: Work, options: LimitOptions, started_at: float, load: float | None
    ) -> None:
        self._service, self._work, self._options = service, work, options
        self._started_at, self._load = started_at, load
        self._shared = service.serving()
        self._shadow = settings.shadow
        self._base = self._granted = self._decide(work)
        self.seconds = options.max if self._shadow else self._granted

    def _decide(self, work: Work) -> float:
        options, load = self._options, self._load
        estimate = self._estimate = self._shared.predict(work, options, self._started_at, load)
        if estimate is None:
            self.p50, self.p95 = options.default / 4, options.default
            return min(options.max, max(options.default, options.after_cut(work.cut_at or 0)))
        seconds, self.p50, self.p95, self.source = estimate.timeout, estimate.p50, estimate.p95, estimate.source
        if (work.priority or (load is not None and load > CALM_LOAD)) and self.source != "default":
            seconds *= _margin(load or 0.0, work.priority)
        if work.raced:
            seconds *= RACED_FACTOR if work.time_to_retry == inf else RACED_FACTOR_BEFORE_DEADLINE
        elif seconds > SHARE_OF_TIME_LEFT * work.time_to_retry and estimate.count:
            seconds = _within(work.time_to_retry, seconds, estimate, max(options.min, 2 * (work.cut_at or 0)))
        return seconds if seconds < options.max else options.max

    @property
    def slow_at(self) -> float:
        granted, p95 = self._granted, self.p95
        if self.source == "default":
            return NEAR_LIMIT * granted
        if SLOW_FACTOR * p95 < NEAR_LIMIT * granted:
            return SLOW_FACTOR * p95
        # A steady task's limit is close to its usual time, and its usual time is not slow.
        return min(SLOW_FACTOR * p95, max(NEAR_LIMIT * granted, (p95 + granted) / 2 if p95 < granted else 0.0))

    def revise(self, elapsed: float, done: float | None, total: float | None) -> float:
        with self._shared.lock:
            if total is not None and self._work.size is None and 0 < total < _LARGEST_SIZE:
                self._correct_size(elapsed, total)
            if self._heartbeats is None:
                self._heartbeats = Heartbeats()
            return self._grant(elapsed, self._heartbeats.needs(elapsed, done, total, self._base))

    def _correct_size(self, elapsed: float, size: float) -> None:
        self._total, before = size, self._predicted_size
        if self._shared.ready and (before is None or not 1 / _SIZE_TOLERANCE < size / before < _SIZE_TOLERANCE):
            self._predicted_size = size
            self._base = self._decide(replace(self._work, size=size))
            self._grant(elapsed, self._base)

    def pace(self, elapsed: float, took: float, expected: float | None) -> float:
        with self._shared.lock:
            if self._substeps is None:
                self._substeps = Substeps(self._shared.served(self._work).usual_substeps)
            self._substeps.add(took, expected)
            return self._grant(elapsed, self._substeps.needs(self.p50, self._base))

    def _grant(self, elapsed: float, seconds: float) -> float:
        # In shadow mode the work outlives its limit, and what it reports after that would have come too late.
        if seconds > self._granted > elapsed:
            self._granted = min(seconds, self._options.max)
        return self._options.max if self._shadow else self._granted

    def eta(self, elapsed: float) -> Eta | None:
        usual = None
        if self._estimate is not None and self.source != "default":
            slowness = 1.0 if self._substeps is None else self._substeps.slowness(self.p50)
            usual = eta_from_history(self._estimate, elapsed, slowness)
        return usual if self._heartbeats is None else blend(usual, self._heartbeats, elapsed)

    def close(self, ending: Ending) -> None:
        work, estimate = self._work, self._estimate
        if self._total is not None:
            work = replace(work, size=self._total)
            if self._total != self._predicted_size:
                estimate = None
        if estimate is not None and ending.seconds > estimate.timeout:
            # A run that was given more time was not killed, and must not count as a false kill.
            estimate = replace(estimate, timeout=self._granted)
        if self._shadow:
            cause = "shadow" if ending.outcome in FINISHED and ending.seconds > self._granted else ending.cause
            ending = replace(ending, limit=self._granted, cause=cause)
        p50, p95 = (None, None) if self.source == "default" else (self.p50, self.p95)
        if ending.outcome == "ok":
            if self._substeps is not None:
                self._substeps.remember()
            if p50:
                metrics.prediction_was_off(work.task, ending.seconds / p50)
        self._service.record(work, ending, self._started_at, self._load, self.source, p50, p95, estimate)


def _margin(load: float, priority: int) -> float:
    """What load and priority multiply a limit by."""
    strain = (load - CALM_LOAD) / (FULL_LOAD - CALM_LOAD)
    widening = MOST_FOR_LOAD * (0.0 if strain < 0 else strain if strain < 1 else 1.0)
    if priority < 0:
        # It is the first to be starved, so its slowness says least about its health. Up to twice the widening.
        return 1 + widening * (1 + priority / (priority - 1))
    return (1 + widening) * (1 + MOST_FOR_PRIORITY * priority / (priority + 2))


def _within(left: float, seconds: float, estimate: "Estimate", least: float) -> float:
    """Fit a limit to a near deadline. A cut helps only if it leaves time for the retry."""
    cut = min(seconds, max(SHARE_OF_TIME_LEFT * left, ROOM_PAST_P95 * estimate.p95, least))
    return cut if cut + estimate.p50 < left else max(seconds, left)

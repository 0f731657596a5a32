"""The learned limit of one attempt, from its start to its row in history."""

from dataclasses import replace

from agentguard._base.settings import settings
from agentguard._budgets.protocols import Ending, Eta, Work
from agentguard._history.rows import FINISHED
from agentguard._learning.load import margin
from agentguard._learning.progress import Reported, Substeps, blend, eta_from_history
from agentguard._learning.service import Ledger
from agentguard._learning.shared import Prediction
from agentguard._predictor.limits import Learned
from agentguard._telemetry import metrics

SLOW_FACTOR = 2.0
NEAR_LIMIT = 0.8
_SIZE_TOLERANCE = 1.1
_LARGEST_SIZE = 1e20


class LearnedAttemptLimit:
    # Class-level defaults, so that an attempt pays only for what it uses.
    _reported: Reported | None = None
    _substeps: Substeps | None = None
    _total: float | None = None
    """The size, if only a heartbeat has told it."""
    _predicted_size: float | None = None

    def __init__(self, ledger: Ledger, work: Work, limit: Learned, started_at: float, load: float | None) -> None:
        self._ledger, self._work, self._limit, self._started_at, self._load = ledger, work, limit, started_at, load
        self._learner = ledger.serving()
        self._shadow = settings.shadow
        self._base = self._granted = self._predict(work)
        self.seconds = limit.max if self._shadow else self._granted

    def _predict(self, work: Work) -> float:
        prediction = self._prediction = self._learner.predict(work, self._limit, self._started_at, self._load)
        self.p50, self.p95, self.source = prediction.p50, prediction.p95, prediction.source
        if prediction.source == "default":
            return prediction.timeout
        return min(prediction.timeout * margin(self._load, work.priority), self._limit.max)

    @property
    def slow_at(self) -> float:
        near = NEAR_LIMIT * self._granted
        if self.source == "default":
            return near
        if self.p95 < self._granted:
            # A steady task's limit is close to its usual time, and its usual time is not slow.
            near = max(near, (self.p95 + self._granted) / 2)
        return min(SLOW_FACTOR * self.p95, near)

    def chance(self, seconds: float) -> float:
        estimate = self._prediction.estimate
        return 1.0 if estimate is None or self.source == "default" else estimate.cdf(seconds)

    def revise(self, elapsed: float, done: float | None, total: float | None) -> float:
        with self._learner.lock:
            if total is not None and self._work.size is None and 0 < total < _LARGEST_SIZE:
                self._correct_size(elapsed, total)
            if self._reported is None:
                self._reported = Reported()
            return self._grant(elapsed, self._reported.needs(elapsed, done, total, self._base))

    def _correct_size(self, elapsed: float, size: float) -> None:
        self._total, before = size, self._predicted_size
        if self._learner.ready and (before is None or not 1 / _SIZE_TOLERANCE < size / before < _SIZE_TOLERANCE):
            self._predicted_size = size
            self._base = self._predict(replace(self._work, size=size))
            self._grant(elapsed, self._base)

    def pace(self, elapsed: float, took: float, expected: float | None) -> float:
        with self._learner.lock:
            if self._substeps is None:
                self._substeps = Substeps(self._learner.usual_substeps.get(self._work.task, []))
            self._substeps.add(took, expected)
            return self._grant(elapsed, self._substeps.needs(self.p50, self._base))

    def _grant(self, elapsed: float, seconds: float) -> float:
        # In shadow mode the work outlives its limit, and what it reports after that would have come too late.
        if seconds > self._granted > elapsed:
            self._granted = min(seconds, self._limit.max)
        return self._limit.max if self._shadow else self._granted

    def eta(self, elapsed: float) -> Eta | None:
        estimate, usual = self._prediction.estimate, None
        if estimate is not None and self.source != "default":
            slowness = 1.0 if self._substeps is None else self._substeps.slowness(self.p50)
            usual = eta_from_history(estimate, elapsed, slowness)
        return usual if self._reported is None else blend(usual, self._reported, elapsed)

    def close(self, ending: Ending) -> None:
        work, prediction = self._work, self._prediction
        if self._total is not None:
            work = replace(work, size=self._total)
            if self._total != self._predicted_size:
                prediction = Prediction(prediction.timeout, self.p50, self.p95, self.source)
        if prediction.estimate is not None and ending.seconds > prediction.timeout:
            # A run that load or progress saved was not killed, and must not count as a false kill.
            prediction.estimate = replace(prediction.estimate, timeout=self._granted)
        if self._shadow:
            cause = "shadow" if ending.outcome in FINISHED and ending.seconds > self._granted else ending.cause
            ending = replace(ending, limit=self._granted, cause=cause)
        if ending.outcome == "ok":
            if self._substeps is not None and work.task in self._learner.limits:
                self._learner.usual_substeps[work.task] = self._substeps.new_usual()
            if self.source != "default" and self.p50 > 0:
                metrics.prediction_was_off(work.task, ending.seconds / self.p50)
        self._ledger.add(work, ending, self._started_at, self._load, prediction)

"""The in-memory predictor of durations and limits."""

import os
import time
from collections import deque
from heapq import heappop, heappush
from math import exp, inf, log

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._base.errors import ModelError
from agentguard._history.rows import Features, HistoryRow
from agentguard._predictor.calibration import POOL_RUNS, PRIOR_SHAPE, TASK_RUNS, Scores
from agentguard._predictor.censoring import DOUBLING, PROBE
from agentguard._predictor.estimate import P50, P95, P99, Estimate, Source, seconds_of
from agentguard._predictor.inputs import Call, Example, checked_call
from agentguard._predictor.limits import Learned
from agentguard._predictor.model.candidate import Candidate, Snapshot
from agentguard._predictor.model.serve import Model
from agentguard._predictor.profiles import Profile
from agentguard._predictor.statistics import LEAST_SCORED, Knowledge

__all__ = ["Candidate", "Estimate", "Predictor", "Profile", "Snapshot"]

OUTCOMES = ("ok", "error", "timeout", "cancelled")
TRAINING_RUNS = 12_000
_LEAST_FOR_PROFILE = 5
_LEAST_FOR_RATE = 30
_LEAST_HEADROOM = log(1.1)
_MOST_OVERLAPPING = 32


class Predictor:
    """Learns how long tasks take. Not thread-safe: only a ``Snapshot`` may be used from another thread."""

    def __init__(self) -> None:
        self._knowledge = Knowledge()
        self._examples: deque[Example] = deque(maxlen=TRAINING_RUNS)
        self._model: Model | None = None
        # Stored attempts that were still running when the latest one started, earliest end first.
        self._overlapping: list[tuple[float, int, Call, float, str, float, bool]] = []
        self._learned = 0

    @property
    def trained_at(self) -> float | None:
        """The Unix time at which the serving model was trained."""
        return None if self._model is None else self._model.trained_at

    def estimate(
        self,
        task: str,
        limit: Learned,
        *,
        size: float | None = None,
        tenant: str | None = None,
        features: Features | None = None,
        at: float | None = None,
        priority: int = 0,
        load: float | None = None,
        cut_at: Seconds | None = None,
    ) -> Estimate:
        """Predict one call. ``cut_at`` is the limit at which its previous attempt was cut."""
        if not isinstance(limit, Learned):
            raise TypeError(f"limit must come from learned(...), not be {type(limit).__name__}")
        call = checked_call(task, tenant, size, features, time.time() if at is None else at, priority, load)
        call.least = limit.min
        if cut_at is not None:
            call.cut_at = checks.seconds("cut_at", cut_at)
        if self._overlapping:
            self._settle(inf)
        knowledge = self._knowledge
        known = knowledge.tasks.get(task)
        if known is not None:
            known.rate, known.least = limit.false_kill_rate, limit.min
            knowledge.predict(call, known, self._model)

        source: Source = "default"
        if known is None or not call.evidence:
            # Nothing has finished yet, so a cut may only mean that the default is too short.
            count, last_cut = 0, -inf if known is None else known.profile.cell.last_cut
            timeout = max(limit.default, exp(last_cut + DOUBLING))
            centre, width, shape = log(limit.default / 4), 1.3, PRIOR_SHAPE
        else:
            count, centre, width = known.profile.cell.count, call.centre, call.width
            shape = known.scores.shape or known.scores.fresh_shape(knowledge.pool.scores)
            if call.beyond and call.assumed_size is not None:
                # Where sizes have hardly varied, nothing has shown that time does not follow them.
                centre += call.beyond / (1 + 4 * known.profile.trend.variance)
            level = max(call.usual_limit, centre + width * shape[P50] + _LEAST_HEADROOM)
            gap = log(limit.default) - level
            level += (gap if gap > 0 else gap / 5) * knowledge.default_weight(count, limit.false_kill_rate)
            timeout = seconds_of(level + (max(call.doubt, PROBE) if call.probe else call.doubt))
            if count >= _LEAST_FOR_PROFILE:
                source = "model" if call.corrections else "profile"
        if call.cut_at:
            timeout = max(timeout, limit.after_cut(call.cut_at))
        return Estimate(
            limit.min if timeout < limit.min else limit.max if timeout > limit.max else timeout,
            seconds_of(centre + width * shape[P50]),
            seconds_of(centre + width * shape[P95]),
            seconds_of(centre + width * shape[P99]),
            source,
            count,
            (centre, width, shape),
            call,
        )

    def observe(self, estimate: Estimate, seconds: Seconds, outcome: str) -> None:
        """Learn how the call ended: ``ok``, ``error``, ``timeout`` (a lower bound) or ``cancelled`` (no evidence)."""
        if not isinstance(estimate, Estimate):
            raise TypeError(f"estimate must come from Predictor.estimate(), not be {type(estimate).__name__}")
        seconds = _checked_result("seconds", seconds, outcome)
        if self._overlapping:
            self._settle(inf)
        self._record(estimate._call, seconds, outcome, estimate.timeout, True)

    def learn(self, row: HistoryRow) -> None:
        """Take in a stored or imported attempt. Give them oldest first."""
        if not isinstance(row, HistoryRow):
            raise TypeError(f"row must be a HistoryRow, not {type(row).__name__}")
        call = checked_call(row.task, row.tenant, row.size, row.features, row.started_at, row.priority, row.load)
        seconds = _checked_result("duration", row.duration, row.outcome)
        if row.outcome == "cancelled" or (row.outcome == "timeout" and row.cause not in ("", "limit", "shadow")):
            return
        # Predicting it from runs that had not yet ended would make predictions look better than they can be.
        self._settle(call.at)
        task, model = self._knowledge.task(call.task), self._model
        call.least = task.least
        if row.attempt > 1:
            call.cut_at, task.cuts.last_limit = task.cuts.last_limit, None
        # A model brings the scores of the runs that it was trained on.
        scored = model is None or call.at > model.data_until or call.task not in model.tasks
        self._knowledge.predict(call, task, model if scored else None)
        limit = row.limit if row.cause == "shadow" and row.limit is not None else inf
        self._learned += 1
        heappush(self._overlapping, (call.at + seconds, self._learned, call, seconds, row.outcome, limit, scored))

    def _settle(self, until: float) -> None:
        overlapping = self._overlapping
        while overlapping and (overlapping[0][0] <= until or len(overlapping) >= _MOST_OVERLAPPING):
            self._record(*heappop(overlapping)[2:])

    def _record(self, call: Call, seconds: float, outcome: str, limit: float, scored: bool) -> None:
        if outcome == "cancelled":
            return
        knowledge = self._knowledge
        task = knowledge.task(call.task)
        if outcome == "timeout":
            example = knowledge.cut(call, task, seconds, scored)
        else:
            if call.evidence < LEAST_SCORED <= task.profile.cell.weight:
                # It started in a first burst, before anything was known. Scoring it now is better than never.
                call = call.again()
                knowledge.predict(call, task, self._model)
            example = knowledge.finished(call, task, seconds, limit, scored)
        if example is not None:
            self._examples.append(example)

    def profiles(self) -> list[Profile]:
        """Summaries of finished runs: for each task, and for each size class, tenant and pair of them within it."""
        self._settle(inf)
        tasks = self._knowledge.tasks
        cells = {(name, None, None): task.profile.cell for name, task in tasks.items()} | self._knowledge.cells
        found = [cell.summary(*key) for key, cell in cells.items() if cell.count and key[0] in tasks]
        return sorted(found, key=lambda profile: (profile.task, profile.tenant or "", profile.size_class or ()))

    def false_kill_rate(self, task: str) -> float | None:
        """The estimated share of the task's healthy runs that were recently cut, or ``None`` with too few runs."""
        self._settle(inf)
        known = self._knowledge.tasks.get(checks.text("task", task))
        if known is None or known.cuts.healthy < _LEAST_FOR_RATE:
            return None
        return known.cuts.false_kills / known.cuts.healthy

    def fit(self) -> bool:
        """Train on recent runs, and say whether a new model was adopted."""
        candidate = self.snapshot().train()
        return candidate is not None and self.adopt(candidate)

    def snapshot(self) -> Snapshot:
        """A cheap copy of recent runs, to train on in another thread."""
        self._settle(inf)
        return Snapshot(tuple(self._examples), self._model)

    def adopt(self, model: Candidate | bytes) -> bool:
        """Serve ``model`` if it is no worse than what is serving, and say whether it was. Bytes are examined first."""
        if not isinstance(model, Candidate):
            model = self.snapshot().examine(model)
        if not model.acceptable:
            return False
        self._settle(inf)
        knowledge, old, new = self._knowledge, self._model, model._model
        # Scores describe the tier that made them. One model's hold for the next, but a profile's do not.
        if old is None:
            knowledge.pool.scores = Scores(POOL_RUNS, *model._scores[None])
        for name in sorted(new.tasks if old is None else new.tasks - old.tasks):
            knowledge.task(name).scores = Scores(TASK_RUNS, *model._scores[name])
        if old is not None:
            for name in (old.tasks - new.tasks) & knowledge.tasks.keys():
                knowledge.tasks[name].scores = Scores(TASK_RUNS)
        self._model = new
        return True

    def model_bytes(self) -> bytes | None:
        """The serving model, without the profiles, for another process to adopt."""
        return None if self._model is None else self._model.data

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the model, if there is one, and the profiles to one ONNX file."""
        from agentguard._predictor.model import export as saving

        self._settle(inf)
        saving.write(path, self._knowledge, self._model)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Predictor":
        """Read what ``export`` wrote. A damaged or mismatched file is a ``ModelError``."""
        from agentguard._predictor.model import export as saving

        predictor = cls()
        try:
            predictor._knowledge, predictor._model = saving.read(path)
        except ModelError as error:
            raise ModelError(f"{os.fspath(path)}: {error}") from error.__cause__
        return predictor


def _checked_result(option: str, seconds: object, outcome: object) -> float:
    if outcome not in OUTCOMES:
        raise ValueError(f"outcome must be one of {', '.join(OUTCOMES)}, not {outcome!r}")
    if type(seconds) is not float or not seconds >= 0:
        seconds = checks.seconds(option, seconds)
    if seconds == inf:
        raise ValueError(f"{option} must be finite")
    return seconds

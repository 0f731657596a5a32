"""The in-memory predictor of durations and limits."""

import os
import time
from collections import deque
from heapq import heappop, heappush
from math import exp, inf, log

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._base.errors import ModelError
from agentguard._history.rows import OUTCOMES, Features, HistoryRow
from agentguard._predictor import export
from agentguard._predictor.calibration import POOL_RUNS, PRIOR_SHAPE, TASK_RUNS, Scores
from agentguard._predictor.censoring import DOUBLING, PROBE
from agentguard._predictor.estimate import HIGHEST_LEVEL, P50, P95, P99, Estimate, Source
from agentguard._predictor.inputs import Call, Example, checked_call
from agentguard._predictor.limits import LimitOptions
from agentguard._predictor.model.candidate import Candidate, Snapshot
from agentguard._predictor.model.serve import ServedModel
from agentguard._predictor.profiles import SUMMARISED_RUNS, Profile
from agentguard._predictor.statistics import LEAST_SCORED, MOST_TASKS, Statistics

TRAINING_RUNS = 12_000
_LEAST_FOR_PROFILE = 5
_MOST_FOR_DEFAULT = 1000
_LEAST_FOR_RATE = 30
_LEAST_HEADROOM = log(1.1)
_MOST_OVERLAPPING = 32


class Predictor:
    """Learns how long tasks take, in memory. Not thread-safe: only a ``Snapshot`` may be used from another thread."""

    def __init__(self) -> None:
        self._statistics = Statistics()
        self._examples: deque[Example] = deque(maxlen=TRAINING_RUNS)
        self._model: ServedModel | None = None
        # Stored attempts that were still running when the latest one started, earliest end first.
        self._overlapping: list[tuple[float, int, Call, float, str, float, bool]] = []
        self._learned = 0
        self._first_origins: dict[str, str] = {}

    @property
    def trained_at(self) -> float | None:
        """The Unix time at which the serving model was trained."""
        return None if self._model is None else self._model.trained_at

    def task_for(self, name: str, origin: str) -> str:
        """The task under which a step is learned.

        The first function met under a name gets that name, and with it the history that has no origin. Any other
        function of that name is learned under its origin.

        Args:
            name: The step's name.
            origin: Its function's module and qualified name, as in ``HistoryRow.origin``. May be empty.
        """
        if not origin or self._first_origins.get(name) == origin:
            return name
        if name in self._first_origins or origin in self._statistics.tasks:
            return origin
        if len(self._first_origins) >= 4 * MOST_TASKS:
            del self._first_origins[next(iter(self._first_origins))]
        self._first_origins[name] = origin
        return name

    def estimate(
        self,
        task: str,
        limit: LimitOptions,
        *,
        size: float | None = None,
        tenant: str | None = None,
        features: Features | None = None,
        at: float | None = None,
        priority: int = 0,
        load: float | None = None,
        cut_at: Seconds | None = None,
    ) -> Estimate:
        """Predict the duration of one call, and give it a limit.

        Args:
            task: The name under which its runs are learned.
            limit: What ``learned(...)`` returned.
            size: How much work the call has, in any unit.
            tenant: Whom the call is for.
            features: Up to 100 more inputs for the model: numbers, booleans or strings.
            at: The Unix time of its start. Now, unless given.
            priority: An input of the model.
            load: An input of the model, from 0 to 1.
            cut_at: The limit at which this call's previous attempt was cut.
        """
        if not isinstance(limit, LimitOptions):
            raise TypeError(f"limit must come from learned(...), not be {type(limit).__name__}")
        call = checked_call(task, tenant, size, features, time.time() if at is None else at, priority, load)
        call.least = limit.min
        if cut_at is not None:
            call.cut_at = checks.seconds("cut_at", cut_at)
        if self._overlapping:
            self._settle(inf)
        statistics = self._statistics
        known = statistics.tasks.get(task)
        if known is not None:
            known.rate, known.least = limit.false_kill_rate, limit.min
            statistics.predict(call, known, self._model)

        source: Source = "default"
        if known is None or not call.evidence:
            # Nothing has finished yet, so a cut may only mean that the default is too short.
            count, last_cut = 0, -inf if known is None else known.profile.cell.last_cut
            timeout = max(limit.default, exp(last_cut + DOUBLING))
            centre, width, shape = log(limit.default / 4), 1.3, PRIOR_SHAPE
        else:
            count, centre, width = known.profile.cell.count, call.centre, call.width
            shape = known.scores.shape or known.scores.fresh_shape(statistics.pool.scores)
            if call.beyond and call.assumed_size is not None:
                # Where sizes have hardly varied, nothing has shown that time does not follow them.
                centre += call.beyond / (1 + 4 * known.profile.trend.variance)
            level = centre + width * shape[P50] + _LEAST_HEADROOM
            if level < call.usual_limit:
                level = call.usual_limit
            if count < _MOST_FOR_DEFAULT:
                gap = log(limit.default) - level
                level += (gap if gap > 0 else gap / 5) * statistics.default_weight(count, limit.false_kill_rate)
            level += max(call.doubt, PROBE) if call.probe else call.doubt
            timeout = exp(level if level < HIGHEST_LEVEL else HIGHEST_LEVEL)
            if count >= _LEAST_FOR_PROFILE:
                source = "model" if call.corrections else "profile"
        if call.cut_at:
            timeout = max(timeout, limit.after_cut(call.cut_at))
        timeout = limit.min if timeout < limit.min else limit.max if timeout > limit.max else timeout
        p50, p95, p99 = centre + width * shape[P50], centre + width * shape[P95], centre + width * shape[P99]
        if p99 > HIGHEST_LEVEL:
            p50, p95, p99 = min(p50, HIGHEST_LEVEL), min(p95, HIGHEST_LEVEL), HIGHEST_LEVEL
        return Estimate(timeout, exp(p50), exp(p95), exp(p99), source, count, (centre, width, shape), call)

    def observe(self, estimate: Estimate, seconds: Seconds, outcome: str, *, others: int = 0) -> None:
        """Learn how a call ended.

        Args:
            estimate: What ``estimate()`` gave for the call.
            seconds: How long it ran.
            outcome: ``ok``, ``error``, ``timeout`` (``seconds`` is a lower bound) or ``cancelled`` (no evidence).
            others: How many more calls succeeded under this estimate. They are counted, if the task has 500 runs.
        """
        if not isinstance(estimate, Estimate):
            raise TypeError(f"estimate must come from Predictor.estimate(), not be {type(estimate).__name__}")
        seconds = _checked_result("seconds", seconds, outcome)
        if self._overlapping:
            self._settle(inf)
        if others and (task := self._statistics.task(estimate.call.task)).profile.cell.count >= SUMMARISED_RUNS:
            self._statistics.count_unlearned(task, checks.count("others", others))
        self._record(estimate.call, seconds, outcome, estimate.timeout, True)

    def learn(self, row: HistoryRow) -> None:
        """Take in ``row``, a stored or imported attempt. Give the rows oldest first."""
        if not isinstance(row, HistoryRow):
            raise TypeError(f"row must be a HistoryRow, not {type(row).__name__}")
        call = checked_call(row.task, row.tenant, row.size, row.features, row.started_at, row.priority, row.load)
        call.task = self.task_for(call.task, row.origin)
        seconds = _checked_result("duration", row.duration, row.outcome)
        if row.outcome == "cancelled" or (row.outcome == "timeout" and row.cause not in ("", "limit", "shadow")):
            return
        # Predicting it from runs that had not yet ended would make predictions look better than they can be.
        self._settle(call.at)
        task, model = self._statistics.task(call.task), self._model
        call.least = task.least
        if row.attempt > 1:
            call.cut_at, task.cuts.last_limit = task.cuts.last_limit, None
        # A model brings the scores of the runs that it was trained on.
        scored = model is None or call.at > model.data_until or call.task not in model.tasks
        self._statistics.predict(call, task, model if scored else None)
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
        statistics = self._statistics
        task = statistics.task(call.task)
        if outcome == "timeout":
            example = statistics.cut(call, task, seconds, scored)
        else:
            if call.evidence < LEAST_SCORED <= task.profile.cell.weight:
                # It started in a first burst, before anything was known. Scoring it now is better than never.
                call = call.again()
                statistics.predict(call, task, self._model)
            example = (statistics.finished if outcome == "ok" else statistics.failed)(
                call, task, seconds, limit, scored
            )
        if example is not None:
            self._examples.append(example)

    def profiles(self) -> list[Profile]:
        """Summaries of finished runs: for each task, and for each size class, tenant and pair of them within it."""
        self._settle(inf)
        tasks = self._statistics.tasks
        cells = {(name, None, None): task.profile.cell for name, task in tasks.items()} | self._statistics.cells
        found = [cell.summary(*key) for key, cell in cells.items() if cell.count and key[0] in tasks]
        return sorted(found, key=lambda profile: (profile.task, profile.tenant or "", profile.size_class or ()))

    def false_kill_rate(self, task: str) -> float | None:
        """The estimated share of ``task``'s healthy runs that were recently cut, or ``None`` with too few runs."""
        self._settle(inf)
        known = self._statistics.tasks.get(checks.text("task", task))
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
        statistics, old, new = self._statistics, self._model, model.model
        # Scores describe the tier that made them. One model's hold for the next, but a profile's do not.
        if old is None:
            statistics.pool.scores = Scores(POOL_RUNS, *model.scores[None])
        for name in sorted(new.tasks if old is None else new.tasks - old.tasks):
            statistics.task(name).scores = Scores(TASK_RUNS, *model.scores[name])
        if old is not None:
            for name in (old.tasks - new.tasks) & statistics.tasks.keys():
                statistics.tasks[name].scores = Scores(TASK_RUNS)
        self._model = new
        return True

    def model_bytes(self) -> bytes | None:
        """The serving model, without the profiles, for another process to adopt."""
        return None if self._model is None else self._model.data

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the model, if there is one, and the profiles to one ONNX file at ``path``."""
        self._settle(inf)
        export.write(path, self._statistics, self._model)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Predictor":
        """Read what ``export`` wrote to ``path``. A damaged or mismatched file is a ``ModelError``."""
        predictor = cls()
        try:
            predictor._statistics, predictor._model = export.read(path)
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

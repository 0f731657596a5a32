"""The in-memory predictor of durations and limits."""

import os
from collections import deque
from math import exp, log
from statistics import fmean, pstdev

from agentguard import _options
from agentguard._errors import ModelError
from agentguard.prediction.estimate import Estimate
from agentguard.prediction.history.rows import Features, HistoryRow
from agentguard.prediction.learned import Learned
from agentguard.prediction.profiles import Profile
from agentguard.prediction.snapshot import Candidate, Snapshot

__all__ = ["Candidate", "Estimate", "Predictor", "Profile", "Snapshot"]


class Predictor:
    """Learns how long tasks take. Not thread-safe: only a ``Snapshot`` may be used from another thread."""

    def __init__(self) -> None:
        self._runs: dict[str, deque[float]] = {}
        self._normal: dict[str, tuple[float, float]] = {}

    @property
    def trained_at(self) -> float | None:
        """The Unix time at which the serving model was trained."""
        return None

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
        cut_at: float | None = None,
    ) -> Estimate:
        """Predict one call. ``cut_at`` is the limit at which its previous attempt was cut."""
        count = len(self._runs.get(_options.text("task", task), ()))
        centre, spread = log(limit.default / 4), 0.5
        if count:
            mean, square = self._normal[task]
            centre, spread = mean, ((max(square - mean * mean, 0) * count + 0.25) / (count + 1)) ** 0.5
        doubt = 1 / (1 + (count / 20) ** 2)
        timeout = exp(doubt * log(limit.default) + (1 - doubt) * (centre + 3 * spread + 0.1))
        timeout = min(max(timeout if count >= 5 else limit.default, 2 * (cut_at or 0), limit.min), limit.max)
        p50, p95, p99 = (exp(centre + z * spread) for z in (0, 1.645, 2.326))
        return Estimate(timeout, p50, p95, p99, "profile" if count >= 5 else "default", count, task)

    def observe(self, estimate: Estimate, seconds: float, outcome: str) -> None:
        """Learn how the call ended: ``ok``, ``error``, ``timeout`` or ``cancelled``."""
        self.learn(HistoryRow(0.0, estimate._call, _options.seconds("seconds", seconds), outcome))

    def learn(self, row: HistoryRow) -> None:
        """Take in a stored or imported attempt."""
        if row.outcome in ("ok", "error"):
            runs = self._runs.setdefault(row.task, deque(maxlen=1000))
            runs.append(row.duration)
            value, weight = log(max(row.duration, 1e-6)), 1 / min(len(runs), 100)
            mean, square = self._normal.get(row.task, (0.0, 0.0))
            self._normal[row.task] = mean + weight * (value - mean), square + weight * (value * value - square)

    def profiles(self) -> list[Profile]:
        """Summaries of recent finished runs."""
        found = []
        for task, runs in self._runs.items():
            p50, p95, p99 = (sorted(runs)[int(q * len(runs))] for q in (0.5, 0.95, 0.99))
            found.append(Profile(task, None, None, len(runs), fmean(runs), pstdev(runs), p50, p95, p99))
        return found

    def false_kill_rate(self, task: str) -> float | None:
        """The estimated share of the task's healthy runs that were recently cut, or ``None`` with too few runs."""
        return None

    def fit(self) -> bool:
        """Train on recent runs, and say whether a new model was adopted."""
        candidate = self.snapshot().train()
        return candidate is not None and self.adopt(candidate)

    def snapshot(self) -> Snapshot:
        """A cheap copy of recent runs, to train on in another thread."""
        return Snapshot(trainable=False)

    def adopt(self, model: Candidate | bytes) -> bool:
        """Serve ``model`` if it is no worse than what is serving, and say whether it was. Bytes are examined first."""
        if isinstance(model, bytes):
            self.snapshot().examine(model)
        return False

    def model_bytes(self) -> bytes | None:
        """The serving model alone, for another process to adopt."""
        return None

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the model and the profiles to one ONNX file."""
        raise ModelError("there is no model to export")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Predictor":
        """Read what ``export`` wrote."""
        raise ModelError(f"{path} is not an agentguard model")

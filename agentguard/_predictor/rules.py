"""The published rules of thumb for timeouts, which a replay compares learned limits with."""

from abc import ABC, abstractmethod
from bisect import bisect_right, insort
from collections import defaultdict, deque
from importlib.util import find_spec
from math import nan
from typing import Any

from agentguard._history.rows import HistoryRow
from agentguard._predictor.window import Window

_LEAST_RUNS = 20


class Rule(ABC):
    """A limit of ``multiplier`` times a statistic of finished runs, plus ``extra`` seconds."""

    name: str
    multiplier: float
    extra = 0.0

    @abstractmethod
    def statistic(self, row: HistoryRow) -> float | None:
        """``None`` while there are too few runs, and the default serves."""

    @abstractmethod
    def add(self, row: HistoryRow) -> None:
        """Learn from a finished run."""

    def fit(self) -> None:  # noqa: B027 (most rules have nothing to train)
        pass


def _percentile(ordered: Any, q: float) -> float:
    return float(ordered[int(q * len(ordered))])


class RecentMean(Rule):
    name, multiplier = "1.5 x mean of last 30", 1.5

    def __init__(self) -> None:
        self._runs: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=30))

    def statistic(self, row: HistoryRow) -> float | None:
        runs = self._runs[row.task]
        return sum(runs) / len(runs) if runs else None

    def add(self, row: HistoryRow) -> None:
        self._runs[row.task].append(row.duration)


class RecentPercentile(Rule):
    def __init__(self, multiplier: float, percent: int, runs: int, least: int) -> None:
        self.name, self.multiplier = f"{multiplier:g} x p{percent} of last {runs:,}", multiplier
        self._q, self._least = percent / 100, least
        self._runs: defaultdict[str, Window] = defaultdict(lambda: Window(runs))

    def statistic(self, row: HistoryRow) -> float | None:
        ordered = self._runs[row.task].ordered
        return _percentile(ordered, self._q) if len(ordered) >= self._least else None

    def add(self, row: HistoryRow) -> None:
        self._runs[row.task].add(row.duration)


class _AllRuns:
    def __init__(self) -> None:
        self.ordered: list[float] = []
        self._total = 0.0

    def add(self, seconds: float) -> None:
        insort(self.ordered, seconds)
        self._total += seconds

    @property
    def mean(self) -> float:
        return self._total / len(self.ordered)


class SizeBucket(Rule):
    name, multiplier = "1.2 x p95 of size bucket x tenant factor", 1.2

    def __init__(self) -> None:
        self._buckets: defaultdict[tuple[str, int], _AllRuns] = defaultdict(_AllRuns)
        self._tenants: defaultdict[tuple[str, str | None], deque[float]] = defaultdict(lambda: deque(maxlen=10))

    def _bucket(self, row: HistoryRow) -> _AllRuns:
        return self._buckets[row.task, bisect_right((100, 500, 2000), row.size or 0)]

    def statistic(self, row: HistoryRow) -> float | None:
        bucket, recent = self._bucket(row), self._tenants[row.task, row.tenant]
        if len(bucket.ordered) < _LEAST_RUNS:
            return None
        factor = sum(recent) / len(recent) / bucket.mean if recent and bucket.mean else 1.0
        return _percentile(bucket.ordered, 0.95) * factor

    def add(self, row: HistoryRow) -> None:
        self._bucket(row).add(row.duration)
        self._tenants[row.task, row.tenant].append(row.duration)


class BoostedMean(Rule):
    """A squared-error tree model on task, size, and the task's mean and p95."""

    name, multiplier, extra = "1.5 x boosted mean + 10 s", 1.5, 10.0

    def __init__(self) -> None:
        self._tasks: defaultdict[str, _AllRuns] = defaultdict(_AllRuns)
        self._numbers: dict[str, int] = {}
        self._inputs: list[list[float]] = []
        self._durations: list[float] = []
        self._booster: Any = None

    def _describe(self, row: HistoryRow) -> list[float]:
        runs, number = self._tasks[row.task], self._numbers.setdefault(row.task, len(self._numbers))
        return [number, nan if row.size is None else row.size, runs.mean, _percentile(runs.ordered, 0.95)]

    def statistic(self, row: HistoryRow) -> float | None:
        if self._booster is None or len(self._tasks[row.task].ordered) < _LEAST_RUNS:
            return None
        import numpy as np

        return max(0.0, float(self._booster.predict(np.array([self._describe(row)]), num_threads=1)[0]))

    def add(self, row: HistoryRow) -> None:
        if self._tasks[row.task].ordered:
            self._inputs.append(self._describe(row))
            self._durations.append(row.duration)
        self._tasks[row.task].add(row.duration)

    def fit(self) -> None:
        import lightgbm
        import numpy as np

        if len(self._durations) >= _LEAST_RUNS:
            data = lightgbm.Dataset(np.array(self._inputs), self._durations)
            self._booster = lightgbm.train({"objective": "l2", "num_threads": 1, "verbose": -1}, data, 100)


def can_train() -> bool:
    return all(map(find_spec, ("lightgbm", "onnx")))


def published_rules(*, boosted: bool) -> list[Rule]:
    rules = [RecentMean(), SizeBucket(), RecentPercentile(2, 90, 20, 5), RecentPercentile(1.2, 99, 1000, _LEAST_RUNS)]
    return [*rules, BoostedMean()] if boosted else rules

"""Replays recorded runs under learned limits, a fixed limit and the published rules of thumb."""

from abc import ABC, abstractmethod
from bisect import bisect_right, insort
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from heapq import heappop, heappush
from math import exp, inf, log
from statistics import fmean, quantiles
from typing import TypeVar

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._history.rows import FINISHED, HistoryRow
from agentguard._predictor.estimate import Estimate
from agentguard._predictor.limits import LimitOptions
from agentguard._predictor.model import can_train
from agentguard._predictor.predictor import Predictor
from agentguard._predictor.window import SortedWindow

LEAST_ROWS = 10
LEAST_RUNS = 20

Note = TypeVar("Note")


@dataclass(frozen=True, slots=True)
class PolicyResult:
    """How one way of setting limits fared in a replay."""

    name: str
    false_kills: float
    """The share of healthy runs that it cut when run live."""
    wait: float
    """The geometric mean of its limits in seconds: how long a typical hang would be waited for."""
    best_wait: float | None
    """Its wait if it saw every true duration and were tuned in hindsight to the learned limits' false kills.

    ``None`` if no multiplier cuts so few.
    """


@dataclass(frozen=True, slots=True)
class Report:
    """What ``replay`` found: a result for the ``learned`` limits, for the ``fixed`` default and for the ``rules``."""

    rows: int
    judged: int
    """The finished runs after the first fifth, which the figures are about."""
    limit: LimitOptions
    learned: PolicyResult
    fixed: PolicyResult
    rules: tuple[PolicyResult, ...]
    sources: Mapping[str, int]
    """How many of the judged runs each tier served."""

    @property
    def policies(self) -> tuple[PolicyResult, ...]:
        """Every result, that of the learned limits first."""
        return self.learned, self.fixed, *self.rules

    @property
    def best_rule(self) -> PolicyResult | None:
        """The rule with the shortest wait at equal false kills."""
        able = [rule for rule in self.rules if rule.best_wait is not None]
        return min(able, key=lambda rule: rule.best_wait or inf, default=None)


def replay(
    rows: Iterable[HistoryRow],
    *,
    default: Seconds | None = None,
    false_kill_rate: float = 0.005,
    train: bool | None = None,
    hangs_last: bool = False,
) -> Report:
    """Run each policy live over recorded runs, after letting it see the first fifth whole.

    Args:
        rows: The runs, in any order.
        default: The fixed limit to compare with. Unless given, 1.5 times the p99 of the first fifth.
        false_kill_rate: The share of healthy runs that the learned limits may cut.
        train: Whether a model is trained at every tenth of the rows. Unless given, if the ``train`` extra is there.
        hangs_last: Whether a recorded timeout lasts until the policy's limit, instead of ending as recorded.

    Raises:
        ValueError: There are too few runs to judge by.
    """
    train = can_train() if train is None else checks.flag("train", train)
    return Backtest(rows, default, false_kill_rate, checks.flag("hangs_last", hangs_last)).report(train)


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


class _Recent(Rule):
    """The mean of a task's last runs, or their percentile if one is given."""

    def __init__(self, multiplier: float, percent: int | None, runs: int, least: int) -> None:
        self.name = f"{multiplier:g} x {f'p{percent}' if percent else 'mean'} of last {runs:,}"
        self.multiplier, self._percent, self._least = multiplier, percent, least
        self._runs: defaultdict[str, SortedWindow] = defaultdict(lambda: SortedWindow(runs))

    def statistic(self, row: HistoryRow) -> float | None:
        ordered = self._runs[row.task].ordered
        if len(ordered) < self._least:
            return None
        return fmean(ordered) if self._percent is None else ordered[self._percent * len(ordered) // 100]

    def add(self, row: HistoryRow) -> None:
        self._runs[row.task].add(row.duration)


class _SizeBucket(Rule):
    name, multiplier = "1.2 x p95 of size bucket x tenant factor", 1.2

    def __init__(self) -> None:
        self._ordered: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
        self._totals: defaultdict[tuple[str, int], float] = defaultdict(float)
        self._tenants: defaultdict[tuple[str, str | None], deque[float]] = defaultdict(lambda: deque(maxlen=10))

    def _bucket(self, row: HistoryRow) -> tuple[str, int]:
        return row.task, bisect_right((100, 500, 2000), row.size or 0)

    def statistic(self, row: HistoryRow) -> float | None:
        bucket, recent = self._bucket(row), self._tenants[row.task, row.tenant]
        ordered, total = self._ordered[bucket], self._totals[bucket]
        if len(ordered) < LEAST_RUNS:
            return None
        return ordered[95 * len(ordered) // 100] * (fmean(recent) * len(ordered) / total if recent and total else 1.0)

    def add(self, row: HistoryRow) -> None:
        insort(self._ordered[self._bucket(row)], row.duration)
        self._totals[self._bucket(row)] += row.duration
        self._tenants[row.task, row.tenant].append(row.duration)


class Backtest:
    def __init__(self, rows: Iterable[HistoryRow], default: Seconds | None, rate: float, hangs_last: bool) -> None:
        # A cancelled run says nothing about its task's own duration.
        self._rows = sorted((row for row in rows if row.outcome != "cancelled"), key=lambda row: row.started_at)
        if (count := len(self._rows)) < LEAST_ROWS:
            raise ValueError(f"a replay needs at least {LEAST_ROWS} runs that were not cancelled, not {count}")
        self._first_live, self._hangs_last = count // 5, hangs_last
        self._healthy = [row.duration for row in self._rows[self._first_live :] if row.outcome in FINISHED]
        if not self._healthy:
            raise ValueError("no run after the first fifth finished, so there is nothing to judge")
        if default is None:
            seen = [row.duration for row in self._rows[: self._first_live] if row.outcome in FINISHED]
            if len(seen) < 2:
                raise ValueError("too few runs in the first fifth finished to choose a default from; give one")
            default = max(1.0, 1.5 * quantiles(seen, n=100, method="inclusive")[98])
        self._limit = LimitOptions.checked(default, None, 10 * checks.seconds("default", default), rate)

    def report(self, train: bool, further_rules: Sequence[Rule] = ()) -> Report:
        predictor, limit = Predictor(), self._limit

        def ask(row: HistoryRow) -> tuple[float, Estimate]:
            estimate = predictor.estimate(
                predictor.task_for(row.task, row.origin), limit, size=row.size, tenant=row.tenant,
                features=row.features, at=row.started_at, priority=row.priority, load=row.load,
            )  # fmt: skip
            return estimate.timeout, estimate

        answers = self._play(ask, predictor.observe, predictor.fit if train else lambda: None)
        limits = [seconds for seconds, _ in answers]
        kills, judged = self._kills(limits), len(limits)
        rules = (_Recent(1.5, None, 30, 1), _SizeBucket(), _Recent(2, 90, 20, 5), _Recent(1.2, 99, 1000, LEAST_RUNS))
        return Report(
            rows=len(self._rows),
            judged=judged,
            limit=limit,
            learned=self._result("learned", limits, _wait(limits)),
            fixed=self._result("fixed default", [limit.default] * judged, self._best_wait([1.0] * judged, 0, kills)),
            rules=tuple(self._judge(rule, kills) for rule in (*rules, *further_rules)),
            sources=dict(Counter(estimate.source for _, estimate in answers)),
        )

    def _play(
        self,
        ask: Callable[[HistoryRow], tuple[float, Note]],
        tell: Callable[[Note, float, str], None],
        fit: Callable[[], object],
    ) -> list[tuple[float, Note]]:
        """Return what ``ask`` gave for each judged run: a limit, and a note that ``tell`` gets back at its end."""
        refits = {len(self._rows) * tenth // 10 for tenth in range(2, 10)}
        running: list[tuple[float, int, Note, float, str]] = []
        answers = []
        for index, row in enumerate(self._rows):
            while running and running[0][0] <= row.started_at:
                tell(*heappop(running)[2:])
            if index in refits:
                fit()
            limit, note = answer = ask(row)
            seconds, outcome = row.duration, row.outcome
            if index >= self._first_live:
                if outcome in FINISHED:
                    answers.append(answer)
                if seconds > limit or (self._hangs_last and outcome == "timeout"):
                    seconds, outcome = limit, "timeout"
            heappush(running, (row.started_at + seconds, index, note, seconds, outcome))
        return answers

    def _judge(self, rule: Rule, kills: int) -> PolicyResult:
        def published(statistic: float | None) -> float:
            return self._limit_of(statistic, rule.multiplier, rule.extra)

        # Its run at its best sees every true duration, and must not share that with its live run.
        at_best = self._statistics(deepcopy(rule), lambda _: inf)
        live = list(map(published, self._statistics(rule, published)))
        return self._result(rule.name, live, self._best_wait(at_best, rule.extra, kills))

    def _statistics(self, rule: Rule, limit_of: Callable[[float | None], float]) -> list[float | None]:
        def ask(row: HistoryRow) -> tuple[float, tuple[HistoryRow, float | None]]:
            statistic = rule.statistic(row)
            return limit_of(statistic), (row, statistic)

        def tell(note: tuple[HistoryRow, float | None], _: float, outcome: str) -> None:
            if outcome in FINISHED:
                rule.add(note[0])

        return [statistic for _, (_, statistic) in self._play(ask, tell, rule.fit)]

    def _limit_of(self, statistic: float | None, multiplier: float, extra: float) -> float:
        limit = self._limit
        return limit.default if statistic is None else min(max(multiplier * statistic + extra, limit.min), limit.max)

    def _best_wait(self, statistics: Sequence[float | None], extra: float, kills: int) -> float | None:
        """The wait with the smallest multiplier that cuts no more than ``kills`` healthy runs."""

        def needed(seconds: float, statistic: float | None) -> float:
            if seconds <= self._limit_of(statistic, 0, extra):
                return 0.0
            return (seconds - extra) / statistic if statistic and seconds <= self._limit.max else inf

        needs = sorted(map(needed, self._healthy, statistics), reverse=True)
        multiplier = needs[kills] if kills < len(needs) else 0.0
        return None if multiplier == inf else _wait(self._limit_of(value, multiplier, extra) for value in statistics)

    def _kills(self, limits: Sequence[float]) -> int:
        return sum(seconds > limit for seconds, limit in zip(self._healthy, limits, strict=True))

    def _result(self, name: str, limits: Sequence[float], best_wait: float | None) -> PolicyResult:
        return PolicyResult(name, self._kills(limits) / len(limits), _wait(limits), best_wait)


def _wait(limits: Iterable[float]) -> float:
    return exp(fmean(map(log, limits)))

"""Replays recorded runs under learned limits, a fixed limit and the published rules."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from math import exp, inf, log
from statistics import fmean, quantiles
from typing import Any

from agentguard._base import checks
from agentguard._history.rows import HistoryRow
from agentguard._predictor.estimate import Estimate
from agentguard._predictor.limits import Learned, learned
from agentguard._predictor.predictor import Predictor
from agentguard._predictor.rules import Rule, can_train, published_rules

LEAST_ROWS = 10
_FINISHED = ("ok", "error")


@dataclass(frozen=True, slots=True)
class PolicyResult:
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
    rows: int
    judged: int
    """The finished runs after the first fifth, which the figures are about."""
    limit: Learned
    learned: PolicyResult
    fixed: PolicyResult
    rules: tuple[PolicyResult, ...]
    sources: Mapping[str, int]
    """How many of the judged runs each tier served."""

    @property
    def policies(self) -> tuple[PolicyResult, ...]:
        return self.learned, self.fixed, *self.rules

    @property
    def best_rule(self) -> PolicyResult | None:
        """The rule with the shortest wait at equal false kills."""
        able = [rule for rule in self.rules if rule.best_wait is not None]
        return min(able, key=lambda rule: rule.best_wait or inf, default=None)


def replay(
    rows: Iterable[HistoryRow],
    *,
    default: checks.Seconds | None = None,
    false_kill_rate: float = 0.005,
    train: bool | None = None,
    hangs_last: bool = False,
) -> Report:
    """Run each policy live over ``rows``, after letting it see the first fifth whole.

    ``default`` is 1.5 times the p99 of that fifth unless given. ``train`` says whether models are trained at every
    tenth of the rows; unless given, they are if the ``train`` extra is installed. A recorded timeout ends when it was
    recorded to, or with ``hangs_last`` at whatever limit the policy sets.
    """
    train = can_train() if train is None else checks.flag("train", train)
    run = _Replay(rows, default, false_kill_rate, checks.flag("hangs_last", hangs_last))
    predictor, limit = Predictor(), run.limit

    def ask(row: HistoryRow) -> tuple[float, Estimate]:
        estimate = predictor.estimate(
            row.task,
            limit,
            size=row.size,
            tenant=row.tenant,
            features=row.features,
            at=row.started_at,
            priority=row.priority,
            load=row.load,
        )
        return estimate.timeout, estimate

    answers = run.play(ask, predictor.observe, predictor.fit if train else lambda: None)
    limits = [seconds for seconds, _ in answers]
    kills = run.kills(limits)
    # A rule's best and live runs must not share what they learn.
    pairs = zip(published_rules(boosted=train), published_rules(boosted=train), strict=True)
    return Report(
        rows=len(run.rows),
        judged=len(limits),
        limit=limit,
        learned=run.result("learned", limits, _wait(limits)),
        fixed=run.result("fixed default", [limit.default] * len(limits), run.best_wait([1.0] * len(limits), 0, kills)),
        rules=tuple(run.judge(live, best, kills) for live, best in pairs),
        sources=dict(Counter(estimate.source for _, estimate in answers)),
    )


class _Replay:
    def __init__(
        self, rows: Iterable[HistoryRow], default: checks.Seconds | None, rate: float, hangs_last: bool
    ) -> None:
        # A cancelled run says nothing about its task's own duration.
        self.rows = sorted((row for row in rows if row.outcome != "cancelled"), key=lambda row: row.started_at)
        if len(self.rows) < LEAST_ROWS:
            raise ValueError(f"a replay needs at least {LEAST_ROWS} runs that were not cancelled, not {len(self.rows)}")
        self._first_live, self._hangs_last = len(self.rows) // 5, hangs_last
        self._healthy = [row.duration for row in self.rows[self._first_live :] if row.outcome in _FINISHED]
        if not self._healthy:
            raise ValueError("no run after the first fifth finished, so there is nothing to judge")
        if default is None:
            seen = [row.duration for row in self.rows[: self._first_live] if row.outcome in _FINISHED]
            if len(seen) < 2:
                raise ValueError("too few runs in the first fifth finished to choose a default from; give one")
            default = max(1.0, 1.5 * quantiles(seen, n=100, method="inclusive")[98])
        self.limit = learned(default, max=10 * checks.seconds("default", default), false_kill_rate=rate)

    def play(
        self,
        ask: Callable[[HistoryRow], tuple[float, Any]],
        tell: Callable[[Any, float, str], None],
        fit: Callable[[], object],
    ) -> list[tuple[float, Any]]:
        """Return what ``ask`` gave for each judged run: a limit, and a note that ``tell`` gets back at its end."""
        refits = {len(self.rows) * tenth // 10 for tenth in range(2, 10)}
        running: list[tuple[float, int, Any, float, str]] = []
        answers = []
        for index, row in enumerate(self.rows):
            while running and running[0][0] <= row.started_at:
                tell(*heappop(running)[2:])
            if index in refits:
                fit()
            limit, note = answer = ask(row)
            seconds, outcome = row.duration, row.outcome
            if index >= self._first_live:
                if outcome in _FINISHED:
                    answers.append(answer)
                if seconds > limit or (self._hangs_last and outcome == "timeout"):
                    seconds, outcome = limit, "timeout"
            heappush(running, (row.started_at + seconds, index, note, seconds, outcome))
        return answers

    def judge(self, live: Rule, best: Rule, kills: int) -> PolicyResult:
        def limit_of(statistic: float | None) -> float:
            return self._limit(statistic, live.multiplier, live.extra)

        limits = [limit for limit, _ in self._play_rule(live, limit_of)]
        statistics = [statistic for _, (_, statistic) in self._play_rule(best, lambda _: inf)]
        return self.result(live.name, limits, self.best_wait(statistics, best.extra, kills))

    def _play_rule(self, rule: Rule, limit_of: Callable[[float | None], float]) -> list[tuple[float, Any]]:
        def ask(row: HistoryRow) -> tuple[float, Any]:
            statistic = rule.statistic(row)
            return limit_of(statistic), (row, statistic)

        def tell(note: Any, _: float, outcome: str) -> None:
            if outcome in _FINISHED:
                rule.add(note[0])

        return self.play(ask, tell, rule.fit)

    def _limit(self, statistic: float | None, multiplier: float, extra: float) -> float:
        limit = self.limit
        return limit.default if statistic is None else min(max(multiplier * statistic + extra, limit.min), limit.max)

    def best_wait(self, statistics: Sequence[float | None], extra: float, kills: int) -> float | None:
        """The wait with the smallest multiplier that cuts no more than ``kills`` healthy runs."""

        def needed(seconds: float, statistic: float | None) -> float:
            if seconds <= self._limit(statistic, 0, extra):
                return 0.0
            return (seconds - extra) / statistic if statistic and seconds <= self.limit.max else inf

        needs = sorted(map(needed, self._healthy, statistics), reverse=True)
        multiplier = needs[kills] if kills < len(needs) else 0.0
        return None if multiplier == inf else _wait(self._limit(value, multiplier, extra) for value in statistics)

    def kills(self, limits: Sequence[float]) -> int:
        return sum(seconds > limit for seconds, limit in zip(self._healthy, limits, strict=True))

    def result(self, name: str, limits: Sequence[float], best_wait: float | None) -> PolicyResult:
        return PolicyResult(name, self.kills(limits) / len(limits), _wait(limits), best_wait)


def _wait(limits: Iterable[float]) -> float:
    return exp(fmean(map(log, limits)))

"""When work made of many parts will end.

Percentiles do not add up, so the work is played through many times with durations drawn from each part's own
distribution, tail and all. Draws are tied together: what slows one part of a run tends to slow the rest.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush, heapreplace
from itertools import chain
from math import exp, inf, log, sqrt
from statistics import NormalDist
from typing import TYPE_CHECKING

from agentguard._budgets.timings import show

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from agentguard._predictor.estimate import Estimate

ANY_TWO = 0.15
"""The correlation of two parts of a run, in normal scores."""
SAME_TASK = 0.3
"""The same for parts of one task, which share their prediction's error too."""
GUESS_SPREAD = 0.35
"""The log spread given to a declared duration: nineteen runs in twenty take at most 1.8 times as long."""
MOST_PLAYED = 256
"""Of a longer row of independent parts only the last are played, as only they can stick out at the end."""

_NORMAL = NormalDist()
_LOWEST, _STEP, _POINTS = -2.5, 0.5, 13
_SCORES = [_LOWEST + _STEP * point for point in range(_POINTS)]
_SHARES = [_NORMAL.cdf(score) for score in _SCORES]
_MEDIAN, _ALWAYS_TRUSTED = _SCORES.index(0), _SCORES.index(2)
_RUNS_BEYOND = 5
_TINY = 1e-9
_EFFORT, _FEWEST_PLAYS, _MOST_PLAYS = 10_000, 20, 400


@dataclass(frozen=True, slots=True)
class Promise:
    """Seconds from now: the median finish, and an interval from ``p5`` to ``p95`` that holds nine times in ten."""

    expected: float
    p5: float
    p95: float
    chance: float
    """Of finishing within ``remaining``."""
    remaining: float
    """The time that the work has; ``math.inf`` with no deadline."""

    def __str__(self) -> str:
        text = f"expected in {show(self.expected)}, very likely within {show(self.p95)}"
        return text if self.remaining == inf else f"{text}; {self.chance:.0%} chance within {show(self.remaining)}"


def mean_of(estimate: "Estimate") -> float:
    """Swanson's rule. A true mean would be ruled by the far tail, which is the least certain part of an estimate."""
    return 0.3 * estimate.quantile(0.1) + 0.4 * estimate.p50 + 0.3 * estimate.quantile(0.9)


@dataclass(eq=False)
class PartDuration:
    """The distribution of one part's seconds."""

    task: str
    mean: float
    quantile: Callable[[float], float] = field(repr=False)
    runs: int = 0
    """How many stand behind it."""

    @classmethod
    def of(cls, task: str, estimate: "Estimate") -> "PartDuration":
        return cls(task, mean_of(estimate), estimate.quantile, estimate.count)

    @classmethod
    def about(cls, task: str, seconds: float, spread: float = GUESS_SPREAD) -> "PartDuration":
        return cls(task, seconds, lambda share: seconds * exp(spread * _NORMAL.inv_cdf(share)))

    @functools.cached_property
    def logs(self) -> list[float]:
        """Log seconds at each score.

        Many parts together reach far into each one's tail. Past what its runs can show, an estimate's tail is the
        caution that suits a time limit, so it is held to the steepness that has been seen.
        """
        logs = [log(max(self.quantile(share), _TINY)) for share in _SHARES]
        known = max(_ALWAYS_TRUSTED, sum(self.runs * (1 - share) >= _RUNS_BEYOND for share in _SHARES) - 1)
        rise = (logs[known] - logs[_MEDIAN]) / (known - _MEDIAN)
        for point in range(known + 1, _POINTS):
            logs[point] = min(logs[point], logs[point - 1] + rise)
        return logs

    def score(self, seconds: float) -> float:
        """How many standard deviations from the usual ``seconds`` are."""
        import numpy as np

        return float(np.interp(log(max(seconds, _TINY)), self.logs, _SCORES))

    def after(self, elapsed: float) -> "PartDuration":
        """What is left of the runs that take at least ``elapsed``."""
        if elapsed <= self.quantile(_SHARES[0]):
            return PartDuration(self.task, self.mean - elapsed, lambda share: max(0.0, self.quantile(share) - elapsed))
        passed = _NORMAL.cdf(self.score(elapsed))
        if passed > 0.995:
            return PartDuration.about(
                self.task, elapsed / 4, 1.25
            )  # Beyond experience: the time so far is the only guide.

        def quantile(share: float) -> float:
            return max(0.0, self.quantile(passed + (1 - passed) * share) - elapsed)

        return PartDuration(self.task, quantile(0.5), quantile)


def promise_alone(duration: PartDuration, remaining: float, delay: float = 0.0) -> Promise:
    """For one part that starts after ``delay``."""
    low, high = 0.0, 1.0
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if delay + duration.quantile(middle) <= remaining else (low, middle)
    expected, p5, p95 = (delay + duration.quantile(share) for share in (0.5, 0.05, 0.95))
    return Promise(expected, p5, p95, 1.0 if high == 1 else low, remaining)


def promise_row(
    sample: Sequence[PartDuration], count: int, slots: int, remaining: float, delay: float = 0.0
) -> Promise:
    """For ``count`` independent parts, taken in order, of which ``sample`` is all or an even selection."""
    if not count:
        return Promise(0.0, 0.0, 0.0, 1.0, remaining)
    played = min(count, max(MOST_PLAYED, 2 * slots))
    parts = [sample[index * len(sample) // played] for index in range(played)]
    draws = _draw(parts, (), 4 * _EFFORT)
    finishes = []
    for seconds in draws:
        free_at = sorted(seconds[:slots])
        for taken in seconds[slots:]:
            heapreplace(free_at, free_at[0] + taken)
        finishes.append(delay + max(free_at) + sum(seconds) * (count / played - 1) / slots)
    return _summed_up(finishes, remaining)


@dataclass(frozen=True, slots=True)
class OptionalPart:
    """A part that gives way at the deadline, and does not start if it cannot fit."""

    after: Sequence[int]
    """If one of these parts is left out, so is this one."""
    fits: Callable[[float, float], bool]
    """Given the seconds left, and the mean seconds of the required parts that have yet to start."""


def promise_graph(
    parts: Sequence[PartDuration],
    dependents: Sequence[Sequence[int]],
    slots: int,
    remaining: float,
    optional: Mapping[int, OptionalPart] | None = None,
    seen: Sequence[float] = (),
) -> Promise:
    """For parts that wait for each other. Of those that are ready, the first in ``parts`` starts first.

    ``seen`` holds the scores of the run's parts that have ended.
    """
    if not parts:
        return Promise(0.0, 0.0, 0.0, 1.0, remaining)
    optional = optional or {}
    blockers = Counter(chain.from_iterable(dependents))
    first_waits = [blockers[part] for part in range(len(parts))]
    required = sum(part.mean for place, part in enumerate(parts) if place not in optional)

    def play(seconds: list[float]) -> float:
        waits, now, to_start, left_out = first_waits.copy(), 0.0, required, set[int]()
        ready = [part for part, count in enumerate(waits) if not count]
        running: list[tuple[float, int]] = []
        while ready or running:
            while ready and len(running) < slots:
                part = heappop(ready)
                if (terms := optional.get(part)) is None:
                    to_start -= parts[part].mean
                elif not (left_out.isdisjoint(terms.after) and terms.fits(remaining - now, to_start)):
                    left_out.add(part)
                heappush(running, (now if part in left_out else now + seconds[part], part))
            now, part = heappop(running)
            for follower in dependents[part]:
                waits[follower] -= 1
                if not waits[follower]:
                    heappush(ready, follower)
        return now

    finishes = []
    for seconds in _draw(parts, seen, _EFFORT):
        finish = play(seconds)
        if optional and finish > remaining:
            finish = max(remaining, play([0.0 if part in optional else took for part, took in enumerate(seconds)]))
        finishes.append(finish)
    return _summed_up(finishes, remaining)


def _draw(parts: Sequence[PartDuration], seen: Sequence[float], effort: int) -> list[list[float]]:
    """Seconds for each play and part. The seed is fixed, so that the same question gets the same answer."""
    import numpy as np

    plays = min(max(effort // len(parts), _FEWEST_PLAYS), _MOST_PLAYS)
    random = np.random.default_rng(0)
    tasks: dict[str, int] = {}
    task_of = [tasks.setdefault(part.task, len(tasks)) for part in parts]

    def evenly(columns: int) -> "NDArray[np.float64]":
        """Each column covers the whole normal range once, which few plain draws would not."""
        return random.permuted(np.tile(np.array(_even_scores(plays))[:, None], columns), axis=0)

    # The parts that have ended tell how slow this run is, and leave less doubt about it.
    run, task = ANY_TWO, SAME_TASK - ANY_TWO
    doubt = (1 - run) / (1 - run + len(seen) * run)
    scores = run * doubt / (1 - run) * sum(seen) + sqrt(1 - run - task) * evenly(len(parts))
    if len(tasks) == 1:
        scores += sqrt(run * doubt + task) * evenly(1)
    else:
        scores += sqrt(run * doubt) * evenly(1) + sqrt(task) * evenly(len(tasks))[:, task_of]

    place = np.clip((scores - _LOWEST) / _STEP, 0, _POINTS - 1.000001)
    below, table, column = place.astype(int), np.array([part.logs for part in parts]), np.arange(len(parts))
    logs = table[column, below] + (place - below) * (table[column, below + 1] - table[column, below])
    return list(np.exp(logs).tolist())


@functools.cache
def _even_scores(count: int) -> list[float]:
    return [_NORMAL.inv_cdf((index + 0.5) / count) for index in range(count)]


def _summed_up(finishes: list[float], remaining: float) -> Promise:
    import numpy as np

    expected, p5, p95 = np.quantile(finishes, (0.5, 0.05, 0.95), method="weibull").tolist()
    return Promise(expected, p5, p95, sum(finish <= remaining for finish in finishes) / len(finishes), remaining)

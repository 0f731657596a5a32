"""Turns a predicted level into a limit and a distribution, from how earlier predictions fared.

A run's *score* is how far it went past its predicted high level, in units of the tail's scale. A limit that cuts a
share of runs lies at that quantile of the scores. A run's *deviation* is its distance from the predicted centre, in
widths, and gives the whole distribution in the same way.
"""

from collections.abc import Iterable
from math import inf, log

from agentguard._predictor.estimate import LEVELS, PROBITS
from agentguard._predictor.window import SortedWindow

HIGH_QUANTILE = 0.98
"""Where the high level of a prediction lies among the durations."""
POOL_RUNS = 6000
TASK_RUNS = 600
FLOORED_SCORE = -0.6
"""The most that a run scores in the pool when ``min`` protected it."""

# Aiming below the stated rate leaves room for chance, and for false kills that pass for hangs.
_AIM = 0.9
# With no evidence, a score above 0 has this chance, which falls by a factor of e with each further slope.
_PRIOR_RATE = 0.02
_PRIOR_SLOPE = 0.5
_PRIOR_RUNS = 300
PRIOR_SHAPE = tuple(probit / 2.2 for probit in PROBITS)
# A quantile is read directly only where this many scores lie above it. Further out, the tail is fitted.
_LEAST_ABOVE = 4
# To go further than _REACH past the prior, outliers must outnumber what this many more runs would be allowed.
_REACH, _OUTLIER_RUNS = 0.1, 600
# A task's own tail counts for half once this many of its runs lie in it.
_TASK_TRUST = 6
_MOST_TASK_SHARE = 2.5
_CEILING_RUNS = 2000


def width_of(centre: float, high: float) -> float:
    return high - centre if high - centre > 0.05 else 0.05


class Scores:
    """The latest scores and deviations of one task, or of all tasks together."""

    __slots__ = ("cuts", "deviations", "margins", "scores", "shape", "until_stale")

    def __init__(self, capacity: int, scores: Iterable[float] = (), deviations: Iterable[float] = ()) -> None:
        self.scores = SortedWindow(capacity, scores)
        self.deviations = SortedWindow(TASK_RUNS, deviations)
        self.cuts: list[tuple[int, float]] = []
        """When each score that stands for a cut run was added, and the score."""
        self.margins: dict[float, float] = {}
        self.shape: tuple[float, ...] | None = None
        self.until_stale = 0

    def add(self, score: float, deviation: float, cut: bool) -> None:
        self.scores.add(score)
        if score > 0:
            self.margins.clear()
        if cut:
            added = self.scores.added
            self.cuts = [entry for entry in self.cuts if entry[0] > added - self.scores.capacity]
            self.cuts.append((added, score))
        self.add_deviation(deviation)

    def add_deviation(self, deviation: float) -> None:
        self.deviations.add(deviation)
        self.until_stale -= 1
        if self.until_stale < 0:
            self.until_stale = min(len(self.scores.ordered) // 12, 24)
            self.shape = None
            self.margins.clear()

    def finished_above(self, score: float) -> int:
        oldest = self.scores.added - self.scores.capacity
        return self.scores.count_above(score) - sum(added > oldest and cut > score for added, cut in self.cuts)

    def margin(self, rate: float, pool: "Scores") -> float:
        """The score at which to cut this task's runs. The pool sets it until the task has a tail of its own."""
        aim, runs = rate * _AIM, len(self.scores.ordered)
        prior = _PRIOR_SLOPE * log(_PRIOR_RATE / aim)
        margin = pool.tail(aim, prior, _PRIOR_RUNS)
        if runs * aim * _MOST_TASK_SHARE >= 2:
            # Kills go where they save most time, but no task may take far more than its share.
            least = self.scores.quantile(1 - aim * _MOST_TASK_SHARE) if aim * _MOST_TASK_SHARE < 1 else margin
            margin = max(self.tail(aim, margin, _TASK_TRUST / aim), least)
        if len(self.margins) > 16:
            self.margins.clear()
        self.margins[rate] = margin
        return margin

    def tail(self, rate: float, prior: float, prior_runs: float) -> float:
        scores = self.scores
        runs = len(scores.ordered)
        if runs < 4 * _LEAST_ABOVE:
            return prior
        seen = max(rate, _LEAST_ABOVE / runs)
        score = scores.quantile(1 - seen)
        if seen > rate:
            slope = (score - scores.quantile(1 - 4 * seen)) / log(4)
            score += (slope + _PRIOR_SLOPE) / 2 * log(seen / rate)
        score += (prior - score) * prior_runs / (prior_runs + runs)
        # A few far outliers may be chance, and covering them is dear. It takes more of them to leave the prior far.
        return min(score, max(prior + _REACH, scores.quantile(1 - rate * (1 + _OUTLIER_RUNS / runs))))

    def fresh_shape(self, pool: "Scores | None") -> tuple[float, ...]:
        """The deviation at each of ``LEVELS``, rising strictly."""
        prior = PRIOR_SHAPE if pool is None else pool.shape or pool.fresh_shape(None)
        runs = len(self.deviations.ordered)
        shape: list[float] = []
        for level, guess, normal in zip(LEVELS, prior, PRIOR_SHAPE, strict=True):
            value = guess
            if runs:
                beyond = runs * min(level, 1 - level)
                value = self.deviations.quantile(level)
                if beyond < 1:  # Further out than any run so far, so no nearer in than the furthest.
                    outward = max if level > 0.5 else min
                    value = outward(value + 0.1 * normal, value + (guess - value) * (1 - beyond))
                value += (guess - value) * 25 / (25 + runs * runs / 4)
            shape.append(max(value, shape[-1] + 1e-6) if shape else value)
        self.shape = tuple(shape)
        return self.shape


class AllTasks:
    """What the runs of all tasks say together."""

    __slots__ = ("ceiling", "longest", "longest_lately", "pace", "runs", "scores", "spare")

    def __init__(self) -> None:
        self.scores = Scores(POOL_RUNS)
        self.pace = 0.0
        """The mean score of the last few runs."""
        self.ceiling = inf
        """The level of the longest recent run, with room to spare while there have been few."""
        self.longest = self.longest_lately = -inf
        self.runs = 0
        self.spare = 0.0

    def note_level(self, level: float) -> None:
        self.runs += 1
        if level > self.longest_lately:
            self.longest_lately, self.longest = level, max(level, self.longest)
        if not self.runs % _CEILING_RUNS:
            self.longest, self.longest_lately = self.longest_lately, -inf
        self.ceiling = self.longest + 20 / (10 + self.runs)

    def admit(self, score: float, floored: bool) -> bool:
        """Say whether to pool a run. Those limited by their ``min`` lend unused kills, but may not swamp the rest."""
        self.pace += 0.3 * ((score if -2 < score < 2 else 2 if score > 0 else -2) - self.pace)
        if self.spare < 100:
            self.spare += 0.05 if floored else 1.5
        if floored:
            if self.spare < 1:
                return False
            self.spare -= 1
        return True

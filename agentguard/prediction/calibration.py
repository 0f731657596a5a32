"""Turns a predicted level into a limit and a distribution, from how earlier predictions fared.

A run's *score* is how far it went past its predicted high level, in units of the tail's scale. A limit that cuts a
share of runs lies at that quantile of the scores. A run's *deviation* is its distance from the predicted centre, in
widths, and gives the whole distribution in the same way.
"""

from collections.abc import Iterable
from math import log

from agentguard.prediction.estimate import LEVELS, PROBITS
from agentguard.prediction.window import Window

POOL_RUNS = 4000
TASK_RUNS = 600
FLOORED_SCORE = -0.6
"""The most that a run scores in the pool when ``min`` protected it."""

# Aiming below the stated rate leaves room for chance, and for false kills that pass for hangs.
_AIM = 0.85
# With no evidence, a score above 0 has this chance, which falls by a factor of e with each further slope.
_PRIOR_RATE = 0.02
_PRIOR_SLOPE = 0.5
_PRIOR_RUNS = 150
PRIOR_SHAPE = tuple(probit / 2.2 for probit in PROBITS)
# A quantile is read directly only where this many scores lie above it. Further out, the tail is fitted.
_LEAST_ABOVE = 4
_TASK_TRUST = 8
_TASK_CEILING = 2.5


class Scores:
    """The latest scores and deviations of one task, or of all tasks together."""

    __slots__ = ("cuts", "deviations", "margins", "scores", "shape", "until_stale")

    def __init__(self, capacity: int, scores: Iterable[float] = (), deviations: Iterable[float] = ()) -> None:
        self.scores = Window(capacity, scores)
        self.deviations = Window(TASK_RUNS, deviations)
        self.cuts: list[tuple[int, float]] = []
        """When each score that stands for a cut run was added, and the score."""
        self.margins: dict[float, float] = {}
        self.shape: tuple[float, ...] | None = None
        self.until_stale = 0

    def add(self, score: float, deviation: float, cut: bool) -> None:
        self.scores.add(score)
        self.deviations.add(deviation)
        if cut:
            added = self.scores.added
            self.cuts = [entry for entry in self.cuts if entry[0] > added - self.scores.capacity]
            self.cuts.append((added, score))
        self.until_stale -= 1
        if self.until_stale < 0:
            self.until_stale = min(len(self.scores.ordered) // 12, 24)
            self.shape = None
            self.margins.clear()
        elif score > 0:
            self.margins.clear()

    def finished_above(self, score: float) -> int:
        oldest = self.scores.added - self.scores.capacity
        return self.scores.count_above(score) - sum(added > oldest and cut > score for added, cut in self.cuts)

    def margin(self, rate: float, pool: "Scores") -> float:
        """The score at which to cut this task's runs. The pool sets it until the task has a tail of its own."""
        aim, runs = rate * _AIM, len(self.scores.ordered)
        prior = _PRIOR_SLOPE * log(_PRIOR_RATE / aim)
        margin = pool._tail(aim, prior, _PRIOR_RUNS)
        if runs * aim * _TASK_CEILING >= 2:
            # Kills go where they save most time, but no task may take far more than its share.
            least = self.scores.quantile(1 - aim * _TASK_CEILING) if aim * _TASK_CEILING < 1 else margin
            margin = max(self._tail(aim, margin, _TASK_TRUST / aim), least)
        if len(self.margins) > 16:
            self.margins.clear()
        self.margins[rate] = margin
        return margin

    def _tail(self, rate: float, prior: float, prior_runs: float) -> float:
        scores = self.scores
        runs = len(scores.ordered)
        if runs < 4 * _LEAST_ABOVE:
            return prior
        seen = max(rate, _LEAST_ABOVE / runs)
        score = scores.quantile(1 - seen)
        if seen > rate:
            slope = (score - scores.quantile(1 - 4 * seen)) / log(4)
            score += (slope + _PRIOR_SLOPE) / 2 * log(seen / rate)
        return score + (prior - score) * prior_runs / (prior_runs + runs)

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

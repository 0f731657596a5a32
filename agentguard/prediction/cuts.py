"""Tells false kills from real hangs, and widens limits while it is unclear which a cut was.

Three things tell them apart. Slow healthy runs come with others that only just finished, and hangs do not. A run of
cuts too long for the task's hang rate means that it has slowed down. And now and then a few runs are let go on.
"""

from math import log

from agentguard.prediction.calibration import Scores
from agentguard.prediction.profiles import Cell

OVERSHOOT = 0.3
"""How far past its limit a falsely killed run is taken to have gone, as a score."""
PROBE = log(3)

_DOUBLING = log(2)
_MOST_DOUBT = 20.0
_MEMORY = 400
_PRIOR_RUNS = 100
_PRIOR_CUT_RATE = 0.005
_SURPRISE = 0.01
_FIRST_PROBE, _RAREST_PROBE = 5, 100
_PROBE_CUTS, _PROBE_RUNS = 2, 60
_CERTAIN, _PLAUSIBLE = 0.6, 3.0


class Cuts:
    """What became of one task's attempts."""

    __slots__ = (
        "attempts", "credit", "dismissed", "false_kills", "healthy", "last_limit", "probe_cuts", "probe_gap",
        "probe_runs", "recent", "until_probe",
    )  # fmt: skip

    def __init__(self) -> None:
        # Counts that fade over about _MEMORY attempts.
        self.attempts = self.recent = self.healthy = self.false_kills = 0.0
        self.credit = 0.5
        self.dismissed = 0.0
        """The part of the latest run of cuts that was put down to hangs."""
        self.last_limit: float | None = None
        self.until_probe: float = _FIRST_PROBE
        self.probe_gap = _FIRST_PROBE
        self.probe_cuts = self.probe_runs = 0

    @property
    def rate(self) -> float:
        """The share of attempts that are cut, healthy or not."""
        return (self.recent + _PRIOR_CUT_RATE * _PRIOR_RUNS) / (self.attempts + _PRIOR_RUNS)

    def finished(self, killed: bool, rescued: bool) -> None:
        """``killed``: its limit would have cut it. ``rescued``: it needed the extra time that it was given."""
        self._count(0.0, 1.0, float(killed))
        if rescued:
            self.false_kills += self.dismissed
            self.healthy += self.dismissed
            self.until_probe = self.probe_gap = _FIRST_PROBE
            if self.probe_runs:
                self.probe_cuts, self.probe_runs = _PROBE_CUTS, _PROBE_RUNS
        elif self.probe_runs:
            self.probe_runs -= 1
        self.dismissed = 0.0

    def cut(self, score: float, probe: bool, own: Scores, pool: Scores) -> bool:
        """Say whether to learn from this cut as from a slow healthy run. That share of such cuts is."""
        chance = self._chance_healthy(score, own, pool)
        self._count(1.0, chance, chance)
        self.dismissed = min(self.dismissed + 1 - chance, 10.0)
        if probe:
            self.probe_cuts -= 1
            if self.probe_cuts <= 0:
                self.probe_runs = 0
        elif not self.probe_runs:
            self.until_probe -= 1 - chance
            if self.until_probe <= 0:
                self.until_probe = self.probe_gap = min(4 * self.probe_gap, _RAREST_PROBE)
                self.probe_cuts, self.probe_runs = _PROBE_CUTS, _PROBE_RUNS
        self.credit += chance
        believed = self.credit >= 1
        self.credit -= believed
        return believed

    def _chance_healthy(self, score: float, own: Scores, pool: Scores) -> float:
        pooled = len(pool.scores.ordered)
        body = pool.scores.quantile(0.9) if pooled else -0.5
        edge = score - max(score - body, 0.0) / 3
        near = (pool.finished_above(edge) + 0.5) / (pooled + _PRIOR_RUNS)
        near = (own.finished_above(edge) + near * 300) / (len(own.scores.ordered) + 300)
        # As many cuts as a smooth tail would give are healthy, and so are a few times that, as a heavy tail
        # would give. Once there are far more, hangs are certain and the number of cuts says nothing.
        excess = self.rate / near
        certain = min(1.0, _CERTAIN / excess)
        return certain + (1 - certain) / (1 + (excess / _PLAUSIBLE) ** 4)

    def _count(self, cut: float, healthy: float, killed: float) -> None:
        kept = 1 - 1 / _MEMORY
        self.attempts = self.attempts * kept + 1
        self.recent = self.recent * kept + cut
        self.healthy = self.healthy * kept + healthy
        self.false_kills = self.false_kills * kept + killed


def raise_doubt(cell: Cell, doubt: float, cut_rate: float) -> None:
    """After a cut that had ``doubt``, double the next limit if hangs would seldom come so many in a row."""
    cell.streak += 1
    if cut_rate**cell.streak < _SURPRISE or cell.streak > 20:
        cell.doubt = max(cell.doubt, min(doubt + _DOUBLING, _MOST_DOUBT))


def settle_doubt(cell: Cell, overshoot: float) -> None:
    """After a run that finished ``overshoot`` past the usual limit, keep only as much doubt as it needed."""
    cell.streak = 0
    if cell.doubt:
        doubt = overshoot + _DOUBLING / 2 if overshoot > 0 else min(cell.doubt, 2.0) / 2
        cell.doubt = doubt if doubt > 0.05 else 0.0

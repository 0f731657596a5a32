"""Tells false kills from real hangs, and widens limits while it is unclear which a cut was.

Four things tell them apart. Slow healthy runs come with others that only just finished, and hangs do not. A streak
of cuts too long for the task's hang rate means that it has slowed down. A retry with more time shows what the call
needed. And now and then a few runs are let go on.
"""

from math import exp, log

from agentguard._predictor.calibration import Scores
from agentguard._predictor.inputs import Call
from agentguard._predictor.profiles import Cell

OVERSHOOT = 0.3
"""How far past its limit a falsely killed run is taken to have gone, as a score."""
PROBE = log(3)
DOUBLING = log(2)

_MOST_DOUBT = 20.0
_SURPRISE = 0.04
_LONGEST_STREAK = 20
_LIFT, _MOST_TENANT_SHARE = 0.15, 1.5
_FADE = 1 - 1 / 400
_PRIOR_ATTEMPTS, _PRIOR_TIMEOUTS = 100, 0.5
_POOL_WEIGHT = 200
_RETRY_FADE, _PRIOR_RETRIES = 0.95, 0.3
# Runs past a limit, for each that finished just inside it: with a smooth tail, and at most with a heavy one.
_SMOOTH_TAIL, _HEAVY_TAIL = 1.0, 8.0
# Where retries show which calls are slow, only those that were slow by chance are left to guess.
_RETRIED_TAIL = 0.5
_TAIL_REACH = 0.8
_HANGS_ARE_LIKELY = 2.5
"""Timeouts, as a multiple of the false-kill rate that was asked for."""
_FIRST_PROBE, _RAREST_PROBE = 5, 100
_PROBE_CUTS, _PROBE_RUNS = 2, 60


def suspicion_of_hangs(timeout_rate: float, false_kill_rate: float) -> float:
    """From 0, while timeouts are few enough to be all false kills, to 1."""
    return 1 - 1 / (1 + min(timeout_rate / false_kill_rate / _HANGS_ARE_LIKELY, 1e3) ** 4)


def healthy_beyond(
    score: float, past_longest: float, own: Scores, pool: Scores, suspicion: float, retried: float
) -> float:
    """The largest share of runs that could be healthy and yet go past ``score``, by the tail below it.

    Among hangs the number of cuts says nothing, and only the shape of the tail is left: how many runs finished just
    below the cut, and how far the cut was past the longest of them all.
    """
    pooled = len(pool.scores.ordered)
    body = pool.scores.quantile(0.9) if pooled else -0.5
    edge = score - max(score - body, 0.0) / 3
    near = (pool.finished_above(edge) + _PRIOR_TIMEOUTS) / (pooled + _PRIOR_ATTEMPTS)
    near = (own.finished_above(edge) + near * _POOL_WEIGHT) / (len(own.scores.ordered) + _POOL_WEIGHT)
    times = _HEAVY_TAIL + suspicion * (_SMOOTH_TAIL - _HEAVY_TAIL)
    times += retried * (_RETRIED_TAIL - times)
    return near * times * exp(-suspicion * max(past_longest, 0.0) / _TAIL_REACH)


class TimeoutRate:
    """The recent share of attempts that timed out, healthy or not."""

    __slots__ = ("attempts", "timeouts")

    def __init__(self) -> None:
        self.attempts = self.timeouts = 0.0

    def add(self, timed_out: bool, attempts: int = 1) -> None:
        fade = _FADE**attempts
        self.attempts = self.attempts * fade + attempts
        self.timeouts = self.timeouts * fade + timed_out

    def share(self, more: float = _PRIOR_TIMEOUTS) -> float:
        return (self.timeouts + more) / (self.attempts + _PRIOR_ATTEMPTS)


class RetriedCuts:
    """The recent share of cut calls that a retry finished. Those show their true duration, so little is guessed."""

    __slots__ = ("cuts", "finished")

    def __init__(self) -> None:
        self.cuts = self.finished = 0.0

    def add_cut(self) -> None:
        self.cuts = self.cuts * _RETRY_FADE + 1
        self.finished *= _RETRY_FADE

    def add_finished(self) -> None:
        self.finished = min(self.finished + 1, self.cuts)

    def share(self, prior: float) -> float:
        return (self.finished + _PRIOR_RETRIES * prior) / (self.cuts + _PRIOR_RETRIES)


class Cuts:
    """What became of one task's attempts."""

    __slots__ = (
        "credit", "dismissed", "false_kills", "healthy", "last_chance", "last_limit", "probe_cuts", "probe_gap",
        "probe_runs", "rate", "retries", "until_probe",
    )  # fmt: skip

    def __init__(self) -> None:
        self.rate = TimeoutRate()
        self.retries = RetriedCuts()
        self.healthy = self.false_kills = 0.0
        self.credit = 0.5
        self.dismissed = 0.0
        """The part of the latest streak of cuts that was put down to hangs."""
        self.last_limit: float | None = None
        self.last_chance = 0.0
        self.until_probe: float = _FIRST_PROBE
        self.probe_gap = _FIRST_PROBE
        self.probe_cuts = self.probe_runs = 0

    def finished(self, call: Call, seconds: float, limit: float, overshoot: float) -> None:
        """Count a run that ended ``overshoot`` past the usual limit. If it needed extra time, so did those cut."""
        if call.cut_at:
            rescued, proven = seconds > call.cut_at, 1 - self.last_chance
        else:
            rescued, proven = overshoot > 0 and (call.probe or call.doubt > 0), self.dismissed
        self.count_finished(1)
        self.false_kills += seconds > limit
        if rescued:
            self.false_kills += proven
            self.healthy += proven
        if rescued and call.probe:
            self.until_probe = self.probe_gap = _FIRST_PROBE
            self._begin_probe()
        elif self.probe_runs:
            self.probe_runs -= 1
        self.dismissed = 0.0

    def count_finished(self, runs: int) -> None:
        self.rate.add(False, runs)
        fade = _FADE**runs
        self.healthy = self.healthy * fade + runs
        self.false_kills *= fade

    def cut(self, chance: float, probe: bool) -> None:
        """Count a cut that had this chance of being healthy. Hangs call for a probe, ever more rarely."""
        self.rate.add(True)
        self.last_chance = chance
        self.healthy += chance
        self.false_kills += chance
        self.dismissed = min(self.dismissed + 1 - chance, _LONGEST_STREAK)
        if probe:
            self.probe_cuts -= 1
            if self.probe_cuts <= 0:
                self.probe_runs = 0
        elif not self.probe_runs:
            self.until_probe -= 1 - chance
            if self.until_probe <= 0:
                self.until_probe = self.probe_gap = min(4 * self.probe_gap, _RAREST_PROBE)
                self._begin_probe()

    def _begin_probe(self) -> None:
        self.probe_cuts = _PROBE_CUTS
        self.probe_runs = min(_PROBE_RUNS, 1 + int(1.5 * _PROBE_CUTS / self.rate.share()))

    def believe(self, chance: float) -> bool:
        """True for that share of the times that it is asked, with no randomness."""
        self.credit += chance
        believed = self.credit >= 1
        self.credit -= believed
        return believed


def raise_doubt(cell: Cell, doubt: float, timeout_rate: float, finished_since: int) -> None:
    """After a cut that had ``doubt``, double the next limit if hangs would seldom come so many in a row."""
    cell.streak += 1
    # Of calls that start together the hung ones end last, and that is no streak.
    if finished_since < cell.streak and (cell.streak > _LONGEST_STREAK or timeout_rate**cell.streak < _SURPRISE):
        cell.doubt = max(cell.doubt, min(doubt, cell.doubt, _MOST_DOUBT) + DOUBLING)


def settle_doubt(cell: Cell, overshoot: float) -> None:
    """After a run that finished ``overshoot`` past the usual limit, keep only as much doubt as it needed."""
    cell.streak = 0
    if cell.doubt:
        doubt = overshoot + DOUBLING / 2 if overshoot > 0 else min(cell.doubt, 2.0) * 0.6
        cell.doubt = doubt if doubt > 0.05 else 0.0


def even_out(tenant: Cell, killed: bool, rate: float) -> None:
    """Lift a tenant's limits for as long as it takes more than its share of the task's false kills."""
    if killed or tenant.lift:
        tenant.lift = min(max(tenant.lift + _LIFT * (killed - _MOST_TENANT_SHARE * rate), 0.0), 1.0)

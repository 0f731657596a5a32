"""A run's progress: that of the outermost scan or heartbeat that reports any."""

import time
from dataclasses import dataclass

from agentguard._budgets.context import CallContext
from agentguard._budgets.progress import Progress
from agentguard._budgets.scope import Scope, current_scope

_RECORDS_PER_ELAPSED = 100
_LONGEST_GAP = 10.0
_UNKNOWN_DEPTH = 1_000_000


@dataclass(frozen=True, slots=True)
class RunProgress:
    """How far a run has come.

    Attributes:
        done: What was last reported as done: a scan's ended items, or a heartbeat's ``done``.
        total: The total, if one was reported.
        eta: The seconds that it should still take. None unless the run is live and has a total and a pace.
    """

    done: float | None
    total: float | None
    eta: float | None


class ProgressReports:
    """A heartbeat only notes its figures, and another thread samples them."""

    _reporter: tuple[CallContext | None, int, Scope | None] | None = None
    _latest: tuple[float | None, float | None, float] | None = None
    _sampled: object = None
    _due = 0.0

    def __init__(self) -> None:
        self._started = time.time()
        self._pace = Progress()

    def on_beat(self, done: float | None, total: float | None, partial: object) -> None:
        if done is None and total is None:
            return
        scope = current_scope()
        step, depth = _step_and_depth(scope)
        reporter, latest = self._reporter, self._latest
        if reporter is not None and latest is not None and step is reporter[0]:
            done, total = latest[0] if done is None else done, latest[1] if total is None else total
        elif reporter is not None and depth >= reporter[1] and reporter[2] is not None and reporter[2].ended is None:
            return
        else:
            self._pace = Progress()
        self._reporter = step, depth, scope
        self._latest = done, total, time.time()

    def sample(self, *, last: bool = False) -> tuple[float | None, float | None, float | None] | None:
        """Done, total and the expected time of the end, if they are new and worth a record."""
        latest = self._latest
        if latest is None or latest is self._sampled or not (last or time.time() >= self._due):
            return None
        self._sampled = latest
        done, total, at = latest
        elapsed = at - self._started
        self._due = time.time() + min(elapsed / _RECORDS_PER_ELAPSED, _LONGEST_GAP)
        # Samples set the pace, so the items that replay in the first moment of a resume do not.
        self._pace.report(elapsed, done, total)
        eta = self._pace.eta(elapsed)
        return done, total, None if eta is None else at + eta.expected


def _step_and_depth(scope: Scope | None) -> tuple[CallContext | None, int]:
    if scope is None:
        return None, _UNKNOWN_DEPTH
    innermost, depth, call = None, 0, scope.call
    while call is not None:
        if call.is_step:
            innermost, depth = innermost or call, depth + 1
        call = call.parent
    return innermost, depth

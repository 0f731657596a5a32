"""Says so, once, when a task times out too often, loses too many healthy runs, or drifts."""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import sqrt

from agentguard._base.logs import log_once
from agentguard._base.settings import settings
from agentguard._history.rows import FALSE_KILL, FINISHED, HistoryRow
from agentguard._learning.shared import MOST_TASKS
from agentguard._runtime.background import Background
from agentguard._runtime.process import critical_section
from agentguard._stores.protocol import Store
from agentguard._telemetry.events import Alert, Drift, emit

WINDOW = 200
"""The attempts that a timeout rate is taken over, at the default threshold. A lower threshold takes more."""
LEAST_ATTEMPTS = 20
LEAST_TIMEOUTS = 3
LEAST_FALSE_KILLS = 4
_Z = 1.28
"""A task that is just at its threshold passes this many standard errors one time in ten."""
_FIRST_REVIEW = 600.0
_REVIEW_EVERY = 3600.0
_DRIFT_NEEDS = 3 * 86_400.0


class _Task:
    __slots__ = ("attempts", "finished", "last_cut", "raised", "timeouts")

    def __init__(self) -> None:
        self.attempts = 0
        self.timeouts: deque[int] = deque()
        """The numbers of its recent attempts that timed out."""
        self.finished: deque[float] = deque(maxlen=WINDOW)
        self.last_cut: float | None = None
        self.raised: set[str] = set()


class Alerts:
    """Counts without a lock: a count that two threads race for is one short, which no rate notices."""

    def __init__(self, store: Store, false_kill_rate: Callable[[str], float | None]) -> None:
        self.latest = 0.0
        """The Unix time at which this process's last attempt ended."""
        self.drifted_at = 0.0
        self._store, self._false_kill_rate = store, false_kill_rate
        self._tasks: dict[str, _Task] = {}
        self._earlier: dict[str, _Task] = {}
        self._review_at = time.time() + _FIRST_REVIEW
        self._oldest = time.time()
        self._born = time.monotonic()
        self._review_wanted = False
        self._chore = Background("drift", self._review_while_wanted)

    def begin(self, stored: Sequence[HistoryRow], *, complete: bool) -> None:
        """Start from stored history, so that processes that each run a task once still add up to a rate."""
        earlier: dict[str, _Task] = {}
        for row in stored:
            if row.outcome != "cancelled" and row.cause != FALSE_KILL:
                _count(task := earlier.get(row.task) or earlier.setdefault(row.task, _Task()), row)
                if row.cause == "limit":
                    task.last_cut = row.limit
        self._earlier = earlier
        if stored:
            self._oldest = min(self._oldest, stored[0].started_at) if complete else 0.0
            self._review_at = 0.0

    def take(self, row: HistoryRow) -> None:
        if row.outcome == "cancelled":
            return
        task = self._tasks.get(row.task) or self._add(row.task)
        _count(task, row)
        if row.cause or row.outcome == "timeout":
            try:
                self._judge(row, task)
            except Exception as error:
                log_once(f"the alerts of {row.task!r} could not be checked", error)
        self.latest = ended = row.started_at + row.duration
        if ended >= self._review_at:
            self._review_at = ended + _REVIEW_EVERY
            # A young process with young history cannot have drifted, and is spared numpy.
            if ended - self._oldest > _DRIFT_NEEDS or time.monotonic() - self._born > _FIRST_REVIEW / 2:
                self._review_wanted = True
                self._chore.start()

    def _add(self, name: str) -> _Task:
        if len(self._tasks) >= MOST_TASKS:
            with suppress(RuntimeError, KeyError):  # Another thread made room first.
                del self._tasks[next(iter(self._tasks))]
        earlier = self._earlier.pop(name, None)
        return self._tasks.setdefault(name, earlier or _Task())

    def _judge(self, row: HistoryRow, task: _Task) -> None:
        if row.outcome == "timeout":
            threshold = settings.alert_timeout_rate
            attempts, timeouts = min(task.attempts, _window()), len(task.timeouts)
            sure = timeouts > attempts * threshold + _Z * sqrt(attempts * threshold * (1 - threshold))
            enough = attempts >= LEAST_ATTEMPTS and timeouts >= LEAST_TIMEOUTS
            _raise(row.task, task, "timeout_rate", timeouts / attempts, threshold, sure and enough)
        if row.cause in ("limit", "shadow"):
            rates = [self._false_kill_rate(row.task) or 0.0] if row.source else []
            # The predictor accounts for the cuts that it chose, and not for those of a number or of ``max``.
            if row.outcome == "timeout" and row.limit and row.limit == task.last_cut:
                rates.append(_healthy_beyond(row.limit, task))
            task.last_cut = row.limit
            if rates:
                rate, threshold = max(rates), settings.alert_false_kill_rate
                enough = rate * task.attempts >= LEAST_FALSE_KILLS
                _raise(row.task, task, "false_kill_rate", rate, threshold, enough and rate > threshold)

    def _review_while_wanted(self) -> None:
        while self._review_wanted:
            self._review_wanted = False
            began = time.monotonic()
            self.review()
            time.sleep(max(0.5, min(60.0, 20 * (time.monotonic() - began))))

    def review(self) -> None:
        """Look for drift in the tasks that this process runs. Reads all the store's history."""
        with critical_section(by_exit=False):
            from agentguard._history.drift import measure_drift
            from agentguard._history.table import Table

        now, tasks = self.latest, self._tasks.copy()
        if not tasks or not len(table := Table.load(self._store)):
            return
        names, finished = table.labels("task"), table.labels("outcome").among(*FINISHED)
        started, durations = table.numbers("started_at"), table.numbers("duration")
        for name, task in tasks.items():
            runs = finished & names.among(name)
            if (drift := measure_drift(started[runs], durations[runs], now=now)) is None:
                continue
            threshold = settings.alert_drift
            if _raise(name, task, "drift", drift.ratio, threshold, drift.drifted, calm=(1 + threshold) / 2):
                self.drifted_at = time.time()
                emit(Drift(name, drift.ratio, drift.recent, drift.baseline))

    def after_fork(self) -> None:
        self._chore.forget()


def _window() -> int:
    return max(WINDOW, round(10 / settings.alert_timeout_rate))


def _count(task: _Task, row: HistoryRow) -> None:
    task.attempts += 1
    if row.outcome != "timeout":
        task.finished.append(row.duration)
        return
    task.timeouts.append(task.attempts)
    while task.timeouts[0] <= task.attempts - _window():
        task.timeouts.popleft()


def _healthy_beyond(limit: float, task: _Task) -> float:
    """The share of healthy runs that a steady limit cuts. Those come with others that only just finish; hangs do not.

    The slowest quarter of the finished runs thins out towards the limit, and is taken to go on so beyond it.
    """
    finished = sorted(task.finished.copy())
    if len(finished) < LEAST_ATTEMPTS:
        return 0.0
    slowest = finished[len(finished) * 3 // 4 :]
    near = len(slowest) - bisect_left(slowest, sqrt(max(slowest[0], 1e-6 * limit) * limit))
    surely_near = near - sqrt(near)
    further = len(slowest) - surely_near
    beyond = surely_near**2 / (further - surely_near) if further > surely_near else float(len(finished))
    return min(beyond / (beyond + len(finished)), len(task.timeouts) / min(task.attempts, _window()))


def _raise(
    name: str, task: _Task, measure: str, value: float, threshold: float, passed: bool, calm: float | None = None
) -> bool:
    """Alert, unless it has been said since the value was last well below its threshold."""
    if passed and measure not in task.raised:
        task.raised.add(measure)
        emit(Alert(name, measure, value, threshold))
        return True
    if value < (threshold / 2 if calm is None else calm):
        task.raised.discard(measure)
    return False

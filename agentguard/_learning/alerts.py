"""Says so, once, when a task times out too often, loses too many healthy runs, or drifts."""

import threading
import time
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import sqrt

from agentguard._base.errors import AgentGuardError
from agentguard._base.settings import settings
from agentguard._history.reader import Follower
from agentguard._history.rows import FALSE_KILL, FINISHED, HistoryRow
from agentguard._history.writer import History
from agentguard._runtime.background import Background
from agentguard._runtime.process import ExitStage, critical_section, on_exit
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
_MOST_TASKS = 4096
_COMPARED_ROWS = 5000
_EXIT_SECONDS = 1.0

_Run = tuple[float, float, bool, float]
"""An attempt's start, its duration, whether it timed out, and the limit that cut it or else 0."""


class _TaskRuns:
    __slots__ = ("attempts", "own", "raised", "runs")

    def __init__(self) -> None:
        self.attempts = 0
        self.own = False
        """Whether this process runs the task."""
        self.runs: deque[_Run] = deque(maxlen=max(WINDOW, round(10 / settings.alert_timeout_rate)))
        """Its latest attempts in all processes, as far as they are known here."""
        self.raised: dict[str, Alert] = {}


class Alerts:
    """Counts without a lock: a count that two threads race for is one short, which no rate notices."""

    def __init__(self, history: History, false_kill_rate: Callable[[HistoryRow], float | None]) -> None:
        self.latest = 0.0
        """The Unix time at which this process's last attempt ended."""
        self.drifted_at = 0.0
        self._history, self._false_kill_rate = history, false_kill_rate
        self._tasks: dict[str, _TaskRuns] = {}
        self._review_at = time.time() + _FIRST_REVIEW
        self._oldest = time.time()
        self._born = time.monotonic()
        self._review_wanted = False
        self.after_fork()

    def after_fork(self) -> None:
        self._reviewer = Background("drift", self._review_while_wanted)
        self._comparer = Background("alerts", self._compare_while_wanted)
        self._to_compare: dict[str, HistoryRow] = {}
        self._follower: Follower | None = None
        self._compare_at = 0.0
        self._exiting = threading.Event()

    def begin(self, stored: Sequence[HistoryRow], *, complete: bool) -> None:
        self.merge(stored)
        if stored:
            self._oldest = min(self._oldest, stored[0].started_at) if complete else 0.0
            self._review_at = 0.0

    def merge(self, stored: Sequence[HistoryRow]) -> None:
        """Count stored attempts, so that processes which each run a task a few times add up. None counts twice."""
        by_task: defaultdict[str, list[_Run]] = defaultdict(list)
        for row in stored:
            if row.outcome != "cancelled" and row.cause != FALSE_KILL:
                by_task[row.task].append(_run_of(row))
        for name, runs in by_task.items():
            task = self._tasks.get(name) or self._add(name)
            known = task.runs.copy()
            new = list((Counter(runs) - Counter(known)).elements())
            task.attempts += len(new)
            task.runs = deque(sorted([*task.runs.copy(), *new]), known.maxlen)

    def take(self, row: HistoryRow) -> None:
        if row.outcome == "cancelled":
            return
        task = self._tasks.get(row.task) or self._add(row.task)
        task.runs.append(_run_of(row))
        task.attempts += 1
        task.own = True
        if row.cause or row.outcome == "timeout":
            self._judge(row, task)
            if not row.source:  # With a learned limit, the store is being followed already.
                self._to_compare[row.task] = row
                on_exit(ExitStage.HISTORY, self._finish_comparing)
                self._comparer.start()
        self.latest = ended = row.started_at + row.duration
        if ended >= self._review_at:
            self._review_at = ended + _REVIEW_EVERY
            # A young process with young history cannot have drifted, and is spared numpy.
            if ended - self._oldest > _DRIFT_NEEDS or time.monotonic() - self._born > _FIRST_REVIEW / 2:
                self._review_wanted = True
                self._reviewer.start()

    def _add(self, name: str) -> _TaskRuns:
        if len(self._tasks) >= _MOST_TASKS:
            with suppress(RuntimeError, KeyError):  # Another thread made room first.
                del self._tasks[next(iter(self._tasks))]
        return self._tasks.setdefault(name, _TaskRuns())

    def _judge(self, row: HistoryRow, task: _TaskRuns) -> None:
        runs = task.runs.copy()
        limits = [limit for _, _, timed_out, limit in runs if timed_out]
        attempts, timeouts = len(runs), len(limits)
        if row.outcome == "timeout":
            threshold = settings.alert_timeout_rate
            sure = timeouts > attempts * threshold + _Z * sqrt(attempts * threshold * (1 - threshold))
            enough = attempts >= LEAST_ATTEMPTS and timeouts >= LEAST_TIMEOUTS
            _raise(task, Alert(row.task, "timeout_rate", timeouts / attempts, threshold), sure and enough)
        if row.cause in ("limit", "shadow"):
            rates = [self._false_kill_rate(row) or 0.0] if row.source else []
            # The predictor accounts for the cuts that it chose, and not for those of a number or of ``max``.
            if row.outcome == "timeout" and row.limit and limits[-2:] == [row.limit] * 2:
                finished = sorted(seconds for _, seconds, timed_out, _ in runs if not timed_out)
                rates.append(min(_healthy_beyond(row.limit, finished), timeouts / attempts))
            if rates:
                rate, threshold = max(rates), settings.alert_false_kill_rate
                enough = rate * task.attempts >= LEAST_FALSE_KILLS
                _raise(task, Alert(row.task, "false_kill_rate", rate, threshold), enough and rate > threshold)

    def _compare_while_wanted(self) -> None:
        """Judge this process's timeouts again, together with the attempts of the other processes."""
        while self._to_compare:
            self._exiting.wait(self._compare_at - time.monotonic())
            began, rows, self._to_compare = time.monotonic(), self._to_compare, {}
            with suppress(AgentGuardError):  # The writer of history reports a store that fails.
                if self._follower is None:
                    with critical_section(by_exit=False):  # A large history imports numpy.
                        stored, self._follower = self._history.follow(recent=_COMPARED_ROWS)
                    self.merge(stored)
                else:
                    self.merge(self._follower.poll(_COMPARED_ROWS))
                for name, row in rows.copy().items():
                    if (task := self._tasks.get(name)) is not None and task.runs:
                        self._judge(row, task)
            self._compare_at = time.monotonic() + _rest_after(began)

    def _finish_comparing(self) -> None:
        self._exiting.set()
        until = time.monotonic() + _EXIT_SECONDS
        while self._comparer.running and time.monotonic() < until:
            time.sleep(0.002)

    def _review_while_wanted(self) -> None:
        while self._review_wanted:
            self._review_wanted = False
            began = time.monotonic()
            self.review()
            time.sleep(_rest_after(began))

    def review(self) -> None:
        """Look for drift in the tasks that this process runs. Reads all the store's history."""
        with critical_section(by_exit=False):
            from agentguard._history.drift import measure_drift
            from agentguard._history.table import Table

        now, tasks = self.latest, {name: task for name, task in self._tasks.copy().items() if task.own}
        if not tasks or not len(table := Table.load(self._history.store)):
            return
        names, finished = table.labels("task"), table.labels("outcome").among(*FINISHED)
        started, durations = table.numbers("started_at"), table.numbers("duration")
        for name, task in tasks.items():
            runs = finished & names.among(name)
            if (drift := measure_drift(started[runs], durations[runs], now=now)) is None:
                continue
            threshold = settings.alert_drift
            if _raise(task, Alert(name, "drift", drift.ratio, threshold), drift.drifted, calm=(1 + threshold) / 2):
                self.drifted_at = time.time()
                emit(Drift(name, drift.ratio, drift.recent, drift.baseline))


def _run_of(row: HistoryRow) -> _Run:
    return row.started_at, row.duration, row.outcome == "timeout", (row.cause == "limit" and row.limit) or 0.0


def _rest_after(began: float) -> float:
    return max(0.5, min(60.0, 20 * (time.monotonic() - began)))


def _healthy_beyond(limit: float, finished: list[float]) -> float:
    """The share of healthy runs that a steady limit cuts. Those come with others that only just finish; hangs do not.

    The slowest quarter of the finished runs thins out towards the limit, and is taken to go on so beyond it.
    """
    if len(finished) < LEAST_ATTEMPTS:
        return 0.0
    slowest = finished[len(finished) * 3 // 4 :]
    near = len(slowest) - bisect_left(slowest, sqrt(max(slowest[0], 1e-6 * limit) * limit))
    surely_near = near - sqrt(near)
    further = len(slowest) - surely_near
    beyond = surely_near**2 / (further - surely_near) if further > surely_near else float(len(finished))
    return beyond / (beyond + len(finished))


def _raise(task: _TaskRuns, alert: Alert, passed: bool, calm: float | None = None) -> bool:
    """Emit it, unless it has been said since the value was last well below its threshold."""
    if passed and task.raised.setdefault(alert.measure, alert) is alert:
        emit(alert)
        return True
    if alert.value < (alert.threshold / 2 if calm is None else calm):
        task.raised.pop(alert.measure, None)
    return False

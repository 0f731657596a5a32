"""One predictor behind a lock, shared by every thread. It answers even while it is being loaded or is broken."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import TYPE_CHECKING

from agentguard._base.logs import log_once
from agentguard._budgets.api import remaining
from agentguard._budgets.protocols import Work
from agentguard._history.rows import HistoryRow
from agentguard._predictor.limits import LimitOptions
from agentguard._runtime.loop import find_loop, running_loop

if TYPE_CHECKING:
    from agentguard._predictor.estimate import Estimate
    from agentguard._predictor.predictor import Predictor

VIRTUAL_READING_SECONDS = 15.0
BLOCKING_SECONDS = 1.0
SHARE_OF_BUDGET = 0.25
MOST_TASKS = 10_000
BRIEF_SECONDS, BRIEF_RUNS, BRIEF_SAMPLE = 0.002, 500, 32
"""A task this brief and this well known is predicted, and learned, once for so many calls in a row that are alike.

Predicting would be a noticeable part of its time, and its limit is ``min`` in any case.
"""
_BACKLOG_ROWS = 1000
_UNMERGED_ROWS = 20_000
_ANY_LIMIT = LimitOptions(60.0, 0.0, inf, 0.005)


@dataclass(slots=True)
class ServedTask:
    options: LimitOptions = _ANY_LIMIT
    usual_substeps: list[float] = field(default_factory=list)
    brief: "tuple[tuple[object, ...], Estimate] | None" = None
    """The inputs of a brief call, and the estimate that the next such calls get."""
    unlearned: int = 0
    """How many of them have succeeded."""
    forecast: "tuple[tuple[object, ...], Estimate | None] | None" = None
    """The latest, with all that it was made from. A burst of like calls, such as a crowd for a pool, shares it."""


class SharedPredictor:
    def __init__(self, first_reading: float = 0.0) -> None:
        self.lock = threading.RLock()
        self.predictor: Predictor | None = None
        self.ready = False
        """Whether the first reading is over, however it went."""
        self.rows = 0
        """How many attempts it has been told of."""
        self._served: dict[tuple[str, str], ServedTask] = {}
        self._backlog: dict[str, deque[HistoryRow]] = {}
        self._unmerged: deque[HistoryRow] | None = deque(maxlen=_UNMERGED_ROWS)
        self._loaded = threading.Event()
        self._born, self._patience = time.monotonic(), first_reading
        self._waited = False

    # Waiting for the first reading

    def set_ready(self) -> None:
        self.ready = True
        self._loaded.set()

    async def await_ready(self) -> None:
        loop = running_loop()
        if loop.virtual:
            self._block()
            return
        self._waited = True
        until = min(self._born + self._patience, time.monotonic() + SHARE_OF_BUDGET * remaining())
        while not self.ready and time.monotonic() < until:
            await loop.sleep(0.005)

    def _block(self) -> None:
        loop = find_loop()
        if loop is not None and loop.virtual:
            # Blocking stops the virtual clock, so a test's limits do not depend on the speed of the machine.
            self._loaded.wait(self._born + VIRTUAL_READING_SECONDS - time.monotonic())
        elif loop is None or not self._waited:
            until = self._born + (self._patience if loop is None else BLOCKING_SECONDS)
            self._loaded.wait(min(until - time.monotonic(), SHARE_OF_BUDGET * remaining()))

    # Asking

    def served(self, work: Work) -> ServedTask:
        """Hold the lock."""
        if (served := self._served.get((work.task, work.origin))) is None:
            if len(self._served) >= MOST_TASKS:
                del self._served[next(iter(self._served))]
            served = self._served[work.task, work.origin] = ServedTask()
        return served

    def predict(self, work: Work, options: LimitOptions | None, at: float, load: float | None) -> "Estimate | None":
        """``None`` if there is no predictor to ask. Without ``options``, those that the task last had serve."""
        if not self.ready:
            self._block()
        inputs = options, work.size, work.tenant, work.features, work.cut_at
        with self.lock:
            served, predictor = self.served(work), self.predictor
            if served.brief is not None and served.brief[0] == inputs:
                return served.brief[1]
            limit = served.options = options or served.options
            if predictor is None:
                return None
            self._catch_up(work.task)
            try:
                estimate = predictor.estimate(
                    predictor.task_for(work.task, work.origin), limit, size=work.size, tenant=work.tenant,
                    features=work.features, at=at, priority=work.priority, load=load, cut_at=work.cut_at,
                )  # fmt: skip
            except Exception as error:
                if work.features is None and work.size is None:
                    log_once(f"no prediction could be made for {work.task!r}; its default serves", error)
                    return None
                log_once(f"the size and features of {work.task!r} cannot be used, and are left out", error)
                return self.predict(replace(work, features=None, size=None), options, at, load)
            if estimate.p50 < BRIEF_SECONDS and estimate.timeout == limit.min and estimate.count >= BRIEF_RUNS:
                served.brief = inputs, estimate
            return estimate

    def forecast(self, work: Work, at: float, load: float | None) -> "Estimate | None":
        with self.lock:
            served, predictor = self.served(work), self.predictor
            known = predictor, predictor and predictor.model_bytes(), self.rows, at // 1, load and load // 0.1
        inputs, latest = (known, work.size, work.tenant, work.features, work.priority, work.cut_at), served.forecast
        if latest is None or latest[0] != inputs or not self.ready:
            # Without the lock: this may wait for the first reading, which needs it.
            latest = served.forecast = inputs, self.predict(work, None, at, load)
        estimate = latest[1]
        return estimate if estimate is not None and estimate.count else None

    def false_kill_rate(self, row: HistoryRow) -> float | None:
        with self.lock:
            self._catch_up(row.task)
            predictor = self.predictor
            return None if predictor is None else predictor.false_kill_rate(predictor.task_for(row.task, row.origin))

    # Learning

    def take(self, row: HistoryRow, estimate: "Estimate | None") -> None:
        """Learn one of this process's attempts: now if it was predicted, else when its task is next asked about."""
        with self.lock:
            self.rows += 1
            if self._unmerged is not None:
                self._unmerged.append(row)
            others = 0
            if (served := self._served.get((row.task, row.origin))) is not None and served.brief is not None:
                usual = row.outcome == "ok" and row.duration < 2 * BRIEF_SECONDS and served.brief[1] is estimate
                if usual and served.unlearned < BRIEF_SAMPLE - 1:
                    served.unlearned += 1
                    return
                others, served.unlearned, served.brief = served.unlearned, 0, None
            if estimate is None or self.predictor is None or row.cause not in ("", "limit", "shadow"):
                self._put_off(row)
                return
            try:
                self.predictor.observe(estimate, row.duration, row.outcome, others=others)
            except Exception as error:
                log_once(f"an attempt of {row.task!r} could not be learned from", error)

    def _put_off(self, row: HistoryRow) -> None:
        if (backlog := self._backlog.get(row.task)) is None:
            if len(self._backlog) >= MOST_TASKS:
                del self._backlog[next(iter(self._backlog))]
            backlog = self._backlog[row.task] = deque(maxlen=_BACKLOG_ROWS)
        backlog.append(row)

    def _catch_up(self, task: str) -> None:
        if self.predictor is not None and task in self._backlog:
            learn_rows(self.predictor, self._backlog.pop(task))

    def work_off_backlog(self, *, everything: bool = False) -> None:
        """From a background thread, so that the next to ask about a task has little left to do."""
        asked_about = {task for task, _ in self._served.copy()} if self._backlog else set()
        for task, backlog in self._backlog.copy().items():
            if self.predictor is not None and (everything or task in asked_about):
                for _ in range(len(backlog)):
                    with self.lock:
                        if not backlog or self._backlog.get(task) is not backlog:
                            break
                        learn_rows(self.predictor, (backlog.popleft(),))

    def take_foreign(self, rows: Sequence[HistoryRow]) -> None:
        for start in range(0, len(rows), 16):
            with self.lock:
                assert self.predictor is not None
                learn_rows(self.predictor, batch := rows[start : start + 16])
                self.rows += len(batch)
            time.sleep(0)  # Lets a step that waits for the lock have it.

    def begin_reading(self) -> None:
        """Remember this process's attempts from here on, until ``install``."""
        with self.lock:
            if self._unmerged is None:
                self._unmerged = deque(maxlen=_UNMERGED_ROWS)

    def install(self, predictor: "Predictor", stored: Sequence[HistoryRow]) -> None:
        """Serve a predictor that has learned ``stored``, and owe it the attempts that are not among those."""
        known = {row[:3] for row in stored}
        with self.lock:
            self.predictor, self.rows = predictor, len(stored)
            self._backlog.clear()
            for row in self._unmerged or ():
                if row[:3] not in known:
                    self._put_off(row)
                    self.rows += 1
            self._unmerged = None


def learn_rows(predictor: "Predictor", rows: Iterable[HistoryRow]) -> None:
    for row in rows:
        try:
            predictor.learn(row)
        except Exception as error:
            log_once(f"an attempt of {row.task!r} could not be learned from", error)

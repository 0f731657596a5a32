"""One predictor, shared by every thread, that answers even while it is being loaded or is broken."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import TYPE_CHECKING

import anyio

from agentguard._base.logs import log_once
from agentguard._budgets.api import remaining
from agentguard._budgets.protocols import Work
from agentguard._history.rows import HistoryRow
from agentguard._predictor.limits import Learned
from agentguard._runtime.loop import find_loop

if TYPE_CHECKING:
    from agentguard._predictor.estimate import Estimate
    from agentguard._predictor.predictor import Predictor

LOAD_SECONDS = 3.0
"""How long after the first reading of a store began anyone still waits for it."""
VIRTUAL_LOAD_SECONDS = 15.0
BLOCKING_SECONDS = 1.0
SHARE_OF_BUDGET = 0.25
MOST_TASKS = 10_000
_BACKLOG_ROWS = 1000
_UNMERGED_ROWS = 20_000
_ANY_LIMIT = Learned(60.0, 0.0, inf, 0.005)


@dataclass(slots=True)
class Prediction:
    """An estimate and who made it. Without one, the declared default stands."""

    timeout: float
    p50: float
    p95: float
    source: str = "default"
    estimate: "Estimate | None" = None
    predictor: "Predictor | None" = None


class Learner:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.predictor: Predictor | None = None
        self.ready = False
        """Whether the first reading is over, however it went."""
        self.rows = 0
        """How many attempts it has been told of."""
        self.limits: dict[str, Learned] = {}
        """The tasks that it was asked about, each with its latest limit."""
        self.usual_substeps: dict[str, list[float]] = {}
        self._backlog: dict[str, deque[HistoryRow]] = {}
        self._unmerged: deque[HistoryRow] | None = deque(maxlen=_UNMERGED_ROWS)
        self._loaded = threading.Event()
        self._born = time.monotonic()
        self._waited = False

    # Waiting for the first reading

    def set_ready(self) -> None:
        self.ready = True
        self._loaded.set()

    async def await_ready(self) -> None:
        clock = find_loop()
        if clock is not None and clock.virtual:
            self._block()
            return
        self._waited = True
        now = time.monotonic()
        until = min(self._born + LOAD_SECONDS, now + SHARE_OF_BUDGET * remaining())
        while not self.ready and time.monotonic() < until:
            await anyio.sleep(0.005)

    def _block(self) -> None:
        clock = find_loop()
        if clock is not None and clock.virtual:
            # Blocking stops the virtual clock, so a test's limits do not depend on the speed of the machine.
            self._loaded.wait(self._born + VIRTUAL_LOAD_SECONDS - time.monotonic())
        elif clock is None or not self._waited:
            until = self._born + (LOAD_SECONDS if clock is None else BLOCKING_SECONDS)
            self._loaded.wait(min(until - time.monotonic(), SHARE_OF_BUDGET * remaining()))

    # Asking

    def predict(self, work: Work, limit: Learned, at: float, load: float | None) -> Prediction:
        if not self.ready:
            self._block()
        with self.lock:
            if work.task not in self.limits and len(self.limits) >= MOST_TASKS:
                self.usual_substeps.pop(oldest := next(iter(self.limits)), None)
                del self.limits[oldest]
            self.limits[work.task] = limit
            predictor = self.predictor
            if predictor is not None:
                if work.task in self._backlog:
                    self.catch_up(work.task)
                try:
                    estimate = predictor.estimate(
                        work.task,
                        limit,
                        size=work.size,
                        tenant=work.tenant,
                        features=work.features,
                        at=at,
                        priority=work.priority,
                        load=load,
                        cut_at=work.cut_at,
                    )
                    return Prediction(
                        estimate.timeout, estimate.p50, estimate.p95, estimate.source, estimate, predictor
                    )
                except Exception as error:
                    if work.features is not None or work.size is not None:
                        log_once(f"the size and features of {work.task!r} cannot be used, and are left out", error)
                        return self.predict(replace(work, features=None, size=None), limit, at, load)
                    log_once(f"no prediction could be made for {work.task!r}; its default serves", error)
        return Prediction(
            min(limit.max, max(limit.default, limit.after_cut(work.cut_at or 0))), limit.default / 4, limit.default
        )

    def forecast(self, work: Work, at: float, load: float | None) -> "Estimate | None":
        estimate = self.predict(work, self.limits.get(work.task, _ANY_LIMIT), at, load).estimate
        return estimate if estimate is not None and estimate.count else None

    def false_kill_rate(self, task: str) -> float | None:
        with self.lock:
            self.catch_up(task)
            return None if self.predictor is None else self.predictor.false_kill_rate(task)

    # Learning

    def take(self, row: HistoryRow, prediction: Prediction | None) -> None:
        """Learn one of this process's attempts: now if it was predicted, else when its task is next asked about."""
        with self.lock:
            self.rows += 1
            if self._unmerged is not None:
                self._unmerged.append(row)
            predictor = self.predictor
            if prediction is None or predictor is None:
                self._put_off(row)
            elif prediction.predictor is predictor and prediction.estimate and row.cause in ("", "limit", "shadow"):
                try:
                    predictor.observe(prediction.estimate, row.duration, row.outcome)
                except Exception as error:
                    log_once(f"an attempt of {row.task!r} could not be learned from", error)
            else:
                teach(predictor, (row,))

    def _put_off(self, row: HistoryRow) -> None:
        backlog = self._backlog.get(row.task)
        if backlog is None:
            if len(self._backlog) >= MOST_TASKS:
                del self._backlog[next(iter(self._backlog))]
            backlog = self._backlog[row.task] = deque(maxlen=_BACKLOG_ROWS)
        backlog.append(row)

    def catch_up(self, task: str) -> None:
        """Hold the lock."""
        if self.predictor is not None:
            teach(self.predictor, self._backlog.pop(task, ()))

    def work_off_backlog(self, *, everything: bool = False) -> None:
        """From a background thread, so that the next to ask about a task has little left to do."""
        for task, backlog in self._backlog.copy().items():
            if self.predictor is not None and (everything or task in self.limits):
                for _ in range(len(backlog)):
                    with self.lock:
                        if not backlog or self._backlog.get(task) is not backlog:
                            break
                        teach(self.predictor, (backlog.popleft(),))

    def take_foreign(self, rows: Sequence[HistoryRow]) -> None:
        for start in range(0, len(rows), 16):
            with self.lock:
                assert self.predictor is not None
                teach(self.predictor, batch := rows[start : start + 16])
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


def teach(predictor: "Predictor", rows: Iterable[HistoryRow]) -> None:
    for row in rows:
        try:
            predictor.learn(row)
        except Exception as error:
            log_once(f"an attempt of {row.task!r} could not be learned from", error)

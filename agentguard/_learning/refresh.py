"""Keeps a predictor current: reads the store, follows other processes, and swaps in newer models."""

import os
import threading
import time
from contextlib import nullcontext
from typing import TYPE_CHECKING

from agentguard._base.errors import AgentGuardError, CorruptData, ModelError
from agentguard._base.logs import log, log_once
from agentguard._history.reader import Follower
from agentguard._history.rows import HistoryRow
from agentguard._history.writer import History
from agentguard._learning import model_store
from agentguard._learning.alerts import Alerts
from agentguard._learning.intervals import Intervals
from agentguard._learning.retraining import RECENT_ROWS, Retrainer
from agentguard._learning.shared import SharedPredictor, learn_rows
from agentguard._runtime.background import Background
from agentguard._runtime.process import ProcessExiting, critical_section

if TYPE_CHECKING:
    from agentguard._predictor.predictor import Predictor

IDLE_TICKS = 10
_LONGEST_PAUSE = 30.0


class Refresher:
    def __init__(
        self, history: History, alerts: Alerts, model_file: str | os.PathLike[str] | None, intervals: Intervals
    ) -> None:
        self.history, self.alerts, self.model_file = history, alerts, model_file
        self._intervals = intervals
        self.shared = SharedPredictor(intervals.first_reading)
        self.retrainer = Retrainer(history, self.shared, intervals.warm_up)
        self.model_key: str | None = None
        """The newest stored model that has been considered."""
        self.busy = threading.RLock()
        self._follower: Follower | None = None
        self._file_version: tuple[int, int] | None = None
        self._idle_ticks = 0
        self._thread = Background("learner", self._run)

    def use(self) -> SharedPredictor:
        self._idle_ticks = 0
        if not self._thread.running:
            self._thread.start()
        return self.shared

    def _run(self) -> None:
        due, tick, rest = 0.0, self._intervals.tick, self._intervals.rest
        while self._idle_ticks < IDLE_TICKS:
            self._idle_ticks += 1
            if (began := time.monotonic()) >= due:
                first = not self.shared.ready
                try:
                    self.look()
                    if self.model_file is None:
                        self.retrainer.consider(self.alerts.drifted_at)
                    due = 0.0 if first else began + min(_LONGEST_PAUSE, rest * (time.monotonic() - began))
                except Exception as error:
                    url = self.history.store.url
                    log_once(f"history in {url} cannot be read; limits rest on what this process has seen", error)
                    due = time.monotonic() + 5 * tick
            time.sleep(tick)

    def look(self) -> None:
        """Take in what is new in the store. Blocks, and raises what the store does."""
        with self.busy:
            try:
                predictor = self.shared.predictor
                if predictor is None or self._follower is None or self._file_version != self._stat_file():
                    self._read()
                else:
                    self.shared.take_foreign(rows := self._follower.poll(RECENT_ROWS))
                    self.alerts.merge(rows)
                    if self.model_file is None:
                        self.model_key = self._pick_up_model(predictor, self.model_key)
            finally:
                self.shared.set_ready()
        self.shared.work_off_backlog()

    def _read(self) -> None:
        if self.shared.predictor is None:
            # Something to learn with, should the store never answer.
            self.shared.predictor = self._new_predictor()
        self.shared.begin_reading()
        self._file_version = self._stat_file()
        self._follower = None
        # A large history imports numpy. A store that keeps hanging must not keep holding up forks.
        with nullcontext() if self.shared.ready else critical_section(by_exit=False):
            rows, follower = self.history.follow(recent=RECENT_ROWS)
        predictor = self._new_predictor()
        if self.model_file is None:
            # The model first, so that the runs since its training calibrate it.
            self.model_key = self._pick_up_model(predictor, None)
        learn_rows(predictor, rows if self.model_file is None else _unknown_to(predictor, rows))
        self.shared.install(predictor, rows)
        self._follower = follower
        self.retrainer.begin(rows)
        self.alerts.begin(rows, complete=len(rows) < RECENT_ROWS)

    def _new_predictor(self) -> "Predictor":
        with critical_section(by_exit=False):
            from agentguard._predictor.predictor import Predictor

        if self.model_file is not None:
            try:
                with critical_section():
                    return Predictor.load(self.model_file)
            except ProcessExiting:
                pass
            except (AgentGuardError, OSError) as error:
                log_once(f"the model {os.fspath(self.model_file)} cannot be served; profiles serve instead", error)
        return Predictor()

    def _stat_file(self) -> tuple[int, int] | None:
        if self.model_file is None:
            return None
        try:
            status = os.stat(self.model_file)
        except OSError:
            return self._file_version  # Perhaps it is being replaced.
        return status.st_mtime_ns, status.st_size

    def _pick_up_model(self, predictor: "Predictor", known: str | None) -> str | None:
        """Offer the newest readable model that came after ``known``, and return the newest key."""
        store = self.history.store
        keys = model_store.keys(store)
        for key in reversed(keys):
            if key == known:
                break
            try:
                if (data := model_store.fetch(store, key)) is not None:
                    adopted = self.offer(predictor, data)
                    log.info("the model %s in %s %s", key, store.url, "now serves" if adopted else "is worse: unused")
                    break
            except (CorruptData, ModelError) as error:
                log_once(f"the model {key} in {store.url} cannot be served, and is passed over", error)
        return keys[-1] if keys else None

    def offer(self, predictor: "Predictor", model: bytes) -> bool:
        """Swap in a model unless it is worse. Steps go on meanwhile."""
        with self.shared.lock:
            snapshot = predictor.snapshot()
        try:
            with critical_section():
                candidate = snapshot.examine(model)
        except ProcessExiting:
            return False
        with self.shared.lock:
            return predictor.adopt(candidate)

    def survives_fork(self) -> bool:
        """In the child. A thread that was changing the predictor has left it half changed."""
        self._thread.forget()
        self.retrainer.after_fork()
        for lock in (self.busy, self.shared.lock):
            if not lock.acquire(blocking=False):
                return False
            lock.release()
        return self.shared.ready


def _unknown_to(predictor: "Predictor", rows: list[HistoryRow]) -> list[HistoryRow]:
    """A model file carries the profiles that it was exported with, which must not count twice."""
    tasks = {profile.task for profile in predictor.profiles()}
    exported = predictor.trained_at or 0.0
    return [row for row in rows if row.task not in tasks or row.started_at > exported]

"""Decides when a store needs a new model, and has one trained in the background."""

import time
from collections.abc import Sequence

from agentguard._base.settings import settings
from agentguard._history.rows import HistoryRow
from agentguard._history.writer import History
from agentguard._learning import model_store
from agentguard._learning.shared import SharedPredictor
from agentguard._predictor.model import can_train
from agentguard._runtime.background import Background
from agentguard._runtime.process import critical_section

RECENT_ROWS = 20_000
"""How much history a process starts from, and a model is trained on."""
SHORTEST_GAP = 15.0
LONGEST_GAP = 3600.0
_GROWTH = 0.2
_LEAST_NEW_ROWS = 50
_DAY = 86_400.0


class Retrainer:
    def __init__(self, history: History, shared: SharedPredictor, warm_up: float) -> None:
        self._history, self._shared, self._warm_up = history, shared, warm_up
        self._not_before = time.monotonic() + self._warm_up
        self._stored_starts: list[float] | None = None
        self._turn = model_store.TrainingTurn()
        self._rows_at_turn = 0
        self._thread = Background("trainer", self._train)

    def begin(self, stored: Sequence[HistoryRow]) -> None:
        self._stored_starts = [row.started_at for row in stored]

    def after_fork(self) -> None:
        self._thread.forget()
        self._not_before = time.monotonic() + self._warm_up

    def consider(self, drifted_at: float) -> None:
        """Start training if it is due. Called now and then, from the background."""
        if not settings.retrain or self._thread.running or time.monotonic() < self._not_before or not can_train():
            return
        if self._stored_starts is not None:
            self._turn = turn = model_store.last_turn(self._history.store)
            # Imported rows may be older than the last training, and still new to it.
            self._rows_at_turn = min(turn.rows, sum(start <= turn.began for start in self._stored_starts))
            self._stored_starts = None
        if self._due(drifted_at):
            self._thread.start()

    def _due(self, drifted_at: float) -> bool:
        turn, new_rows = self._turn, self._shared.rows - self._rows_at_turn
        age = abs(time.time() - turn.began)
        if turn.ended is None:
            return age > SHORTEST_GAP
        # The first models come quickly, while there is most to learn.
        if new_rows < _LEAST_NEW_ROWS or age < min(LONGEST_GAP, SHORTEST_GAP * 2 ** min(turn.number, 20)):
            return False
        return new_rows >= _GROWTH * turn.rows or age > _DAY or drifted_at > turn.began

    def _train(self) -> None:
        with critical_section(by_exit=False):
            from agentguard._learning.train_process import train_apart

        store, shared = self._history.store, self._shared
        self._not_before = time.monotonic() + SHORTEST_GAP
        last = model_store.last_turn(store)
        if last != self._turn and last.ended is not None:
            self._turn, self._rows_at_turn = last, shared.rows  # Another process has done it.
            return
        assert shared.predictor is not None
        with shared.lock:
            trainable, serving = shared.predictor.snapshot().trainable, shared.predictor.model_bytes()
        turn = model_store.take_turn(store, last, min(shared.rows, RECENT_ROWS)) if trainable else None
        if turn is None:
            return
        self._rows_at_turn = shared.rows
        try:
            # The refresher finds it in the store, as that of any other process does.
            if (model := train_apart(self._history.recent(RECENT_ROWS), serving)) is not None:
                model_store.publish(store, model)
        finally:
            self._turn = model_store.end_turn(store, turn)

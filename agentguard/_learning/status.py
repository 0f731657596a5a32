"""Ask what serves a store's tasks, and bring it up to date now. All of these block, and raise what the store does."""

import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from heapq import nlargest
from operator import attrgetter
from typing import Literal

from agentguard._base.errors import MissingExtra
from agentguard._budgets.protocols import Work
from agentguard._history.rows import HistoryRow
from agentguard._history.writer import flush_all
from agentguard._learning import model_store
from agentguard._learning.refresh import Refresher
from agentguard._learning.retraining import RECENT_ROWS
from agentguard._learning.service import LearningService, service_for, virtual_loop
from agentguard._learning.shared import SharedPredictor, learn_rows
from agentguard._stores.protocol import Store
from agentguard._stores.urls import open_store

Outcome = Literal["trained", "kept", "too_little_data", "missing_extra", "pinned"]
_MOST_GIVEN_ROWS = 200_000


@dataclass(frozen=True, slots=True)
class StoreState:
    """What serves the learned limits of a store's tasks."""

    tiers: Mapping[str, str]
    """For each task with history, what serves it: ``default``, ``profile`` or ``model``."""
    trained_at: float | None
    """The Unix time at which the serving model was trained, if one serves."""
    rows: int
    """How many recent attempts stand behind it."""

    def tier(self, task: str) -> str:
        """What serves the limit of ``task``. It is ``default`` for a task with no history."""
        return self.tiers.get(task, "default")


@dataclass(frozen=True, slots=True)
class ModelUpdate:
    """``str()`` says what happened, in one line for a person."""

    outcome: Outcome
    """``kept`` if the new model was worse than what serves; ``pinned`` if the ``model`` setting names a file."""
    message: str
    state: StoreState

    def __str__(self) -> str:
        return self.message


def flush(store: str | Store | None = None) -> bool:
    """Wait until this process's history has been stored.

    Args:
        store: A store or its URL. Unless given, every store that this process has used.

    Returns:
        False if the store that was named failed, or took over 30 s.
    """
    if store is None:
        flush_all(30.0)
        return True
    return _service(store).history.flush()


def refresh(store: str | Store | None = None) -> None:
    """Take in now what the background soon would: other processes' attempts, a newer model, and drift.

    Args:
        store: A store or its URL. Unless given, the default store.
    """
    _current(store).alerts.review()


def state(store: str | Store | None = None) -> StoreState:
    """Say which tier serves each task of a store, and how old its model is.

    Args:
        store: A store or its URL. Unless given, the default store.
    """
    return _state(_current(store).shared)


def update_model(store: str | Store | None = None, *, out: str | os.PathLike[str] | None = None) -> ModelUpdate:
    """Train on the store's recent history. Unless the model is worse, store it for every process, and serve it.

    Args:
        store: A store or its URL. Unless given, the default store.
        out: A file to which the model that then serves is exported, if one does.
    """
    refresher = _current(store)
    shared, store = refresher.shared, refresher.history.store
    if refresher.model_file is not None:
        message = f"No model was trained: the model setting serves {os.fspath(refresher.model_file)}."
        return ModelUpdate("pinned", message, _state(shared))
    with refresher.busy:
        update, model = _train(shared)
        if model is not None:
            refresher.model_key = model_store.publish(store, model)
    # So that no process trains on the same rows again in the background.
    if update.outcome in ("trained", "kept") and (
        turn := model_store.take_turn(store, model_store.last_turn(store), min(shared.rows, RECENT_ROWS))
    ):
        model_store.end_turn(store, turn)
    _export(shared, out)
    return update


def train_on(
    rows: Iterable[HistoryRow], store: str | Store | None = None, *, out: str | os.PathLike[str] | None = None
) -> ModelUpdate:
    """Train on rows from elsewhere, and store the model unless it does worse on the store's history.

    Args:
        rows: The runs to train on. The latest 200,000 count.
        store: A store or its URL. Unless given, the default store.
        out: A file that gets the model instead of the store.
    """
    from agentguard._predictor.predictor import Predictor

    latest = nlargest(_MOST_GIVEN_ROWS, rows, key=attrgetter("started_at"))[::-1]
    shared, predictor = SharedPredictor(), Predictor()
    learn_rows(predictor, latest)
    shared.install(predictor, latest)
    shared.set_ready()
    update, model = _train(shared)
    _export(shared, out)
    if model is None or out is not None:
        return update
    refresher = _current(store)
    with refresher.busy:
        assert refresher.shared.predictor is not None
        if not refresher.offer(refresher.shared.predictor, model):
            message = "The new model does worse on the store's history than what serves, and was not stored."
            return ModelUpdate("kept", message, _state(refresher.shared))
        refresher.model_key = model_store.publish(refresher.history.store, model)
    return update


def _train(shared: SharedPredictor) -> tuple[ModelUpdate, bytes | None]:
    """Also returns the new model, if it now serves."""
    predictor = shared.predictor
    assert predictor is not None
    attempts = f"{shared.rows:,} attempt{'s' * (shared.rows != 1)}"
    with shared.lock:
        snapshot = predictor.snapshot()
    try:
        candidate = snapshot.train()
    except MissingExtra as error:
        return ModelUpdate("missing_extra", f"No model was trained: {error}.", _state(shared)), None
    if candidate is None:
        message = f"No model was trained: too little data ({attempts}; it takes a few hundred that finished)."
        return ModelUpdate("too_little_data", message, _state(shared)), None
    with shared.lock:
        model = predictor.model_bytes() if predictor.adopt(candidate) else None
    if model is None:
        message = f"A model trained on {attempts} did worse than the present one, which goes on serving."
        return ModelUpdate("kept", message, _state(shared)), None
    return ModelUpdate("trained", f"Trained a model on {attempts}.", _state(shared)), model


def _export(shared: SharedPredictor, out: str | os.PathLike[str] | None) -> None:
    with shared.lock:
        if out is not None and shared.predictor is not None and shared.predictor.trained_at is not None:
            shared.predictor.export(out)


def _service(store: str | Store | None) -> LearningService:
    """Unlike running work, those who ask about a store are told if its URL is wrong."""
    loop = virtual_loop()
    return service_for(Work("", store=None if store is None and loop is not None else open_store(store)), loop)


def _current(store: str | Store | None) -> Refresher:
    refresher = _service(store).refresher()
    refresher.look()
    refresher.shared.work_off_backlog(everything=True)
    return refresher


def _state(shared: SharedPredictor) -> StoreState:
    with shared.lock:
        assert shared.predictor is not None
        tasks = sorted({profile.task for profile in shared.predictor.profiles()})
    estimates = {task: shared.forecast(Work(task), time.time(), None) for task in tasks}
    tiers = {task: estimate.source if estimate else "default" for task, estimate in estimates.items()}
    return StoreState(tiers, shared.predictor.trained_at, shared.rows)

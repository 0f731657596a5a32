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
from agentguard._learning import model_store
from agentguard._learning.refresh import Keeper
from agentguard._learning.retraining import RECENT_ROWS
from agentguard._learning.service import named_ledger
from agentguard._learning.shared import Learner, teach
from agentguard._stores.protocol import Store

Outcome = Literal["trained", "kept", "too_little_data", "missing_extra", "pinned"]
_MOST_GIVEN_ROWS = 200_000


@dataclass(frozen=True, slots=True)
class StoreState:
    tiers: Mapping[str, str]
    """For each task with history, what serves it: ``default``, ``profile`` or ``model``."""
    trained_at: float | None
    """The Unix time at which the serving model was trained, if one serves."""
    rows: int
    """How many recent attempts stand behind it."""

    def tier(self, task: str) -> str:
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


def refresh(store: str | Store | None = None) -> None:
    """Take in now what the background soon would: other processes' attempts, a newer model, and drift."""
    _current(store).alerts.review()


def state(store: str | Store | None = None) -> StoreState:
    """Say which tier serves each task of a store, and how old its model is."""
    return _state(_current(store).learner)


def update_model(store: str | Store | None = None, *, out: str | os.PathLike[str] | None = None) -> ModelUpdate:
    """Train on the store's recent history. Unless the model is worse, store it for every process, and serve it.

    ``out`` also exports whichever model then serves, if one does.
    """
    keeper = _current(store)
    learner, store = keeper.learner, keeper.history.store
    if keeper.model_file is not None:
        message = f"No model was trained: the model setting serves {os.fspath(keeper.model_file)}."
        return ModelUpdate("pinned", message, _state(learner))
    with keeper.busy:
        update, model = _train(learner)
        if model is not None:
            keeper.model_key = model_store.publish(store, model)
    # So that no process trains on the same rows again in the background.
    if update.outcome in ("trained", "kept") and (
        turn := model_store.take_turn(store, model_store.last_turn(store), min(learner.rows, RECENT_ROWS))
    ):
        model_store.end_turn(store, turn)
    _export(learner, out)
    return update


def train_on(
    rows: Iterable[HistoryRow], store: str | Store | None = None, *, out: str | os.PathLike[str] | None = None
) -> ModelUpdate:
    """Train on rows from elsewhere. The model goes to ``out`` if that is given, and otherwise to the store."""
    from agentguard._predictor.predictor import Predictor

    latest = nlargest(_MOST_GIVEN_ROWS, rows, key=attrgetter("started_at"))[::-1]
    learner, predictor = Learner(), Predictor()
    teach(predictor, latest)
    learner.install(predictor, latest)
    learner.set_ready()
    update, model = _train(learner)
    _export(learner, out)
    if model is None or out is not None:
        return update
    keeper = _current(store)
    with keeper.busy:
        assert keeper.learner.predictor is not None
        if not keeper.offer(keeper.learner.predictor, model):
            message = "The new model does worse on the store's history than what serves, and was not stored."
            return ModelUpdate("kept", message, _state(keeper.learner))
        keeper.model_key = model_store.publish(keeper.history.store, model)
    return update


def _train(learner: Learner) -> tuple[ModelUpdate, bytes | None]:
    """Also returns the new model, if it now serves."""
    predictor = learner.predictor
    assert predictor is not None
    attempts = f"{learner.rows:,} attempt{'s' * (learner.rows != 1)}"
    with learner.lock:
        snapshot = predictor.snapshot()
    try:
        candidate = snapshot.train()
    except MissingExtra as error:
        return ModelUpdate("missing_extra", f"No model was trained: {error}.", _state(learner)), None
    if candidate is None:
        message = f"No model was trained: too little data ({attempts}; it takes a few hundred that finished)."
        return ModelUpdate("too_little_data", message, _state(learner)), None
    with learner.lock:
        model = predictor.model_bytes() if predictor.adopt(candidate) else None
    if model is None:
        message = f"A model trained on {attempts} did worse than the present one, which goes on serving."
        return ModelUpdate("kept", message, _state(learner)), None
    return ModelUpdate("trained", f"Trained a model on {attempts}.", _state(learner)), model


def _export(learner: Learner, out: str | os.PathLike[str] | None) -> None:
    with learner.lock:
        if out is not None and learner.predictor is not None and learner.predictor.trained_at is not None:
            learner.predictor.export(out)


def _current(store: str | Store | None) -> Keeper:
    keeper = named_ledger(store).keeper()
    keeper.look()
    keeper.learner.work_off_backlog(everything=True)
    return keeper


def _state(learner: Learner) -> StoreState:
    with learner.lock:
        assert learner.predictor is not None
        tasks = sorted({profile.task for profile in learner.predictor.profiles()})
    estimates = {task: learner.forecast(Work(task), time.time(), None) for task in tasks}
    tiers = {task: estimate.source if estimate else "default" for task, estimate in estimates.items()}
    return StoreState(tiers, learner.predictor.trained_at, learner.rows)

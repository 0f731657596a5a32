"""Ask what serves a store's tasks, and bring it up to date now. All of these block, and raise what the store does."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from agentguard._errors import MissingExtra
from agentguard.budgets.protocols import Work
from agentguard.prediction.live import models
from agentguard.prediction.live.keeper import Keeper
from agentguard.prediction.live.learner import Learner
from agentguard.prediction.live.ledger import named_ledger
from agentguard.prediction.live.retraining import RECENT_ROWS
from agentguard.stores import Store

Outcome = Literal["trained", "kept", "too_little_data", "missing_extra", "pinned"]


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
    return _state(_current(store))


def update_model(store: str | Store | None = None, *, out: str | os.PathLike[str] | None = None) -> ModelUpdate:
    """Train on the store's recent history. Unless the model is worse, store it for every process, and serve it.

    ``out`` also exports whichever model then serves, if one does.
    """
    keeper = _current(store)
    learner = keeper.learner
    with keeper.busy:
        predictor = learner.predictor
        assert predictor is not None
        if keeper.model_file is not None:
            message = f"Nothing was trained: the model setting serves {os.fspath(keeper.model_file)}."
            return ModelUpdate("pinned", message, _state(keeper))
        with learner.lock:
            snapshot = predictor.snapshot()
        try:
            candidate = snapshot.train()
        except MissingExtra as error:
            return ModelUpdate("missing_extra", f"No model was trained: {error}.", _state(keeper))
        with learner.lock:
            adopted = candidate is not None and predictor.adopt(candidate)
            model = predictor.model_bytes()
            if out is not None and model is not None:
                predictor.export(out)
        if adopted and model is not None:
            keeper.model_key = models.publish(keeper.history.store, model)
        if candidate is not None:
            _count_as_turn(keeper.history.store, learner.rows)
    return describe(candidate is not None, adopted, _state(keeper))


def describe(trained: bool, adopted: bool, state: StoreState) -> ModelUpdate:
    attempts = f"{state.rows:,} attempt{'' if state.rows == 1 else 's'}"
    if not trained:
        return ModelUpdate("too_little_data", f"No model was trained: too little data ({attempts}).", state)
    if adopted:
        return ModelUpdate("trained", f"Trained a model on {attempts}.", state)
    rival = "the profiles, which go" if state.trained_at is None else "the present one, which goes"
    return ModelUpdate("kept", f"A model trained on {attempts} did no better than {rival} on serving.", state)


def _count_as_turn(store: Store, rows: int) -> None:
    """So that no process trains on the same rows again in the background."""
    if turn := models.take_turn(store, models.last_turn(store), min(rows, RECENT_ROWS)):
        models.end_turn(store, turn)


def _current(store: str | Store | None) -> Keeper:
    keeper = named_ledger(store).keeper()
    keeper.look()
    keeper.learner.work_off_backlog(everything=True)
    return keeper


def _state(keeper: Keeper) -> StoreState:
    return state_of(keeper.learner)


def state_of(learner: Learner) -> StoreState:
    with learner.lock:
        assert learner.predictor is not None
        tasks = sorted({profile.task for profile in learner.predictor.profiles()})
    estimates = {task: learner.forecast(Work(task), time.time(), None) for task in tasks}
    tiers = {task: estimate.source if estimate else "default" for task, estimate in estimates.items()}
    return StoreState(tiers, learner.predictor.trained_at, learner.rows)

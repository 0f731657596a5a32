"""Learned limits as running work meets them: one predictor for each store, kept current in the background.

Everything here is safe from any thread and across ``fork``. Nothing that running work calls raises, or waits long.
Importing it loads neither the predictor, numpy nor psutil.
"""

from typing import TYPE_CHECKING

from agentguard._budgets.protocols import AttemptLimit, Ending, Work
from agentguard._history.writer import flush_all
from agentguard._learning.attempt_limit import LearnedAttemptLimit
from agentguard._learning.load import current_load, last_load, set_queue_depth
from agentguard._learning.service import ledger_for, named_ledger, virtual_clock
from agentguard._learning.status import ModelUpdate, StoreState, refresh, state, train_on, update_model
from agentguard._predictor.limits import Learned
from agentguard._stores.protocol import Store

if TYPE_CHECKING:
    from agentguard._predictor.estimate import Estimate

__all__ = [
    "ModelUpdate",
    "StoreState",
    "allow",
    "flush",
    "forecast",
    "load",
    "prepare",
    "record",
    "refresh",
    "set_queue_depth",
    "state",
    "train_on",
    "update_model",
]


async def prepare(work: Work) -> None:
    """Wait, off the loop and not for long, for the first reading of the store's history and model."""
    learner = ledger_for(work.store, virtual_clock()).serving()
    if not learner.ready:
        await learner.await_ready()


def allow(work: Work, limit: Learned) -> AttemptLimit:
    """Decide the limit of one attempt."""
    clock = virtual_clock()
    ledger = ledger_for(work.store, clock)
    return LearnedAttemptLimit(ledger, work, limit, ledger.now(clock), current_load(clock is not None))


def record(work: Work, ending: Ending) -> None:
    """Write the history of an attempt that has just ended, and had no learned limit."""
    clock = virtual_clock()
    ledger = ledger_for(work.store, clock)
    ledger.add(work, ending, ledger.now(clock) - ending.seconds, last_load(clock is not None))


def forecast(work: Work) -> "Estimate | None":
    """Predict the duration of any task that has history. ``None`` if no run of it has finished."""
    clock = virtual_clock()
    ledger = ledger_for(work.store, clock)
    return ledger.serving().forecast(work, ledger.now(clock), last_load(clock is not None))


def load() -> float:
    """How busy this process's machine and pools are, from 0 to 1. Under the virtual clock, only the pools count."""
    return current_load(virtual_clock() is not None) or 0.0


def flush(store: str | Store | None = None) -> bool:
    """Wait until this process's history is in ``store``, or in all its stores. False if the one named failed."""
    if store is None:
        flush_all(30.0)
        return True
    return named_ledger(store).history.flush()

"""What this process keeps for each store: where attempts are written, and who is told of them."""

import os
import threading
import time

from agentguard._base.logs import log_once
from agentguard._base.settings import settings
from agentguard._budgets.protocols import Ending, Work
from agentguard._budgets.scope import current_scope
from agentguard._history.rows import HistoryRow
from agentguard._history.writer import history_for
from agentguard._learning.alerts import Alerts
from agentguard._learning.refresh import Keeper
from agentguard._learning.shared import Learner, Prediction
from agentguard._runtime.loop import Loop, find_loop
from agentguard._runtime.process import on_fork
from agentguard._stores.protocol import Store
from agentguard._stores.urls import default_url, open_store

MOST_STORES = 64
"""A store that is used again after this many others is read again."""


class Ledger:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.history = history_for(store)
        self.alerts = Alerts(store, self._false_kill_rate)
        self._keeper: Keeper | None = None
        self._clock: Loop | None = None
        self._origin = 0.0

    def now(self, clock: Loop | None) -> float:
        """Unix time. Each virtual clock goes on from where the last one stopped."""
        if clock is None:
            return time.time()
        if clock is not self._clock:
            self._origin = max(time.time(), self.alerts.latest) - clock.now()
            self._clock = clock
        return self._origin + clock.now()

    def keeper(self) -> Keeper:
        keeper = self._keeper
        if keeper is None or keeper.model_file is not settings.model:
            with _lock:
                if self._keeper is keeper:
                    self._keeper = Keeper(self.history, self.alerts, settings.model)
            return self.keeper()
        return keeper

    def serving(self) -> Learner:
        """The learner, which from now on is kept current."""
        keeper = self.keeper()
        keeper.use()
        return keeper.learner

    def add(
        self, work: Work, ending: Ending, started_at: float, load: float | None, prediction: Prediction | None = None
    ) -> None:
        p50 = p95 = None
        source = ""
        if prediction is not None:
            source = prediction.source
            if source != "default":
                p50, p95 = prediction.p50, prediction.p95
        row = HistoryRow(
            started_at,
            work.task,
            ending.seconds,
            ending.outcome,
            work.tenant,
            work.size,
            dict(work.features) if work.features else None,
            ending.limit,
            ending.cause,
            ending.action,
            work.stage,
            work.attempt,
            work.run_id,
            work.priority,
            load,
            p50,
            p95,
            source,
            work.pool,
            work.waited,
            work.hedged,
        )
        # The learner first: while it is reading the store, it must know which rows there are its own.
        if self._keeper is not None:
            self._keeper.learner.take(row, prediction)
        self.history.add(row)
        self.alerts.take(row)

    def _false_kill_rate(self, task: str) -> float | None:
        return self.keeper().learner.false_kill_rate(task)

    def after_fork(self) -> None:
        self.alerts.after_fork()
        if self._keeper is not None and not self._keeper.survives_fork():
            self._keeper = None


_lock = threading.RLock()
_ledgers: dict[int, Ledger] = {}
_defaults: dict[object, Store] = {}


def virtual_clock() -> Loop | None:
    """The virtual clock that this code runs under, also in the thread of a plain step."""
    clock = find_loop()
    if clock is None and (budget := current_scope()) is not None:
        clock = next((outer.loop for outer in budget.lineage() if outer.loop is not None), None)
    return clock if clock is not None and clock.virtual else None


def ledger_for(store: Store | None, clock: Loop | None) -> Ledger:
    if store is None:
        store = _default_store(clock is not None)
    ledger = _ledgers.get(id(store))
    if ledger is None:
        with _lock:
            if len(_ledgers) >= MOST_STORES:
                del _ledgers[next(iter(_ledgers))]
            ledger = _ledgers.setdefault(id(store), Ledger(store))
    return ledger


def named_ledger(store: str | Store | None) -> Ledger:
    """For those who ask about a store, and want to be told if its URL is wrong."""
    clock = virtual_clock()
    return ledger_for(None if store is None and clock is not None else open_store(store), clock)


def _default_store(virtual: bool) -> Store:
    url = os.environ.get("AGENTGUARD_STORE")
    try:
        key = url, virtual, os.getcwd()
    except OSError:  # The working folder has been deleted.
        key = url, virtual, ""
    store = _defaults.get(key)
    if store is None:
        try:
            # Virtual durations must not become the history that real work is judged by.
            store = open_store(f"memory://virtual/{default_url()}" if virtual and not url else None)
        except Exception as error:
            log_once("the default store cannot be opened; history is kept in memory only", error)
            store = open_store("memory://no-default-store")
        _defaults[key] = store
    return store


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for ledger in _ledgers.values():
        ledger.after_fork()


on_fork(in_child=_after_fork)
